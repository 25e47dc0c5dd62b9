"""Simulate a user who corrects a run of `--objects 20` on VOC 2007 through the review server.

    python benchmarks/class_discovery.py ../shared/data/voc2007 [--store STORE] [--rounds 3]

Discovered classes are matched one to one to the true classes, as in `evaluate`. In each round the user visits
the classes from the lowest IoU up, opens the image with the most misclassified pixels, and corrects its large
errors. The corrections are propagated after every 20. All of the user's decisions use the ground truth.
"""

from collections.abc import Iterable, Iterator
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import cv2
import numpy as np
from harness import create_parser, print_header, print_row
from PIL import Image
from review import compute_corrective_stroke
from scipy.optimize import linear_sum_assignment
from voc_dataset import CLASS_IDS, VOID_ID

import cosegment
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.review.app import create_app
from cosegment.review.authentication import RequestAuthenticator
from cosegment.review.propagation_worker import PropagationWorker
from cosegment.review.session import ReviewSession, compute_image_id

CLASS_COUNT = len(CLASS_IDS)
CORRECTIONS_PER_ROUND = 20
MAX_CORRECTIONS_PER_IMAGE = 3
MIN_ERROR_FRACTION = 0.15  # Fraction of the image's foreground area. Smaller errors are not corrected.
MIN_BOX_SIZE = 9  # Pixels.
BOX_EFFICIENCY = 0.75  # Fraction of an error that a box is expected to correct.
STROKE_EFFICIENCY = 0.5  # Fraction of an error that a stroke is expected to correct.
DEFAULT_STROKE = {"width": 7, "brush": "object"}


class Correction(NamedTuple):
    gain: float  # Expected number of corrected pixels.
    tool: str
    stroke: dict[str, Any]


def read_label_map(directory: Path, name: str) -> np.ndarray:
    return np.asarray(Image.open(directory / f"{name}.png"))


def compute_confusion_matrix(true_classes: np.ndarray, predicted_classes: np.ndarray) -> np.ndarray:
    """Count the non-void pixels by true class (rows) and predicted class (columns)."""
    is_scored = true_classes != VOID_ID
    pair_indices = true_classes[is_scored].astype(int) * (CLASS_COUNT + 1) + predicted_classes[is_scored]
    return np.bincount(pair_indices, minlength=(CLASS_COUNT + 1) ** 2).reshape(CLASS_COUNT + 1, -1)


def compute_pairwise_ious(confusion: np.ndarray) -> np.ndarray:
    """Return the IoU of each true class with each predicted class."""
    return confusion / np.maximum(confusion.sum(0) + confusion.sum(1)[:, None] - confusion, 1)


def iter_corrections(
    true_classes: np.ndarray, true_instances: np.ndarray, classes: np.ndarray, instances: np.ndarray
) -> Iterator[Correction]:
    """Yield the candidate corrections of one image. `true_classes` uses the discovered classes' IDs."""
    for instance_id in np.unique(instances[instances > 0]):
        mask = (instances == instance_id) & (true_classes != VOID_ID)
        counts = np.bincount(true_classes[mask], minlength=CLASS_COUNT + 1)
        if mask.any() and (gain := counts.max() - counts[classes[mask][0]]) > 0:
            distance = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
            point = np.unravel_index(distance.argmax(), distance.shape)[::-1]
            stroke = {"points": [np.add(point, 0.5).tolist()], "class": int(counts.argmax())}
            yield Correction(gain, "relabel" if counts.argmax() else "delete", stroke)

    for instance_id in np.setdiff1d(true_instances, [0, VOID_ID]):
        mask = true_instances == instance_id
        class_id = int(true_classes[mask][0])
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        error_area = np.sum(mask & (classes != true_classes))
        if min(width, height) >= MIN_BOX_SIZE and error_area > mask.sum() / 2:
            stroke = {"points": [[left, top], [left + width, top + height]], "class": class_id}
            yield Correction(BOX_EFFICIENCY * error_area, "add", stroke)
        false_negatives = mask & (classes == 0)
        if false_negatives.any():
            stroke = compute_corrective_stroke(np.zeros_like(mask), false_negatives) | {"class": class_id}
            yield Correction(STROKE_EFFICIENCY * false_negatives.sum(), "draw", stroke)

    false_positives = (classes > 0) & (true_classes == 0)
    if false_positives.any():
        stroke = compute_corrective_stroke(false_positives, np.zeros_like(false_positives))
        yield Correction(STROKE_EFFICIENCY * false_positives.sum(), "draw", stroke)


