"""LOBPCG (Knyazev, 2001) for the lowest eigenpairs of a symmetric block-sparse matrix.

A block method is needed because duplicate images and disconnected graphs cause repeated eigenvalues.
SciPy's implementation fails when its search directions become linearly dependent, as they do in float32.
This one drops the dependent directions.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from cosegment.core.parallel import parallel_map
from cosegment.tasks.numerics.jit import compile_kernel

# Extra vectors in the block, so that a small gap after the last eigenvalue does not slow convergence.
GUARD_VECTOR_COUNT = 4
# Keeps the run time linear in the number of images. Typical sets converge much earlier.
MAX_ITERATIONS = 150
# Directions whose squared length is below this fraction of the largest are float32 rounding noise.
RANK_TOLERANCE = 1e-5
BLOCK_ROWS_PER_TASK = 64  # Block rows (images) that one thread multiplies at a time.


@dataclass(frozen=True)
class Eigenpairs:
    """The k lowest eigenpairs of a matrix with N × N blocks of size M.

    Attributes
    ----------
    values : ndarray of shape (k,)
        Eigenvalues in ascending order.
    vectors : ndarray of shape (N, M, k)
        Eigenvectors, each of unit length over all blocks.
    """

    values: np.ndarray
    vectors: np.ndarray


def solve_lobpcg(
    matrix: sp.bsr_array, count: int, tolerance: float, downdate: np.ndarray | None = None
) -> Eigenpairs:
    """Compute the lowest eigenpairs of ``matrix − r rᵀ``.

    Parameters
    ----------
    matrix : bsr_array of shape (N * M, N * M)
        Symmetric float32 matrix with blocks of size M.
    count : int
        Number of eigenpairs.
    tolerance : float
        Iteration stops when the norm of every Jacobi-preconditioned residual is below this.
    downdate : ndarray of shape (N, M), optional
        The vector r. By default it is zero.

    Returns
    -------
    Eigenpairs
        The entry of largest magnitude in each eigenvector is positive.
    """
    dimension = matrix.shape[0]
    block_size = matrix.blocksize[0]
    block_row_count = dimension // block_size
    width = min(count + GUARD_VECTOR_COUNT, dimension)
    count = min(count, dimension)
    downdate_column = None if downdate is None else downdate.astype(np.float32).reshape(-1, 1)
    diagonal = np.abs(matrix.diagonal())[:, None]
    preconditioner = 1 / (diagonal + (np.median(diagonal) or np.float32(1)) / 10)
    task_indptrs = [
        matrix.indptr[start : start + BLOCK_ROWS_PER_TASK + 1]
        for start in range(0, block_row_count, BLOCK_ROWS_PER_TASK)
    ]

    def apply_matrix(vectors: np.ndarray) -> np.ndarray:
        blocks = np.ascontiguousarray(vectors).reshape(block_row_count, block_size, vectors.shape[1])
        partial_products = parallel_map(
            lambda indptr: _multiply_block_rows(matrix.data, matrix.indices, indptr, blocks), task_indptrs
        )
        product = np.concatenate(list(partial_products)).reshape(vectors.shape)
        if downdate_column is None:
            return product
        return product - downdate_column * (downdate_column.T @ vectors)

    initial = preconditioner * np.random.default_rng(0).standard_normal((dimension, width), np.float32)
    subspace = np.linalg.qr(initial).Q
    subspace_product = apply_matrix(subspace)
    for _ in range(MAX_ITERATIONS):
        # Rayleigh-Ritz step.
        values, coefficients = scipy.linalg.eigh(
            subspace.T @ subspace_product, subspace.T @ subspace, check_finite=False
        )
        values = values[:width]
        coefficients = coefficients[:, :width]
        vectors = subspace @ coefficients
        vector_product = subspace_product @ coefficients

        residuals = preconditioner * (vector_product - vectors * values)
        is_active = np.einsum("ij,ij->j", residuals, residuals) > tolerance**2
        if not is_active[:count].any():
            break
        momentum = subspace[:, width:] @ coefficients[width:, is_active]
        directions = _orthonormalize_against(np.hstack([residuals[:, is_active], momentum]), vectors)
        subspace = np.hstack([vectors, directions])
        subspace_product = np.hstack([vector_product, apply_matrix(directions)])
    vectors = vectors[:, :count]
    vectors = vectors * np.sign(vectors[np.abs(vectors).argmax(0), np.arange(count)])
    return Eigenpairs(values[:count], vectors.reshape(-1, block_size, count))


def _orthonormalize_against(candidates: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return a nearly orthonormal basis of the part of `candidates` that is orthogonal to `basis`."""
    candidates = candidates / np.sqrt(np.einsum("ij,ij->j", candidates, candidates)).clip(1e-20)
    candidates -= basis @ (basis.T @ candidates)
    squared_lengths, axes = np.linalg.eigh(candidates.T @ candidates)
    keep = squared_lengths > RANK_TOLERANCE * max(squared_lengths[-1], 1)
    return candidates @ (axes[:, keep] / np.sqrt(squared_lengths[keep]))


@compile_kernel()
def _multiply_block_rows(
    blocks: np.ndarray, indices: np.ndarray, indptr: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """Multiply the BSR rows in `indptr` by `vectors` (N, M, k). SciPy's product does not use BLAS."""
    row_count = len(indptr) - 1
    _, block_size, width = vectors.shape
    product = np.zeros((row_count, block_size * width), np.float32)
    term = np.empty((block_size, width), np.float32)
    flat_term = term.reshape(-1)
    for row in range(row_count):
        for block in range(indptr[row], indptr[row + 1]):
            np.dot(blocks[block], vectors[indices[block]], term)
            for entry in range(len(flat_term)):
                product[row, entry] += flat_term[entry]
    return product
