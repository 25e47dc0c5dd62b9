"""Multiclass segmentation: linear class scores that are transported through one network of functional maps.

A score array has a background column and then one column per class. A region belongs to its highest column.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import softmax

from cosegment.core.lazy import Lazy
from cosegment.core.parallel import parallel_map
from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.codebook import FunctionalSpace
from cosegment.tasks.features.laplacian_basis import LaplacianBasis
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.functional_maps.network import MapNetwork
from cosegment.tasks.numerics.arrays import EPSILON, normalize_l2, resize_nearest, sample_indices, to_float32
from cosegment.tasks.numerics.ridge import LinearModel, fit_ridge
from cosegment.tasks.postprocessing.predictions import RegionPredictions
from cosegment.tasks.supervision.annotations import AnnotatedImage
from cosegment.tasks.supervision.supervised_model import compute_annotated_fractions

CLASS_SCORER_RIDGE = 1.0  # Relative to a region of weight 1.
CLASS_BALANCE_EXPONENT = 0.5  # A class's weight is its area to this negative power, to offset the background.
BASIS_SMOOTHING_WEIGHT = 0.3  # Weight of the scores' projection onto the image's Laplacian basis.
NEIGHBOR_WEIGHT = 0.3  # Weight of the scores that are transported from neighboring images.
SOFTMAX_TEMPERATURE = 0.03  # Score difference within which classes divide a region between them.
SELF_TRAINING_ITERATIONS = 2  # With more iterations, a class expands into similar classes.
MAX_TRAINING_IMAGES = 256  # This many images suffice for self-training.
REGION_STRIDE = 3  # Subsampling of the pseudo-labeled regions in a large set.
ANNOTATED_REGION_WEIGHT = 5.0  # Relative to a pseudo-labeled region.
INITIAL_MODEL_WEIGHT = 0.3  # Weight of the first fit in each later fit, which limits drift.
PROTOTYPE_COSINE_RANGE = (0.25, 0.45)  # An image's best cosine to a class prototype, from absent to present.
RARE_CLASS_FREQUENCY = 0.25  # Fraction of the images. Object parts are more frequent, however small they are.
PEAK_IMAGE_FRACTION = 0.06  # Fraction of the images, with the highest scores, that define a class's peak.
MAX_CLASS_GAIN = 2.0  # Largest factor by which a class's scores are raised.

# Fraction of each region in each column by image index, of shape (n_regions, 1 + n_classes). NaN is unknown.
type ClassFractions = Mapping[int, np.ndarray]


@stored_type("Classes")
class MulticlassModel:
    """Classifier of regions into the background and several classes.

    Attributes
    ----------
    class_ids : ndarray of shape (n_classes,)
        User-visible ID of each class.
    frequency : ndarray of shape (n_classes,)
        Fraction of the training images that contain each class.
    prototypes : ndarray of shape (n_classes, n_channels)
        Unit-length mean feature of each class.
    class_scorer : LinearModel
        Maps features to a background score and class scores.
    coefficients : ndarray of shape (n_images, basis_size, 1 + n_classes)
        Basis coefficients of the training images' soft class assignments.
    """

    class_ids: np.ndarray = stored_as("numbers")
    frequency: np.ndarray = stored_as("frequency")
    prototypes: np.ndarray = stored_as("looks")
    class_scorer: LinearModel = stored_as("fit")
    coefficients: np.ndarray = stored_as("coefficients")

    @property
    def rare_class_ids(self) -> tuple[int, ...]:
        """IDs of the classes that occur in less than `RARE_CLASS_FREQUENCY` of the images."""
        return tuple(self.class_ids[self.frequency < RARE_CLASS_FREQUENCY].tolist())

    def predict_scores(self, regions: RegionGraph, transported_coefficients: np.ndarray) -> np.ndarray:
        """Predict the class scores of a new image.

        Parameters
        ----------
        regions : RegionGraph
            Regions of the image.
        transported_coefficients : ndarray of shape (basis_size, 1 + n_classes)
            Weighted sum of the nearest references' `coefficients`, mapped to the image's basis.

        Returns
        -------
        ndarray of shape (n_regions, 1 + n_classes)
        """
        scores = _compute_local_scores(self.class_scorer, self.prototypes, regions)
        return _blend_transported_scores(scores, regions.basis, transported_coefficients)


def fit_multiclass_model(
    class_ids: Sequence[int],
    regions: Sequence[Lazy[RegionGraph]],
    spaces: Sequence[FunctionalSpace],
    network: MapNetwork,
    annotated_fractions: ClassFractions,
    pseudo_labels: ClassFractions,
) -> tuple[MulticlassModel, list[np.ndarray]]:
    """Fit a multiclass model to annotations and pseudo-labels, and improve it by self-training.

    Parameters
    ----------
    class_ids : sequence of int
        IDs of the classes.
    regions : sequence of Lazy[RegionGraph]
        Regions of each image.
    spaces : sequence of FunctionalSpace
        Functional space of each image.
    network : MapNetwork
        Functional maps between the images.
    annotated_fractions : mapping of int to ndarray of shape (n_regions, 1 + n_classes)
        Class fractions of the annotated images.
    pseudo_labels : mapping of int to ndarray of shape (n_regions, 1 + n_classes)
        Class fractions from clustering. It is empty if the annotations define the classes.

    Returns
    -------
    model : MulticlassModel
        Fitted model.
    scores : list of ndarray of shape (n_regions, 1 + n_classes)
        Class scores of each image.
    """
    prototypes = _compute_prototypes(regions, {**pseudo_labels, **annotated_fractions})

    def calibrate_and_predict(scorer: LinearModel) -> tuple[LinearModel, list[np.ndarray]]:
        scores = list(
            parallel_map(lambda lazy: _compute_local_scores(scorer, prototypes, lazy.load()), regions)
        )
        gains = _compute_class_gains(scores)
        scores = _apply_annotations([image_scores * gains for image_scores in scores], annotated_fractions)
        transported = network.transport(_project_assignments(spaces, scores))
        scores = [
            _blend_transported_scores(image_scores, space.basis, coefficients)
            for image_scores, space, coefficients in zip(scores, spaces, transported, strict=True)
        ]
        calibrated_scorer = LinearModel(scorer.coefficients * gains, scorer.intercept * gains)
        return calibrated_scorer, _apply_annotations(scores, annotated_fractions)

    initial_scorer = _fit_class_scorer(regions, annotated_fractions, pseudo_labels)
    class_scorer, scores = calibrate_and_predict(initial_scorer)
    training_indices = sample_indices(len(regions), MAX_TRAINING_IMAGES)
    for _ in range(SELF_TRAINING_ITERATIONS):
        pseudo_labels = {index: _compute_soft_assignments(scores[index]) for index in training_indices}
        refitted_scorer = _fit_class_scorer(regions, annotated_fractions, pseudo_labels)
        blended_scorer = _interpolate_models(refitted_scorer, initial_scorer, INITIAL_MODEL_WEIGHT)
        class_scorer, scores = calibrate_and_predict(blended_scorer)

    class_columns = np.arange(1, 1 + len(class_ids))
    frequency = np.mean(
        [np.isin(class_columns, image_scores.argmax(axis=1)) for image_scores in scores], axis=0
    )
    coefficients = _project_assignments(spaces, scores)
    return MulticlassModel(np.array(class_ids), frequency, prototypes, class_scorer, coefficients), scores


def compute_foreground_margin(scores: np.ndarray) -> np.ndarray:
    """Reduce `scores` of shape (..., 1 + n_classes) to foreground scores, above 0.5 where a class wins."""
    return 0.5 + (scores[..., 1:].max(axis=-1) - scores[..., 0]) / 2


def compute_top_class_margin(scores: np.ndarray) -> np.ndarray:
    """Return for each row of `scores` 0.5 plus half the margin of its best class over all other columns."""
    sorted_scores = np.sort(scores[:, 1:], axis=1)
    runner_up_scores = np.maximum(sorted_scores[:, -2], scores[:, 0])
    return 0.5 + (sorted_scores[:, -1] - runner_up_scores) / 2


def compute_class_fractions(
    annotation: AnnotatedImage,
    regions: RegionGraph,
    unsupervised: RegionPredictions,
    class_ids: Sequence[int],
) -> np.ndarray:
    """Convert one annotation to per-region class fractions.

    Foreground without a class takes the classes of the most similar labeled region. If the annotation has no
    class at all, the class fractions of its foreground are NaN.

    Parameters
    ----------
    annotation : AnnotatedImage
        Annotation of the image.
    regions : RegionGraph
        Regions of the image.
    unsupervised : RegionPredictions
        Predictions for the set without annotations. Scribbles are corrections of these.
    class_ids : sequence of int
        IDs of the classes, in column order.

    Returns
    -------
    ndarray of shape (n_regions, 1 + n_classes)
    """
    foreground_fractions = compute_annotated_fractions(annotation, regions, unsupervised)
    background_fractions = 1 - foreground_fractions
    pixel_counts = np.zeros((len(foreground_fractions), 256), np.float32)  # One column per uint8 class ID.
    if instance_annotation := annotation.load_instance_annotation():
        class_map = resize_nearest(instance_annotation.class_map, regions.labels.shape)
        np.add.at(pixel_counts, (regions.labels, class_map), 1)
    pixel_counts = pixel_counts[:, list(class_ids)]

    labeled_indices = np.flatnonzero(pixel_counts.any(axis=1))
    if not len(labeled_indices):
        zero_or_nan = np.where(foreground_fractions == 0, foreground_fractions, np.nan)
        return np.c_[background_fractions, np.outer(zero_or_nan, np.ones_like(pixel_counts[0]))]
    features = to_float32(regions.features)
    nearest_indices = labeled_indices[(features @ features[labeled_indices].T).argmax(axis=1)]
    pixel_counts = pixel_counts[nearest_indices]
    class_fractions = foreground_fractions[:, None] * pixel_counts / pixel_counts.sum(axis=1, keepdims=True)
    return np.c_[background_fractions, class_fractions]


def _fit_class_scorer(
    regions: Sequence[Lazy[RegionGraph]], annotated_fractions: ClassFractions, pseudo_labels: ClassFractions
) -> LinearModel:
    """Fit a class-balanced ridge regression. An image's annotation replaces its pseudo-labels."""
    stride = REGION_STRIDE if len(pseudo_labels) > MAX_TRAINING_IMAGES // REGION_STRIDE else 1
    annotation_weight = ANNOTATED_REGION_WEIGHT if pseudo_labels else 1.0
    # Each value holds the selected regions of an image, their targets and their weight.
    samples = {}
    for index, fractions in pseudo_labels.items():
        samples[index] = (slice(None, None, stride), fractions[::stride], 1.0)
    for index, fractions in annotated_fractions.items():
        samples[index] = (slice(None), fractions, annotation_weight)

    areas = 1 + np.sum(
        [weight * np.nansum(targets, axis=0) for _, targets, weight in samples.values()], axis=0
    )
    balanced_total = (areas ** (1 - CLASS_BALANCE_EXPONENT)).sum()
    class_weights = areas**-CLASS_BALANCE_EXPONENT * areas.sum() / balanced_total
    batches = (
        (regions[index].load().features[rows], targets, weight * targets @ class_weights)
        for index, (rows, targets, weight) in samples.items()
    )
    return fit_ridge(batches, CLASS_SCORER_RIDGE)


