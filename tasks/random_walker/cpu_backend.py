"""The device-specific operations of the solver, and their CPU implementation."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cosegment.tasks.numerics.device import CPU, Array, Device
from cosegment.tasks.random_walker import aggregation, envelope_cholesky, kernels
from cosegment.tasks.random_walker.aggregation import LaplacianGraph

type Operator = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Backend:
    """Operations that each device implements differently.

    Those not listed here have the signatures of the functions in `kernels` and `aggregation`.

    Attributes
    ----------
    compute_row_dots : callable
        Returns the dot product of each row of two arrays of shape (n_images, row_length), on the host.
    max_direct_solve_size : int
        Number of nodes per image that the direct solver handles in about a millisecond.
    build_direct_solver : callable
        Takes a graph, its node degrees and each image's first node index, and returns the inverse operator.
    compile_operator : callable
        Prepares an operator for repeated calls on arrays like the one that is passed.
    """

    device: Device
    apply_grid_laplacian: Callable[..., None]
    accumulate_grid_degrees: Callable[..., None]
    apply_graph_laplacian: Callable[..., None]
    scatter_add: Callable[..., None]
    gather_add: Callable[..., None]
    compute_row_dots: Callable[[Array, Array], np.ndarray]
    aggregate_nodes: Callable[..., tuple[Array, Array]]
    merge_edges: Callable[..., tuple[Array, Array, Array]]
    max_direct_solve_size: int
    build_direct_solver: Callable[[LaplacianGraph, Array, np.ndarray], Operator]
    compile_operator: Callable[[Operator, Array], Operator]


CPU_BACKEND = Backend(
    CPU,
    apply_grid_laplacian=kernels.apply_grid_laplacian,
    accumulate_grid_degrees=kernels.accumulate_grid_degrees,
    apply_graph_laplacian=kernels.apply_graph_laplacian,
    scatter_add=kernels.scatter_add,
    gather_add=kernels.gather_add,
    compute_row_dots=np.vecdot,
    aggregate_nodes=aggregation.aggregate_nodes,
    merge_edges=aggregation.merge_edges,
    max_direct_solve_size=1500,
    build_direct_solver=envelope_cholesky.build_cholesky_solver,
    compile_operator=lambda operator, _: operator,
)
