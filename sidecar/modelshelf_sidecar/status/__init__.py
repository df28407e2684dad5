"""What the sidecar says about itself. Nothing here changes any state."""
