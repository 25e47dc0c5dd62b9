"""Dense correspondence between two images, from their descriptors and functional maps.

A map has about forty smooth basis functions, so it gives only a coarse location, which the descriptors
refine. For a cell p of the source's descriptor grid and a cell q of the target's:

    similarity(p, q) = cos(d_p, d_q) + μ cos(X φ_p, φ_q) + μ cos(φ_p, X' φ_q)

φ_p is the basis at p, which equals the coefficients of a delta function there. X is the forward map and
X' the backward map.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp
from scipy.ndimage import gaussian_filter

from cosegment.tasks.numerics.arrays import normalize_l2, resize_image, resize_nearest

MAP_WEIGHT = 0.15  # μ. A larger weight blurs matches more than it disambiguates them.
SIFT_MAP_WEIGHT = 1.0  # μ without a backbone, where only the maps distinguish flat areas.
# Keeps transferred values on their side of the object boundary. Not used for points, which often lie on it.
FOREGROUND_AGREEMENT_WEIGHT = 0.3
CONTEXT_RADIUS = 2  # Cells. Context at this distance distinguishes repeated parts, such as two wheels.
SOFT_ARGMAX_TEMPERATURE = 0.03  # Cells within this similarity of the best give a match subcell precision.
SOFT_ARGMAX_RADIUS = 4  # Cells around the best, so that a match never averages two distant candidates.
MAX_SIMILARITIES_PER_BATCH = 2**22  # Bounds the memory of the soft argmax.


@dataclass(frozen=True)
class PatchGrid:
    """An image's descriptors, basis and foreground scores on a grid of n cells.

    Attributes
    ----------
    shape : tuple of int
        Rows and columns of the grid.
    labels : ndarray of shape (h, w)
        Region index of each pixel.
    descriptors : ndarray of shape (n, 5 * C)
        Unit descriptors with their spatial context.
    basis : ndarray of shape (n, M)
    foreground_scores : ndarray of shape (n,)
        The segmentation function, from 0 to 1.
    """

    shape: tuple[int, int]
    labels: np.ndarray
    descriptors: np.ndarray
    basis: np.ndarray
    foreground_scores: np.ndarray

    @classmethod
    def from_features(
        cls, features: np.ndarray, labels: np.ndarray, basis: np.ndarray, scores: np.ndarray
    ) -> Self:
        """Build from unit `features` (rows, columns, C) and the regions' `basis` (K, M) and `scores` (K,)."""
        shape = features.shape[0], features.shape[1]
        overlap = _compute_overlap(_enumerate_cells(shape), labels)
        return cls(shape, labels, _append_context(features), overlap @ basis, overlap @ scores.clip(0, 1))

    def get_coordinates(self) -> np.ndarray:
        """Return the column and row (n, 2) of each cell."""
        return np.indices(self.shape, np.float32)[::-1].reshape(2, -1).T


