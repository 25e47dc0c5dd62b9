"""The algorithms, as functions of arrays that depend on neither Dask nor Zarr."""
