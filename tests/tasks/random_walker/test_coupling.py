"""Histogram coupling, checked against an independent cvxpy formulation of each energy."""

import cvxpy as cp
import numpy as np
import pytest

from cosegment.tasks.random_walker.coupling import (
    HistogramTarget,
    compute_chain_targets,
    compute_common_target,
    normalize_histogram,
)
from cosegment.tasks.random_walker.cpu_backend import CPU_BACKEND
from cosegment.tasks.random_walker.energy import Energy
from cosegment.tasks.random_walker.problem import HistogramBins, RandomWalkerProblem, compute_edge_weights
from cosegment.tasks.random_walker.scale_free import solve_cone
from cosegment.tasks.random_walker.solver import solve_random_walker

TIGHT_TOLERANCE = 1e-7


class CvxpyModel:
    """The potentials, energy, histogram and box constraints of a problem, as cvxpy expressions."""

    def __init__(self, problem):
        self.x = x = cp.Variable(problem.seeds.shape)
        terms = [
            (problem.weights.right[:, :-1], x[:, 1:] - x[:, :-1]),
            (problem.weights.down[:-1], x[1:] - x[:-1]),
            (problem.confidence, x - problem.prior),
        ]
        scale = 1 + np.sum(problem.confidence * problem.prior**2)
        self.energy = (
            sum(cp.sum_squares(cp.multiply(np.sqrt(weight), difference)) for weight, difference in terms)
            / scale
        )
        indicators = [
            bins.indices.ravel() == bin_index for bins in problem.bins for bin_index in range(bins.count)
        ]
        self.histogram = np.array(indicators) / x.size @ cp.vec(x, order="C")
        self.bounds = [x >= (problem.seeds == 1), x <= (problem.seeds != 2)]


def minimize_objective(objective, constraints):
    return cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL)


def build_cone_solver(problem, direction):
    """Return a function that maps a cone's cosine to the minimum energy within that cone."""
    cvxpy_model = CvxpyModel(problem)
    cosine = cp.Parameter(nonneg=True)
    cone = cosine * cp.norm(cvxpy_model.histogram) <= direction @ cvxpy_model.histogram
    cone_problem = cp.Problem(cp.Minimize(cvxpy_model.energy), [*cvxpy_model.bounds, cone])

    def solve_for_cosine(value):
        cosine.value = value
        return cone_problem.solve(cp.CLARABEL)

    return solve_for_cosine


def run_coupling_rounds(problems, compute_targets, count, tolerance=TIGHT_TOLERANCE):
    """Alternate `count` times between computing the histogram targets and solving each problem."""
    solutions = [solve_random_walker(problem, tolerance=tolerance) for problem in problems]
    for _ in range(count):
        targets = compute_targets([solution.histogram for solution in solutions])
        solutions = [
            solve_random_walker(problem, target, previous.potentials, tolerance=tolerance)
            for problem, target, previous in zip(problems, targets, solutions, strict=True)
        ]
    return solutions


def assert_optimal(solutions, cvxpy_models, penalty):
    """Assert that the solutions minimize the sum of the energies and `penalty`."""
    bounds = [bound for cvxpy_model in cvxpy_models for bound in cvxpy_model.bounds]
    optimum = minimize_objective(sum(cvxpy_model.energy for cvxpy_model in cvxpy_models) + penalty, bounds)
    assert sum(solution.energy for solution in solutions) == pytest.approx(optimum, rel=1e-4)
    for solution, cvxpy_model in zip(solutions, cvxpy_models, strict=True):
        np.testing.assert_allclose(solution.potentials, cvxpy_model.x.value, atol=2e-3)


@pytest.mark.parametrize("confidence", [0, 0.05])
def test_l2_coupling_converges_to_joint_optimum(create_random_problem, confidence):
    problems = [create_random_problem(seed, (8 + seed, 11), confidence) for seed in range(3)]
    solutions = run_coupling_rounds(
        problems, lambda histograms: [compute_common_target("l2", histograms, 20)] * 3, 80
    )
    cvxpy_models = [CvxpyModel(problem) for problem in problems]
    mean = cp.Variable(7)
    assert_optimal(
        solutions,
        cvxpy_models,
        20 * sum(cp.sum_squares(cvxpy_model.histogram - mean) for cvxpy_model in cvxpy_models),
    )


