"""Reading of TIFF files, including stacks and multichannel microscopy images."""

import logging
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.storage.images.calibration import (
    RESOLUTION_TAGS,
    Dpi,
    PixelSize,
    parse_dpi_tags,
    read_tiff_calibration,
)
from cosegment.storage.images.limits import ImageSize, validate_image_size
from cosegment.storage.images.raw_image import MULTICHANNEL_MODE, RawImage

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

# This module raises an error for each problem that matters, so tifffile's log is redundant.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_TRAILING_CHANNELS = 16  # The last axis of an array is a channel axis up to this length.

_MODE_BY_PHOTOMETRIC = {2: "RGB", 3: "P", 5: "CMYK", 6: "YCbCr", 8: "LAB"}
_PHOTOMETRIC_MIN_IS_WHITE = 0
_PREMULTIPLIED_ALPHA = 1  # Value of the ExtraSamples tag.
_STRAIGHT_ALPHA = 2  # Value of the ExtraSamples tag.
_JPEG_COMPRESSIONS = 6, 7
_AUXILIARY_SUBFILE_FLAGS = 0b101  # NewSubfileType bits of a reduced-resolution image and a transparency mask.
_PREVIEW_SERIES_NAMES = "Thumbnail", "Label", "Macro"  # Auxiliary images that slide scanners add.


@dataclass(frozen=True)
class TiffPageRef:
    """Location of one image in a TIFF file. Microscopes store each channel as a separate page.

    Attributes
    ----------
    offsets : tuple of int
        Byte offsets of the image's pages, so that reading it does not scan the file.
    has_page_per_row : bool
        True if the pages are the rows of an (H, W, n_channels) array.
    """

    offsets: tuple[int, ...]
    has_page_per_row: bool = False


def is_tiff(stream: IO[bytes]) -> bool:
    """Return whether `stream` starts with a TIFF or BigTIFF signature, and rewind it."""
    signature = stream.read(4)
    stream.seek(0)
    return signature in TIFF_SIGNATURES


