"""IoU, pixel accuracy and boundary F-score of a mask or a class map, in percent."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from math import ceil, hypot

import numpy as np
from scipy.spatial import KDTree

from cosegment.tasks.random_walker.problem import FOREGROUND

BOUNDARY_TOLERANCE = 0.008  # Fraction of the image diagonal, as in the DAVIS benchmark.


@dataclass(frozen=True)
class Scores:
    """Scores of a mask, in percent.

    Attributes
    ----------
    j : float
        Intersection over union (IoU, the Jaccard index).
    p : float
        Pixel accuracy.
    f : float
        Boundary F-score.
    """

    j: float
    p: float
    f: float


def score_mask(mask: np.ndarray, ground_truth: np.ndarray) -> Scores:
    """Score a predicted mask.

    Parameters
    ----------
    mask : ndarray of shape (H, W)
        Boolean prediction.
    ground_truth : ndarray of shape (H, W)
        Seed map. Its unlabeled pixels (0) are ignored.

    Returns
    -------
    Scores
    """
    return score_class_map(mask, ground_truth == FOREGROUND, ground_truth != 0)


def score_class_map(class_map: np.ndarray, ground_truth: np.ndarray, is_labeled: np.ndarray) -> Scores:
    """Score predicted classes. A pixel of the wrong class is an error, and borders between classes count.

    Parameters
    ----------
    class_map, ground_truth : ndarray of shape (H, W)
        Predicted and true class IDs, with 0 for the background.
    is_labeled : ndarray of shape (H, W), bool
        Pixels to score.

    Returns
    -------
    Scores
        The IoU is the fraction of the predicted or true foreground that has the right class.
    """
    predicted = class_map * is_labeled
    expected = ground_truth * is_labeled
    is_error = predicted != expected
    is_foreground = np.logical_or(predicted, expected)
    return Scores(
        j=100 * _compute_fraction(is_foreground & ~is_error, is_foreground, default=1.0),
        p=100 * (1 - _compute_fraction(is_error, is_labeled, default=0.0)),
        f=compute_boundary_f_score(predicted, expected),
    )


def average_scores(scores: Iterable[Scores]) -> Scores:
    """Return the unweighted mean of one or more `scores`."""
    return Scores(*np.mean([astuple(score) for score in scores], axis=0).tolist())


def compute_iou(mask: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the IoU of two boolean arrays, in percent. It is 100 if both are empty."""
    return 100 * _compute_fraction(mask & ground_truth, mask | ground_truth, default=1.0)


def compute_boundary_f_score(mask: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the boundary F-score of two masks or class maps, in percent (Perazzi et al., 2016)."""
    tolerance = ceil(BOUNDARY_TOLERANCE * hypot(*mask.shape))
    predicted_points = _find_boundary_points(mask)
    true_points = _find_boundary_points(ground_truth)
    precision = _compute_matched_fraction(predicted_points, true_points, tolerance)
    recall = _compute_matched_fraction(true_points, predicted_points, tolerance)
    return 200 * precision * recall / (precision + recall) if precision + recall else 0.0


def _compute_fraction(subset: np.ndarray, superset: np.ndarray, default: float) -> float:
    """Return the ratio of the pixel counts, or `default` if `superset` is empty."""
    total = int(np.count_nonzero(superset))
    return int(np.count_nonzero(subset)) / total if total else default


def _find_boundary_points(mask: np.ndarray) -> np.ndarray:
    """Return the coordinates (N, 2) of pixels that differ from their right, lower or lower right neighbor."""
    padded = np.pad(mask, ((0, 1), (0, 1)), mode="edge")
    is_boundary = mask != padded[:-1, 1:]
    is_boundary |= mask != padded[1:, :-1]
    is_boundary |= mask != padded[1:, 1:]
    return np.column_stack(np.divmod(np.flatnonzero(is_boundary), mask.shape[1]))


def _compute_matched_fraction(points: np.ndarray, references: np.ndarray, tolerance: int) -> float:
    """Return the fraction of `points` within `tolerance` pixels of one of `references`."""
    distances, _ = KDTree(references, balanced_tree=False).query(points, distance_upper_bound=tolerance + 1)
    return float(np.mean(distances <= tolerance)) if len(points) else 1.0
