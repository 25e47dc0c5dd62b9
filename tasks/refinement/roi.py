"""Regions of interest, in which a small object is encoded again at a higher resolution."""

import numpy as np

from cosegment.core.bounding_box import BoundingBox
from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.feature_map import FeatureMap

ROI_MARGINS = (0.08, 0.03)  # Context around the object, as fractions of its size and of the image's size.
ROI_SCORE_THRESHOLD = 0.45  # Below 0.5, so that the crop includes regions that narrowly missed the mask.
MAX_ZOOM = 3.5  # At a higher magnification a patch covers only a few pixels, and adds no detail.


@stored_type("CloseUp")
class RoiFeatures:
    """Backbone features of a crop around the object.

    Attributes
    ----------
    box : BoundingBox
        Crop, in pixels of the working image.
    feature_map : FeatureMap
        Tokens of the crop.
    """

    box: BoundingBox = stored_as("box")
    feature_map: FeatureMap = stored_as("encoding")


def compute_roi_box(mask: np.ndarray) -> BoundingBox:
    """Compute the bounding box of a mask, with a margin of context.

    Parameters
    ----------
    mask : ndarray of shape (H, W), dtype bool
        Foreground mask.

    Returns
    -------
    BoundingBox
        Box clipped to the image, or the whole image if `mask` is empty.
    """
    image_height, image_width = mask.shape
    if not mask.any():
        return BoundingBox(0, image_height, 0, image_width)
    box = BoundingBox.from_mask(mask)
    margin = round(np.dot(ROI_MARGINS, (max(box.width, box.height), max(image_height, image_width))))
    return box.expand(margin).clip(mask.shape)
