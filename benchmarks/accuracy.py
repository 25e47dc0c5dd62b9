"""Measure accuracy on the public data sets, and print Markdown tables.

    python benchmarks/accuracy.py ../shared/data summary held-out presence inference scribbles ablation
    python benchmarks/accuracy.py ../shared/data suggestions
    python benchmarks/accuracy.py ../shared/data per-class [--preset NAME] [--masks 0 1 5]

Scores are averaged over the images of a class, then over classes.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
from harness import (
    VOID_VALUE,
    Benchmark,
    ImageClass,
    compute_mean,
    create_table_parser,
    format_scores,
    print_header,
    print_row,
    print_tables,
    read_rgb,
    sample_evenly,
    score_mask,
)
from PIL import Image
from scipy.stats import spearmanr
from skimage.segmentation import random_walker
from voc_dataset import VOID_ID, VocDataset

import cosegment
from cosegment.storage.annotations.voc import CLASS_NAMES

SUMMARY_OPTIONS: dict[str, dict[str, Any]] = {
    "Default": {},
    "One mask": {"mask_count": 1},
    "Five masks": {"mask_count": 5},
    "`--preset fast`": {"preset": "fast"},
}
ABLATION_OPTIONS: dict[str, dict[str, Any]] = {
    "Each image alone": {"settings": {"neighbours": 0, "all_present": True}},
    "Without the pixel stage": {"settings": {"pixel_stage": "none", "least_zoom": 0}},
    "Without linear refinement": {"settings": {"sharpening": 0}},
    "Without cycle consistency": {"settings": {"map_rounds": 1}},
    "Without the joint eigenproblem": {"settings": {"agreement": 0}},
    "With the scale-free histogram": {"settings": {"histogram": "scale-free"}},
    "With the L2 histogram": {"settings": {"histogram": "l2"}},
    "`--preset best`": {"preset": "best"},
}
ABLATION_CLASSES = slice(1, None, 3)  # Every third class of all data sets.
SUGGESTION_COUNT = 5
RANDOM_TRIAL_COUNT = 2
GRABCUT_ITERATIONS = 5


def format_worst_classes(ious: Mapping[str, float], count: int = 1) -> str:
    """Format the names and IoUs of the `count` lowest-scoring classes."""
    return ", ".join(f"{name} {ious[name]:.0f}" for name in sorted(ious, key=ious.__getitem__)[:count])


def print_summary(benchmark: Benchmark) -> None:
    """Print each data set's mean scores for each of `SUMMARY_OPTIONS`."""

    def evaluate_dataset(dataset: str, options: Mapping[str, Any]) -> dict[str, np.ndarray]:
        classes = benchmark.list_classes(dataset)
        return {image_class.name: benchmark.evaluate_class(image_class, **options) for image_class in classes}

    print_header("IoU / pixel accuracy", *benchmark.dataset_titles.values(), name="summary")
    results = {}
    for title, options in SUMMARY_OPTIONS.items():
        results[title] = [evaluate_dataset(dataset, options) for dataset in benchmark.datasets]
        print_row(title, *(format_scores(compute_mean(scores.values())) for scores in results[title]))
    default_ious = ({name: iou for name, (iou, _) in scores.items()} for scores in results["Default"])
    print_row("Worst class, default", *map(format_worst_classes, default_ious))


def print_per_class(benchmark: Benchmark, mask_counts: Sequence[int]) -> None:
    """Print the scores of every class, in one table for each of `mask_counts`."""
    for mask_count in mask_counts:
        print_header(f"Annotated masks: {mask_count}", "IoU", "Pixel accuracy")
        for dataset in benchmark.datasets:
            rows = []
            for image_class in benchmark.list_classes(dataset):
                rows.append(benchmark.evaluate_class(image_class, mask_count))
                print_row(f"{dataset}/{image_class.name}", *rows[-1])
            print_row(f"**{dataset}**", *compute_mean(rows))


def print_held_out(benchmark: Benchmark) -> None:
    """Print the IoU on VOC 2007, with one run on the positive images of each class."""
    voc = VocDataset(benchmark.data_directory / "voc2007")
    class_ious = {}
    for class_id, names in voc.positive_images.items():
        ious = []
        for name, mask in benchmark.segment({name: voc.images[name] for name in names}).masks.items():
            class_map = voc.read_label_map("classes", name)
            ground_truth = np.where(class_map == VOID_ID, VOID_VALUE, 255 * (class_map == class_id))
            ious.append(score_mask(mask, ground_truth)[0])
        class_ious[CLASS_NAMES[class_id]] = compute_mean(ious)
    print_header("Held-out data set", "IoU", "Worst classes", name="held-out")
    title = f"VOC 2007, {len(class_ious)} classes"
    print_row(title, compute_mean(class_ious.values()), format_worst_classes(class_ious, 3))