def _interpolate_models(start: LinearModel, end: LinearModel, weight: float) -> LinearModel:
    """Return the linear model that is `start` at a `weight` of 0 and `end` at a `weight` of 1."""
    coefficients = start.coefficients + weight * (end.coefficients - start.coefficients)
    intercept = start.intercept + weight * (end.intercept - start.intercept)
    return LinearModel(coefficients, intercept)


def _apply_annotations(scores: Sequence[np.ndarray], annotated_fractions: ClassFractions) -> list[np.ndarray]:
    """Replace the scores of annotated images by their class fractions, except where those are NaN."""
    updated_scores = list(scores)
    for index, fractions in annotated_fractions.items():
        updated_scores[index] = np.where(np.isnan(fractions), scores[index], fractions)
    return updated_scores


def _compute_class_gains(scores: Sequence[np.ndarray]) -> np.ndarray:
    """Return column factors that equalize the peak scores, which are low for classes with few samples."""
    image_peaks = np.sort([image_scores[:, 1:].max(axis=0) for image_scores in scores], axis=0)
    top_count = max(2, int(PEAK_IMAGE_FRACTION * len(scores)))
    class_peaks = image_peaks[-top_count:].mean(axis=0).clip(EPSILON)
    return np.r_[1, np.minimum(class_peaks.mean() / class_peaks, MAX_CLASS_GAIN)].astype(np.float32)


