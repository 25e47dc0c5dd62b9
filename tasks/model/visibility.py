"""Detection of the video frames in which the object is visible.

The frames without the object agree on another foreground and can be the majority, so outlier detection fails.
Instead, the set of visible frames grows from anchor frames. The object's appearance changes gradually,
whereas a false foreground is more similar to the visible frames' background than to any view of the object.
"""

from collections.abc import Callable, Sequence

import numpy as np

from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.model.presence import MAX_PROTOTYPES
from cosegment.tasks.numerics.arrays import EPSILON, sample_indices, to_float32

MAX_BACKGROUND_SCORE = 0.25  # Regions with higher scores include the halo, which has the object's features.
MAX_DISTANCE_RATIO = 1.2  # Largest cosine distance to the known views, relative to that to their backgrounds.
STATIC_FRAME_WEIGHT = 0.01  # Weight of a frame whose foreground does not move, in the choice of the anchor.

_MAX_COSINE_DISTANCE = 2.0


def select_anchor_frames(
    foreground_descriptors: np.ndarray,
    scores: Sequence[np.ndarray],
    motion_scores: Sequence[np.ndarray],
    annotated_indices: Sequence[int],
) -> list[int]:
    """Select frames in which the object is assumed to be visible.

    Parameters
    ----------
    foreground_descriptors : ndarray of shape (n_frames, n_channels)
        Unit-length mean foreground feature of each frame, or zeros if it has no foreground.
    scores : sequence of ndarray of shape (n_regions,)
        Foreground scores of each frame.
    motion_scores : sequence of ndarray of shape (n_regions,)
        Motion scores of each frame. It is empty without optical flow.
    annotated_indices : sequence of int
        Frames in which the object is annotated.

    Returns
    -------
    list of int
        The annotated frames that have foreground. If there are none, the frame whose foreground moves most
        and is most similar to the other moving foregrounds.
    """
    anchor_indices = [index for index in annotated_indices if foreground_descriptors[index].any()]
    if anchor_indices:
        return anchor_indices
    weights = np.full(len(foreground_descriptors), STATIC_FRAME_WEIGHT)
    for index, motion in enumerate(motion_scores):
        is_foreground = scores[index] > 0.5
        if is_foreground.any() and not is_foreground.all():
            weights[index] += max(0, motion[is_foreground].mean() - motion[~is_foreground].mean())
    similarity = foreground_descriptors @ (weights @ foreground_descriptors)
    return [int(np.argmax(weights * similarity))]


def compute_visibility_scores(
    foreground_descriptors: np.ndarray,
    scores: Sequence[np.ndarray],
    load_regions: Callable[[int], RegionGraph],
    anchor_indices: Sequence[int],
) -> np.ndarray:
    """Grow the set of visible frames from the anchors, by adding the best-matching frame at each step.

    Parameters
    ----------
    foreground_descriptors : ndarray of shape (n_frames, n_channels)
        Unit-length mean foreground feature of each frame, or zeros if it has no foreground.
    scores : sequence of ndarray of shape (n_regions,)
        Foreground scores of each frame.
    load_regions : callable
        Returns the regions of the frame with a given index.
    anchor_indices : sequence of int
        Result of `select_anchor_frames`, which must not be empty.

    Returns
    -------
    ndarray of shape (n_frames,)
        1 for a visible frame, and at most 0 for the others.
    """
    frame_count = len(foreground_descriptors)
    # Each frame's smallest cosine distance to the foreground and to the background of the visible frames.
    foreground_distance = np.full(frame_count, _MAX_COSINE_DISTANCE)
    background_distance = np.full(frame_count, _MAX_COSINE_DISTANCE)
    background_frames = {*sample_indices(frame_count, MAX_PROTOTYPES), *anchor_indices}
    is_empty = ~foreground_descriptors.any(axis=1)
    is_visible = np.zeros(frame_count, bool)

    new_indices = list(anchor_indices)
    while new_indices:
        for index in new_indices:
            is_visible[index] = True
            cosines = foreground_descriptors @ foreground_descriptors[index]
            foreground_distance = np.minimum(foreground_distance, 1 - cosines)
            if index in background_frames:
                background = to_float32(load_regions(index).features[scores[index] < MAX_BACKGROUND_SCORE])
                cosines = (background @ foreground_descriptors.T).max(axis=0, initial=-1)
                background_distance = np.minimum(background_distance, 1 - cosines)
        visibility = 1 - foreground_distance / (MAX_DISTANCE_RATIO * background_distance.clip(0) + EPSILON)
        visibility[is_visible | is_empty] = -1
        new_indices = [int(visibility.argmax())] if visibility.max() > 0 else []
    return np.where(is_visible, 1, visibility)
