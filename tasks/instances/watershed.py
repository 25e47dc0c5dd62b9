"""Splitting of a single-class mask into instances, by watershed and learned merging.

The watershed of the distance transform gives one basin for each local maximum. Adjacent basins are visited in
order of decreasing saddle height, and merged if a logistic model of their shapes predicts one instance. The
distance is signed, so a gap is a saddle of negative height. The same model therefore separates touching
objects and joins the fragments of an occluded one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.ndimage import find_objects, maximum
from scipy.optimize import minimize
from skimage.segmentation import watershed

from cosegment.tasks.instances.extraction import MAX_INSTANCE_ID, fill_nearest_label
from cosegment.tasks.numerics.arrays import downsample_to_max_size, resize_nearest, sample_indices
from cosegment.tasks.supervision.annotations import AnnotatedImage

MAX_INSCRIBED_RADIUS = 24  # Pixels. A mask is downsampled to this radius, which still resolves its saddles.
# Logistic weights of `_compute_merge_features`, fitted to animals, vehicles and nuclei.
DEFAULT_MERGE_WEIGHTS = np.array([-0.6, 5.9, -14.0, 3.2, -1.3, -2.9, 1.6])
# Bounds an object's size in inscribed radii, so that a chain of small objects cannot bridge ever wider gaps.
MAX_SIZE_TO_RADIUS_RATIO = 8
MAX_TRAINING_IMAGES = 64  # This many annotated images suffice to fit the weights.
MAX_TRAINING_IMAGE_SIZE = 512  # Long side in pixels, which is about the working resolution.
REGULARIZATION_WEIGHT = 0.1  # Weight of the squared distance to DEFAULT_MERGE_WEIGHTS.
# Added to the intercept at diversity 1, where predicted masks have more spurious saddles than annotations do.
DIVERSITY_MERGE_BIAS = 1.5


@dataclass(frozen=True)
class _Basin:
    """One watershed basin, or the union of several."""

    labels: list[int]  # Watershed labels of the members.
    radius: float  # Maximum of the distance transform, in pixels.
    area: int  # Pixel count.
    hull: np.ndarray  # Vertices of the convex hull.
    hull_area: float  # Pixel count of the convex hull.

    @classmethod
    def from_points(cls, points: np.ndarray, labels: list[int], radius: float, area: int) -> _Basin:
        """Create a basin whose convex hull is that of `points`."""
        hull = cv2.convexHull(points)
        # As in Pick's theorem, half the perimeter accounts for the pixels on the boundary.
        hull_area = cv2.contourArea(hull) + cv2.arcLength(hull, True) / 2 + 1
        return cls(labels, radius, area, hull, hull_area)

    def merge(self, other: _Basin) -> _Basin:
        """Return the union of this basin and `other`."""
        vertices = np.concatenate([self.hull, other.hull])
        radius = max(self.radius, other.radius)
        return _Basin.from_points(vertices, self.labels + other.labels, radius, self.area + other.area)


def split_mask(mask: np.ndarray, merge_weights: np.ndarray = DEFAULT_MERGE_WEIGHTS) -> np.ndarray:
    """Split the mask of one class into instances.

    Parameters
    ----------
    mask : ndarray of shape (h, w), dtype bool
        Foreground mask.
    merge_weights : ndarray of shape (7,), optional
        Weights of the logistic model, as from `fit_merge_weights`.

    Returns
    -------
    ndarray, dtype uint16
        Instance map with IDs in order of decreasing area, at the resolution of `mask` or a lower one.
    """
    basin_map, distance = _compute_basins(mask)
    instances = _merge_basins(
        basin_map, distance, lambda first, second, features: merge_weights @ features > 0
    )
    instances.sort(key=lambda basin: -basin.area)
    instance_ids = np.zeros(basin_map.max() + 1, np.uint16)
    for instance_id, instance in enumerate(instances, start=1):
        instance_ids[instance.labels] = min(instance_id, MAX_INSTANCE_ID)
    return instance_ids[basin_map]


def fit_merge_weights(annotations: Sequence[AnnotatedImage], diversity: float) -> np.ndarray:
    """Fit the weights with which `split_mask` reproduces the annotated instances.

    Parameters
    ----------
    annotations : sequence of AnnotatedImage
        Annotations. Only those with an instance map are used.
    diversity : float
        Diversity of the set, from 0 to 1.

    Returns
    -------
    ndarray of shape (7,)
        Logistic weights, or `DEFAULT_MERGE_WEIGHTS` if the annotations give no training sample.
    """
    rows = [
        row
        for instance_map in _iter_instance_maps(annotations)
        for row in _collect_merge_samples(instance_map)
    ]
    if not rows:
        return DEFAULT_MERGE_WEIGHTS
    samples = np.array(rows)
    sample_weights = samples[:, 0]
    signed_features = samples[:, 1:]
    bias = np.zeros(len(DEFAULT_MERGE_WEIGHTS))
    bias[0] = DIVERSITY_MERGE_BIAS * diversity

    def compute_loss(weights: np.ndarray) -> float:
        log_losses = np.logaddexp(0, -signed_features @ (weights - bias))
        penalty = REGULARIZATION_WEIGHT * np.sum((weights - DEFAULT_MERGE_WEIGHTS) ** 2)
        return sample_weights @ log_losses + penalty

    return minimize(compute_loss, DEFAULT_MERGE_WEIGHTS).x


def _iter_instance_maps(annotations: Sequence[AnnotatedImage]) -> Iterator[np.ndarray]:
    """Yield a downsampled instance map for each class in a sample of the annotated images."""
    candidates = [annotation for annotation in annotations if annotation.instance_annotation]
    for index in sample_indices(len(candidates), MAX_TRAINING_IMAGES):
        annotation = candidates[index].load_instance_annotation()
        if annotation is None or annotation.instance_map is None:
            continue
        shape = downsample_to_max_size(annotation.class_map, MAX_TRAINING_IMAGE_SIZE).shape
        class_map = resize_nearest(annotation.class_map, shape)
        instance_map = resize_nearest(annotation.instance_map, shape)
        for class_id in np.unique(class_map[instance_map > 0]):
            yield instance_map * (class_map == class_id)


def _collect_merge_samples(instance_map: np.ndarray) -> list[list[float]]:
    """Merge basins according to the ground truth `instance_map`, and return a row for each decision.

    A row holds the sample weight and then the merge features, which are negated for different instances.
    """
    basin_map, distance = _compute_basins(instance_map > 0)
    instance_map = resize_nearest(instance_map, basin_map.shape)
    majority_ids = {
        label: np.bincount(instance_map[slices][basin_map[slices] == label]).argmax()
        for label, slices in enumerate(find_objects(basin_map), start=1)
    }
    max_area = np.bincount(instance_map[instance_map > 0], minlength=1).max()
    rows = []

    def record_decision(first: _Basin, second: _Basin, features: list[float]) -> bool:
        is_same_instance = bool(majority_ids[first.labels[0]] == majority_ids[second.labels[0]])
        sample_weight = min(first.area, second.area) / max_area
        rows.append([sample_weight, *np.multiply(features, 1 if is_same_instance else -1)])
        return is_same_instance

    _merge_basins(basin_map, distance, record_decision)
    return rows


def _compute_basins(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the watershed labels of the downsampled `mask`, and its signed distance, positive inside."""
    distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5).clip(0, max(mask.shape))
    scale = MAX_INSCRIBED_RADIUS / max(float(distance.max()), MAX_INSCRIBED_RADIUS)
    shape = tuple(max(1, round(length * scale)) for length in mask.shape)
    mask = resize_nearest(mask, shape)
    distance = cv2.GaussianBlur(scale * resize_nearest(distance, shape), (0, 0), 1)
    _, markers = cv2.connectedComponents(_find_local_maxima(distance * mask).view(np.uint8))
    basin_map = watershed(-distance, markers, connectivity=2, mask=mask)
    exterior_distance = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5)
    return basin_map, np.where(mask, distance, -exterior_distance)


