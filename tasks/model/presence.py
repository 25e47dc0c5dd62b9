"""Classification of images into those that contain the object and outliers that do not."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cosegment.core.lazy import Lazy
from cosegment.core.parallel import parallel_map
from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.numerics.arrays import EPSILON, normalize_l2, sample_indices, to_float32

MAX_PROTOTYPES = 64  # Objects that every image is compared with, whatever the size of the set.
MIN_CALIBRATION_IMAGES = 4  # A smaller set has no majority from which an outlier can differ.
# Quantiles of the object and global similarities to the references. A class has several appearances, so an
# image needs to resemble only some of them.
SIMILARITY_QUANTILES = (0.75, 0.9)
UPPER_QUANTILE = 0.85  # The scale is measured from the median to this quantile, which outliers do not affect.
MIN_RELATIVE_SCALE = 0.2  # Fraction of the median that is added to the scale, since identical objects give 0.
COSINE_WEIGHT = 2.0  # Weight of absolute similarity, which counts however well the other images match.
PRESENCE_THRESHOLD = 0.55  # In a set with many outliers, about 1% of the positive images score lower.
SAME_CLASS_OBJECT_COSINE = 0.56  # Objects of different classes are rarely this similar.
SAME_CLASS_IMAGE_COSINE = 0.4  # Global descriptors of different classes are rarely this similar.
MIN_ANNOTATED_OBJECT_COSINE = 0.3  # Objects of the same class are rarely less similar.
NEAR_DUPLICATE_COSINE = 0.9  # Global descriptors are this similar for crops and bursts, but rarely otherwise.
MIN_SINGLE_CLASS_MEDIAN = 0.45  # The median object similarity of a single-class set is higher.
OUTLIER_FRACTION_THRESHOLD = 0.2  # If fewer images have a negative score, each is less likely an outlier.
MAX_OUTLIER_RATE_OFFSET = 0.4  # Offset that is added to all scores as that fraction approaches 0.


def compute_foreground_descriptor(regions: RegionGraph, scores: np.ndarray) -> np.ndarray:
    """Return the unit-length mean feature of the regions that score above 0.5, or zeros if none does."""
    return normalize_l2((regions.area * (scores > 0.5)) @ to_float32(regions.features))


@stored_type("Standard")
class PresenceClassifier:
    """Classifier whose score is at least 1 for a typical image and negative for an outlier.

    Attributes
    ----------
    prototypes : ndarray of shape (n_references, n_channels)
        Foreground descriptors of a sample of the set.
    descriptors : ndarray of shape (n_references, n_descriptor_channels)
        Global descriptors of the same images.
    annotated_prototypes : ndarray of shape (n_annotated, n_channels)
        Foreground descriptors of the annotated images.
    has_mask_annotations : bool
        Whether dissimilarity to `annotated_prototypes` can reject an image. It cannot with scribbles alone,
        because those are mostly drawn on atypical images.
    median : float
        Median object similarity of the set.
    scale : float
        Dispersion of the object similarity, or 0 if the set is too small to calibrate.
    """

    prototypes: np.ndarray = stored_as("objects")
    descriptors: np.ndarray = stored_as("descriptors")
    annotated_prototypes: np.ndarray = stored_as("marked")
    has_mask_annotations: bool = stored_as("typical")
    median: float = stored_as("median", default=0.0)
    scale: float = stored_as("spread", default=0.0)

    def compute_similarities(
        self, regions: RegionGraph, references: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Compute the similarities of an image to the references.

        Parameters
        ----------
        regions : RegionGraph
            Regions of the image.
        references : ndarray or slice, optional
            Rows of `prototypes` and `descriptors` to compare with. The default is all.

        Returns
        -------
        ndarray of shape (3,), dtype float32
            Similarity of the best region to `prototypes`, of the global descriptor to `descriptors`, and
            of the best region to `annotated_prototypes`.
        """
        features = to_float32(regions.features)
        similarities = np.array([1, 1, -1], np.float32)
        prototypes = self.prototypes[references]
        if len(prototypes):
            object_quantile, image_quantile = SIMILARITY_QUANTILES
            similarities[0] = np.quantile((features @ prototypes.T).max(axis=0), object_quantile)
            similarities[1] = np.quantile(self.descriptors[references] @ regions.descriptor, image_quantile)
        if len(self.annotated_prototypes):
            similarities[2] = (features @ self.annotated_prototypes.T).max()
        return similarities

    def score_similarities(self, similarities: np.ndarray, adjust_for_outlier_rate: bool) -> np.ndarray:
        """Convert similarities to presence scores.

        Parameters
        ----------
        similarities : ndarray of shape (n_images, 3)
            Results of `compute_similarities`.
        adjust_for_outlier_rate : bool
            Whether to raise all scores if few of them are negative.

        Returns
        -------
        ndarray of shape (n_images,)
            Scores, which are positive where the object is present.
        """
        scores = np.ones(len(similarities), np.float32)
        if self.scale:
            object_similarity = similarities[:, 0]
            relative_similarity = (object_similarity - self.median) / self.scale
            scores = (
                relative_similarity + COSINE_WEIGHT * similarities[:, :2].sum(axis=1) - PRESENCE_THRESHOLD
            )
            offset_weight = max(0, 1 - np.mean(scores < 0) / OUTLIER_FRACTION_THRESHOLD)
            scores += adjust_for_outlier_rate * MAX_OUTLIER_RATE_OFFSET * offset_weight
            # An image whose object matches well is never rejected, however well the others match.
            scores = np.maximum(scores, COSINE_WEIGHT * (object_similarity - SAME_CLASS_OBJECT_COSINE))
        if not len(self.annotated_prototypes):
            return scores

        annotated_similarity = similarities[:, 2]
        scores = np.maximum(scores, COSINE_WEIGHT * (annotated_similarity - SAME_CLASS_OBJECT_COSINE))
        if not self.has_mask_annotations:
            return scores
        cosine_range = SAME_CLASS_OBJECT_COSINE - MIN_ANNOTATED_OBJECT_COSINE
        return np.minimum(scores, (annotated_similarity - MIN_ANNOTATED_OBJECT_COSINE) / cosine_range)

    def score_image(self, regions: RegionGraph) -> float:
        """Return the presence score of a new image. One globally similar reference makes it positive."""
        similarities = self.compute_similarities(regions)
        score = float(self.score_similarities(similarities[None], adjust_for_outlier_rate=False)[0])
        if not self.scale:
            # Without calibration, only a high absolute similarity is evidence of the object.
            object_similarity = max(similarities[0], similarities[2])
            score = min(score, COSINE_WEIGHT * (object_similarity - SAME_CLASS_OBJECT_COSINE))
        max_image_cosine = (self.descriptors @ regions.descriptor).max() if len(self.descriptors) else 0
        return float(max(score, COSINE_WEIGHT * (max_image_cosine - SAME_CLASS_IMAGE_COSINE)))

    def calibrate(self, similarities: np.ndarray) -> PresenceClassifier:
        """Return a classifier with the median and scale of a set's `similarities`, of shape (n_images, 3)."""
        if len(similarities) < MIN_CALIBRATION_IMAGES:
            return self
        median, upper_quantile = np.quantile(similarities[:, 0], [0.5, UPPER_QUANTILE]).tolist()
        scale = upper_quantile - median + MIN_RELATIVE_SCALE * abs(median) + EPSILON
        return replace(self, median=median, scale=scale)


