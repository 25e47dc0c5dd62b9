"""Unsupervised class discovery, by spectral clustering of the foreground segments of a set."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np
from scipy.cluster.hierarchy import cut_tree, fcluster, linkage
from scipy.optimize import linear_sum_assignment

from cosegment.core.lazy import Lazy
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.model.multiclass import ClassFractions
from cosegment.tasks.numerics.arrays import EPSILON, normalize_l2, sample_indices

MAX_CLUSTERED_IMAGES = 1000  # Clustering time is cubic in the number of images.
# Mean cosine distance at which an image's foreground is split into segments, and weight of the global image
# descriptor beside a segment's features. The first pair suits one class per image, and the second several.
SINGLE_CLASS_IMAGE_PARAMETERS = (0.8, 0.5)
MULTI_CLASS_IMAGE_PARAMETERS = (0.5, 0.0)
# The second pair also splits objects into parts, so it must explain this many times more variance.
MIN_EXPLAINED_VARIANCE_RATIO = 2
MIN_SEGMENT_AREA_FRACTION = 0.1  # Fraction of the image's foreground. Smaller segments are not clustered.
NEIGHBOR_COUNT = 6  # Neighbors per segment. Their graph groups a diverse class better than distances do.
LLOYD_ITERATIONS = 8  # K-means iterations that refine Ward's clusters.
NON_NEIGHBOR_WEIGHT = 0.001  # Relative weight of all other edges, which keeps the graph connected.
MIN_SAME_CLASS_COSINE = 0.28  # Objects of one class, even people, are mostly more similar. Others are not.
MAJORITY_FRACTION = 0.7  # Fraction of the other objects with which a typical object must reach that cosine.
TIE_BREAK_WEIGHT = 1e-6  # Keeps the order of the clusters that no anchor distinguishes.

type ClassAnchor = tuple[int, int, float, float]  # See `align_clusters_to_anchors`.


def cluster_objects(
    regions: Sequence[Lazy[RegionGraph]], scores: Sequence[np.ndarray], class_count: int
) -> ClassFractions:
    """Compute pseudo-labels for a sample of the images by clustering their foreground.

    Parameters
    ----------
    regions : sequence of Lazy[RegionGraph]
        Regions of each image.
    scores : sequence of ndarray of shape (n_regions,)
        Foreground scores of each image.
    class_count : int
        Number of clusters.

    Returns
    -------
    mapping of int to ndarray of shape (n_regions, 1 + class_count)
        Class fractions by image index, with the classes in order of decreasing frequency.
    """
    sampled_regions = {
        index: regions[index] for index in sample_indices(len(regions), MAX_CLUSTERED_IMAGES).tolist()
    }
    coarse_labels, coarse_variance = _cluster_segments(
        sampled_regions, scores, class_count, *SINGLE_CLASS_IMAGE_PARAMETERS
    )
    fine_labels, fine_variance = _cluster_segments(
        sampled_regions, scores, class_count, *MULTI_CLASS_IMAGE_PARAMETERS
    )
    return fine_labels if fine_variance > MIN_EXPLAINED_VARIANCE_RATIO * coarse_variance else coarse_labels


def _cluster_segments(
    regions: Mapping[int, Lazy[RegionGraph]],
    scores: Sequence[np.ndarray],
    class_count: int,
    split_distance: float,
    descriptor_weight: float,
) -> tuple[ClassFractions, float]:
    """Return pseudo-labels, and the between-cluster variance of the clustered regions' features."""
    background_row = np.eye(1, 1 + class_count)
    pseudo_labels = {}
    segments = []
    feature_sums = []
    embeddings = []
    for image_index, lazy_regions in regions.items():
        image_regions = lazy_regions.load()
        is_foreground = scores[image_index][:, None] > 0.5
        pseudo_labels[image_index] = np.where(is_foreground, np.nan, background_row).astype(np.float32)
        for region_indices in _split_foreground(image_regions, scores[image_index], split_distance):
            feature_sum = image_regions.features[region_indices].sum(axis=0, dtype=np.float32)
            segments.append((image_index, region_indices))
            feature_sums.append(feature_sum)
            embeddings.append(np.r_[normalize_l2(feature_sum), descriptor_weight * image_regions.descriptor])
    if not segments:
        return pseudo_labels, 0

    if len(segments) > class_count:
        cluster_labels = _cluster_spectrally(
            normalize_l2(embeddings - np.mean(embeddings, axis=0)), class_count
        )
    else:
        cluster_labels = np.arange(len(segments))
    frequency_order = np.argsort(-np.bincount(cluster_labels, minlength=class_count), kind="stable")
    memberships = np.eye(class_count)[cluster_labels][:, frequency_order]
    for (image_index, region_indices), membership in zip(segments, memberships, strict=True):
        pseudo_labels[image_index][region_indices] = np.r_[0, membership]

    cluster_sums = memberships.T @ feature_sums
    cluster_sizes = memberships.T @ [len(region_indices) for _, region_indices in segments]
    global_mean = cluster_sums.sum(axis=0) / cluster_sizes.sum()
    deviations = cluster_sums / (cluster_sizes[:, None] + EPSILON) - global_mean
    return pseudo_labels, float(np.average((deviations**2).sum(axis=1), weights=cluster_sizes))


