"""Choice of the fusion parameters from out-of-fold predictions for the annotated images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from cosegment.core.settings import RandomWalkerSettings
from cosegment.tasks.numerics.arrays import sample_indices
from cosegment.tasks.pixel_classifier.sampling import UNKNOWN, AnnotatedTile
from cosegment.tasks.pixel_classifier.segmentation import (
    FusionParameters,
    MapEvidence,
    PixelPrediction,
    label_instances,
    resize_logits,
    walk_tile,
)
from cosegment.tasks.pixel_classifier.tiling import WorkingScale

MAP_WEIGHTS = (0.0, 0.15, 0.3, 0.5, 0.7, 0.85)
BIASES = (-2.0, -1.0, 0.0, 1.0, 2.0)
MIN_PEAKS = (0.0, 0.5, 1.0)
MIN_PROMINENCES = (5, 10, 20, 40, 256)
# On a few images the best candidate is mostly noise, so the search starts from Gaussian priors: the means and
# standard deviations of the weight and the bias. The maps resolve large objects far better than small ones.
SMALL_OBJECT_PRIOR = (0.2, 0.0), (0.15, 1.0)
LARGE_OBJECT_PRIOR = (0.6, 0.0), (0.25, 1.0)
MIN_STANDARD_ERROR = 0.003  # Of a difference in IoU or F1; a few images can agree by chance.
# The classifier is used if it raises the cross-validated score by this much. A tie goes to the classifier for
# small objects, because it also works on denser and larger images than the annotated ones.
MIN_SMALL_OBJECT_GAIN = -0.005
MIN_LARGE_OBJECT_GAIN = 0.01
MIN_LARGE_MULTICLASS_GAIN = 0.03  # Withholding an image of a rare class handicaps the maps most.
MAX_SEARCH_PIXELS = 5000  # Per tile, in the search for the weight and the bias.
MIN_CONTESTED_LOGIT = -3.0  # No candidate makes a pixel foreground if both sources are below this.


@dataclass(frozen=True)
class HeldOutTile:
    """An annotated tile, with the predictions of models that were fitted without its image.

    Attributes
    ----------
    image_index : int
        Identifies the tiles of one image.
    annotated : AnnotatedTile
    logits : ndarray of shape (n_classes + 2, h, w)
        Output of the classifier.
    evidence : MapEvidence
        The maps' evidence, of shape (H, W).
    map_class_indices, map_instance_map : ndarray of shape (H, W)
        The final result of the pipeline without the classifier.
    """

    image_index: int
    annotated: AnnotatedTile
    logits: np.ndarray
    evidence: MapEvidence
    map_class_indices: np.ndarray
    map_instance_map: np.ndarray


@dataclass(frozen=True)
class ValidationResult:
    """The outcome of cross-validation.

    Attributes
    ----------
    fusion : FusionParameters or None
        None if the pipeline is better without the classifier.
    class_iou : ndarray of shape (n_classes,)
        Cross-validated IoU of the chosen alternative, from 0 to 1. NaN for a class without annotated pixels.
    """

    fusion: FusionParameters | None
    class_iou: np.ndarray


def cross_validate(
    tiles: Iterable[HeldOutTile],
    class_count: int,
    scale: WorkingScale,
    settings: RandomWalkerSettings,
    has_instances: bool,
) -> ValidationResult:
    """Choose how to fuse the classifier with the maps, and whether to use it at all.

    Parameters
    ----------
    tiles : iterable of HeldOutTile
        It is iterated several times, and may load one tile at a time.
    class_count : int
        Number of foreground classes.
    scale : WorkingScale
    settings : RandomWalkerSettings
    has_instances : bool
        Whether the user annotated the instances, so that their F1 counts towards the choice.
    """
    fusion = _select_weight_and_bias(tiles, class_count, scale)
    image_indices, annotations, predictions, map_overlaps, map_matches = [], [], [], [], []
    for tile in tiles:
        annotated = tile.annotated
        image_indices.append(tile.image_index)
        annotations.append(annotated)
        predictions.append(
            walk_tile(annotated.rgb, tile.logits, tile.evidence, None, fusion, scale, settings)
        )
        map_overlaps.append(count_overlaps(tile.map_class_indices, annotated.class_indices, class_count))
        map_matches.append(count_matches(tile.map_instance_map, annotated.instance_map))

    def count_all_overlaps(candidate: FusionParameters) -> np.ndarray:
        overlaps = [
            count_overlaps(
                prediction.class_indices * (label_instances(prediction, candidate) > 0),
                annotated.class_indices,
                class_count,
            )
            for prediction, annotated in zip(predictions, annotations, strict=True)
        ]
        return _sum_by_image(overlaps, image_indices)

    instance_gain = 0.0
    if scale.has_small_objects:
        fusion, f1_score = _select_prominence(predictions, annotations, image_indices, fusion)
        if has_instances:
            instance_gain = f1_score - _compute_f1(_sum_by_image(map_matches, image_indices)).mean()
        scores = [_score_images(count_all_overlaps(replace(fusion, min_peak=peak))) for peak in MIN_PEAKS]
        fusion = replace(fusion, min_peak=float(average_candidates(MIN_PEAKS, scores)))

    with_classifier = count_all_overlaps(fusion)
    without_classifier = _sum_by_image(map_overlaps, image_indices)
    gain = score_overlaps(with_classifier) - score_overlaps(without_classifier)
    if scale.has_small_objects:
        min_gain = MIN_SMALL_OBJECT_GAIN - max(instance_gain, 0)
    else:
        # The maps are rarely far behind on large objects, so the gain must also exceed its standard error.
        image_gains = _score_images(with_classifier) - _score_images(without_classifier)
        min_gain = MIN_LARGE_OBJECT_GAIN if class_count == 1 else MIN_LARGE_MULTICLASS_GAIN
        min_gain += image_gains.std() / max(len(image_gains) - 1, 1) ** 0.5
    class_iou = compute_class_iou(with_classifier)
    # The classifier would suppress a class that it has never seen.
    if gain < min_gain or np.isnan(class_iou).any():
        return ValidationResult(None, compute_class_iou(without_classifier))
    return ValidationResult(fusion, class_iou)


def count_overlaps(predicted: np.ndarray, expected: np.ndarray, class_count: int) -> np.ndarray:
    """Return the intersection, the union and the expected area of each class, as (3, n_classes).

    Both arguments hold class indices. Pixels that are `UNKNOWN` in `expected` are ignored.
    """
    is_known = expected != UNKNOWN
    intersection, predicted_area, expected_area = (
        np.bincount(indices, minlength=class_count + 1)[1:]
        for indices in (expected[predicted == expected], predicted[is_known], expected[is_known])
    )
    return np.array([intersection, predicted_area + expected_area - intersection, expected_area])


def compute_class_iou(overlaps: np.ndarray) -> np.ndarray:
    """Return each class's IoU from `count_overlaps` of each image, of shape (n_images, 3, n_classes).

    A single class is averaged over the images that contain it. Several classes are pooled over all images.
    """
    if overlaps.shape[2] == 1 and overlaps[:, 2].any():
        intersections, unions, _ = overlaps[overlaps[:, 2, 0] > 0].transpose(1, 0, 2)
        return (intersections / unions).mean(axis=0)
    intersection, union, expected_area = overlaps.sum(axis=0)
    return np.divide(intersection, union, out=np.full(len(union), np.nan), where=expected_area > 0)


def score_overlaps(overlaps: np.ndarray) -> float:
    """Return the mean IoU, in which an image with an empty annotation scores 1 only if its mask is empty."""
    is_empty = ~overlaps[:, 2].any(axis=1)
    total = np.count_nonzero(~overlaps[is_empty, 1].any(axis=1))
    if not is_empty.all():
        total += np.count_nonzero(~is_empty) * np.nanmean(compute_class_iou(overlaps))
    return float(total / len(overlaps))


def count_matches(predicted: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the number of instance pairs with an IoU above 0.5, and the number of instances in both maps."""
    predicted_areas = np.bincount(predicted.ravel())
    expected_areas = np.bincount(expected.ravel())
    is_shared = (predicted > 0) & (expected > 0)
    codes = predicted[is_shared].astype(np.int64) * len(expected_areas) + expected[is_shared]
    pairs, intersections = np.unique(codes, return_counts=True)
    predicted_ids, expected_ids = np.divmod(pairs, len(expected_areas))
    unions = predicted_areas[predicted_ids] + expected_areas[expected_ids] - intersections
    instance_count = np.count_nonzero(predicted_areas[1:]) + np.count_nonzero(expected_areas[1:])
    return np.array([np.count_nonzero(2 * intersections > unions), instance_count])


