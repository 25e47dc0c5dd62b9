"""Discovery of annotations in directories, files, sequences and mappings, and of the images they match."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations import roboflow, voc
from cosegment.storage.annotations.class_names import CLASS_NAME_FILES, ClassNameTable, read_class_name_table
from cosegment.storage.annotations.coco import (
    CocoAnnotation,
    has_coco_shapes,
    is_coco_document,
    parse_coco_document,
)
from cosegment.storage.annotations.labelme import (
    LabelMeAnnotation,
    is_labelme_document,
    parse_labelme_document,
)
from cosegment.storage.annotations.name_matching import ImageMatch, ImageNameIndex
from cosegment.storage.annotations.parsing import load_json
from cosegment.storage.annotations.raster import RasterSource
from cosegment.storage.annotations.skip_log import SkippedAnnotationLog
from cosegment.storage.annotations.voc_xml import VocAnnotation, parse_voc_xml
from cosegment.storage.annotations.yolo import YoloAnnotation, YoloDirectory, parse_yolo_lines
from cosegment.storage.annotations.yolo_config import find_yolo_config
from cosegment.storage.filesystem.files import File, TextEncodingError, walk_files
from cosegment.storage.images.file_types import is_image_file, list_stack_pages
from cosegment.storage.images.source import ImageSource, format_frame_name, normalize_filename
from cosegment.storage.images.tiff import TiffPageRef

# Plain unions rather than `type` aliases, because they are passed to isinstance.
ObjectListAnnotation = VocAnnotation | YoloAnnotation
VectorAnnotation = CocoAnnotation | LabelMeAnnotation | ObjectListAnnotation

CLASS_NAME_SEARCH_DEPTH = 2  # The directory of a mask file that is passed by itself, and its parent.

# An export has several directories with one file per image. The first key that is present is read, and
# its siblings with these prefixes are skipped.
_SUPERSEDED_PREFIXES = {
    "segmentationclasspng": ("segmentation", "jpegimages"),
    "segmentationclass": ("segmentation", "jpegimages"),
    "classes": ("instances",),
    "labels": ("images",),
}
# The directory of instance maps that accompanies each directory of class maps.
_INSTANCE_DIRECTORIES = {
    "segmentationclasspng": "segmentationobjectpng",
    "segmentationclass": "segmentationobject",
    "classes": "instances",
}


@dataclass(frozen=True)
class AnnotationCandidate:
    """An annotation that has been located but not rasterized.

    Attributes
    ----------
    display_path : str
        Location for messages.
    content : RasterSource or VectorAnnotation
        An image, or parsed shapes.
    match : ImageMatch
        The images that it annotates.
    page : TiffPageRef or None
        Its page, if `content` is a TIFF stack.
    class_name_table : ClassNameTable
        Names for the values of a mask image.
    instance_file : File or None
        The instance map that accompanies a class map.
    roboflow_export : RoboflowExport or None
        The export that contains it, if it annotates Roboflow's copy of an input image.
    """

    display_path: str
    content: RasterSource | VectorAnnotation
    match: ImageMatch
    page: TiffPageRef | None = None
    class_name_table: ClassNameTable = field(default_factory=ClassNameTable)
    instance_file: File | None = None
    roboflow_export: roboflow.RoboflowExport | None = None


class AnnotationFinder:
    """Locate annotations and match them to images.

    Parameters
    ----------
    images : sequence of ImageSource
        The input images.
    skip_log : SkippedAnnotationLog
        Receives the files that are not used.
    include_all_splits : bool
        Read all of a PASCAL VOC data set rather than its training split.
    excluded_paths : frozenset of str
        Canonical paths that are not searched.
    as_boxes : bool, default=False
        Search for boxes, and ignore the image files in a directory.
    """

    def __init__(
        self,
        images: Sequence[ImageSource],
        skip_log: SkippedAnnotationLog,
        include_all_splits: bool,
        excluded_paths: frozenset[str],
        as_boxes: bool = False,
    ) -> None:
        self._images = images
        self._index = ImageNameIndex(images)
        self._skip_log = skip_log
        self._include_all_splits = include_all_splits
        self._excluded_paths = excluded_paths
        self._as_boxes = as_boxes
        # Keyed by the directory and the file names that were searched for.
        self._metadata_cache: dict[tuple[str, tuple[str, ...]], Any] = {}
        self._yolo_directories: dict[str, YoloDirectory] = {}

    def iter_candidates(self, source: Any) -> Iterator[AnnotationCandidate]:
        """Yield the annotations in a path, a mapping from image names or indices, or a sequence."""
        if isinstance(source, str | os.PathLike):
            root = File.from_path(source)
            if root.is_directory():
                yield from self._iter_directory(root)
            else:
                root.check_exists()
                yield from self._match_files([root])
        elif isinstance(source, Mapping):
            yield from self._iter_mapping(source)
        else:
            yield from self._iter_sequence(source)

    def _iter_mapping(self, source: Mapping[Any, Any]) -> Iterator[AnnotationCandidate]:
        """Yield annotations that are keyed by image name or index."""
        for key, value in source.items():
            if key in range(len(self._images)):
                match = ImageMatch((self._images[key],))
            else:
                match = self._index.find_match(str(key), is_image_path=True)
            if not match.images:
                raise CosegmentError(f"There is an annotation for {key!r}, but no image of that name.")
            yield from self._iter_assigned(value, match)

    def _iter_sequence(self, source: Any) -> Iterator[AnnotationCandidate]:
        """Yield the annotations in a list of paths, or in a sequence with one item per image."""
        image_count = len(self._images)
        is_single = isinstance(source, Image.Image) or (image_count == 1 and getattr(source, "ndim", 0) > 1)
        values = [source] if is_single else list(source)
        if all(isinstance(value, str | os.PathLike) for value in values):
            yield from self._match_files([File.from_path(value) for value in values])
        elif len(values) == image_count:
            for image, value in zip(self._images, values, strict=True):
                yield from self._iter_assigned(value, ImageMatch((image,)))
        else:
            raise CosegmentError(
                f"There are {len(values)} annotations for {image_count} images. "
                "Pass None for an image without one, or a mapping from image names."
            )

    def _match_files(self, files: list[File]) -> list[AnnotationCandidate]:
        """Match `files` by name, or by index if no name matches and there is one annotation per image."""
        candidates = [candidate for file in files for candidate in self._iter_file(file, file.display_path)]
        if len(candidates) != len(self._images) or any(candidate.match.images for candidate in candidates):
            return candidates
        return [
            replace(candidate, match=ImageMatch((image,)))
            for candidate, image in zip(candidates, self._images, strict=True)
        ]

    def _iter_assigned(self, value: Any, match: ImageMatch) -> Iterator[AnnotationCandidate]:
        """Yield the annotation that the user assigned to an image. A COCO file must also list that image."""
        if isinstance(value, str | os.PathLike):
            for candidate in self._iter_file(File.from_path(value), None):
                if (
                    not isinstance(candidate.content, CocoAnnotation)
                    or candidate.match.images == match.images
                ):
                    yield replace(candidate, match=match)
        elif value is not None:
            content = value if isinstance(value, Image.Image) else np.asarray(value)
            yield AnnotationCandidate(f"the label of {match.images[0].name}", content, match)

    def _iter_directory(self, directory: File) -> Iterator[AnnotationCandidate]:
        """Yield the annotations in `directory` and its subdirectories."""
        voc_root = voc.find_voc_root(directory)
        training_ids = voc.read_training_ids(voc_root) if voc_root and not self._include_all_splits else None
        files = self._list_files(directory, voc_root)
        image_paths = {
            image.file_or_array.display_path
            for image in self._images
            if isinstance(image.file_or_array, File)
        }
        for path, file, instance_file in self._drop_superseded_files(files, voc_root or directory):
            if file.display_path in image_paths or normalize_filename(file.name) in CLASS_NAME_FILES:
                continue
            if voc_root and path.is_relative_to(voc.CLASS_MAP_DIRECTORY):
                path = path.relative_to(voc.CLASS_MAP_DIRECTORY)
            suffix = _get_suffix(file)
            if training_ids is not None and not {path.stem, str(path.with_suffix(""))} & training_ids:
                self._skip_log.add(file.display_path, "it is not in the training split")
            elif suffix == ".json":
                yield from self._iter_json_file(file, str(path), is_required=False)
            elif suffix == ".xml" or (suffix == ".txt" and self._index.has_match(str(path))):
                yield from self._iter_object_list_file(file, str(path), len(path.parts), is_required=False)
            elif not is_image_file(file):
                if self._index.has_match(str(path)):
                    self._skip_log.add(file.display_path, "it is neither an image nor an annotation file")
            elif not self._as_boxes:
                for candidate in self._iter_image_file(file, str(path), len(path.parts) + 1):
                    yield replace(candidate, instance_file=instance_file)

    def _list_files(self, directory: File, voc_root: File | None) -> dict[PurePosixPath, File]:
        """List files by relative path. In a PASCAL VOC data set, only annotation directories are walked."""
        if voc_root and self._as_boxes and (voc_root / voc.XML_DIRECTORY).is_directory():
            directory = voc_root / voc.XML_DIRECTORY
        elif (
            voc_root
            and not self._as_boxes
            and not (voc_root / f"{voc.CLASS_MAP_DIRECTORY}PNG").is_directory()
        ):
            return {
                name / path: file
                for name in (voc.CLASS_MAP_DIRECTORY, voc.INSTANCE_MAP_DIRECTORY)
                if (voc_root / name).is_directory()
                for path, file in walk_files(voc_root / name, self._excluded_paths)
            }
        return dict(walk_files(directory, self._excluded_paths))

    def _drop_superseded_files(
        self, files: dict[PurePosixPath, File], root: File
    ) -> list[tuple[PurePosixPath, File, File | None]]:
        """Return (path, file, instance map) for each file outside the `_SUPERSEDED_PREFIXES` directories."""
        subdirectories: defaultdict[PurePosixPath, dict[str, PurePosixPath]] = defaultdict(dict)
        for directory in {directory for path in files for directory in path.parents[:-1]}:
            subdirectories[directory.parent][normalize_filename(directory.name)] = directory
        superseded = set()
        instance_files: dict[PurePosixPath, File] = {}
        for siblings in subdirectories.values():
            preferred_name = next((name for name in _SUPERSEDED_PREFIXES if name in siblings), None)
            if preferred_name is None:
                continue
            preferred = siblings[preferred_name]
            for name, directory in sorted(siblings.items()):
                if name == preferred_name or not name.startswith(_SUPERSEDED_PREFIXES[preferred_name]):
                    continue
                superseded.add(directory)
                if name == _INSTANCE_DIRECTORIES.get(preferred_name):
                    instance_files |= {
                        preferred / path.relative_to(directory): file
                        for path, file in files.items()
                        if path.is_relative_to(directory)
                    }
                elif name != "images":
                    self._skip_log.add((root / str(directory)).display_path, f"{preferred} has the masks")
        return [
            (path, file, instance_files.get(path))
            for path, file in files.items()
            if superseded.isdisjoint(path.parents)
        ]

    def _iter_file(self, file: File, match_path: str | None) -> Iterator[AnnotationCandidate]:
        """Iterate over the annotations in a file that the user named. `match_path` is matched to images."""
        suffix = _get_suffix(file)
        if suffix == ".json":
            return self._iter_json_file(file, match_path, is_required=True)
        if suffix in (".txt", ".xml"):
            return self._iter_object_list_file(file, match_path, 1, is_required=True)
        return self._iter_image_file(file, match_path, CLASS_NAME_SEARCH_DEPTH)

    def _iter_image_file(
        self, file: File, match_path: str | None, search_depth: int
    ) -> Iterator[AnnotationCandidate]:
        """Yield an image, or each page of a stack, with class names from up to `search_depth` ancestors."""
        class_names = self._find_metadata(file, search_depth, CLASS_NAME_FILES, read_class_name_table)
        class_names = class_names or ClassNameTable()
        pages = list_stack_pages(file)
        for page_index, page in enumerate(pages):
            match = self._index.find_page_match(match_path, page_index) if match_path else ImageMatch()
            display_path = f"{file.display_path}, page {format_frame_name(page_index)}"
            yield AnnotationCandidate(display_path, file, match, page, class_names)
        if not pages:
            match = self._index.find_match(match_path) if match_path else ImageMatch()
            export = self._find_roboflow_export(file, file.name, match)
            yield AnnotationCandidate(
                file.display_path, file, match, class_name_table=class_names, roboflow_export=export
            )

    def _find_metadata[T](
        self, file: File, search_depth: int, file_names: tuple[str, ...], read_file: Callable[[File], T]
    ) -> T | None:
        """Read the nearest of `file_names` in the `search_depth` ancestor directories of `file`."""
        directory = file
        for _ in range(search_depth):
            directory = replace(directory, path=directory.path.rpartition("/")[0])
            cache_key = directory.display_path, file_names
            if cache_key not in self._metadata_cache:
                metadata_file = next(
                    (directory / name for name in file_names if (directory / name).exists()), None
                )
                self._metadata_cache[cache_key] = read_file(metadata_file) if metadata_file else None
            if metadata := self._metadata_cache[cache_key]:
                return metadata
        return None

    def _find_roboflow_export(
        self, file: File, name: str, match: ImageMatch
    ) -> roboflow.RoboflowExport | None:
        """Return the export that contains `file`, if `name` is Roboflow's name for the matched image."""
        if not (match.is_renamed and match.images and roboflow.NAME_INFIX in name):
            return None
        export = self._find_metadata(
            file, roboflow.README_SEARCH_DEPTH, roboflow.README_FILES, roboflow.read_roboflow_readme
        )
        return export or roboflow.RoboflowExport()

    def _iter_object_list_file(
        self, file: File, match_path: str | None, source_depth: int, *, is_required: bool
    ) -> Iterator[AnnotationCandidate]:
        """Yield a VOC XML or YOLO annotation. Other content is an error if `is_required`, else skipped."""
        annotation: ObjectListAnnotation | None
        if _get_suffix(file) == ".xml":
            annotation = parse_voc_xml(file)
        else:
            annotation = self._read_yolo_file(file, source_depth, is_required)
        if annotation:
            match = self._match_image(match_path, annotation.image_file_name)
            export = self._find_roboflow_export(file, file.name, match)
            yield AnnotationCandidate(file.display_path, annotation, match, roboflow_export=export)
        elif is_required:
            raise CosegmentError(f"{file.display_path}: neither YOLO text nor PASCAL VOC XML")
        else:
            self._skip_log.add(file.display_path, "it is neither YOLO's text nor PASCAL VOC's XML")

    def _read_yolo_file(self, file: File, source_depth: int, is_required: bool) -> YoloAnnotation | None:
        """Parse `file`, which is `source_depth` levels below the source. Return None if it is other text."""
        try:
            lines = parse_yolo_lines(file)
        except TextEncodingError:
            if is_required:
                raise
            return None  # A caption or a note, since numbers are valid UTF-8.
        if lines is None:
            return None
        directory = replace(file, path=posixpath.dirname(file.path))
        path = directory.display_path
        if path not in self._yolo_directories:
            config = find_yolo_config(directory, source_depth, self._skip_log)
            self._yolo_directories[path] = YoloDirectory(path, config)
        return self._yolo_directories[path].add_file(file, lines)

    def _match_image(self, match_path: str | None, image_file_name: str) -> ImageMatch:
        """Match by the annotation file's path, or else by the image file name stored in it."""
        if not match_path:
            return ImageMatch()
        match = self._index.find_match(match_path)
        return match if match.images else self._index.find_match(image_file_name, is_image_path=True)

    def _iter_json_file(
        self, file: File, match_path: str | None, *, is_required: bool
    ) -> Iterator[AnnotationCandidate]:
        """Yield LabelMe or COCO annotations. Other content is an error if `is_required`, else skipped."""
        document = load_json(file)
        if is_labelme_document(document):
            labelme = parse_labelme_document(document, file.display_path, self._skip_log)
            match = self._match_image(match_path, labelme.image_file_name)
            yield AnnotationCandidate(file.display_path, labelme, match)
        elif is_coco_document(document) and not has_coco_shapes(document):
            if is_required:
                raise CosegmentError(
                    f"{file.display_path}: 'annotations' is missing, or has neither boxes nor segmentations"
                )
            self._skip_log.add(file.display_path, "it has neither boxes nor segmentations")
        elif is_coco_document(document):
            for coco in parse_coco_document(document, file.display_path, self._skip_log):
                match = self._index.find_match(coco.image_file_name, is_image_path=True)
                export = self._find_roboflow_export(file, coco.image_file_name, match)
                display_path = f"{file.display_path} ({coco.image_file_name})"
                yield AnnotationCandidate(display_path, coco, match, roboflow_export=export)
        elif is_required:
            raise CosegmentError(
                f"{file.display_path}: neither COCO (images, annotations) nor LabelMe (shapes)"
            )
        else:
            self._skip_log.add(file.display_path, "it is neither COCO nor LabelMe")


def _get_suffix(file: File) -> str:
    """Return the lowercase extension of `file`, including the dot."""
    return PurePosixPath(file.name).suffix.lower()
