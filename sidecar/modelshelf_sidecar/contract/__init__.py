"""What the sidecar and the SDK must agree on. Light to import, since every predictor does."""
