"""Extraction of seeds from scribbles in an index image, a transparent layer or a copy of the image."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from PIL import Image, ImageColor

from cosegment.core.errors import CosegmentError, InvalidOptionError, format_option
from cosegment.storage.annotations.alignment import BACKGROUND, FOREGROUND, UNKNOWN, find_matching_orientation
from cosegment.storage.annotations.embedded_mask import apply_embedded_mask
from cosegment.storage.annotations.raster import Raster, find_unique_values
from cosegment.storage.images.codecs import ALPHA_BACKGROUND_COLOR, apply_orientation
from cosegment.storage.images.label_png import VOC_PALETTE
from cosegment.storage.images.source import ImageSource

DEFAULT_SCRIBBLE_COLORS = "green,red"
MIN_HUE_COSINE = np.cos(np.radians(28))  # Accepts the green and red of all editors, but not yellow or orange.
MIN_SATURATION = 0.4  # Chroma relative to the brightest channel, below which a color is achromatic.
MIN_CHROMA = 50  # 8-bit levels. Below this, the hue of a color is unreliable.
MAX_GRAY_DISTANCE = 50  # 8-bit levels by which a pixel may differ from an achromatic stroke color.
MIN_STROKE_DIFFERENCE = 45  # 8-bit levels. JPEG recompression changes pixels by less, except near strokes.
STROKE_FOOTPRINT = np.ones((9, 9), np.uint8)  # Extent to which JPEG and soft brushes spread a stroke.
MAX_UNKNOWN_COLOR_FRACTION = 0.25  # Of the stroke area. Up to this, pixels of a third color are noise.
MAX_MISMATCH_FRACTION = 0.25  # Of all pixels. A copy that differs more outside its strokes is rejected.
COMPARISON_SAMPLE_SIZE = 256  # Pixels along the longer edge that suffice to identify the base image.

_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # All other EXIF orientations are their own inverse.


@dataclass(frozen=True)
class ScribbleColors:
    """The colors of foreground and background strokes.

    Attributes
    ----------
    names : tuple of str
        The two colors as the user wrote them.
    colors : ndarray of shape (2, 3), float32
        Their RGB values, from 0 to 255.
    is_user_specified : bool
        False for the default colors.
    """

    names: tuple[str, ...]
    colors: np.ndarray
    is_user_specified: bool

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """Parse the `scribble_colors` option. Raise `InvalidOptionError` unless it is two distinct colors."""
        names = tuple(name.strip() for name in (text or DEFAULT_SCRIBBLE_COLORS).split(","))
        try:
            foreground, background = (ImageColor.getrgb(name)[:3] for name in names)
        except ValueError:
            raise InvalidOptionError(
                "scribble_colors", "must be OBJECT,BACKGROUND, as in red,green or #00f,#ff0", text
            ) from None
        scribble_colors = cls(names, np.array([foreground, background], np.float32), text is not None)
        if scribble_colors.classify_colors(scribble_colors.colors).tolist() != [FOREGROUND, BACKGROUND]:
            raise InvalidOptionError("scribble_colors", "must be two clearly different colors", text)
        return scribble_colors

    def classify_colors(self, colors: np.ndarray) -> np.ndarray:
        """Return the uint8 seed value of each of (n_colors, 3) RGB colors.

        A chromatic stroke color is matched by hue at any brightness, and an achromatic one by distance.
        """
        colors = colors.astype(np.float32)
        is_chromatic = np.ptp(colors, axis=1) >= np.maximum(MIN_CHROMA, MIN_SATURATION * colors.max(axis=1))
        scores = []
        for stroke_color in self.colors:
            if np.ptp(stroke_color) >= max(MIN_CHROMA, MIN_SATURATION * stroke_color.max()):
                hue_cosines = _compute_hue_vectors(colors) @ _compute_hue_vectors(stroke_color)
                scores.append(np.where(is_chromatic, hue_cosines - MIN_HUE_COSINE, -1).round(4))
            else:
                scores.append(1 - np.abs(colors - stroke_color).max(axis=1) / MAX_GRAY_DISTANCE)
        foreground_scores, background_scores = scores
        seeds = np.where(foreground_scores >= background_scores, FOREGROUND, BACKGROUND)
        return np.where(np.maximum(foreground_scores, background_scores) > 0, seeds, UNKNOWN).astype(np.uint8)


def extract_scribble_seeds(raster: Raster, image: ImageSource, scribble_colors: ScribbleColors) -> np.ndarray:
    """Extract the seeds from a scribble image.

    Parameters
    ----------
    raster : Raster
        The scribble image, of size (h, w).
    image : ImageSource
        The annotated image.
    scribble_colors : ScribbleColors
        Stroke colors.

    Returns
    -------
    ndarray of shape (h, w), uint8
        Seeds of the strokes, or of the embedded mask if `raster` has a valid one.

    Raises
    ------
    CosegmentError
        If there are strokes of a third color, or they are drawn on a different image.
    """
    return apply_embedded_mask(_extract_strokes(raster, image, scribble_colors), raster.embedded_mask)


def _extract_strokes(raster: Raster, image: ImageSource, scribble_colors: ScribbleColors) -> np.ndarray:
    """Return the (h, w) uint8 seeds of the strokes in `raster`."""
    if _is_index_image(raster, scribble_colors):
        return np.where(raster.values <= BACKGROUND, raster.values, UNKNOWN).astype(np.uint8)
    colors = raster.to_rgb()
    if raster.alpha is None:
        is_stroke = _find_painted_pixels(colors, image, scribble_colors, raster.display_name)
    else:
        is_stroke = raster.compute_opaque_mask()
        if is_stroke.any() and scribble_colors.classify_colors(colors[is_stroke]).astype(bool).mean() < 0.5:
            # This is a copy of an image with transparency, not a layer of strokes.
            composited = np.where(is_stroke[..., None], colors, np.array(ALPHA_BACKGROUND_COLOR, np.uint8))
            is_stroke = _find_painted_pixels(composited, image, scribble_colors, raster.display_name)
            is_stroke &= raster.alpha == raster.alpha.max()

    seeds = np.zeros(is_stroke.shape, np.uint8)
    seeds[is_stroke] = scribble_colors.classify_colors(colors[is_stroke])
    unknown_colors = colors[is_stroke & (cv2.dilate(seeds, STROKE_FOOTPRINT) == UNKNOWN)]
    if seeds.any():
        unknown_colors = unknown_colors[np.ptp(unknown_colors, axis=1) > 2 * MIN_CHROMA]
    if len(unknown_colors) > MAX_UNKNOWN_COLOR_FRACTION * np.count_nonzero(seeds):
        example_color = bytes(unknown_colors[len(unknown_colors) // 2]).hex()
        raise CosegmentError(
            f"{raster.display_name}: has strokes that are neither {' nor '.join(scribble_colors.names)}, "
            f"such as #{example_color}. Specify the two colors with {format_option('scribble_colors')}."
        )
    return seeds


def _is_index_image(raster: Raster, scribble_colors: ScribbleColors) -> bool:
    """Return whether the values of `raster` are seed values rather than colors."""
    if raster.values.ndim == 3:
        return False
    indices = find_unique_values(raster.values).tolist()
    if not set(indices) <= {UNKNOWN, FOREGROUND, BACKGROUND, 255}:
        return False
    if raster.palette is None:
        return indices != [0, 255]
    # A PNG optimizer may store colored strokes with a palette, whose order is then arbitrary.
    visible_indices = indices
    if raster.alpha is not None:
        visible_indices = np.unique(raster.values[raster.compute_opaque_mask()]).tolist()
    stroke_indices = [
        index for index in visible_indices if scribble_colors.classify_colors(raster.palette[[index]]).any()
    ]
    has_voc_palette = (raster.palette[indices] == VOC_PALETTE[indices]).all()
    if not stroke_indices or len(stroke_indices) < len(indices) - 1 or has_voc_palette:
        return True
    return not (UNKNOWN in stroke_indices or scribble_colors.is_user_specified or raster.alpha is not None)


def _find_painted_pixels(
    colors: np.ndarray, image: ImageSource, scribble_colors: ScribbleColors, name: str
) -> np.ndarray:
    """Return where (h, w, 3) `colors` differ from their base, which is `image` or a uniform canvas."""
    orientation = find_matching_orientation(colors.shape[:2], image, name)
    inverse_orientation = _INVERSE_ORIENTATIONS.get(orientation, orientation)
    original = apply_orientation(Image.fromarray(image.read_pixels()), inverse_orientation)
    original = original.resize(colors.shape[1::-1], Image.Resampling.BICUBIC)

    step = max(1, max(colors.shape) // COMPARISON_SAMPLE_SIZE)
    sample = colors[::step, ::step].reshape(-1, 3)
    is_unpainted = scribble_colors.classify_colors(sample) == UNKNOWN
    canvas_color = np.median(sample, axis=0).astype(np.uint8)
    bases = [np.asarray(original), np.broadcast_to(canvas_color, colors.shape)]
    mismatch_fractions = [
        np.mean(is_unpainted & (_compute_difference(sample, base[::step, ::step].reshape(-1, 3)) > 0))
        for base in bases
    ]
    if min(mismatch_fractions) > MAX_MISMATCH_FRACTION:
        raise CosegmentError(f"{name}: not a copy of the image {image.name} with strokes on it")
    difference = _compute_difference(colors, bases[np.argmin(mismatch_fractions)])
    # Ringing and soft edges change a pixel less than the adjacent stroke does.
    return difference > cv2.dilate(difference, STROKE_FOOTPRINT) // 2


def _compute_difference(colors: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Return the largest absolute difference over the channels, or 0 below `MIN_STROKE_DIFFERENCE`."""
    red, green, blue = np.moveaxis(np.maximum(colors, base) - np.minimum(colors, base), -1, 0)
    difference = np.maximum(np.maximum(red, green), blue)
    difference[difference < MIN_STROKE_DIFFERENCE] = 0
    return difference


def _compute_hue_vectors(colors: np.ndarray) -> np.ndarray:
    """Project (..., 3) RGB colors onto the plane orthogonal to the gray axis, and normalize them."""
    chroma = colors - colors.mean(axis=-1, keepdims=True)
    return chroma / np.maximum(np.linalg.norm(chroma, axis=-1, keepdims=True), 1e-6)