def print_ablation(benchmark: Benchmark) -> None:
    """Print the change in IoU that each of `ABLATION_OPTIONS` causes."""
    classes = [
        image_class for dataset in benchmark.datasets for image_class in benchmark.list_classes(dataset)
    ]
    classes = classes[ABLATION_CLASSES]

    def compute_ious(**options: Any) -> np.ndarray:
        return np.array([benchmark.evaluate_class(image_class, **options)[0] for image_class in classes])

    print_header("Configuration", "IoU", "Change", "Largest change in a class", name="ablation")
    default_ious = compute_ious()
    print_row("Default", default_ious.mean(), "", "")
    for title, options in ABLATION_OPTIONS.items():
        ious = compute_ious(**options)
        changes = ious - default_ious
        index = np.abs(changes).argmax()
        print_row(
            title, ious.mean(), f"{changes.mean():+z.1f}", f"{changes[index]:+z.1f}, {classes[index].name}"
        )


def measure_rejection_rates(
    benchmark: Benchmark, dataset: str, rng: np.random.Generator
) -> tuple[float, float]:
    """Add outliers to each class, and return the fractions of outliers and of inliers with empty masks."""
    classes = benchmark.list_classes(dataset)
    outlier_rejections = []
    inlier_rejections = []
    for image_class in classes:
        outliers = image_class.sample_outliers(classes, rng)
        for name, mask in benchmark.segment(image_class.images | outliers).masks.items():
            rejections = outlier_rejections if name in outliers else inlier_rejections
            rejections.append(not mask.any())
    return np.mean(outlier_rejections), np.mean(inlier_rejections)


def print_presence(benchmark: Benchmark) -> None:
    """Print the outlier rejection rates, and how well the confidence predicts the IoU."""

    def measure_confidence_and_iou(image_class: ImageClass) -> np.ndarray:
        result = benchmark.segment(image_class.images)
        scores = image_class.score_masks(result.masks)
        return np.array([(result.photos[name].confidence, iou) for name, (iou, _) in scores.items()])

    print_header(
        "Data set",
        "Outliers rejected",
        "Inliers rejected",
        "Rank correlation of confidence and IoU",
        "Within a class",
        name="presence",
    )
    rng = np.random.default_rng(0)
    for dataset, title in benchmark.dataset_titles.items():
        samples = [measure_confidence_and_iou(image_class) for image_class in benchmark.list_classes(dataset)]
        overall = spearmanr(np.concatenate(samples)).statistic
        within_class = compute_mean(spearmanr(sample).statistic for sample in samples)
        rates = measure_rejection_rates(benchmark, dataset, rng)
        print_row(title, *(f"{rate:.1%}" for rate in rates), f"{overall:.2f}", f"{within_class:.2f}")


def evaluate_inference(
    benchmark: Benchmark,
    image_class: ImageClass,
    classes: Sequence[ImageClass],
    mask_count: int,
    rng: np.random.Generator,
) -> list[float]:
    """Fit a model to every second image, and apply it to the rest and to equally many outliers.

    Return the test images' IoU in a joint run and under `apply`, then the fractions of test images and of
    outliers that get empty masks.
    """
    images = list(image_class.images.items())
    training_images = dict(images[::2])
    test_images = dict(images[1::2])
    candidates = [path for other in classes if other != image_class for path in other.images.values()]
    outlier_paths = rng.choice(candidates, len(test_images), replace=False)
    outliers = {f"outlier{index}": path for index, path in enumerate(outlier_paths)}
    annotations = image_class.read_masks(sample_evenly(list(training_images), mask_count)) or None
    with TemporaryDirectory() as model_directory:
        benchmark.segment(training_images, out=model_directory, masks=annotations)
        predicted = cosegment.apply(
            model_directory, test_images | outliers, store=benchmark.options["store"]
        ).masks
    joint = benchmark.segment(image_class.images, masks=annotations).masks
    return [
        image_class.compute_mean_iou(joint, training_images),
        image_class.compute_mean_iou(predicted, outliers),
        compute_mean(not predicted[name].any() for name in test_images),
        compute_mean(not predicted[name].any() for name in outliers),
    ]


def print_inference(benchmark: Benchmark, mask_counts: Sequence[int]) -> None:
    """Print the accuracy of `apply` on images that the model was not fitted to."""
    rng = np.random.default_rng(0)
    print_header(
        "Data set",
        "IoU, joint run",
        "IoU, `apply`",
        "False negative rate",
        "True negative rate",
        name="inference",
    )
    for mask_count in mask_counts:
        for dataset, title in benchmark.dataset_titles.items():
            classes = benchmark.list_classes(dataset)
            joint_iou, inference_iou, *rates = compute_mean(
                evaluate_inference(benchmark, image_class, classes, mask_count, rng)
                for image_class in classes
            )
            suffix = f", {mask_count} masks" if mask_count else ""
            print_row(title + suffix, joint_iou, inference_iou, *(f"{rate:.1%}" for rate in rates))


def list_suggested_images(benchmark: Benchmark, image_class: ImageClass) -> list[str]:
    """Return the names of the images that an unsupervised run suggests annotating, best first."""
    results = benchmark.segment(image_class.images).photos
    ranks = {name: result.suggestion for name, result in results.items() if result.suggestion is not None}
    return sorted(ranks, key=ranks.__getitem__)


