"""Which snapshot serves each name, and how that changes: misses, updates and predictors."""
