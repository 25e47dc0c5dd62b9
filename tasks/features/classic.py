"""Features without a pretrained network: a color-weighted region graph and the probes of Wang et al."""

from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial.distance import cdist

from cosegment.core.settings import ClassicSettings, RegionSettings
from cosegment.tasks.features.boundary_prior import compute_boundary_prior
from cosegment.tasks.features.codebook import CONSTANT_PROBE_WEIGHT, FunctionalSpace
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.features.laplacian_basis import LaplacianBasis, compute_laplacian_basis
from cosegment.tasks.features.regions import RegionGraph, compute_region_adjacency
from cosegment.tasks.features.superpixels import Superpixels, compute_region_histograms, compute_superpixels
from cosegment.tasks.features.visual_words import assign_visual_words
from cosegment.tasks.numerics.arrays import downsample_to_max_size, normalize_l2, resize_image

COLOR_BINS_PER_CHANNEL = 4  # Gives the paper's 64 bins.
LAB_WEIGHTS = np.array([0.5, 1, 1], np.float32)  # Lightness varies with shading within one object.
COLOR_SIMILARITY_SCALE = 15.0  # Lab units; the typical distance between parts of one object.
NON_LOCAL_WEIGHT = 0.01  # Half the weight of DINOv2's similarity, because colors match by chance more often.
TEXTURE_WEIGHT = 1.0  # Weight of the mean SIFT descriptor in region features, relative to color.


def build_classic_region_graph(
    image: np.ndarray, sift: FeatureMap, settings: RegionSettings, classic: ClassicSettings
) -> RegionGraph:
    """Build a region graph from color and SIFT. Its only saliency cue is the boundary prior.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3)
        uint8 RGB.
    sift : FeatureMap
        Dense SIFT of `image`, with GIST as its descriptor.
    settings : RegionSettings
    classic : ClassicSettings

    Returns
    -------
    RegionGraph
    """
    image = downsample_to_max_size(image, settings.region_side)
    superpixels = compute_superpixels(image, settings.superpixels, settings.compactness)
    color = superpixels.color * LAB_WEIGHTS
    similarity = np.exp(cdist(color, color).astype(np.float32) / -COLOR_SIMILARITY_SCALE)
    adjacency = compute_region_adjacency(replace(superpixels, color=color), np.ones_like(similarity))
    if not classic.colour_borders:
        adjacency = replace(adjacency, affinity=np.ones_like(adjacency.affinity))
    weights = adjacency.to_weight_matrix(superpixels.count)
    prior = compute_boundary_prior(superpixels, weights, similarity)
    features = np.c_[
        np.sqrt(_compute_color_histograms(image, superpixels.labels)),
        TEXTURE_WEIGHT * superpixels.pool_features(sift.to_unit_features()),
    ]
    return RegionGraph(
        labels=superpixels.labels.astype(np.int16),
        area=superpixels.area,
        color=superpixels.color,
        features=normalize_l2(features).astype(np.float16),
        saliency_cues=prior[:, None],
        border_dissimilarity=prior.clip(0, 1),
        adjacency=adjacency,
        basis=_compute_basis(superpixels, weights, similarity, settings.basis_size, classic),
        descriptor=sift.descriptor,
    )


def compute_classic_features(
    image: np.ndarray, labels: np.ndarray, sift: FeatureMap, words: np.ndarray
) -> list[np.ndarray]:
    """Return each region's mean RGB in [0, 1] (K, 3), color histogram (K, 64) and SIFT word histogram."""
    flat_labels = labels.ravel()
    pixel_counts = np.bincount(flat_labels)
    channels = np.moveaxis(image, 2, 0)
    mean_rgb = np.array([np.bincount(flat_labels, channel.ravel()) / pixel_counts for channel in channels])
    grid_words = assign_visual_words(sift.to_unit_features(), words).astype(np.int32)
    pixel_words = cv2.resize(grid_words, labels.shape[::-1], interpolation=cv2.INTER_NEAREST)
    return [
        mean_rgb.T / 255,
        _compute_color_histograms(image, labels),
        compute_region_histograms(labels, pixel_words, len(words)),
    ]


def build_classic_functional_space(
    image: np.ndarray, regions: RegionGraph, sift: FeatureMap, words: np.ndarray, settings: ClassicSettings
) -> FunctionalSpace:
    """Project the color and visual-word probe functions of an image onto its basis.

    Histograms enter as square roots (the Hellinger embedding), so that each has unit length.
    """
    image = resize_image(image, regions.labels.shape)
    mean_rgb, color_histograms, word_histograms = compute_classic_features(image, regions.labels, sift, words)
    probes = [
        settings.rgb_probes * mean_rgb,
        np.sqrt(color_histograms),
        settings.word_probes * np.sqrt(word_histograms),
    ]
    prior = regions.saliency_cues[:, 0]
    if settings.prior_probe:
        probes += [settings.prior_probe * prior, np.full_like(prior, CONSTANT_PROBE_WEIGHT)]
    coefficients = regions.basis.project(np.column_stack(probes).astype(np.float32))
    return FunctionalSpace(
        regions.basis, regions.area, regions.adjacency, prior, coefficients, regions.descriptor
    )


def _compute_color_histograms(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    channel_bins = np.moveaxis(image // (256 // COLOR_BINS_PER_CHANNEL), 2, 0)
    bins = np.ravel_multi_index(tuple(channel_bins), (COLOR_BINS_PER_CHANNEL,) * 3)
    return compute_region_histograms(labels, bins, COLOR_BINS_PER_CHANNEL**3)


def _compute_basis(
    superpixels: Superpixels,
    weights: np.ndarray,
    similarity: np.ndarray,
    size: int,
    settings: ClassicSettings,
) -> LaplacianBasis:
    """Compute the basis of the area-weighted or the normalized Laplacian."""
    if settings.laplacian == "area" or superpixels.count == 1:
        return compute_laplacian_basis(weights + NON_LOCAL_WEIGHT * similarity, superpixels.area, size)
    # A mean degree of 1 makes the scale of the probes independent of the image's contrast.
    weights = weights / weights.sum(1).mean()
    return compute_laplacian_basis(weights, weights.sum(1), size)
