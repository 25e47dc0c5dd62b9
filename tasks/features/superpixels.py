"""Superpixels and their geometric and color properties."""

from dataclasses import dataclass

import cv2
import numpy as np
import scipy.sparse as sp

from cosegment.tasks.features.slic import compute_region_means, segment_slic
from cosegment.tasks.numerics.jit import compile_kernel


@dataclass(frozen=True)
class Superpixels:
    """A partition of an image into K connected regions.

    Attributes
    ----------
    labels : ndarray of shape (H, W)
        Region index of each pixel.
    area : ndarray of shape (K,)
        Fraction of the image.
    color : ndarray of shape (K, 3)
        Mean Lab color.
    centroid : ndarray of shape (K, 2)
        Row and column, divided by the longer image edge.
    boundary_lengths : ndarray of shape (K, K)
        Length of the common boundary of two regions, in pixels.
    border_pixel_counts : ndarray of shape (4, K)
        Pixels on the top, bottom, left and right image border.
    """

    labels: np.ndarray
    area: np.ndarray
    color: np.ndarray
    centroid: np.ndarray
    boundary_lengths: np.ndarray
    border_pixel_counts: np.ndarray

    @property
    def count(self) -> int:
        """The number of regions K."""
        return len(self.area)

    def pool_features(self, grid: np.ndarray) -> np.ndarray:
        """Return the region means (K, ...) of `grid` (h, w, ...). A coarse grid is upsampled bilinearly."""
        height, width = grid.shape[:2]
        features = np.ascontiguousarray(grid, np.float32).reshape(height * width, -1)
        if (height, width) == self.labels.shape:
            means = compute_region_means(self.labels, features, self.count)
        else:
            means = sp.csr_array(_compute_pooling_weights(self.labels, self.count, height, width)) @ features
        return means.reshape(self.count, *grid.shape[2:])


def compute_superpixels(image: np.ndarray, count: int = 400, compactness: float = 15.0) -> Superpixels:
    """Segment an (H, W, 3) uint8 RGB image into about `count` regions with `segment_slic`."""
    lab = convert_rgb_to_lab(image)
    return measure_superpixels(segment_slic(lab, count, compactness), lab)


def convert_rgb_to_lab(image: np.ndarray) -> np.ndarray:
    """Convert uint8 RGB to float32 CIE Lab, with L from 0 to 100."""
    return cv2.cvtColor(image.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)


def compute_region_histograms(labels: np.ndarray, bins: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the normalized histogram (K, bin_count) of the bin indices `bins` (H, W) in each region."""
    labels = labels.astype(np.int64)
    counts = np.bincount((labels * bin_count + bins).ravel(), minlength=(labels.max() + 1) * bin_count)
    histograms = counts.reshape(-1, bin_count).astype(np.float32)
    return histograms / histograms.sum(1, keepdims=True)


def measure_superpixels(labels: np.ndarray, lab: np.ndarray) -> Superpixels:
    """Measure the regions of `labels` (H, W), which must be numbered from 0 without gaps."""
    count = int(labels.max()) + 1
    pixel_counts, coordinate_sums, edge_counts = _measure_geometry(labels, count)
    borders = labels[0], labels[-1], labels[:, 0], labels[:, -1]
    return Superpixels(
        labels=labels,
        area=(pixel_counts / labels.size).astype(np.float32),
        color=compute_region_means(labels, lab, count),
        centroid=(coordinate_sums / pixel_counts[:, None] / max(labels.shape)).astype(np.float32),
        boundary_lengths=edge_counts + edge_counts.T,
        border_pixel_counts=np.array(
            [np.bincount(border, minlength=count) for border in borders], np.float32
        ),
    )


@compile_kernel()
def _measure_geometry(labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return pixel counts, sums of pixel centers, and counts of edges to the region above or to the left."""
    pixel_counts = np.zeros(count)
    coordinate_sums = np.zeros((count, 2))
    edge_counts = np.zeros((count, count), np.float32)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            region = labels[y, x]
            pixel_counts[region] += 1
            coordinate_sums[region, 0] += y + 0.5
            coordinate_sums[region, 1] += x + 0.5
            for neighbor in (labels[y, max(x - 1, 0)], labels[max(y - 1, 0), x]):
                if neighbor != region:
                    edge_counts[region, neighbor] += 1
    return pixel_counts, coordinate_sums, edge_counts


def _compute_pooling_weights(labels: np.ndarray, count: int, rows: int, columns: int) -> np.ndarray:
    """Return the bilinear weight (K, rows * columns) of each cell of a coarse grid in each region's mean."""
    weights = np.zeros((count, rows, columns), np.float32)
    pixel_counts = np.zeros(count, np.float32)
    grid_y, grid_x = (
        np.clip((np.arange(fine) + 0.5) * coarse / fine - 0.5, 0, coarse - 1)
        for fine, coarse in zip(labels.shape, (rows, columns), strict=True)
    )
    _accumulate_bilinear_weights(labels, grid_y, grid_x, weights, pixel_counts)
    return weights.reshape(count, -1) / pixel_counts[:, None]


@compile_kernel()
def _accumulate_bilinear_weights(
    labels: np.ndarray, grid_y: np.ndarray, grid_x: np.ndarray, weights: np.ndarray, pixel_counts: np.ndarray
) -> None:
    _, rows, columns = weights.shape
    for y in range(len(grid_y)):
        top = int(grid_y[y])
        bottom = min(top + 1, rows - 1)
        y_fraction = grid_y[y] - top
        for x in range(len(grid_x)):
            region = labels[y, x]
            left = int(grid_x[x])
            right = min(left + 1, columns - 1)
            x_fraction = grid_x[x] - left
            pixel_counts[region] += 1
            for row, row_weight in ((top, 1 - y_fraction), (bottom, y_fraction)):
                weights[region, row, left] += row_weight * (1 - x_fraction)
                weights[region, row, right] += row_weight * x_fraction
