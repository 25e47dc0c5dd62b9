"""Optical flow, tracking and mask propagation for video."""
