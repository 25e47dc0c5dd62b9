"""Measure the accuracy cost of streaming: a joint solve on all images, against streaming half of them.

python benchmarks/streaming.py ../shared/data classes mixed voc [--preset fast]
"""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import Benchmark, ImageClass, compute_mean, print_header, print_row, run_script, sample_evenly
from toolz import groupby
from voc_dataset import SUPERVISION_LEVELS, VocDataset

import cosegment

MODE_TITLES = "Joint", "Half streamed"
PRESET_SUFFIXES = {"balanced": "", "fast": ", `fast`"}
MIN_REFERENCE_COUNT = 5  # Classes with fewer references are reported in separate rows.


def build_mode_settings(image_count: int) -> list[dict[str, int]]:
    """Return the settings for each of `MODE_TITLES`."""
    return [{}, {"references": image_count // 2}]


def print_classes(benchmark: Benchmark) -> None:
    """Print the IoU of single-class runs, with no annotation and with one mask."""

    def compute_ious(image_class: ImageClass, mask_count: int) -> list[float]:
        return [
            benchmark.evaluate_class(image_class, mask_count, preset=preset, settings=settings)[0]
            for preset in PRESET_SUFFIXES
            for settings in build_mode_settings(len(image_class.images))
        ]

    def has_few_references(image_class: ImageClass) -> bool:
        return len(image_class.images) // 2 < MIN_REFERENCE_COUNT

    columns = (mode + suffix for suffix in PRESET_SUFFIXES.values() for mode in MODE_TITLES)
    print_header("IoU", "References per class", *columns, name="streaming-classes")
    for dataset, dataset_title in benchmark.dataset_titles.items():
        for is_small, classes in groupby(has_few_references, benchmark.list_classes(dataset)).items():
            counts = [len(image_class.images) // 2 for image_class in classes]
            title = f"{dataset_title}'s {len(classes)} smallest classes" if is_small else dataset_title
            for mask_count, suffix in (0, ""), (1, ", one mask"):
                ious = compute_mean(compute_ious(image_class, mask_count) for image_class in classes)
                print_row(title + suffix, f"{min(counts)} to {max(counts)}", *ious)


def print_mixed(benchmark: Benchmark) -> None:
    """Print the IoU of one run on all PASCAL classes. Each image is scored on its source class."""
    classes = benchmark.list_classes("pascal")
    images = {}
    annotations = {}
    for class_id, image_class in enumerate(classes, 1):
        images |= {f"{image_class.name}/{name}": path for name, path in image_class.images.items()}
        for name, mask in image_class.read_masks(sample_evenly(list(image_class.images), 3)).items():
            annotations[f"{image_class.name}/{name}"] = mask * np.uint8(class_id)

    def select_class(masks: Mapping[str, np.ndarray], image_class: ImageClass) -> dict[str, np.ndarray]:
        return {name: masks[f"{image_class.name}/{name}"] for name in image_class.images}

    def evaluate_supervised(settings: dict[str, int]) -> float:
        class_maps = benchmark.segment(images, masks=annotations, settings=settings).class_masks
        ious = []
        for class_id, image_class in enumerate(classes, 1):
            masks = {
                name: class_map == class_id
                for name, class_map in select_class(class_maps, image_class).items()
            }
            annotated = [name for name in masks if f"{image_class.name}/{name}" in annotations]
            ious.append(image_class.compute_mean_iou(masks, annotated))
        return compute_mean(ious)

    def evaluate_unsupervised(settings: dict[str, int]) -> float:
        masks = benchmark.segment(images, objects=len(classes), settings=settings).masks
        return compute_mean(
            image_class.compute_mean_iou(select_class(masks, image_class)) for image_class in classes
        )

    mode_settings = build_mode_settings(len(images))
    print_header("IoU, PASCAL classes in one directory", *MODE_TITLES, name="streaming-mixed")
    print_row("3 masks per class", *map(evaluate_supervised, mode_settings))
    print_row(f"`--objects {len(classes)}`", *map(evaluate_unsupervised, mode_settings))


def print_voc(benchmark: Benchmark) -> None:
    """Print the foreground IoU and the mean IoU over classes on VOC 2007."""
    voc = VocDataset(benchmark.data_directory / "voc2007")
    columns = (f"{mode}: {metric}" for metric in ("foreground IoU", "mean IoU") for mode in MODE_TITLES)
    print_header("VOC 2007", *columns, name="streaming-voc")
    with TemporaryDirectory() as directory:
        ground_truth = voc.copy_annotations(voc.images, Path(directory, "truth"))
        for title, count in SUPERVISION_LEVELS.items():
            options = voc.prepare_supervision(count, Path(directory, "annotations"))
            output_directory = Path(directory, str(count))
            evaluations = []
            for settings in build_mode_settings(len(voc.images)):
                benchmark.segment(voc.images, out=output_directory, settings=settings, **options)
                evaluations.append(cosegment.evaluate(output_directory, ground_truth))
            foreground_ious = [evaluation.mean.j for evaluation in evaluations]
            print_row(title, *foreground_ious, *(evaluation.mean_iou for evaluation in evaluations))


if __name__ == "__main__":
    run_script(__doc__, {"classes": print_classes, "mixed": print_mixed, "voc": print_voc})
