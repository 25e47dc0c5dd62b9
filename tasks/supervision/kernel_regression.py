"""Kernel ridge regression from annotated regions to foreground scores in any image.

With masks, the regression defines the foreground. With scribbles alone, it models the residual of the
unsupervised scores, so a scribble corrects similar regions and leaves the others unchanged.
"""

from collections.abc import Callable

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.numerics.arrays import to_float32
from cosegment.tasks.numerics.ridge import compute_cosine_kernel, solve_ridge

MAX_MASK_SAMPLES = 1000  # Training regions. More cost time in every image and gain little accuracy.
MAX_SCRIBBLE_SAMPLES = 300  # Fewer, because scribbles carry less information and are used interactively.
BACKGROUND_SAMPLING_WEIGHT = 0.35  # Relative to a foreground region. Backgrounds are large and repetitive.
FEATURE_KERNEL_SCALE = 0.5  # Cosine distance. It is wide enough to include other instances of a class.
COLOR_KERNEL_SCALES = np.array([37.5, 15, 15], np.float32)  # Lab units. Lightness varies most between images.
# Weight of color in the kernel at zero diversity. Color separates objects within a scene, not across a class.
MAX_COLOR_WEIGHT = 0.6
UNSUPERVISED_SCORE_VARIANCE = 0.2  # Prior variance of the factor by which the unsupervised scores are scaled.
MASK_RIDGE = 0.3  # Noise variance of a target from a mask, since a region can straddle the boundary.
SCRIBBLE_RIDGE = 1.0  # Higher, because the regions that scribbles leave uncorrected can still be wrong.


@stored_type("Examples")
class RegionSamples:
    """Inputs of the regression kernel.

    Attributes
    ----------
    features : ndarray of shape (n_samples, n_channels)
        Unit-length features.
    color : ndarray of shape (n_samples, 3)
        Mean Lab color, divided by `COLOR_KERNEL_SCALES`.
    unsupervised_scores : ndarray of shape (n_samples,)
        Foreground scores without annotations, from 0 to 1.
    """

    features: np.ndarray = stored_as("features")
    color: np.ndarray = stored_as("colour")
    unsupervised_scores: np.ndarray = stored_as("salient")

    @classmethod
    def from_regions(cls, regions: RegionGraph, unsupervised_scores: np.ndarray) -> RegionSamples:
        """Create one sample for each region of an image."""
        color = regions.color / COLOR_KERNEL_SCALES
        return cls(to_float32(regions.features), color, unsupervised_scores.clip(0, 1))

    def __getitem__(self, rows: np.ndarray) -> RegionSamples:
        return RegionSamples(self.features[rows], self.color[rows], self.unsupervised_scores[rows])

    def compute_kernel(self, other: RegionSamples, color_weight: float) -> np.ndarray:
        """Return the kernel matrix, with a row for each sample and a column for each sample of `other`."""
        half_norms = (self.color**2).sum(axis=1) / 2
        other_half_norms = (other.color**2).sum(axis=1) / 2
        color_kernel = np.exp(self.color @ other.color.T - half_norms[:, None] - other_half_norms)
        feature_kernel = compute_cosine_kernel(self.features, other.features, FEATURE_KERNEL_SCALE)
        score_kernel = np.outer(
            UNSUPERVISED_SCORE_VARIANCE * self.unsupervised_scores, other.unsupervised_scores
        )
        return feature_kernel * (1 - color_weight + color_weight * color_kernel) + score_kernel


@stored_type("Regression")
class KernelRegressor:
    """Fitted kernel ridge regression.

    Attributes
    ----------
    samples : RegionSamples
        Training samples.
    dual_coefficients : ndarray of shape (n_samples,)
        Coefficient of each training sample.
    unsupervised_weight : float
        Weight of the unsupervised scores, which are the prediction far from any training sample.
    color_weight : float
        Weight of color in the kernel, from 0 to 1.
    """

    samples: RegionSamples = stored_as("examples")
    dual_coefficients: np.ndarray = stored_as("weights")
    unsupervised_weight: float = stored_as("trust")
    color_weight: float = stored_as("colour_share")

    def predict(self, samples: RegionSamples) -> np.ndarray:
        """Return a score for each of `samples`: about 1 for foreground and about 0 for background."""
        residuals = samples.compute_kernel(self.samples, self.color_weight) @ self.dual_coefficients
        return self.unsupervised_weight * samples.unsupervised_scores + residuals


def fit_kernel_regressor(
    annotated_fractions: dict[int, np.ndarray],
    load_samples: Callable[[int], RegionSamples],
    has_masks: bool,
    diversity: float,
) -> KernelRegressor:
    """Fit a regressor to a random sample of the annotated regions.

    Parameters
    ----------
    annotated_fractions : dict of int to ndarray of shape (n_regions,)
        Foreground fraction of each region by image index, or NaN where a region has no seeds.
    load_samples : callable
        Returns the samples of all regions of the image with a given index.
    has_masks : bool
        If True, the annotations define the foreground. Otherwise they correct the unsupervised scores.
    diversity : float
        Diversity of the set, from 0 for one scene to 1 for images that have only a class in common.

    Returns
    -------
    KernelRegressor
    """
    max_sample_count = MAX_MASK_SAMPLES if has_masks else MAX_SCRIBBLE_SAMPLES
    ridge = MASK_RIDGE if has_masks else SCRIBBLE_RIDGE
    unsupervised_weight = 0.0 if has_masks else 1.0
    color_weight = MAX_COLOR_WEIGHT * (1 - diversity)

    targets = np.concatenate(list(annotated_fractions.values()))
    is_selected = _sample_targets(targets, max_sample_count)
    split_indices = np.cumsum([len(fractions) for fractions in annotated_fractions.values()])[:-1]
    batches = [
        load_samples(image_index)[rows]
        for image_index, rows in zip(annotated_fractions, np.split(is_selected, split_indices), strict=True)
    ]
    samples = RegionSamples(
        np.concatenate([batch.features for batch in batches]),
        np.concatenate([batch.color for batch in batches]),
        np.concatenate([batch.unsupervised_scores for batch in batches]),
    )

    residuals = targets[is_selected] - unsupervised_weight * samples.unsupervised_scores
    dual_coefficients = solve_ridge(samples.compute_kernel(samples, color_weight), residuals, ridge)
    return KernelRegressor(samples, dual_coefficients, unsupervised_weight, color_weight)


def _sample_targets(targets: np.ndarray, max_count: int) -> np.ndarray:
    """Return a boolean array that selects at most `max_count` non-NaN targets, favoring the foreground."""
    is_annotated = ~np.isnan(targets)
    sampling_weights = np.where(targets > 0, 1, BACKGROUND_SAMPLING_WEIGHT)
    priorities = sampling_weights * np.random.default_rng(0).random(len(targets))
    is_selected = np.zeros(len(targets), bool)
    is_selected[np.argsort(-priorities - is_annotated)[:max_count]] = True
    return is_selected & is_annotated
