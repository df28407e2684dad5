"""Adds versions to a model at its source, and moves its labels. All of it blocks."""
