"""Measure multi-class, instance and box-prompted segmentation on VOC 2007, car parts and PASCAL.

    python benchmarks/multiclass.py ../shared/data multiclass boxes classification

The settings were tuned on the images at even indices, sorted by name. The rest are the validation half.
"""

import json
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import Benchmark, ImageClass, compute_mean, print_header, print_row, run_script, sample_evenly
from scipy.optimize import linear_sum_assignment
from voc_dataset import SUPERVISION_LEVELS, VocDataset

import cosegment

MIXED_CLASSES = "bus", "dog", "sheep"
IMAGES_PER_CLASS = 20
VALIDATION_HALF = slice(1, None, 2)


def write_part_annotations(directory: Path, names: Sequence[str], path: Path) -> Path:
    """Write the COCO annotations of the cars in `names` to `path`, merging left and right parts."""
    document = json.loads((directory / "annotations.json").read_text())
    for category in document["categories"]:
        category["name"] = category["name"].replace("left_", "").replace("right_", "")
    images = [image for image in document["images"] if Path(image["file_name"]).stem in names]
    image_ids = {str(image["id"]) for image in images}
    annotations = [entry for entry in document["annotations"] if str(entry["image_id"]) in image_ids]
    path.write_text(json.dumps(document | {"images": images, "annotations": annotations}))
    return path


def print_multiclass(benchmark: Benchmark) -> None:
    """Print the mean IoU and panoptic quality of runs with several classes."""
    print_header("Run", "Mean IoU", "Mean IoU, validation half", "Panoptic quality", name="multiclass")
    with TemporaryDirectory() as directory:
        voc = VocDataset(benchmark.data_directory / "voc2007")
        names = list(voc.images)
        output = Path(directory, "voc")
        annotations = Path(directory, "annotations")
        for title, count in SUPERVISION_LEVELS.items():
            benchmark.segment(voc.images, out=output, **voc.prepare_supervision(count, annotations))
            overall = cosegment.evaluate(output, voc.copy_annotations(names, annotations))
            validation = cosegment.evaluate(output, voc.copy_annotations(names[VALIDATION_HALF], annotations))
            print_row(f"VOC, {title}", overall.mean_iou, validation.mean_iou, overall.panoptic_quality)

        cars = ImageClass(benchmark.data_directory / "car-parts")
        names = list(cars.images)
        output = Path(directory, "cars")
        write_annotations = partial(
            write_part_annotations, cars.directory, path=Path(directory, "parts.json")
        )
        benchmark.segment(cars.images, out=output, masks=write_annotations(sample_evenly(names, 5)))
        overall = cosegment.evaluate(output, write_annotations(names))
        validation = cosegment.evaluate(output, write_annotations(names[VALIDATION_HALF]))
        print_row("Car parts, 5 annotated images", overall.mean_iou, validation.mean_iou, "")


def print_boxes(benchmark: Benchmark) -> None:
    """Print the mean IoU of the instances that are segmented from ground-truth boxes."""
    voc = VocDataset(benchmark.data_directory / "voc2007")
    with TemporaryDirectory() as directory:
        boxes_path = voc.write_coco_boxes(list(voc.images), Path(directory, "boxes.json"))
        instance_maps = benchmark.segment(voc.images, boxes=boxes_path).instances
    ious = [voc.compute_instance_ious(name, instance_maps[name]) for name in voc.images]
    print_header("Masks from boxes", "IoU", "IoU, validation half", name="boxes")
    print_row("VOC", compute_mean(chain(*ious)), compute_mean(chain(*ious[VALIDATION_HALF])))


def print_classification(benchmark: Benchmark) -> None:
    """Print the fraction of images whose largest predicted class is correct."""
    images = {}
    masks = {}
    for class_id, class_name in enumerate(MIXED_CLASSES, 1):
        image_class = ImageClass(benchmark.data_directory / "pascal" / class_name)
        names = list(image_class.images)[:IMAGES_PER_CLASS]
        images |= {f"{class_name}-{name}": image_class.images[name] for name in names}
        for name, mask in image_class.read_masks(sample_evenly(names, 3)).items():
            masks[f"{class_name}-{name}"] = mask * np.uint8(class_id)

    class_count = len(MIXED_CLASSES)
    print_header("20 images each of bus, dog and sheep", "Classification accuracy", name="classification")
    for title, options in (
        ("3 masks per class", {"masks": masks}),
        ("`--objects 3`", {"objects": class_count}),
    ):
        result = benchmark.segment(images, **options)
        confusion = np.zeros((class_count, class_count + 1))  # The last column counts empty masks.
        for name in images.keys() - options.get("masks", {}).keys():
            areas = np.bincount(result.class_masks[name].ravel(), minlength=class_count + 1)[1:]
            true_index = MIXED_CLASSES.index(name.partition("-")[0])
            confusion[true_index, areas.argmax() if areas.any() else class_count] += 1
        matches = (
            linear_sum_assignment(-confusion[:, :-1])
            if "objects" in options
            else np.diag_indices(class_count)
        )
        print_row(title, f"{confusion[matches].sum() / confusion.sum():.0%}")


if __name__ == "__main__":
    run_script(
        __doc__,
        {"multiclass": print_multiclass, "boxes": print_boxes, "classification": print_classification},
    )
