"""Datasets in any HDF5 files, as a source."""
