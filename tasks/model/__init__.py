"""Fitting of the segmentation model, and inference on new images."""
