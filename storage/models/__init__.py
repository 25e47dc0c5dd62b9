"""Model files: fitted models in `model.zarr`, and pretrained network weights."""