def _find_local_maxima(image: np.ndarray) -> np.ndarray:
    """Return the mask of the positive pixels that are the maximum of their 3×3 neighborhood."""
    return (image > 0) & (image == cv2.dilate(image, np.ones((3, 3), np.uint8)))


def _compute_merge_features(
    first: _Basin, second: _Basin, union: _Basin, saddle_height: float, contact_length: float
) -> list[float]:
    """Return the constant 1 and six scale-invariant shape features of two adjacent basins."""
    min_area, max_area = sorted((first.area, second.area))
    max_radius = max(first.radius, second.radius)
    relative_saddle_height = max(saddle_height, 0) / min(first.radius, second.radius)
    relative_gap = max(-saddle_height, 0) / min(max_area**0.5, MAX_SIZE_TO_RADIUS_RATIO * max_radius)
    relative_gap_length = (saddle_height <= 0) * min(1, contact_length / (2 * max_radius))
    log_area_ratio = np.log(min_area / max_area)
    min_solidity = min(first.area / first.hull_area, second.area / second.hull_area)
    hull_growth = (union.hull_area - first.hull_area - second.hull_area) / union.area
    return [
        1,
        relative_saddle_height,
        relative_gap,
        relative_gap_length,
        log_area_ratio,
        min_solidity,
        hull_growth,
    ]