def fit_presence_classifier(
    regions: Sequence[Lazy[RegionGraph]],
    foreground_descriptors: np.ndarray,
    image_descriptors: np.ndarray,
    positive_indices: Sequence[int],
    has_masks: bool,
) -> tuple[PresenceClassifier, np.ndarray]:
    """Fit a presence classifier to a set, and score each image against the others.

    Parameters
    ----------
    regions : sequence of Lazy[RegionGraph]
        Regions of each image.
    foreground_descriptors : ndarray of shape (n_images, n_channels)
        Results of `compute_foreground_descriptor`.
    image_descriptors : ndarray of shape (n_images, n_descriptor_channels)
        Global descriptor of each image.
    positive_indices : sequence of int
        Images in which the object is annotated.
    has_masks : bool
        Whether any of those annotations is a mask.

    Returns
    -------
    classifier : PresenceClassifier
        Calibrated classifier.
    scores : ndarray of shape (n_images,)
        Presence score of each image.
    """
    image_indices = list(range(len(regions)))

    def sample_nonempty_images(indices: Sequence[int]) -> np.ndarray:
        nonempty_indices = np.array([index for index in indices if foreground_descriptors[index].any()], int)
        return nonempty_indices[sample_indices(len(nonempty_indices), MAX_PROTOTYPES)]

    def fit_to_subset(indices: Sequence[int]) -> tuple[PresenceClassifier, np.ndarray]:
        reference_indices = sample_nonempty_images(indices)
        classifier = PresenceClassifier(
            prototypes=foreground_descriptors[reference_indices],
            descriptors=image_descriptors[reference_indices],
            annotated_prototypes=foreground_descriptors[sample_nonempty_images(positive_indices)],
            has_mask_annotations=has_masks,
        )

        def compare_with_others(index: int) -> np.ndarray:
            return classifier.compute_similarities(regions[index].load(), reference_indices != index)

        similarities = np.array(list(parallel_map(compare_with_others, image_indices)))
        return classifier.calibrate(similarities[indices]), similarities

    distinct_indices = _drop_near_duplicates(image_descriptors)
    classifier, similarities = fit_to_subset(distinct_indices)
    # If the distinct images have no class in common, the duplicates are the set and the rest are outliers.
    if len(distinct_indices) < len(regions) and classifier.median < MIN_SINGLE_CLASS_MEDIAN:
        classifier, similarities = fit_to_subset(image_indices)
    return classifier, classifier.score_similarities(similarities, adjust_for_outlier_rate=True)


def _drop_near_duplicates(descriptors: np.ndarray) -> list[int]:
    """Return the index of the first image in each group of near-duplicates.

    Near-duplicates match each other so well that they would raise the median and reject the other images.
    """
    distinct_indices = []
    is_distinct = np.ones(len(descriptors), bool)
    for index, descriptor in enumerate(descriptors):
        if is_distinct[index]:
            distinct_indices.append(index)
            is_distinct &= descriptors @ descriptor < NEAR_DUPLICATE_COSINE
    return distinct_indices