def test_chain_coupling_converges_to_joint_optimum(create_random_problem):
    problems = [create_random_problem(seed) for seed in range(4)]
    solutions = run_coupling_rounds(problems, lambda histograms: compute_chain_targets(histograms, 5), 150)
    cvxpy_models = [CvxpyModel(problem) for problem in problems]
    differences = [cvxpy_models[i].histogram - cvxpy_models[i + 1].histogram for i in range(3)]
    assert_optimal(solutions, cvxpy_models, 5 * sum(map(cp.sum_squares, differences)))


@pytest.mark.parametrize("confidence", [0, 0.05])
def test_l2_coupling_with_large_weight_finds_active_bounds(create_random_problem, confidence):
    problem = create_random_problem(5, (40, 48), confidence)
    target_histogram = np.array([0, 0.3, 0, 0.2, 0.2, 0.1, 0.2])
    result = solve_random_walker(
        problem, HistogramTarget("l2", target_histogram, 500), tolerance=TIGHT_TOLERANCE
    )
    cvxpy_model = CvxpyModel(problem)
    assert np.isin(result.potentials, [0, 1]).mean() > 0.05
    assert_optimal([result], [cvxpy_model], 500 * cp.sum_squares(cvxpy_model.histogram - target_histogram))


@pytest.mark.parametrize("multiplier", [0.3, 1, 4])
def test_solve_cone_matches_cvxpy(create_random_problem, multiplier):
    problem = create_random_problem(1)
    direction = normalize_histogram(np.array([1.0, 4, 0, 1, 2, 2, 2]))
    energy = Energy([problem], CPU_BACKEND)
    initial_potentials = energy.grids.pack_images([solve_random_walker(problem).potentials])
    cone = solve_cone(
        energy, direction[None], np.array([multiplier]), initial_potentials, TIGHT_TOLERANCE / 10
    )
    assert cone.energy[0] == pytest.approx(build_cone_solver(problem, direction)(cone.cosine[0]), rel=1e-4)


@pytest.mark.parametrize(("seed", "confidence"), [(0, 0.05), (1, 0.05), (2, 0), (3, 0.5)])
def test_scale_free_coupling_reaches_optimum_and_reports_valid_lower_bound(
    create_random_problem, seed, confidence
):
    problem = create_random_problem(seed, confidence=confidence)
    target = HistogramTarget("scale-free", solve_random_walker(create_random_problem(seed + 10)).histogram, 3)
    compute_min_energy = build_cone_solver(problem, normalize_histogram(target.histogram))
    cosines = np.linspace(0.5, 0.999, 21)
    for _ in range(3):
        totals = [compute_min_energy(cosine) + 3 * (1 - cosine) for cosine in cosines]
        best_index = np.clip(np.argmin(totals), 1, 19)
        cosines = np.linspace(cosines[best_index - 1], cosines[best_index + 1], 21)
    optimum = min(totals)

    result = solve_random_walker(problem, target, tolerance=TIGHT_TOLERANCE, cone_count=24)
    assert result.energy == pytest.approx(optimum, rel=1e-4)
    assert 0.97 * optimum < result.lower_bound <= optimum
    for tolerance in (1e-1, 1e-3, 1e-5):
        for initial_potentials in (None, np.ones(problem.seeds.shape)):
            assert (
                solve_random_walker(problem, target, initial_potentials, tolerance=tolerance).lower_bound
                <= optimum
            )


