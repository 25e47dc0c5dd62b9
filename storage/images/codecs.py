"""Image decoding to 8-bit sRGB with EXIF orientation applied, and PNG and JPEG encoding."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import IO

import numpy as np
from imagecodecs import PNG, avif_decode, jpeg8_encode, png_encode
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from cosegment.core.errors import CosegmentError
from cosegment.storage.images.calibration import Dpi, get_image_dpi
from cosegment.storage.images.color_metadata import read_color_encoding, read_heif_metadata
from cosegment.storage.images.limits import MAX_PIXELS, ImageSize, make_too_large_error, validate_image_size
from cosegment.storage.images.png_chunks import iter_png_chunks
from cosegment.storage.images.raw_image import ChannelSelection, RawImage
from cosegment.storage.images.tiff import is_tiff, open_tiff

# Formats that Pillow decodes. TIFF is decoded by tifffile.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000")
PNG_BIT_DEPTH_OFFSET = 24  # Byte offset of the bit depth in a PNG file.
PNG_METADATA_CHUNKS = b"eXIf", b"tEXt", b"zTXt", b"iTXt"  # Text chunks may hold EXIF or XMP.
JPEG_QUALITY = 95
ROWS_PER_STRIP = 64  # A strip of this height fits in the CPU cache.
ALPHA_BACKGROUND_COLOR = (255, 255, 255)  # Viewers display transparent pixels on white.
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height.

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class DecodedImage:
    """An image in 8-bit sRGB, with its EXIF orientation applied.

    Attributes
    ----------
    pixels : ndarray of shape (h, w, 3), uint8
        The image, possibly downscaled, composited on white.
    full_size : tuple of int
        Height and width (H, W) before downscaling.
    rgba : ndarray of shape (H, W, 4), uint8, or None
        The full-size image with alpha. None if the image is opaque.
    dpi : tuple of float or None
        Horizontal and vertical resolution, if the file stores it.
    """

    pixels: np.ndarray
    full_size: ImageSize
    rgba: np.ndarray | None = None
    dpi: Dpi | None = None

    @property
    def rgb_or_rgba(self) -> np.ndarray:
        """`rgba` if the image has transparency, otherwise `pixels`."""
        return self.pixels if self.rgba is None else self.rgba


def decode_image(
    data: bytes, name: str, max_size: int | None = None, channels: ChannelSelection = ()
) -> DecodedImage:
    """Decode an image file to 8-bit sRGB.

    Parameters
    ----------
    data : bytes
        File content. The format is detected from it.
    name : str
        File name for error messages.
    max_size : int, optional
        Downscale so that the longer edge has at most this many pixels.
    channels : tuple of int, optional
        One-based indices of the channels to display as gray, or as red, green and blue.

    Returns
    -------
    DecodedImage
        The first image in the file.

    Raises
    ------
    CosegmentError
        If the file is corrupt, has an unknown format or exceeds the size limits.
    """
    stream = io.BytesIO(data)
    if is_tiff(stream):
        with open_tiff(stream, name) as tiff:
            tiff_image = tiff.read_raw_image(tiff.list_pages()[0])
            decoded = convert_to_srgb(tiff_image, name, max_size, channels)
            return _attach_dpi(decoded, tiff.read_dpi(), tiff_image.orientation)
    with open_image(stream, name) as image:
        dpi = get_image_dpi(image)
        orientation = get_exif_orientation(image)
        if encoding := read_color_encoding(image, data):
            srgb_pixels = encoding.convert_to_srgb(*_read_encoded_samples(image, data))
            decoded = _render_image(Image.fromarray(srgb_pixels), orientation, None, max_size)
        elif raw_image := read_high_bit_depth(image, data):
            return _attach_dpi(convert_to_srgb(raw_image, name, max_size, channels), dpi, orientation)
        else:
            decoded = _render_image(image, orientation, image.info.get("icc_profile"), max_size)
    if channels:
        decoded = convert_to_srgb(RawImage.from_array(decoded.rgb_or_rgba, name), name, None, channels)
    return _attach_dpi(decoded, dpi, orientation)


def convert_to_srgb(
    raw_image: RawImage, name: str, max_size: int | None = None, channels: ChannelSelection = ()
) -> DecodedImage:
    """Convert raw samples to 8-bit sRGB.

    Parameters
    ----------
    raw_image : RawImage
        Samples of any dtype.
    name : str
        Image name for error messages.
    max_size : int, optional
        Downscale so that the longer edge has at most this many pixels.
    channels : tuple of int, optional
        One-based indices of the channels to display. The ICC profile does not apply to a selection.

    Returns
    -------
    DecodedImage
        The image, without a resolution.
    """
    icc_profile = None if channels else raw_image.icc_profile
    return _render_image(raw_image.to_pil_image(name, channels), raw_image.orientation, icc_profile, max_size)


def read_high_bit_depth(image: ImageFile, data: bytes) -> RawImage | None:
    """Return the samples of an image with over 8 bits per channel, or None for any other image.

    `data` is the content of the file. OpenCV decodes color images, which Pillow would truncate to 8 bits.
    """
    if image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
    elif (image.format == "PNG" and data[PNG_BIT_DEPTH_OFFSET] == 16) or _is_16_bit_color_ppm(image):
        import cv2

        image.load()  # Raises on a corrupt file, for which OpenCV would only print a message.
        values = np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED))
        bgra_to_rgba = [2, 1, 0, 3]
        values = values[..., bgra_to_rgba[: values.shape[2]]]
    else:
        return None
    alpha = (values[..., 3] >> 8).astype(np.uint8) if values.shape[2] == 4 else None
    transparent_value = image.info.get("transparency")
    if isinstance(transparent_value, int):
        alpha = (values[..., 0] != transparent_value) * np.uint8(255)
    return replace(
        RawImage.from_array(values[..., :3], ""),
        alpha=alpha,
        icc_profile=image.info.get("icc_profile"),
        orientation=get_exif_orientation(image),
    )


def decode_grayscale(data: bytes, name: str) -> np.ndarray:
    """Decode an image file to an (H, W) uint8 array. `name` is used in error messages."""
    stream = io.BytesIO(data)
    if is_tiff(stream):
        return np.asarray(Image.fromarray(decode_image(data, name).pixels).convert("L"))
    with open_image(stream, name) as image:
        return convert_to_array(ensure_mode(image, "L"))


def read_header(stream: IO[bytes], name: str) -> tuple[ImageSize, int]:
    """Return the stored (height, width) and the EXIF orientation of an image file."""
    if is_tiff(stream):
        with open_tiff(stream, name) as tiff:
            return tiff.read_header(tiff.list_pages()[0])
    with open_image(stream, name) as image:
        return (image.height, image.width), get_exif_orientation(image)


def read_orientation(stream: IO[bytes], name: str) -> int:
    """Return the EXIF orientation of an image file. Unlike `read_header`, it rarely decodes a PNG."""
    if is_tiff(stream):
        return read_header(stream, name)[1]
    with open_image(stream, name) as image:
        # Pillow decodes a PNG in search of metadata after its pixels.
        if image.format == "PNG":
            chunk_types = {chunk_type for chunk_type, _ in iter_png_chunks(stream)}
            if chunk_types.isdisjoint(PNG_METADATA_CHUNKS):
                return 1
        return get_exif_orientation(image)


def apply_orientation_to_size(size: ImageSize, orientation: int) -> ImageSize:
    """Swap height and width if the EXIF `orientation` transposes the image."""
    return size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else size


def compute_reduced_size(size: ImageSize, max_size: int | None) -> ImageSize:
    """Scale (height, width) down so that neither exceeds `max_size`. Both remain at least 1."""
    scale = min(1, max_size / max(size)) if max_size else 1
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def encode_image(pixels: np.ndarray, format: str = "PNG", quality: int = JPEG_QUALITY) -> bytes:
    """Encode an image, favoring speed over file size.

    Parameters
    ----------
    pixels : ndarray of shape (H, W), (H, W, 3) or (H, W, 4)
        Grayscale, RGB or RGBA image.
    format : {"PNG", "JPEG"}, default="PNG"
        File format.
    quality : int, default=95
        JPEG quality.

    Returns
    -------
    bytes
        File content.
    """
    # The codecs require C-contiguous strides, even along an axis of length 1.
    pixels = pixels.ravel().reshape(pixels.shape)
    if format == "JPEG":
        return bytes(jpeg8_encode(pixels, level=quality))
    # Pillow would try every filter on every row. A mask needs none, and then decodes six times as fast.
    row_filter = PNG.FILTER.NONE if pixels.ndim == 2 else PNG.FILTER.UP
    return bytes(png_encode(pixels, level=1, filter=row_filter))


@contextmanager
def open_image(stream: IO[bytes], name: str) -> Iterator[ImageFile]:
    """Open an image with Pillow and validate its size, without decoding it.

    Parameters
    ----------
    stream : binary file object
        A file in one of `PILLOW_FORMATS`.
    name : str
        File name for error messages.

    Yields
    ------
    ImageFile
        The lazily decoded image.

    Raises
    ------
    CosegmentError
        If the image exceeds the size limits, or if opening it or decoding it in the context fails.
    """
    _load_decoders()
    try:
        image = Image.open(stream, formats=PILLOW_FORMATS)
        validate_image_size((image.height, image.width), name)
        yield image
    except CosegmentError:
        raise
    except Image.DecompressionBombError:
        raise make_too_large_error(name) from None
    except UnidentifiedImageError:
        raise CosegmentError(f"{name}: not an image in a known format, or its header is corrupt") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise CosegmentError(f"{name}: cannot be decoded: {error}") from error


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if it is missing. A corrupt EXIF block is ignored, as in viewers."""
    with suppress(SyntaxError, ValueError):
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Rotate and flip a Pillow image as the EXIF `orientation` specifies."""
    if orientation not in _TRANSPOSE_BY_ORIENTATION:
        return image
    return image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])


def apply_orientation_to_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of an (H, W, ...) array, rotated and flipped as the EXIF `orientation` specifies."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        values = values.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return values[::row_step, ::column_step]


def convert_to_array(image: Image.Image) -> np.ndarray:
    """Copy a Pillow image to a new array, one strip at a time.

    `np.asarray` copies the whole image twice, which for a large image takes as long as decoding it.
    """
    first_pixel = np.asarray(image.crop((0, 0, 1, 1)))
    pixels = np.empty((image.height, image.width, *first_pixel.shape[2:]), first_pixel.dtype)
    for top in range(0, image.height, ROWS_PER_STRIP):
        bottom = min(top + ROWS_PER_STRIP, image.height)
        pixels[top:bottom] = np.asarray(image.crop((0, top, image.width, bottom)))
    return pixels


def ensure_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert `image` to `mode`. Unlike `Image.convert`, make no copy if the mode already matches."""
    return image if image.mode == mode else image.convert(mode)


