"""Zarr arrays and groups, as a source."""
