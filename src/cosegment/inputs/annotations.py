"""Reading of the annotations that are passed to a run.

The readers are imported lazily, since they load OpenCV, which a run without annotations does not need.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cosegment.core.run_length import RunLengthArray
from cosegment.inputs.options import Options
from cosegment.pipeline.job import Job, JobEntry
from cosegment.pipeline.records import load_original_pixels, load_original_size
from cosegment.storage.annotations.alignment import UNKNOWN
from cosegment.storage.annotations.category_ids import assign_category_ids
from cosegment.storage.annotations.class_ids import assign_class_ids
from cosegment.storage.annotations.skip_log import SkippedAnnotationLog
from cosegment.storage.annotations.types import UNNAMED_CATEGORY, Annotation, Category
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.source import ImageSource, SizedImageSource
from cosegment.tasks.supervision.annotations import AnnotationType, CorrectedLabels, InstanceAnnotation

type _ClassTable = dict[str, tuple[str, int]]  # Class name and ID, by category key.


@dataclass(frozen=True)
class SeedAnnotation:
    """The combined annotations and corrections of one image.

    Attributes
    ----------
    encoded_seeds : RunLengthArray of shape (H, W)
        Foreground, background or unknown, for each pixel.
    annotation_type : AnnotationType
        "mask" if any of the combined annotations is a mask.
    corrected_labels : CorrectedLabels or None
        A correction's classes and instances, if it stores any.
    """

    encoded_seeds: RunLengthArray
    annotation_type: AnnotationType
    corrected_labels: CorrectedLabels | None = None


@dataclass(frozen=True)
class _EncodedAnnotation:
    """An `Annotation` without its seeds, run-length encoded until all classes have their IDs."""

    id_map: RunLengthArray
    categories: Mapping[int, Category]
    instance_map: RunLengthArray | None
    boxes: Mapping[int, tuple[int, ...]]

    @classmethod
    def from_annotation(cls, annotation: Annotation) -> Self:
        """Encode the maps of `annotation`."""
        instance_map = None
        if annotation.instance_map is not None:
            instance_map = RunLengthArray.from_array(annotation.instance_map.astype(np.uint16))
        return cls(
            RunLengthArray.from_array(annotation.id_map),
            annotation.categories,
            instance_map,
            annotation.boxes,
        )

    def to_instance_annotation(self, classes: _ClassTable) -> InstanceAnnotation | None:
        """Decode with the run's class IDs. Return None for one class without instances: the seeds suffice."""
        if len(classes) == 1 and not self.instance_map:
            return None
        class_ids = {key: class_id for key, (_, class_id) in classes.items()}
        class_lookup = np.zeros(1 + max(self.categories, default=0), np.uint8)
        for annotation_id, category in self.categories.items():
            key = category.key if len(class_ids) > 1 else next(iter(class_ids))
            class_lookup[annotation_id] = class_ids.get(key, 0)
        boxes = np.array([(box_id, class_lookup[box_id], *box) for box_id, box in self.boxes.items()], int)
        instance_map = self.instance_map.to_array() if self.instance_map else None
        return InstanceAnnotation(class_lookup[self.id_map.to_array()], instance_map, boxes.reshape(-1, 6))


@dataclass(frozen=True)
class InputAnnotations:
    """All annotations that were passed to a run.

    Attributes
    ----------
    seed_annotations : dict
        Seeds from masks and scribbles, by image name.
    class_annotations : dict
        Classes, instances and bounding boxes, by image name.
    group_classes : dict
        For each group, the class name and ID by category key.
    skipped_annotations : dict
        Names of the unused annotations, by reason.
    category_ids : dict
        The COCO category ID of each class name, or nothing if these equal the class IDs.
    """

    seed_annotations: dict[str, SeedAnnotation]
    class_annotations: dict[str, _EncodedAnnotation]
    group_classes: dict[str, _ClassTable]
    skipped_annotations: dict[str, list[str]]
    category_ids: dict[str, int]

    def get_image_annotation(
        self, image: ImageSource
    ) -> tuple[np.ndarray | None, AnnotationType | None, InstanceAnnotation | None]:
        """Return the seeds (H, W), the annotation type and the instance annotation of `image`."""
        annotation = self.class_annotations.get(image.name)
        instances = annotation.to_instance_annotation(self.group_classes[image.group]) if annotation else None
        if seeds := self.seed_annotations.get(image.name):
            return seeds.encoded_seeds.to_array(), seeds.annotation_type, instances
        if annotation and annotation.boxes:
            return None, "boxes", instances
        return None, None, instances


@dataclass(frozen=True, eq=False, kw_only=True)
class _StoredImageSource(ImageSource):
    """An image whose pixels are in the store: an array, a video frame or an uploaded file."""

    pixel_loader: Callable[[], np.ndarray]

    def read_pixels(self) -> np.ndarray:
        """Load the pixels from the store."""
        return self.pixel_loader()