def compare_selections(
    benchmark: Benchmark, image_class: ImageClass, rng: np.random.Generator
) -> list[float]:
    """Return the IoU with suggested and with random annotations.

    The first pair is scored on each run's unannotated images, the second on those that no run annotated.
    """
    selections = [list_suggested_images(benchmark, image_class)[:SUGGESTION_COUNT]]
    for _ in range(RANDOM_TRIAL_COUNT):
        selections.append(list(rng.permutation(list(image_class.images))[:SUGGESTION_COUNT]))
    all_annotated = set().union(*selections)
    ious = []
    common_ious = []
    for annotated in selections:
        masks = benchmark.segment(image_class.images, masks=image_class.read_masks(annotated)).masks
        ious.append(image_class.compute_mean_iou(masks, annotated))
        common_ious.append(image_class.compute_mean_iou(masks, all_annotated))
    return [ious[0], compute_mean(ious[1:]), common_ious[0], compute_mean(common_ious[1:])]


def print_suggestions(benchmark: Benchmark) -> None:
    """Print the IoU from annotating the suggested images, and from annotating random ones."""
    print_header(
        "IoU with five masks", "Suggested", "Random", "Suggested, same images", "Random, same images"
    )
    rng = np.random.default_rng(0)
    for dataset in benchmark.datasets:
        rows = [
            compare_selections(benchmark, image_class, rng)
            for image_class in benchmark.list_classes(dataset)
            if len(image_class.images) > (1 + RANDOM_TRIAL_COUNT) * SUGGESTION_COUNT
        ]
        print_row(dataset, *compute_mean(rows))


def segment_with_grabcut(image: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the mask of OpenCV's GrabCut. `seeds` is 1 on foreground, 2 on background and 0 elsewhere."""
    states = np.array([cv2.GC_PR_BGD, cv2.GC_FGD, cv2.GC_BGD], np.uint8)[seeds]
    cv2.grabCut(image, states, None, None, None, GRABCUT_ITERATIONS, cv2.GC_INIT_WITH_MASK)
    return np.isin(states, (cv2.GC_FGD, cv2.GC_PR_FGD))


def segment_with_random_walker(image: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the mask of scikit-image's random walker."""
    return random_walker(image, seeds, mode="bf", channel_axis=-1) == 1


def evaluate_baseline(
    segment: Callable[[np.ndarray, np.ndarray], np.ndarray], image_class: ImageClass
) -> float:
    """Return the IoU of `segment` on a class that consists of one image with scribbles."""
    ((name, path),) = image_class.images.items()
    seeds = np.array(Image.open(image_class.directory / "scribbles" / f"{name}.png"))
    return score_mask(segment(read_rgb(path), seeds), image_class.read_ground_truth(name))[0]


def print_scribbles(benchmark: Benchmark) -> None:
    """Print the IoU from scribbles, for Cosegment and for two color-based baselines."""
    print_header("Scribbles", "Features", "IoU", name="scribbles")
    classes = benchmark.list_classes("grabcut")
    ious = []
    for image_class in classes:
        masks = benchmark.segment(image_class.images, scribbles=image_class.directory / "scribbles").masks
        ious.append(image_class.compute_mean_iou(masks))
    print_row("GrabCut data set, each image alone", "DINOv2", compute_mean(ious))
    baselines = {
        "OpenCV's GrabCut": segment_with_grabcut,
        "scikit-image's `random_walker`": segment_with_random_walker,
    }
    for title, segment in baselines.items():
        iou = compute_mean(evaluate_baseline(segment, image_class) for image_class in classes)
        print_row(f"GrabCut data set, {title}", "Color", iou)

    cows = ImageClass(benchmark.data_directory / "msrc" / "cow")
    segment_cows = partial(benchmark.segment, scribble_colors="red,green")
    scribbles = {path.stem: path for path in sorted((cows.directory / "scribbles").iterdir())}
    subset = {name: scribbles[name] for name in sample_evenly(list(scribbles), 3)}
    masks = segment_cows(cows.images, scribbles=subset).masks
    print_row("27 cows, from scribbles on 3 others", "DINOv2", cows.compute_mean_iou(masks, subset))
    annotated_images = {name: cows.images[name] for name in scribbles}
    masks = segment_cows(annotated_images, scribbles=scribbles, preset="paper-walker").masks
    print_row(
        "25 cows with their scribbles, `paper-walker`", "Color and texture", cows.compute_mean_iou(masks)
    )


def main() -> None:
    printers = {
        "summary": print_summary,
        "held-out": print_held_out,
        "presence": print_presence,
        "scribbles": print_scribbles,
        "ablation": print_ablation,
        "suggestions": print_suggestions,
    }
    parser = create_table_parser(__doc__, [*printers, "per-class", "inference"])
    parser.add_argument(
        "--masks", type=int, nargs="+", default=[0], help="mask counts for per-class and inference"
    )
    arguments = parser.parse_args()
    printers["per-class"] = partial(print_per_class, mask_counts=arguments.masks)
    printers["inference"] = partial(print_inference, mask_counts=arguments.masks)
    print_tables(arguments, printers)


if __name__ == "__main__":
    main()
