"""Foreground tracking in video: the frame graph, motion-based segmentation and temporal continuity."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import cv2
import numpy as np

from cosegment.core.settings import JointSettings
from cosegment.tasks.features.codebook import FunctionalSpace
from cosegment.tasks.features.thresholding import normalize_by_otsu
from cosegment.tasks.functional_maps.image_graph import DISTANCE_BATCH_SIZE, ImageGraph
from cosegment.tasks.functional_maps.network import MapNetwork
from cosegment.tasks.functional_maps.segmentation import SegmentationFunctions, solve_segmentation_functions

MIN_NEIGHBOR_FRAME_GAP = 3  # Frames. Closer frames have the same errors, so only one of them is linked.
STATIC_REGION_WEIGHT = 0.1  # Relative to a moving region. It excludes static objects of the same class.
MOTION_SCORE_OFFSET = 0.02  # Lets the prior decide in a video without motion.
PRIOR_OFFSET = 0.05  # Lets motion decide where the prior misses the moving object.
COMPONENT_THRESHOLD = 0.4  # Score at which an object's parts are connected, even if not at 0.5.
# Fraction of the long side. It bounds the object's displacement per frame and the width of an occluder.
RELATIVE_SEARCH_RADIUS = 0.08
REACQUISITION_MARGIN = 0.1  # Extra similarity to the annotations that a component beyond that radius needs.


def build_frame_graph(descriptors: np.ndarray, neighbor_count: int) -> ImageGraph:
    """Link each frame to the next frame and to similar frames elsewhere in the video.

    Parameters
    ----------
    descriptors : ndarray of shape (n_frames, n_channels)
        Unit-length global descriptor of each frame.
    neighbor_count : int
        Maximum number of similar frames that each frame selects.

    Returns
    -------
    ImageGraph
        Symmetric graph with unit weights.
    """
    frame_count = len(descriptors)
    frame_indices = np.arange(frame_count)
    excluded_offsets = np.arange(1 - MIN_NEIGHBOR_FRAME_GAP, MIN_NEIGHBOR_FRAME_GAP)
    edge_batches = [np.c_[frame_indices[:-1], frame_indices[1:]]]
    for batch in np.split(frame_indices, frame_indices[DISTANCE_BATCH_SIZE::DISTANCE_BATCH_SIZE]):
        similarity = descriptors[batch] @ descriptors.T
        selected = batch
        for _ in range(neighbor_count):
            excluded = (selected[:, None] + excluded_offsets).clip(0, frame_count - 1)
            np.put_along_axis(similarity, excluded, -np.inf, axis=1)
            selected = similarity.argmax(axis=1)
            has_candidate = np.isfinite(similarity.max(axis=1))
            edge_batches.append(np.c_[batch, selected][has_candidate])
    edges = np.concatenate(edge_batches)
    sources, targets = np.unique(np.r_[edges, edges[:, ::-1]], axis=0).T
    return ImageGraph(frame_count, sources, targets, np.ones(len(sources), np.float32))


def segment_moving_object(
    network: MapNetwork,
    spaces: Sequence[FunctionalSpace],
    motion_scores: SegmentationFunctions,
    settings: JointSettings,
) -> SegmentationFunctions:
    """Segment the object that both moves and has a high object prior.

    The frames also have their background in common, so every transport weights the regions by their motion.

    Parameters
    ----------
    network : MapNetwork
        Functional maps between the frames.
    spaces : sequence of FunctionalSpace
        Functional space of each frame.
    motion_scores : list of ndarray of shape (n_regions,)
        Motion scores of each frame, from 0 to 1.
    settings : JointSettings
        Settings of the joint segmentation.

    Returns
    -------
    list of ndarray of shape (n_regions,)
        Foreground scores of each frame.
    """
    priors = (normalize_by_otsu(space.prior, space.area).clip(0, 1) for space in spaces)
    anchors = [
        (motion + MOTION_SCORE_OFFSET) * (prior + PRIOR_OFFSET)
        for motion, prior in zip(motion_scores, priors, strict=True)
    ]
    transport_settings = replace(settings, transports=1, agreement=0)
    for _ in range(settings.transports - 1):
        scores = solve_segmentation_functions(network, spaces, anchors, transport_settings)
        anchors = [
            (frame_scores > 0.5) * (motion + STATIC_REGION_WEIGHT)
            for frame_scores, motion in zip(scores, motion_scores, strict=True)
        ]
    return solve_segmentation_functions(network, spaces, anchors, replace(settings, transports=1))


def track_foreground(
    scores: SegmentationFunctions,
    similarities: SegmentationFunctions,
    load_labels: Callable[[int], np.ndarray],
    keyframes: Collection[int],
) -> SegmentationFunctions:
    """Remove the foreground components that do not continue the object in the nearest keyframe.

    A frame in which no component continues the object is unchanged.

    Parameters
    ----------
    scores : list of ndarray of shape (n_regions,)
        Foreground scores of each frame.
    similarities : list of ndarray of shape (n_regions,)
        Similarity of each frame's regions to the annotated foreground.
    load_labels : callable
        Returns the region label image of the frame with a given index.
    keyframes : collection of int
        Indices of the annotated frames.

    Returns
    -------
    list of ndarray of shape (n_regions,)
        Scores that are 0 on the removed components.
    """
    tracked_scores = list(scores)
    keyframe_indices = np.array(sorted(keyframes))
    offsets = [
        index - keyframe_indices[np.abs(keyframe_indices - index).argmin()] for index in range(len(scores))
    ]
    # Visit the frames outward from the keyframes, which sort first and are skipped.
    for index in np.argsort(np.abs(offsets), kind="stable")[len(keyframe_indices) :]:
        labels = load_labels(index)
        previous_index = index - np.sign(offsets[index])
        previous_mask = tracked_scores[previous_index][load_labels(previous_index)] > 0.5
        search_mask = compute_search_mask(previous_mask, labels.shape)

        mask = (scores[index] > COMPONENT_THRESHOLD)[labels]
        label_count, components = cv2.connectedComponents(mask.view(np.uint8))
        region_components = np.zeros(len(scores[index]), int)  # Component 0 is the background.
        region_components[labels] = components
        component_similarity = np.full(label_count, -np.inf)
        np.maximum.at(component_similarity, region_components, similarities[index])

        is_near = np.bincount(components[search_mask], minlength=label_count) > 0
        max_near_similarity = component_similarity[1:][is_near[1:]].max(initial=-np.inf)
        keep = is_near | (component_similarity > max_near_similarity + REACQUISITION_MARGIN)
        tracked_scores[index] = scores[index] * (keep[region_components] | (region_components == 0))
    return tracked_scores


def compute_search_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a boolean `mask` to `shape`, and dilate it by `RELATIVE_SEARCH_RADIUS`."""
    background = cv2.resize((~mask).view(np.uint8), shape[1::-1], interpolation=cv2.INTER_NEAREST)
    distance = cv2.distanceTransform(background, cv2.DIST_L2, 3)
    return distance <= RELATIVE_SEARCH_RADIUS * max(shape[:2])