def _compute_prototypes(regions: Sequence[Lazy[RegionGraph]], class_fractions: ClassFractions) -> np.ndarray:
    """Return the unit-length mean feature of each class. Images have equal weight, whatever its area."""
    image_means = []
    for index, fractions in class_fractions.items():
        weights = np.nan_to_num(fractions[:, 1:])
        image_means.append((weights / (weights.sum(axis=0) + 1)).T @ regions[index].load().features)
    return normalize_l2(np.sum(image_means, axis=0))


def _compute_local_scores(
    class_scorer: LinearModel, prototypes: np.ndarray, regions: RegionGraph
) -> np.ndarray:
    """Return an image's smoothed class scores, without the contribution of its neighbors."""
    features = to_float32(regions.features)
    scores = class_scorer.predict(features)
    # The scorer assigns any object to the nearest class, so a class also needs a region near its prototype.
    class_presence = np.interp((features @ prototypes.T).max(axis=0), PROTOTYPE_COSINE_RANGE, (0, 1))
    scores[:, 0] += (1 - class_presence.max()) * (1 - scores[:, 0]) / 2
    scores[:, 1:] *= class_presence
    smoothed_scores = regions.basis.expand(regions.basis.project(scores))
    return scores + BASIS_SMOOTHING_WEIGHT * (smoothed_scores - scores)


def _blend_transported_scores(
    scores: np.ndarray, basis: LaplacianBasis, coefficients: np.ndarray
) -> np.ndarray:
    """Blend `scores` with the `coefficients` that were transported from the image's neighbors."""
    transported_scores = basis.expand(coefficients)
    # The neighbors' weights need not sum to 1, and an image can have no neighbor.
    total_weight = np.average(transported_scores.sum(axis=1), weights=basis.mass)
    if total_weight > EPSILON:
        return scores + NEIGHBOR_WEIGHT * (transported_scores / np.float32(total_weight) - scores)
    return scores


def _project_assignments(spaces: Sequence[FunctionalSpace], scores: Sequence[np.ndarray]) -> np.ndarray:
    """Return the soft assignments' coefficients, of shape (n_images, basis_size, 1 + n_classes)."""
    coefficients = [
        space.basis.project(_compute_soft_assignments(image_scores))
        for space, image_scores in zip(spaces, scores, strict=True)
    ]
    return np.array(coefficients)


def _compute_soft_assignments(scores: np.ndarray) -> np.ndarray:
    """Convert each row of `scores` to nearly one-hot class fractions."""
    return softmax(scores / SOFTMAX_TEMPERATURE, axis=1)
