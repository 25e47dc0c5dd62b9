"""Tests of the conversion of high-bit-depth and multichannel images to 8 bits."""

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageCms

from cosegment.core.errors import CosegmentError
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.raw_image import parse_channels
from cosegment.storage.images.source import ImageSource


def stretch_contrast(rgb_image):
    return np.rint((rgb_image - rgb_image.min()) * (255 / np.ptp(rgb_image)))


@pytest.fixture
def color_image(rgb_image):
    return stretch_contrast(rgb_image)


@pytest.fixture
def gray_image(rgb_image):
    return stretch_contrast(rgb_image[..., 0])


@pytest.fixture
def decode_as_tiff(tmp_path):
    """A function that saves an array as TIFF and returns the decoded 8-bit image."""

    def save_and_decode(values, channels=(), **options):
        tifffile.imwrite(tmp_path / "a.tif", values, **options)
        return ImageSource("a", File.from_path(tmp_path / "a.tif"), channels=channels).decode().rgb_or_rgba

    return save_and_decode


def is_close(pixels, expected, tolerance=2):
    return np.abs(pixels - np.atleast_3d(expected)).mean() < tolerance


@pytest.mark.parametrize(
    ("dtype", "gain", "offset"),
    [("u2", 4, 0), ("u2", 16, 0), (">u2", 257, 0), ("u2", 2, 7500), ("i2", 10, -1200), ("i1", 1, -128),
     ("u4", 3, 2**31), ("i8", 1, 10**12), ("f2", 1 / 255, 0), ("f4", 1e-9, 0), ("f8", 1e-3, 300)],
)  # fmt: skip
def test_tiff_is_scaled_to_its_value_range(decode_as_tiff, color_image, gray_image, dtype, gain, offset):
    assert is_close(
        decode_as_tiff((color_image * gain + offset).astype(dtype), photometric="rgb"), color_image
    )
    assert is_close(decode_as_tiff((gray_image * gain + offset).astype(dtype)), gray_image)


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(1e-6, 1e6), st.floats(-1000, 1000))
def test_decoded_image_is_invariant_to_gain_and_offset(gain, offset):
    ramp = np.add.outer(np.arange(40), np.arange(60)) / 98
    pixels = ImageSource("a", (ramp + offset) * gain).read_pixels()[..., 0]
    assert np.abs(pixels - 255 * ramp).max() <= 1


@pytest.mark.parametrize("file", ["a.png", "a.ppm", "a.tif"])
def test_12_bit_data_in_16_bit_file_keeps_precision(tmp_path, color_image, file):
    cv2.imwrite(tmp_path / file, (color_image[..., ::-1] * 16).astype(np.uint16))
    assert is_close(ImageSource("a", File.from_path(tmp_path / file)).read_pixels(), color_image)


def test_widened_or_color_managed_image_is_not_stretched(decode_as_tiff, rgb_image):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert is_close(decode_as_tiff(rgb_image * np.uint16(100), iccprofile=profile), rgb_image / 2.57)
    assert (decode_as_tiff(rgb_image * np.uint16(257)) == rgb_image).all()


@pytest.mark.parametrize("outlier_value", [60000, 0, np.nan, np.inf, -np.inf, -3.4e38])
@pytest.mark.parametrize(
    "outlier_slices", [np.s_[7, 9], np.s_[::17, ::13], np.s_[:, 40], np.s_[5:9, 5:9], np.s_[:12]]
)
def test_display_range_ignores_outliers_and_padding(
    decode_as_tiff, gray_image, outlier_value, outlier_slices
):
    values = (gray_image * 2 + 7500).astype(np.float32)
    values[outlier_slices] = outlier_value
    is_inlier = np.ones(gray_image.shape, bool)
    is_inlier[outlier_slices] = False
    assert np.abs(decode_as_tiff(values)[..., 0] - gray_image)[is_inlier].mean() < 6


@pytest.mark.parametrize("value", [0, 7, np.nan])
def test_constant_image_decodes_to_constant(decode_as_tiff, value):
    assert np.ptp(decode_as_tiff(np.full((9, 9), value, np.float32))) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "rgb", "planarconfig": "separate"},
        {"photometric": "rgb", "planarconfig": "separate", "compression": "lzw", "tile": (32, 32)},
        {"imagej": True, "metadata": {"axes": "CYX"}},
        {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}},
    ],
)
def test_planar_channels_form_one_image(decode_as_tiff, color_image, options):
    planes = np.stack([stretch_contrast(plane) for plane in np.moveaxis(color_image, 2, 0)])
    assert is_close(decode_as_tiff((planes * 16).astype(np.uint16), **options), np.moveaxis(planes, 0, 2))


@pytest.mark.parametrize(
    ("channel_count", "is_channel_first", "options"),
    [
        (4, False, {"photometric": "rgb"}),
        (5, False, {}),
        (5, False, {"photometric": "minisblack", "planarconfig": "contig"}),
        (5, True, {"photometric": "minisblack", "planarconfig": "separate"}),
        (4, True, {"imagej": True, "metadata": {"axes": "CYX"}}),
    ],
)
def test_more_than_three_channels_require_selection(
    decode_as_tiff, gray_image, channel_count, is_channel_first, options
):
    planes = [np.roll(gray_image, 9 * index, axis=1) for index in range(channel_count)]
    scaled_planes = [plane * (index + 2) for index, plane in enumerate(planes)]
    values = np.stack(scaled_planes, axis=0 if is_channel_first else 2).astype(np.uint16)
    with pytest.raises(CosegmentError, match=rf"a\.tif: has {channel_count} channels.*channels='3,2,1'"):
        decode_as_tiff(values, **options)
    assert is_close(
        decode_as_tiff(values, (4, 1, 2), **options), np.dstack([planes[3], planes[0], planes[1]])
    )
    assert is_close(decode_as_tiff(values, (3,), **options), planes[2])
    with pytest.raises(CosegmentError, match="no channel 6"):
        decode_as_tiff(values, (6,), **options)


@pytest.mark.parametrize("alpha_type", ["unassalpha", "assocalpha"])
def test_16_bit_alpha_is_preserved(decode_as_tiff, rgb_image, mask, alpha_type):
    alpha = np.where(mask, 255, np.arange(160) // 80 * 128)
    alpha[:60] = 255
    colors = rgb_image * (alpha[..., None] / 255 if alpha_type == "assocalpha" else 1.0)
    rgba = decode_as_tiff(
        (np.dstack([colors, alpha]) * 257).astype(np.uint16), photometric="rgb", extrasamples=[alpha_type]
    )
    assert (rgba[..., 3] == alpha).all()
    assert np.abs(rgba[..., :3] - rgb_image.astype(int))[alpha > 0].max() <= 1


def test_min_is_white_tiff_is_inverted(decode_as_tiff, gray_image):
    assert is_close(
        decode_as_tiff((4095 - gray_image * 16).astype(np.uint16), photometric="miniswhite"), gray_image
    )


def test_parse_channels_accepts_one_to_three_indices():
    assert [parse_channels(value) for value in ("3, 2,1", 2, [1, 2], None)] == [(3, 2, 1), (2,), (1, 2), ()]
    for value in ("0", "1,2,3,4", "red", -1, ""):
        with pytest.raises(CosegmentError, match="channels must be"):
            parse_channels(value)
