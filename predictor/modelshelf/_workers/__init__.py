"""Worker processes. `pool/` runs in the predictor, `inside/` in workers, and the rest in both."""
