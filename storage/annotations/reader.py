"""Entry points that match masks, boxes and scribbles to images and read them one at a time."""

import logging
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from cosegment.core.errors import CosegmentError, format_name_list, format_option
from cosegment.storage.annotations.alignment import FOREGROUND, align_to_image
from cosegment.storage.annotations.class_merging import ClassMerges, merge_label_map_classes
from cosegment.storage.annotations.class_names import ClassNameTable
from cosegment.storage.annotations.class_selection import (
    ClassSelection,
    format_category_list,
    make_unknown_class_error,
    select_classes,
    validate_mask_polarity,
)
from cosegment.storage.annotations.class_selector import ALL_CLASSES, ClassSelector
from cosegment.storage.annotations.coco import CocoAnnotation
from cosegment.storage.annotations.color_quantization import MAX_COMPRESSION_NOISE
from cosegment.storage.annotations.discovery import (
    AnnotationCandidate,
    AnnotationFinder,
    ObjectListAnnotation,
    VectorAnnotation,
)
from cosegment.storage.annotations.labelme import LabelMeAnnotation
from cosegment.storage.annotations.masks import MAX_CLASSES_PER_MASK, parse_mask_raster
from cosegment.storage.annotations.raster import read_raster
from cosegment.storage.annotations.scribbles import ScribbleColors, extract_scribble_seeds
from cosegment.storage.annotations.skip_log import SkippedAnnotationLog
from cosegment.storage.annotations.types import (
    UNNAMED_CATEGORY,
    WHITE,
    Annotation,
    Category,
    LabelMap,
    ShapeMode,
    unpack_rgb,
)
from cosegment.storage.annotations.yolo import YoloAnnotation
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.codecs import decode_image
from cosegment.storage.images.limits import MAX_IMAGE_FILE_BYTES
from cosegment.storage.images.source import ImageSource

logger = logging.getLogger("cosegment")

COMPARISON_THUMBNAIL_SIZE = 32  # Pixels. At this size, recompression hardly changes an image.
MAX_COPY_DIFFERENCE = 1 / 8  # Mean absolute difference of a copy's thumbnail, in standard deviations.
MIN_BOX_SIZE = 0.5  # Pixels. A narrower box covers no pixel when rounded.

type ImageAnnotationPairs = list[tuple[ImageSource, AnnotationCandidate]]
type ImageLabelMapPairs = list[tuple[ImageSource, LabelMap]]


