"""The sidecar's own plumbing: tasks, threads, the log, events and counters."""
