"""Synthetic runs with a known truth."""
