"""A color-only foreground prior: background is connected to the image border (Wei et al., 2012)."""

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.csgraph import dijkstra

from cosegment.tasks.features.laplacian_basis import build_laplacian
from cosegment.tasks.features.superpixels import Superpixels
from cosegment.tasks.features.thresholding import normalize_by_otsu

# Lab units subtracted from each edge cost, so that small differences do not accumulate across a texture.
COLOR_DISTANCE_THRESHOLD = 3
MIN_EDGE_COST = 0.05  # A sparse graph cannot represent an edge of cost zero.
# Lab units. The cost of entering at a border region whose color otherwise occurs only in the interior.
MAX_BORDER_ENTRY_COST = 30
DISTANCE_EXPONENT = 0.7  # Compresses distances, so that an object's most distinct part does not dominate.
CLIP_MARGIN = 0.3  # Normalized distances are clipped this far outside [0, 1].
CENTER_BIAS = 0.2  # Offset before the Gaussian center weighting, because objects tend to be centered.
SMOOTHNESS_WEIGHT = 3  # Weight of the graph Laplacian, relative to the data term.


def compute_boundary_prior(
    superpixels: Superpixels, weights: np.ndarray, similarity: np.ndarray
) -> np.ndarray:
    """Compute a foreground score from each region's geodesic distance to the image border.

    Parameters
    ----------
    superpixels : Superpixels
    weights : ndarray of shape (K, K)
        Edge weights between adjacent regions.
    similarity : ndarray of shape (K, K)
        Color similarity between all regions.

    Returns
    -------
    ndarray of shape (K,)
        About 0 on the background and 1 on the foreground.
    """
    distance = compute_geodesic_border_distance(superpixels, similarity)
    scores = normalize_by_otsu(distance**DISTANCE_EXPONENT, superpixels.area)
    shape = np.array(superpixels.labels.shape)
    squared_center_distance = ((superpixels.centroid * shape.max() / shape - 0.5) ** 2).sum(1)
    prior = (scores.clip(-CLIP_MARGIN, 1 + CLIP_MARGIN) + CENTER_BIAS) * np.exp(-squared_center_distance)
    mass = superpixels.area * superpixels.count
    system = np.diag(mass) + SMOOTHNESS_WEIGHT * build_laplacian(weights)
    smoothed = scipy.linalg.cho_solve(scipy.linalg.cho_factor(system), mass * prior.astype(np.float32))
    return normalize_by_otsu(smoothed, superpixels.area)


def compute_geodesic_border_distance(superpixels: Superpixels, similarity: np.ndarray) -> np.ndarray:
    """Return each region's shortest-path color distance (K,) from a virtual node outside the image."""
    heads, tails = np.nonzero(superpixels.boundary_lengths)
    color_distances = np.linalg.norm(superpixels.color[heads] - superpixels.color[tails], axis=1)
    edge_costs = (color_distances - COLOR_DISTANCE_THRESHOLD).clip(0)

    # The color of an object that the border truncates is rarer on the border than in the whole image.
    border_counts = superpixels.border_pixel_counts.sum(0)
    border_regions = np.flatnonzero(border_counts)
    border_frequency = similarity[border_regions] @ border_counts / border_counts.sum()
    image_frequency = similarity[border_regions] @ superpixels.area
    entry_costs = MAX_BORDER_ENTRY_COST * (1 - border_frequency / image_frequency).clip(0)

    source = superpixels.count
    edges = np.r_[heads, np.full(len(border_regions), source)], np.r_[tails, border_regions]
    costs = np.r_[edge_costs, entry_costs] + MIN_EDGE_COST
    graph = sp.csr_array((costs, edges), shape=(source + 1, source + 1))
    return dijkstra(graph, indices=source)[:source]