def read_annotations(
    source: Any,
    images: Sequence[ImageSource],
    label: str | int | None = None,
    *,
    merge_classes: ClassMerges | None = None,
    is_ground_truth: bool = False,
    as_boxes: bool = False,
    empty_masks: str | None = "absent",
    excluded_paths: frozenset[str] = frozenset(),
    skip_log: SkippedAnnotationLog | None = None,
) -> Iterator[tuple[str, Annotation]]:
    """Read mask or box annotations and align them to their images.

    Parameters
    ----------
    source : path, mapping or sequence
        A directory, a file, a mapping from image names, or a sequence in the order of `images`.
    images : sequence of ImageSource
        The input images.
    label : str or int, optional
        Name, ID or color of the only class to read, or "all" to merge the classes.
    merge_classes : mapping of str to sequence of str, optional
        The source classes of each merged class. `label` selects among the merged classes.
    is_ground_truth : bool, default=False
        If True, an image that is listed without shapes has an empty mask, and all splits of a PASCAL VOC
        data set are read. Otherwise such an image is unannotated, and only the training split is read.
    as_boxes : bool, default=False
        Replace each shape with its bounding box.
    empty_masks : {"absent", "unlabelled"} or None, default="absent"
        Whether an empty mask marks a negative image or an unannotated one. None means "absent", but is
        an error if no image would remain to be segmented.
    excluded_paths : frozenset of str, optional
        Canonical paths that are not searched.
    skip_log : SkippedAnnotationLog, optional
        Receives the annotations that are not used.

    Yields
    ------
    name : str
        Name of an annotated image.
    annotation : Annotation
        Its annotation.

    Raises
    ------
    CosegmentError
        If an annotation is malformed or ambiguous, or none is usable, or none has the class `label`.
    """
    selector = ClassSelector.from_label(label)
    skip_log = skip_log or SkippedAnnotationLog()
    pairs = _match_annotations(
        source,
        images,
        skip_log,
        excluded_paths,
        ImageSource.read_size,
        is_ground_truth=is_ground_truth,
        as_boxes=as_boxes,
    )
    shape_mode: ShapeMode = "drawn"
    if is_ground_truth:
        shape_mode = "areas"
    elif as_boxes:
        shape_mode = "boxes"
    label_maps = read_label_maps(pairs, selector, skip_log, shape_mode, has_class_ids=bool(merge_classes))
    if empty_masks is None:
        _reject_ambiguous_empty_masks(label_maps, images)
    empty_names = {image.name for image, label_map in label_maps if not label_map.categories}
    if merge_classes:
        declared_categories = None if is_ground_truth else _collect_declared_categories(pairs)
        merged_label_maps = merge_label_map_classes(
            [label_map for _, label_map in label_maps], merge_classes, declared_categories
        )
        label_maps = [(image, merged) for (image, _), merged in zip(pairs, merged_label_maps, strict=True)]
    label_maps = [(image, _drop_empty_boxes(label_map, image, skip_log)) for image, label_map in label_maps]
    label_maps_by_group = defaultdict(list)
    for image, label_map in label_maps:
        label_maps_by_group[image.group].append(label_map)
    selections = {
        group: select_classes(group_label_maps, selector, group)
        for group, group_label_maps in label_maps_by_group.items()
    }

    counts_by_type: Counter[str] = Counter()
    negative_names = []
    invalid_paths = []
    has_positive_image = False
    for image, label_map in label_maps:
        if empty_masks == "unlabelled" and image.name in empty_names:
            skip_log.add(label_map.display_path, "it is empty")
            continue
        annotation = selections[image.group].build_annotation(label_map, image)
        is_positive = bool(annotation.boxes) or FOREGROUND in annotation.seeds
        if not is_positive and _has_invalid_shapes(label_map, annotation, selections[image.group]):
            skip_log.add(label_map.display_path, "none of its shapes has an area")
            invalid_paths.append(label_map.display_path)
            continue
        counts_by_type[annotation.annotation_type] += 1
        if is_positive:
            has_positive_image = True
        elif annotation.annotation_type == "mask":
            negative_names.append(image.name)
        yield image.name, annotation
    if invalid_paths and not has_positive_image:
        raise CosegmentError(f"{format_name_list(invalid_paths)}: no shape has an area within its image")
    if selector.text and not selector.selects_all and not has_positive_image:
        raise make_unknown_class_error(selector, selections.values())
    if not counts_by_type:
        raise CosegmentError(f"{_describe_source(source)}: all masks are empty")
    skip_log.log_warnings()
    if not is_ground_truth:
        _log_summary(counts_by_type, len(images), negative_names, list(selections.values()))
        if not selector.text and not merge_classes:
            _warn_of_unannotated_classes(pairs, list(selections.values()))


def read_mask_seeds(file: File, image: ImageSource) -> np.ndarray:
    """Read a mask whose background is known to be black, such as an accepted mask.

    Parameters
    ----------
    file : File
        The mask image. All of its classes are foreground.
    image : ImageSource
        The annotated image, of size (H, W).

    Returns
    -------
    ndarray of shape (H, W), uint8
        Seeds.
    """
    label_map = parse_mask_raster(read_raster(file, file.display_path), ClassNameTable(), ClassSelector())
    selection = ClassSelection(tuple(label_map.categories.values()))
    return selection.build_annotation(label_map, image).seeds


