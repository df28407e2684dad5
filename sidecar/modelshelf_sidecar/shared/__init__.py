"""Small mechanisms that the sidecar and the SDK both use."""
