"""Pixel priors from SAM 2 mask proposals, which refine an instance's boundary but never select the object."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import find_objects, label, map_coordinates
from scipy.special import expit, logit

from cosegment.core.bounding_box import BoundingBox
from cosegment.tasks.networks.mask_proposals import MaskProposals
from cosegment.tasks.numerics.arrays import EPSILON, resize_image

MAX_PROMPTS = 64  # Prompts per image. The largest instances are selected.
MIN_RELATIVE_BOX_SIZE = 1 / 40  # Fraction of the image size. A smaller box covers too few of SAM 2's logits.
PREDICTED_IOU_WEIGHT = 0.3  # Weight of SAM 2's predicted IoU, relative to a proposal's IoU with the instance.
# A proposal's reliability is the product of both IoUs. Its weight grows linearly over this range.
RELIABILITY_RANGE = (0.3, 0.9)
MAX_PROPOSAL_WEIGHT = 2.0  # Weight of SAM 2's logits, relative to the log-odds of the prior.
LOG_ODDS_SCALE = 3.0  # Sharpens the prior, which the first random walk has already smoothed.
PROBABILITY_RANGE = (0.005, 0.995)  # Probabilities are clipped to this, so that their log-odds are finite.


def is_valid_prompt_size(boxes: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
    """Test which boxes are large enough to use as prompts.

    Parameters
    ----------
    boxes : ndarray of shape (n_boxes, 4)
        Left, top, right and bottom, in pixels.
    image_shape : tuple of int
        Height and width of the image.

    Returns
    -------
    ndarray of shape (n_boxes,), dtype bool
    """
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return areas >= MIN_RELATIVE_BOX_SIZE**2 * image_shape[0] * image_shape[1]


def select_box_prompts(instance_map: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Select the largest instances as box prompts.

    Parameters
    ----------
    instance_map : ndarray of shape (h, w)
        Instance ID of each pixel.

    Returns
    -------
    instance_ids : ndarray of shape (n_prompts,)
        IDs in order of decreasing area.
    boxes : ndarray of shape (n_prompts, 4)
        Left, top, right and bottom, in pixels.
    """
    areas = np.bincount(instance_map.ravel())[1:]
    prompt_count = min(MAX_PROMPTS, np.count_nonzero(areas))
    indices = np.argsort(-areas, kind="stable")[:prompt_count]
    object_slices = find_objects(instance_map)
    selected_slices = [object_slices[index] for index in indices]
    boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in selected_slices]).reshape(-1, 4)
    is_valid = is_valid_prompt_size(boxes, instance_map.shape)
    return indices[is_valid] + 1, boxes[is_valid]


def refine_prior_with_proposals(
    prior: np.ndarray, instance_map: np.ndarray, prompted_ids: np.ndarray, proposals: Sequence[MaskProposals]
) -> np.ndarray:
    """Add the proposals that overlap each instance best to the log-odds of a prior.

    A proposal counts more the better it agrees with the instance, and the higher its predicted IoU.
    An instance keeps its prior if it was not prompted, or if no proposal is reliable.

    Parameters
    ----------
    prior : ndarray of shape (h, w)
        Foreground probability of each pixel.
    instance_map : ndarray of shape (h, w)
        Instance ID of each pixel.
    prompted_ids : ndarray of shape (n_prompts,)
        IDs of the prompted instances.
    proposals : sequence of MaskProposals
        Output of SAM 2 for each prompt.

    Returns
    -------
    ndarray of shape (h, w)
        Foreground probability of each pixel.
    """
    foreground_evidence = np.zeros(prior.shape, np.float32)
    background_evidence = np.zeros(prior.shape, np.float32)
    for instance_id, candidates in zip(prompted_ids, proposals, strict=True):
        mask = instance_map == instance_id
        evidence = _compute_evidence(mask, candidates)
        foreground_evidence = np.maximum(foreground_evidence, evidence)
        background_evidence[mask] = evidence[mask]  # A proposal says nothing against other instances.
    evidence = np.where(foreground_evidence > 0, foreground_evidence, background_evidence)
    return expit(LOG_ODDS_SCALE * (logit(prior.clip(*PROBABILITY_RANGE)) + evidence))


def _compute_evidence(mask: np.ndarray, proposals: MaskProposals) -> np.ndarray:
    """Return the logits (h, w) of the `proposals` that match an instance's `mask`, scaled by reliability."""
    coarse_mask = resize_image(mask.astype(np.float32), proposals.logits.shape[1:])
    proposal_masks = proposals.logits > 0
    intersections = np.minimum(coarse_mask, proposal_masks).sum(axis=(1, 2))
    unions = np.maximum(coarse_mask, proposal_masks).sum(axis=(1, 2))
    ious = intersections / (unions + EPSILON)
    weights, logits = proposals.blend_logits(ious + PREDICTED_IOU_WEIGHT * proposals.predicted_iou)
    reliability = (weights @ ious) * (weights @ proposals.predicted_iou)
    weight = np.float32(np.interp(reliability, RELIABILITY_RANGE, (0, MAX_PROPOSAL_WEIGHT)))
    return resize_image(weight * logits, mask.shape)


def select_box_at_point(
    proposals: MaskProposals, x: int, y: int, image_shape: tuple[int, ...]
) -> BoundingBox | None:
    """Return the box of the object at pixel (`x`, `y`), from the `proposals` for that point.

    The object is the connected component at the point, in the alternative with the highest predicted IoU
    that contains the point. If none contains it, the result is None.
    """
    for index in 1 + np.argsort(-proposals.predicted_iou[1:]):
        components, _ = label(resize_image(proposals.logits[index].astype(np.float32), image_shape) > 0)
        if component_id := components[y, x]:
            rows, columns = find_objects(components)[component_id - 1]
            return BoundingBox(rows.start, rows.stop, columns.start, columns.stop)
    return None


def convert_proposals_to_prior(
    proposals: MaskProposals,
    crop_box: BoundingBox,
    image_shape: tuple[int, ...],
    output_shape: tuple[int, ...],
) -> np.ndarray:
    """Convert the proposals for an annotated box to a prior on a crop.

    A tight box is an unambiguous prompt, for which the first proposal is the most accurate.

    Parameters
    ----------
    proposals : MaskProposals
        Output of SAM 2, whose logits cover the whole image.
    crop_box : BoundingBox
        Crop in image coordinates.
    image_shape : tuple of int
        Height and width of the image.
    output_shape : tuple of int
        Shape at which the crop is sampled, which starts with (h, w).

    Returns
    -------
    ndarray of shape (h, w)
        Foreground probability of each pixel.
    """
    logits = proposals.logits[0].astype(np.float32)

    def compute_logit_coordinates(start: int, stop: int, axis: int) -> np.ndarray:
        pixel_centers = start + (np.arange(output_shape[axis]) + 0.5) * (stop - start) / output_shape[axis]
        return pixel_centers * len(logits) / image_shape[axis] - 0.5

    rows = compute_logit_coordinates(crop_box.top, crop_box.bottom, axis=0)
    columns = compute_logit_coordinates(crop_box.left, crop_box.right, axis=1)
    coordinates = np.meshgrid(rows, columns, indexing="ij")
    return expit(map_coordinates(logits, coordinates, order=1, mode="nearest"))
