"""The mask that the review page embeds in a text chunk of a scribble PNG.

Scribbles correct a particular mask, and the user implicitly accepts the rest of it. The chunk stores that
mask with a checksum of the scribbles, while the pixels of the PNG remain ordinary scribbles.
"""

import io
import zlib
from base64 import b64decode, b64encode
from contextlib import suppress

import cv2
import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.alignment import BACKGROUND, FOREGROUND, UNKNOWN, convert_mask_to_seeds
from cosegment.storage.images.codecs import decode_grayscale, open_image
from cosegment.storage.images.label_png import decode_label_map, read_embedded_class_names

EMBEDDED_MASK_KEYWORD = "Cosegment draft"  # Keyword of the PNG text chunk.
PNG_SIGNATURE = b"\x89PNG"
LOW_RESOLUTION_SHAPE = 256, 256  # The first release embedded packed bits of this shape instead of a PNG.
MASK_THRESHOLD = 127  # Gray levels above this are foreground.


def encode_embedded_mask(scribbles: np.ndarray, mask_png: bytes) -> str:
    """Build the text chunk that binds a mask to scribbles.

    Parameters
    ----------
    scribbles : ndarray of shape (H, W), uint8
        Seeds that the user drew.
    mask_png : bytes
        PNG of the mask, or of the class map if there are several classes.

    Returns
    -------
    str
        The checksum of `scribbles`, a space, and `mask_png` in Base64.
    """
    return _format_checksum(scribbles) + b64encode(mask_png).decode()


def apply_embedded_mask(scribbles: np.ndarray, chunk_text: str) -> np.ndarray:
    """Expand scribbles to the seeds of their embedded mask.

    Parameters
    ----------
    scribbles : ndarray of shape (H, W), uint8
        Seeds that the user drew.
    chunk_text : str
        Content of the text chunk.

    Returns
    -------
    ndarray of shape (H, W), uint8
        Seeds for every pixel, or `scribbles` if the chunk is missing or corrupt or its checksum differs.
    """
    payload = _decode_payload(scribbles, chunk_text)
    with suppress(ValueError, CosegmentError):
        if not payload.startswith(PNG_SIGNATURE):
            low_resolution_mask = _unpack_low_resolution_mask(payload) * np.uint8(255)
            mask = cv2.resize(low_resolution_mask, scribbles.shape[::-1]) > MASK_THRESHOLD
            return np.where(scribbles == UNKNOWN, convert_mask_to_seeds(mask), scribbles)
        if read_embedded_class_names(payload):
            mask = decode_label_map(payload, EMBEDDED_MASK_KEYWORD) > 0
        else:
            mask = decode_grayscale(payload, EMBEDDED_MASK_KEYWORD) > MASK_THRESHOLD
        if mask.shape == scribbles.shape:
            return convert_mask_to_seeds(mask)
    return scribbles


def extract_embedded_mask_png(scribbles: np.ndarray, chunk_text: str) -> bytes:
    """Return the PNG in `chunk_text`, or b"" if there is none or its checksum does not match `scribbles`."""
    payload = _decode_payload(scribbles, chunk_text)
    return payload if payload.startswith(PNG_SIGNATURE) else b""


def read_unverified_mask_png(scribbles_png: bytes) -> bytes:
    """Return the PNG that a scribble file embeds, or b"", without decoding the scribbles for the checksum."""
    with (
        suppress(ValueError, CosegmentError),
        open_image(io.BytesIO(scribbles_png), EMBEDDED_MASK_KEYWORD) as image,
    ):
        payload = b64decode(image.info.get(EMBEDDED_MASK_KEYWORD, "").partition(" ")[2])
        return payload if payload.startswith(PNG_SIGNATURE) else b""
    return b""


def is_low_resolution_mask(scribbles: np.ndarray, chunk_text: str) -> bool:
    """Return whether `chunk_text` holds a valid mask in the first release's packed-bit format."""
    payload = _decode_payload(scribbles, chunk_text)
    return 8 * len(payload) == np.prod(LOW_RESOLUTION_SHAPE) and not payload.startswith(PNG_SIGNATURE)


def migrate_embedded_mask(scribbles: np.ndarray, chunk_text: str, mask_png: bytes, is_applied: bool) -> str:
    """Replace a low-resolution embedded mask with the current mask, if the scribbles produced that.

    Parameters
    ----------
    scribbles : ndarray of shape (H, W), uint8
        Seeds that the user drew.
    chunk_text : str
        Text chunk for which `is_low_resolution_mask` is True.
    mask_png : bytes
        PNG of the image's current mask. It must agree with `scribbles`.
    is_applied : bool
        Whether a run has used `scribbles`. If not, the current mask must also equal the embedded one at
        low resolution.

    Returns
    -------
    str
        The new text chunk, or `chunk_text` if these conditions do not hold.
    """
    with suppress(CosegmentError):
        mask = decode_grayscale(mask_png, EMBEDDED_MASK_KEYWORD) > MASK_THRESHOLD
        if mask.shape != scribbles.shape or (scribbles == np.where(mask, BACKGROUND, FOREGROUND)).any():
            return chunk_text
        if not is_applied:
            embedded = _unpack_low_resolution_mask(_decode_payload(scribbles, chunk_text))
            current = cv2.resize(
                mask.view(np.uint8), LOW_RESOLUTION_SHAPE, interpolation=cv2.INTER_NEAREST_EXACT
            )
            if not np.array_equal(current, embedded):
                return chunk_text
        return encode_embedded_mask(scribbles, mask_png)
    return chunk_text


def _decode_payload(scribbles: np.ndarray, chunk_text: str) -> bytes:
    """Return the bytes in `chunk_text`, or b"" if its checksum or its Base64 is invalid."""
    if not chunk_text:
        return b""
    checksum = _format_checksum(scribbles)
    with suppress(ValueError):
        if chunk_text.startswith(checksum):
            return b64decode(chunk_text.removeprefix(checksum))
    return b""


def _unpack_low_resolution_mask(payload: bytes) -> np.ndarray:
    """Unpack bits to a uint8 array of shape `LOW_RESOLUTION_SHAPE`."""
    return np.unpackbits(np.frombuffer(payload, np.uint8)).reshape(LOW_RESOLUTION_SHAPE)


def _format_checksum(scribbles: np.ndarray) -> str:
    """Return the CRC-32 of `scribbles` as eight hexadecimal digits and a space."""
    return f"{zlib.crc32(np.ascontiguousarray(scribbles).data):08x} "
