"""The region adjacency graph of one image, with its features, saliency cues and Laplacian basis."""

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import RegionSettings
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.features.laplacian_basis import LaplacianBasis, compute_laplacian_basis
from cosegment.tasks.features.superpixels import Superpixels, compute_superpixels
from cosegment.tasks.numerics import ridge
from cosegment.tasks.numerics.arrays import EPSILON, downsample_to_max_size, normalize_l2

REGION_KERNEL_SCALE = 0.15  # The typical cosine distance between parts of one object.
COLOR_DISTANCE_SCALE = 12.0  # Lab units. Shading within one surface stays below this.
MIN_AFFINITY = 1e-3  # Keeps the graph connected.
NON_LOCAL_WEIGHT = 0.02  # Lets one basis function cover several instances without blurring boundaries.
# Top, left and right. The bottom border is excluded because objects often touch it.
BACKGROUND_BORDER_INDICES = [0, 2, 3]


@stored_type("Borders")
class RegionAdjacency:
    """The pairs of adjacent regions.

    Attributes
    ----------
    pairs : ndarray of shape (2, n_pairs)
        Region indices.
    boundary_length : ndarray of shape (n_pairs,)
        Length of the common boundary, relative to the mean length.
    affinity : ndarray of shape (n_pairs,)
        Similarity of the two regions, from 0 to 1.
    """

    pairs: np.ndarray = stored_as("pairs")
    boundary_length: np.ndarray = stored_as("length")
    affinity: np.ndarray = stored_as("affinity")

    def to_weight_matrix(self, region_count: int) -> np.ndarray:
        """Return the symmetric (K, K) matrix of boundary length times affinity."""
        upper = np.zeros((region_count, region_count), np.float32)
        upper[tuple(self.pairs)] = self.boundary_length * self.affinity
        return upper + upper.T


@stored_type("Regions")
class RegionGraph:
    """The K superpixels of one image, with everything that does not depend on other images.

    Attributes
    ----------
    labels : ndarray of shape (h, w)
        Region index of each pixel.
    area : ndarray of shape (K,)
        Fraction of the image.
    color : ndarray of shape (K, 3)
        Mean Lab color.
    features : ndarray of shape (K, C)
        float16 unit vectors.
    saliency_cues : ndarray of shape (K, n_cues)
        Each cue is higher on probable foreground.
    border_dissimilarity : ndarray of shape (K,)
        Dissimilarity to the image border, from 0 to 1.
    adjacency : RegionAdjacency
    basis : LaplacianBasis
    descriptor : ndarray
        Global descriptor of the image.
    """

    labels: np.ndarray = stored_as("labels")
    area: np.ndarray = stored_as("area")
    color: np.ndarray = stored_as("colour")
    features: np.ndarray = stored_as("features")
    saliency_cues: np.ndarray = stored_as("cues")
    border_dissimilarity: np.ndarray = stored_as("apart")
    adjacency: RegionAdjacency = stored_as("borders")
    basis: LaplacianBasis = stored_as("basis")
    descriptor: np.ndarray = stored_as("descriptor")


def build_region_graph(image: np.ndarray, feature_map: FeatureMap, settings: RegionSettings) -> RegionGraph:
    """Segment an image into superpixels, and weight their graph by color and feature similarity.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3)
        uint8 RGB.
    feature_map : FeatureMap
        Backbone features of `image`, with attention.
    settings : RegionSettings

    Returns
    -------
    RegionGraph
    """
    assert feature_map.attention is not None
    image = downsample_to_max_size(image, settings.region_side)
    superpixels = compute_superpixels(image, settings.superpixels, settings.compactness)
    features = normalize_l2(superpixels.pool_features(feature_map.to_unit_features()))
    similarity = ridge.compute_cosine_kernel(features, features, REGION_KERNEL_SCALE)
    adjacency = compute_region_adjacency(superpixels, similarity)
    weights = adjacency.to_weight_matrix(superpixels.count) + NON_LOCAL_WEIGHT * similarity
    return RegionGraph(
        labels=superpixels.labels.astype(np.int16),
        area=superpixels.area,
        color=superpixels.color,
        features=features.astype(np.float16),
        saliency_cues=superpixels.pool_features(feature_map.attention),
        border_dissimilarity=_compute_border_dissimilarity(superpixels, similarity),
        adjacency=adjacency,
        basis=compute_laplacian_basis(weights, superpixels.area, settings.basis_size),
        descriptor=feature_map.descriptor,
    )


def compute_region_adjacency(superpixels: Superpixels, similarity: np.ndarray) -> RegionAdjacency:
    """List adjacent regions, with an affinity from their colors and their feature `similarity` (K, K)."""
    pairs = np.array(np.nonzero(np.triu(superpixels.boundary_lengths)), np.int16)
    first, second = pairs
    lengths = superpixels.boundary_lengths[first, second]
    color_distance = np.linalg.norm(superpixels.color[first] - superpixels.color[second], axis=1)
    color_similarity = np.exp(-color_distance / COLOR_DISTANCE_SCALE)
    affinity = np.sqrt(similarity[first, second]) * color_similarity + MIN_AFFINITY
    return RegionAdjacency(pairs, lengths * len(lengths) / max(lengths.sum(), 1), affinity)


def _compute_border_dissimilarity(superpixels: Superpixels, similarity: np.ndarray) -> np.ndarray:
    """Return about 1 where similar regions are rarer on the border than in the image, and else about 0."""
    counts = superpixels.border_pixel_counts
    border_fractions = (counts / counts.sum(1, keepdims=True))[BACKGROUND_BORDER_INDICES].mean(0)
    frequency_ratio = (similarity @ border_fractions) / (similarity @ superpixels.area + EPSILON)
    return 1 / (1 + 4 * frequency_ratio**2)
