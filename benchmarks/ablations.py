"""Measure the IoU that each component adds at region level, by disabling one at a time with a patch.

    python benchmarks/ablations.py ../shared/data maps annotations scribbles presence [--store PATH]

ablation_scenarios.py defines the scenarios that are scored.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from ablation_scenarios import SCENARIOS, Case, InputType
from harness import Benchmark, compute_mean, create_parser, print_header, print_row

from cosegment.tasks.features.thresholding import normalize_by_otsu, shift_to_boundary_threshold
from cosegment.tasks.functional_maps.segmentation import SELF_LOOP_WEIGHT
from cosegment.tasks.instances import mask_editing
from cosegment.tasks.model import fit, presence
from cosegment.tasks.postprocessing import linear_refiner
from cosegment.tasks.supervision import (
    distractor_suppression,
    kernel_regression,
    scribble_propagation,
    supervised_model,
)

SELF_TRAINING_ITERATIONS = 3
TYPICAL_SIMILARITY_GAP = 0.2  # Typical object similarity minus image similarity.


def patch_wrapper(owner: object, name: str, wrapper: Callable):
    """Return a patcher that replaces a function by `wrapper`, which receives the original first."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments: wrapper(original, *arguments))


def normalize_scores(images, settings, scores):
    """Rescale each image's region scores so that the object boundary is at 0.5."""
    return [
        shift_to_boundary_threshold(
            normalize_by_otsu(values, space.area), space.adjacency, settings.outline_level
        )
        for values, space in zip(scores, images.spaces, strict=True)
    ]


def segment_by_prior(images, settings):
    return normalize_scores(images, settings, [space.prior for space in images.spaces])


def segment_by_self_training(images, settings):
    """Fit a linear model to the priors, and then repeatedly to its predictions."""
    scores = segment_by_prior(images, settings)
    for _ in range(SELF_TRAINING_ITERATIONS):
        refiner = linear_refiner.fit_linear_refiner(scores, images.regions, 1)
        scores = [refiner.predict_scores(regions.load()) for regions in images.regions]
    return scores


def segment_by_nearest_neighbors(images, settings, should_smooth):
    """Transport scores over the image graph between nearest-neighbor regions instead of by maps."""
    graph = images.network.graph
    features = [regions.load().features for regions in images.regions]
    edges = list(zip(graph.sources, graph.targets, graph.weights, strict=True))
    neighbors = [(features[target] @ features[source].T).argmax(1) for source, target, _ in edges]
    outgoing = [normalize_by_otsu(space.prior, space.area) for space in images.spaces]
    for _ in range(settings.transports):
        incoming = [SELF_LOOP_WEIGHT * values for values in outgoing]
        for (source, target, weight), region_indices in zip(edges, neighbors, strict=True):
            incoming[target] += weight * outgoing[source][region_indices]
        if should_smooth:
            incoming = [
                space.basis.expand(space.basis.project(values))
                for values, space in zip(incoming, images.spaces, strict=True)
            ]
        scores = normalize_scores(images, settings, incoming)
        outgoing = [np.float32(values > 0.5) for values in scores]
    return scores


def disable_distractor_suppression():
    return patch.multiple(supervised_model, suppress_distractors=lambda regions, scores, *_: scores)


def fit_strokes_as_masks(fit_regressor, annotated_fractions, load_samples, has_masks, diversity):
    """Fit the kernel regressor as for masks, but with the sample count and ridge of scribbles."""
    with patch.multiple(
        kernel_regression,
        MAX_MASK_SAMPLES=kernel_regression.MAX_SCRIBBLE_SAMPLES,
        MASK_RIDGE=kernel_regression.SCRIBBLE_RIDGE,
    ):
        return fit_regressor(annotated_fractions, load_samples, True, diversity)


def fit_masks_as_corrections(fit_supervised_model, annotations, *arguments):
    """Fit masks as corrections, so that images with empty masks keep their unsupervised scores."""
    corrections = [replace(annotation, annotation_type="mended") for annotation in annotations]
    with disable_distractor_suppression():
        return fit_supervised_model(corrections, *arguments)


def compute_object_similarities(compute_similarities, *arguments):
    """Compute the presence similarities, deriving the image similarity from the object similarity."""
    similarities = compute_similarities(*arguments)
    similarities[1] = similarities[0] - TYPICAL_SIMILARITY_GAP
    return similarities


def patch_presence_arguments(transform: Callable):
    """Return a patcher that transforms `positive_indices` and `has_masks` of `fit_presence_classifier`."""

    def fit_transformed(fit_classifier, *arguments):
        return fit_classifier(*arguments[:3], *transform(*arguments[3:]))

    return patch_wrapper(presence, "fit_presence_classifier", fit_transformed)


def skip_uncalibrated_scoring(score_image, classifier, regions):
    """Classify every image as present if the set was too small for calibration."""
    return score_image(classifier, regions) if classifier.scale else 1


