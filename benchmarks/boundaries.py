"""Measure boundary quality on difficult cases.

python benchmarks/boundaries.py ../shared/data boundaries sam2-refinement
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import (
    VOID_VALUE,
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

from cosegment.tasks.metrics.binary import compute_boundary_f_score, compute_iou
from cosegment.tasks.refinement.matting import estimate_alpha

PERTURBED_IMAGE_COUNT = 12  # Per class.
BRIGHTNESS_FACTOR = 0.95
JPEG_QUALITY = 90
SAM2_IMAGE_COUNT = 16  # Per class, at most.
SAM2_CLASSES = {
    "Studio cars": ["domains/cars"],
    "PASCAL: bus, chair, dog": ["pascal/bus", "pascal/chair", "pascal/dog"],
    "iCoseg: Ferrari, gymnastics, Taj Mahal": ["icoseg/ferrari", "icoseg/gymnastics", "icoseg/taj-mahal"],
}


def measure_stability(benchmark: Benchmark, image_class: ImageClass) -> list[float]:
    """Return the IoU between the masks of a class's first images and those of darkened JPEG copies."""
    images = dict(list(image_class.images.items())[:PERTURBED_IMAGE_COUNT])
    with TemporaryDirectory() as directory:
        perturbed_images = {name: Path(directory, f"{name}.jpg") for name in images}
        for name, path in images.items():
            darkened = Image.open(path).point(lambda value: round(BRIGHTNESS_FACTOR * value))
            darkened.save(perturbed_images[name], quality=JPEG_QUALITY)
        masks = benchmark.segment(images).masks
        perturbed_masks = benchmark.segment(perturbed_images).masks
        return [compute_iou(masks[name], perturbed_masks[name]) for name in images]


def measure_alpha_error(benchmark: Benchmark) -> float:
    """Return the mean absolute error of the alpha mattes, from 0 to 1."""
    image_class = ImageClass(benchmark.data_directory / "matting")
    masks = benchmark.segment(image_class.images, settings={"all_present": True}).masks
    errors = []
    for name, path in image_class.images.items():
        alpha = estimate_alpha(read_rgb(path), masks[name])
        errors.append(np.abs(alpha / 255 - image_class.read_ground_truth(name) / 255).mean())
    return compute_mean(errors)


def print_boundaries(benchmark: Benchmark) -> None:
    """Print one metric for each difficult case."""
    print_header("Data", "Metric", "Result", name="boundaries")
    plants = ImageClass(benchmark.data_directory / "fields" / "plants")
    print_row("10 images of crops and weeds", "IoU", benchmark.evaluate_class(plants)[0])
    alpha_error = measure_alpha_error(benchmark)
    print_row("14 objects, with `--all-present`", "Mean absolute alpha error", f"{alpha_error:.2%}")
    ious = [measure_stability(benchmark, image_class) for image_class in benchmark.list_classes("pascal")]
    stability = f"{compute_mean(map(compute_mean, ious)):.1f}; minimum {min(map(min, ious)):.0f}"
    print_row("PASCAL, darkened and re-encoded", "IoU with the original masks", stability)


def score_boundaries(benchmark: Benchmark, image_class: ImageClass, outliner: str) -> tuple[float, float]:
    """Segment a sample of a class's images, and return the mean IoU and boundary F-score."""
    paths = image_class.images
    names = paths if len(paths) <= SAM2_IMAGE_COUNT else sample_evenly(list(paths), SAM2_IMAGE_COUNT)
    masks = benchmark.segment({name: paths[name] for name in names}, settings={"outliner": outliner}).masks
    f_score = compute_mean(
        compute_boundary_f_score(mask, image_class.read_ground_truth(name) > VOID_VALUE)
        for name, mask in masks.items()
    )
    return image_class.compute_mean_iou(masks), f_score


def print_sam2_refinement(benchmark: Benchmark) -> None:
    """Compare the default with SAM 2 refinement, on classes that it was not tuned on."""
    print_header("Data", "IoU", "With SAM 2", "Boundary F-score", "With SAM 2", name="sam2-refinement")
    for title, directories in SAM2_CLASSES.items():
        classes = [ImageClass(benchmark.data_directory / directory) for directory in directories]
        (iou, f_score), (refined_iou, refined_f_score) = (
            compute_mean(score_boundaries(benchmark, image_class, outliner) for image_class in classes)
            for outliner in ("none", "sam2")
        )
        print_row(title, iou, refined_iou, f_score, refined_f_score)


if __name__ == "__main__":
    run_script(__doc__, {"boundaries": print_boundaries, "sam2-refinement": print_sam2_refinement})
