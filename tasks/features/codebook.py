"""The codebook of an image set, and each image's probe functions and saliency prior in terms of it."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import CodebookSettings
from cosegment.tasks.features.laplacian_basis import LaplacianBasis
from cosegment.tasks.features.regions import RegionAdjacency, RegionGraph
from cosegment.tasks.features.visual_words import assign_visual_words, fit_visual_words
from cosegment.tasks.numerics.arrays import EPSILON, normalize_l2, to_float32

MAX_CODEBOOK_IMAGES = 32  # A sample of this size suffices for a set of any size.
CONSTANT_PROBE_WEIGHT = 0.5  # Makes the maps preserve constant functions about as strongly as one feature.
# Relative to the attention cue's weight of 1. A larger weight selects a background that all images share.
REPEATABILITY_WEIGHT = 0.3
# At diversity 0 and 1. In a diverse set the maps reject backgrounds, and objects often touch the border.
BORDER_DISSIMILARITY_WEIGHTS = 0.7, 0.2
# Multiple of the mean head weight that is added to each head in a diverse set, where the fit is noisy.
UNIFORM_CUE_WEIGHT = 1.5
# Mean cosine between image descriptors: below the range images share only a class, and above it a scene.
SAME_SCENE_COSINE_RANGE = 0.3, 0.6


@stored_type("Vocabulary")
class Codebook:
    """Feature statistics of a sample of the images. Without a backbone, only `words` is set.

    Attributes
    ----------
    words : ndarray of shape (n_words, C)
        Cluster centers of the region features.
    repeatability : ndarray of shape (n_words,)
        Sum over the images of each word's best cosine similarity.
    probe_axes : ndarray of shape (C, n_probes)
        Orthonormal basis of the features' principal subspace.
    cue_weights : ndarray of shape (n_cues,)
        Weight of each attention head in the saliency prior.
    diversity : float
        Result of `compute_diversity` for the sample.
    """

    words: np.ndarray = stored_as("words")
    repeatability: np.ndarray = stored_as("commonness", default_factory=lambda: np.zeros(0))
    probe_axes: np.ndarray = stored_as("axes", default_factory=lambda: np.zeros((0, 0)))
    cue_weights: np.ndarray = stored_as("cue_weights", default_factory=lambda: np.zeros(0))
    diversity: float = stored_as("variety", default=0.0)

    @property
    def has_backbone(self) -> bool:
        """Whether the features come from a pretrained network."""
        return self.probe_axes.size > 0


@stored_type("Space")
class FunctionalSpace:
    """The inputs of the functional maps for one image with K regions.

    Attributes
    ----------
    basis, area, adjacency, descriptor
        As in `RegionGraph`.
    prior : ndarray of shape (K,)
        Saliency; higher on the probable foreground.
    probes : ndarray of shape (M, n_probes)
        Basis coefficients of the probe functions, the paper's D.
    """

    basis: LaplacianBasis = stored_as("basis")
    area: np.ndarray = stored_as("area")
    adjacency: RegionAdjacency = stored_as("borders")
    prior: np.ndarray = stored_as("prior")
    probes: np.ndarray = stored_as("probes")
    descriptor: np.ndarray = stored_as("descriptor")


def fit_codebook(sample: Sequence[RegionGraph], settings: CodebookSettings) -> Codebook:
    """Fit visual words, probe axes and cue weights to the region graphs of a `sample` of the images."""
    features = [to_float32(regions.features) for regions in sample]
    words = fit_visual_words(np.concatenate(features), settings.words)
    coefficients = np.concatenate(
        [regions.basis.project(values) for regions, values in zip(sample, features, strict=True)]
    )
    best_matches = [(values @ normalize_l2(words).T).max(0) for values in features]
    return Codebook(
        words=words,
        # Omit each word's highest match, which is in the image that the word came from.
        repeatability=np.sort(best_matches, axis=0)[:-1].sum(0),
        probe_axes=_compute_probe_axes(coefficients, settings.probes),
        cue_weights=_fit_cue_weights(sample),
        diversity=compute_diversity(sample),
    )


def build_functional_space(regions: RegionGraph, codebook: Codebook) -> FunctionalSpace:
    """Compute an image's probe functions and saliency prior.

    The prior is a weighted sum of attention, dissimilarity to the image border and repeatability in the set.
    """
    features = to_float32(regions.features)
    repeatability = codebook.repeatability[assign_visual_words(features, codebook.words)]
    cues = np.c_[regions.saliency_cues @ codebook.cue_weights, regions.border_dissimilarity, repeatability]
    border_weight = np.interp(codebook.diversity**2, (0, 1), BORDER_DISSIMILARITY_WEIGHTS)
    cue_weights = np.array([1, border_weight, REPEATABILITY_WEIGHT], np.float32)
    prior = _normalize_functions(cues, regions) @ cue_weights
    constant_probe = regions.basis.project(np.full(len(features), CONSTANT_PROBE_WEIGHT, np.float32))
    probes = np.c_[regions.basis.project(features) @ codebook.probe_axes, constant_probe]
    return FunctionalSpace(regions.basis, regions.area, regions.adjacency, prior, probes, regions.descriptor)


def compute_diversity(images: Sequence[FunctionalSpace] | Sequence[RegionGraph]) -> float:
    """Return a value from 0, for images of one scene, to 1, for images that share only an object class."""
    count = len(images)
    descriptor_sum = np.sum([image.descriptor for image in images], 0)
    mean_cosine = (descriptor_sum @ descriptor_sum - count) / (count * (count - 1)) if count > 1 else 1
    return float(np.interp(mean_cosine, SAME_SCENE_COSINE_RANGE, (1, 0)))


def _compute_probe_axes(features: np.ndarray, count: int) -> np.ndarray:
    """Return randomly rotated principal axes. The L1 loss would ignore a large error along a single axis."""
    principal_axes = np.linalg.eigh(features.T @ features).eigenvectors[:, -count:]
    samples = np.random.default_rng(0).standard_normal((principal_axes.shape[1],) * 2, np.float32)
    return principal_axes @ np.linalg.qr(samples).Q


def _fit_cue_weights(sample: Sequence[RegionGraph]) -> np.ndarray:
    """Weight the attention heads by regressing border dissimilarity on them. Only some attend to objects."""
    design = np.concatenate(
        [
            _normalize_functions(np.c_[regions.saliency_cues, regions.border_dissimilarity], regions)
            for regions in sample
        ]
    )
    weights = nnls(design[:, :-1], design[:, -1])[0]
    offset = UNIFORM_CUE_WEIGHT * compute_diversity(sample) ** 2 * weights.mean() if weights.any() else 1
    return (offset + weights).astype(np.float32)


def _normalize_functions(functions: np.ndarray, regions: RegionGraph) -> np.ndarray:
    """Smooth `functions` (K, n) in the basis, and scale them to area-weighted mean 0 and variance 1."""
    smoothed = regions.basis.expand(regions.basis.project(functions))
    smoothed -= regions.area @ smoothed
    return smoothed / np.sqrt(regions.area @ smoothed**2 + EPSILON)
