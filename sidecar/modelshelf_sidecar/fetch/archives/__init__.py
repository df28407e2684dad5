"""Tar and zip files, which are never trusted."""
