"""Evaluation of the masks in an output directory against ground truth."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from cosegment.core.errors import CosegmentError, format_option
from cosegment.core.parallel import map_in_threads
from cosegment.core.run_length import RunLengthArray
from cosegment.inputs.options import AnnotationSource
from cosegment.output.instance_files import read_instance_files
from cosegment.output.manifest import Manifest
from cosegment.pipeline.job import ImageResult
from cosegment.storage.annotations.alignment import UNKNOWN
from cosegment.storage.annotations.reader import read_annotations
from cosegment.storage.annotations.types import Annotation, Category
from cosegment.storage.filesystem.files import File, PathLike
from cosegment.storage.filesystem.urls import is_local_url
from cosegment.storage.images.limits import MAX_CLASS_ID
from cosegment.storage.images.source import ImageSource, SizedImageSource
from cosegment.storage.output.directory import OutputDirectory
from cosegment.tasks.metrics.binary import Scores, average_scores, score_class_map, score_mask
from cosegment.tasks.metrics.panoptic import ConfusionAccumulator

UNMATCHED_CLASS_ID = MAX_CLASS_ID + 1  # No predicted pixel has this class, so its IoU is 0.
# With less background than this, any mask that covers the image would score well, whatever its classes.
MAX_SCENE_BACKGROUND_FRACTION = 0.2


@dataclass(frozen=True)
class Evaluation:
    """Scores of a run against ground truth, in percent.

    Each `Scores` rates the foreground of all classes together: `j` is the IoU, `p` the pixel accuracy and
    `f` the boundary F-measure. In a scene, whose ground truth classes cover over 80% of the image, a pixel
    of the wrong class is an error too.

    Attributes
    ----------
    mean : Scores
        Mean of `classes`.
    classes : dict of str to Scores
        Mean over the images of each group. A run without groups has the one key "".
    photos : dict of str to Scores
        Scores of each image, by name.
    missing : list of str
        Images that have ground truth but no mask. They score 0.
    left_out : dict of str to str
        The reason that each other image has no score: "mask given", "first frame" or "no truth".
    iou : dict of str to float
        For a run with several classes, the IoU over all images of each class that occurs in the ground
        truth, including "background".
    mean_iou : float or None
        Mean of `iou`, or None if that is empty.
    panoptic_quality : float or None
        Mean panoptic quality over the classes, or None if the ground truth has no instances.
    """

    mean: Scores
    classes: dict[str, Scores]
    photos: dict[str, Scores]
    missing: list[str]
    left_out: dict[str, str]
    iou: dict[str, float] = field(default_factory=dict)
    mean_iou: float | None = None
    panoptic_quality: float | None = None


def evaluate(out: PathLike, truth: AnnotationSource, label: str | int | None = None) -> Evaluation:
    """Score the current masks of an output directory against ground truth.

    Images whose mask was an input of the run are excluded, as is the first frame of a video.

    Parameters
    ----------
    out : path
        Output directory of a finished run. Manual edits of the files in masks/ are included.
    truth : path, URL, sequence or mapping
        Ground truth, in any form that `segment` accepts for `masks`. The run's `merge_classes` applies to it.
    label : str or int, optional
        The one ground truth class to score, by name, number or color. "all" merges all classes into one.

    Returns
    -------
    Evaluation
        IoU, pixel accuracy and boundary F-measure by image, by group and overall, and multiclass metrics.

    Raises
    ------
    CosegmentError
        If no image can be scored, or if the ground truth has several classes, the run has one, and `label`
        is None.
    """
    output_directory = OutputDirectory(out)
    manifest = Manifest.load(output_directory.path)
    exclusion_reasons = {image.name: "mask given" for image in manifest.photos if image.label == "mask"}
    if manifest.clip:
        exclusion_reasons.setdefault(manifest.photos[0].name, "first frame")
    masks = _read_masks(output_directory, manifest)
    sources = [_create_image_source(image, masks.get(image.name)) for image in manifest.photos]
    if stored_size := manifest.request.stored_size:
        sources = [replace(source, stored_size=stored_size) for source in sources]

    def score_image(named_annotation: tuple[str, Annotation]) -> tuple[str, Annotation, Scores]:
        name, ground_truth = named_annotation
        if name not in masks:
            return name, ground_truth, Scores(0.0, 0.0, 0.0)
        return name, ground_truth, score_mask(masks[name].to_array(), ground_truth.seeds)

    named_annotations = (
        (name, ground_truth)
        for name, ground_truth in read_annotations(
            truth, sources, label, merge_classes=manifest.request.merge_classes, is_ground_truth=True
        )
        if name not in exclusion_reasons
    )
    image_scores = {}
    multiclass_evaluator = _MulticlassEvaluator(output_directory, manifest)
    for name, ground_truth, scores in map_in_threads(score_image, named_annotations):
        image_scores[name] = scores
        if name in masks:
            multiclass_evaluator.add_image(name, masks[name].to_array(), ground_truth)
    if not image_scores:
        raise CosegmentError(
            "Nothing to score: every image with ground truth had its mask as an input, "
            "or is the first frame of the video."
        )

    image_scores |= multiclass_evaluator.score_scenes()
    scores_by_group = defaultdict(list)
    for image in manifest.photos:
        if image.name in image_scores:
            scores_by_group[image.group].append(image_scores[image.name])
        else:
            exclusion_reasons.setdefault(image.name, "no truth")
    group_means = {group: average_scores(scores) for group, scores in scores_by_group.items()}
    class_iou, mean_iou, panoptic_quality = multiclass_evaluator.compute_metrics()
    return Evaluation(
        mean=average_scores(group_means.values()),
        classes=group_means,
        photos=image_scores,
        missing=[name for name in image_scores if name not in masks],
        left_out=exclusion_reasons,
        iou=class_iou,
        mean_iou=mean_iou,
        panoptic_quality=panoptic_quality,
    )


class _MulticlassEvaluator:
    """Accumulates per-class IoU and panoptic quality over images.

    A ground truth class is matched to a predicted class by name, or else by number. Discovered classes are
    matched by optimal assignment.
    """

    def __init__(self, output_directory: OutputDirectory, manifest: Manifest) -> None:
        self._directory = output_directory
        self._manifest = manifest
        self._images = {image.name: image for image in manifest.photos}
        self._confusion = ConfusionAccumulator()
        # By category key: the ground truth class's row in the confusion matrix, and its category.
        self._true_classes: dict[str, tuple[int, Category]] = {}
        self._is_multiclass = False
        # By image name: predicted classes, true rows and annotated pixels. Scoring them needs the matching.
        self._scenes: dict[str, list[RunLengthArray]] = {}

    def add_image(self, name: str, mask: np.ndarray, ground_truth: Annotation) -> None:
        """Add the predicted boolean `mask` (H, W) of an image to the confusion counts."""
        image = self._images[name]
        class_names = self._manifest.get_class_names(image.group)
        if len(class_names) == 1 and ground_truth.is_multiclass:
            raise CosegmentError(
                f"The ground truth has several classes, but the run has one. Select a class with "
                f"{format_option('label')}, or merge them with {format_option('label', 'all')}."
            )
        if len(class_names) == 1 and ground_truth.instance_map is None:
            return
        self._is_multiclass |= len(class_names) > 1

        row_lookup = np.zeros(1 + max(ground_truth.categories, default=0), np.uint8)
        for annotation_id, category in ground_truth.categories.items():
            if len(class_names) == 1:
                ((class_id, class_name),) = class_names.items()
                category = Category(class_name, class_id)
            row_lookup[annotation_id] = self._register_true_class(category)
        true_classes = row_lookup[ground_truth.id_map]
        predicted = read_instance_files(self._directory, self._manifest, image, mask)
        predicted_classes = predicted.to_class_map()
        is_annotated = ground_truth.seeds != UNKNOWN
        self._confusion.add_class_maps(true_classes, predicted_classes, is_annotated)
        background_count = np.count_nonzero(is_annotated & (true_classes == 0))
        is_scene = background_count < MAX_SCENE_BACKGROUND_FRACTION * np.count_nonzero(is_annotated)
        if is_scene and ground_truth.is_multiclass:
            arrays = predicted_classes, true_classes, is_annotated
            self._scenes[name] = [RunLengthArray.from_array(array) for array in arrays]
        if ground_truth.instance_map is not None:
            self._confusion.add_instance_maps(
                (true_classes, ground_truth.instance_map),
                (predicted_classes, predicted.instance_map),
                is_annotated,
                ground_truth.crowd_ids,
            )

    def score_scenes(self) -> dict[str, Scores]:
        """Return the class-aware scores of each image that has little or no background."""
        # Unmatched classes keep distinct IDs, so that the boundaries between them count.
        class_id_by_row = np.r_[0, UNMATCHED_CLASS_ID + np.arange(MAX_CLASS_ID)].astype(np.uint16)
        for row, class_id in self._match_classes().items():
            if class_id != UNMATCHED_CLASS_ID:
                class_id_by_row[row] = class_id

        def score_image(name: str) -> tuple[str, Scores]:
            predicted, true_rows, is_annotated = (array.to_array() for array in self._scenes[name])
            return name, score_class_map(predicted, class_id_by_row[true_rows], is_annotated)

        return dict(map_in_threads(score_image, self._scenes))

    def compute_metrics(self) -> tuple[dict[str, float], float | None, float | None]:
        """Return the IoU by class name, the mean IoU and the mean panoptic quality."""
        predicted_ids = self._match_classes()
        class_iou = {}
        if self._is_multiclass:
            iou_matrix = self._confusion.compute_iou()
            true_pixel_counts = self._confusion.confusion_matrix.sum(axis=1)
            foreground_iou = {
                category.name or category.key: float(iou_matrix[row, predicted_ids[row]])
                for row, category in self._true_classes.values()
                if true_pixel_counts[row]
            }
            background_iou = {"background": float(iou_matrix[0, 0])} if true_pixel_counts[0] else {}
            class_iou = background_iou | dict(sorted(foreground_iou.items()))
        quality_matrix = self._confusion.compute_panoptic_quality()
        qualities = [
            quality_matrix[row, predicted_id]
            for row, predicted_id in predicted_ids.items()
            if self._confusion.instance_counts[0, row]
        ]
        mean_iou = float(np.mean(list(class_iou.values()))) if class_iou else None
        mean_quality = float(np.mean(qualities)) if qualities else None
        return class_iou, mean_iou, mean_quality

    def _match_classes(self) -> dict[int, int]:
        """Return the predicted class ID for the confusion matrix row of each ground truth class."""
        assignment = self._confusion.match_classes() if self._manifest.request.objects else {}
        return {
            row: assignment.get(row) or self._find_predicted_class_id(category)
            for row, category in self._true_classes.values()
        }

    def _register_true_class(self, category: Category) -> int:
        """Return the confusion matrix row of a ground truth class, allocating it on first use."""
        next_row = min(1 + len(self._true_classes), MAX_CLASS_ID)
        row, _ = self._true_classes.setdefault(category.key, (next_row, category))
        return row

    def _find_predicted_class_id(self, category: Category) -> int:
        """Return the run's class ID for a ground truth class, or UNMATCHED_CLASS_ID if it has none."""
        class_names = self._manifest.classes or self._manifest.get_class_names("")
        for class_id, name in class_names.items():
            if category.has_name(name) or name == category.key:
                return class_id
        true_id = category.class_id
        if true_id and true_id in class_names and (not category.name or class_names[true_id].isdecimal()):
            return true_id
        return UNMATCHED_CLASS_ID


def _read_masks(output_directory: OutputDirectory, manifest: Manifest) -> dict[str, RunLengthArray]:
    """Read the run's existing mask files, run-length encoded, by image name."""

    def read_mask(name: str) -> tuple[str, RunLengthArray]:
        return name, RunLengthArray.from_array(output_directory.read_mask(name))

    names = (image.name for image in manifest.photos if image.mask)
    return dict(
        map_in_threads(read_mask, (name for name in names if output_directory.get_mask_path(name).exists()))
    )


def _create_image_source(image: ImageResult, mask: RunLengthArray | None) -> ImageSource:
    """Create a source with the size of `mask`, so that ground truth is aligned without decoding the image."""
    height, width = mask.shape if mask else (1, 1)  # Any annotation can be resized to one pixel.
    is_local_file = image.origin and is_local_url(image.origin)
    content = File.from_path(image.origin) if is_local_file else np.empty(0)
    return SizedImageSource(image.name, content, image.group, image.origin, shape=(height, width))
