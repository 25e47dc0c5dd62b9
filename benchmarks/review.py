"""Simulate a user who corrects each class of a data set through the review server.

    python benchmarks/review.py ../shared/data/pascal [--classes chair,horse] [--store PATH]

The user opens the least confident unedited image, draws one straight stroke in its largest error region, and
propagates the correction. A stroke is timed from its request to the response with the new contour.
Propagation times are valid only if the store has no records of the same strokes.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
from harness import compute_mean, create_parser, print_header, print_row
from PIL import Image

import cosegment
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.review.app import create_app
from cosegment.review.authentication import RequestAuthenticator
from cosegment.review.propagation_worker import PropagationWorker
from cosegment.review.serializers import serialize_image_set
from cosegment.review.session import ReviewSession
from cosegment.tasks.metrics.binary import compute_iou

BRUSH_WIDTH = 7  # Pixels: the review page's default for images of this size.
DIRECTION_COUNT = 12


def compute_corrective_stroke(mask: np.ndarray, ground_truth: np.ndarray) -> dict[str, Any]:
    """Return the request body of a straight stroke in the largest error region of `mask`.

    The stroke passes through the maximum of the region's distance transform, in the direction in which it
    stays longest above half of that maximum.
    """
    candidates = {}
    for brush, errors in ("object", ground_truth & ~mask), ("background", mask & ~ground_truth):
        if errors.any():
            _, labels, stats, _ = cv2.connectedComponentsWithStats(errors.view(np.uint8), connectivity=4)
            candidates[brush] = labels == 1 + stats[1:, cv2.CC_STAT_AREA].argmax()
    brush = max(candidates, key=lambda brush: candidates[brush].sum())
    distance = cv2.distanceTransform(np.pad(candidates[brush], 1).view(np.uint8), cv2.DIST_L2, 5)
    center = np.array(np.unravel_index(distance.argmax(), distance.shape))

    def find_endpoint(direction: np.ndarray) -> np.ndarray:
        point = center.astype(float)
        while distance[tuple(np.rint(point + direction).astype(int))] > distance.max() / 2:
            point += direction
        return point

    angles = np.linspace(0, np.pi, DIRECTION_COUNT, endpoint=False)
    directions = np.c_[np.sin(angles), np.cos(angles)]
    lines = [np.array([find_endpoint(direction), find_endpoint(-direction)]) for direction in directions]
    longest_line = max(lines, key=lambda line: np.linalg.norm(line[0] - line[1]))
    return {
        "points": (longest_line[:, ::-1] - 0.5).tolist(),
        "width": min(BRUSH_WIDTH, float(distance.max())),
        "brush": brush,
    }


@contextmanager
def record_duration(durations: list[float]) -> Iterator[None]:
    """Append the duration of the block, in seconds, to `durations`."""
    start_time = time.perf_counter()
    yield
    durations.append(time.perf_counter() - start_time)


def simulate_review(
    class_directory: Path, output_directory: Path, cluster: Cluster, stroke_count: int, **options: Any
) -> list[float]:
    """Segment and correct one class, and return the values of its table row."""
    cosegment.segment(class_directory / "images", output_directory, client=cluster.get_client(), **options)
    session = ReviewSession(output_directory, cluster)
    session.prefetch_records()
    authenticator = RequestAuthenticator()
    client = create_app(session, PropagationWorker(session), authenticator).test_client()
    ground_truths = {}
    for image_id, index in session.image_indices.items():
        path = class_directory / "truth" / f"{session.state.get_entry(index).name}.png"
        ground_truths[image_id] = np.asarray(Image.open(path)) > 127

    def read_mask(image_id: str) -> np.ndarray:
        return session.state.read_mask(session.get_image_index(image_id))

    def compute_ious() -> dict[str, float]:
        return {image_id: compute_iou(read_mask(image_id), mask) for image_id, mask in ground_truths.items()}

    initial_ious = compute_ious()
    ious = initial_ious
    edited_ids = set()
    stroke_durations = []
    propagation_durations = []
    for _ in range(stroke_count):
        image_id = next(
            card["id"] for card in serialize_image_set(session)["cards"] if ious[card["id"]] < 100
        )
        stroke = compute_corrective_stroke(read_mask(image_id), ground_truths[image_id])
        with record_duration(stroke_durations):
            response = client.post(f"/images/{image_id}/draw?token={authenticator.token}", json=stroke)
        assert response.status_code == 200, response.text
        edited_ids.add(image_id)
        with record_duration(propagation_durations):
            session.propagate_corrections()
        ious = compute_ious()
    gains = [iou - initial_ious[image_id] for image_id, iou in ious.items() if image_id not in edited_ids]
    return [
        compute_mean(initial_ious.values()),
        compute_mean(ious.values()),
        compute_mean(gains) if gains else np.nan,
        1000 * np.median(stroke_durations),
        np.median(propagation_durations),
    ]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path, help="contains */images and */truth")
    parser.add_argument("--classes", help="comma-separated names (default: all)")
    parser.add_argument("--strokes", type=int, default=5, help="strokes per class")
    parser.add_argument("--preset", default="balanced")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--store")
    arguments = parser.parse_args()
    all_classes = sorted(path.parent.name for path in arguments.directory.glob("*/images"))
    options = {"preset": arguments.preset, "store": arguments.store}

    print_header(
        "Class",
        "IoU",
        f"After {arguments.strokes} strokes",
        "Gain on unedited images",
        "Stroke, ms",
        "Apply, s",
        name="review",
    )
    rows = []
    with TemporaryDirectory() as directory, Cluster(arguments.workers) as cluster:
        for name in arguments.classes.split(",") if arguments.classes else all_classes:
            row = simulate_review(
                arguments.directory / name, Path(directory, name), cluster, arguments.strokes, **options
            )
            print_row(name, *row)
            rows.append(row)
    print_row("**Mean**", *np.nanmean(rows, axis=0))


if __name__ == "__main__":
    main()
