"""What a model takes and gives, and how the inference protocols carry that."""
