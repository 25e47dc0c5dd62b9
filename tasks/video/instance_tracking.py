"""Propagation of instance IDs from annotated keyframes to the regions of the other frames."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from cosegment.core.lazy import Lazy
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.instances.extraction import Instances
from cosegment.tasks.numerics.arrays import compute_centroids, resize_nearest, to_float32

SPATIAL_DISTANCE_WEIGHT = 2.0  # Cosine distance that is equivalent to a displacement of one frame size.
KEYFRAME_MATCH_PENALTY = 0.15  # Cosine penalty for matching the keyframe, where position is ignored.


def track_instances(
    regions: Sequence[Lazy[RegionGraph]], scores: Sequence[np.ndarray], keyframes: Mapping[int, Instances]
) -> tuple[Instances, ...]:
    """Assign an instance ID to every region, by propagation from the nearest keyframe.

    Parameters
    ----------
    regions : sequence of Lazy[RegionGraph]
        Regions of each frame.
    scores : sequence of ndarray of shape (n_regions,)
        Foreground scores of each frame.
    keyframes : mapping of int to Instances
        Annotated instances by frame index.

    Returns
    -------
    tuple of Instances
        Instances of each frame. Each `instance_map` has shape (n_regions,), or is empty if the nearest
        keyframe has no instance.
    """
    frame_count = len(regions)
    keyframe_indices = np.array(sorted(keyframes) or [0])
    frame_distances = np.abs(np.arange(frame_count)[:, None] - keyframe_indices)
    nearest_keyframes = keyframe_indices[frame_distances.argmin(axis=1)]

    no_instances = Instances(np.zeros(0, np.uint16), np.zeros(1, np.uint8), np.zeros(1, np.float32))
    tracked = [no_instances] * frame_count
    for keyframe_index, instances in keyframes.items():
        keyframe = regions[keyframe_index].load()
        region_indices, instance_ids = _match_regions_to_instances(keyframe.labels, instances)
        if not len(region_indices):
            continue
        features = to_float32(keyframe.features[region_indices])
        centroids = compute_centroids(keyframe.labels)[region_indices]
        for frame_range in (range(keyframe_index, frame_count), range(keyframe_index, -1, -1)):
            frame_indices = [index for index in frame_range if nearest_keyframes[index] == keyframe_index]
            frames = ((regions[index].load(), scores[index]) for index in frame_indices)
            propagated_ids = _propagate_instance_ids(frames, features, centroids, instance_ids)
            for index, region_ids in zip(frame_indices, propagated_ids, strict=True):
                tracked[index] = replace(instances, instance_map=region_ids)
    return tuple(tracked)


def _match_regions_to_instances(labels: np.ndarray, instances: Instances) -> np.ndarray:
    """Return a row of region indices and a row of the IDs of the instances that cover half of them.

    An instance that covers half of no region matches the region of which it covers the largest fraction.
    """
    instance_map = resize_nearest(instances.instance_map, labels.shape)
    is_foreground = instance_map > 0
    pairs, overlaps = np.unique(
        [labels[is_foreground], instance_map[is_foreground]], axis=1, return_counts=True
    )
    region_indices, instance_ids = pairs
    coverage = overlaps / np.bincount(labels.ravel())[region_indices]
    max_coverage = np.zeros(len(instances.class_ids))
    np.maximum.at(max_coverage, instance_ids, coverage)
    return pairs[:, coverage >= np.minimum(0.5, max_coverage[instance_ids])]


def _propagate_instance_ids(
    frames: Iterable[tuple[RegionGraph, np.ndarray]],
    keyframe_features: np.ndarray,
    keyframe_centroids: np.ndarray,
    keyframe_ids: np.ndarray,
) -> Iterator[np.ndarray]:
    """Yield the instance ID of each region for consecutive `frames`, of which the first is the keyframe.

    `frames` holds regions and foreground scores. A region takes the ID of its best match in the keyframe
    or in the last frame that had foreground.
    """
    previous_features = keyframe_features
    previous_centroids = keyframe_centroids
    previous_ids = keyframe_ids
    for offset, (regions, scores) in enumerate(frames):
        features = to_float32(regions.features)
        centroids = compute_centroids(regions.labels)
        distances = np.linalg.norm(centroids[:, None] - previous_centroids, axis=2)
        previous_similarity = features @ previous_features.T - SPATIAL_DISTANCE_WEIGHT * distances
        distance_penalty = SPATIAL_DISTANCE_WEIGHT * distances.min(axis=1, keepdims=True)
        keyframe_similarity = features @ keyframe_features.T - KEYFRAME_MATCH_PENALTY - distance_penalty
        best_matches = np.c_[previous_similarity, keyframe_similarity].argmax(axis=1)
        region_ids = np.r_[previous_ids, keyframe_ids][best_matches].astype(np.uint16)
        yield region_ids

        is_foreground = scores > 0.5
        if offset > 0 and is_foreground.any():
            previous_features = features[is_foreground]
            previous_centroids = centroids[is_foreground]
            previous_ids = region_ids[is_foreground]
