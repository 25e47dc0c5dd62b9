"""Dense correspondence between synthetic images whose true correspondence is known."""

import numpy as np
import pytest

from cosegment.tasks.functional_maps import correspondence
from cosegment.tasks.functional_maps.correspondence import Correspondence, PatchGrid
from cosegment.tasks.numerics.arrays import normalize_l2

ROWS = 9
COLUMNS = 14
SHIFT = 3
LABELS = np.arange(ROWS * COLUMNS).reshape(ROWS, COLUMNS).repeat(2, 0).repeat(2, 1)  # One region per cell.
IDENTITY = np.eye(ROWS * COLUMNS, dtype=np.float32)


def create_descriptor_correspondence(seed):
    """Create a pair whose descriptors are shifted right by `SHIFT` cells, and whose maps are zero."""
    grid = normalize_l2(np.random.default_rng(seed).standard_normal((ROWS, COLUMNS, 64)))
    grids = (
        PatchGrid.from_features(features, LABELS, IDENTITY, IDENTITY[0] * 0)
        for features in (grid, np.roll(grid, SHIFT, 1))
    )
    return Correspondence(*grids, 0 * IDENTITY, 0 * IDENTITY)


def create_map_correspondence(_):
    """Create a pair whose maps shift right by `SHIFT` cells, and whose descriptors are constant."""
    grid = PatchGrid.from_features(np.ones((ROWS, COLUMNS, 1), np.float32), LABELS, IDENTITY, IDENTITY[0] * 0)
    forward_map = IDENTITY[np.roll(LABELS[::2, ::2], SHIFT, 1).ravel()]
    return Correspondence(grid, grid, forward_map, forward_map.T)


@pytest.mark.parametrize("create_pair", [create_descriptor_correspondence, create_map_correspondence])
@pytest.mark.parametrize("seed", range(3))
def test_correspondence_from_descriptors_or_maps_recovers_shift(create_pair, seed):
    rng = np.random.default_rng(seed)
    pair = create_pair(seed)
    grid_size = np.array([COLUMNS, ROWS])
    points = rng.integers(0, grid_size - (SHIFT, 0), (20, 2)) + 0.5
    assert np.allclose(
        pair.match_points(points / grid_size) * grid_size, points + np.array([SHIFT, 0]), atol=0.05
    )
    values = rng.random((ROWS, COLUMNS, 2))
    labels = rng.choice([-7, 3, 2**40], (ROWS, COLUMNS))
    assert np.allclose(pair.transfer_functions(values, (ROWS, COLUMNS)), np.roll(values, SHIFT, 1), atol=0.02)
    assert np.array_equal(pair.transfer_labels(labels, (ROWS, COLUMNS)), np.roll(labels, SHIFT, 1))


def test_transfer_labels_without_other_cues_maps_foreground_to_foreground():
    source_mask = LABELS < 3 * COLUMNS
    target_mask = LABELS % COLUMNS > 8
    constant_features = np.ones((ROWS, COLUMNS, 1), np.float32)
    grids = (
        PatchGrid.from_features(constant_features, LABELS, IDENTITY, np.float32(mask[::2, ::2].ravel()))
        for mask in (source_mask, target_mask)
    )
    pair = Correspondence(*grids, 0 * IDENTITY, 0 * IDENTITY)
    assert np.array_equal(pair.transfer_labels(source_mask, LABELS.shape), target_mask)


def test_match_points_interpolates_between_cells():
    matched = create_map_correspondence(0).match_points(np.array([[4 / COLUMNS, 5 / ROWS]]))
    assert np.allclose(matched * (COLUMNS, ROWS), (4 + SHIFT, 5), atol=0.3)  # Cell centers are 0.5 away.


def test_match_points_is_independent_of_batching(monkeypatch):
    pair = create_descriptor_correspondence(0)
    points = np.r_[np.random.default_rng(0).random((30, 2)), [(0, 0), (1, 1)]]
    expected = np.concatenate([pair.match_points(point[None]) for point in points])
    monkeypatch.setattr(correspondence, "MAX_SIMILARITIES_PER_BATCH", 7 * ROWS * COLUMNS)
    assert np.allclose(pair.match_points(points), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_transfer_functions_is_linear_and_preserves_constants_at_any_size(seed):
    rng = np.random.default_rng(seed)

    def create_patch_grid():
        grid = normalize_l2(rng.random((*rng.integers(1, 12, 2), 8)))
        height, width = rng.integers(1, 20, 2)
        labels = np.unique(rng.integers(0, 30, height * width), return_inverse=True)[1]
        basis = rng.random((labels.max() + 1, 4), np.float32)
        return PatchGrid.from_features(grid, labels.reshape(height, width), basis, basis[:, 0])

    pair = Correspondence(create_patch_grid(), create_patch_grid(), *rng.random((2, 4, 4), np.float32))
    first, second = rng.random((2, 23, 41))
    transferred = pair.transfer_functions(np.dstack([first, second, 2 * first - second + 5]), (37, 29))
    assert transferred.shape == (37, 29, 3)
    assert np.allclose(transferred[..., 2], 2 * transferred[..., 0] - transferred[..., 1] + 5, atol=1e-4)
