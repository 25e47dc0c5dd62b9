"""The CG preconditioner: one W-cycle of aggregation multigrid on L + diag(confidence)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from cosegment.tasks.numerics.device import CPU, Array
from cosegment.tasks.random_walker import kernels
from cosegment.tasks.random_walker.aggregation import IMAGE_BIT_SHIFT, LaplacianGraph, coarsen_cells
from cosegment.tasks.random_walker.cpu_backend import Backend
from cosegment.tasks.random_walker.grids import GridBatch

JACOBI_DAMPING = 0.85  # Must be below 1 for the smoother to converge on a grid.
# Piecewise-constant prolongation overestimates the energy of a smooth error.
# Below 2, the cycle remains positive definite.
OVERCORRECTION_FACTOR = 1.5
DIAGONAL_EPSILON = 1e-10  # Keeps the matrix of an image without seeds or a prior nonsingular.


@dataclass(frozen=True)
class MultigridLevel:
    """One level of the multigrid hierarchy, for a system Ax = b.

    Attributes
    ----------
    graph : LaplacianGraph
        The matrix A.
    apply_laplacian : callable
        Adds Lx to its second argument.
    smoother : array of shape (n_nodes,)
        Damped inverse diagonal of A. It is zero at fixed nodes.
    aggregates : array of shape (n_nodes,)
        Index of each node's aggregate, below `aggregate_count`.
    """

    backend: Backend
    graph: LaplacianGraph
    apply_laplacian: Callable[[Array, Array], None]
    smoother: Array
    aggregates: Array
    aggregate_count: int

    def restrict_residual(self, x: Array, right_hand_side: Array) -> Array:
        """Return Ax − b, summed over each aggregate."""
        coarse_residual = self.backend.device.xp.zeros(self.aggregate_count)
        residual = self._compute_residual(x, right_hand_side)
        self.backend.scatter_add(x.size, self.aggregates, residual, coarse_residual)
        return coarse_residual

    def apply_coarse_correction(
        self, x: Array, right_hand_side: Array, coarse_error: Array, smoothing_steps: int
    ) -> None:
        """Subtract the prolongated `coarse_error` from `x` in place, then apply Jacobi smoothing."""
        self.backend.gather_add(x.size, self.aggregates, -OVERCORRECTION_FACTOR * coarse_error, x)
        for _ in range(smoothing_steps):
            correction = self._compute_residual(x, right_hand_side)
            correction *= self.smoother
            x -= correction

    def _compute_residual(self, x: Array, right_hand_side: Array) -> Array:
        residual = self.graph.diagonal * x
        residual -= right_hand_side
        self.apply_laplacian(x, residual)
        return residual


class FusedCpuLevel(MultigridLevel):
    """A coarse CPU level with one kernel call per step, because each call releases and reacquires the GIL."""

    def restrict_residual(self, x: Array, right_hand_side: Array) -> Array:
        return kernels.restrict_residual(
            self._matrix, self.aggregates, x, right_hand_side, self.aggregate_count
        )

    def apply_coarse_correction(
        self, x: Array, right_hand_side: Array, coarse_error: Array, smoothing_steps: int
    ) -> None:
        kernels.apply_coarse_correction(
            self._matrix,
            self.aggregates,
            x,
            right_hand_side,
            coarse_error,
            OVERCORRECTION_FACTOR,
            self.smoother,
            smoothing_steps,
        )

    @property
    def _matrix(self) -> kernels.LaplacianArrays:
        return self.graph.heads, self.graph.tails, self.graph.weights, self.graph.diagonal


class MultigridPreconditioner:
    """An approximate inverse of ``L + diag(diagonal)`` on the free pixels, built and applied on the device.

    Parameters
    ----------
    grids : GridBatch
        Defines L.
    diagonal : array
        Non-negative vector on `grids`.
    is_free : array
        Boolean vector on `grids`. The result is zero where it is False.
    """

    def __init__(self, grids: GridBatch, diagonal: Array, is_free: Array) -> None:
        self.levels: list[MultigridLevel] = []
        backend = grids.backend
        xp = grids.xp
        graph = grids.build_graph(diagonal + np.float32(DIAGONAL_EPSILON))
        degrees = grids.degrees
        apply_laplacian: Callable[[Array, Array], None] = grids.apply_laplacian
        image_indices = xp.arange(grids.image_count + 1, dtype=np.uint64)
        while True:
            # The smoother alone solves a node whose diagonal term exceeds its degree.
            aggregates, coarse_graph = coarsen_graph(graph, is_free & (degrees > graph.diagonal), backend)
            aggregate_count = len(coarse_graph.diagonal)
            smoother = is_free / (graph.diagonal + degrees / JACOBI_DAMPING)
            level_type = FusedCpuLevel if self.levels and grids.device is CPU else MultigridLevel
            self.levels.append(
                level_type(backend, graph, apply_laplacian, smoother, aggregates, aggregate_count)
            )

            graph = coarse_graph
            is_free = xp.arange(aggregate_count) > 0
            apply_laplacian = partial(
                backend.apply_graph_laplacian, len(graph.heads), graph.heads, graph.tails, graph.weights
            )
            degrees = xp.zeros(aggregate_count)
            for nodes in (graph.heads, graph.tails):
                backend.scatter_add(len(nodes), nodes, graph.weights, degrees)
            image_starts = xp.searchsorted(graph.cells >> IMAGE_BIT_SHIFT, image_indices)
            image_starts = grids.device.to_numpy(image_starts).clip(1)
            if np.diff(image_starts).max() < backend.max_direct_solve_size:
                break
        self.solve_coarsest = backend.build_direct_solver(graph, degrees, image_starts)

    def __call__(self, right_hand_side: Array, depth: int = 0) -> Array:
        """Apply one cycle to `right_hand_side`, starting at the level `depth`."""
        if depth == len(self.levels):
            return self.solve_coarsest(right_hand_side)
        level = self.levels[depth]
        x = level.smoother * right_hand_side
        # The pixel level recurses once and each coarser level twice, with smoothing before and after.
        for smoothing_steps in (2, 1) if depth else (1,):
            coarse_error = self(level.restrict_residual(x, right_hand_side), depth + 1)
            level.apply_coarse_correction(x, right_hand_side, coarse_error, smoothing_steps)
        return x


def coarsen_graph(
    graph: LaplacianGraph, is_included: Array, backend: Backend
) -> tuple[Array, LaplacianGraph]:
    """Return each node's aggregate, and the Galerkin coarse matrix PᵀAP.

    Aggregate 0 has the fixed value zero and no edges. It contains the nodes where `is_included` is False.
    """
    aggregates, cells = backend.aggregate_nodes(
        graph.heads, graph.tails, graph.weights, graph.cells, is_included
    )
    diagonal = backend.device.xp.zeros(len(cells))
    backend.scatter_add(len(aggregates), aggregates, graph.diagonal, diagonal)
    diagonal[:1] = 1  # Any nonzero value avoids a division by zero.
    heads, tails, weights = backend.merge_edges(graph.heads, graph.tails, graph.weights, aggregates, diagonal)
    return aggregates, LaplacianGraph(heads, tails, weights, diagonal, coarsen_cells(cells))
