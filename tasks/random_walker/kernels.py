"""Numba kernels of the solver. kernels.cu has all but the fused ones, with the same signatures.

Vectors over pixels are flat float32 arrays with `row_length` entries per image. Vectors over bins and
aggregates are float64. The first argument, `size`, is the thread count of the CUDA counterpart.
"""

import numpy as np

from cosegment.tasks.numerics.jit import compile_kernel

jit_kernel = compile_kernel(error_model="numpy")

# The heads, tails, weights and diagonal of a `LaplacianGraph`.
type LaplacianArrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@jit_kernel
def apply_grid_laplacian(
    size: int,
    row_length: int,
    widths: np.ndarray,
    right: np.ndarray,
    down: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add Lx on the pixel grids to `out`. Subtracting first keeps weak edges accurate in float32."""
    for start in range(0, size, row_length):
        for stride, weights in ((1, right[start:]), (widths[start // row_length], down[start:])):
            # With slices, the compiler can prove that no index is negative, and vectorizes the loops.
            x_heads = x[start:]
            x_tails = x[start + stride :]
            out_heads = out[start:]
            out_tails = out[start + stride :]
            for i in range(row_length - stride):
                out_heads[i] += weights[i] * (x_heads[i] - x_tails[i])
            for i in range(row_length - stride):
                out_tails[i] += weights[i] * (x_tails[i] - x_heads[i])


@jit_kernel
def accumulate_grid_degrees(
    size: int, row_length: int, widths: np.ndarray, right: np.ndarray, down: np.ndarray, out: np.ndarray
) -> None:
    """Add the diagonal of L to `out`."""
    for start in range(0, size, row_length):
        for stride, weights in ((1, right[start:]), (widths[start // row_length], down[start:])):
            for degrees in (out[start:], out[start + stride :]):
                for i in range(row_length - stride):
                    degrees[i] += weights[i]


@jit_kernel
def apply_graph_laplacian(
    size: int, heads: np.ndarray, tails: np.ndarray, weights: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """Add Lx on a graph with `size` edges to `out`."""
    for edge in range(size):
        head = heads[edge]
        tail = tails[edge]
        term = weights[edge] * (x[head] - x[tail])
        out[head] += term
        out[tail] -= term


@jit_kernel
def scatter_add(size: int, indices: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Compute ``out[indices] += values``: Hx, or a restriction. Callers must ignore ``out[0]``."""
    for i in range(size):
        out[indices[i]] += values[i]


@jit_kernel
def gather_add(size: int, indices: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Compute ``out += values[indices]``: Hᵀh, or a prolongation."""
    for i in range(size):
        out[i] += values[indices[i]]


@jit_kernel
def restrict_residual(
    matrix: LaplacianArrays,
    aggregates: np.ndarray,
    x: np.ndarray,
    right_hand_side: np.ndarray,
    aggregate_count: int,
) -> np.ndarray:
    """Fused form of `MultigridLevel.restrict_residual`."""
    coarse_residual = np.zeros(aggregate_count, np.float64)
    scatter_add(len(x), aggregates, _compute_residual(matrix, x, right_hand_side), coarse_residual)
    return coarse_residual


@jit_kernel
def apply_coarse_correction(
    matrix: LaplacianArrays,
    aggregates: np.ndarray,
    x: np.ndarray,
    right_hand_side: np.ndarray,
    coarse_error: np.ndarray,
    overcorrection_factor: float,
    smoother: np.ndarray,
    smoothing_steps: int,
) -> None:
    """Fused form of `MultigridLevel.apply_coarse_correction`."""
    for node in range(len(x)):
        x[node] -= overcorrection_factor * coarse_error[aggregates[node]]
    for _ in range(smoothing_steps):
        residual = _compute_residual(matrix, x, right_hand_side)
        for node in range(len(x)):
            x[node] -= residual[node] * smoother[node]


@jit_kernel
def _compute_residual(matrix: LaplacianArrays, x: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    """Return Ax − b."""
    heads, tails, weights, diagonal = matrix
    residual = np.zeros(len(x), np.float64)
    for node in range(len(x)):
        residual[node] = diagonal[node] * x[node] - right_hand_side[node]
    apply_graph_laplacian(len(heads), heads, tails, weights, x, residual)
    return residual
