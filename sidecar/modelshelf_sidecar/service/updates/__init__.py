"""Follows the sources, so that new revisions take over."""
