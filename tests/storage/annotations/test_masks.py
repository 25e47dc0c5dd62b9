"""Tests of mask images in various formats, bit depths and colors."""

import cv2
import numpy as np
import pytest
import tifffile
from annotation_helpers import MultipleClassesError, read_single_class_seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations import voc
from cosegment.storage.annotations.alignment import BACKGROUND, FOREGROUND, UNKNOWN
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.images.label_png import VOC_PALETTE


@pytest.fixture
def read_seeds(rgb_image):
    """A function that returns the seeds of one mask for `rgb_image`."""

    def read_mask(source, label=None):
        return dict(read_single_class_seeds([source], find_images([rgb_image]), label))["0"]

    return read_mask


def colorize_mask(mask, color):
    return mask[..., None] * np.array(color, np.uint8)


LOSSLESS_ENCODERS = {
    "255.png": lambda mask: mask * np.uint8(255),
    "1.png": lambda mask: mask.astype(np.uint8),
    "bit.png": lambda mask: mask,
    "bit.tif": lambda mask: mask,
    "gray.bmp": lambda mask: mask * np.uint8(128),
    "gray.gif": lambda mask: mask * np.uint8(255),
    "16-bit.png": lambda mask: mask * np.uint16(65535),
    "16-bit-1.png": lambda mask: mask.astype(np.uint16),
    "16-bit-255.png": lambda mask: mask * np.uint16(255),
    "int.tif": lambda mask: mask * np.int32(2**31 - 1),
    "float.tif": lambda mask: mask.astype(np.float32),
    "probability.tif": lambda mask: np.where(mask, 0.8, 0.1).astype(np.float32),
    "white.png": lambda mask: colorize_mask(mask, (255, 255, 255)),
    "float-255.tif": lambda mask: mask * np.float32(255),
    "blue.png": lambda mask: colorize_mask(mask, (0, 0, 200)),
    "opaque.png": lambda mask: colorize_mask(mask, (255, 0, 0, 0)) + np.array((0, 0, 0, 255), np.uint8),
    "layer.png": lambda mask: colorize_mask(mask, (0, 0, 0, 90)),
    "quantized.png": lambda mask: Image.fromarray(colorize_mask(mask, (255, 255, 255))).quantize(),
    "quantized-red.png": lambda mask: Image.fromarray(colorize_mask(mask, (255, 0, 0))).quantize(),
    "bare-palette.png": lambda mask: Image.fromarray(mask.astype(np.uint8)).convert("P"),
    "double.png": lambda mask: mask.repeat(2, axis=0).repeat(2, axis=1),
}


@pytest.mark.parametrize("file", LOSSLESS_ENCODERS)
def test_lossless_mask_file_is_read_exactly(read_seeds, save_file, mask, file):
    assert (
        read_seeds(save_file(file, LOSSLESS_ENCODERS[file](mask))) == np.where(mask, FOREGROUND, BACKGROUND)
    ).all()


@pytest.mark.parametrize("variant", LOSSLESS_ENCODERS)
def test_in_memory_mask_is_read_exactly(read_seeds, mask, variant):
    assert ((read_seeds(LOSSLESS_ENCODERS[variant](mask)) == FOREGROUND) == mask).all()


@pytest.mark.parametrize("file", ["a.png", "a.webp", "a.tif"])
def test_cutout_is_read_from_alpha(read_seeds, save_file, rgb_image, mask, file):
    assert (
        (read_seeds(save_file(file, np.dstack([rgb_image, mask * np.uint8(255)]))) == FOREGROUND) == mask
    ).all()


@pytest.mark.parametrize("color", [(255, 255, 255), (255, 0, 0), (0, 0, 255), (0, 128, 0)])
@pytest.mark.parametrize("variant", ["jpg", "webp", "jpg as png", "blurred", "halved"])
def test_noisy_or_antialiased_mask_is_thresholded(read_seeds, save_file, mask, color, variant):
    image = colorize_mask(mask, color)
    if variant == "jpg as png":
        path = save_file("a.png", Image.open(save_file("a.jpg", image, quality=90)))
    elif variant == "blurred":
        path = save_file("a.png", cv2.GaussianBlur(image, (0, 0), 2))
    elif variant == "halved":
        path = save_file("a.png", Image.fromarray(image).reduce(2))
    else:
        path = save_file(f"a.{variant}", image, quality=60)
    actual = read_seeds(path) == FOREGROUND
    iou = (actual & mask).sum() / (actual | mask).sum()
    assert iou > 0.95


@pytest.mark.parametrize(("value", "expected_seed"), [(0, BACKGROUND), (255, FOREGROUND)])
@pytest.mark.parametrize("file", ["a.png", "a.jpg"])
def test_uniform_mask_is_read_as_empty_or_full(read_seeds, save_file, mask, file, value, expected_seed):
    assert (read_seeds(save_file(file, np.full(mask.shape, value, np.uint8))) == expected_seed).all()


@pytest.mark.parametrize(
    ("dtype", "foreground_value"),
    [
        ("u4", 2**32 - 1),
        ("u4", 1),
        (">u2", 65535),
        ("i2", 1),
        ("i1", 1),
        ("?", True),
        ("i8", 1),
        ("u8", 2**40),
        ("f8", 1),
    ],
)
@pytest.mark.parametrize("metadata", [{}, None])
def test_tiff_mask_of_any_dtype_is_read(read_seeds, tmp_path, mask, dtype, foreground_value, metadata):
    tifffile.imwrite(tmp_path / "a.tif", (mask * foreground_value).astype(dtype), metadata=metadata)
    assert ((read_seeds(tmp_path / "a.tif") == FOREGROUND) == mask).all()


