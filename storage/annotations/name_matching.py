"""Matching of annotations to images by file name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from urllib.parse import unquote

from cosegment.core.errors import CosegmentError
from cosegment.storage.images.source import ImageSource, format_frame_name, normalize_filename

_ANNOTATION_WORD = (
    r"(?:(?:cp_)?masks?|gt|ground[ _-]?truth|truth|labels?|seg|segmentation|anno|annotations?|alpha|matte"
    r"|cut-?out|scribbles?|strokes?|marks)"
)
_AFFIX_PATTERN = re.compile(rf"[ _.-]+{_ANNOTATION_WORD}$|^{_ANNOTATION_WORD}[ _.-]+")

# Directories that are named after a file type are ignored, so cow/images/1.jpg matches cow/truth/1.png.
_GENERIC_DIRECTORY_PATTERN = re.compile(
    rf"{_ANNOTATION_WORD}|(?:jpeg)?images?|imgs?|photos?|frames?|segmentationclass(?:png)?"
)

_LABEL_STUDIO_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(?:-|__)")
_ROBOFLOW_SUFFIX_PATTERN = re.compile(r"(?:_(jpe?g|png|bmp|webp|tiff?|heic|avif))?\.rf\.[0-9a-z]{20,}")
_CVAT_FRAME_PATTERN = re.compile(r"frame_(\d{6})")  # Zero-based, unlike the shorter numbers of FFmpeg.

type PathParts = tuple[str, ...]


@dataclass(frozen=True)
class ImageMatch:
    """The result of matching an annotation to images.

    Attributes
    ----------
    images : tuple of ImageSource
        Empty if nothing matches. There are several only if one file belongs to several groups.
    directory_distance : int
        Number of the annotation's directories that the image path lacks. The lowest takes precedence.
    is_renamed : bool
        True if an annotation tool changed the name. Its copy of the image then has the same name.
    """

    images: tuple[ImageSource, ...] = ()
    directory_distance: int = 0
    is_renamed: bool = False


class ImageNameIndex:
    """Index of images by every name under which an annotation may refer to them."""

    def __init__(self, images: Sequence[ImageSource]) -> None:
        self._by_name = {image.name: image for image in images}
        self._by_path: defaultdict[PathParts, list[ImageSource]] = defaultdict(list)
        self._by_path_suffix: defaultdict[PathParts, list[ImageSource]] = defaultdict(list)
        self._by_flat_name: defaultdict[str, list[ImageSource]] = defaultdict(list)
        self._by_alphanumeric_name: defaultdict[str, list[ImageSource]] = defaultdict(list)
        for image in images:
            *directories, base_name = _split_path(image.name)
            source_file = PurePosixPath(_split_path(image.source_path)[-1])
            aliases = {base_name, source_file.name, source_file.stem} - {""}
            for alias in aliases:
                path = (*directories, alias)
                self._by_path[path].append(image)
                for start in range(1, len(path)):
                    self._by_path_suffix[path[start:]].append(image)
            if "/" in image.name:  # A flat export replaces the separators with underscores.
                self._by_flat_name[normalize_filename(image.name).replace("/", "_")].append(image)
            for alias in set(map(_keep_alphanumeric, aliases)) - {""}:
                self._by_alphanumeric_name[alias].append(image)

    def find_match(self, path: str, *, is_image_path: bool = False) -> ImageMatch:
        """Find the image that an annotation belongs to.

        Directories must agree only as far as both paths have them, so a flat directory of annotations
        matches nested images, and vice versa.

        Parameters
        ----------
        path : str
            Path of the annotation file.
        is_image_path : bool, default=False
            If True, `path` is the image path that is stored in an annotation.

        Returns
        -------
        ImageMatch

        Raises
        ------
        CosegmentError
            If `path` matches several image files.
        """
        exact_name = path if is_image_path else posixpath.splitext(path)[0]
        if exact_name in self._by_name:
            return ImageMatch((self._by_name[exact_name],))
        # The literal name takes precedence over the percent-decoded name.
        file_path = _extract_file_path(path)
        for candidate_path in dict.fromkeys([file_path, unquote(file_path)]):
            *directories, base_name = _split_path(candidate_path)
            stem = posixpath.splitext(base_name)[0]
            names = [base_name, stem] if is_image_path else [stem, *_iter_stripped_stems(stem)]
            match = self._match_in_directories(directories, names, path)
            if match.images:
                return match
        if images := self._by_flat_name.get(stem):
            return _make_unique_match(images, path, len(directories))

        original_names = [original for name in names for original in _iter_original_names(name)]
        match = self._match_in_directories(directories, original_names, path)
        if match.images:
            return replace(match, is_renamed=True)
        # Tools that rename a file also replace or remove its spaces and punctuation.
        lookups = (self._by_alphanumeric_name.get(_keep_alphanumeric(name)) for name in original_names)
        images = next(filter(None, lookups), [])
        return replace(_make_unique_match(images, path, len(directories)), is_renamed=True)

    def find_page_match(self, path: str, page_index: int) -> ImageMatch:
        """Find the stack page or video frame for one page of the annotation stack at `path`."""
        *directories, base_name = _split_path(path)
        stem = posixpath.splitext(base_name)[0]
        for stack_name in (stem, *_iter_stripped_stems(stem)):
            match = self._match_in_directories(
                [*directories, stack_name], [format_frame_name(page_index)], path
            )
            if match.images:
                return match
        return ImageMatch()

    def has_match(self, path: str) -> bool:
        """Return whether the file at `path` is named after at least one image."""
        try:
            return bool(self.find_match(path).images)
        except CosegmentError:
            return True

    def _match_in_directories(self, directories: list[str], names: list[str], path: str) -> ImageMatch:
        """Look up `names` under `directories`, dropping leading directories until one matches."""
        for distance in range(len(directories) + 1):
            for name in names:
                key = (*directories[distance:], name)
                images = self._by_path.get(key)
                if not images and distance == 0:
                    images = self._by_path_suffix.get(key)
                if images:
                    return _make_unique_match(images, path, distance)
        return ImageMatch()


def find_annotation_paths(paths: Collection[PurePosixPath]) -> set[PurePosixPath]:
    """Identify the annotations in a directory that also contains the images.

    Parameters
    ----------
    paths : collection of PurePosixPath
        Relative paths of all image files.

    Returns
    -------
    set of PurePosixPath
        Paths such as a_mask.png or a.png that have a sibling a.jpg.
    """
    names = {(path.parent, normalize_filename(name)) for path in paths for name in (path.stem, path.name)}
    non_png_stems = {
        (path.parent, normalize_filename(path.stem)) for path in paths if path.suffix.lower() != ".png"
    }
    annotation_paths = set()
    for path in paths:
        stem = normalize_filename(path.stem)
        has_affix = any((path.parent, stripped) in names for stripped in _iter_stripped_stems(stem))
        if has_affix or (path.suffix.lower() == ".png" and (path.parent, stem) in non_png_stems):
            annotation_paths.add(path)
    return annotation_paths


def _make_unique_match(images: list[ImageSource], path: str, directory_distance: int) -> ImageMatch:
    """Return a match of `images`, or raise `CosegmentError` if they come from different files."""
    if len({image.source_path or image.name for image in images}) > 1:
        names = " or ".join(image.name for image in images[:3])
        raise CosegmentError(f"{path} could be the annotation of {names}. Rename it to match one of them.")
    return ImageMatch(tuple(images), directory_distance)


def _extract_file_path(url: str) -> str:
    """Drop the query of an HTTP URL, or extract PATH from Label Studio's /data/local-files/?d=PATH."""
    if url.startswith(("http://", "https://")) and "/?d=" not in url:
        return url.partition("?")[0]
    return url.rpartition("/?d=")[2]


