"""Checkpoints, large outputs and caches."""
