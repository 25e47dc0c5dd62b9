"""Size limits of input images."""

from cosegment.core.errors import CosegmentError

type ImageSize = tuple[int, int]  # Height and width in pixels.

MAX_PIXELS = 210_000_000  # Above the 200-megapixel mode of phones, and above any single-shot camera.
MAX_SAMPLE_COUNT = 4 * MAX_PIXELS  # Values in all channels of one image.
MAX_CLASS_ID = 254  # An 8-bit class map reserves 0 for the background and 255 for void.
MAX_IMAGE_FILE_BYTES = 1 << 30  # Fits an uncompressed 16-bit TIFF from a 150-megapixel camera.


def validate_image_size(size: ImageSize, name: str, channel_count: int = 1) -> None:
    """Raise `CosegmentError` if the image `name` is empty or exceeds `MAX_PIXELS` or `MAX_SAMPLE_COUNT`."""
    if min(*size, channel_count) < 1:
        raise CosegmentError(f"{name}: the image has no pixels")
    pixel_count = size[0] * size[1]
    if pixel_count > MAX_PIXELS:
        raise make_too_large_error(name)
    if pixel_count * channel_count > MAX_SAMPLE_COUNT:
        raise CosegmentError(
            f"{name}: its {channel_count} channels are over the limit of "
            f"{MAX_SAMPLE_COUNT // 10**6} million values"
        )


def make_too_large_error(name: str) -> CosegmentError:
    """Return the error for an image that exceeds `MAX_PIXELS`."""
    return CosegmentError(f"{name}: the image is over the limit of {MAX_PIXELS // 10**6} megapixels")
