"""Export alpha mattes, and foreground cutouts with optional cropping, resizing and background color."""

import io
import logging
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import putchunk
from toolz import concat

from cosegment.core.bounding_box import BoundingBox
from cosegment.core.errors import format_name_list
from cosegment.core.parallel import map_in_threads
from cosegment.storage.exports.options import ExportOptions
from cosegment.storage.exports.sample import ExportSample
from cosegment.storage.images.calibration import MAX_JFIF_DPI, RESOLUTION_TAGS, RESOLUTION_UNIT_INCH
from cosegment.storage.images.codecs import DecodedImage, convert_to_array, encode_image
from cosegment.storage.output.directory import (
    CUTOUTS_DIRECTORY,
    INSTANCE_SEPARATOR,
    SOFT_MASKS_DIRECTORY,
    OutputDirectory,
    get_relative_mask_path,
)

logger = logging.getLogger("cosegment")

# Fraction of the object's longer edge. The object then spans 91% of the image; online stores require 85%.
DEFAULT_MARGIN_FRACTION = 0.05
PNG_HEADER_BYTES = 33  # Length of the signature and the IHDR chunk.
PNG_UNIT_METER = 1  # Unit specifier in the pHYs chunk.
METERS_PER_INCH = 0.0254

_ENCODER_OPTIONS: dict[str, dict[str, object]] = {
    "jpg": {"quality": 95, "subsampling": 0},
    "webp": {"quality": 95},
}


class MattingBackend(Protocol):
    """Alpha matting functions. They are injected, because the storage layer cannot import `tasks`.

    Both take an RGB uint8 image of shape (H, W, 3) and a boolean mask of shape (H, W).
    """

    def estimate_alpha(self, image: np.ndarray, mask: np.ndarray, /) -> np.ndarray:
        """Return the alpha matte as a uint8 array of shape (H, W)."""

    def extract_foreground_rgba(self, image: np.ndarray, mask: np.ndarray, /) -> np.ndarray:
        """Return the foreground colors and the alpha matte as a uint8 array of shape (H, W, 4)."""


def write_soft_masks(
    output_directory: OutputDirectory, samples: Iterable[ExportSample], matting: MattingBackend
) -> Path:
    """Write each sample's alpha matte to `soft/` as an 8-bit PNG, and return the directory's path."""

    def encode_soft_mask(sample: ExportSample) -> tuple[str, bytes]:
        image = sample.load_image()
        alpha = matting.estimate_alpha(image.pixels, sample.mask)
        if image.rgba is not None:
            alpha = np.minimum(alpha, image.rgba[..., 3])
        return get_relative_mask_path(sample.name, SOFT_MASKS_DIRECTORY), encode_image(alpha)

    return output_directory.replace_directory(SOFT_MASKS_DIRECTORY, map_in_threads(encode_soft_mask, samples))


def write_cutouts(
    output_directory: OutputDirectory,
    samples: Iterable[ExportSample],
    matting: MattingBackend,
    options: ExportOptions,
) -> Path:
    """Write a cutout of each sample or instance to `cutouts/`, and return the directory's path."""

    def encode_cutouts(sample: ExportSample) -> list[tuple[str, bytes]]:
        image = sample.load_image()
        files = []
        for stem, mask in _iter_cutout_masks(sample, options.each_instance):
            cutout = _apply_layout(Image.fromarray(_extract_foreground(matting, image, mask)), mask, options)
            relative_path = f"{CUTOUTS_DIRECTORY}/{stem}.{options.extension}"
            files.append((relative_path, _encode_cutout(cutout, options.extension, image.dpi)))
        return files

    if options.crop or options.each_instance:
        samples = _skip_empty_samples(samples)
    files = concat(map_in_threads(encode_cutouts, samples))
    # Cutouts in other file types are still current, since a change of their masks would have removed them.
    return output_directory.replace_directory(CUTOUTS_DIRECTORY, files, f".{options.extension}")