def align_clusters_to_anchors(
    pseudo_labels: ClassFractions,
    regions: Sequence[Lazy[RegionGraph]],
    class_ids: Sequence[int],
    anchors: Sequence[ClassAnchor],
) -> ClassFractions:
    """Permute the clusters so that each takes the column of the earlier class whose anchors it contains.

    Parameters
    ----------
    pseudo_labels : mapping of int to ndarray of shape (n_regions, 1 + n_classes)
        Result of `cluster_objects`.
    regions : sequence of Lazy[RegionGraph]
        Regions of each image.
    class_ids : sequence of int
        Class ID of each column after the first.
    anchors : sequence of (int, int, float, float)
        Image index, class ID, and row and column as fractions of the image's size.

    Returns
    -------
    mapping of int to ndarray of shape (n_regions, 1 + n_classes)
        `pseudo_labels` with permuted columns.
    """
    confusion = np.zeros((len(class_ids), len(class_ids)))
    for index, image_anchors in groupby(anchors, key=itemgetter(0)):
        if index in pseudo_labels:
            labels = regions[index].load().labels
            for _, class_id, row, column in image_anchors:
                region_index = labels[int(row * labels.shape[0]), int(column * labels.shape[1])]
                confusion[class_ids.index(class_id)] += np.nan_to_num(pseudo_labels[index][region_index, 1:])
    # Every class has the same weight, however many anchors it has.
    confusion /= np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    _, columns = linear_sum_assignment(confusion + TIE_BREAK_WEIGHT * np.eye(len(confusion)), maximize=True)
    return {index: fractions[:, np.r_[0, 1 + columns]] for index, fractions in pseudo_labels.items()}


def align_clusters_to_annotations(
    pseudo_labels: ClassFractions, annotated_fractions: ClassFractions
) -> ClassFractions:
    """Permute the clusters so that they agree with the classes of the corrected images.

    Parameters
    ----------
    pseudo_labels : mapping of int to ndarray of shape (n_regions, 1 + n_classes)
        Result of `cluster_objects`.
    annotated_fractions : mapping of int to ndarray of shape (n_regions, 1 + n_classes)
        Class fractions of the annotated images.

    Returns
    -------
    mapping of int to ndarray of shape (n_regions, 1 + n_classes)
        `pseudo_labels` with permuted columns. Clusters that no annotation affects keep their column.
    """
    common_indices = pseudo_labels.keys() & annotated_fractions.keys()
    if not common_indices:
        return pseudo_labels
    confusion_matrices = [
        np.nan_to_num(annotated_fractions[index][:, 1:]).T @ np.nan_to_num(pseudo_labels[index][:, 1:])
        for index in common_indices
    ]
    confusion = np.sum(confusion_matrices, axis=0)
    # The current order has the weight of one image, so that a single correction does not rename a cluster.
    region_count = len(annotated_fractions[min(common_indices)])
    _, columns = linear_sum_assignment(confusion + region_count * np.eye(len(confusion)), maximize=True)
    return {index: fractions[:, np.r_[0, 1 + columns]] for index, fractions in pseudo_labels.items()}


def is_mixed_set(foreground_descriptors: np.ndarray) -> bool:
    """Return whether the foreground objects of a set clearly belong to more than one class.

    Parameters
    ----------
    foreground_descriptors : ndarray of shape (n_images, n_channels)
        Unit-length mean foreground feature of each image. Zero rows are ignored.

    Returns
    -------
    bool
    """
    descriptors = foreground_descriptors[foreground_descriptors.any(axis=1)]
    descriptors = descriptors[sample_indices(len(descriptors), MAX_CLUSTERED_IMAGES)]
    image_count = len(descriptors)
    if image_count < 2:
        return False
    is_off_diagonal = ~np.eye(image_count, dtype=bool)
    cosines = (descriptors @ descriptors.T)[is_off_diagonal].reshape(image_count, -1)
    majority_cosines = np.quantile(cosines, 1 - MAJORITY_FRACTION, axis=1)
    return bool(np.median(majority_cosines) < MIN_SAME_CLASS_COSINE)


def _cluster_spectrally(vectors: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return a cluster label for each unit-length row of `vectors`, from their nearest-neighbor graph."""
    cosines = vectors @ vectors.T - 2 * np.eye(len(vectors))  # The offset excludes self-loops.
    neighbor_count = min(NEIGHBOR_COUNT, len(vectors) // cluster_count)
    min_neighbor_cosines = np.sort(cosines, axis=1)[:, -neighbor_count]
    affinity = (
        np.where(cosines >= min_neighbor_cosines[:, None], 1, NON_NEIGHBOR_WEIGHT) * cosines.clip(0) ** 2
    )
    affinity = affinity + affinity.T

    degree_scale = (affinity.sum(axis=1) + EPSILON) ** -0.5
    eigenvectors = np.linalg.eigh(affinity * np.outer(degree_scale, degree_scale)).eigenvectors
    embedding = normalize_l2(eigenvectors[:, -cluster_count:])

    labels = cut_tree(linkage(embedding, "ward"), cluster_count).ravel()
    for _ in range(LLOYD_ITERATIONS):
        centers = normalize_l2(np.eye(cluster_count)[labels].T @ embedding)
        labels = (embedding @ centers.T).argmax(axis=1)
    return labels


def _split_foreground(regions: RegionGraph, scores: np.ndarray, split_distance: float) -> list[np.ndarray]:
    """Return the region indices of each large foreground segment, from average-linkage clustering."""
    foreground_indices = np.flatnonzero(scores > 0.5)
    if len(foreground_indices) < 2:
        return [foreground_indices] if len(foreground_indices) else []
    tree = linkage(regions.features[foreground_indices].astype(float), "average", "sqeuclidean")
    # For unit vectors, the squared Euclidean distance is twice the cosine distance.
    segment_labels = fcluster(tree, 2 * split_distance, "distance")
    areas = np.bincount(segment_labels, regions.area[foreground_indices])
    large_labels = np.flatnonzero(areas > MIN_SEGMENT_AREA_FRACTION * areas.sum())
    return [foreground_indices[segment_labels == label] for label in large_labels]
