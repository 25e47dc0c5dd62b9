"""Envelope (skyline) Cholesky factorization, the CPU's direct solver for the coarsest multigrid level.

Aggregates are numbered in row-major order, so the bandwidth is about one row of cells. SciPy's SuperLU
acquires the GIL about 200 times for such a matrix, which would serialize the worker threads.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from cosegment.tasks.numerics.jit import compile_kernel
from cosegment.tasks.random_walker.aggregation import LaplacianGraph

jit_vectorized = compile_kernel(fastmath={"reassoc", "contract"}, error_model="numpy")


def build_cholesky_solver(
    graph: LaplacianGraph, degrees: np.ndarray, _starts: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return the inverse operator of `graph`, whose heads must precede their tails. Node 0 stays zero."""
    factor, diagonal_indices = _factorize_matrix(
        graph.heads, graph.tails, graph.weights, degrees + graph.diagonal
    )
    return partial(_solve_factorized, factor, diagonal_indices)


@jit_vectorized
def _factorize_matrix(
    heads: np.ndarray, tails: np.ndarray, weights: np.ndarray, diagonal: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated rows of the lower factor, and the index of each row's diagonal entry."""
    node_count = len(diagonal)
    bandwidths = np.zeros(node_count, np.int64)
    for edge in range(len(heads)):
        bandwidths[tails[edge]] = max(bandwidths[tails[edge]], np.int64(tails[edge] - heads[edge]))
    diagonal_indices = np.zeros(node_count, np.int64)
    for node in range(1, node_count):
        diagonal_indices[node] = diagonal_indices[node - 1] + bandwidths[node] + 1

    factor = np.zeros(diagonal_indices[-1] + 1, np.float64)
    for edge in range(len(heads)):
        factor[diagonal_indices[tails[edge]] - np.int64(tails[edge] - heads[edge])] = -weights[edge]
    for node in range(node_count):
        factor[diagonal_indices[node]] = diagonal[node]
        for offset in range(bandwidths[node], -1, -1):
            entry = diagonal_indices[node] - offset
            pivot = diagonal_indices[node - offset]
            overlap = min(bandwidths[node] - offset, bandwidths[node - offset])
            product = _compute_dot(factor[entry - overlap : entry], factor[pivot - overlap : pivot])
            remainder = factor[entry] - product
            factor[entry] = remainder / factor[pivot] if offset else np.sqrt(remainder)
    return factor, diagonal_indices


@jit_vectorized
def _solve_factorized(factor: np.ndarray, diagonal_indices: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """Solve by forward and backward substitution."""
    node_count = len(diagonal_indices)
    x = np.zeros(node_count, np.float64)
    for node in range(1, node_count):
        row = factor[diagonal_indices[node - 1] + 1 : diagonal_indices[node]]
        product = _compute_dot(row, x[node - len(row) : node])
        x[node] = (residual[node] - product) / factor[diagonal_indices[node]]
    for node in range(node_count - 1, 0, -1):
        row = factor[diagonal_indices[node - 1] + 1 : diagonal_indices[node]]
        value = x[node] / factor[diagonal_indices[node]]
        x[node] = value
        preceding = x[node - len(row) : node]
        for i in range(len(row)):
            preceding[i] -= value * row[i]
    return x


@jit_vectorized
def _compute_dot(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total
