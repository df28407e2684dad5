"""Thread pools, futures, locks and forks."""
