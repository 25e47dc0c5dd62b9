"""The presets that use no backbone, end to end on synthetic images."""

import numpy as np
import pytest

import cosegment
from cosegment.tasks.metrics.binary import compute_iou

PRESETS = ["classic", "paper-maps"]


def make_dataset(workspace, names="abcd"):
    """Return images and ground truth masks, by name."""
    images = {}
    ground_truth = {}
    for index, name in enumerate(names):
        images[name], ground_truth[name] = workspace.make_scene(index)
    return images, ground_truth


def compute_min_iou(masks, expected_masks):
    return min(compute_iou(masks[name], expected) for name, expected in expected_masks.items())


@pytest.mark.parametrize(
    ("preset", "names"), [("classic", "a"), ("classic", "ab"), ("classic", "abcd"), ("paper-maps", "abcd")]
)
def test_segment_without_backbone_finds_disc(workspace, dask_client, preset, names):
    images, ground_truth = make_dataset(workspace, names)
    masks = cosegment.segment(images, preset=preset, client=dask_client).masks
    assert compute_min_iou(masks, ground_truth) > 90


@pytest.mark.parametrize("preset", PRESETS)
def test_segment_with_inverted_mask_returns_backgrounds(workspace, dask_client, preset):
    images, ground_truth = make_dataset(workspace)
    backgrounds = {name: ~mask for name, mask in ground_truth.items()}
    masks = cosegment.segment(images, masks={"a": backgrounds["a"]}, preset=preset, client=dask_client).masks
    assert compute_min_iou(masks, backgrounds) > 90


@pytest.mark.parametrize("preset", PRESETS)
def test_segment_with_tiny_and_blank_images_returns_all_masks(workspace, dask_client, preset):
    images = {
        "a": workspace.make_scene(0)[0],
        "dot": np.zeros((1, 1, 3), np.uint8),
        "blank": np.zeros((9, 40, 3), np.uint8),
    }
    masks = cosegment.segment(images, preset=preset, client=dask_client).masks
    for name, pixels in images.items():
        assert masks[name].shape == pixels.shape[:2]


def test_segment_with_admm_matches_cvxpy(workspace, dask_client):
    images, _ = make_dataset(workspace)

    def segment_with_solver(solver):
        settings = {"map_solver": solver, "basis_size": 10}
        return cosegment.segment(images, preset="classic", settings=settings, client=dask_client).masks

    assert compute_min_iou(segment_with_solver("admm"), segment_with_solver("cvxpy")) > 95
