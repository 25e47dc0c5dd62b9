"""The reduced function space of an image: the lowest eigenvectors of its region graph's Laplacian."""

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.numerics.lapack import compute_lowest_eigenpairs


@stored_type("Basis")
class LaplacianBasis:
    """M functions on K regions, orthonormal in the mass-weighted inner product.

    Attributes
    ----------
    vectors : ndarray of shape (K, M)
    eigenvalues : ndarray of shape (M,)
        In ascending order.
    mass : ndarray of shape (K,)
    """

    vectors: np.ndarray = stored_as("vectors")
    eigenvalues: np.ndarray = stored_as("eigenvalues")
    mass: np.ndarray = stored_as("mass")

    def project(self, functions: np.ndarray) -> np.ndarray:
        """Return the coefficients (M, ...) of the orthogonal projection of `functions` (K, ...)."""
        return (self.vectors.T * self.mass) @ functions

    def expand(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the region values (K, ...) of `coefficients` (M, ...)."""
        return self.vectors @ coefficients


def normalize_eigenvalues(eigenvalues: np.ndarray) -> np.ndarray:
    """Divide ascending `eigenvalues` by the largest, which makes them comparable across images."""
    return eigenvalues / max(eigenvalues[-1], np.finfo(np.float32).tiny)


def build_laplacian(weights: np.ndarray) -> np.ndarray:
    """Return L = D − W for the dense weight matrix W, so that ``fᵀLf = ½ Σ w_pq (f_p − f_q)²``."""
    return np.diag(weights.sum(1)) - weights


def compute_laplacian_basis(weights: np.ndarray, mass: np.ndarray, size: int) -> LaplacianBasis:
    """Compute the lowest solutions of ``L v = λ diag(mass) v``.

    Parameters
    ----------
    weights : ndarray of shape (K, K)
        Symmetric edge weights.
    mass : ndarray of shape (K,)
        Region areas make the coefficients independent of the superpixel partition.
        Degrees give the normalized Laplacian.
    size : int
        Number of basis functions M.

    Returns
    -------
    LaplacianBasis
        If K < M, it is padded with zero vectors whose eigenvalue exceeds all others, so that no solver
        selects them.
    """
    mass = mass.astype(np.float32)
    scale = mass**-0.5
    count = min(size, len(mass))
    symmetric = build_laplacian(weights.astype(np.float32)) * np.outer(scale, scale)
    eigenvalues, vectors = compute_lowest_eigenpairs(symmetric, count)
    eigenvalues = eigenvalues.clip(0)
    vectors = vectors * scale[:, None]
    vectors *= np.sign(vectors[np.abs(vectors).argmax(0), np.arange(count)])
    padding = (0, size - count)
    return LaplacianBasis(
        vectors=np.pad(vectors, ((0, 0), padding)),
        eigenvalues=np.pad(eigenvalues, padding, constant_values=2 * eigenvalues[-1] + 1),
        mass=mass,
    )