@dataclass(frozen=True)
class Correspondence:
    """Two images and the functional maps (M, M) between them. `uses_sift` selects the weight μ."""

    source: PatchGrid
    target: PatchGrid
    forward_map: np.ndarray
    backward_map: np.ndarray
    uses_sift: bool = False

    def match_points(self, points: np.ndarray) -> np.ndarray:
        """Map source `points` (N, 2) to the target. x and y are fractions of the width and the height."""
        weights = _compute_bilinear_weights(points, self.source.shape)
        cells = np.unique(weights.indices)
        coordinates = _compute_soft_argmax(
            weights[:, cells], self._compute_similarity(cells), self.target, self.target.get_coordinates()
        )
        return (coordinates + 0.5) / self.target.shape[::-1]

    def transfer_functions(self, values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """Transfer `values` (H, W, C) from the source to a float32 array of the target's `shape`."""
        pooling = _compute_overlap(self.source.labels, _enumerate_cells(values.shape))
        source_values = pooling @ values.reshape(pooling.shape[1], -1)
        target_values = self._transfer_region_values(source_values).astype(np.float32)
        return np.dstack([resize_image(channel[self.target.labels], shape) for channel in target_values.T])

    def transfer_labels(self, labels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """Transfer `labels` (H, W) from the source to the target's `shape`, by majority in each region."""
        unique_labels = np.unique(labels)
        source_fractions = _compute_overlap(self.source.labels, np.searchsorted(unique_labels, labels))
        target_fractions = self._transfer_region_values(source_fractions)
        return unique_labels[target_fractions.argmax(1)][_resize_labels(self.target.labels, shape)]

    def _transfer_region_values(self, values: np.ndarray | sp.csr_array) -> np.ndarray:
        """Transfer `values` between regions by backward warping, which leaves no target cell empty."""
        source = self.source
        target = self.target
        score_differences = np.subtract.outer(target.foreground_scores, source.foreground_scores)
        agreement = np.cos(score_differences * (np.pi / 2))
        similarity = self._compute_similarity(slice(None)).T + FOREGROUND_AGREEMENT_WEIGHT * agreement
        cell_regions = _compute_overlap(_enumerate_cells(source.shape), source.labels)
        queries = sp.eye_array(len(target.basis), format="csr")
        matches = _compute_soft_argmax(queries, similarity, source, cell_regions)
        return _compute_overlap(target.labels, _enumerate_cells(target.shape)) @ matches @ values

    def _compute_similarity(self, cells: np.ndarray | slice) -> np.ndarray:
        """Return the similarity of the source's `cells` to all cells of the target."""
        source_basis = self.source.basis[cells]
        target_basis = self.target.basis
        weight = SIFT_MAP_WEIGHT if self.uses_sift else MAP_WEIGHT
        source_terms = np.c_[normalize_l2(source_basis @ self.forward_map.T), normalize_l2(source_basis)]
        target_terms = np.c_[normalize_l2(target_basis), normalize_l2(target_basis @ self.backward_map.T)]
        source_features = np.c_[self.source.descriptors[cells], weight * source_terms]
        return source_features @ np.c_[self.target.descriptors, target_terms].T


def _compute_soft_argmax(
    queries: sp.csr_array, similarity: np.ndarray, grid: PatchGrid, values: np.ndarray | sp.csr_array
) -> np.ndarray:
    """For each row of ``queries @ similarity``, average `values` (n, C) in a window around its maximum."""
    columns, rows = grid.get_coordinates().T
    batch_size = max(1, MAX_SIMILARITIES_PER_BATCH // len(grid.basis))
    similarity = np.ascontiguousarray(similarity)
    means = np.empty((queries.shape[0], values.shape[1]))
    for start in range(0, len(means), batch_size):
        batch = slice(start, start + batch_size)
        scores = queries[batch].astype(np.float32) @ similarity
        best = scores.argmax(1)[:, None]
        is_in_window = (columns - columns[best]) ** 2 + (rows - rows[best]) ** 2 <= SOFT_ARGMAX_RADIUS**2
        weights = is_in_window * np.exp((scores - scores.max(1, keepdims=True)) / SOFT_ARGMAX_TEMPERATURE)
        means[batch] = weights @ values / weights.sum(1, keepdims=True)
    return means


def _append_context(features: np.ndarray) -> np.ndarray:
    """Concatenate each descriptor with four blurred neighbors, which together have the same norm as it."""
    blurred = normalize_l2(gaussian_filter(features, CONTEXT_RADIUS / 2, mode="nearest", axes=(0, 1)))
    neighbors = [
        blurred.take(np.arange(features.shape[axis]) + offset, axis, mode="clip") / 2
        for axis in (0, 1)
        for offset in (-CONTEXT_RADIUS, CONTEXT_RADIUS)
    ]
    return normalize_l2(np.dstack([features, *neighbors])).reshape(features.shape[0] * features.shape[1], -1)


def _compute_bilinear_weights(points: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    """Return the weights (N, n) that interpolate a grid at `points` (N, 2) in relative coordinates."""
    max_coordinates = np.array(shape[::-1]) - 1
    coordinates = (points * shape[::-1] - 0.5).clip(0, max_coordinates)[:, None]
    corners = coordinates.astype(int) + np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
    weights = (1 - np.abs(corners - coordinates)).prod(2)
    cells = np.minimum(corners, max_coordinates) @ (1, shape[1])
    rows = np.arange(len(points)).repeat(4)
    return sp.csr_array((weights.ravel(), (rows, cells.ravel())), (len(points), shape[0] * shape[1]))


def _compute_overlap(first: np.ndarray, second: np.ndarray) -> sp.csr_array:
    """Return the fraction of each label of `first` within each label of `second`. Their sizes may differ."""
    shape = tuple(np.maximum(first.shape, second.shape))
    rows = _resize_labels(first, shape).ravel()
    columns = _resize_labels(second, shape).ravel()
    return sp.csr_array(((1 / np.bincount(rows)).astype(np.float32)[rows], (rows, columns)))


def _enumerate_cells(shape: tuple[int, ...]) -> np.ndarray:
    """Return a label image in which each cell has its row-major index."""
    return np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape[:2])


def _resize_labels(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return resize_nearest(labels.astype(np.int32), shape)
