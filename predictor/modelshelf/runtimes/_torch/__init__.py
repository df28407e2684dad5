"""torch: exported programs, TorchScript, and weights mapped into the user's own module."""
