"""Tests of raw intensities and pixel size calibration."""

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.images.calibration import PixelSize
from cosegment.storage.images.intensity import read_intensity_image

VALUES = np.arange(6 * 8, dtype=np.uint16).reshape(6, 8) * 50


def read_intensities(path):
    return read_intensity_image(find_images(path)[0])


@pytest.mark.parametrize(
    ("options", "expected_size"),
    [
        ({"imagej": True, "resolution": (4, 2), "metadata": {"unit": "um"}}, PixelSize(0.25, 0.5, "µm")),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "pixel"}}, PixelSize()),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.3, "PhysicalSizeY": 0.3}}, PixelSize(0.3, 0.3, "µm")),
        ({"ome": True}, PixelSize()),
        ({"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}, PixelSize(0.5, 0.5, "µm")),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, PixelSize()),
        ({}, PixelSize()),
    ],
)
def test_pixel_size_has_units_only_if_calibrated(tmp_path, options, expected_size):
    tifffile.imwrite(tmp_path / "a.tif", VALUES, **options)
    intensity_image = read_intensities(tmp_path / "a.tif")
    assert intensity_image.pixel_size == expected_size
    assert np.array_equal(intensity_image.values[..., 0], VALUES)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_intensities_follow_exif_orientation(tmp_path, rgb_image, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(rgb_image).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_intensities(tmp_path / "a.png").values, find_images(tmp_path)[0].read_pixels())