patch_fit = partial(patch.multiple, fit)
patch_regression = partial(patch.multiple, kernel_regression)
patch_scribbles = partial(patch.multiple, scribble_propagation)
patch_presence = partial(patch.multiple, presence)

# Each row has a title, a patcher that disables the component, and the names of its scenarios.
TABLES = {
    "maps": [
        (
            "Over the prior",
            patch_fit(_segment_unsupervised=segment_by_prior, _has_linked_images=lambda _: False),
            "unsupervised",
        ),
        (
            "Over linear self-training",
            patch_fit(_segment_unsupervised=segment_by_self_training, _has_linked_images=lambda _: False),
            "unsupervised",
        ),
        (
            "Over nearest-neighbor transport",
            patch_fit(_segment_unsupervised=partial(segment_by_nearest_neighbors, should_smooth=False)),
            "unsupervised",
        ),
        (
            "Over smoothed nearest-neighbor transport",
            patch_fit(_segment_unsupervised=partial(segment_by_nearest_neighbors, should_smooth=True)),
            "unsupervised",
        ),
    ],
    "annotations": [
        ("Color kernel", patch_regression(MAX_COLOR_WEIGHT=0), "1 mask"),
        ("Unsupervised score kernel", patch_regression(UNSUPERVISED_SCORE_VARIANCE=0), "1 mask"),
        (
            "Weighting by annotation count",
            patch.multiple(supervised_model.SupervisedModel, weight=0.5),
            "1 mask",
            "5 masks",
        ),
        ("Background subsampling", patch_regression(BACKGROUND_SAMPLING_WEIGHT=1), "5 masks", "5 strokes"),
        (
            "Inverting masks that cover the border",
            patch.multiple(supervised_model, INVERSION_BORDER_FRACTION=2),
            "inverted mask",
        ),
        (
            "Zero scores under empty masks",
            patch_wrapper(fit, "fit_supervised_model", fit_masks_as_corrections),
            "empty masks",
        ),
        (
            "Residual regression for strokes",
            patch_wrapper(supervised_model, "fit_kernel_regressor", fit_strokes_as_masks),
            "5 strokes",
        ),
        (
            "Larger ridge for strokes",
            patch_regression(SCRIBBLE_RIDGE=kernel_regression.MASK_RIDGE),
            "5 strokes",
        ),
        (
            "Excluding uncertain regions",
            patch.multiple(linear_refiner, UNCERTAIN_SCORE_RANGE=(1, 0)),
            "5 masks",
            "5 strokes",
        ),
        (
            "Upweighting added regions",
            patch.multiple(linear_refiner, ADDED_REGION_WEIGHT=0),
            "5 masks",
            "5 strokes",
        ),
        ("Distractor suppression", disable_distractor_suppression(), "5 strokes"),
        (
            "Distractor score smoothing",
            patch.multiple(
                distractor_suppression, compute_cosine_kernel=lambda features, *_: np.eye(len(features))
            ),
            "5 strokes",
        ),
        ("Distractor score offset", patch.multiple(distractor_suppression, SCORE_OFFSET=0), "1 stroke"),
    ],
    "scribbles": [
        ("Color kernel", patch_scribbles(COLOR_WEIGHT=0), "edited image"),
        ("Spatial kernel", patch_scribbles(SPATIAL_SCALE_FACTOR=np.inf), "edited image"),
        ("Weighting by coverage", patch_scribbles(FULL_WEIGHT_COVERAGE=0), "edited image"),
        ("Correction weighted by length", patch_scribbles(CORRECTION_HALF_EFFECT_LENGTH=0), "edited image"),
        ("Object addition", patch_scribbles(MAX_SCORE_INCREASE=0), "scribbles"),
        ("Object removal", patch_scribbles(MAX_SCORE_DECREASE=0), "edited image"),
        ("Removal weighted by length", patch_scribbles(REMOVAL_HALF_EFFECT_LENGTH=0), "edited image"),
        (
            "Rescaling after removal",
            patch_scribbles(_rescale_scores=lambda regions, scores: scores),
            "edited image",
        ),
        ("Weighting by error", patch_scribbles(_compute_error_weight=lambda _: 1), "scribbles"),
        (
            "Label affinity",
            patch_scribbles(SIMILARITY_WEIGHT=0, GEODESIC_WEIGHT=0),
            "scribbles",
            "two strokes",
        ),
        ("Its similarity term", patch_scribbles(SIMILARITY_WEIGHT=0), "scribbles", "two strokes"),
        ("Its geodesic term", patch_scribbles(GEODESIC_WEIGHT=0), "scribbles", "two strokes"),
        (
            "Similarity gate in rejected images",
            patch_scribbles(SAME_OBJECT_COSINE_RANGE=(-3, -2)),
            "edited rejected image",
        ),
        ("Updating distant components", patch.multiple(mask_editing, MIN_SCORE_CHANGE=2), "edited image"),
        (
            "Preserving unaffected components",
            patch.multiple(mask_editing, compute_update_mask=lambda mask, *_: np.ones_like(mask)),
            "edited image",
        ),
    ],
    "presence": [
        (
            "Presence classification",
            patch_presence(MIN_CALIBRATION_IMAGES=np.inf),
            "outliers",
            "no outliers",
            "duplicates",
        ),
        (
            "Calibration by the median",
            patch_presence(MIN_RELATIVE_SCALE=1e3, PRESENCE_THRESHOLD=1.1),
            "outliers",
        ),
        ("Minimum scale", patch_presence(MIN_RELATIVE_SCALE=0), "no outliers"),
        (
            "Image similarity",
            patch_wrapper(presence.PresenceClassifier, "compute_similarities", compute_object_similarities),
            "outliers",
        ),
        ("Outlier rate adjustment", patch_presence(MAX_OUTLIER_RATE_OFFSET=0), "no outliers"),
        ("Near-duplicate removal", patch_presence(NEAR_DUPLICATE_COSINE=2), "duplicates"),
        ("Keeping duplicates among unrelated images", patch_presence(MIN_SINGLE_CLASS_MEDIAN=-1), "outliers"),
        (
            "Accepting high object similarity",
            patch_presence(SAME_CLASS_OBJECT_COSINE=2),
            "no outliers",
            "duplicates",
        ),
        (
            "Accepting matches to annotated objects",
            patch_presence_arguments(lambda indices, has_masks: ((), has_masks)),
            "no outliers, 5 masks",
        ),
        (
            "Rejecting objects unlike the masks",
            patch_presence_arguments(lambda indices, has_masks: (indices, False)),
            "mostly outliers",
        ),
        (
            "Keeping objects unlike the strokes",
            patch_presence_arguments(lambda indices, has_masks: (indices, True)),
            "no outliers, 1 stroke",
        ),
        ("Accepting high image similarity", patch_presence(SAME_CLASS_IMAGE_COSINE=2), "new images"),
        (
            "Absolute threshold for small models",
            patch_wrapper(presence.PresenceClassifier, "score_image", skip_uncalibrated_scoring),
            "new images, 3 references",
        ),
    ],
}


