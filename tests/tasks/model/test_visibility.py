from types import SimpleNamespace

import numpy as np
import pytest

from cosegment.tasks.model.visibility import compute_visibility_scores, select_anchor_frames

AXES = np.eye(4, dtype=np.float32)
GRASS = AXES[2]
BUSH = 0.8 * AXES[2] + 0.6 * AXES[3]


def rotate_descriptor(degrees):
    return np.cos(np.radians(degrees)) * AXES[0] + np.sin(np.radians(degrees)) * AXES[1]


def predict_visibility(descriptors, annotated_indices=(), moving_indices=()):
    """Return whether the object is visible in each frame, given one foreground region and one of grass."""
    descriptors = np.array(descriptors, np.float32)
    scores = [np.array([1.0, 0.0])] * len(descriptors)
    motion_scores = [scores[0] * (frame in moving_indices) for frame in range(len(descriptors))]
    anchor_indices = select_anchor_frames(descriptors, scores, motion_scores, annotated_indices)
    visibility = compute_visibility_scores(
        descriptors,
        scores,
        lambda index: SimpleNamespace(features=np.array([descriptors[index], GRASS])),
        anchor_indices,
    )
    return (visibility > 0).tolist()


@pytest.mark.parametrize("anchor_arguments", [{"annotated_indices": [0]}, {"moving_indices": [0, 9]}])
def test_visibility_object_mostly_occluded_is_detected(anchor_arguments):
    descriptors = [rotate_descriptor(0), *[BUSH] * 8, rotate_descriptor(20)]
    assert predict_visibility(descriptors, **anchor_arguments) == [True, *[False] * 8, True]


def test_visibility_gradually_changing_object_stays_visible():
    descriptors = [rotate_descriptor(degrees) for degrees in range(180)]
    assert all(predict_visibility(descriptors, annotated_indices=[0]))
    assert predict_visibility([descriptors[0], descriptors[-1]], annotated_indices=[0]) == [True, False]


def test_visibility_empty_frame_is_neither_visible_nor_anchor():
    descriptors = [0 * GRASS, rotate_descriptor(0), rotate_descriptor(5)]
    assert predict_visibility(descriptors, annotated_indices=[0]) == [False, True, True]
