"""Conversion of wide-gamut and HDR samples, described by ITU-T H.273 code points (CICP), to 8-bit sRGB."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

type Primaries = tuple[float, ...]  # CIE 1931 x and y of red, green, blue and white.

D65_WHITE = 0.3127, 0.3290
SRGB_PRIMARIES = 0.64, 0.33, 0.30, 0.60, 0.15, 0.06, *D65_WHITE
ADOBE_RGB_PRIMARIES = 0.64, 0.33, 0.21, 0.71, 0.15, 0.06, *D65_WHITE

# TransferCharacteristics code points. The other SDR curves are displayed as sRGB, as in browsers.
TRANSFER_GAMMA_22 = 4
TRANSFER_LINEAR = 8
TRANSFER_SRGB = 13
TRANSFER_PQ = 16
TRANSFER_CINEMA = 17
TRANSFER_HLG = 18

REFERENCE_WHITE_NITS = 203  # Diffuse white in HDR (ITU-R BT.2408). Linear values are multiples of it.
PQ_PEAK_NITS = 10_000
HLG_PEAK_NITS = 1000  # The reference display of ITU-R BT.2100.
HLG_SYSTEM_GAMMA = 1.2  # For that display.
PEAK_PERCENTILE = 99.9  # Brighter pixels are clipped, so that a few specular highlights dim nothing else.
PEAK_SAMPLE_SIZE = 256  # Pixels along the shorter edge that suffice to estimate the peak.
PIXELS_PER_STRIP = 2**15  # The float32 intermediates of a strip fit in the CPU cache.
MAX_TABLE_INDEX = 2**16 - 1

# ColourPrimaries code points. Those of SD video are omitted: they are close to sRGB, and often a default.
_PRIMARIES_BY_CODE = {
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *D65_WHITE),  # BT.2020
    10: (1, 0, 0, 1, 0, 0, 1 / 3, 1 / 3),  # CIE XYZ
    11: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, 0.314, 0.351),  # DCI-P3
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, *D65_WHITE),  # Display P3
}
_BRADFORD_MATRIX = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_PQ_M1, _PQ_M2 = 2610 / 16384, 2523 / 32
_PQ_C1, _PQ_C2, _PQ_C3 = 107 / 128, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C = 0.17883277, 0.28466892, 0.55991073


@dataclass(frozen=True)
class ColorEncoding:
    """The color space of RGB samples.

    Attributes
    ----------
    primaries : tuple of float
        Chromaticities of red, green, blue and white.
    transfer : int
        TransferCharacteristics code point.
    is_full_range : bool
        False if black and white are at 16 and 235, scaled to the bit depth.
    """

    primaries: Primaries = SRGB_PRIMARIES
    transfer: int = TRANSFER_SRGB
    is_full_range: bool = True

    @classmethod
    def from_code_points(cls, primaries: int, transfer: int, is_full_range: bool = True) -> Self | None:
        """Return the encoding with these code points, or None if its samples are displayed as sRGB."""
        if transfer not in (TRANSFER_LINEAR, TRANSFER_PQ, TRANSFER_CINEMA, TRANSFER_HLG):
            transfer = TRANSFER_SRGB
        encoding = cls(_PRIMARIES_BY_CODE.get(primaries, SRGB_PRIMARIES), transfer, is_full_range)
        return None if encoding == cls() else encoding

    def convert_to_srgb(self, samples: np.ndarray, bit_depth: int) -> np.ndarray:
        """Convert samples to sRGB. HDR highlights are tone-mapped, and out-of-gamut colors are clipped.

        Parameters
        ----------
        samples : ndarray of shape (H, W, n_channels), unsigned integer
            Gray or RGB samples, optionally followed by alpha.
        bit_depth : int
            Number of significant low-order bits in a sample.

        Returns
        -------
        ndarray of shape (H, W, 3) or (H, W, 4), uint8
            RGB, or RGBA if `samples` has alpha.
        """
        height, width, channel_count = samples.shape
        has_alpha = channel_count in (2, 4)
        colors = np.broadcast_to(samples[..., : channel_count - has_alpha], (height, width, 3))
        peak = self._estimate_peak(colors, bit_depth)
        gain_table = _build_tone_mapping_table(peak) if peak > 1 else None

        pixels = np.empty((height, width, 3 + has_alpha), np.uint8)
        strip_height = max(1, PIXELS_PER_STRIP // width)
        for top in range(0, height, strip_height):
            rows = slice(top, top + strip_height)
            linear = self._convert_to_linear(colors[rows], bit_depth)
            if gain_table is not None:
                # One gain for all channels preserves the hue.
                linear *= gain_table.take(_compute_table_indices(linear.max(axis=0) / peak))
            encoded = _build_srgb_table().take(_compute_table_indices(linear))
            for channel, plane in enumerate(encoded):
                pixels[rows, :, channel] = plane.reshape(-1, width)
        if has_alpha:
            pixels[..., 3] = samples[..., -1] >> (bit_depth - 8)
        return pixels

    def _estimate_peak(self, colors: np.ndarray, bit_depth: int) -> float:
        """Return the linear value that must map to white. It is 1 for SDR."""
        if self.transfer not in (TRANSFER_PQ, TRANSFER_HLG):
            return 1
        step = max(1, min(colors.shape[:2]) // PEAK_SAMPLE_SIZE)
        linear = self._convert_to_linear(colors[::step, ::step], bit_depth)
        return float(np.percentile(linear.max(axis=0), PEAK_PERCENTILE))

    def _convert_to_linear(self, colors: np.ndarray, bit_depth: int) -> np.ndarray:
        """Convert (H, W, 3) samples to linear sRGB planes of shape (3, H * W), where diffuse white is 1."""
        table = _build_linearization_table(self.transfer, bit_depth, self.is_full_range)
        linear = table.take(np.moveaxis(colors, 2, 0)).reshape(3, -1)
        luminance_weights, gamut_matrix = _compute_matrices(self.primaries)
        if self.transfer == TRANSFER_HLG:  # The OOTF converts scene light to display light.
            luminance = np.maximum(luminance_weights @ linear, np.finfo(np.float32).tiny)
            linear *= HLG_PEAK_NITS / REFERENCE_WHITE_NITS * luminance ** (HLG_SYSTEM_GAMMA - 1)
        return gamut_matrix @ linear


@cache
def _build_linearization_table(transfer: int, bit_depth: int, is_full_range: bool) -> np.ndarray:
    """Return the linear float32 value of each sample value. For HLG, it is scene light from 0 to 1."""
    black, white = (0, 2**bit_depth - 1) if is_full_range else (16 << (bit_depth - 8), 235 << (bit_depth - 8))
    signal = ((np.arange(2**bit_depth) - black) / (white - black)).clip(0, 1)
    if transfer == TRANSFER_PQ:
        linear = _decode_pq(signal)
    elif transfer == TRANSFER_HLG:
        linear = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    elif transfer == TRANSFER_CINEMA:  # SMPTE ST 428-1
        linear = 52.37 / 48 * signal**2.6
    elif transfer == TRANSFER_GAMMA_22:
        linear = signal**2.2
    elif transfer == TRANSFER_LINEAR:
        linear = signal
    else:
        linear = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return linear.astype(np.float32)


@cache
def _build_srgb_table() -> np.ndarray:
    """Return the uint8 sRGB values of evenly spaced linear values from 0 to 1."""
    linear = np.linspace(0, 1, MAX_TABLE_INDEX + 1)
    signal = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.rint(255 * signal).astype(np.uint8)


def _build_tone_mapping_table(peak: float) -> np.ndarray:
    """Return the float32 gains of evenly spaced linear values from 0 to `peak`, which maps to 1.

    This is the EETF of ITU-R BT.2390: the identity up to a knee, then a Hermite spline in the PQ domain.
    """
    linear = np.linspace(0, peak, MAX_TABLE_INDEX + 1)[1:]
    signal = _encode_pq(linear)
    source_white = signal[-1]
    target_white = _encode_pq(np.ones(1))[0]
    knee = 1.5 * target_white - 0.5 * source_white
    # With the knee at that value, the spline reduces to one cubic term.
    remaining_fraction = (source_white - signal) / (source_white - knee)
    compressed = target_white - (target_white - knee) * remaining_fraction**3
    gains = _decode_pq(np.where(signal > knee, compressed, signal)) / linear
    return np.r_[1, gains].astype(np.float32)


def _compute_table_indices(values: np.ndarray) -> np.ndarray:
    """Quantize `values`, clipped to [0, 1], to indices up to `MAX_TABLE_INDEX`."""
    return (values.clip(0, 1) * MAX_TABLE_INDEX + 0.5).astype(np.uint16)


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """Apply the EOTF of SMPTE ST 2084. The result is relative to `REFERENCE_WHITE_NITS`."""
    power = signal ** (1 / _PQ_M2)
    peak_fraction = (np.maximum(power - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * power)) ** (1 / _PQ_M1)
    return peak_fraction * PQ_PEAK_NITS / REFERENCE_WHITE_NITS


def _encode_pq(linear: np.ndarray) -> np.ndarray:
    """Invert `_decode_pq`."""
    power = (linear * REFERENCE_WHITE_NITS / PQ_PEAK_NITS) ** _PQ_M1
    return ((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2


@cache
def _compute_matrices(primaries: Primaries) -> tuple[np.ndarray, np.ndarray]:
    """Return the luminance weights of `primaries`, and the matrix to linear sRGB with Bradford adaptation."""
    source_to_xyz = _compute_xyz_matrix(primaries)
    source_to_cones = _BRADFORD_MATRIX @ source_to_xyz
    srgb_to_cones = _BRADFORD_MATRIX @ _compute_xyz_matrix(SRGB_PRIMARIES)
    cone_gains = srgb_to_cones.sum(axis=1) / source_to_cones.sum(axis=1)
    gamut_matrix = np.linalg.solve(srgb_to_cones, cone_gains[:, None] * source_to_cones)
    return source_to_xyz[1].astype(np.float32), gamut_matrix.astype(np.float32)


def _compute_xyz_matrix(primaries: Primaries) -> np.ndarray:
    """Return the matrix from linear RGB to CIE XYZ."""
    x, y = np.reshape(primaries, (4, 2)).T
    chromaticities = np.array([x, y, 1 - x - y])
    white = chromaticities[:, 3] / y[3]
    return chromaticities[:, :3] * np.linalg.solve(chromaticities[:, :3], white)
