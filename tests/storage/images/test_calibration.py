"""Pixel sizes with a unit for each axis, Aperio's pixel size, and resolutions beyond JFIF's range."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from cosegment.core.run_length import RunLengthArray
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.exports.cutouts import write_cutouts
from cosegment.storage.exports.options import ExportOptions
from cosegment.storage.exports.sample import ExportSample
from cosegment.storage.images.calibration import RESOLUTION_TAGS, PixelSize
from cosegment.storage.images.codecs import DecodedImage, decode_image
from cosegment.storage.images.intensity import read_intensity_image
from cosegment.storage.output.directory import OutputDirectory
from cosegment.tasks.refinement import matting


def read_pixel_size(directory, **tiff_options):
    tifffile.imwrite(directory / "a.tif", np.zeros((6, 8), np.uint8), **tiff_options)
    return read_intensity_image(find_images(directory / "a.tif")[0]).pixel_size


@pytest.mark.parametrize(
    ("resolution", "units", "expected_size"),
    [
        ((2, 1 / 500), {"unit": "micron", "yunit": "nm"}, PixelSize(0.5, 0.5, "µm")),
        ((1 / 500, 4), {"unit": "nm", "yunit": r"\u00B5m"}, PixelSize(500, 250, "nm")),
        ((1, 1 / 20), {"unit": "nm", "yunit": r"\u212B"}, PixelSize(1, 2, "nm")),
        ((1, 1), {"unit": "mm", "yunit": "inches"}, PixelSize(1, 25.4, "mm")),
        ((2, 2), {"unit": "microns", "zunit": "nm"}, PixelSize(0.5, 0.5, "µm")),
        ((2, 2), {"unit": "arcsec"}, PixelSize(0.5, 0.5, "arcsec")),
    ],
)
def test_imagej_pixel_size_has_unit_of_x_axis(tmp_path, resolution, units, expected_size):
    assert read_pixel_size(tmp_path, imagej=True, resolution=resolution, metadata=units) == expected_size


def test_imagej_pixel_size_with_rounded_rationals_is_square(tmp_path):
    resolution = (3_076_923, 1_000_000), (1, 325)
    units = {"unit": "um", "yunit": "nm"}
    pixel_size = read_pixel_size(tmp_path, imagej=True, resolution=resolution, metadata=units)
    assert pixel_size.width == pixel_size.height == pytest.approx(0.325)


@pytest.mark.parametrize("y_unit", ["ms", "sec", "pixel"])
def test_imagej_pixel_size_with_incommensurable_units_is_uncalibrated(tmp_path, caplog, y_unit):
    units = {"unit": "um", "yunit": y_unit}
    assert read_pixel_size(tmp_path, imagej=True, resolution=(2, 2), metadata=units) == PixelSize()
    assert f"a.tif: the y unit '{y_unit}'" in caplog.text


@pytest.mark.parametrize(
    ("sizes", "units", "expected_size"),
    [
        ((0.5, 500), {"PhysicalSizeYUnit": "nm"}, PixelSize(0.5, 0.5, "µm")),
        ((500, 0.25), {"PhysicalSizeXUnit": "nm"}, PixelSize(500, 250, "nm")),
        ((2, 3), {"PhysicalSizeXUnit": "mm", "PhysicalSizeYUnit": "cm"}, PixelSize(2, 30, "mm")),
        ((2, 2), {"PhysicalSizeXUnit": "reference frame"}, PixelSize()),
    ],
)
def test_ome_pixel_size_has_unit_of_x_axis(tmp_path, sizes, units, expected_size):
    metadata = {"PhysicalSizeX": sizes[0], "PhysicalSizeY": sizes[1]} | units
    assert read_pixel_size(tmp_path, ome=True, metadata=metadata) == expected_size


@pytest.mark.parametrize(
    ("fields", "expected_size"),
    [
        ("|MPP = 0.5000", PixelSize(0.5, 0.5, "µm")),
        ("|MPP=0,25|Left = 3", PixelSize(0.25, 0.25, "µm")),
        ("|MPP = 0", PixelSize()),
        ("", PixelSize()),
    ],
)
def test_aperio_pixel_size_is_in_micrometers(tmp_path, fields, expected_size):
    description = f"Aperio Image Library v12\r\n8x6 (16x16) RAW|AppMag = 20{fields}"
    assert read_pixel_size(tmp_path, description=description, metadata=None, tile=(16, 16)) == expected_size


@pytest.mark.parametrize("file_type", ["jpeg", "png", "webp"])
@pytest.mark.parametrize("dpi", [(65_535, 65_535), (254_000, 50_800)])
def test_cutout_keeps_high_resolution(tmp_path, rgb_image, mask, file_type, dpi):
    image = DecodedImage(rgb_image, mask.shape, dpi=dpi)
    sample = ExportSample("a", RunLengthArray.from_array(mask), lambda: image)
    directory = write_cutouts(
        OutputDirectory(tmp_path), [sample], matting, ExportOptions(file_type=file_type)
    )
    [path] = directory.iterdir()
    assert decode_image(path.read_bytes(), "a").dpi == pytest.approx(dpi)


def test_jpeg_with_wrapped_jfif_resolution_uses_exif(rgb_image):
    exif = Image.Exif()
    exif.update(zip(RESOLUTION_TAGS, (101_600, 101_600, 2), strict=True))
    stream = io.BytesIO()
    Image.fromarray(rgb_image).save(stream, "JPEG", dpi=(101_600 % 2**16,) * 2, exif=exif)
    assert decode_image(stream.getvalue(), "a").dpi == (101_600, 101_600)
