"""Reading HDF5 datasets, directly where that is provably safe."""
