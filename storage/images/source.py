"""Lazily read input images, and the unique names of their output files."""

import posixpath
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.storage.filesystem.files import File
from cosegment.storage.images import codecs
from cosegment.storage.images.limits import MAX_IMAGE_FILE_BYTES, ImageSize
from cosegment.storage.images.raw_image import ChannelSelection, RawImage
from cosegment.storage.images.tiff import TiffPageRef, open_tiff

MAX_NAME_BYTES = 240  # File systems allow 255. The remainder is reserved for a counter and an extension.


@dataclass(frozen=True, eq=False)
class ImageSource:
    """An input image that is read on demand.

    Attributes
    ----------
    name : str
        Path of its mask relative to masks/, without ".png".
    file_or_array : File or ndarray
        The image data.
    group : str
        Name of the group with which it is segmented.
    source_path : str
        Path or URL. Empty for an array or a page of a stack.
    page : TiffPageRef or None
        Location within a TIFF stack.
    channels : tuple of int
        One-based indices of the channels that the user selected.
    stored_size : tuple of int or None
        Height and width as stored, for a video frame with non-square pixels.
    """

    name: str
    file_or_array: File | np.ndarray
    group: str = ""
    source_path: str = ""
    page: TiffPageRef | None = None
    channels: ChannelSelection = ()
    stored_size: ImageSize | None = None

    def read_bytes(self) -> bytes:
        """Return the content of the file. An array is encoded as PNG."""
        if isinstance(self.file_or_array, File):
            return self.file_or_array.read_bytes(MAX_IMAGE_FILE_BYTES)
        return codecs.encode_image(self.decode().rgb_or_rgba)

    def decode(self) -> codecs.DecodedImage:
        """Decode the image to 8-bit sRGB at full size."""
        source = self.file_or_array
        if not isinstance(source, File):
            raw_image = RawImage.from_array(source, self.name)
            return codecs.convert_to_srgb(raw_image, self.name, channels=self.channels)
        if self.page is None:
            return codecs.decode_image(self.read_bytes(), source.display_path, channels=self.channels)
        page_name = f"{source.display_path}, page {posixpath.basename(self.name)}"
        with source.open() as stream, open_tiff(stream, page_name) as tiff:
            return codecs.convert_to_srgb(tiff.read_raw_image(self.page), page_name, channels=self.channels)

    def read_pixels(self) -> np.ndarray:
        """Return the image as an (H, W, 3) uint8 array."""
        return self.decode().pixels

    def read_size(self) -> ImageSize:
        """Return the height and width after the EXIF orientation is applied."""
        return self.header[0]

    @cached_property
    def header(self) -> tuple[ImageSize, int]:
        """The oriented (height, width), and the EXIF orientation."""
        source = self.file_or_array
        if not isinstance(source, File):
            return self.read_pixels().shape[:2], 1
        with source.open() as stream:
            if self.page is None:
                size, orientation = codecs.read_header(stream, source.display_path)
            else:
                with open_tiff(stream, source.display_path) as tiff:
                    size, orientation = tiff.read_header(self.page)
        return codecs.apply_orientation_to_size(size, orientation), orientation


@dataclass(frozen=True, eq=False, kw_only=True)
class SizedImageSource(ImageSource):
    """An image of a finished run, to which annotations can be aligned even if its file is missing.

    Attributes
    ----------
    shape : tuple of int
        Height and width that the run recorded.
    """

    shape: ImageSize

    @cached_property
    def header(self) -> tuple[ImageSize, int]:
        """The recorded (height, width), and the EXIF orientation, which is 1 if the file is unreadable."""
        with suppress(CosegmentError):
            return self.shape, super().header[1]
        return self.shape, 1


def format_frame_name(index: int) -> str:
    """Return the name of a video frame or stack page, such as "00012"."""
    return f"{index:05d}"


def normalize_filename(name: str) -> str:
    """Fold case and Unicode normalization forms, as macOS and Windows do to compare file names."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def make_output_names(paths: Sequence[PurePosixPath]) -> list[str]:
    """Derive mask names that are unique on every file system.

    A name is the path without its extension. Names that would collide keep the extension, and get a
    numeric suffix if they still collide, such as paths that differ only in case.

    Parameters
    ----------
    paths : sequence of PurePosixPath
        Relative paths of the images.

    Returns
    -------
    list of str
        One name for each path. It does not depend on the order of `paths`.
    """
    full_names = [_sanitize_path(path) for path in paths]
    stems = [_sanitize_path(path.with_name(path.stem)) for path in paths]
    stem_counts = Counter(map(normalize_filename, stems))
    names = [
        stem if stem_counts[normalize_filename(stem)] == 1 else full_name
        for stem, full_name in zip(stems, full_names, strict=True)
    ]
    # A mask must not collide with a mirrored directory whose name ends in ".png" either.
    used_names = {
        normalize_filename(str(directory)).removesuffix(".png")
        for path in paths
        for directory in path.parents
        if normalize_filename(directory.suffix) == ".png"
    }
    preferred_names = set(map(normalize_filename, names))
    order = sorted(range(len(paths)), key=lambda index: (names[index] != full_names[index], paths[index]))
    for index in order:
        name = names[index]
        attempt = 1
        while normalize_filename(name) in used_names or (
            name != names[index] and normalize_filename(name) in preferred_names
        ):
            name = full_names[index] if attempt == 1 else f"{full_names[index]}-{attempt}"
            attempt += 1
        names[index] = name
        used_names.add(normalize_filename(name))
    return names


def _sanitize_path(path: PurePosixPath) -> str:
    """Make each component valid UTF-8 of at most `MAX_NAME_BYTES`, even if it has a legacy encoding."""
    valid_parts = (part.encode(errors="surrogateescape").decode(errors="replace") for part in path.parts)
    truncated_parts = (part.encode()[:MAX_NAME_BYTES].decode(errors="ignore") for part in valid_parts)
    return "/".join("_" if part in (".", "..") else part for part in truncated_parts)