def read_scribbles(
    source: Any,
    images: Sequence[ImageSource],
    colors: str | None = None,
    *,
    excluded_paths: frozenset[str] = frozenset(),
    skip_log: SkippedAnnotationLog | None = None,
) -> Iterator[tuple[str, np.ndarray]]:
    """Read scribbles and align them to their images.

    Parameters
    ----------
    source : path, mapping or sequence
        A directory, a file, a mapping from image names, or a sequence in the order of `images`.
    images : sequence of ImageSource
        The input images.
    colors : str, optional
        Foreground and background stroke colors, separated by a comma. The default is "green,red".
    excluded_paths : frozenset of str, optional
        Canonical paths that are not searched.
    skip_log : SkippedAnnotationLog, optional
        Receives the files that are not used.

    Yields
    ------
    name : str
        Name of an image with scribbles.
    seeds : ndarray of shape (H, W), uint8
        Its seeds.

    Raises
    ------
    CosegmentError
        If a file is not a valid scribble image, or no file has strokes.
    """
    scribble_colors = ScribbleColors.parse(colors)
    skip_log = skip_log or SkippedAnnotationLog()
    pairs = _match_annotations(
        source, images, skip_log, excluded_paths, ImageSource.read_pixels, is_scribble=True
    )
    used_count = 0
    for image, candidate in pairs:
        name = candidate.display_path
        if isinstance(candidate.content, VectorAnnotation):
            raise CosegmentError(
                f"{name}: scribbles must be images. Pass annotation files as {format_option('masks')}."
            )
        seeds = extract_scribble_seeds(
            read_raster(candidate.content, name, candidate.page), image, scribble_colors
        )
        if seeds.any():
            used_count += 1
            yield image.name, align_to_image(seeds, image, name)
        else:
            skip_log.add(name, "it has no strokes")
    if not used_count:
        color_names = " or ".join(scribble_colors.names)
        raise CosegmentError(f"{_describe_source(source)}: no {color_names} strokes were found")
    skip_log.log_warnings()
    logger.info("Using scribbles for %d of the %d images.", used_count, len(images))


def read_label_maps(
    pairs: ImageAnnotationPairs,
    selector: ClassSelector,
    skip_log: SkippedAnnotationLog,
    shape_mode: ShapeMode,
    has_class_ids: bool = False,
) -> ImageLabelMapPairs:
    """Read a label map for each pair, with classes that are consistent across all files.

    If `has_class_ids`, the values of a mask image are classes however many there are.
    """
    label_maps = [
        (image, _read_label_map(candidate, image, selector, skip_log, shape_mode))
        for image, candidate in pairs
    ]
    if not selector.selects_all:
        _validate_class_name_tables(pairs, label_maps)
    known_categories = _list_known_categories(pairs, label_maps, selector)
    # In these groups, the values of all mask images are instance IDs rather than class IDs.
    instance_groups = {
        image.group
        for image, label_map in label_maps
        if _is_instance_map(label_map) and not (selector.is_pixel_value or has_class_ids)
    }
    # In these groups, all classes are merged into one, and the class IDs become instance IDs.
    merged_groups = {
        image.group for image, label_map in label_maps if selector.selects_all and _has_region_ids(label_map)
    }

    consistent_label_maps = []
    for (image, label_map), (_, candidate) in zip(label_maps, pairs, strict=True):
        is_instance_map = image.group in instance_groups and label_map.background_category is not None
        categories = {}
        for region_id, category in label_map.categories.items():
            if category.is_approximate:
                category = _resolve_approximate_category(category, known_categories)
            if is_instance_map and not (candidate.class_name_table.categories and category.name):
                category = UNNAMED_CATEGORY
            categories[region_id] = category
        has_instance_ids = (
            label_map.has_instance_ids or image.group in merged_groups or image.group in instance_groups
        )
        label_map = replace(
            label_map,
            categories=categories,
            has_instance_ids=has_instance_ids,
            is_stretched=candidate.roboflow_export is not None,
        )
        consistent_label_maps.append((image, label_map))
    return consistent_label_maps


def _read_label_map(
    candidate: AnnotationCandidate,
    image: ImageSource,
    selector: ClassSelector,
    skip_log: SkippedAnnotationLog,
    shape_mode: ShapeMode,
) -> LabelMap:
    """Read one vector annotation, or one mask image with its instance map."""
    content = candidate.content
    if candidate.roboflow_export:
        candidate.roboflow_export.validate_full_frame(image)
    if isinstance(content, VectorAnnotation):
        return content.to_label_map(image.read_size(), skip_log, shape_mode)
    if shape_mode == "boxes":
        raise CosegmentError(
            f"{candidate.display_path}: boxes must be annotation files. "
            f"Pass images as {format_option('masks')}."
        )
    raster = read_raster(content, candidate.display_path, candidate.page)
    label_map = parse_mask_raster(raster, candidate.class_name_table, selector)
    if instance_file := candidate.instance_file:
        raster = read_raster(instance_file, instance_file.display_path, candidate.page)
        instance_label_map = parse_mask_raster(raster, ClassNameTable(), ClassSelector(ALL_CLASSES))
        label_map = replace(label_map, instance_label_map=instance_label_map)
    # An array of 0 and 1 is treated as boolean, so its polarity is unambiguous.
    if label_map.border_id != 1 or isinstance(content, File):
        validate_mask_polarity(label_map, selector)
    return label_map


