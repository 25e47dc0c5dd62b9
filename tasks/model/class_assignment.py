"""Per-pixel class probabilities, from the class scores of regions and of the finer patches."""

from collections.abc import Iterator
from functools import lru_cache, reduce

import numpy as np

from cosegment.tasks.features.thresholding import apply_soft_threshold
from cosegment.tasks.model.multiclass import compute_foreground_margin
from cosegment.tasks.numerics.arrays import resize_bicubic, resize_image, resize_nearest
from cosegment.tasks.numerics.ridge import LinearModel

SOFTMAX_TEMPERATURE = 0.1  # Where class scores differ by less, the random walker's edges decide.
MAX_CLASSES_PER_BATCH = (
    6  # Bounds memory: a class takes about 20 MB in the random walker at the default size.
)


def refine_on_tokens_multiclass(
    class_scorer: LinearModel, scores: np.ndarray, tokens: np.ndarray
) -> np.ndarray:
    """Refine the foreground scores of all classes together with the class scores of the tokens.

    Parameters
    ----------
    class_scorer : LinearModel
        Maps features to a background score and class scores.
    scores : ndarray of shape (H, W)
        Foreground score of each pixel.
    tokens : ndarray of shape (h, w, n_channels)
        Unit-length patch tokens.

    Returns
    -------
    ndarray of shape (H, W)
        Soft foreground mask.
    """
    patch_scores = compute_foreground_margin(class_scorer.predict(tokens))
    return apply_soft_threshold((scores + resize_bicubic(patch_scores, scores.shape)) / 2)


def find_candidate_columns(
    region_scores: np.ndarray, labels: np.ndarray, patch_scores: np.ndarray | None
) -> np.ndarray:
    """Find the classes that have the highest score in a foreground region or patch.

    Parameters
    ----------
    region_scores : ndarray of shape (n_regions, 1 + n_classes)
        Background score and class scores of each region.
    labels : ndarray of two dimensions
        Region index of each pixel.
    patch_scores : ndarray of shape (h, w, 1 + n_classes) or None
        The same scores for each patch.

    Returns
    -------
    ndarray of shape (n_candidates,)
        Score columns of the candidate classes. There is at least one.
    """
    score_batches = [region_scores]
    if patch_scores is not None:
        mean_scores = (patch_scores + region_scores[resize_nearest(labels, patch_scores.shape)]) / 2
        score_batches.append(mean_scores.reshape(-1, region_scores.shape[1]))
    all_scores = np.concatenate(score_batches)
    foreground_scores = compute_foreground_margin(all_scores)
    is_foreground = foreground_scores >= min(foreground_scores.max(), 0.5)
    return 1 + np.unique(all_scores[is_foreground, 1:].argmax(axis=1))


def iter_class_probabilities(
    region_scores: np.ndarray,
    labels: np.ndarray,
    patch_scores: np.ndarray | None,
    columns: np.ndarray,
    shape: tuple[int, ...],
) -> Iterator[np.ndarray]:
    """Yield each candidate class's probability at each pixel, given that the pixel is foreground.

    The logits are recomputed in each pass of the softmax, so that memory does not grow with the classes.

    Parameters
    ----------
    region_scores, labels, patch_scores
        As in `find_candidate_columns`.
    columns : ndarray of shape (n_candidates,)
        Score columns of the candidate classes.
    shape : tuple of int
        Output shape, which starts with (H, W).

    Yields
    ------
    ndarray of shape (H, W)
        One map per entry of `columns`.
    """

    @lru_cache(MAX_CLASSES_PER_BATCH)
    def compute_logits(column: int) -> np.ndarray:
        scores = resize_image(region_scores[:, column][labels], shape)
        if patch_scores is not None:
            scores = (scores + resize_bicubic(patch_scores[..., column], shape)) / 2
        return scores / SOFTMAX_TEMPERATURE

    max_logits = reduce(np.maximum, map(compute_logits, columns))
    normalizer = sum(np.exp(compute_logits(column) - max_logits) for column in columns)
    for column in columns:
        yield np.exp(compute_logits(column) - max_logits) / normalizer
