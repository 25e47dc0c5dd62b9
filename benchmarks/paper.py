"""Reproduce the functional maps paper's tables and its Fig. 9 (accuracy by set size and mask count).

    python benchmarks/paper.py ../shared/data tables curves

The published values are pixel accuracies, from the paper's Table 1 and Fig. 8a.
"""

import numpy as np
from accuracy import RANDOM_TRIAL_COUNT, list_suggested_images
from harness import (
    DATASET_TITLES,
    Benchmark,
    ImageClass,
    compute_mean,
    format_scores,
    print_header,
    print_row,
    run_script,
)

PUBLISHED_ACCURACIES = {
    "icoseg": {
        "alaska-bear": 90.4,
        "red-sox": 94.2,
        "stonehenge-1": 92.5,
        "stonehenge-2": 87.2,
        "liverpool": 89.4,
        "ferrari": 95.6,
        "taj-mahal": 92.6,
        "elephants": 86.7,
        "pandas": 88.6,
        "kite": 93.9,
        "kite-panda": 93.1,
        "gymnastics": 90.4,
        "skating": 78.7,
        "balloons": 90.4,
        "liberty": 96.8,
        "brown-bear": 88.1,
    },
    # The value for cars is the mean of two sets of 6 images. This benchmark uses all 30 images.
    "msrc": {"cow": 89.7, "plane": 87.3, "face": 89.3, "cat": 88.3, "car": 90.0, "bike": 74.8},
}
PRESETS = "paper-maps", "classic", "balanced"
CURVE_CLASS = "pascal/horse"
SCORED_IMAGE_COUNT = 8  # The set size curve scores the same images at every size.
SET_SIZES = 1, 8, 16, 24, 40
MASK_COUNTS = 0, 1, 2, 5, 10


def print_comparison(benchmark: Benchmark) -> None:
    """Print each class's published accuracy beside the scores of `PRESETS`."""
    for dataset, published in PUBLISHED_ACCURACIES.items():
        titles = (f"`{preset}` IoU / accuracy" for preset in PRESETS)
        print_header(DATASET_TITLES[dataset], "Published pixel accuracy", *titles, name=f"paper-{dataset}")
        rows = []
        for class_name, accuracy in published.items():
            image_class = ImageClass(benchmark.data_directory / dataset / class_name)
            rows.append([benchmark.evaluate_class(image_class, preset=preset) for preset in PRESETS])
            print_row(class_name, accuracy, *map(format_scores, rows[-1]))
        print_row("**Mean**", compute_mean(published.values()), *map(format_scores, compute_mean(rows)))


def print_curves(benchmark: Benchmark) -> None:
    """Print the IoU of `CURVE_CLASS` by the number of images and by the number of masks."""
    image_class = ImageClass(benchmark.data_directory / CURVE_CLASS)
    rng = np.random.default_rng(0)
    random_orders = [list(rng.permutation(list(image_class.images))) for _ in range(RANDOM_TRIAL_COUNT)]

    def evaluate_set_size(order: list[str], size: int) -> float:
        images = {name: image_class.images[name] for name in order[: max(size, SCORED_IMAGE_COUNT)]}
        settings = {"neighbours": 0, "all_present": True} if size == 1 else {}
        masks = benchmark.segment(images, settings=settings).masks
        return image_class.compute_mean_iou(masks, order[SCORED_IMAGE_COUNT:])

    def evaluate_mask_count(order: list[str], count: int) -> float:
        annotations = image_class.read_masks(order[:count])
        masks = benchmark.segment(image_class.images, masks=annotations or None).masks
        return image_class.compute_mean_iou(masks, annotations)

    print_header("Images in the set", *map(str, SET_SIZES), name="paper-set-size")
    ious = [[evaluate_set_size(order, size) for size in SET_SIZES] for order in random_orders]
    print_row("IoU", *compute_mean(ious))
    print_header("Annotated masks", *map(str, MASK_COUNTS), name="paper-mask-count")
    suggested_order = list_suggested_images(benchmark, image_class)
    for title, orders in ("IoU, suggested", [suggested_order]), ("IoU, random", random_orders):
        ious = [[evaluate_mask_count(order, count) for count in MASK_COUNTS] for order in orders]
        print_row(title, *compute_mean(ious))


if __name__ == "__main__":
    run_script(__doc__, {"tables": print_comparison, "curves": print_curves})
