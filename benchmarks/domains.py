"""Measure accuracy on microscopy, inspection and aerial images, and on a mosaic.

python benchmarks/domains.py ../shared/data domains mosaic
"""

import shutil
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import numpy as np
from harness import (
    Benchmark,
    ImageClass,
    compute_mean,
    print_header,
    print_row,
    read_rgb,
    run_script,
    sample_evenly,
)
from PIL import Image

import cosegment
from cosegment.tasks.metrics.binary import compute_iou
from cosegment.tasks.pixel_classifier.cross_validation import count_matches, count_overlaps

MASK_COUNT = 5
# The evenly spaced annotated images, and three other choices: each image is replaced by one nearby.
OFFSETS = (0, 1, -1, 2)
ANNOTATION_DIRECTORIES = {
    "nuclei": "instances",
    "cracks": "truth",
    "defects": "truth",
    "aerial": "truth",
    "cars": "truth",
    "garments": "classes",
}
GARMENT_CLASS_COUNT = 9  # With the background.
MOSAIC_PART_SIZE = 256
MOSAIC_PARTS_PER_SIDE = 8


def read_annotation(domain: ImageClass, name: str) -> np.ndarray:
    """Read an image's instance map, class map or mask."""
    return np.asarray(Image.open(domain.directory / ANNOTATION_DIRECTORIES[domain.name] / f"{name}.png"))


def select_annotated(domain: ImageClass, offset: int) -> list[str]:
    names = list(domain.images)
    return [names[(index + offset) % len(names)] for index in sample_evenly(range(len(names)), MASK_COUNT)]


def segment_domain(
    benchmark: Benchmark, domain: ImageClass, annotated: Sequence[str], out: str | None = None
) -> cosegment.Result:
    """Segment a domain with the ground truth of the `annotated` images."""
    if not annotated:
        return benchmark.segment(domain.images)
    source = domain.directory / ANNOTATION_DIRECTORIES[domain.name]
    with TemporaryDirectory() as directory:
        for path in [*source.glob("*.txt"), *(source / f"{name}.png" for name in annotated)]:
            shutil.copy(path, directory)
        label = "all" if domain.name == "nuclei" else None
        return benchmark.segment(domain.images, out=out, masks=directory, label=label, empty_masks="absent")


def score_instances(predicted: np.ndarray, expected: np.ndarray) -> tuple[float, float, float]:
    """Return the foreground IoU, the instance F1 and the relative count error, in percent."""
    match_count, total_count = count_matches(predicted, expected)
    expected_count = np.count_nonzero(np.unique(expected))
    count_error = abs(total_count - 2 * expected_count) / expected_count
    return compute_iou(predicted > 0, expected > 0), 200 * match_count / total_count, 100 * count_error


def score_domain(domain: ImageClass, result: cosegment.Result, annotated: Sequence[str]) -> dict[str, float]:
    """Return the metrics of the images that are not `annotated`, by title."""
    truth = {name: read_annotation(domain, name) for name in domain.images if name not in annotated}
    if domain.name == "nuclei":
        scores = compute_mean(score_instances(result.instances[name], truth[name]) for name in truth)
        return dict(zip(("IoU", "instance F1", "count error"), scores, strict=True))
    if domain.name == "garments":
        intersection, union, _ = sum(
            count_overlaps(result.class_masks[name] + 1, truth[name] + 1, GARMENT_CLASS_COUNT)
            for name in truth
        )
        return {"mIoU": 100 * np.mean(intersection / union)}
    empty_names = [name for name in truth if not truth[name].any()]
    metrics = {"IoU": domain.compute_mean_iou(result.masks, [*annotated, *empty_names])}
    if domain.name == "defects":
        metrics["good tiles flagged"] = 100 * compute_mean(result.masks[name].any() for name in empty_names)
    return metrics


def print_domains(benchmark: Benchmark) -> None:
    """Print each domain's metrics with five masks, and those of the nuclei without annotations."""
    print_header("Data", "Metric, %", "Five masks", "Mean of three other choices", name="domains")
    for name in benchmark.class_names or ANNOTATION_DIRECTORIES:
        domain = ImageClass(benchmark.data_directory / "domains" / name)
        runs = []
        for offset in OFFSETS:
            annotated = select_annotated(domain, offset)
            result = segment_domain(benchmark, domain, annotated)
            reported = compute_mean(iou for iou in result.cross_validated_iou.values() if iou is not None)
            runs.append(score_domain(domain, result, annotated) | {"reported IoU": reported})
        for title, score in runs[0].items():
            print_row(name, title, score, compute_mean(run[title] for run in runs[1:]))
        if name == "nuclei":
            for title, score in score_domain(domain, segment_domain(benchmark, domain, ()), ()).items():
                print_row("nuclei, no annotations", title, score, "")


def print_mosaic(benchmark: Benchmark) -> None:
    """Apply the model of five masks to images of nuclei, separately and joined into one image."""
    domain = ImageClass(benchmark.data_directory / "domains" / "nuclei")
    annotated = select_annotated(domain, 0)
    parts = {name: read_rgb(path) for name, path in domain.images.items() if name not in annotated}
    parts = {name: rgb for name, rgb in parts.items() if rgb.shape[:2] == (MOSAIC_PART_SIZE,) * 2}
    layout = np.resize(list(parts), (MOSAIC_PARTS_PER_SIDE,) * 2).tolist()
    mosaic = np.vstack([np.hstack([parts[name] for name in row]) for row in layout])
    with TemporaryDirectory() as directory:
        segment_domain(benchmark, domain, annotated, directory)
        result = cosegment.apply(directory, parts | {"mosaic": mosaic}, store=benchmark.options["store"])

    separate_scores, mosaic_scores = [], []
    rows = np.vsplit(result.instances["mosaic"], MOSAIC_PARTS_PER_SIDE)
    for names, row in zip(layout, rows, strict=True):
        for name, instance_map in zip(names, np.hsplit(row, MOSAIC_PARTS_PER_SIDE), strict=True):
            separate_scores.append(score_instances(result.instances[name], read_annotation(domain, name)))
            mosaic_scores.append(score_instances(instance_map, read_annotation(domain, name)))
    print_header("Nuclei", "IoU", "Instance F1", "Count error", name="mosaic")
    print_row("Separate images", *compute_mean(separate_scores))
    print_row(f"One mosaic of {len(mosaic):,} × {len(mosaic):,} pixels", *compute_mean(mosaic_scores))


if __name__ == "__main__":
    run_script(__doc__, {"domains": print_domains, "mosaic": print_mosaic})
