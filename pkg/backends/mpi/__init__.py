"""The back end under MPI."""
