import numpy as np
import pytest

from cosegment.tasks.features.regions import RegionAdjacency
from cosegment.tasks.features.thresholding import normalize_by_otsu, shift_to_boundary_threshold


@pytest.mark.parametrize("seed", range(5))
def test_normalize_by_otsu_is_invariant_to_scale_and_offset(seed):
    rng = np.random.default_rng(seed)
    is_foreground = rng.random(200) < 0.2
    area = rng.dirichlet(np.full(200, 5))
    values = is_foreground + rng.normal(0, 0.02, 200)
    normalized = normalize_by_otsu(rng.uniform(1e-3, 50) * (values + rng.normal()), area)
    np.testing.assert_allclose(normalized, is_foreground, atol=0.1)


@pytest.mark.parametrize("values", [[0.0], [3.0, 3.0], [0.0, 0.0, 0.0]])
def test_normalize_by_otsu_with_constant_values_returns_zeros(values):
    assert not normalize_by_otsu(np.array(values), np.full(len(values), 1 / len(values))).any()


@pytest.mark.parametrize("edge_index", [8, 10, 13])
def test_boundary_threshold_moves_to_edge_with_lowest_affinity(edge_index):
    ramp = np.linspace(0, 1, 21, dtype=np.float32)
    affinity = np.where(np.arange(20) == edge_index, 0.05, 0.9)
    adjacency = RegionAdjacency(np.array([np.arange(20), np.arange(1, 21)]), np.ones(20), affinity)
    assert np.array_equal(
        shift_to_boundary_threshold(ramp, adjacency, 0.55) > 0.5, np.arange(21) > edge_index
    )
