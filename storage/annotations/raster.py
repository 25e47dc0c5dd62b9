"""Reading of annotation images as their stored values, without color management or contrast scaling."""

import io
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
from PIL import Image

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.embedded_mask import EMBEDDED_MASK_KEYWORD
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.codecs import (
    apply_orientation,
    apply_orientation_to_array,
    convert_to_array,
    ensure_mode,
    get_exif_orientation,
    open_image,
    read_high_bit_depth,
)
from cosegment.storage.images.label_png import CLASS_NAMES_KEYWORD
from cosegment.storage.images.limits import MAX_IMAGE_FILE_BYTES, validate_image_size
from cosegment.storage.images.raw_image import RawImage
from cosegment.storage.images.tiff import TiffPageRef, is_tiff, open_tiff

MAX_LOSSLESS_COLORS = 16  # A WebP, AVIF or HEIF mask with more colors is assumed to be lossy.
MIN_SOFT_MASK_VALUE = -0.25  # A floating-point mask with a lower value is rejected as ambiguous.

type RasterSource = File | np.ndarray | Image.Image


@dataclass(frozen=True)
class Raster:
    """An annotation image with its EXIF orientation applied.

    Attributes
    ----------
    display_name : str
        Name for messages.
    values : ndarray of shape (H, W) or (H, W, 3)
        Integers or palette indices, or uint8 RGB colors.
    palette : ndarray of shape (256, 3), uint8, or None
        Colors, if `values` holds palette indices.
    alpha : ndarray of shape (H, W), uint8, or None
        Opacity. None if no pixel is transparent.
    is_lossy : bool
        True if compression may have added noise.
    embedded_mask : str
        The text chunk that the review page adds to a scribble file.
    class_names_json : str
        The text chunk with the class names of a class map that Cosegment wrote.
    is_boolean : bool
        True if the source is a boolean array, saved or in memory, rather than a black-and-white image.
    """

    display_name: str
    values: np.ndarray
    palette: np.ndarray | None = None
    alpha: np.ndarray | None = None
    is_lossy: bool = False
    embedded_mask: str = ""
    class_names_json: str = ""
    is_boolean: bool = False

    def to_rgb(self) -> np.ndarray:
        """Return the colors as an (H, W, 3) uint8 array."""
        if self.palette is not None:
            return self.palette[self.values]
        if self.values.ndim == 3:
            return self.values
        gray = self.values.clip(0, 255).astype(np.uint8)
        return np.repeat(gray[..., None], 3, axis=2)

    def compute_opaque_mask(self) -> np.ndarray:
        """Return where alpha exceeds half its maximum, since layers are often translucent."""
        assert self.alpha is not None
        return self.alpha > self.alpha.max() // 2


def read_raster(source: RasterSource, name: str, page: TiffPageRef | None = None) -> Raster:
    """Read an annotation image.

    Parameters
    ----------
    source : File, ndarray or PIL.Image.Image
        The image.
    name : str
        Name for messages.
    page : TiffPageRef, optional
        Page to read from a TIFF stack.

    Returns
    -------
    Raster

    Raises
    ------
    CosegmentError
        If `source` cannot be decoded, or has an unsupported shape or unsupported values.
    """
    if isinstance(source, Image.Image):
        return _convert_pil_image(source, name)
    if not isinstance(source, File):
        return _convert_array(source, name)
    if page:
        with source.open() as stream:
            return _read_tiff_raster(stream, name, page)
    data = source.read_bytes(MAX_IMAGE_FILE_BYTES)
    if is_tiff(io.BytesIO(data)):
        return _read_tiff_raster(io.BytesIO(data), name, None)
    with open_image(io.BytesIO(data), name) as image:
        raw_image = read_high_bit_depth(image, data)
        return _convert_raw_image(raw_image, name) if raw_image else _convert_pil_image(image, name)


def find_unique_values(values: np.ndarray) -> np.ndarray:
    """Return the sorted unique values. Only one value per run is sorted, which is fast for masks."""
    flat = values.ravel()
    run_values = flat[1:][flat[1:] != flat[:-1]]
    return np.unique(np.append(run_values, flat[0]))


def _read_tiff_raster(stream: IO[bytes], name: str, page: TiffPageRef | None) -> Raster:
    """Read `page`, or the first page. A bilevel image becomes 0 and 255 unless it is a saved array."""
    with open_tiff(stream, name) as tiff:
        raw_image = tiff.read_raw_image(
            page or tiff.list_pages()[0], invert_min_is_white=not tiff.is_raw_array
        )
        if raw_image.values.dtype == bool and not tiff.is_raw_array:
            raw_image = replace(raw_image, values=raw_image.values * np.uint8(255))
        return replace(_convert_raw_image(raw_image, name), is_lossy=tiff.is_lossy)


