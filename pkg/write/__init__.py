"""Streaming rows to an HDF5 file from all workers."""
