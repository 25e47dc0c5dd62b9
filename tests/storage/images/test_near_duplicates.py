"""Tests of near-duplicate detection."""

import io

import numpy as np
import pytest
from PIL import Image
from skimage import data

from cosegment.storage.images.near_duplicates import is_near_duplicate

CAT_IMAGE = data.chelsea()


def draw_square(background, value, left):
    image = np.full((300, 400, 3), background, np.uint8)
    image[100:108, left : left + 8] = value
    return image


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
@pytest.mark.parametrize("size", [(451, 300), (225, 150)])
def test_recompressed_image_is_near_duplicate(format, size):
    stream = io.BytesIO()
    Image.fromarray(CAT_IMAGE).resize(size).save(stream, format)
    assert is_near_duplicate(CAT_IMAGE, np.asarray(Image.open(stream)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(CAT_IMAGE, CAT_IMAGE[::-1, ::-1], id="rotated"),
        pytest.param(CAT_IMAGE, CAT_IMAGE[:, ::-1], id="mirrored"),
        pytest.param(CAT_IMAGE[:, :-1], CAT_IMAGE[:, 1:], id="panned by a pixel"),
        pytest.param(CAT_IMAGE, CAT_IMAGE[:-8], id="cropped"),
        pytest.param(
            draw_square(255, 200, 50), draw_square(255, 200, 52), id="small object moved on flat background"
        ),
        pytest.param(draw_square(0, 3, 50), draw_square(0, 3, 60), id="small object moved at low contrast"),
        pytest.param(
            draw_square(0, 0, 0), draw_square(0, 0, 0)[:200], id="blank with different aspect ratio"
        ),
    ],
)
def test_modified_image_is_not_near_duplicate(first, second):
    assert not is_near_duplicate(first, second)