def _validate_class_name_tables(pairs: ImageAnnotationPairs, label_maps: ImageLabelMapPairs) -> None:
    """Raise `CosegmentError` if the values in the masks leave the numbering of a class list undecided."""
    categories_by_table = defaultdict[ClassNameTable, set[Category]](set)
    for (_, candidate), (_, label_map) in zip(pairs, label_maps, strict=True):
        if candidate.class_name_table.has_implicit_ids:
            categories_by_table[candidate.class_name_table].update(label_map.categories.values())
    for table, categories in categories_by_table.items():
        table.validate_first_id(categories)


def _collect_declared_categories(pairs: ImageAnnotationPairs) -> set[Category]:
    """Return the classes in the class lists of the annotations, whether or not any image has them."""
    categories: set[Category] = set()
    for _, candidate in pairs:
        categories.update(candidate.class_name_table.categories)
        if isinstance(candidate.content, CocoAnnotation | YoloAnnotation):
            categories.update(candidate.content.categories.values())
    return categories


def _list_known_categories(
    pairs: ImageAnnotationPairs, label_maps: ImageLabelMapPairs, selector: ClassSelector
) -> list[Category]:
    """List the classes to which an approximate color may resolve, in order of precedence."""
    tables = {candidate.class_name_table for _, candidate in pairs}
    named = {category for table in tables for category in table.categories}
    selected = (
        Category.from_class_id(selector.class_id) if selector.class_id else Category(color=selector.color)
    )
    exact = {
        category
        for _, label_map in label_maps
        for category in label_map.categories.values()
        if not category.is_approximate
    }
    return [*sorted(named, key=str), selected, *sorted(exact, key=str), Category.from_class_id(WHITE)]


def _match_annotations(
    source: Any,
    images: Sequence[ImageSource],
    skip_log: SkippedAnnotationLog,
    excluded_paths: frozenset[str],
    read_image: Callable[[ImageSource], object],
    *,
    is_ground_truth: bool = False,
    is_scribble: bool = False,
    as_boxes: bool = False,
) -> ImageAnnotationPairs:
    """Pair each annotated image with one annotation, in order. Skip images on which `read_image` fails."""
    finder = AnnotationFinder(images, skip_log, is_ground_truth, excluded_paths, as_boxes)
    candidates = list(finder.iter_candidates(source))
    # An image that a neighboring LabelMe file refers to is not a mask.
    labelme_image_paths = {
        posixpath.join(posixpath.dirname(candidate.display_path), candidate.content.image_file_name)
        for candidate in candidates
        if isinstance(candidate.content, LabelMeAnnotation)
    }
    candidates_by_image: defaultdict[str, list[AnnotationCandidate]] = defaultdict(list)
    for candidate in candidates:
        if candidate.display_path in labelme_image_paths:
            continue
        if (
            isinstance(candidate.content, VectorAnnotation)
            and not candidate.content.shapes
            and not is_ground_truth
        ):
            if isinstance(candidate.content, ObjectListAnnotation):
                skip_log.add(candidate.display_path, "it lists no objects")
            continue
        for image in candidate.match.images:
            if candidate.match.is_renamed and not is_scribble and _is_recompressed_copy(candidate, image):
                skip_log.add(candidate.display_path, "it is a copy of its photo")
            elif not _is_exact_copy(candidate, image):
                candidates_by_image[image.name].append(candidate)
        if not candidate.match.images:
            skip_log.add(candidate.display_path, "no photo has its name")
    if not candidates_by_image:
        example = f", such as {images[0].name}" if images else ""
        reasons = "".join(
            f". Not used, as {reason}: {names[0]}" for reason, names in skip_log.names_by_reason.items()
        )
        raise CosegmentError(
            f"{_describe_source(source)}: no annotation is named after an image{example}{reasons}"
        )

    pairs = []
    for image in images:
        if image.name not in candidates_by_image:
            continue
        candidate = _select_closest_annotation(candidates_by_image[image.name], image, skip_log)
        try:
            read_image(image)
        except CosegmentError as error:  # The run skips and reports an unreadable image, so do not fail here.
            skip_log.add(candidate.display_path, f"its photo cannot be read ({error})")
        else:
            pairs.append((image, candidate))
    return pairs


