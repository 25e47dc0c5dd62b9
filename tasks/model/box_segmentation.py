"""Instance masks from bounding boxes, by one random walk for each box."""

from collections.abc import Callable

import numpy as np

from cosegment.core.bounding_box import BoundingBox
from cosegment.tasks.model.confidence import compute_mask_confidence
from cosegment.tasks.networks.mask_proposals import MaskProposals
from cosegment.tasks.networks.sam2_decoder import Prompt
from cosegment.tasks.numerics.arrays import downsample_to_max_size
from cosegment.tasks.random_walker.problem import BACKGROUND, FOREGROUND
from cosegment.tasks.refinement.box_prior import compute_box_prior, compute_context_box
from cosegment.tasks.refinement.pixel_segmentation import PriorSolver, segment_pixels
from cosegment.tasks.refinement.roi_encoding import ImageEncoder
from cosegment.tasks.refinement.sam2_prior import convert_proposals_to_prior, is_valid_prompt_size
from cosegment.tasks.supervision.annotations import InstanceAnnotation

CROP_MAX_SIZE = 256  # Longer edge, in pixels, of the crop on which a box's random walk is solved.
CROP_PATCH_FRACTION = 0.4  # Fraction of a whole image's patch count. A box contains only one object.
MIN_PATCH_AREA = 9  # Pixels. Smaller patches resolve no further detail.
MIN_PATCH_COUNT = 36  # Even the smallest crop is encoded on a grid of about 6 by 6 patches.

# Maps prompts on the image to the mask proposals of each.
type MaskProposer = Callable[[list[Prompt]], list[MaskProposals]]


def convert_boxes_to_instances(
    image: np.ndarray,
    annotation: InstanceAnnotation,
    patch_count: int,
    encode: ImageEncoder | None,
    propose: MaskProposer | None,
    solve: PriorSolver,
) -> InstanceAnnotation:
    """Segment one instance in each box of an annotation.

    Where instances overlap, the smaller box takes precedence. Annotated masks take precedence over boxes.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3), uint8
        Full-resolution image.
    annotation : InstanceAnnotation
        Annotation with an instance map and at least one box.
    patch_count : int
        Number of backbone patches for a whole image.
    encode : callable or None
        The backbone. If None, priors use color only.
    propose : callable or None
        Promptable segmenter, which supplies the prior of each box that is a valid prompt.
    solve : callable
        Random walker.

    Returns
    -------
    InstanceAnnotation
        Class map, instance map and the confidence of each instance.
    """
    assert annotation.instance_map is not None
    instance_map = np.zeros_like(annotation.instance_map)
    class_map = np.zeros_like(annotation.class_map)
    max_instance_id = max(annotation.instance_map.max(), annotation.boxes[:, 0].max())
    confidence = np.ones(1 + max_instance_id, np.float32)
    boxes = sorted(annotation.boxes.tolist(), key=_compute_box_area, reverse=True)
    proposals = _propose_masks(image, np.array(boxes)[:, 2:], propose) if propose else {}

    for index, (instance_id, class_id, *corners) in enumerate(boxes):
        context_box, box = compute_context_box(BoundingBox.from_xyxy(*corners), image.shape)
        crop = np.ascontiguousarray(context_box.crop(image))
        working_crop = downsample_to_max_size(crop, CROP_MAX_SIZE)
        if index in proposals:
            prior = convert_proposals_to_prior(proposals[index], context_box, image.shape, working_crop.shape)
        else:
            feature_map = encode(crop, _count_crop_patches(crop, patch_count)) if encode else None
            prior = compute_box_prior(working_crop, box, crop.shape, feature_map)
        crop_mask, potentials = segment_pixels(crop, working_crop, prior, solve)
        mask = box.crop(crop_mask)
        confidence[instance_id] = compute_mask_confidence(1, True, potentials)
        if not mask.any():
            # The annotation asserts that the box contains an object, so fall back to the whole box.
            mask = ~mask
            confidence[instance_id] = 0
        box.crop(context_box.crop(instance_map))[mask] = instance_id
        box.crop(context_box.crop(class_map))[mask] = class_id

    is_annotated = annotation.instance_map > 0
    return InstanceAnnotation(
        np.where(is_annotated, annotation.class_map, class_map),
        np.where(is_annotated, annotation.instance_map, instance_map),
        confidence=confidence,
    )


def convert_class_map_to_seeds(class_map: np.ndarray, scribbles: np.ndarray | None) -> np.ndarray:
    """Return uint8 seeds (H, W) for every pixel of `class_map`. Nonzero `scribbles` take precedence."""
    seeds = np.where(class_map > 0, np.uint8(FOREGROUND), np.uint8(BACKGROUND))
    if scribbles is None:
        return seeds
    return np.where(scribbles > 0, scribbles, seeds)


def _compute_box_area(row: list[int]) -> int:
    """Return the area in pixels of one row of `InstanceAnnotation.boxes`."""
    box = BoundingBox.from_xyxy(*row[2:])
    return box.width * box.height


def _count_crop_patches(crop: np.ndarray, image_patch_count: int) -> int:
    """Return the number of backbone patches to encode `crop` with."""
    patch_count = min(CROP_PATCH_FRACTION * image_patch_count, crop[..., 0].size / MIN_PATCH_AREA)
    return max(round(patch_count), MIN_PATCH_COUNT)


def _propose_masks(image: np.ndarray, corners: np.ndarray, propose: MaskProposer) -> dict[int, MaskProposals]:
    """Return proposals by box index, for the rows of `corners` (n, 4) that are valid prompts."""
    indices = np.flatnonzero(is_valid_prompt_size(corners, image.shape))
    if not len(indices):
        return {}
    prompts = [Prompt.from_box(box, image.shape) for box in corners[indices]]
    return dict(zip(indices.tolist(), propose(prompts), strict=True))
