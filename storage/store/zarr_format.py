"""Encode a record as a single-chunk Zarr v3 array, and run metadata as the attributes of a group.

`zarr.Array` is not used because it dispatches each operation to another thread. For a small record, that
takes several times as long as decoding.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numcodecs import CRC32C, Zstd

CHUNK_FILE = "c.0"
METADATA_FILE = "zarr.json"
ZSTD_LEVEL = 1  # Favors speed over compression ratio.


def encode_group_metadata(attributes: dict[str, Any]) -> bytes:
    """Return the metadata file of a group with the JSON-serializable `attributes`."""
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def encode_array_metadata(size: int, child_keys: Sequence[str]) -> bytes:
    """Return the metadata file of a record of `size` uncompressed bytes."""
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [size],
        "data_type": "uint8",
        "fill_value": 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [size]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [
            {"name": "bytes"},
            {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}},
            {"name": "crc32c"},
        ],
        "attributes": {"parts": list(child_keys)},
    }
    return json.dumps(metadata).encode()


def encode_chunk(buffer: np.ndarray) -> bytes:
    """Compress a uint8 array of shape (n_bytes,), and append a checksum."""
    return bytes(CRC32C().encode(Zstd(ZSTD_LEVEL).encode(buffer)))


def decode_chunk(metadata: bytes, chunk: bytes) -> np.ndarray:
    """Verify and decompress `chunk` to a uint8 array of shape (n_bytes,).

    If `metadata` or `chunk` is corrupt, this raises one of `store.DECODING_ERRORS`, usually `ValueError`.
    """
    try:
        buffer = np.frombuffer(Zstd().decode(CRC32C().decode(chunk)), np.uint8)
    except RuntimeError as error:
        # Callers must distinguish this from a file system's RuntimeError, which implies no corruption.
        raise ValueError(error) from error
    return buffer.reshape(json.loads(metadata)["shape"])
