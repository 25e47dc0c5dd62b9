"""The two eigenproblems over the whole map network: the latent basis and the segmentation functions."""

import numpy as np
import scipy.sparse as sp

from cosegment.tasks.functional_maps.network import MapNetwork
from cosegment.tasks.numerics.lobpcg import Eigenpairs, solve_lobpcg

LATENT_TOLERANCE = 1e-2  # The latent basis only regularizes the next round's maps, so it may be inexact.
JOINT_TOLERANCE = 2e-5  # The segmentation functions become masks. This is ten times the float32 limit.


def compute_latent_basis(network: MapNetwork, size: int, tolerance: float = LATENT_TOLERANCE) -> np.ndarray:
    """Solve Eq. 9 for the functions on which the maps are most consistent.

    Parameters
    ----------
    network : MapNetwork
    size : int
        Number of latent functions.
    tolerance : float
        As in `solve_lobpcg`.

    Returns
    -------
    ndarray of shape (N, M, size)
        Y, with YᵀY = I. Multiply by √N to make each Y_i independent of the number of images.
    """
    return solve_lobpcg(network.build_consistency_matrix(), size, tolerance).vectors


def build_joint_matrix(network: MapNetwork, image_costs: np.ndarray, agreement: float) -> sp.bsr_array:
    """Return ``Z = Diag(image_costs) + γW`` of Eq. 13, where γ is `agreement`.

    In the paper, `image_costs` (N, M, M) are BᵀLB, the diagonal matrices of the Laplacian eigenvalues.
    """
    matrix = network.build_consistency_matrix()
    matrix.data *= agreement
    block_rows = np.repeat(np.arange(network.graph.image_count), np.diff(matrix.indptr))
    matrix.data[matrix.indices == block_rows] += image_costs
    return matrix


def compute_joint_eigenpairs(
    network: MapNetwork,
    image_costs: np.ndarray,
    agreement: float,
    count: int,
    anchor: np.ndarray | None = None,
) -> Eigenpairs:
    """Return the `count` lowest eigenpairs of Z (Eq. 13), or of Z − ppᵀ for an `anchor` p of shape (N, M).

    The anchor term favors functions that correlate with p, in proportion to its squared norm.
    """
    matrix = build_joint_matrix(network, image_costs, agreement)
    return solve_lobpcg(matrix, count, JOINT_TOLERANCE, anchor)
