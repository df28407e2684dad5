"""The cache folder on disk. docs/cache-folder.md describes its format."""
