"""The task graph, its stages, and its resumable execution on Dask."""
