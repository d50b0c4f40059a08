"""The back end on a Dask cluster."""
