"""Fixtures that the storage tests share."""

import cv2
import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def mask():
    """A (120, 160) boolean mask of a ring and a rectangle. It is asymmetric, to expose orientation errors."""
    y, x = np.ogrid[:120, :160]
    radius = np.hypot(y - 50, x - 60)
    ring = (radius < 40) & (radius > 12)
    rectangle = (y > 85) & (y < 110) & (x > 110) & (x < 150)
    return ring | rectangle


@pytest.fixture
def rgb_image(mask):
    """A textured uint8 image that is brown inside `mask` and green outside."""
    noise = np.random.default_rng(0).normal(0, 40, (*mask.shape, 3))
    texture = cv2.GaussianBlur(noise, (0, 0), 1.5)
    colors = np.where(mask[..., None], (170, 110, 70), (60, 125, 55))
    return (colors + texture).clip(0, 255).astype(np.uint8)


@pytest.fixture
def save_file(tmp_path):
    """A function that writes an array, a Pillow image or bytes under `tmp_path` and returns the path."""

    def write_file(relative_path, content, **options):
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            image = Image.fromarray(content) if isinstance(content, np.ndarray) else content
            image.save(path, **options)
        return path

    return write_file


@pytest.fixture
def make_palette_image():
    """A function that builds a palette image from indices and their colors."""

    def make_image(indices, colors):
        image = Image.fromarray(np.asarray(indices, np.uint8))
        image.putpalette(np.asarray(colors, np.uint8).tobytes())
        return image

    return make_image
