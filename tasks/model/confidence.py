"""Confidence of predicted masks, and selection of the images to annotate next."""

from collections.abc import Sequence

import numpy as np

from cosegment.tasks.functional_maps.image_graph import ImageGraph
from cosegment.tasks.numerics.arrays import EPSILON

STABILITY_MARGIN = 0.15  # Change of the score threshold that should leave a confident mask nearly unchanged.
PIXEL_STABILITY_MARGIN = 0.3  # The same for random walker potentials, which are closer to 0 and 1.
MIXED_SET_CONFIDENCE_FACTOR = 0.2  # Keeps mask confidence below 0.5 if the images have no class in common.
MAX_GREEDY_SUGGESTIONS = 100  # Images selected to complement each other. The rest are ordered by confidence.


def compute_stability(scores: Sequence[np.ndarray], area: np.ndarray) -> float:
    """Compute the IoU of the masks at a high and a low threshold, which correlates with the true IoU.

    Parameters
    ----------
    scores : sequence of ndarray of shape (n_regions,)
        Alternative foreground scores of one image. Disagreement between them lowers the result.
    area : ndarray of shape (n_regions,)
        Area of each region.

    Returns
    -------
    float
        Stability, from 0 to 1.
    """
    inner_mask = np.min(scores, axis=0) > 0.5 + STABILITY_MARGIN
    outer_mask = np.max(scores, axis=0) > 0.5 - STABILITY_MARGIN
    return float(area @ inner_mask / (area @ outer_mask + EPSILON))


def compute_image_confidence(
    stability: np.ndarray, presence_scores: np.ndarray, is_present: np.ndarray, is_mixed: bool = False
) -> np.ndarray:
    """Compute the region-level confidence of each image.

    Parameters
    ----------
    stability : ndarray of shape (n_images,)
        Results of `compute_stability`.
    presence_scores : ndarray of shape (n_images,)
        Presence scores. A score near 0 lowers the confidence of either decision.
    is_present : ndarray of shape (n_images,), dtype bool
        Whether each image is predicted to contain the object.
    is_mixed : bool, default=False
        Whether the images have no single class in common.

    Returns
    -------
    ndarray of shape (n_images,)
        Confidence, from 0 to 1.
    """
    present_confidence = stability * (1 + presence_scores.clip(0, 1)) / 2
    absent_confidence = (-presence_scores).clip(0, 1) / 2
    confidence = np.where(is_present, present_confidence, absent_confidence)
    return confidence * (MIXED_SET_CONFIDENCE_FACTOR if is_mixed else 1)


def compute_mask_confidence(image_confidence: float, is_present: bool, potentials: np.ndarray) -> float:
    """Combine an image's confidence with the stability of its random walker potentials.

    Parameters
    ----------
    image_confidence : float
        Result of `compute_image_confidence`.
    is_present : bool
        Whether the image is predicted to contain the object.
    potentials : ndarray of shape (h, w)
        Foreground probability of each pixel.

    Returns
    -------
    float
        Confidence, from 0 to 1. It is at most 0.25 if the object is absent, to prompt an early review.
    """
    if not is_present:
        return image_confidence / 2
    inner_area = np.count_nonzero(potentials > 0.5 + PIXEL_STABILITY_MARGIN)
    outer_area = np.count_nonzero(potentials > 0.5 - PIXEL_STABILITY_MARGIN)
    return float(np.sqrt(image_confidence) * inner_area / max(outer_area, 1))


def rank_images_for_annotation(
    graph: ImageGraph,
    foreground_descriptors: np.ndarray,
    confidence: np.ndarray,
    annotated_indices: Sequence[int],
) -> list[int]:
    """Order the images greedily by how much uncertainty an annotation removes from them and their neighbors.

    Parameters
    ----------
    graph : ImageGraph
        Neighborhood graph of the images.
    foreground_descriptors : ndarray of shape (n_images, n_channels)
        Unit-length mean foreground feature of each image.
    confidence : ndarray of shape (n_images,)
        Confidence of each image, from 0 to 1.
    annotated_indices : sequence of int
        Images that are already annotated. They come first.

    Returns
    -------
    list of int
        Permutation of the image indices.
    """
    image_indices = np.arange(graph.image_count)
    # Self-loops account for the uncertainty of the annotated image itself.
    sources = np.r_[graph.sources, image_indices]
    targets = np.r_[graph.targets, image_indices]
    cosines = np.einsum("ec,ec->e", foreground_descriptors[sources], foreground_descriptors[targets])
    edge_coverage = cosines.clip(0) ** 2
    uncertainty = 1 - confidence

    coverage = np.zeros(graph.image_count)
    order: list[int] = []
    for step in range(min(graph.image_count, len(annotated_indices) + MAX_GREEDY_SUGGESTIONS)):
        gains = np.bincount(sources, uncertainty[targets] * (edge_coverage - coverage[targets]).clip(0))
        gains[order] = -1
        selected_index = annotated_indices[step] if step < len(annotated_indices) else int(gains.argmax())
        order.append(selected_index)
        is_outgoing = sources == selected_index
        np.maximum.at(coverage, targets[is_outgoing], edge_coverage[is_outgoing])

    remaining_indices = np.setdiff1d(image_indices, order)
    return order + remaining_indices[np.argsort(confidence[remaining_indices], kind="stable")].tolist()
