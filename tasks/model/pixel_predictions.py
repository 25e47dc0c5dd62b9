"""Per-pixel classes and confidence, derived from a model's predictions on regions."""

import math
from functools import partial
from itertools import batched, chain

import numpy as np

from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.model.class_assignment import (
    MAX_CLASSES_PER_BATCH,
    find_candidate_columns,
    iter_class_probabilities,
    refine_on_tokens_multiclass,
)
from cosegment.tasks.numerics.arrays import EPSILON
from cosegment.tasks.postprocessing.predictions import RegionPredictions
from cosegment.tasks.refinement.pixel_prior import ScoreRefiner, refine_on_tokens, refine_on_tokens_supervised
from cosegment.tasks.refinement.pixel_segmentation import PriorSolver

# With this lower bound, instances in an image of zero confidence still rank by their pixels.
MIN_IMAGE_CONFIDENCE = 0.01


def select_score_refiner(predictions: RegionPredictions) -> ScoreRefiner:
    """Return the token-level refiner that was fitted to the group, or else the per-image one."""
    if predictions.class_scorer:
        return partial(refine_on_tokens_multiclass, predictions.class_scorer)
    if refiner := predictions.supervised_refiner:
        return partial(refine_on_tokens_supervised, refiner.linear_model, refiner.weight)
    return refine_on_tokens


def classify_pixels(
    image: np.ndarray,
    predictions: RegionPredictions,
    image_index: int,
    region_labels: np.ndarray,
    feature_map: FeatureMap | None,
    solve: PriorSolver | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Assign each pixel the candidate class with the highest random walker potential.

    Parameters
    ----------
    image : ndarray of shape (h, w, 3), uint8
        Image at working resolution.
    predictions : RegionPredictions
        Predictions of a multiclass model.
    image_index : int
        Index of the image in `predictions`.
    region_labels : ndarray of int
        Region index of each pixel.
    feature_map : FeatureMap or None
        Backbone features, for the token-level class scorer.
    solve : callable or None
        Random walker. If None, the class priors are compared directly.

    Returns
    -------
    class_map : ndarray of shape (h, w), uint8
        Class ID of each pixel, given that it is foreground.
    confidence : ndarray of shape (h, w)
        Potential of that class, as a fraction of the sum over classes.

    Notes
    -----
    With only one candidate class, both results have shape (1, 1).
    """
    token_scores = None
    if predictions.class_scorer and feature_map:
        token_scores = predictions.class_scorer.predict(feature_map.to_unit_features())
    region_scores = predictions.class_scores[image_index]
    columns = find_candidate_columns(region_scores, region_labels, token_scores)
    class_ids = np.array(predictions.class_ids, np.uint8)[columns - 1]  # Column 0 is the background.
    if len(columns) == 1:
        return class_ids.reshape(1, 1), np.ones((1, 1), np.float32)

    potentials = iter_class_probabilities(region_scores, region_labels, token_scores, columns, image.shape)
    if solve:
        batches = batched(potentials, MAX_CLASSES_PER_BATCH, strict=False)
        potentials = chain.from_iterable(solve(image, np.array(priors)) for priors in batches)
    class_map = np.full(image.shape[:2], class_ids[0])
    max_potentials = np.zeros(image.shape[:2], np.float32)
    potential_sums = np.zeros(image.shape[:2], np.float32)
    for class_id, class_potentials in zip(class_ids, potentials, strict=True):
        class_map[class_potentials > max_potentials] = class_id
        np.maximum(max_potentials, class_potentials, out=max_potentials)
        potential_sums += class_potentials
    return class_map, max_potentials / (potential_sums + EPSILON)


def compute_pixel_confidence(image_confidence: float, potentials: np.ndarray) -> np.ndarray:
    """Compute the confidence that each pixel is foreground.

    Parameters
    ----------
    image_confidence : float
        Confidence of the model in the whole image, from 0 to 1.
    potentials : ndarray of shape (h, w)
        Random walker potentials, from 0 to 1.

    Returns
    -------
    ndarray of shape (h, w)
        Values from 0 to 1, which are 0 where the potential is at most 0.5.
    """
    image_weight = math.sqrt(max(image_confidence, MIN_IMAGE_CONFIDENCE))
    return image_weight * (2 * potentials - 1).clip(0)