def average_candidates(candidates: ArrayLike, scores: ArrayLike, log_prior: ArrayLike = 0.0) -> np.ndarray:
    """Average parameter values, with weights that favor a high mean score as far as the images agree on it.

    Parameters
    ----------
    candidates : array-like of shape (n_candidates, ...)
    scores : array-like of shape (n_candidates, n_images)
    log_prior : array-like of shape (n_candidates,), optional
    """
    scores = np.asarray(scores)
    differences = scores - scores.mean(axis=0)
    standard_error = np.sqrt(differences.var(axis=1).mean() / max(scores.shape[1] - 1, 1))
    weights = softmax(scores.mean(axis=1) / (standard_error + MIN_STANDARD_ERROR) + log_prior)
    return weights @ np.asarray(candidates)


def _select_weight_and_bias(
    tiles: Iterable[HeldOutTile], class_count: int, scale: WorkingScale
) -> FusionParameters:
    """Search a grid by thresholding the fused logits of a sample of pixels, without the random walk."""
    candidates = list(product(MAP_WEIGHTS, BIASES))
    image_indices, overlaps = [], []
    for tile in tiles:
        expected = tile.annotated.class_indices.ravel()
        logits = resize_logits(tile.logits[:-1], tile.annotated.rgb.shape).reshape(class_count + 1, -1)
        potentials = tile.evidence.potentials.ravel()
        is_contested = (
            (expected > 0) | (potentials > 0.5) | (logits[1:].max(0) - logits[0] > MIN_CONTESTED_LOGIT)
        )
        contested = np.flatnonzero(is_contested & (expected != UNKNOWN))
        sample = contested[sample_indices(len(contested), MAX_SEARCH_PIXELS)]
        evidence = MapEvidence(potentials[sample], tile.evidence.class_indices.ravel()[sample])
        sampled_logits = logits[:, sample], evidence.compute_logits(class_count)

        tile_overlaps = []
        for candidate in candidates:
            foreground_logit, class_indices = FusionParameters(*candidate).fuse_logits(*sampled_logits)
            tile_overlaps.append(
                count_overlaps(class_indices * (foreground_logit > 0), expected[sample], class_count)
            )
        image_indices.append(tile.image_index)
        overlaps.append(np.array(tile_overlaps) * len(contested) / max(len(sample), 1))

    by_candidate = _sum_by_image(overlaps, image_indices).swapaxes(0, 1)
    # The instance threshold, which is chosen later, decides whether an image is empty.
    has_foreground = by_candidate[0, :, 2].any(axis=1)
    scores = [_score_images(candidate_overlaps[has_foreground]) for candidate_overlaps in by_candidate]
    means, deviations = SMALL_OBJECT_PRIOR if scale.has_small_objects else LARGE_OBJECT_PRIOR
    log_prior = -np.square(np.subtract(candidates, means) / deviations).sum(axis=1) / 2
    return FusionParameters(*average_candidates(candidates, scores, log_prior).tolist())


