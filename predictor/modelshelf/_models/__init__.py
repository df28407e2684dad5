"""The models in memory: how they get there, how they are called, and when they leave."""
