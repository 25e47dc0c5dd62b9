"""Tests of image decoding and encoding."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from cosegment.core.errors import CosegmentError
from cosegment.storage.images.codecs import (
    apply_orientation_to_size,
    compute_reduced_size,
    convert_to_array,
    decode_image,
    encode_image,
    read_header,
)
from cosegment.storage.images.source import ImageSource

pillow_heif.register_heif_opener()


def encode_with_pillow(image, format, **options):
    stream = io.BytesIO()
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image.save(stream, format, **options)
    return stream.getvalue()


def compute_mean_absolute_error(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("max_size", [None, 50])
@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "L", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (40, 30))]}),
        ("PNG", "RGBA", {}),
        ("PNG", "LA", {}),
        ("PNG", "P", {}),
        ("WEBP", "RGB", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("TIFF", "RGB", {"compression": "jpeg"}),
        ("TIFF", "YCbCr", {"compression": "jpeg"}),
        ("TIFF", "YCbCr", {}),
        ("TIFF", "P", {}),
        ("TIFF", "LA", {"compression": "packbits"}),
        ("HEIF", "RGB", {}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "LAB", {}),
        ("BMP", "RGB", {}),
        ("GIF", "P", {}),
        ("AVIF", "RGB", {}),
        ("PPM", "RGB", {}),
        ("JPEG2000", "RGB", {}),
    ],
)
def test_decode_image_is_consistent_across_formats_and_modes(rgb_image, format, mode, options, max_size):
    reference = Image.fromarray(rgb_image).convert("L" if mode in ("L", "LA") else "RGB")
    image = reference.quantize() if mode == "P" else reference.convert(mode)
    decoded = decode_image(encode_with_pillow(image, format, **options), "a", max_size)
    assert decoded.full_size == (120, 160)
    assert (
        compute_mean_absolute_error(
            decoded.pixels, decode_image(encode_with_pillow(reference, "PNG"), "a", max_size).pixels
        )
        < 6
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(rgb_image, format, orientation):
    stored = Image.fromarray(rgb_image)
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    data = encode_with_pillow(rgb_image, format, exif=stored.getexif().tobytes())
    oriented = ImageOps.exif_transpose(stored)
    assert apply_orientation_to_size(*read_header(io.BytesIO(data), "a")) == (oriented.height, oriented.width)
    assert compute_mean_absolute_error(decode_image(data, "a").pixels, np.asarray(oriented)) < 6
    thumbnail = oriented.resize((oriented.width // 4, oriented.height // 4))
    assert compute_mean_absolute_error(decode_image(data, "a", 40).pixels, np.asarray(thumbnail)) < 6


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_transparent_pixels_are_composited_on_white(rgb_image, mask, format):
    rgba = np.dstack([rgb_image, mask * np.uint8(255)])
    decoded = decode_image(encode_with_pillow(rgba, format), "a")
    pixels = decoded.pixels
    assert (decoded.rgba == rgba).all()
    assert (pixels[mask] == rgb_image[mask]).all()
    assert (pixels[~mask] == 255).all()


def test_icc_profile_is_applied(rgb_image):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    bgr_profile = profile.replace(b"rXYZ", b"tmp_").replace(b"bXYZ", b"rXYZ").replace(b"tmp_", b"bXYZ")
    data = encode_with_pillow(rgb_image[..., ::-1], "PNG", icc_profile=bgr_profile)
    assert compute_mean_absolute_error(decode_image(data, "a").pixels, rgb_image) < 1


def test_corrupt_profile_and_exif_are_ignored(rgb_image):
    data = encode_with_pillow(rgb_image, "PNG", icc_profile=b"nonsense" * 30, exif=b"Exif\0\0nonsense")
    assert (decode_image(data, "a").pixels == rgb_image).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
def test_truncated_file_error_names_file(rgb_image, format, fraction):
    data = encode_with_pillow(rgb_image, format)
    with pytest.raises(CosegmentError, match=r"cut\.img"):
        decode_image(data[: int(len(data) * fraction)], "cut.img", 64)


@pytest.mark.parametrize("edge_length", [15_000, 100_000])
def test_oversized_image_is_rejected_from_header(rgb_image, edge_length):
    data = encode_with_pillow(rgb_image, "PNG")
    header = b"IHDR" + struct.pack(">II", edge_length, edge_length) + data[24:29]
    with pytest.raises(CosegmentError, match=r"huge\.png.*210 megapixels"):
        decode_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], "huge.png")


def test_reduced_size_is_never_zero_or_enlarged():
    assert compute_reduced_size((10, 30_000), 512) == (1, 512)
    assert compute_reduced_size((16, 16), 512) == (16, 16)


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array / 255,
        lambda array: array.astype(np.float32),
        lambda array: array.astype(np.int64),
        lambda array: array.astype(np.uint16) * 257,
        lambda array: np.dstack([array, np.full(array.shape[:2], 255, np.uint8)]),
        lambda array: np.dstack([array / 255, np.ones(array.shape[:2])]),
        np.asfortranarray,
    ],
)
def test_array_of_any_dtype_decodes_to_same_pixels(rgb_image, convert):
    assert (ImageSource("a", convert(rgb_image)).read_pixels() == rgb_image).all()


@pytest.mark.parametrize(
    "array",
    [np.zeros((3, 40, 40)), np.zeros(9), np.zeros((0, 4))],
)
def test_array_with_invalid_shape_is_rejected(array):
    with pytest.raises(CosegmentError, match="invalid"):
        ImageSource("invalid", array).read_pixels()


def test_camera_files_decode_with_correct_orientation(shared_data):
    def decode_file(path):
        return decode_image((shared_data / "formats" / path).read_bytes(), path, 200)

    reference = decode_file("exif_orientation/Landscape_1.jpg").pixels
    for orientation in (3, 5, 6):
        assert (
            compute_mean_absolute_error(
                decode_file(f"exif_orientation/Landscape_{orientation}.jpg").pixels, reference
            )
            < 3
        )
    assert decode_file("pillow_heif/arrow.heic").full_size == (4032, 3024)
    assert decode_file("pillow_heif/L_16__128x128.png").pixels.std() > 30


@pytest.mark.parametrize("size", [(1, 1), (1, 3), (3, 1), (130, 4), (200, 300)])
@pytest.mark.parametrize(
    ("channels", "dtype"), [((), np.uint8), ((), np.uint16), ((3,), np.uint8), ((4,), np.uint8)]
)
def test_png_round_trip_is_exact_for_any_memory_layout(size, channels, dtype):
    noise = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (*size, *channels), dtype)
    for pixels in noise, noise[::-1, ::-1], noise.swapaxes(0, 1):
        assert np.array_equal(convert_to_array(Image.open(io.BytesIO(encode_image(pixels)))), pixels)


@pytest.mark.parametrize("size", [(1, 1), (1, 3), (3, 1), (130, 4), (200, 300)])
def test_jpeg_encoding_matches_pillow(size):
    noise = np.random.default_rng(0).integers(0, 255, (*size, 3), np.uint8)
    for pixels in noise, noise[::-1, ::-1], noise.swapaxes(0, 1):
        actual = encode_image(pixels, "JPEG")
        expected = encode_with_pillow(pixels, "JPEG", quality=95)
        assert np.array_equal(decode_image(actual, "").pixels, decode_image(expected, "").pixels)
