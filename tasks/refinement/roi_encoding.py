"""Feature extraction on a magnified region of interest."""

from collections.abc import Callable

import numpy as np

from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.refinement.roi import MAX_ZOOM, ROI_SCORE_THRESHOLD, RoiFeatures, compute_roi_box

# Maps a uint8 image of shape (h, w, 3) and an approximate patch count to backbone features.
type ImageEncoder = Callable[[np.ndarray, int], FeatureMap]


def encode_roi(
    image: np.ndarray, pixel_scores: np.ndarray, patch_count: int, min_zoom: float, encode: ImageEncoder
) -> RoiFeatures | None:
    """Encode a crop around the foreground, if cropping magnifies it enough.

    Parameters
    ----------
    image : ndarray of shape (h, w, 3), uint8
        Image at working resolution.
    pixel_scores : ndarray of shape (h, w)
        Foreground scores, which locate the crop.
    patch_count : int
        Patch count of a whole image. The crop gets fewer if its magnification exceeds `MAX_ZOOM`.
    min_zoom : float
        Smallest linear magnification that justifies a second backbone pass.
    encode : callable
        The backbone.

    Returns
    -------
    RoiFeatures or None
        None if the magnification is below `min_zoom`.
    """
    box = compute_roi_box(pixel_scores > ROI_SCORE_THRESHOLD)
    crop = box.crop(image)
    magnification = np.sqrt(image.size / crop.size)
    if magnification < min_zoom:
        return None
    crop_patch_count = round(patch_count * min(1, MAX_ZOOM / magnification) ** 2)
    # A horizontal flip decorrelates the errors of this pass from those of the whole-image pass.
    flipped = encode(np.ascontiguousarray(crop[:, ::-1]), max(crop_patch_count, 1))
    return RoiFeatures(box, FeatureMap(flipped.quantized_features[:, ::-1], flipped.descriptor))
