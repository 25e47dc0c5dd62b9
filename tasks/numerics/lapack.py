"""Single-precision LAPACK routines that release the GIL.

SciPy's wrappers hold the GIL while they compute, which would serialize the worker threads.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

WORKSPACE_SIZE_PER_ROW = 40  # Floats per matrix row; enough for LAPACK's blocked tridiagonal reduction.


def compute_lowest_eigenpairs(symmetric: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute the lowest eigenpairs of a dense symmetric matrix.

    Parameters
    ----------
    symmetric : ndarray of shape (n, n)
        The matrix. Only its lower triangle is read.
    count : int
        Number of eigenpairs, at most n.

    Returns
    -------
    eigenvalues : ndarray of shape (count,)
        In ascending order.
    eigenvectors : ndarray of shape (n, count)
    """
    size = len(symmetric)
    matrix = np.array(symmetric, np.float32, order="F")
    eigenvalues = np.empty(size, np.float32)
    eigenvectors = np.empty((size, count), np.float32, order="F")
    workspace = np.empty(WORKSPACE_SIZE_PER_ROW * size, np.float32)
    integer_workspace, failed_indices = np.empty((2, 5 * size), np.intc)
    inputs = b"V", b"I", b"L", size, matrix, size  # JOBZ, RANGE, UPLO, N, A, LDA
    selection = 0.0, 0.0, 1, count, 0.0  # VL, VU, IL, IU, ABSTOL
    outputs = 0, eigenvalues, eigenvectors, size  # M, W, Z, LDZ
    workspaces = workspace, workspace.size, integer_workspace, failed_indices
    _call_routine("ssyevx", *inputs, *selection, *outputs, *workspaces)
    return eigenvalues[:count], eigenvectors


def solve_positive_definite(matrix: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    """Solve ``matrix @ x = right_hand_side`` for a positive definite (n, n) matrix; x is (n, ...)."""
    size = len(matrix)
    factor = np.array(matrix, np.float32, order="F")
    solution = np.array(right_hand_side, np.float32, order="F")
    stride = max(size, 1)
    _call_routine("sposv", b"U", size, solution.size // stride, factor, stride, solution, stride)
    return solution


def _call_routine(name: str, *arguments: Any) -> None:
    """Call a routine with all `arguments` by reference, and check the trailing INFO argument."""
    scalar_dtypes: dict[type, Any] = {bytes: "S1", int: np.intc, float: np.float32}
    arrays = [np.asarray(value, scalar_dtypes.get(type(value))) for value in (*arguments, 0)]
    routine = _load_routine(name, len(arrays))
    routine(*(array.ctypes.data for array in arrays))
    if info := arrays[-1]:
        raise np.linalg.LinAlgError(f"LAPACK's {name} failed with INFO={info}")


@cache
def _load_routine(name: str, argument_count: int) -> Any:
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)