def _merge_basins(
    basin_map: np.ndarray, distance: np.ndarray, should_merge: Callable[[_Basin, _Basin, list[float]], bool]
) -> list[_Basin]:
    """Merge adjacent basins, highest saddle first, where `should_merge(first, second, features)` is True."""
    basins = {}
    for label, (rows, columns) in enumerate(find_objects(basin_map), start=1):
        basin_mask = basin_map[rows, columns] == label
        points = cv2.findNonZero(basin_mask.view(np.uint8)) + np.array([columns.start, rows.start], np.int32)
        radius = float(distance[rows, columns][basin_mask].max())
        basins[label] = _Basin.from_points(points, [label], radius, len(points))
    if len(basins) < 2:
        return list(basins.values())

    roots = np.arange(len(basins) + 1)  # For each label, the key in `basins` of the union that contains it.
    for *label_pair, saddle_height, contact_length in _find_saddles(basin_map, distance):
        larger_root, smaller_root = sorted(roots[label_pair], key=lambda root: -basins[root].area)
        if larger_root == smaller_root:
            continue
        larger = basins[larger_root]
        smaller = basins[smaller_root]
        union = larger.merge(smaller)
        features = _compute_merge_features(larger, smaller, union, saddle_height, contact_length)
        if should_merge(larger, smaller, features):
            roots[smaller.labels] = larger_root
            basins[larger_root] = union
            del basins[smaller_root]
    return list(basins.values())


def _find_saddles(basin_map: np.ndarray, distance: np.ndarray) -> list[tuple[int, int, float, int]]:
    """Return both labels, the saddle height and the contact length of adjacent basins, highest saddle first.

    The saddle height is the maximum of `distance` on the boundary between the basins' Voronoi cells. The
    contact length is the number of boundary pixels within 1 of that maximum.
    """
    voronoi_map = fill_nearest_label(basin_map, np.ones(basin_map.shape, bool)).astype(np.int64)
    label_count = basin_map.max() + 1
    pair_codes = []
    heights = []
    for labels, oriented_distance in ((voronoi_map, distance), (voronoi_map.T, distance.T)):
        is_boundary = labels[1:] != labels[:-1]
        low_labels, high_labels = np.sort([labels[1:][is_boundary], labels[:-1][is_boundary]], axis=0)
        pair_codes.append(low_labels * label_count + high_labels)
        heights.append(oriented_distance[1:][is_boundary])

    unique_codes, pair_indices = np.unique(np.concatenate(pair_codes), return_inverse=True)
    boundary_heights = np.concatenate(heights)
    saddle_heights = np.array(maximum(boundary_heights, pair_indices, np.arange(len(unique_codes))))
    contact_lengths = np.bincount(pair_indices, boundary_heights >= saddle_heights[pair_indices] - 1)
    return [
        (*divmod(int(unique_codes[index]), int(label_count)), saddle_heights[index], contact_lengths[index])
        for index in np.argsort(-saddle_heights, kind="stable")
    ]
