"""Raw intensities and pixel size of an image, for measurements."""

import io
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from cosegment.storage.filesystem.files import File
from cosegment.storage.images.calibration import PixelSize, convert_dpi_to_pixel_size, get_image_dpi
from cosegment.storage.images.codecs import (
    TRANSPOSED_ORIENTATIONS,
    apply_orientation_to_array,
    convert_to_array,
    ensure_mode,
    get_exif_orientation,
    open_image,
    read_high_bit_depth,
)
from cosegment.storage.images.raw_image import RawImage
from cosegment.storage.images.source import ImageSource
from cosegment.storage.images.tiff import is_tiff, open_tiff


@dataclass(frozen=True)
class IntensityImage:
    """An image on which intensities and lengths are measured.

    Attributes
    ----------
    values : ndarray of shape (H, W, n_channels)
        Intensities, with the EXIF orientation applied.
    pixel_size : PixelSize
        Physical size of a pixel.
    has_raw_values : bool
        True if `values` are the file's samples, False if they come from the 8-bit sRGB image.
    """

    values: np.ndarray
    pixel_size: PixelSize = field(default_factory=PixelSize)
    has_raw_values: bool = True


def read_intensity_image(source: ImageSource) -> IntensityImage:
    """Read the stored samples and the calibration of an image file.

    Parameters
    ----------
    source : ImageSource
        A file or a page of a TIFF stack, not an array.

    Returns
    -------
    IntensityImage
        Unscaled samples without alpha. Palette indices are replaced by their colors.
    """
    file = source.file_or_array
    assert isinstance(file, File)
    with file.open() as stream:
        if is_tiff(stream):
            with open_tiff(stream, file.display_path) as tiff:
                page = source.page or tiff.list_pages()[0]
                raw_image = tiff.read_raw_image(page, invert_min_is_white=False)
                pixel_size = tiff.read_pixel_size() or convert_dpi_to_pixel_size(tiff.read_dpi())
        else:
            data = source.read_bytes()
            with open_image(io.BytesIO(data), file.display_path) as image:
                raw_image = read_high_bit_depth(image, data) or _read_8_bit_samples(image)
                pixel_size = convert_dpi_to_pixel_size(get_image_dpi(image))
    values = raw_image.values
    if raw_image.palette is not None:
        values = raw_image.palette.take(values[..., 0], axis=0, mode="clip")
    if raw_image.orientation in TRANSPOSED_ORIENTATIONS:
        pixel_size = replace(pixel_size, width=pixel_size.height, height=pixel_size.width)
    return IntensityImage(apply_orientation_to_array(values, raw_image.orientation), pixel_size)


def _read_8_bit_samples(image: Image.Image) -> RawImage:
    """Return the samples of an 8-bit image, with its palette expanded and its alpha dropped."""
    mode = {"P": "RGB", "PA": "RGB", "RGBA": "RGB", "LA": "L"}.get(image.mode, image.mode)
    values = np.atleast_3d(convert_to_array(ensure_mode(image, mode)))
    return RawImage(values, mode, orientation=get_exif_orientation(image))
