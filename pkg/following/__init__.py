"""Reducing a run while its files are still being written."""