@cache
def _load_decoders() -> None:
    """Register Pillow's decoders and raise its pixel limit to `MAX_PIXELS`."""
    import pillow_heif

    Image.init()
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    # Pillow warns above MAX_IMAGE_PIXELS and raises above twice that.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def _read_encoded_samples(image: ImageFile, data: bytes) -> tuple[np.ndarray, int]:
    """Return the (H, W, n_channels) samples, with any alpha, and their bit depth.

    Pillow truncates them to 8 bits, at which HDR shows banding.
    """
    bit_depth = read_heif_metadata(data).get("bit_depth", 8) if image.format in ("HEIF", "AVIF") else 8
    if bit_depth > 8 and image.format == "AVIF":
        return np.atleast_3d(avif_decode(data, index=0)), bit_depth
    if bit_depth > 8:
        import pillow_heif

        heif = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)
        return np.atleast_3d(np.asarray(heif)), bit_depth
    if image.format == "PNG" and (raw_image := read_high_bit_depth(image, data)):
        if raw_image.alpha is None:
            return raw_image.values, 16
        return np.dstack([raw_image.values, raw_image.alpha.astype(np.uint16) << 8]), 16
    return convert_to_array(ensure_mode(image, "RGBA" if image.has_transparency_data else "RGB")), 8


def _is_16_bit_color_ppm(image: ImageFile) -> bool:
    """Return whether `image` is a color PPM file with over 8 bits per channel."""
    if image.format != "PPM":
        return False
    # Pillow passes the file's maximum value to its decoder, unless that value is 255.
    match image.tile[0].args:
        case ("RGB", int(max_value)):
            return max_value > 255
    return False


