"""The predictor's side: it starts workers, sends them calls, and deals with those that fail."""
