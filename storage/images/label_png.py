"""PNG encoding of the class maps and instance maps in the output directory."""

import io
import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo, putchunk

from cosegment.core.errors import CosegmentError
from cosegment.storage.images.codecs import convert_to_array, open_image

CLASS_NAMES_KEYWORD = "Cosegment classes"  # PNG text chunk with a JSON object from class ID to name.
INSTANCES_KEYWORD = "Cosegment instances"  # PNG text chunk with the instance map, as a PNG in Base64.
PNG_HEADER_BYTES = 33  # The signature and the IHDR chunk, after which a text chunk may be inserted.


def encode_class_map(class_map: np.ndarray, class_names: Mapping[int, str]) -> bytes:
    """Encode a class map as a PNG with the PASCAL VOC palette.

    Parameters
    ----------
    class_map : ndarray of shape (H, W), uint8
        Class ID of each pixel.
    class_names : mapping of int to str
        Name of each class ID. It is embedded so that the file stays valid if classes are renumbered.

    Returns
    -------
    bytes
        File content.
    """
    image = Image.fromarray(class_map)
    image.putpalette(VOC_PALETTE.tobytes())
    text_chunks = PngInfo()
    text_chunks.add_text(CLASS_NAMES_KEYWORD, json.dumps(class_names))
    return _encode_png(image, text_chunks)


def replace_class_names(data: bytes, class_names: Mapping[int, str]) -> bytes:
    """Return a class map PNG with new `class_names`. A file without class names is returned unchanged."""
    if read_embedded_class_names(data) in ({}, class_names):
        return data
    return encode_class_map(decode_label_map(data, CLASS_NAMES_KEYWORD), class_names)


def embed_instances(data: bytes, instance_png: bytes) -> bytes:
    """Return the mask or class map PNG `data` with `instance_png` in a text chunk."""
    chunk = io.BytesIO()
    putchunk(chunk, b"tEXt", INSTANCES_KEYWORD.encode(), b"\0", b64encode(instance_png))
    return data[:PNG_HEADER_BYTES] + chunk.getvalue() + data[PNG_HEADER_BYTES:]


def read_embedded_instances(data: bytes) -> np.ndarray | None:
    """Return the (H, W) instance map that `embed_instances` stored in `data`, or None."""
    with suppress(CosegmentError), open_image(io.BytesIO(data), INSTANCES_KEYWORD) as image:
        text = image.info.get(INSTANCES_KEYWORD)
        return decode_label_map(b64decode(text), INSTANCES_KEYWORD) if text else None
    return None


def decode_label_map(data: bytes, name: str) -> np.ndarray:
    """Decode a class map or an instance map.

    Parameters
    ----------
    data : bytes
        File content.
    name : str
        File name for error messages.

    Returns
    -------
    ndarray of shape (H, W)
        Class or instance ID of each pixel.

    Raises
    ------
    CosegmentError
        If the file cannot be decoded or has several channels.
    """
    with open_image(io.BytesIO(data), name) as image:
        label_map = convert_to_array(image)
        if label_map.ndim != 2:
            raise CosegmentError(f"{name}: contains colors instead of IDs. Restore it, or run again.")
        return label_map


def read_embedded_class_names(data: bytes) -> dict[int, str]:
    """Return the class names that `encode_class_map` stored in `data`, or {} for any other file."""
    with suppress(CosegmentError), open_image(io.BytesIO(data), CLASS_NAMES_KEYWORD) as image:
        if image.mode == "P":
            return parse_class_names_json(str(image.info.get(CLASS_NAMES_KEYWORD, "")))
    return {}


def parse_class_names_json(text: str) -> dict[int, str]:
    """Parse a JSON object from class ID to name. Return {} if `text` is malformed."""
    with suppress(ValueError, AttributeError, RecursionError):
        return {int(class_id): str(name) for class_id, name in json.loads(text).items()}
    return {}


def get_class_color(class_id: int) -> str:
    """Return the palette color of a class as "#rrggbb"."""
    return f"#{VOC_PALETTE[class_id].tobytes().hex()}"


def _encode_png(image: Image.Image, text_chunks: PngInfo) -> bytes:
    """Encode `image` and `text_chunks` at the fastest compression level."""
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=1, pnginfo=text_chunks)
    return stream.getvalue()


def _build_voc_palette() -> np.ndarray:
    """Return the (256, 3) uint8 PASCAL VOC palette: bit 3k + c of an index is bit 7 - k of channel c."""
    indices = np.arange(256)[:, None, None]
    channel, bit_group = np.ogrid[:3, :3]
    bits = (indices >> (3 * bit_group + channel)) & 1
    return (bits << (7 - bit_group)).sum(axis=2).astype(np.uint8)


VOC_PALETTE = _build_voc_palette()