def iter_cases(benchmark: Benchmark, input_type: InputType) -> Iterator[tuple[str, Case]]:
    """Yield the data set name and the case of each class. Outliers are sampled as in accuracy.py."""
    rng = np.random.default_rng(0)
    for dataset in benchmark.datasets:
        classes = benchmark.list_classes(dataset)
        for image_class in classes:
            if input_type == "scribbles":
                directory = image_class.directory / "scribbles"
                if directory.exists():
                    options = {"scribbles": directory, "scribble_colors": "red,green"}
                    yield dataset, Case.from_class(benchmark, image_class, {}, **options)
            elif len(image_class.images) > 1:
                outliers = image_class.sample_outliers(classes, rng) if input_type == "outliers" else {}
                yield dataset, Case.from_class(benchmark, image_class, outliers)


def print_ablation_table(benchmark: Benchmark, rows: list[tuple]) -> None:
    """Print the mean IoU that each row's component adds, by scenario and data set."""
    gains = defaultdict(list)
    required_names = {name for _, _, *names in rows for name in names}
    for input_type in sorted({SCENARIOS[name].input_type for name in required_names}):
        scenarios = {
            name: scenario
            for name, scenario in SCENARIOS.items()
            if name in required_names and scenario.input_type == input_type
        }
        for dataset, case in iter_cases(benchmark, input_type):
            baselines = {name: scenario.evaluate(case) for name, scenario in scenarios.items()}
            for title, patcher, *names in rows:
                with patcher:
                    for name in names:
                        if np.isfinite(baselines.get(name, np.nan)):
                            gains[title, name, dataset].append(
                                baselines[name] - scenarios[name].evaluate(case)
                            )
    print_header("IoU gain", "Scenario", *benchmark.datasets)
    for title, _, *names in rows:
        for name in names:
            columns = (gains[title, name, dataset] for dataset in benchmark.datasets)
            print_row(title, name, *(f"{compute_mean(values):z.2f}" if values else "" for values in columns))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--sets", nargs="+", default=["icoseg", "msrc", "pascal", "grabcut"])
    parser.add_argument("--classes", nargs="+", default=[], help="classes to evaluate (default: all)")
    parser.add_argument("--store")
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        options = {"store": arguments.store or temporary_directory}
        benchmark = Benchmark(arguments.data, arguments.sets, arguments.classes, options)
        for name in arguments.tables:
            print_ablation_table(benchmark, TABLES[name])


if __name__ == "__main__":
    main()
