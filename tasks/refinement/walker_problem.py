"""Construction of the random walker problem from an image, a prior and seeds."""

import numpy as np

from cosegment.core.settings import RandomWalkerSettings
from cosegment.tasks.random_walker.problem import (
    RandomWalkerProblem,
    compute_edge_weights,
    convert_to_smoothed_lab,
    seed_border_as_background,
)
from cosegment.tasks.supervision.seeds import resize_seeds

MIN_PRIOR_CONFIDENCE = 0.02  # Weight of a prior of 0.5, relative to one of 0 or 1. Edges decide there.
MIN_EDGE_WEIGHT = 1e-3  # Lower bound on an edge weight, which keeps the pixel graph connected.
MIN_EDGE_WEIGHT_WITHOUT_PRIOR = 1e-5  # Lower, because without a prior the solution leaks through weak edges.


def build_random_walker_problem(
    image: np.ndarray, prior: np.ndarray | None, seeds: np.ndarray | None, settings: RandomWalkerSettings
) -> RandomWalkerProblem:
    """Build the random walker problem of one image.

    Parameters
    ----------
    image : ndarray of shape (h, w, 3), dtype uint8
        RGB image at working resolution.
    prior : ndarray of shape (h, w) or None
        Foreground probability of each pixel. If None, only the seeds and the border constrain the result.
    seeds : ndarray of shape (H, W), dtype uint8, or None
        Full-resolution seeds.
    settings : RandomWalkerSettings
        Edge contrast and prior weight.

    Returns
    -------
    RandomWalkerProblem
    """
    if seeds is not None:
        seeds = resize_seeds(seeds, image.shape)
    if prior is None:
        if seeds is None:
            seeds = np.zeros(image.shape[:2], np.uint8)
        lab_image = convert_to_smoothed_lab(image)
        edge_weights = compute_edge_weights(lab_image, settings.contrast, MIN_EDGE_WEIGHT_WITHOUT_PRIOR)
        return RandomWalkerProblem(edge_weights, seeds=seed_border_as_background(seeds))
    confidence = settings.prior_weight * ((2 * prior - 1) ** 2 + MIN_PRIOR_CONFIDENCE)
    edge_weights = compute_edge_weights(image, settings.contrast, MIN_EDGE_WEIGHT)
    return RandomWalkerProblem(edge_weights, prior, confidence, seeds)