@pytest.mark.parametrize("file", ["a.png", "a.tif"])
@pytest.mark.parametrize("color", [(1, 1, 1), (65535, 65535, 65535), (0, 0, 1), (0, 300, 65535)])
def test_16_bit_color_mask_keeps_low_bits(read_seeds, tmp_path, mask, file, color):
    cv2.imwrite(tmp_path / file, mask[..., None] * np.array(color, np.uint16))
    assert ((read_seeds(tmp_path / file) == FOREGROUND) == mask).all()


def test_trimap_gray_is_unknown(read_seeds, mask):
    trimap = mask * np.uint8(255)
    trimap[:5] = 128
    assert ((read_seeds(trimap) == UNKNOWN) == (trimap == 128)).all()


@pytest.fixture
def class_map(mask):
    """PASCAL VOC indices with a cat, a dog and void."""
    indices = mask * np.uint8(8)
    indices[-8:] = 12
    indices[:4] = voc.VOID_INDEX
    return indices


@pytest.mark.parametrize("label", ["cat", "Cat", "8", 8])
@pytest.mark.parametrize("variant", ["palette", "rgb", "gray", "optimized", "transparent", "lossless"])
def test_label_selects_voc_class_and_void_stays_unknown(
    read_seeds, save_file, make_palette_image, class_map, variant, label
):
    path = {
        "palette": lambda: save_file("a.png", make_palette_image(class_map, VOC_PALETTE)),
        "rgb": lambda: save_file("a.png", VOC_PALETTE[class_map]),
        "gray": lambda: save_file("a.png", class_map),
        "optimized": lambda: save_file("a.png", Image.fromarray(VOC_PALETTE[class_map]).quantize()),
        "transparent": lambda: save_file("a.png", make_palette_image(class_map, VOC_PALETTE), transparency=0),
        "lossless": lambda: save_file("a.webp", class_map, lossless=True),
    }[variant]()
    expected = np.select([class_map == 8, class_map == 255], [FOREGROUND, UNKNOWN], BACKGROUND)
    assert (read_seeds(path, label) == expected).all()
    with pytest.raises(MultipleClassesError, match=r"8.*12"):
        read_seeds(path)


def test_gray_voc_class_is_not_read_as_gray_level(read_seeds, make_palette_image, mask):
    assert ((read_seeds(make_palette_image(mask * 7, VOC_PALETTE), "car") == FOREGROUND) == mask).all()


def test_label_selects_color(read_seeds, mask):
    image = colorize_mask(mask, (255, 0, 0))
    image[-5:] = (250, 90, 0)
    assert ((read_seeds(image, "red") == FOREGROUND) == mask).all()
    with pytest.raises(MultipleClassesError, match="#ff0000, #fa5a00"):
        read_seeds(image)


@pytest.mark.parametrize(
    ("label", "message"), [("horse", "no mask has this class"), ("kat", "not a PASCAL VOC")]
)
def test_unknown_label_raises_error(read_seeds, class_map, label, message):
    with pytest.raises(CosegmentError, match=message):
        read_seeds(class_map, label)


def test_invalid_mask_error_names_file_and_reason(read_seeds, save_file, rgb_image, mask):
    for source, message in [
        (save_file("a.jpg", rgb_image), "a.jpg: this looks like a photograph"),
        (save_file("b.png", rgb_image[..., 0]), "b.png: this looks like a photograph"),
        (save_file("c.png", mask.T), "c.png: the annotation is 120 × 160 pixels"),
        (save_file("d.png", b"\x89PNG"), "d.png: not an image"),
    ]:
        with pytest.raises(CosegmentError, match=message):
            read_seeds(source)


def test_mask_follows_exif_orientation(save_file, rgb_image, mask):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    images = find_images(save_file("a.jpg", rgb_image, exif=exif))
    for annotation in (mask, np.rot90(mask, -1)):
        seeds = dict(read_single_class_seeds({"a": annotation}, images))["a"]
        assert ((seeds == FOREGROUND) == np.rot90(mask, -1)).all()


@settings(derandomize=True, database=None, deadline=None)
@given(
    arrays(bool, st.tuples(st.integers(1, 9), st.integers(1, 9))),
    st.one_of(st.integers(1, 65535), st.tuples(*[st.integers(0, 255)] * 3).filter(any)),
)
def test_any_color_on_black_is_foreground(mask, color):
    mask = np.pad(mask, 1)
    image = colorize_mask(mask, color) if isinstance(color, tuple) else mask * color
    ((_, seeds),) = read_single_class_seeds([image], find_images([np.zeros(mask.shape)]))
    assert ((seeds == FOREGROUND) == mask).all()


def test_voc2012_masks_match_palette_indices(shared_data):
    images = find_images(shared_data / "voc2012/JPEGImages")
    for name, seeds in read_single_class_seeds(
        shared_data / "voc2012/SegmentationClass", images, "aeroplane"
    ):
        indices = np.asarray(Image.open(shared_data / f"voc2012/SegmentationClass/{name}.png"))
        assert (seeds == np.select([indices == 1, indices == 255], [FOREGROUND, UNKNOWN], BACKGROUND)).all()
