"""Supervision from masks, scribbles and bounding boxes."""