class TiffReader:
    """Reader of an open TIFF file. Create one with `open_tiff`."""

    def __init__(self, file: TiffFile, name: str) -> None:
        self._file = file
        self._name = name

    @property
    def is_raw_array(self) -> bool:
        """Whether tifffile or ImageJ saved an array, whose values matter more than how they are displayed."""
        file = self._file
        return file.is_shaped or file.is_imagej or file.pages.first.software == "tifffile.py"

    @property
    def is_lossy(self) -> bool:
        """Whether the first page is JPEG-compressed."""
        return self._file.pages.first.compression in _JPEG_COMPRESSIONS

    def list_pages(self) -> list[TiffPageRef]:
        """List the images in file order, without thumbnails and pyramid levels."""
        self._validate_page_chain()
        entries: list[tuple[tuple[int, ...], TiffPageRef]] = []
        for series in self._file.series:
            if series.name in _PREVIEW_SERIES_NAMES:
                continue
            # tifffile treats any half-size page as a pyramid level, so use the file's tags instead.
            levels = series.levels[:1] if self._file.is_svs else series.levels
            for level in levels:
                is_auxiliary = level.keyframe.subfiletype & _AUXILIARY_SUBFILE_FLAGS
                if not is_auxiliary and len(level.keyframe.treeindex) == 1:
                    entries.extend(self._iter_series_images(level))
        if not entries:
            return [TiffPageRef((self._file.pages.first.offset,))]
        return [page for _, page in sorted(entries, key=itemgetter(0))]

    def read_header(self, page: TiffPageRef) -> tuple[ImageSize, int]:
        """Validate the size of `page`, and return its stored (height, width) and its orientation."""
        first_page = self._read_page(page.offsets[0])
        if page.has_page_per_row:
            size = len(page.offsets), first_page.imagelength
            channel_count = first_page.imagewidth
        else:
            size = first_page.imagelength, first_page.imagewidth
            channel_count = first_page.samplesperpixel * len(page.offsets)
        validate_image_size(size, self._name, channel_count * first_page.imagedepth)
        return size, int(first_page.tags.valueof("Orientation", 1))

    def read_dpi(self) -> Dpi | None:
        """Return the resolution of the first page, or None."""
        tags = self._file.pages.first.tags
        return parse_dpi_tags({tag: tags.valueof(tag) for tag in RESOLUTION_TAGS})

    def read_pixel_size(self) -> PixelSize | None:
        """Return the pixel size in the OME, ImageJ or Aperio metadata, or None."""
        return read_tiff_calibration(self._file, self._name)

    def read_raw_image(self, page: TiffPageRef, *, invert_min_is_white: bool = True) -> RawImage:
        """Read the samples of one image.

        Parameters
        ----------
        page : TiffPageRef
            An item of `list_pages`.
        invert_min_is_white : bool, default=True
            Invert the samples if the file displays zero as white.

        Returns
        -------
        RawImage
            Samples in the file's dtype, with straight alpha.
        """
        _, orientation = self.read_header(page)
        first_page = self._read_page(page.offsets[0])
        planes = [self._decode_page(self._read_page(offset)) for offset in page.offsets]
        if page.has_page_per_row:
            values = np.stack(planes)[..., 0]
        elif len(planes) > 1:
            values = np.dstack(planes)
        else:
            values = planes[0]
        if invert_min_is_white and first_page.photometric == _PHOTOMETRIC_MIN_IS_WHITE:
            values = -values if values.dtype.kind == "f" else ~values

        mode = _MODE_BY_PHOTOMETRIC.get(first_page.photometric, "L")
        if mode == "YCbCr" and first_page.compression in _JPEG_COMPRESSIONS:
            mode = "RGB"  # The JPEG decoder has converted the samples.
        extra_samples = tuple(first_page.extrasamples)
        alpha_type = extra_samples[0] if extra_samples else None
        has_alpha = alpha_type in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)
        if len(planes) > 1 or (mode == "L" and extra_samples and not has_alpha):
            return RawImage(values, MULTICHANNEL_MODE, orientation=orientation)

        palette = None
        if mode == "P" and first_page.colormap is not None:
            palette = _convert_colormap(first_page.colormap)
        icc_profile = first_page.tags.valueof("InterColorProfile")
        image = RawImage(values, mode, palette=palette, icc_profile=icc_profile, orientation=orientation)
        if has_alpha:
            image = image.extract_alpha(values.shape[2] - len(extra_samples))
        return _unpremultiply_alpha(image) if alpha_type == _PREMULTIPLIED_ALPHA else image

    def _iter_series_images(self, series: Any) -> Iterator[tuple[tuple[int, ...], TiffPageRef]]:
        """Group the pages of a tifffile series into images, and yield each with its index in the file."""
        pages = list(series)
        shape = series.shape
        if math.prod(shape) != len(pages) * series.keyframe.size or None in pages:
            raise ValueError("some of the pages that it lists are missing")
        # tifffile writes an array with more than four channels as one page per row.
        has_page_per_row = series.axes == "QYX" and shape[2] <= MAX_TRAILING_CHANNELS < min(shape[:2])
        page_ndim = next(ndim for ndim in range(len(shape) + 1) if math.prod(shape[:ndim]) == len(pages))
        # The trailing axis of length 1 serves as the channel axis if each page is a complete image.
        page_indices = np.arange(len(pages)).reshape(*shape[:page_ndim], 1)
        if has_page_per_row:
            group_axis = 0
        elif "S" in series.axes:
            group_axis = -1
        else:
            group_axis = series.axes[:page_ndim].find("C")
        for group in np.moveaxis(page_indices, group_axis, -1).reshape(-1, page_indices.shape[group_axis]):
            offsets = tuple(pages[index].offset for index in group)
            yield pages[group[0]].treeindex, TiffPageRef(offsets, has_page_per_row)

    def _validate_page_chain(self) -> None:
        """Raise `ValueError` if the last page links past the end of the file, which tifffile only logs."""
        stream = self._file.filehandle
        tiff_format = self._file.tiff
        page_count = len(self._file.pages)
        stream.seek(self._file.pages.next_page_offset or 0)
        if not page_count or struct.unpack(tiff_format.offsetformat, stream.read(tiff_format.offsetsize))[0]:
            raise ValueError(f"the file is truncated at page {page_count}")

    def _read_page(self, offset: int) -> TiffPage:
        """Parse the tags of the page at a byte offset."""
        from tifffile import TiffPage

        self._file.filehandle.seek(offset)
        return TiffPage(self._file, 0)

    def _decode_page(self, page: TiffPage) -> np.ndarray:
        """Decode interleaved or planar samples to an (H, W, n_samples) array."""
        segment_ends = np.add(page.dataoffsets, page.databytecounts)
        # LSM files store incorrect byte counts.
        if not self._file.is_lsm and segment_ends.max() > self._file.filehandle.size:
            raise ValueError("the file is truncated")
        values = page.asarray(squeeze=False, maxworkers=1)
        if values.shape[1] > 1 or values.dtype.kind == "c":
            raise ValueError("a page contains a volume or complex numbers")
        values = np.moveaxis(values[:, 0], 0, 2).reshape(page.imagelength, page.imagewidth, -1)
        if values.dtype == np.uint8 and page.bitspersample in (2, 4) and page.colormap is None:
            return values * np.uint8(255 // (2**page.bitspersample - 1))
        return values


@contextmanager
def open_tiff(stream: IO[bytes], name: str) -> Iterator[TiffReader]:
    """Open a TIFF file. An error in the context is raised as a `CosegmentError` that starts with `name`."""
    from tifffile import TiffFile

    # An OME file may refer to other files, but each of those is read as a separate image or stack.
    with translate_decode_errors(name), TiffFile(stream, name="image.tif", _multifile=False) as file:
        yield TiffReader(file, name)


@contextmanager
def translate_decode_errors(name: str) -> Iterator[None]:
    """Raise any exception in the context as a `CosegmentError` that starts with `name`."""
    try:
        yield
    except CosegmentError:
        raise
    except Exception as error:  # Each codec has its own exception type, and a corrupt tag can cause any.
        raise CosegmentError(f"{name}: cannot be decoded: {error}") from error


def _convert_colormap(colormap: np.ndarray) -> np.ndarray:
    """Convert a (3, n_colors) TIFF color map to an (n_colors, 3) uint8 palette."""
    # The specification requires 16-bit values, but some programs write 8-bit values.
    shift = 8 if colormap.max() > 255 else 0
    return (colormap.T >> shift).astype(np.uint8)


def _unpremultiply_alpha(image: RawImage) -> RawImage:
    """Divide premultiplied colors by their alpha."""
    if image.alpha is None:
        return image
    values = image.values * (np.float32(255) / np.maximum(image.alpha, 1))[..., None]
    return replace(image, values=np.minimum(values, image.values.max()).astype(image.values.dtype))
