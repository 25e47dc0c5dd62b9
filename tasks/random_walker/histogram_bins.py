"""Histogram bins for color, texture and motion. The bin edges are fixed, so all images share them."""

import cv2
import numpy as np

from cosegment.tasks.random_walker.problem import HistogramBins

# In OpenCV's 8-bit Lab. Chroma bins are narrow near gray (128), where most pixels lie.
LIGHTNESS_BIN_EDGES = (50, 110, 180)
CHROMA_BIN_EDGES = (104, 116, 124, 133, 142, 156)
TEXTURE_BIN_EDGES = (6,)  # Mean lightness gradient in levels per pixel; separates smooth from textured.
TEXTURE_WINDOW_SIZE = 7  # Pixels; wide enough to span a strand of fur or grass.
# Fractions of the longer image edge per frame. Pixels below the first edge count as static.
SPEED_BIN_EDGES = (0.002, 0.006, 0.018)
DIRECTION_BIN_COUNT = 8


def compute_color_texture_bins(image: np.ndarray) -> HistogramBins:
    """Assign each pixel of an (H, W, 3) uint8 RGB image to a joint bin of Lab color and texture."""
    lightness, green_red, blue_yellow = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2Lab))
    gradients = (cv2.Sobel(lightness, cv2.CV_32F, dx, 1 - dx, scale=1 / 8) for dx in (0, 1))
    mean_gradient = cv2.blur(cv2.magnitude(*gradients), (TEXTURE_WINDOW_SIZE, TEXTURE_WINDOW_SIZE))
    indices: np.ndarray = np.zeros(lightness.shape, np.uint16)
    bin_count = 1
    for channel, bin_edges in (
        (lightness, LIGHTNESS_BIN_EDGES),
        (green_red, CHROMA_BIN_EDGES),
        (blue_yellow, CHROMA_BIN_EDGES),
        (cv2.convertScaleAbs(mean_gradient), TEXTURE_BIN_EDGES),
    ):
        lookup_table = (bin_count * np.digitize(np.arange(256), bin_edges)).astype(np.uint16)
        indices = indices + cv2.LUT(channel, lookup_table)
        bin_count *= len(bin_edges) + 1
    return HistogramBins(indices, bin_count)


def compute_flow_bins(flow: np.ndarray) -> HistogramBins:
    """Assign (H, W, 2) optical flow, in pixels, to bins of speed and direction. Bin 0 is static."""
    flow_x = flow[..., 0]
    flow_y = flow[..., 1]
    speed_bins = np.digitize(np.hypot(flow_x, flow_y) / max(flow_x.shape), SPEED_BIN_EDGES)
    sectors = np.arctan2(flow_y, flow_x) * (DIRECTION_BIN_COUNT / (2 * np.pi))
    direction_bins = np.rint(sectors).astype(int) % DIRECTION_BIN_COUNT
    indices = np.where(speed_bins > 0, 1 + (speed_bins - 1) * DIRECTION_BIN_COUNT + direction_bins, 0)
    return HistogramBins(indices.astype(np.uint16), 1 + len(SPEED_BIN_EDGES) * DIRECTION_BIN_COUNT)
