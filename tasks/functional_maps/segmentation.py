"""Joint segmentation functions: transport a prior through the maps, then solve Eq. 13 anchored to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cosegment.core.settings import JointSettings
from cosegment.tasks.features.codebook import FunctionalSpace
from cosegment.tasks.features.laplacian_basis import normalize_eigenvalues
from cosegment.tasks.features.thresholding import normalize_by_otsu, shift_to_boundary_threshold
from cosegment.tasks.functional_maps.eigenproblems import compute_joint_eigenpairs
from cosegment.tasks.functional_maps.network import MapNetwork

type SegmentationFunctions = list[np.ndarray]  # One array of shape (K,) per image.

SELF_LOOP_WEIGHT = 0.01  # Relative to the neighbors' total of about 1. It matters only for an isolated image.


@dataclass(frozen=True)
class Guidance:
    """External evidence that is blended into the functions in every iteration.

    Attributes
    ----------
    functions : list of ndarray of shape (K,)
        Normalized foreground scores.
    weight : float
        Blending weight of `functions`, from 0 to 1.
    annotated_fractions : dict of int to ndarray of shape (K,)
        For annotated images, the foreground fraction of each region, or NaN where it is unlabeled.
    """

    functions: SegmentationFunctions
    weight: float
    annotated_fractions: dict[int, np.ndarray]


def solve_segmentation_functions(
    network: MapNetwork,
    spaces: Sequence[FunctionalSpace],
    initial_functions: SegmentationFunctions,
    settings: JointSettings,
    guidance: Guidance | None = None,
) -> SegmentationFunctions:
    """Compute foreground scores that are consistent under the functional maps.

    Parameters
    ----------
    network : MapNetwork
    spaces : sequence of FunctionalSpace
    initial_functions : list of ndarray of shape (K,)
        Normalized scores to start from.
    settings : JointSettings
    guidance : Guidance, optional

    Returns
    -------
    list of ndarray of shape (K,)
        Scores of each image, above 0.5 on the foreground.
    """
    guidance = guidance or Guidance(initial_functions, 0, {})
    is_annotated = bool(guidance.annotated_fractions)
    threshold = get_boundary_threshold(settings, is_annotated)

    def decode_functions(coefficients: np.ndarray) -> SegmentationFunctions:
        return [
            decode_segmentation_function(space, image_coefficients, threshold, guide, guidance.weight)
            for space, image_coefficients, guide in zip(spaces, coefficients, guidance.functions, strict=True)
        ]

    def project_functions(functions: SegmentationFunctions) -> np.ndarray:
        functions = apply_annotated_fractions(functions, guidance.annotated_fractions)
        return np.array(
            [space.basis.project(values) for space, values in zip(spaces, functions, strict=True)]
        )

    functions = initial_functions
    for iteration in range(settings.guided_transports if is_annotated else settings.transports):
        # Binarizing prevents the functions from diffusing. The saliency prior has no calibrated threshold.
        if iteration or is_annotated:
            functions = [values > 0.5 for values in functions]
        coefficients = project_functions(functions)
        functions = decode_functions(network.transport(coefficients) + SELF_LOOP_WEIGHT * coefficients)
    coefficients = project_functions(functions)
    if settings.agreement:
        coefficients = compute_anchored_eigenvector(network, spaces, coefficients, settings)
    return decode_functions(coefficients)


def get_boundary_threshold(settings: JointSettings, is_annotated: bool) -> float:
    """Return the default threshold. Only a prior misses object parts, so annotations need at least 0.5."""
    return max(settings.outline_level, 0.5) if is_annotated else settings.outline_level


def decode_segmentation_function(
    space: FunctionalSpace, coefficients: np.ndarray, threshold: float, guide: np.ndarray, guide_weight: float
) -> np.ndarray:
    """Expand `coefficients` (M,) to scores (K,), blend in `guide`, and shift the boundary to 0.5."""
    scores = normalize_by_otsu(space.basis.expand(coefficients), space.area)
    return shift_to_boundary_threshold(scores + guide_weight * (guide - scores), space.adjacency, threshold)


def compute_anchored_eigenvector(
    network: MapNetwork, spaces: Sequence[FunctionalSpace], anchor: np.ndarray, settings: JointSettings
) -> np.ndarray:
    """Return the lowest eigenvector (N, M) of Z − ppᵀ, where p is the unit `anchor` without its mean."""
    direction = anchor * (np.arange(anchor.shape[1]) > 0).astype(np.float32)
    if not direction.any():
        return anchor
    direction /= np.linalg.norm(direction)
    laplacians = np.array([np.diag(normalize_eigenvalues(space.basis.eigenvalues)) for space in spaces])
    image_costs = settings.smoothness * laplacians
    vector = compute_joint_eigenpairs(network, image_costs, settings.agreement, 1, direction).vectors[..., 0]
    return vector * np.sign(np.vdot(vector, direction))


def apply_annotated_fractions(
    functions: SegmentationFunctions, annotated_fractions: dict[int, np.ndarray]
) -> SegmentationFunctions:
    """Return `functions` with each annotated region set to its foreground fraction."""
    result = list(functions)
    for index, fractions in annotated_fractions.items():
        result[index] = np.where(np.isnan(fractions), functions[index], fractions)
    return result
