"""Discovery and naming of input images in directories, URLs, sequences and mappings."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from natsort import natsorted
from PIL import Image, ImageOps

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations import voc
from cosegment.storage.annotations.name_matching import find_annotation_paths
from cosegment.storage.filesystem.files import File, walk_files
from cosegment.storage.images.file_types import is_image_file, list_stack_pages
from cosegment.storage.images.source import (
    ImageSource,
    format_frame_name,
    make_output_names,
    normalize_filename,
)
from cosegment.storage.images.tiff import TiffPageRef


def find_images(
    source: Any,
    *,
    groups: bool = False,
    annotation_paths: Iterable[object] = (),
    label: str | int | None = None,
) -> list[ImageSource]:
    """List the input images and give each a unique name.

    Parameters
    ----------
    source : path, URL, image, sequence or mapping
        A directory or file, or a collection of paths, arrays and Pillow images.
    groups : bool, default=False
        Treat each first-level subdirectory, or each class of a PASCAL VOC data set, as a group.
    annotation_paths : iterable, optional
        Annotation sources whose files are excluded. Items that are not paths are ignored.
    label : str or int, optional
        The only PASCAL VOC class to list when `groups` is True.

    Returns
    -------
    list of ImageSource
        In natural order for a directory, and in input order for a sequence or mapping.

    Raises
    ------
    CosegmentError
        If `source` does not exist or contains no images.
    """
    if isinstance(source, str | os.PathLike):
        root = File.from_path(source)
        if voc_root := voc.find_voc_root(root):
            if groups:
                return voc.list_voc_images(voc_root, label)
            root = voc_root / voc.IMAGE_DIRECTORY
        excluded_paths = frozenset(
            File.from_path(path).canonical_path
            for path in annotation_paths
            if isinstance(path, str | os.PathLike)
        )
        images = _list_path_images(root, excluded_paths)
    elif isinstance(source, Mapping):
        images = _list_mapping_images(source)
    elif isinstance(source, Image.Image) or (isinstance(source, np.ndarray) and _is_single_image(source)):
        images = _list_sequence_images([source])
    else:
        images = _list_sequence_images(source)
    if not images:
        raise CosegmentError("The input contains no images.")
    if groups:
        return [replace(image, group=_get_group_name(image.name)) for image in images]
    return images


def _convert_to_file_or_array(value: Any) -> File | np.ndarray:
    """Convert a path to a `File`, and a Pillow image or array-like to an array."""
    if isinstance(value, str | os.PathLike):
        return File.from_path(value)
    if isinstance(value, Image.Image):
        value = ImageOps.exif_transpose(value)
        if value.mode in ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB"):
            value = value.convert("RGBA" if value.has_transparency_data else "RGB")
    return np.asarray(value)


def _list_path_images(root: File, excluded_paths: frozenset[str]) -> list[ImageSource]:
    """List the images in the file or directory `root`, in natural order."""
    if not root.is_directory():
        root.check_exists()
        return _assign_names([(PurePosixPath(root.name), root)])
    files = {path: file for path, file in walk_files(root, excluded_paths) if is_image_file(file)}
    annotation_paths = find_annotation_paths(files) if root.canonical_path in excluded_paths else set()
    image_paths = [
        path
        for path, file in files.items()
        if path not in annotation_paths and file.canonical_path not in excluded_paths
    ]
    if not image_paths:
        raise CosegmentError(f"{root.display_path}: no images in this directory")
    image_paths = natsorted(image_paths, key=_get_sort_key)
    return _assign_names([(path, files[path]) for path in image_paths])


def _get_sort_key(path: PurePosixPath) -> tuple[str, str]:
    """Return a key that ignores case and extension, except to order otherwise equal paths."""
    return normalize_filename(str(path.with_name(path.stem))), str(path)


def _list_sequence_images(values: Iterable[Any]) -> list[ImageSource]:
    """Name files relative to their common directory, and arrays by their index."""
    sources = [_convert_to_file_or_array(value) for value in values]
    files = [source for source in sources if isinstance(source, File)]
    for file in files:
        if file.is_directory():
            raise CosegmentError(f"{file.display_path}: a directory must be passed alone, not in a list")
    paths = [_get_absolute_path(file) for file in files]
    common_directory = posixpath.commonpath([posixpath.dirname(path) for path in paths]) if paths else ""
    relative_paths = (PurePosixPath(path).relative_to(common_directory) for path in paths)
    entries = []
    for index, source in enumerate(sources):
        relative_path = next(relative_paths) if isinstance(source, File) else PurePosixPath(str(index))
        entries.append((relative_path, source))
    return _assign_names(entries)


def _get_absolute_path(file: File) -> str:
    """Return the normalized path of `file` within its file system, with one leading slash."""
    directory = posixpath.dirname(file.path).strip("/")
    return posixpath.normpath(f"/{directory}/{file.name}").replace("//", "/")


def _list_mapping_images(values: Mapping[Any, Any]) -> list[ImageSource]:
    """Name images by their keys, which must be safe to use as relative output paths."""
    for name in map(str, values):
        if {"", ".", ".."} & set(name.split("/")) or "\0" in name:
            raise CosegmentError(f"An image name must be a plain relative path; got {name!r}.")
    images = []
    for name, value in values.items():
        source = _convert_to_file_or_array(value)
        pages = list_stack_pages(source) if isinstance(source, File) else []
        for page_index, page in enumerate(pages):
            images.append(_make_image_source(f"{name}/{format_frame_name(page_index)}", source, page))
        if not pages:
            images.append(_make_image_source(str(name), source))
    return images


def _assign_names(entries: list[tuple[PurePosixPath, Any]]) -> list[ImageSource]:
    """Give each (relative path, source) a unique name. A TIFF stack is named as a directory of its pages."""
    paths = []
    contents: list[tuple[Any, TiffPageRef | None]] = []
    for path, source in entries:
        pages = list_stack_pages(source) if isinstance(source, File) else []
        for page_index, page in enumerate(pages):
            paths.append(path.with_name(path.stem) / f"{format_frame_name(page_index)}{path.suffix}")
            contents.append((source, page))
        if not pages:
            paths.append(path)
            contents.append((source, None))
    names = make_output_names(paths)
    return [
        _make_image_source(name, source, page) for name, (source, page) in zip(names, contents, strict=True)
    ]


def _make_image_source(name: str, source: File | np.ndarray, page: TiffPageRef | None = None) -> ImageSource:
    """Build an `ImageSource`. Arrays and stack pages have no source path."""
    source_path = source.display_path if isinstance(source, File) and not page else ""
    return ImageSource(name, source, source_path=source_path, page=page)


def _is_single_image(array: np.ndarray) -> bool:
    """Return whether `array` is one image rather than a stack of images."""
    return array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)


def _get_group_name(image_name: str) -> str:
    """Return the first directory in `image_name`, or "" if it has none."""
    directory, separator, _ = image_name.partition("/")
    return directory if separator else ""
