"""Color metadata other than ICC transforms: CICP code points, PNG chromaticities and EXIF."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags
from PIL.ImageFile import ImageFile

from cosegment.storage.images.color_encoding import (
    ADOBE_RGB_PRIMARIES,
    SRGB_PRIMARIES,
    TRANSFER_GAMMA_22,
    TRANSFER_HLG,
    TRANSFER_PQ,
    ColorEncoding,
)
from cosegment.storage.images.png_chunks import iter_png_chunks

CHROMATICITY_TOLERANCE = 0.02  # Primaries this close to those of sRGB are taken as sRGB.
PNG_GAMMA_TOLERANCE = 0.01  # Of a gAMA chunk from 1 / 2.2.
ICC_CICP_SIGNATURE = b"cicp\0\0\0\0"  # Type and reserved bytes of the tag, followed by four code points.
DCF_ADOBE_RGB_INDEX = "R03"  # EXIF InteroperabilityIndex with which cameras mark Adobe RGB.


def read_color_encoding(image: ImageFile, data: bytes) -> ColorEncoding | None:
    """Return the color encoding that an image file declares.

    Parameters
    ----------
    image : ImageFile
        The opened file.
    data : bytes
        Its content.

    Returns
    -------
    ColorEncoding or None
        None if the samples are sRGB, or if the file's ICC profile describes them.
    """
    if image.format == "PNG" and (code_points := _read_png_code_points(data)):
        return _parse_code_points(code_points)  # The chunk takes precedence over a profile.
    if icc_profile := image.info.get("icc_profile"):
        # The transforms in an HDR profile are only a fallback for its code points.
        encoding = _parse_code_points(icc_profile.partition(ICC_CICP_SIGNATURE)[2][:4])
        return encoding if encoding and encoding.transfer in (TRANSFER_PQ, TRANSFER_HLG) else None
    if image.format in ("HEIF", "AVIF"):
        return _read_heif_encoding(data)
    if image.format == "PNG":
        return _read_png_chromaticities(image)
    return _read_exif_encoding(image)


def read_heif_metadata(data: bytes) -> dict[str, Any]:
    """Return the metadata of a HEIF or AVIF file's primary image. Pillow omits it for AVIF."""
    import pillow_heif

    # libheif rejects some files that libavif decodes.
    with suppress(ValueError, SyntaxError, RuntimeError, EOFError):
        return pillow_heif.open_heif(io.BytesIO(data)).info
    return {}


def _read_heif_encoding(data: bytes) -> ColorEncoding | None:
    """Return the encoding in the `colr` box, or else in the bitstream. The decoders expand the range."""
    if profile := read_heif_metadata(data).get("nclx_profile"):
        return ColorEncoding.from_code_points(profile["color_primaries"], profile["transfer_characteristics"])

    import av

    with suppress(av.FFmpegError), av.open(io.BytesIO(data), "r", "mov", {"skip_frame": "all"}) as container:
        for stream in container.streams.video:
            if codec := stream.codec_context:
                return ColorEncoding.from_code_points(codec.color_primaries, codec.color_trc)
    return None


def _parse_code_points(code_points: bytes) -> ColorEncoding | None:
    """Parse the bytes for primaries, transfer, matrix and range. Other lengths give None."""
    if len(code_points) != 4:
        return None
    primaries, transfer, _, full_range_flag = code_points
    return ColorEncoding.from_code_points(primaries, transfer, bool(full_range_flag))


def _read_png_code_points(data: bytes) -> bytes:
    """Return the content of the cICP chunk, which Pillow discards, or b"" if there is none."""
    stream = io.BytesIO(data)
    for chunk_type, length in iter_png_chunks(stream):
        if chunk_type == b"cICP":
            return stream.read(length)
        if chunk_type == b"IDAT":
            break
    return b""


def _read_png_chromaticities(image: ImageFile) -> ColorEncoding | None:
    """Return the encoding of a color PNG whose cHRM chunk declares another gamut, at a gamma of 2.2."""
    chromaticities = image.info.get("chromaticity", ())
    has_standard_gamma = abs(image.info.get("gamma", 0) - 1 / 2.2) < PNG_GAMMA_TOLERANCE
    is_color = image.mode in ("RGB", "RGBA", "P")
    if "srgb" in image.info or len(chromaticities) != 8 or not has_standard_gamma or not is_color:
        return None
    primaries = (*chromaticities[2:], *chromaticities[:2])  # The chunk starts with the white point.
    is_srgb = np.allclose(primaries, SRGB_PRIMARIES, atol=CHROMATICITY_TOLERANCE)
    # The white point must lie inside the triangle of the primaries.
    edges = np.reshape(primaries[:6], (3, 2)) - primaries[6:]
    is_valid = (np.linalg.det(np.stack([edges, np.roll(edges, -1, axis=0)], axis=1)) > 0).all()
    return ColorEncoding(primaries, TRANSFER_GAMMA_22) if is_valid and not is_srgb else None


def _read_exif_encoding(image: ImageFile) -> ColorEncoding | None:
    """Return Adobe RGB if EXIF declares it. Cameras embed no profile for it."""
    # The byte search spares ordinary files the parsing of two further directories.
    if image.mode == "RGB" and DCF_ADOBE_RGB_INDEX.encode() in image.info.get("exif", b""):
        with suppress(KeyError, SyntaxError, ValueError):
            tags = image.getexif().get_ifd(ExifTags.IFD.Interop)
            if tags.get(ExifTags.Interop.InteropIndex) == DCF_ADOBE_RGB_INDEX:
                return ColorEncoding(ADOBE_RGB_PRIMARIES, TRANSFER_GAMMA_22)
    return None
