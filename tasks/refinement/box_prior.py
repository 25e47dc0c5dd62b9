"""Foreground prior from a bounding box: features that are more frequent inside the box than around it."""

import numpy as np

from cosegment.core.bounding_box import BoundingBox
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.features.thresholding import normalize_by_otsu
from cosegment.tasks.numerics.arrays import EPSILON, resize_image
from cosegment.tasks.numerics.ridge import compute_cosine_kernel
from cosegment.tasks.refinement.pixel_prior import compute_pixel_prior, refine_on_tokens

CONTEXT_MARGIN = 0.2  # Background included around a box, as a fraction of the box's size.
CONTEXT_PADDING = 2  # Pixels added to that margin, so that a tiny box also has background.
VOTE_KERNEL_SCALE = 0.2  # Cosine distance within which patches show the same category.
ATTENTION_WEIGHT = 0.03  # Weight of the backbone's standardized attention, which breaks ties.


def compute_context_box(box: BoundingBox, image_shape: tuple[int, ...]) -> tuple[BoundingBox, BoundingBox]:
    """Compute the crop that contains a box and its surrounding background.

    Parameters
    ----------
    box : BoundingBox
        Box in image coordinates.
    image_shape : tuple of int
        Height and width of the image.

    Returns
    -------
    crop_box : BoundingBox
        Crop in image coordinates.
    relative_box : BoundingBox
        `box` in the coordinates of the crop.
    """
    margin = round(CONTEXT_MARGIN * np.sqrt(box.height * box.width)) + CONTEXT_PADDING
    crop_box = box.expand(margin).clip(image_shape)
    top = box.top - crop_box.top
    left = box.left - crop_box.left
    return crop_box, BoundingBox(top, top + box.height, left, left + box.width)


def compute_box_prior(
    image: np.ndarray, box: BoundingBox, crop_shape: tuple[int, ...], feature_map: FeatureMap | None
) -> np.ndarray:
    """Compute the foreground probability of each pixel from a bounding box.

    Parameters
    ----------
    image : ndarray of shape (h, w, 3), dtype uint8
        RGB crop around the box, at any resolution.
    box : BoundingBox
        Box in the coordinates of the full-resolution crop.
    crop_shape : tuple of int
        Height and width of the full-resolution crop.
    feature_map : FeatureMap or None
        Tokens of the crop, or None without a backbone.

    Returns
    -------
    ndarray of shape (h, w)
        Probabilities, which are 0 outside the box.
    """
    y = _compute_center_distances(image.shape[0], crop_shape[0], box.top, box.bottom)[:, None]
    x = _compute_center_distances(image.shape[1], crop_shape[1], box.left, box.right)
    is_inside = (y < 1) & (x < 1)
    # An object covers the center of its box, and seldom the corners.
    scores = (is_inside * (1 - (y**2 + x**2) / 2)).astype(np.float32)
    if feature_map:
        scores = is_inside * resize_image(_average_over_similar_patches(scores, feature_map), image.shape)
    return is_inside * compute_pixel_prior(image, scores, feature_map, None, refine_on_tokens, 0)


def _compute_center_distances(pixel_count: int, crop_length: int, start: int, stop: int) -> np.ndarray:
    """Return each pixel's distance from the box's center on one axis, which is 1 at `start` and `stop`."""
    doubled_coordinates = (2 * np.arange(pixel_count) + 1) * crop_length / pixel_count
    return np.abs(doubled_coordinates - start - stop) / (stop - start)


def _average_over_similar_patches(scores: np.ndarray, feature_map: FeatureMap) -> np.ndarray:
    """Return for each patch the normalized, kernel-weighted mean of `scores` over the other patches."""
    assert feature_map.attention is not None
    tokens = feature_map.to_unit_features()
    attention = feature_map.attention.mean(axis=2, dtype=np.float32).ravel()
    features = tokens.reshape(len(attention), -1)
    kernel = compute_cosine_kernel(features, features, VOTE_KERNEL_SCALE)
    np.fill_diagonal(kernel, EPSILON)
    patch_scores = kernel @ resize_image(scores, tokens.shape).ravel() / kernel.sum(axis=1)
    patch_scores += ATTENTION_WEIGHT * (attention - attention.mean()) / (attention.std() + EPSILON)
    patch_scores = normalize_by_otsu(patch_scores, np.ones(len(patch_scores)))
    return patch_scores.reshape(tokens.shape[:2]).astype(np.float32)
