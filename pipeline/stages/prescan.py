"""The pre-scan of a large group, which stores only a JPEG preview and a descriptor for each image."""

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import EncoderSettings
from cosegment.pipeline.records import (
    JpegPreview,
    OriginalImage,
    WorkingImage,
    compute_image_key,
    decode_content,
)
from cosegment.pipeline.stage import stage, store_child_record
from cosegment.pipeline.stages.decode import FILE_NAME_PLACEHOLDER
from cosegment.pipeline.stages.features import extract_features
from cosegment.storage.models.weights import PretrainedWeights
from cosegment.tasks.features.sift_gist import compute_gist

# This many patches distinguish scene types, at a few percent of the cost of a full backbone pass.
DESCRIPTOR_PATCH_COUNT = 24


@stored_type("Survey")
class ImageScan:
    """The result of scanning one image.

    Attributes
    ----------
    image_key : str
        Key that the working image would have. The record itself is not stored.
    preview_key : str
        Key of the JPEG preview.
    global_descriptor : ndarray of shape (n_channels,), int8
        Descriptor for selecting reference images. Empty if none are selected.
    """

    image_key: str = stored_as("picture")
    preview_key: str = stored_as("preview")
    global_descriptor: np.ndarray = stored_as("glance")


@stage("prescan", version=2, supports_gpu=True)
def scan_image(
    original: OriginalImage,
    max_size: int,
    weights: PretrainedWeights | None,
    settings: EncoderSettings | None,
) -> ImageScan | None:
    """Scan an image, or return None if it cannot be decoded. Without `settings`, the descriptor is empty."""
    content = original.read_content()
    try:
        image = WorkingImage.from_decoded(decode_content(content, FILE_NAME_PLACEHOLDER, max_size))
    except CosegmentError:
        return None
    quantized_descriptor = np.zeros(0, np.int8)
    if settings:
        if weights:
            descriptor = extract_features(image.pixels, DESCRIPTOR_PATCH_COUNT, weights, settings).descriptor
        else:
            descriptor = compute_gist(image.pixels)
        quantized_descriptor = np.rint(descriptor * np.iinfo(np.int8).max).astype(np.int8)
    preview = store_child_record(JpegPreview.from_image(image))
    return ImageScan(compute_image_key(image), preview.key, quantized_descriptor)
