"""Tests of foreground selection in mask images, and of the errors for ambiguous masks."""

import cv2
import numpy as np
import pytest
import tifffile
from annotation_helpers import MultipleClassesError, read_single_class_seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.alignment import FOREGROUND, UNKNOWN
from cosegment.storage.annotations.reader import read_mask_seeds
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.label_png import VOC_PALETTE

SIGN_SLICES = np.s_[6:30, 120:150]


@pytest.fixture
def read_foreground(tmp_path, save_file, rgb_image):
    """A function that saves mask files for the images a, b and c, and returns each foreground mask."""
    images = find_images(dict.fromkeys("abc", rgb_image))

    def save_and_read(files, label=None, directory="annotations", **options):
        for file, content in files.items():
            save_file(f"annotations/{file}", content)
        pairs = read_single_class_seeds(tmp_path / directory, images, label, **options)
        return {name: seeds == FOREGROUND for name, seeds in pairs}

    return save_and_read


def draw_mask_image(mask, object_value, sign_value=None, background=0):
    """Return a mask image with one value inside `mask`, and optionally another in `SIGN_SLICES`."""
    image = np.full(mask.shape + np.shape(object_value), background, np.uint8)
    image[mask] = object_value
    if sign_value is not None:
        image[SIGN_SLICES] = sign_value
    return image


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize("variant", ["u1", "u2", "palette", "colors"])
@pytest.mark.parametrize("cell_size", [(1, 160), (120, 1), (2, 2), (8, 8)])
def test_mask_with_many_values_is_read_as_instances(
    read_foreground, make_palette_image, mask, variant, cell_size
):
    rows, columns = np.indices(mask.shape)
    id_map = ((rows // cell_size[0] * 81 + columns // cell_size[1]) % 255 + 1) * mask
    if cell_size[1] == 160:
        id_map = (rows + 1) * mask  # This resembles a gray ramp.
    colors = np.random.default_rng(0).integers(1, 256, (256, 3), np.uint8) * (np.arange(256) > 0)[:, None]

    def encode_ids(ids):
        if variant == "palette":
            return make_palette_image(ids, VOC_PALETTE)
        return colors[ids] if variant == "colors" else ids.astype(variant)

    masks = read_foreground(
        {"a_masks.png": encode_ids(id_map), "b.png": encode_ids(draw_mask_image(mask, 1, 2))}
    )
    assert (masks["a"] == mask).all()
    assert (masks["b"] == draw_mask_image(mask, 1, 1)).all()


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(0, 2**32), st.integers(1, 200), st.sampled_from([255, 65535, 2**62]), st.integers(1, 9))
def test_instance_map_foreground_is_invariant_to_renumbering(seed, region_count, max_id, row_height):
    rng = np.random.default_rng(seed)
    regions = np.pad(
        rng.integers(1, region_count + 1, (48 // row_height, 8)).repeat(row_height, 0).repeat(6, 1), 6
    )
    regions[20:30, 20:30] = 0
    id_map = np.append(0, rng.choice(max_id, region_count, replace=False) + 1)[regions]
    images = find_images([np.zeros(regions.shape)])
    labels = ["all", None] if len(np.unique(regions)) > 40 else ["all"]
    for label in labels:
        seeds = dict(read_single_class_seeds([id_map], images, label))["0"]
        assert ((seeds == FOREGROUND) == (regions > 0)).all()


@pytest.mark.parametrize("variant", ["png", "jpg", "blurred"])
@pytest.mark.parametrize(
    ("object_value", "sign_value", "label"),
    [
        (200, 255, 200),
        (255, 180, 255),
        ((255, 0, 0), (0, 255, 0), "red"),
        ((255, 255, 0), (255,) * 3, "yellow"),
    ],
)
def test_two_bright_colors_are_separate_classes(
    read_foreground, mask, variant, object_value, sign_value, label
):
    image = draw_mask_image(mask, object_value, sign_value)
    files = (
        {"a.png": cv2.GaussianBlur(image, (0, 0), 0.8)} if variant == "blurred" else {f"a.{variant}": image}
    )
    with pytest.raises(MultipleClassesError):
        read_foreground(files)
    min_iou = 0.999 if variant == "png" else 0.9
    assert compute_iou(read_foreground(files, label)["a"], mask) > min_iou
    assert compute_iou(read_foreground(files, "all")["a"], draw_mask_image(mask, 1, 1) > 0) > min_iou


@pytest.mark.parametrize(
    ("first", "second", "label"), [(1, 2, 1), (128, 255, 128), ((9, 0, 200), (0, 99, 0), "#0900c8")]
)
def test_classes_are_collected_across_files(read_foreground, mask, first, second, label):
    files = {"a.png": draw_mask_image(mask, first), "b.png": draw_mask_image(mask, second)}
    expected_error = CosegmentError if second == 255 else MultipleClassesError  # White alone is ambiguous.
    with pytest.raises(expected_error):
        read_foreground(files)
    masks = read_foreground(files, label)
    assert (masks["a"] == mask).all()
    assert not masks["b"].any()
    assert (read_foreground(files, "all")["b"] == mask).all()


def test_binary_mask_encodings_form_one_class(read_foreground, mask):
    masks = read_foreground(
        {
            "a.png": draw_mask_image(mask, 1),
            "b.jpg": draw_mask_image(mask, 255),
            "c.png": mask * np.uint16(65535),
        }
    )
    assert all(compute_iou(actual, mask) > 0.99 for actual in masks.values())


@pytest.mark.parametrize("variant", ["rounded", "speckled", "feathered", "dim"])
def test_noise_in_lossless_mask_adds_no_classes(read_foreground, save_file, mask, variant):
    image = draw_mask_image(mask, 255)
    if variant == "rounded":
        image = Image.open(save_file("a.jpg", image, quality=100))
    elif variant == "speckled":
        image[20:80:17, 30:90:19] = np.where(mask, 200, 2)[20:80:17, 30:90:19]
    elif variant == "feathered":
        image = cv2.GaussianBlur(image, (0, 0), 4)
    else:
        image = cv2.GaussianBlur(image // 3, (0, 0), 1)
    assert compute_iou(read_foreground({"a.png": image})["a"], mask) > 0.95


@pytest.mark.parametrize(
    ("color", "speckle_colors"),
    [
        (255, [1]),
        (255, [1, 2]),
        (255, [50]),
        (128, [1]),
        (65535, [1]),
        ((255, 255, 255), [(1, 1, 1)]),
        ((255, 255, 255), [(0, 0, 1)]),
        ((255, 0, 0), [(1, 0, 0), (0, 2, 0)]),
    ],
)
def test_dark_speckles_in_binary_mask_are_background(read_foreground, mask, color, speckle_colors):
    image = mask * np.uint16(color) if color == 65535 else draw_mask_image(mask, color)
    for row, speckle_color in enumerate(speckle_colors):
        image[2 + 4 * row, 3:40:9] = image[2 + 4 * row, 4] = speckle_color
    clean_image = mask if color == 65535 else draw_mask_image(mask, color)
    assert (read_foreground({"a.png": image, "b.png": clean_image})["a"] == mask).all()


def test_thin_class_and_selected_speckle_are_foreground(read_foreground, mask):
    line_image = draw_mask_image(mask, 255)
    line_image[2, 3:40] = 1
    dot_image = draw_mask_image(mask, 255)
    dot_image[2, 3] = 1
    assert (read_foreground({"a.png": line_image})["a"] == (line_image == 1)).all()
    assert (read_foreground({"a.png": dot_image}, 1)["a"] == (dot_image == 1)).all()


def test_label_all_keeps_void_contour_unknown(rgb_image, mask):
    id_map = cv2.dilate(draw_mask_image(mask, 255, 255), np.ones((5, 5), np.uint8))
    id_map[mask] = 8
    id_map[SIGN_SLICES] = 12
    ((_, seeds),) = read_single_class_seeds([id_map], find_images([rgb_image]), "all")
    assert ((seeds == UNKNOWN) == (id_map == 255)).all()


@pytest.mark.parametrize("directory", ["annotations", "annotations/masks"])
@pytest.mark.parametrize(
    ("file", "text", "colors"),
    [
        ("labelmap.txt", "# label:rgb::\nbackground:0,0,0::\ncattle:250,50,83::\nsign:51,221,255::\n",
         [(250, 50, 83), (51, 221, 255)]),
        ("labelmap.txt", "background:0,128,0::\nsign:128,0,0::\ncattle:255,255,255::\n",
         [(255,) * 3, (128, 0, 0), (0, 128, 0)]),
        ("labelmap.txt", "background:0,0,0::\nsign:51,221,255::\ncattle:250,50,83::\n", [2, 1]),
        ("classes.txt", "30 mph sign\ncattle\n", [2, 1]),
        ("_classes.csv", '"Pixel Value";"Class";\n"1";"sign";\n"2";"cattle";"checked"', [2, 1]),
        ("classes.txt", "__ignore__\n_background_\ncattle\nsign\n", [(128, 0, 0), (0, 128, 0)]),
        ("classes.txt", "0 grass\n7: Cattle\n3 sign\n", [7, 3]),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, sign\n2, cattle", [2, 1]),
    ],
)  # fmt: skip
def test_class_name_file_names_mask_values(read_foreground, mask, file, text, colors, directory):
    for encoding in ("utf-8-sig", "utf-16"):
        files = {
            file: text.replace("\n", "\r\n").encode(encoding),
            "masks/a.png": draw_mask_image(mask, *colors),
        }
        assert (read_foreground(files, "cattle", directory)["a"] == mask).all()
    with pytest.raises(MultipleClassesError, match="sign"):
        read_foreground(files, None, directory)


@pytest.mark.parametrize(
    ("file", "make_image"),
    [
        ("a.png", lambda mask: draw_mask_image(~mask, 255)),
        ("a.jpg", lambda mask: draw_mask_image(~mask, (255, 255, 255))),
        ("a.png", lambda mask: ~mask),
        ("a.tif", lambda mask: ~mask),
        ("a.png", lambda mask: ~mask * np.uint16(65535)),
        ("a.gif", lambda mask: Image.fromarray(draw_mask_image(~mask, (255, 255, 255))).quantize()),
        ("a.png", lambda mask: cv2.GaussianBlur(draw_mask_image(~mask, 255), (0, 0), 1)),
    ],
)
def test_mask_with_white_border_requires_label(read_foreground, mask, file, make_image):
    mask[-9:, 40:120] = True  # Objects often touch one edge.
    for label in (None, "cow", "all"):
        with pytest.raises(
            CosegmentError, match=rf"{file}.*white along the image border.*label=0.*label=255"
        ):
            read_foreground({file: make_image(mask)}, label)
    assert compute_iou(read_foreground({}, 0)["a"], mask) > 0.98
    assert compute_iou(read_foreground({}, 255)["a"], ~mask) > 0.98


def test_boolean_and_accepted_masks_skip_polarity_check(tmp_path, save_file, rgb_image, mask):
    images = find_images([rgb_image])
    (image,) = images
    tifffile.imwrite(tmp_path / "a.tif", ~mask)
    for source in (~mask, tmp_path / "a.tif"):
        assert ((dict(read_single_class_seeds([source], images))["0"] == FOREGROUND) == ~mask).all()
    assert ((read_mask_seeds(File.from_path(save_file("a.png", ~mask)), image) == FOREGROUND) == ~mask).all()


@pytest.mark.parametrize(
    ("object_value", "background"), [(127, 255), (128, 255), (50, 255), (255, 127), (2, 1)]
)
def test_two_gray_levels_without_black_require_label(read_foreground, mask, object_value, background):
    with pytest.raises(CosegmentError, match=rf"{object_value}.*with label|label={object_value}"):
        read_foreground({"a.png": draw_mask_image(mask, object_value, background=background)})
    assert (read_foreground({}, object_value)["a"] == mask).all()


def test_empty_masks_in_fully_annotated_set_require_option(read_foreground, mask):
    assert not read_foreground({"a.png": mask, "b.png": mask & False}, empty_masks=None)["b"].any()
    with pytest.raises(CosegmentError, match=r"nothing to segment.*2 of them are empty.*b\.png.*unlabelled"):
        read_foreground({"c.png": mask & False}, empty_masks=None)
    assert list(read_foreground({}, empty_masks="unlabelled")) == ["a"]
    assert list(read_foreground({}, empty_masks="absent")) == ["a", "b", "c"]