def _attach_dpi(decoded: DecodedImage, dpi: Dpi | None, orientation: int) -> DecodedImage:
    """Return `decoded` with the stored resolution, swapped if `orientation` transposes the image."""
    if dpi and orientation in TRANSPOSED_ORIENTATIONS:
        dpi = dpi[::-1]
    return replace(decoded, dpi=dpi)


def _render_image(
    image: Image.Image, orientation: int, icc_profile: bytes | None, max_size: int | None
) -> DecodedImage:
    """Composite an 8-bit image on white, downscale it, convert it to sRGB and apply its orientation."""
    full_size = apply_orientation_to_size((image.height, image.width), orientation)
    height, width = apply_orientation_to_size(compute_reduced_size(full_size, max_size), orientation)
    # JPEG can be decoded at a reduced scale, which is faster.
    draft = image.draft(None, (width, height)) if image.format in ("JPEG", "MPO") else None
    rgba: np.ndarray | None = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        image = image.convert("RGB")
        if alpha.getextrema()[0] != 255:
            colors = _apply_icc_profile(image, icc_profile)
            icc_profile = None
            rgba = np.array(apply_orientation(Image.merge("RGBA", (*colors.split(), alpha)), orientation))
            image = Image.composite(colors, Image.new("RGB", image.size, ALPHA_BACKGROUND_COLOR), alpha)
    elif image.mode not in ("L", "RGB", "CMYK", "LAB"):  # Only these modes can be resampled directly.
        image = image.convert("RGB")
    if max(height, width) != max(full_size):
        source_box = draft[1] if draft else None
        image = image.resize((width, height), Image.Resampling.BICUBIC, source_box, reducing_gap=3)
    pixels = convert_to_array(apply_orientation(_apply_icc_profile(image, icc_profile), orientation))
    return DecodedImage(pixels, full_size, rgba)


def _apply_icc_profile(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Convert `image` to sRGB, through `icc_profile` if it is usable."""
    transform = _build_srgb_transform(icc_profile, image.mode) if icc_profile else None
    return transform.apply(image) if transform else ensure_mode(image, "RGB")


@lru_cache(maxsize=8)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `icc_profile` to sRGB, or None if the profile is sRGB already.

    As in viewers, a profile that is corrupt or does not match `mode` is ignored.
    """
    with suppress(OSError, ImageCms.PyCMSError):
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if not ImageCms.getProfileDescription(source_profile).startswith("sRGB IEC61966"):
            return ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
