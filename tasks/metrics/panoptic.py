"""Class IoU and panoptic quality (Kirillov et al., 2019) over a set of images, in percent."""

from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np
from scipy.optimize import linear_sum_assignment

CLASS_ID_COUNT = 256  # Class maps are uint8.


class ConfusionAccumulator:
    """Statistics summed over images, for every pair of a ground-truth class and a predicted class.

    Attributes
    ----------
    confusion_matrix : ndarray of shape (256, 256)
        Pixel counts by ground-truth class and predicted class.
    matched_iou_sums : ndarray of shape (256, 256)
        Sum of the IoUs of matched instances, indexed likewise.
    instance_counts : ndarray of shape (2, 256)
        Number of ground-truth and of predicted instances in each class.
    crowd_counts : ndarray of shape (256, 256)
        Number of predicted instances that lie mostly in crowds, by the crowds' class and the predicted class.
    """

    def __init__(self) -> None:
        self.confusion_matrix = np.zeros((CLASS_ID_COUNT, CLASS_ID_COUNT), np.int64)
        self.matched_iou_sums = np.zeros((CLASS_ID_COUNT, CLASS_ID_COUNT))
        self.instance_counts = np.zeros((2, CLASS_ID_COUNT), np.int64)
        self.crowd_counts = np.zeros((CLASS_ID_COUNT, CLASS_ID_COUNT), np.int64)

    def add_class_maps(self, ground_truth: np.ndarray, predicted: np.ndarray, is_labeled: np.ndarray) -> None:
        """Add one image's class maps (H, W). Only pixels where `is_labeled` is True count."""
        pair_codes = ground_truth[is_labeled].astype(np.int32) * CLASS_ID_COUNT + predicted[is_labeled]
        counts = np.bincount(pair_codes, minlength=CLASS_ID_COUNT**2)
        self.confusion_matrix += counts.reshape(CLASS_ID_COUNT, CLASS_ID_COUNT)

    def add_instance_maps(
        self,
        ground_truth: tuple[np.ndarray, np.ndarray],
        predicted: tuple[np.ndarray, np.ndarray],
        is_labeled: np.ndarray,
        crowd_ids: Collection[int] = (),
    ) -> None:
        """Add one image's pairs of class map and instance map (H, W). Instances match above an IoU of 0.5.

        The ground-truth instances `crowd_ids` are neither matched nor missed.
        """
        true_segments = _encode_segments(*ground_truth)
        predicted_segments = _encode_segments(*predicted)
        codes, counts = np.unique((true_segments << 32 | predicted_segments)[is_labeled], return_counts=True)
        intersections = {
            divmod(code, 1 << 32): count for code, count in zip(codes.tolist(), counts.tolist(), strict=True)
        }
        true_areas = Counter[int]()
        predicted_areas = Counter[int]()
        for (true_id, predicted_id), intersection in intersections.items():
            true_areas[true_id] += intersection
            predicted_areas[predicted_id] += intersection

        matched_ids = set()
        crowd_overlaps = defaultdict[int, Counter[int]](Counter)  # By predicted segment and crowd class.
        for (true_id, predicted_id), intersection in intersections.items():
            iou = intersection / (true_areas[true_id] + predicted_areas[predicted_id] - intersection)
            if true_id // CLASS_ID_COUNT in crowd_ids:
                crowd_overlaps[predicted_id][true_id % CLASS_ID_COUNT] += intersection
            elif true_id and predicted_id and iou > 0.5:
                self.matched_iou_sums[true_id % CLASS_ID_COUNT, predicted_id % CLASS_ID_COUNT] += iou
                matched_ids.add(predicted_id)

        # An unmatched prediction that lies mostly on unlabeled pixels, or on those and crowds of its class,
        # is not a false positive.
        for predicted_id, area in zip(*np.unique(predicted_segments, return_counts=True), strict=True):
            if predicted_id in matched_ids or 2 * predicted_areas[predicted_id] >= area:
                self.instance_counts[1, predicted_id % CLASS_ID_COUNT] += 1
                for class_id, overlap in crowd_overlaps[predicted_id].items():
                    if (
                        predicted_id not in matched_ids
                        and 2 * (predicted_areas[predicted_id] - overlap) < area
                    ):
                        self.crowd_counts[class_id, predicted_id % CLASS_ID_COUNT] += 1
        for true_id in true_areas:
            if true_id // CLASS_ID_COUNT not in crowd_ids:
                self.instance_counts[0, true_id % CLASS_ID_COUNT] += 1

    def compute_iou(self) -> np.ndarray:
        """Return the IoU (256, 256) of each ground-truth class with each predicted class."""
        intersections = self.confusion_matrix
        unions = intersections.sum(0) + intersections.sum(1)[:, None] - intersections
        return 100 * intersections / np.maximum(unions, 1)

    def compute_panoptic_quality(self) -> np.ndarray:
        """Return the panoptic quality (256, 256) of each ground-truth class with each predicted class."""
        instance_totals = self.instance_counts[0, :, None] + self.instance_counts[1] - self.crowd_counts
        return 200 * self.matched_iou_sums / np.maximum(instance_totals, 1)

    def match_classes(self) -> dict[int, int]:
        """Assign a distinct predicted class to each ground-truth class, maximizing the mean IoU."""
        rows, columns = linear_sum_assignment(self.compute_iou()[1:, 1:], maximize=True)
        return dict(zip((1 + rows).tolist(), (1 + columns).tolist(), strict=True))


def _encode_segments(class_map: np.ndarray, instance_map: np.ndarray) -> np.ndarray:
    """Return ``instance * CLASS_ID_COUNT + class`` for each pixel, or 0 for the background."""
    return np.where(class_map > 0, instance_map.astype(np.int64) * CLASS_ID_COUNT + class_map, 0)