def simulate_review(
    voc_directory: Path, output_directory: Path, store: str | None, round_count: int, cluster: Cluster
) -> None:
    """Segment VOC 2007, then print the mean IoU after each round of corrections."""
    options = {"objects": CLASS_COUNT, "store": store, "client": cluster.get_client()}
    names = list(cosegment.segment(voc_directory / "images", output_directory, **options).masks)
    session = ReviewSession(output_directory, cluster)
    authenticator = RequestAuthenticator()
    client = create_app(session, PropagationWorker(session), authenticator).test_client()

    def compute_confusions() -> dict[str, np.ndarray]:
        return {
            name: compute_confusion_matrix(
                read_label_map(voc_directory / "classes", name),
                read_label_map(output_directory / "classes", name),
            )
            for name in names
        }

    initial_confusions = compute_confusions()
    foreground_ious = compute_pairwise_ious(sum(initial_confusions.values()))[1:, 1:]
    matched_ids = np.r_[0, 1 + linear_sum_assignment(foreground_ious, maximize=True)[1]]
    id_lookup = np.r_[matched_ids, np.full(VOID_ID - CLASS_COUNT, VOID_ID)].astype(np.uint8)

    def compute_class_ious(confusions: Iterable[np.ndarray]) -> np.ndarray:
        return 100 * compute_pairwise_ious(sum(confusions))[np.arange(CLASS_COUNT + 1), matched_ids]

    def correct_image(name: str, max_count: int) -> int:
        """Submit up to `max_count` corrections, and return their number, including rejected ones."""
        true_classes = id_lookup[read_label_map(voc_directory / "classes", name)]
        true_instances = read_label_map(voc_directory / "instances", name)
        min_gain = MIN_ERROR_FRACTION * np.sum((true_classes > 0) & (true_classes != VOID_ID))
        submitted = []
        while len(submitted) < max_count:
            classes = read_label_map(output_directory / "classes", name)
            instances = read_label_map(output_directory / "instances", name)
            candidates = iter_corrections(true_classes, true_instances, classes, instances)
            untried = (candidate for candidate in candidates if candidate.stroke not in submitted)
            best = max(untried, key=lambda candidate: candidate.gain, default=None)
            if best is None or best.gain < min_gain:
                break
            submitted.append(best.stroke)
            url = f"/images/{compute_image_id(name)}/{best.tool}?token={authenticator.token}"
            response = client.post(url, json=DEFAULT_STROKE | best.stroke)
            assert response.status_code != 404, f"No route for {best.tool}"
        return len(submitted)

    print_header(
        "Corrections", "Images opened", "Mean IoU", "Mean IoU on unopened images", name="class-discovery"
    )
    print_row(0, 0, compute_class_ious(initial_confusions.values()).mean(), "")
    confusions = initial_confusions
    opened = set()
    for round_number in range(1, round_count + 1):
        class_ids = cycle(1 + compute_class_ious(confusions.values())[1:].argsort())
        remaining = CORRECTIONS_PER_ROUND
        while remaining:
            class_id = next(class_ids)
            error_areas = {
                name: confusion[class_id].sum() - confusion[class_id, matched_ids[class_id]]
                for name, confusion in confusions.items()
            }
            name = max(sorted(error_areas.keys() - opened), key=error_areas.get)
            opened.add(name)
            remaining -= correct_image(name, min(MAX_CORRECTIONS_PER_IMAGE, remaining))
        session.propagate_corrections()
        confusions = compute_confusions()
        unopened = set(names) - opened
        before = compute_class_ious(initial_confusions[name] for name in unopened).mean()
        after = compute_class_ious(confusions[name] for name in unopened).mean()
        mean_iou = compute_class_ious(confusions.values()).mean()
        print_row(
            round_number * CORRECTIONS_PER_ROUND, len(opened), mean_iou, f"From {before:.1f} to {after:.1f}"
        )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("voc", type=Path)
    parser.add_argument("--store")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with TemporaryDirectory() as output_directory, Cluster() as cluster:
        simulate_review(arguments.voc, Path(output_directory), arguments.store, arguments.rounds, cluster)


if __name__ == "__main__":
    main()
