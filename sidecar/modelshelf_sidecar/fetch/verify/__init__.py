"""Compares files with their checksums."""