def _skip_empty_samples(samples: Iterable[ExportSample]) -> Iterator[ExportSample]:
    """Yield the samples that have foreground, and log a warning that names the others."""
    empty_names = []
    for sample in samples:
        if sample.mask.any():
            yield sample
        else:
            empty_names.append(sample.name)
    if empty_names:
        logger.warning("No cutout of %s: the mask is empty", format_name_list(empty_names))


def _iter_cutout_masks(sample: ExportSample, per_instance: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the file stem and the boolean mask of shape (H, W) for each of a sample's cutouts."""
    if not per_instance:
        yield sample.name, sample.mask
        return
    for instance in sample.instances:
        yield f"{sample.name}{INSTANCE_SEPARATOR}{instance.instance_id}", instance.to_full_mask(sample.size)


def _extract_foreground(matting: MattingBackend, image: DecodedImage, mask: np.ndarray) -> np.ndarray:
    """Return the foreground as an RGBA array of shape (H, W, 4).

    Where the source is at least as transparent as the matte, its original RGBA value is used, because
    `image.pixels` is composited on white.
    """
    rgba = matting.extract_foreground_rgba(image.pixels, mask)
    if image.rgba is not None:
        use_source = image.rgba[..., 3] <= np.minimum(rgba[..., 3], 254)
        source_pixels = image.rgba[use_source]
        # Clear the color of fully transparent pixels.
        rgba[use_source] = source_pixels * (source_pixels[:, 3:] > 0)
    return rgba


def _apply_layout(cutout: Image.Image, mask: np.ndarray, options: ExportOptions) -> Image.Image:
    """Crop an RGBA cutout, center it on a canvas and fill its background, as `options` specify."""
    if options.crop:
        box = BoundingBox.from_mask(mask)
        margin_fraction = DEFAULT_MARGIN_FRACTION if options.margin is None else options.margin
        margin = round(margin_fraction * max(box.width, box.height))
        cutout = cutout.crop(box.expand(margin).xyxy)
    if canvas_size := options.parse_canvas_size():
        canvas_width, canvas_height = canvas_size
        scale = min(canvas_width / cutout.width, canvas_height / cutout.height)
        width, height = (max(1, round(scale * length)) for length in cutout.size)
        resized = cutout.resize((width, height), Image.Resampling.LANCZOS)
        cutout = Image.new("RGBA", canvas_size)
        cutout.paste(resized, ((canvas_width - width) // 2, (canvas_height - height) // 2))
    if background_color := options.parse_background_color():
        background = Image.new("RGB", cutout.size, background_color)
        return Image.composite(cutout.convert("RGB"), background, cutout)
    return cutout


def _encode_cutout(cutout: Image.Image, extension: str, dpi: tuple[float, float] | None) -> bytes:
    """Encode a cutout with its resolution. Other metadata is omitted, because it may include a location."""
    if extension == "png":
        png = encode_image(convert_to_array(cutout))
        return _insert_png_resolution(png, dpi) if dpi else png

    save_options = dict(_ENCODER_OPTIONS[extension])
    if dpi and (extension == "webp" or max(dpi) > MAX_JFIF_DPI):
        # WebP has no field for a resolution, and JFIF's would overflow.
        exif = Image.Exif()
        exif.update(zip(RESOLUTION_TAGS, (*dpi, RESOLUTION_UNIT_INCH), strict=True))
        save_options["exif"] = exif
    elif dpi:
        save_options["dpi"] = dpi
    stream = io.BytesIO()
    cutout.save(stream, Image.registered_extensions()[f".{extension}"], **save_options)
    return stream.getvalue()


def _insert_png_resolution(png: bytes, dpi: tuple[float, float]) -> bytes:
    """Return `png` with a pHYs chunk for the horizontal and vertical resolution `dpi`."""
    pixels_per_meter = [round(resolution / METERS_PER_INCH) for resolution in dpi]
    chunk = io.BytesIO()
    putchunk(chunk, b"pHYs", struct.pack(">IIB", *pixels_per_meter, PNG_UNIT_METER))
    return png[:PNG_HEADER_BYTES] + chunk.getvalue() + png[PNG_HEADER_BYTES:]
