"""Threads, and waiting for them. Nothing here knows what a model is."""
