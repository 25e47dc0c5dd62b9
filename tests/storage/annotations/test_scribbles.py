"""Tests of scribbles in index images, transparent layers and painted copies of an image."""

import numpy as np
import pytest
from annotation_helpers import read_single_class_seeds
from PIL import Image

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.alignment import BACKGROUND, FOREGROUND
from cosegment.storage.annotations.reader import read_scribbles
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.images.label_png import VOC_PALETTE

GREEN = (0, 255, 0)
RED = (255, 0, 0)
BLUE = (0, 0, 255)


@pytest.fixture
def strokes(mask):
    seeds = np.zeros(mask.shape, np.uint8)
    seeds[25:29, 45:80] = FOREGROUND
    seeds[101:105, 10:90] = BACKGROUND
    return seeds


@pytest.fixture
def read_seeds(rgb_image):
    """A function that returns the seeds of one scribble image for `rgb_image`."""

    def read_scribble_image(source, colors=None):
        return dict(read_scribbles([source], find_images([rgb_image]), colors))["0"]

    return read_scribble_image


def paint_strokes(base, strokes, colors=(GREEN, RED), opacity=1.0):
    painted = base.astype(float)
    for seed_value, color in zip((FOREGROUND, BACKGROUND), colors, strict=True):
        painted[strokes == seed_value] += opacity * (color - painted[strokes == seed_value])
    return painted.round().astype(np.uint8)


def test_index_image_is_read_by_index(read_seeds, save_file, make_palette_image, strokes):
    assert (read_seeds(strokes) == strokes).all()
    for palette in (VOC_PALETTE, [(0, 0, 0), (255, 255, 207), (219, 0, 0)], [(0, 0, 0), RED, GREEN]):
        assert (read_seeds(save_file("a.png", make_palette_image(strokes, palette))) == strokes).all()


@pytest.mark.parametrize("opacity", [255, 100])
def test_transparent_layer_is_read_by_color(read_seeds, save_file, rgb_image, strokes, opacity):
    layer = Image.fromarray(
        np.dstack([paint_strokes(rgb_image * 0, strokes), (strokes > 0) * np.uint8(opacity)])
    )
    assert (read_seeds(save_file("a.png", layer)) == strokes).all()
    assert (read_seeds(save_file("a.png", layer.quantize())) == strokes).all()


@pytest.mark.parametrize("canvas_value", [0, 255])
def test_strokes_on_uniform_canvas_are_read(read_seeds, rgb_image, strokes, canvas_value):
    assert (read_seeds(paint_strokes(np.full_like(rgb_image, canvas_value), strokes)) == strokes).all()


@pytest.mark.parametrize(
    "colors", [(GREEN, RED), ((34, 177, 76), (237, 28, 36)), ((52, 199, 89), (255, 59, 48))]
)
@pytest.mark.parametrize(("file", "opacity"), [("a.png", 1), ("a.png", 0.8), ("a.jpg", 1)])
def test_painted_copy_excludes_green_image_content(
    read_seeds, save_file, rgb_image, strokes, colors, file, opacity
):
    seeds = read_seeds(save_file(file, paint_strokes(rgb_image, strokes, colors, opacity), quality=70))
    for seed_value in (FOREGROUND, BACKGROUND):
        assert (seeds[strokes == seed_value] == seed_value).mean() > 0.7
        assert (strokes[seeds == seed_value] == seed_value).mean() > 0.9


def test_downscaled_copy_is_resized(read_seeds, rgb_image, strokes):
    seeds = read_seeds(Image.fromarray(paint_strokes(rgb_image, strokes)).resize((80, 60)))
    assert (seeds[26:28, 50:70] == FOREGROUND).all()
    assert (seeds > 0).sum() < 2 * (strokes > 0).sum()


@pytest.mark.parametrize(
    ("names", "colors"), [("red,green", (RED, GREEN)), ("#00f, red", (BLUE, RED)), ("white,black", (255, 0))]
)
def test_custom_stroke_colors_are_read(read_seeds, rgb_image, strokes, names, colors):
    assert (read_seeds(paint_strokes(rgb_image, strokes, colors), names) == strokes).all()


def test_invalid_scribbles_or_colors_raise_error(read_seeds, rgb_image, strokes):
    for source, colors, message in [
        (paint_strokes(rgb_image, strokes, (RED, BLUE)), None, "neither green nor red, such as #0000ff"),
        (rgb_image, None, "no green or red strokes"),
        (np.random.default_rng(0).integers(0, 255, rgb_image.shape, np.uint8), None, "not a copy"),
        (strokes, "red", "must be OBJECT,BACKGROUND"),
        (strokes, "green,lime", "clearly different"),
    ]:
        with pytest.raises(CosegmentError, match=message):
            read_seeds(source, colors)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_msrc_scribbles_agree_with_ground_truth(shared_data, save_file, tmp_path, suffix):
    class_directory = shared_data / "msrc/cow"
    for path in (class_directory / "scribbles").iterdir():
        save_file(f"{path.stem}.{suffix}", Image.open(path).convert("RGB"))
    images = find_images(class_directory / "images")
    ground_truth = dict(read_single_class_seeds(class_directory / "truth", images))
    seeds_by_name = dict(read_scribbles(tmp_path, images, "red,green"))
    assert len(seeds_by_name) == 25
    for name, seeds in seeds_by_name.items():
        assert set(np.unique(seeds)) == {0, FOREGROUND, BACKGROUND}
        assert (seeds == ground_truth[name])[seeds > 0].mean() > 0.9
