"""The snapshots on this machine, who holds them, and the disk budget."""
