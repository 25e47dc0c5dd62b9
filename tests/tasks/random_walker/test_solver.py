import numpy as np
import pytest
from skimage.segmentation import random_walker

from cosegment.tasks.random_walker.coupling import HistogramTarget
from cosegment.tasks.random_walker.histogram_bins import compute_color_texture_bins, compute_flow_bins
from cosegment.tasks.random_walker.problem import (
    EdgeWeights,
    HistogramBins,
    RandomWalkerProblem,
    compute_edge_weights,
    convert_to_smoothed_lab,
    seed_border_as_background,
)
from cosegment.tasks.random_walker.solver import solve_random_walker


@pytest.mark.parametrize("shape", [(12, 9), (150, 210)])
def test_solver_without_coupling_matches_scikit_image(create_random_problem, shape):
    rng = np.random.default_rng(0)
    gray = create_random_problem(0, shape).prior + 0.1 * rng.random(shape)
    seeds = create_random_problem(0, shape).seeds
    # The edge weights that scikit-image computes for beta=20.
    right, down = (
        np.exp(-20 / (10 * gray.std()) * np.diff(gray, axis=axis, append=np.inf) ** 2) for axis in (1, 0)
    )
    actual = solve_random_walker(
        RandomWalkerProblem(EdgeWeights(right, down), seeds=seeds), tolerance=1e-7
    ).potentials
    expected = random_walker(gray, seeds, beta=20, mode="bf", return_full_prob=True)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_solver_with_default_tolerance_is_close_to_converged_solution(create_random_problem):
    problem = create_random_problem(3, (200, 260), confidence=0)
    error = solve_random_walker(problem).potentials - solve_random_walker(problem, tolerance=1e-7).potentials
    assert np.sqrt(np.mean(error**2)) < 0.01


def create_edge_case_images():
    """Return four images with extreme edge weights, then four with degenerate shapes."""
    rng = np.random.default_rng(0)
    halves, ring = np.zeros((2, 70, 60, 3), np.uint8)
    halves[:, 30:] = 255
    ring[20:50, 20:40] = 255
    ring[22:48, 22:38] = 0
    checkerboard = np.repeat(
        (np.indices((70, 60)).sum(axis=0) % 2 * 255).astype(np.uint8)[..., None], 3, axis=2
    )
    thin_images = [
        rng.integers(0, 256, (*shape, 3), np.uint8) for shape in [(1, 1), (1, 5000), (50, 1), (2, 2)]
    ]
    return [np.full((70, 60, 3), 90, np.uint8), halves, ring, checkerboard, *thin_images]


@pytest.mark.parametrize("image", create_edge_case_images())
@pytest.mark.parametrize("corner_seeds", [(0, 0), (1, 0), (0, 2), (1, 2)])
@pytest.mark.parametrize("model", [None, "l2", "scale-free"])
def test_solver_on_edge_cases_returns_bounded_potentials_that_respect_seeds(image, corner_seeds, model):
    seeds = np.zeros(image.shape[:2], np.uint8)
    seeds[0, 0], seeds[-1, -1] = corner_seeds
    bins = compute_color_texture_bins(image)
    target = model and HistogramTarget(model, np.random.default_rng(0).random(bins.count) / bins.count, 10)
    for weights in (
        compute_edge_weights(convert_to_smoothed_lab(image)),
        compute_edge_weights(image, contrast=1000, floor=0),
    ):
        result = solve_random_walker(RandomWalkerProblem(weights, seeds=seeds, bins=(bins,)), target)
        assert ((result.potentials >= 0) & (result.potentials <= 1)).all()
        assert (result.potentials[seeds == 1] == 1).all()
        assert (result.potentials[seeds == 2] == 0).all()
        assert np.isfinite([result.energy, result.lower_bound or 0, *result.histogram]).all()


@pytest.mark.parametrize("image", create_edge_case_images()[:4])
def test_foreground_seeds_fill_image_unless_border_is_background(image):
    seeds = np.zeros(image.shape[:2], np.uint8)
    seeds[0:35, 25] = 1
    weights = compute_edge_weights(image)
    assert solve_random_walker(RandomWalkerProblem(weights, seeds=seeds)).potentials.min() > 0.95
    problem = RandomWalkerProblem(weights, seeds=seed_border_as_background(seeds))
    potentials = solve_random_walker(problem).potentials
    assert potentials[0, 25] == 1
    assert potentials[-2, -2] < 0.1


def test_seed_border_as_background_with_background_seeds_has_no_effect():
    seeds = np.diag(np.uint8([0, 1, 2, 0]))
    np.testing.assert_array_equal(seed_border_as_background(seeds), seeds)


def test_solver_with_all_pixels_seeded_returns_seeds():
    seeds = np.random.default_rng(0).integers(1, 3, (50, 40), np.uint8)
    result = solve_random_walker(
        RandomWalkerProblem(compute_edge_weights(np.zeros((50, 40, 3), np.uint8)), 0.5, 0.1, seeds)
    )
    np.testing.assert_array_equal(result.potentials, seeds == 1)


def test_solver_with_out_of_range_bins_raises():
    weights = compute_edge_weights(np.zeros((2, 2, 3), np.uint8))
    with pytest.raises(ValueError, match="between 0 and 2"):
        solve_random_walker(RandomWalkerProblem(weights, bins=(HistogramBins(np.full((2, 2), 3), 3),)))


def test_color_texture_bins_distinguish_colors_and_textures():
    image = np.full((20, 80, 3), 140, np.uint8)
    image[:, :20] = (200, 40, 40)
    image[:, 20:40] = (40, 160, 40)
    image[:, 60:] += np.random.default_rng(0).integers(0, 2, (20, 20, 1), np.uint8) * 60
    image[:, 60:] -= 30
    bins = compute_color_texture_bins(image)
    assert len(set(bins.indices[10, 10::20])) == 4
    assert bins.indices.max() < bins.count


def test_flow_bins_distinguish_rest_speed_and_direction():
    flow = np.zeros((1, 500, 2), np.float32)
    flow[0, :6] = [(0.1, 0.1), (2, 0), (-2, 0), (0, 2), (50, -50), (-2, -1e-3)]
    bins = compute_flow_bins(flow)
    assert bins.indices[0, 0] == 0
    assert len(set(bins.indices[0, :5])) == 5
    assert bins.indices[0, 5] == bins.indices[0, 2]
    assert bins.indices.max() < bins.count
