"""The parts of the chaos test: who publishes, and who predicts."""
