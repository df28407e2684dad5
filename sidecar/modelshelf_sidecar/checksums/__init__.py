"""The checksums that users put among a model's files."""
