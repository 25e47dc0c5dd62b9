from dataclasses import replace

import numpy as np
import pytest

from cosegment.tasks.functional_maps.admm import MapProblem, evaluate_objective, solve_maps
from cosegment.tasks.functional_maps.cvxpy_solver import solve_maps_cvxpy


def create_problem(edge_count=3, size=8, probe_count=90, scale=1.0, **terms):
    rng = np.random.default_rng(0)
    source = (
        rng.normal(size=(size, probe_count))
        * rng.lognormal(size=probe_count)
        / np.arange(1, size + 1)[:, None]
    )
    targets = rng.normal(size=(edge_count, size, size)) / size @ source + source
    targets += 0.2 * rng.laplace(size=targets.shape)
    spectra = np.sort(rng.random((edge_count + 1, size)))
    if "consistency" in terms:
        latents = rng.normal(size=(edge_count + 1, size, 5)) / size**0.5
        terms |= {"source_latent": latents[0], "target_latents": latents[1:]}
    return MapProblem(scale * source, scale * targets, spectra[0], spectra[1:], **terms)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
@pytest.mark.parametrize(
    "terms", [{}, {"commutativity": 40}, {"commutativity": 40, "consistency": 10}, {"ridge": 2}], ids=str
)
def test_solve_maps_matches_cvxpy_optimum(scale, terms):
    problem = create_problem(scale=scale, **terms)
    optimal_maps = solve_maps_cvxpy(problem)
    np.testing.assert_allclose(
        evaluate_objective(problem, solve_maps(problem)), evaluate_objective(problem, optimal_maps), rtol=1e-3
    )
    np.testing.assert_allclose(solve_maps(problem, 3000), optimal_maps, atol=1e-2)


def compute_relative_residuals(problem, maps):
    """Return each map's L1 residual, relative to the L1 norm of its target probes."""
    return np.abs(maps @ problem.source_probes - problem.target_probes).sum((1, 2)) / np.abs(
        problem.target_probes
    ).sum((1, 2))


def test_solve_maps_with_warm_start_converges_faster():
    problem = create_problem(commutativity=40, consistency=10)
    initial_maps = solve_maps(replace(problem, consistency=9))
    warm = solve_maps(problem, 3, initial_maps)
    cold = solve_maps(problem, 3)
    assert evaluate_objective(problem, warm).sum() < evaluate_objective(problem, cold).sum()


def test_solve_maps_for_duplicate_image_returns_identity():
    problem = create_problem(edge_count=2)
    problem = replace(problem, target_probes=np.stack([problem.source_probes, problem.target_probes[1]]))
    maps = solve_maps(problem)
    np.testing.assert_allclose(maps[0], np.eye(8), atol=1e-3)
    duplicate_residual, other_residual = compute_relative_residuals(problem, maps)
    assert duplicate_residual < 1e-3 < 0.1 < other_residual < 1


def test_solve_maps_is_robust_to_outlier_probes():
    problem = create_problem(edge_count=1)
    targets = problem.source_probes[None].copy()
    targets[:, :, np.abs(problem.source_probes).sum(0).argsort()[:9]] += 5
    np.testing.assert_allclose(
        solve_maps(replace(problem, target_probes=targets), 200)[0], np.eye(8), atol=1e-2
    )


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_solve_maps_with_rank_deficient_source_returns_zero_columns(rank):
    problem = create_problem()
    problem.source_probes[rank:] = 0
    maps = solve_maps(problem)
    assert not maps[:, :, rank:].any()
    assert (compute_relative_residuals(problem, maps) <= 1.001).all()


def test_solve_maps_with_fewer_probes_than_basis_functions_fits_exactly():
    problem = create_problem(probe_count=3)
    assert compute_relative_residuals(problem, solve_maps(problem)).max() < 1e-2


def test_solve_maps_without_edges_returns_empty_array():
    problem = create_problem(edge_count=0)
    assert solve_maps(problem).shape == solve_maps_cvxpy(problem).shape == (0, 8, 8)
