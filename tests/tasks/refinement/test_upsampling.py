import cv2
import numpy as np
import pytest

from cosegment.tasks.refinement.upsampling import upsample_mask


def test_upsample_mask_boundary_follows_full_resolution_edges():
    ground_truth = cv2.ellipse(np.zeros((901, 1203), np.uint8), (600, 450), (400, 230), 25, 0, 360, 1, -1)
    image = np.uint8([[40, 110, 50], [190, 120, 60]])[ground_truth]
    image += np.random.default_rng(0).integers(0, 12, image.shape, np.uint8)
    downsampled = cv2.resize(ground_truth.astype(np.float32), (100, 75), interpolation=cv2.INTER_AREA)
    potentials = (downsampled > 0.5).astype(np.float32)
    bilinear_mask = cv2.resize(potentials, (1203, 901)) > 0.5
    assert (upsample_mask(potentials, image) != ground_truth).sum() < 0.02 * (
        bilinear_mask != ground_truth
    ).sum()


def test_upsample_mask_uniform_image_follows_potentials():
    potentials = np.tile(np.linspace(0, 1, 20, dtype=np.float32), (10, 1))
    mask = upsample_mask(potentials, np.zeros((100, 200, 3), np.uint8))
    assert mask[:, 100:].all() and not mask[:, :100].any()


@pytest.mark.parametrize("shape", [(4, 6), (41, 59), (1, 300), (3, 2)])
def test_upsample_mask_seeds_override_potentials_at_any_size(shape):
    rng = np.random.default_rng(0)
    seeds = rng.integers(0, 3, shape, np.uint8)
    mask = upsample_mask(rng.random((4, 6)), rng.integers(0, 256, (*shape, 3), np.uint8), seeds)
    assert mask.dtype == bool and mask[seeds == 1].all() and not mask[seeds == 2].any()
