"""Section 6 of the paper as published: threshold the second eigenvector of Z by the normalized cut."""

from collections.abc import Sequence

import numpy as np

from cosegment.tasks.features.codebook import FunctionalSpace
from cosegment.tasks.features.laplacian_basis import build_laplacian
from cosegment.tasks.functional_maps.eigenproblems import compute_joint_eigenpairs
from cosegment.tasks.functional_maps.network import MapNetwork

THRESHOLD_COUNT = 30  # Candidate thresholds, as in the paper.


def compute_unanchored_masks(
    network: MapNetwork,
    spaces: Sequence[FunctionalSpace],
    border_fractions: Sequence[np.ndarray],
    annotated_fractions: dict[int, np.ndarray],
    agreement: float,
) -> list[np.ndarray]:
    """Segment all images by Eq. 13, without a saliency prior.

    Parameters
    ----------
    network : MapNetwork
    spaces : sequence of FunctionalSpace
    border_fractions : sequence of ndarray of shape (K,)
        Fraction of each image's border that each region covers.
    annotated_fractions : dict of int to ndarray of shape (K,)
        For annotated images, the foreground fraction of each region, or NaN where it is unlabeled.
    agreement : float
        The weight γ of the consistency term.

    Returns
    -------
    list of ndarray of shape (K,)
        Boolean foreground mask of each image.
    """
    costs = np.array(
        [build_segmentation_cost(space, annotated_fractions.get(index)) for index, space in enumerate(spaces)]
    )
    second_eigenvector = compute_joint_eigenpairs(network, costs, agreement, 2).vectors[..., 1]
    masks = []
    for space, coefficients in zip(spaces, second_eigenvector, strict=True):
        values = space.basis.expand(coefficients)
        threshold = find_normalized_cut_threshold(values, space.adjacency.to_weight_matrix(len(values)))
        masks.append(values > threshold)

    # The eigenvector's sign is arbitrary. Choose the side that matches the annotations or avoids the border.
    if annotated_fractions:
        sign_score = sum(
            np.nansum((2 * masks[index] - 1) * (2 * fractions - 1))
            for index, fractions in annotated_fractions.items()
        )
    else:
        sign_score = sum(
            (space.area - fractions) @ mask
            for space, fractions, mask in zip(spaces, border_fractions, masks, strict=True)
        )
    return masks if sign_score >= 0 else [~mask for mask in masks]


def build_segmentation_cost(space: FunctionalSpace, foreground_fractions: np.ndarray | None) -> np.ndarray:
    """Return BᵀLB (M, M) of Eq. 12, without the edges between annotated foreground and background."""
    basis = space.basis
    if foreground_fractions is None:
        return np.diag(basis.eigenvalues)
    weights = space.adjacency.to_weight_matrix(len(foreground_fractions))
    is_cut = np.outer(foreground_fractions > 0.5, foreground_fractions <= 0.5)
    cut_weights = weights * is_cut * (basis.mass.sum() / (weights.sum() or 1))
    cut_laplacian = build_laplacian(cut_weights + cut_weights.T)
    return np.diag(basis.eigenvalues) - basis.vectors.T @ cut_laplacian @ basis.vectors


def find_normalized_cut_threshold(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the threshold on `values` (K,) with the lowest normalized cut of the graph `weights` (K, K)."""
    thresholds = np.linspace(values.min(), values.max(), THRESHOLD_COUNT + 2)[1:-1]
    indicators = (values[:, None] > thresholds).astype(np.float32)
    degrees = weights.sum(1)
    cuts = (indicators * (weights @ (1 - indicators))).sum(0)
    volume_products = (degrees @ indicators) * (degrees @ (1 - indicators))
    scores = np.divide(cuts, volume_products, out=np.full(THRESHOLD_COUNT, np.inf), where=volume_products > 0)
    return float(thresholds[scores.argmin()])