def _select_closest_annotation(
    candidates: list[AnnotationCandidate], image: ImageSource, skip_log: SkippedAnnotationLog
) -> AnnotationCandidate:
    """Return the candidate with the lowest directory distance, or raise `CosegmentError` if two have it."""
    best_rank = min(map(_rank_format, candidates))
    for candidate in candidates:
        if _rank_format(candidate) > best_rank:
            skip_log.add(candidate.display_path, "its photo has a label in another format")
    candidates = [candidate for candidate in candidates if _rank_format(candidate) == best_rank]
    closest, *others = sorted(candidates, key=lambda candidate: candidate.match.directory_distance)
    if others and others[0].match.directory_distance == closest.match.directory_distance:
        raise CosegmentError(
            f"The image {image.name} has two annotations: {closest.display_path} and "
            f"{others[0].display_path}. Keep one."
        )
    for candidate in others:
        skip_log.add(candidate.display_path, "its photo has a label in a nearer folder")
    return closest


def _rank_format(candidate: AnnotationCandidate) -> int:
    """Return the precedence of a format, lowest first. Exports have the others in addition to masks."""
    if isinstance(candidate.content, ObjectListAnnotation):
        return 2
    return int(isinstance(candidate.content, CocoAnnotation) and candidate.content.has_keypoints)


def _is_exact_copy(candidate: AnnotationCandidate, image: ImageSource) -> bool:
    """Return whether `candidate` has the file name and bytes of `image`. Some tools keep such copies."""
    file = candidate.content
    image_file = image.file_or_array
    if not (isinstance(file, File) and isinstance(image_file, File) and file.name == image_file.name):
        return False
    if image.page:  # Comparing two stacks once per page would be too slow.
        return False
    return image_file.exists() and file.read_bytes(MAX_IMAGE_FILE_BYTES) == image.read_bytes()


def _is_recompressed_copy(candidate: AnnotationCandidate, image: ImageSource) -> bool:
    """Return whether `candidate` looks like `image`. Tools that rename their copy may also recompress it."""
    if not isinstance(candidate.content, File):
        return False
    with suppress(CosegmentError):
        data = candidate.content.read_bytes(MAX_IMAGE_FILE_BYTES)
        decoded = decode_image(data, candidate.display_path, max_size=8 * COMPARISON_THUMBNAIL_SIZE)
        size = COMPARISON_THUMBNAIL_SIZE, COMPARISON_THUMBNAIL_SIZE
        candidate_thumbnail = cv2.resize(decoded.pixels, size, interpolation=cv2.INTER_AREA)
        image_thumbnail = cv2.resize(image.read_pixels(), size, interpolation=cv2.INTER_AREA)
        difference = cv2.absdiff(candidate_thumbnail, image_thumbnail).mean()
        return decoded.rgba is None and bool(difference < MAX_COPY_DIFFERENCE * image_thumbnail.std())
    return False


def _drop_empty_boxes(label_map: LabelMap, image: ImageSource, skip_log: SkippedAnnotationLog) -> LabelMap:
    """Drop boxes without area inside the image, which result from accidental clicks and from cropping."""
    categories = dict(label_map.categories)
    invalid_categories = set()
    for region_id in sorted(label_map.boxes.keys() & categories.keys()):
        clipped_corners = np.reshape(label_map.boxes[region_id], (2, 2)).clip(0, 1)
        extent = np.ptp(clipped_corners, axis=0) * image.read_size()[::-1]
        if extent.min() < MIN_BOX_SIZE:
            category = categories.pop(region_id)
            invalid_categories.add(category)
            skip_log.add(f"{label_map.display_path}, a box of {category}", "it has no area within its photo")
    return replace(label_map, categories=categories, invalid_categories=frozenset(invalid_categories))


