"""Conversion of masks, images and heatmaps to formats that a browser displays."""

from base64 import b64encode

import cv2
import numpy as np

from cosegment.storage.images.codecs import encode_image
from cosegment.tasks.numerics.arrays import downsample_to_max_size

EDITOR_MAX_SIZE = 3072  # Pixels. This allows some zoom on a large screen; larger images pan unevenly.
HEATMAP_MAX_SIZE = (
    160  # Pixels. Regions still span several pixels, and the browser's upsampling smooths them.
)
HEATMAP_COLOR = (255, 214, 64)  # RGB, distinct from the colors of the contour and both brushes.
HEATMAP_MAX_ALPHA = 230  # Out of 255, so that the image stays visible under the peak.


def trace_contours(mask: np.ndarray) -> str:
    """Return the contours of an (H, W) boolean mask as SVG path data, for the even-odd fill rule."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    coordinate_lists = (" ".join(map(str, contour.ravel().tolist())) for contour in contours)
    return "".join(f"M{coordinates}Z" for coordinates in coordinate_lists)


def trace_instance_boundaries(instance_map: np.ndarray) -> str:
    """Return the boundaries between adjacent instances of an (H, W) instance map as SVG path data."""
    neighborhood_max = cv2.dilate(instance_map, np.ones((3, 3), np.uint8))
    return trace_contours((neighborhood_max > instance_map) & (instance_map > 0))


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Encode an (H, W, 3) image as JPEG, downsampled to at most `EDITOR_MAX_SIZE`."""
    return encode_image(downsample_to_max_size(pixels, EDITOR_MAX_SIZE), "JPEG")


def render_heatmap(heatmap: np.ndarray) -> str:
    """Return the data URL of an RGBA overlay whose opacity grows with an (h, w) `heatmap` in [0, 1]."""
    opacity = downsample_to_max_size(heatmap.astype(np.float32), HEATMAP_MAX_SIZE) ** 2
    rgba = np.empty((*opacity.shape, 4), np.uint8)
    rgba[..., :3] = HEATMAP_COLOR
    rgba[..., 3] = HEATMAP_MAX_ALPHA * opacity
    return f"data:image/png;base64,{b64encode(encode_image(rgba)).decode()}"
