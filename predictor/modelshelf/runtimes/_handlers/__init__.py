"""TorchServe's models: their settings, and their handlers in this process."""