def _select_prominence(
    predictions: Sequence[PixelPrediction],
    annotations: Sequence[AnnotatedTile],
    image_indices: Sequence[int],
    fusion: FusionParameters,
) -> tuple[FusionParameters, float]:
    """Return `fusion` with the `min_prominence` that matches the annotated instances, and its F1 score."""
    scores = []
    for prominence in MIN_PROMINENCES:
        candidate = replace(fusion, min_prominence=prominence)
        matches = [
            count_matches(label_instances(prediction, candidate), annotated.instance_map)
            for prediction, annotated in zip(predictions, annotations, strict=True)
        ]
        scores.append(_compute_f1(_sum_by_image(matches, image_indices)))
    prominence = round(float(np.exp(average_candidates(np.log(MIN_PROMINENCES), scores))))
    return replace(fusion, min_prominence=prominence), float(np.mean(scores, axis=1).max())


def _compute_f1(matches: np.ndarray) -> np.ndarray:
    """Return the F1 score of each row of `count_matches`."""
    return 2 * matches[:, 0] / matches[:, 1].clip(1)


def _score_images(overlaps: np.ndarray) -> np.ndarray:
    """Return `score_overlaps` of each image by itself."""
    return np.array([score_overlaps(image_overlaps[None]) for image_overlaps in overlaps])


def _sum_by_image(counts: Sequence[np.ndarray], image_indices: Sequence[int]) -> np.ndarray:
    """Add up the counts of the tiles of each image."""
    stacked = np.array(counts)
    return np.array(
        [stacked[np.equal(image_indices, index)].sum(axis=0) for index in sorted(set(image_indices))]
    )