def _convert_raw_image(raw_image: RawImage, name: str) -> Raster:
    """Convert raw samples to a raster, keeping their palette and alpha."""
    orientation = raw_image.orientation
    if raw_image.mode in ("CMYK", "LAB", "YCbCr"):
        return _convert_pil_image(apply_orientation(raw_image.to_pil_image(name), orientation), name)
    raster = _convert_array(apply_orientation_to_array(raw_image.values, orientation), name)
    if raw_image.alpha is not None:
        alpha = _drop_opaque_alpha(apply_orientation_to_array(raw_image.alpha, orientation))
        raster = replace(raster, alpha=alpha)
    if raw_image.palette is None or raster.values.max() > 255:
        return raster
    return replace(raster, values=raster.values.astype(np.uint8), palette=_pad_palette(raw_image.palette))


def _pad_palette(colors: np.ndarray) -> np.ndarray:
    """Pad with black or truncate (n_colors, 3) colors to a (256, 3) uint8 palette."""
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(colors)] = colors[:256]
    return palette


def _convert_pil_image(image: Image.Image, name: str) -> Raster:
    """Convert a Pillow image to a raster, keeping the indices and text chunks of a palette image."""
    is_lossy = image.format in ("JPEG", "MPO") or (
        image.format in ("WEBP", "AVIF", "HEIF") and not image.getcolors(MAX_LOSSLESS_COLORS)
    )
    image = apply_orientation(image, get_exif_orientation(image))
    alpha = None
    if image.has_transparency_data and not image.mode.startswith("I"):
        alpha = _drop_opaque_alpha(np.asarray(image.convert("RGBA").getchannel("A")))
    if image.mode == "P":
        palette = _pad_palette(np.reshape(image.getpalette() or [], (-1, 3)))
        return Raster(
            name,
            convert_to_array(image),
            palette,
            alpha,
            embedded_mask=str(image.info.get(EMBEDDED_MASK_KEYWORD, "")),
            class_names_json=str(image.info.get(CLASS_NAMES_KEYWORD, "")),
        )
    if not image.mode.startswith(("I", "F")):
        image = ensure_mode(image, "L" if image.mode in ("1", "L", "LA") else "RGB")
    return Raster(name, _convert_to_integers(convert_to_array(image), name), alpha=alpha, is_lossy=is_lossy)


def _convert_array(array: np.ndarray, name: str) -> Raster:
    """Convert a single-channel, RGB or RGBA array to a raster."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    elif array.ndim == 3 and array.shape[0] == 1 and array.shape[2] > 4:
        array = array[0]
    has_valid_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not has_valid_shape or array.dtype.kind not in "buif":
        raise CosegmentError(
            f"{name}: an annotation must be a numeric array of shape (height, width), RGB or RGBA; "
            f"got {array.dtype} of shape {array.shape}"
        )
    validate_image_size((array.shape[0], array.shape[1]), name)
    if array.ndim == 3 and array.dtype != np.uint8 and (array[..., :1] == array[..., 1:]).all():
        array = array[..., 0]  # All channels are equal.
    if array.ndim == 2:
        return Raster(name, _convert_to_integers(array, name), is_boolean=array.dtype == bool)
    if array.dtype != np.uint8:
        max_value = float(array.max())
        white_level = next((level for level in (1, 255, 65535) if max_value <= level), max_value)
        array = np.rint(array * np.float32(255 / white_level)).astype(np.uint8)
    alpha = _drop_opaque_alpha(array[..., 3]) if array.shape[2] == 4 else None
    return Raster(name, array[..., :3], alpha=alpha)


def _convert_to_integers(values: np.ndarray, name: str) -> np.ndarray:
    """Convert to an integer dtype. Non-integer values form a soft mask, which is thresholded to 0 and 1."""
    if values.dtype.kind != "f":
        return values.astype(np.uint8) if values.dtype.kind == "b" else values
    if not np.isfinite(values).all():
        raise CosegmentError(f"{name}: the annotation contains NaN or infinite values")
    if (values == np.rint(values)).all():
        return values.astype(np.int64 if np.abs(values).max() >= 2**31 else np.int32)
    if values.min() < MIN_SOFT_MASK_VALUE:
        raise CosegmentError(
            f"{name}: the annotation has negative fractions, down to {values.min():g}; threshold it first"
        )
    threshold = 0.5 if values.max() < 2 else values.max() / 2
    return (values >= threshold).view(np.uint8)


def _drop_opaque_alpha(alpha: np.ndarray) -> np.ndarray | None:
    """Return None if every pixel of `alpha` exceeds half its maximum, and otherwise `alpha`."""
    return alpha if alpha.min() <= alpha.max() // 2 else None
