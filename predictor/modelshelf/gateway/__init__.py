"""`modelshelf gateway`: a predictor behind the protocols that inference clients speak."""

__all__: list[str] = []