def create_two_color_scene(size):
    """Return an image of a two-color square, its histogram bin indices and its mask."""
    bins = np.zeros((64, 64), np.uint8)
    mask = np.zeros((64, 64), bool)
    mask[4 : 4 + size, 4 : 4 + size] = True
    bins[mask] = 1
    bins[:, 4 + size // 2 :] *= 2
    return np.uint8([[20, 120, 20], [220, 30, 30], [30, 30, 220]])[bins], bins, mask


def test_coupling_with_different_object_sizes_succeeds_only_if_scale_free():
    problems = []
    masks = []
    # The prior covers both small objects, but misses the right half of the large one.
    for size, priors in [(10, [0, 1, 1]), (12, [0, 1, 1]), (56, [0, 1, 0.3])]:
        image, bins, mask = create_two_color_scene(size)
        problems.append(
            RandomWalkerProblem(
                compute_edge_weights(image), np.float32(priors)[bins], 0.05, bins=(HistogramBins(bins, 3),)
            )
        )
        masks.append(mask)

    def are_masks_exact(model, weight):
        solutions = run_coupling_rounds(
            problems, lambda histograms: [compute_common_target(model, histograms, weight)] * 3, 3, 1e-3
        )
        return all(
            np.array_equal(solution.potentials > 0.5, mask)
            for solution, mask in zip(solutions, masks, strict=True)
        )

    assert are_masks_exact("scale-free", 10)
    assert not any(are_masks_exact("l2", weight) for weight in [0, 0.1, 0.3, 1, 3, 10, 30, 100, 1000])


@pytest.mark.parametrize(("model", "weight"), [("l2", 10), ("scale-free", 1)])
def test_coupling_weight_is_invariant_to_image_size(model, weight):
    image, bins, _ = create_two_color_scene(40)
    histograms = []
    for scale in (1, 4):
        scaled_image, scaled_bins = (array.repeat(scale, 0).repeat(scale, 1) for array in (image, bins))
        problem = RandomWalkerProblem(
            compute_edge_weights(scaled_image),
            np.float32([0, 1, 0.3])[scaled_bins],
            0.5,
            bins=(HistogramBins(scaled_bins, 3),),
        )
        histograms.append(
            solve_random_walker(problem, HistogramTarget(model, np.array([0, 0.2, 0.2]), weight)).histogram
        )
    assert histograms[0][2] > 1.2 * solve_random_walker(problem).histogram[2]
    np.testing.assert_allclose(*histograms, atol=2e-3)


@pytest.mark.parametrize("model", ["l2", "scale-free"])
def test_common_target_is_bitwise_invariant_to_image_order(create_random_problem, model):
    problems = [create_random_problem(seed) for seed in range(5)]
    order = [3, 4, 0, 2, 1]

    def compute_targets(histograms):
        return [compute_common_target(model, histograms, 3)] * 5

    expected = run_coupling_rounds(problems, compute_targets, 2)
    shuffled = run_coupling_rounds([problems[i] for i in order], compute_targets, 2)
    for i, solution in zip(order, shuffled, strict=True):
        np.testing.assert_array_equal(solution.potentials, expected[i].potentials)


def test_chain_targets_computed_per_shard_match_whole_video(create_random_problem):
    problems = [create_random_problem(seed) for seed in range(5)]

    def compute_sharded_targets(histograms):
        first = compute_chain_targets(histograms[:2], 5, next_histogram=histograms[2])
        second = compute_chain_targets(histograms[2:3], 5, histograms[1], histograms[3])
        return first + second + compute_chain_targets(histograms[3:], 5, previous_histogram=histograms[2])

    expected = run_coupling_rounds(problems, lambda histograms: compute_chain_targets(histograms, 5), 3)
    for expected_solution, solution in zip(
        expected, run_coupling_rounds(problems, compute_sharded_targets, 3), strict=True
    ):
        np.testing.assert_array_equal(expected_solution.potentials, solution.potentials)


def test_coupling_with_single_frame_or_zero_weights_has_no_effect(create_random_problem):
    problem = create_random_problem(0)
    uncoupled = solve_random_walker(problem)
    for target in (
        *compute_chain_targets([uncoupled.histogram], 5),
        compute_common_target("l2", [uncoupled.histogram], 5, [0]),
    ):
        np.testing.assert_array_equal(solve_random_walker(problem, target).potentials, uncoupled.potentials)


def test_common_target_ignores_images_with_zero_weight():
    target = compute_common_target(
        "scale-free", [np.array([3.0, 4]), np.array([9.0, 0])], 1, image_weights=[2, 0]
    )
    np.testing.assert_allclose(target.histogram, [0.6, 0.8])
