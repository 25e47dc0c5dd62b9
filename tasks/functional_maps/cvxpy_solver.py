"""A slow reference solver for Eq. 8. It needs the optional `cvxpy` extra."""

import numpy as np

from cosegment.tasks.functional_maps.admm import MapProblem


def solve_maps_cvxpy(problem: MapProblem) -> np.ndarray:
    """Return the maps (E, M, M) that minimize Eq. 8, solving one edge at a time with Clarabel."""
    import cvxpy as cp

    size = len(problem.source_probes)
    maps = np.zeros((len(problem.target_probes), size, size), np.float32)
    for edge, target_probes in enumerate(problem.target_probes):
        x = cp.Variable((size, size))
        eigenvalue_gaps = np.subtract.outer(problem.target_eigenvalues[edge], problem.source_eigenvalues)
        cost = cp.sum(cp.abs(x @ problem.source_probes - target_probes))
        cost += problem.commutativity * cp.sum_squares(cp.multiply(eigenvalue_gaps, x))
        cost += problem.ridge * cp.sum_squares(x)
        if problem.source_latent is not None and problem.target_latents is not None:
            latent_residual = x @ problem.source_latent - problem.target_latents[edge]
            cost += problem.consistency * cp.sum_squares(latent_residual)
        cp.Problem(cp.Minimize(cost)).solve(solver=cp.CLARABEL)
        maps[edge] = x.value
    return maps
