"""Commands that need no running sidecar: `check`, `simulate` and `pull --to`."""
