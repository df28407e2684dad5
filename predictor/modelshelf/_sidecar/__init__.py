"""The way to the sidecar: its calls, the connection that carries them, and leases on its files."""
