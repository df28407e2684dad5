"""The models of transformers and sentence-transformers."""