def _has_invalid_shapes(label_map: LabelMap, annotation: Annotation, selection: ClassSelection) -> bool:
    """Return whether an `annotation` without foreground has shapes of a class that is not ignored.

    Their objects are in the image, so it is not a negative example.
    """
    ignored_keys = {category.key for category in selection.ignored}
    has_dropped_boxes = any(category.key not in ignored_keys for category in label_map.invalid_categories)
    return has_dropped_boxes or (label_map.has_instance_ids and bool(annotation.categories))


def _is_instance_map(label_map: LabelMap) -> bool:
    """Return whether `label_map` has too many unnamed values for them to be classes."""
    return sum(not category.name for category in label_map.categories.values()) > MAX_CLASSES_PER_MASK


def _has_region_ids(label_map: LabelMap) -> bool:
    """Return whether `label_map` holds more information than a binary mask."""
    categories = label_map.categories.values()
    return len(categories) > 1 or any(category.class_id not in (None, 1, WHITE) for category in categories)


def _resolve_approximate_category(category: Category, known_categories: list[Category]) -> Category:
    """Return the first known class within compression noise of `category`, else append and return it."""
    assert category.color is not None
    rgb = unpack_rgb(category.color)
    for known in known_categories:
        if known.color and np.abs(unpack_rgb(known.color) - rgb).max() <= MAX_COMPRESSION_NOISE:
            return known
    known_categories.append(category)
    return category


def _reject_ambiguous_empty_masks(label_maps: ImageLabelMapPairs, images: Sequence[ImageSource]) -> None:
    """Raise `CosegmentError` if every image of a group has a mask and some of those masks are empty."""
    annotated_names = {image.name for image, _ in label_maps}
    partly_annotated_groups = {image.group for image in images if image.name not in annotated_names}
    empty_paths = [
        label_map.display_path
        for image, label_map in label_maps
        if not label_map.categories and image.group not in partly_annotated_groups
    ]
    if empty_paths:
        raise CosegmentError(
            f"There is nothing to segment: every image has a mask, and {len(empty_paths)} of them "
            f"{'is' if len(empty_paths) == 1 else 'are'} empty, such as {empty_paths[0]}. Annotation tools "
            "write an empty mask for each image that is not yet annotated. Pass "
            f"{format_option('empty_masks', 'unlabelled')} to segment those images, or "
            f"{format_option('empty_masks', 'absent')} if they lack the object."
        )


def _log_summary(
    counts_by_type: Counter[str],
    image_count: int,
    negative_names: list[str],
    selections: list[ClassSelection],
) -> None:
    """Log the number of annotations of each type, the selected classes and the negative images."""
    selected = [category for selection in selections for category in selection.selected]
    ignored = [category for selection in selections for category in selection.ignored]
    for annotation_type, count in counts_by_type.items():
        plural = "masks" if annotation_type == "mask" else annotation_type
        logger.info("Using %s for %d of the %d images.", plural, count, image_count)
    if not all(selection.merged_category for selection in selections):
        logger.info("The classes are %s.", format_category_list(selected))
    if selected and ignored:
        logger.info(
            "The foreground is %s. Treated as background: %s.",
            format_category_list(selected),
            format_category_list(ignored),
        )
    if negative_names:
        logger.info(
            "According to their masks, these images lack the object: %s.", format_name_list(negative_names)
        )


def _warn_of_unannotated_classes(pairs: ImageAnnotationPairs, selections: list[ClassSelection]) -> None:
    """Warn of the classes in a class name file that no annotation has, if several classes are segmented."""
    annotated_keys = {category.key for selection in selections for category in selection.selected}
    listed = {category for _, candidate in pairs for category in candidate.class_name_table.categories}
    missing = {category for category in listed if category.class_id and category.key not in annotated_keys}
    if missing and len(annotated_keys) > 1:
        logger.warning(
            "No annotation has the listed class %s, so no mask will. Annotate two images of each.",
            format_category_list(missing),
        )


def _describe_source(source: Any) -> str:
    """Return the name of an annotation source for messages."""
    return File.from_path(source).display_path if isinstance(source, str | os.PathLike) else "The annotations"
