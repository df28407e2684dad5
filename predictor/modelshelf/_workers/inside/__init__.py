"""What runs in a worker, and in the process that workers are forked from."""
