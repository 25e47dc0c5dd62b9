"""Evaluation metrics for binary masks, classes and instances."""
