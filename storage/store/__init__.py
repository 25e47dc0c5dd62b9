"""The Zarr store of immutable records and run metadata. See `docs/reference/store.md`."""
