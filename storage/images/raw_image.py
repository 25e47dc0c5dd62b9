"""Raw image samples of any dtype and channel count, and their conversion to 8 bits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from cosegment.core.errors import CosegmentError, InvalidOptionError, format_option
from cosegment.storage.images.limits import validate_image_size

type ChannelSelection = tuple[int, ...]  # One-based channel indices, as in Fiji and GDAL.

MULTICHANNEL_MODE = "separate"  # Mode of channels that are independent measurements, not color components.

STANDARD_WHITE_LEVELS = 1, 255, 65535  # White in an 8-bit image that a library converted to a wider dtype.
MAX_QUANTIZATION_ERROR = 0.1  # 8-bit levels by which the values of such an image may deviate from integers.
RANGE_SAMPLE_SIZE = 512  # Pixels along the shorter edge that suffice to estimate the display range.
OUTLIER_PERCENTILE = 0.1  # Percent of the values that are trimmed at each end of the range.
OUTLIER_MARGIN_FRACTION = 0.25  # Of the range. Values this close to it are highlights or shadows.
MIN_PADDING_BORDER_FRACTION = 0.1  # An extreme value on this fraction of the image border may be padding.
MAX_UNPADDED_RANGE_FRACTION = 0.25  # It is padding if the other values span less of the range than this.
MIN_OPAQUE_FRACTION = 0.25  # Of the nonzero pixels in an alpha channel. A measurement saturates fewer.
OPAQUE_THRESHOLD = 0.98  # Fraction of the channel's maximum from which a pixel counts as opaque.


@dataclass(frozen=True)
class RawImage:
    """Image samples as stored, before conversion to 8-bit sRGB.

    Attributes
    ----------
    values : ndarray of shape (H, W, n_channels)
        Samples of any real dtype.
    mode : str
        Pillow mode that describes the channels, or `MULTICHANNEL_MODE`.
    alpha : ndarray of shape (H, W), uint8, or None
        Opacity.
    palette : ndarray of shape (n_colors, 3), uint8, or None
        Colors, if `values` holds palette indices.
    icc_profile : bytes or None
        Embedded color profile.
    orientation : int
        EXIF orientation, not yet applied.
    """

    values: np.ndarray
    mode: str
    alpha: np.ndarray | None = None
    palette: np.ndarray | None = None
    icc_profile: bytes | None = None
    orientation: int = 1

    @classmethod
    def from_array(cls, array: np.ndarray, name: str) -> Self:
        """Interpret an array as a grayscale, RGB or multichannel image.

        Parameters
        ----------
        array : ndarray of shape (H, W) or (H, W, n_channels)
            Samples. The last of two or four channels may be alpha.
        name : str
            Image name for error messages.

        Returns
        -------
        RawImage

        Raises
        ------
        CosegmentError
            If the shape or dtype is unsupported, or the image exceeds the size limits.
        """
        if array.ndim not in (2, 3) or array.dtype.kind not in "buif":
            raise CosegmentError(
                f"{name}: an image must be a numeric array of shape (height, width) or "
                f"(height, width, channels); got {array.dtype} of shape {array.shape}"
            )
        values = np.atleast_3d(array)
        channel_count = values.shape[2]
        validate_image_size(values.shape[:2], name, channel_count)
        if channel_count > 4:
            return cls(values, MULTICHANNEL_MODE)
        image = cls(values, "L" if channel_count < 3 else "RGB")
        if channel_count not in (2, 4):
            return image
        if values.dtype == np.uint8:
            return replace(image, values=values[..., :-1], alpha=values[..., -1])
        return image.extract_alpha(channel_count - 1)

    def extract_alpha(self, channel_index: int) -> Self:
        """Move a channel to `alpha`, or switch to multichannel mode if it is a measurement.

        Libraries tag any fourth channel as alpha, so the decision uses the fraction of opaque pixels.
        """
        values = np.nan_to_num(self.values[..., channel_index])
        max_value = float(values.max())
        opaque_count = np.count_nonzero(values >= OPAQUE_THRESHOLD * max_value)
        if opaque_count < MIN_OPAQUE_FRACTION * np.count_nonzero(values):
            return replace(self, mode=MULTICHANNEL_MODE)
        alpha = _rescale_to_uint8(values, 0, max_value) if max_value > 0 else None
        return replace(self, values=self.values[..., :channel_index], alpha=alpha)

    def to_pil_image(self, name: str, channels: ChannelSelection = ()) -> Image.Image:
        """Convert to an 8-bit Pillow image, without applying the orientation or the ICC profile.

        Each of the selected `channels` is scaled independently. `name` is used in error messages.
        """
        if self.palette is not None:
            colors = self.palette.take(self.values[..., 0], axis=0, mode="clip")
            return replace(self, values=colors, mode="RGB", palette=None).to_pil_image(name, channels)
        if channels or self.mode == MULTICHANNEL_MODE:
            channels = self._resolve_channels(channels, name)
            planes = [self._convert_to_uint8(self.values[..., [channel - 1]]) for channel in channels]
            if len(planes) == 2:
                planes.append(np.zeros_like(planes[0]))
            pixels = np.dstack(planes)
            mode = "L" if len(planes) == 1 else "RGB"
        else:
            mode = self.mode
            pixels = self._convert_to_uint8(self.values[..., : Image.getmodebands(mode)])
        image = Image.frombytes(mode, pixels.shape[1::-1], np.ascontiguousarray(pixels).data)
        if self.alpha is not None:
            image = image.convert("RGB")
            image.putalpha(Image.fromarray(self.alpha))
        return image

    def _resolve_channels(self, channels: ChannelSelection, name: str) -> ChannelSelection:
        """Validate `channels`. An empty selection stands for all channels, if there are at most three."""
        height, width, channel_count = self.values.shape
        if max(channels, default=0) > channel_count:
            raise CosegmentError(f"{name}: has no channel {max(channels)}, only {channel_count}")
        if not channels and channel_count > 3:
            raise CosegmentError(
                f"{name}: has {channel_count} channels of {width} × {height} pixels. Select one, or up to "
                f"three as red, green and blue, as in {format_option('channels', '3,2,1')}."
            )
        return channels or tuple(range(1, channel_count + 1))

    def _convert_to_uint8(self, values: np.ndarray) -> np.ndarray:
        """Scale (H, W, n_channels) samples of this image to uint8, with one range for all channels."""
        if values.dtype == np.uint8:
            return values
        if values.dtype.kind == "u" and (self.icc_profile or self.mode in ("CMYK", "LAB", "YCbCr")):
            # These samples are absolute colors, which contrast stretching would change.
            return _rescale_to_uint8(values, 0, np.iinfo(values.dtype).max)
        return _rescale_to_uint8(values, *compute_display_range(values))


def parse_channels(value: str | int | Sequence[int] | None) -> ChannelSelection:
    """Parse the `channels` option.

    Parameters
    ----------
    value : str, int, sequence of int or None
        Up to three one-based channel indices, such as "3,2,1".

    Returns
    -------
    tuple of int
        The indices. Empty if `value` is None.

    Raises
    ------
    InvalidOptionError
        If there are more than three items, or one is not a positive integer.
    """
    items = value.split(",") if isinstance(value, str) else np.ravel(() if value is None else value)
    channels = tuple(int(item) if str(item).strip().isdecimal() else 0 for item in items)
    if len(channels) > 3 or 0 in channels:
        raise InvalidOptionError(
            "channels", "must be one to three numbers, counted from 1, as in 3,2,1", value
        )
    return channels


def compute_display_range(values: np.ndarray) -> tuple[float, float]:
    """Return the values that map to black and white in an (H, W, n_channels) array.

    The range excludes outliers. An 8-bit image that was converted to a wider dtype keeps its full range.
    """
    step = max(1, min(values.shape[:2]) // RANGE_SAMPLE_SIZE)
    sample = values[::step, ::step].astype(np.float64)
    sample[~np.isfinite(sample)] = np.nan
    finite_values = sample[~np.isnan(sample)]
    if not finite_values.size:
        return 0, 1
    low, high = _compute_robust_range(sample)
    if not low < high:
        low = finite_values.min()
        high = finite_values.max()
    margin = OUTLIER_MARGIN_FRACTION * (high - low)
    inliers = finite_values[(finite_values >= low - margin) & (finite_values <= high + margin)]
    low = float(inliers.min())
    high = float(inliers.max())
    for white_level in STANDARD_WHITE_LEVELS:
        if low >= 0 and high <= white_level <= 2 * (high - low):
            levels = inliers * (255 / white_level)
            if np.abs(levels - np.rint(levels)).max() < MAX_QUANTIZATION_ERROR:
                return 0, white_level
    return low, high if high > low else low + 1


def _compute_robust_range(sample: np.ndarray) -> tuple[float, float]:
    """Return the range without hot pixels, dead columns and the padding of a registered or cropped image."""
    filtered = sample
    for axis in (0, 1):  # Separable median filter of size 3.
        before = np.roll(filtered, 1, axis)
        after = np.roll(filtered, -1, axis)
        filtered = np.maximum(np.minimum(before, after), np.minimum(np.maximum(before, after), filtered))
    filtered = filtered[~np.isnan(filtered)]
    if not filtered.size:
        return 0, 0
    percentiles = [OUTLIER_PERCENTILE, 100 - OUTLIER_PERCENTILE]
    low, high = np.percentile(filtered, percentiles, method="nearest")

    border = np.concatenate([sample[0], sample[-1], sample[:, 0], sample[:, -1]])
    extremes = filtered.min(), filtered.max()
    padding_values = [value for value in extremes if np.mean(border == value) > MIN_PADDING_BORDER_FRACTION]
    if not padding_values:
        return low, high
    unpadded = filtered[~np.isin(filtered, padding_values)]
    if unpadded.size:
        unpadded_low, unpadded_high = np.percentile(unpadded, percentiles, method="nearest")
        if 0 < unpadded_high - unpadded_low < MAX_UNPADDED_RANGE_FRACTION * (high - low):
            return unpadded_low, unpadded_high
    return low, high


def _rescale_to_uint8(values: np.ndarray, black_level: float, white_level: float) -> np.ndarray:
    """Map [black_level, white_level] to [0, 255]. Other values are clipped, and NaN becomes 0."""
    scaled = values.astype(np.result_type(values, np.float32))
    np.clip(scaled, black_level, white_level, out=scaled)
    scaled -= black_level
    scaled /= (white_level - black_level) / 255
    return np.rint(np.nan_to_num(scaled, copy=False), out=scaled).astype(np.uint8)
