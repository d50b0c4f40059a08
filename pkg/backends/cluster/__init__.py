"""What Dask and MPI share."""