def read_input_annotations(
    images: Sequence[ImageSource], options: Options, excluded_paths: frozenset[str]
) -> InputAnnotations:
    """Read all annotations of a run. This precedes any computation, so that an invalid one fails early.

    Parameters
    ----------
    images : sequence of ImageSource
        The images to match the annotations to.
    options : Options
        The annotation sources, and the options for reading them.
    excluded_paths : frozenset of str
        Canonical paths of files to ignore.

    Returns
    -------
    InputAnnotations
        The annotations, with class IDs assigned.
    """
    seeds: dict[str, SeedAnnotation] = {}
    annotations: dict[str, _EncodedAnnotation] = {}
    skip_logs = defaultdict[str, SkippedAnnotationLog](SkippedAnnotationLog)
    if options.scribbles is not None:
        from cosegment.storage.annotations.reader import read_scribbles

        scribble_seeds = read_scribbles(
            options.scribbles,
            images,
            options.scribble_colors,
            excluded_paths=excluded_paths,
            skip_log=skip_logs["scribbles"],
        )
        overlay_seeds(seeds, scribble_seeds, "scribbles")
    for option, source in ("masks", options.masks), ("boxes", options.boxes):
        if source is None:
            continue
        from cosegment.storage.annotations.reader import read_annotations

        as_boxes = option == "boxes"
        for name, annotation in read_annotations(
            source,
            images,
            options.label,
            merge_classes=options.resolve_class_merges(),
            as_boxes=as_boxes,
            empty_masks="absent" if as_boxes else options.empty_masks,
            excluded_paths=excluded_paths,
            skip_log=skip_logs[option],
        ):
            if name in annotations:
                skip_logs[option].add(f"the boxes of {name}", "their photo has a mask")
                continue
            annotations[name] = _EncodedAnnotation.from_annotation(annotation)
            if annotation.annotation_type != "boxes":
                overlay_seeds(seeds, [(name, annotation.seeds)], annotation.annotation_type)

    skipped_annotations: dict[str, list[str]] = {}
    for skip_log in skip_logs.values():
        for reason, names in skip_log.names_by_reason.items():
            skipped_annotations.setdefault(reason, []).extend(names)
    group_categories = _collect_group_categories(images, annotations, options.objects or 1)
    group_classes = assign_class_ids(group_categories)
    category_ids = assign_category_ids(group_categories, group_classes)
    return InputAnnotations(seeds, annotations, group_classes, skipped_annotations, category_ids)


def _collect_group_categories(
    images: Sequence[ImageSource], annotations: Mapping[str, _EncodedAnnotation], discovered_class_count: int
) -> dict[str, set[Category]]:
    """Return the categories of each group: its annotated ones, and placeholders for discovered classes."""
    placeholders = [UNNAMED_CATEGORY]
    if discovered_class_count > 1:
        placeholders = [
            Category(f"object {class_id}", class_id) for class_id in range(1, discovered_class_count + 1)
        ]
    categories = {image.group: set(placeholders) for image in images}
    for image in images:
        if image.name in annotations:
            categories[image.group].update(annotations[image.name].categories.values())
    return categories


def get_image_source(job: Job, entry: JobEntry, image_key: str | None = None) -> ImageSource:
    """Return an image of a job as a source that annotations can be aligned to.

    Parameters
    ----------
    job : Job
        The job, which provides the store.
    entry : JobEntry
        The image's entry in `job`.
    image_key : str, optional
        Store key of the working image. It provides the size, so the source file need not exist.

    Returns
    -------
    ImageSource
        The image, which is decoded on demand.
    """
    if entry.is_stored:
        return _StoredImageSource(
            entry.name,
            np.empty(0),
            entry.group,
            pixel_loader=lambda: load_original_pixels(job.store_url, entry),
        )
    file = File.from_path(entry.source_path)
    if image_key:
        shape = load_original_size(job.store_url, image_key)
        return SizedImageSource(entry.name, file, entry.group, entry.source_path, shape=shape)
    return ImageSource(entry.name, file, entry.group, entry.source_path)


def overlay_seeds(
    annotations: dict[str, SeedAnnotation],
    named_seeds: Iterable[tuple[str, np.ndarray]],
    annotation_type: AnnotationType,
) -> None:
    """Merge seeds (H, W) into `annotations` in place, overriding them wherever the seeds are not UNKNOWN.

    Scribbles that leave no pixel unknown, as those with an embedded mask do, get the type "mended".
    """
    for name, seeds in named_seeds:
        if (seeds == UNKNOWN).all():
            continue
        existing = annotations.get(name)
        if existing:
            seeds = np.where(seeds == UNKNOWN, existing.encoded_seeds.to_array(), seeds)
        merged_type = annotation_type
        if annotation_type == "mask" or (existing and existing.annotation_type == "mask"):
            merged_type = "mask"
        elif seeds.all():
            merged_type = "mended"
        annotations[name] = SeedAnnotation(RunLengthArray.from_array(seeds), merged_type)
