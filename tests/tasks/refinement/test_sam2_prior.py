import numpy as np

from cosegment.core.bounding_box import BoundingBox
from cosegment.tasks.networks.mask_proposals import MaskProposals
from cosegment.tasks.refinement.sam2_prior import (
    MAX_PROMPTS,
    convert_proposals_to_prior,
    refine_prior_with_proposals,
    select_box_at_point,
    select_box_prompts,
)


def draw_rectangle(top, bottom, left, right, shape=(128, 256)):
    mask = np.zeros(shape, bool)
    mask[top:bottom, left:right] = True
    return mask


def create_proposals(*masks, predicted_iou=(0.9, 0.9, 0.9)):
    logits = np.array([np.where(mask[::2, ::4], 9, -9) for mask in masks], np.float16)
    return MaskProposals(logits, np.array(predicted_iou[: len(masks)]))


PREDICTED = draw_rectangle(20, 80, 40, 120)
GROUND_TRUTH = draw_rectangle(20, 96, 48, 120)
SMALL_COMPONENT = draw_rectangle(100, 102, 200, 202)
INSTANCE_MAP = PREDICTED * np.uint16(3) + SMALL_COMPONENT


def compute_refined_mask(proposals):
    prompted_ids, _ = select_box_prompts(INSTANCE_MAP)
    return (
        refine_prior_with_proposals(np.float32(INSTANCE_MAP > 0), INSTANCE_MAP, prompted_ids, [proposals])
        > 0.5
    )


def test_select_box_prompts_skips_small_instances():
    prompted_ids, boxes = select_box_prompts(INSTANCE_MAP)
    assert prompted_ids.tolist() == [3] and boxes.tolist() == [[40, 20, 120, 80]]
    assert select_box_prompts(0 * INSTANCE_MAP)[1].shape == (0, 4)
    assert len(select_box_prompts(np.arange(400).reshape(20, 20))[0]) == MAX_PROMPTS


def test_refine_prior_follows_proposal_with_highest_overlap():
    mask = compute_refined_mask(
        create_proposals(
            draw_rectangle(20, 40, 40, 80),
            GROUND_TRUTH,
            draw_rectangle(0, 128, 0, 256),
            predicted_iou=(1, 0.7, 1),
        )
    )
    assert (
        np.sum(mask != (GROUND_TRUTH | SMALL_COMPONENT))
        < 0.05 * GROUND_TRUTH.sum()
        < np.sum(PREDICTED != GROUND_TRUTH) / 4
    )
    assert mask[SMALL_COMPONENT].all()


def test_refine_prior_ignores_proposal_of_other_object():
    assert np.array_equal(
        compute_refined_mask(create_proposals(draw_rectangle(60, 128, 100, 256))), INSTANCE_MAP > 0
    )


def test_refine_prior_keeps_confident_pixels_that_unreliable_proposal_omits():
    left_part = draw_rectangle(20, 80, 40, 96)  # Has an IoU of 0.7 with the instance.
    omitted_pixels = draw_rectangle(20, 80, 100, 120)
    assert compute_refined_mask(create_proposals(left_part, predicted_iou=(0.6,)))[omitted_pixels].all()
    assert not compute_refined_mask(create_proposals(left_part, predicted_iou=(0.95,)))[omitted_pixels].any()


def test_select_box_at_point_uses_component_of_best_alternative_that_contains_point():
    distant_object = draw_rectangle(100, 120, 200, 240)
    proposals = create_proposals(
        PREDICTED, PREDICTED, distant_object, GROUND_TRUTH | distant_object, predicted_iou=(1, 0.5, 0.9, 0.7)
    )
    assert select_box_at_point(proposals, 60, 30, PREDICTED.shape) == BoundingBox(20, 96, 48, 120)
    assert select_box_at_point(proposals, 5, 5, PREDICTED.shape) is None


def test_convert_proposals_to_prior_samples_first_proposal_on_crop():
    crop_box = BoundingBox(10, 110, 32, 160)
    prior = convert_proposals_to_prior(
        create_proposals(GROUND_TRUTH, PREDICTED, predicted_iou=(0.5, 0.9)),
        crop_box,
        GROUND_TRUTH.shape,
        (50, 64),
    )
    assert np.array_equal(prior > 0.5, crop_box.crop(GROUND_TRUTH)[::2, ::2])
