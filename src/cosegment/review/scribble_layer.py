"""Brush strokes, and the scribble layer that stores them in the output directory's `scribbles/`.

A scribble layer is an (H, W) uint8 array of `UNKNOWN`, `FOREGROUND`, `BACKGROUND` and `EXACT_BRUSH_VALUE`.
"""

import io
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from cosegment.core.errors import CosegmentError
from cosegment.inputs.annotations import get_image_source
from cosegment.inputs.corrections import read_scribble_correction
from cosegment.pipeline.job import Job, JobEntry
from cosegment.storage.annotations.alignment import BACKGROUND, FOREGROUND, UNKNOWN, align_to_image
from cosegment.storage.annotations.embedded_mask import (
    EMBEDDED_MASK_KEYWORD,
    encode_embedded_mask,
    extract_embedded_mask_png,
)
from cosegment.storage.annotations.scribbles import ScribbleColors
from cosegment.storage.images.codecs import open_image

EXACT_BRUSH_VALUE = 255  # Layer value under the exact brush. It is the void label, so it is not a seed.
BRUSH_SEED_VALUES = {"object": FOREGROUND, "background": BACKGROUND}
FRACTIONAL_BITS = 4  # Subpixel precision of OpenCV's fixed-point coordinates.


@dataclass(frozen=True)
class Stroke:
    """One brush stroke, in the pixel coordinates of the original image.

    Attributes
    ----------
    points : ndarray of shape (n_points, 2)
        Path of the brush's center, as (x, y).
    width : float
        Diameter of the brush, in pixels.
    seed_value : int
        `FOREGROUND` or `BACKGROUND`.
    is_exact : bool
        If True, the stroke changes only the pixels that it covers.
    class_id : int
        Class to paint, if the run has several.
    """

    points: np.ndarray
    width: float
    seed_value: int
    is_exact: bool = False
    class_id: int = 0

    def intersects_image(self, shape: tuple[int, ...]) -> bool:
        """Return whether the path of the brush's center enters an image of `shape` (H, W)."""
        # Repeating the last point gives a single click one segment.
        vertices = np.floor(np.r_[self.points, self.points[-1:]]).astype(int).tolist()
        image_rectangle = (0, 0, *shape[::-1])
        return any(cv2.clipLine(image_rectangle, start, end)[0] for start, end in pairwise(vertices))

    def rasterize(self, shape: tuple[int, ...]) -> np.ndarray:
        """Draw the stroke.

        Parameters
        ----------
        shape : tuple of int
            Image shape (H, W).

        Returns
        -------
        ndarray of shape (H, W), dtype uint8
            1 under the brush and 0 elsewhere.
        """
        # OpenCV's thick lines are up to two pixels too wide, so draw discs and rectangles instead.
        footprint = np.zeros(shape, np.uint8)
        radius = max(self.width - 1, 0) / 2
        fixed_point_radius = int(_to_fixed_point(radius))
        centers = self.points - 0.5
        for center in _to_fixed_point(centers).tolist():
            cv2.circle(footprint, center, fixed_point_radius, 1, cv2.FILLED, shift=FRACTIONAL_BITS)
        for start, end in pairwise(centers):
            length = np.linalg.norm(end - start)
            if length:
                normal = (end - start)[::-1] * (radius, -radius) / length
                corners = np.array([start + normal, end + normal, end - normal, start - normal])
                cv2.fillConvexPoly(footprint, _to_fixed_point(corners), 1, shift=FRACTIONAL_BITS)
        return footprint


def extract_seeds(layer: np.ndarray) -> np.ndarray:
    """Return the (H, W) seeds of a scribble layer, in which the exact brush's pixels are `UNKNOWN`."""
    _, seeds = cv2.threshold(layer, BACKGROUND, UNKNOWN, cv2.THRESH_TOZERO_INV)
    return seeds


def read_scribble_layer(job: Job, entry: JobEntry, output_path: Path) -> np.ndarray:
    """Read an image's scribble file, which another program may have written, at the image's size."""
    image_source = get_image_source(job, entry)
    raster, layer = read_scribble_correction(job, image_source, output_path)
    if raster.embedded_mask:
        layer = np.where(raster.values == EXACT_BRUSH_VALUE, np.uint8(EXACT_BRUSH_VALUE), layer)
    return align_to_image(layer, image_source, raster.display_name)


def read_embedded_mask_png(scribbles_png: bytes) -> bytes:
    """Return the mask PNG that is embedded in `scribbles_png`, or empty bytes if there is none."""
    with suppress(CosegmentError), open_image(io.BytesIO(scribbles_png), EMBEDDED_MASK_KEYWORD) as image:
        if EMBEDDED_MASK_KEYWORD in image.info:
            seeds = extract_seeds(np.asarray(image))
            return extract_embedded_mask_png(seeds, image.info[EMBEDDED_MASK_KEYWORD])
    return b""


def encode_scribble_layer(layer: np.ndarray, colors: str | None, mask_png: bytes) -> bytes:
    """Encode `layer` as an indexed PNG in the scribble `colors`, with `mask_png` in a text chunk."""
    metadata = PngInfo()
    metadata.add_text(EMBEDDED_MASK_KEYWORD, encode_embedded_mask(extract_seeds(layer), mask_png))
    palette = np.zeros((EXACT_BRUSH_VALUE + 1, 3), np.uint8)
    palette[[FOREGROUND, BACKGROUND]] = ScribbleColors.parse(colors).colors
    image = Image.fromarray(layer)
    image.putpalette(palette.tobytes())
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, pnginfo=metadata)
    return buffer.getvalue()


def _to_fixed_point(values: np.ndarray | float) -> np.ndarray:
    """Convert pixel coordinates to int32 with `FRACTIONAL_BITS` fractional bits."""
    return np.rint(np.multiply(values, 2**FRACTIONAL_BITS)).astype(np.int32)
