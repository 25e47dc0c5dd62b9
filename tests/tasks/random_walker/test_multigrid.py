import numpy as np
import pytest
from scipy.sparse.csgraph import laplacian

from cosegment.tasks.random_walker import envelope_cholesky, multigrid
from cosegment.tasks.random_walker.aggregation import LaplacianGraph
from cosegment.tasks.random_walker.cpu_backend import CPU_BACKEND
from cosegment.tasks.random_walker.grids import GridBatch
from cosegment.tasks.random_walker.problem import compute_edge_weights


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("size", [1, 2, 60])
def test_cholesky_solver_matches_dense_solve_for_any_envelope(seed, size):
    rng = np.random.default_rng(seed)
    weights = np.triu(rng.random((size, size), np.float32) * (rng.random((size, size)) < seed / 30), 1)
    weights[0] = 0
    heads, tails = np.array(np.nonzero(weights), np.uint32)
    diagonal = 10.0 ** rng.uniform(-6, 0, size)
    residual = rng.normal(size=size)
    matrix = laplacian(weights.astype(float) + weights.T)
    graph = LaplacianGraph(heads, tails, weights[heads, tails], diagonal, None)

    actual = envelope_cholesky.build_cholesky_solver(graph, matrix.diagonal(), None)(residual)

    expected = np.linalg.solve(matrix + np.diag(diagonal), residual * (np.arange(size) > 0))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_fused_cpu_levels_match_generic_levels_exactly(monkeypatch):
    rng = np.random.default_rng(0)
    grids = GridBatch([compute_edge_weights(rng.integers(0, 256, (300, 400, 3), np.uint8))], CPU_BACKEND)
    diagonal, residual = 1e-3 * rng.random((2, grids.size), np.float32)
    is_free = rng.random(grids.size) > 0.01
    fused = multigrid.MultigridPreconditioner(grids, diagonal, is_free)
    assert sum(isinstance(level, multigrid.FusedCpuLevel) for level in fused.levels) > 1

    monkeypatch.setattr(multigrid, "FusedCpuLevel", multigrid.MultigridLevel)
    assert np.array_equal(
        fused(residual), multigrid.MultigridPreconditioner(grids, diagonal, is_free)(residual)
    )
