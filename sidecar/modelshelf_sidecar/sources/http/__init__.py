"""The HTTP client that all remote sources read through."""