def _iter_original_names(name: str) -> Iterator[str]:
    """Yield the names that an image may have had before CVAT, Roboflow or Label Studio renamed it."""
    if frame_match := _CVAT_FRAME_PATTERN.fullmatch(name):
        yield format_frame_name(int(frame_match[1]))
    if hash_match := _ROBOFLOW_SUFFIX_PATTERN.search(name):
        remainder = name[hash_match.end() :]
        if remainder and not remainder.startswith("."):
            return  # An affix such as "_mask" must be stripped first.
        name = name[: hash_match.start()]
        if extension := hash_match[1]:
            yield f"{name}.{extension}"
        yield name
    if _LABEL_STUDIO_PREFIX_PATTERN.match(name):
        yield _LABEL_STUDIO_PREFIX_PATTERN.sub("", name)


def _keep_alphanumeric(name: str) -> str:
    """Remove all characters other than letters and digits."""
    return "".join(filter(str.isalnum, name))


def _iter_stripped_stems(stem: str) -> Iterator[str]:
    """Yield `stem` with one more affix, such as "_mask", removed each time."""
    while (stripped := _AFFIX_PATTERN.sub("", stem, count=1)) not in (stem, ""):
        stem = stripped
        yield stem


def _split_path(path: str) -> PathParts:
    """Split a POSIX or Windows path into normalized parts, without ".", ".." and generic directories."""
    *directories, base_name = re.split(r"[/\\]", normalize_filename(path))
    specific_directories = (
        name for name in directories if name.strip(".") and not _GENERIC_DIRECTORY_PATTERN.fullmatch(name)
    )
    return *specific_directories, base_name
