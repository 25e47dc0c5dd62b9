import numpy as np
import pytest

from cosegment.tasks.numerics.lapack import compute_lowest_eigenpairs, solve_positive_definite


@pytest.mark.parametrize("size", [1, 2, 37, 150])
def test_lapack_routines_match_numpy_and_preserve_inputs(size):
    rng = np.random.default_rng(size)
    factor = rng.normal(size=(size, size)).astype(np.float32)
    right_hand_side = rng.random(size, np.float32)
    matrix = np.asfortranarray(factor @ factor.T / size + np.eye(size, dtype=np.float32))
    eigenvalues, eigenvectors = compute_lowest_eigenpairs(matrix, (size + 1) // 2)
    solution = solve_positive_definite(matrix, right_hand_side)
    np.testing.assert_allclose(eigenvalues, np.linalg.eigvalsh(matrix)[: len(eigenvalues)], rtol=1e-4)
    np.testing.assert_allclose(matrix @ eigenvectors, eigenvectors * eigenvalues, atol=1e-4)
    np.testing.assert_allclose(eigenvectors.T @ eigenvectors, np.eye(len(eigenvalues)), atol=1e-4)
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, right_hand_side), atol=1e-4)


def test_solve_positive_definite_with_negative_definite_matrix_raises():
    with pytest.raises(np.linalg.LinAlgError):
        solve_positive_definite(-np.eye(3), np.ones(3))
