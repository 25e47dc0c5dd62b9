"""Serialize records without pickle, as a JSON header followed by raw arrays.

See `docs/reference/store.md`.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from cosegment.core.schema import get_schema, get_stored_fields, to_arguments
from cosegment.storage.store.record_types import resolve_record_type

ALIGNMENT = 64  # Bytes. Arrays are read without a copy, and SIMD code is fastest on cache line boundaries.
LENGTH_BYTES = 8  # Size of the little-endian integer that holds the header's length.
DIGEST_DIGITS = 32  # Hexadecimal digits. 128 bits prevent accidental collisions and fit in a file name.


class Loader(Protocol):
    """A source of records."""

    def load(self, key: str) -> Any:
        """Return the record that is stored under `key`."""


@dataclass(frozen=True)
class Ref[T]:
    """A lazy reference to a record.

    Attributes
    ----------
    key : str
        Key of the record. References with equal keys are equal.
    store : Loader
        Store that contains the record.
    """

    key: str
    store: Loader = dataclasses.field(compare=False, repr=False)

    def load(self) -> T:
        """Load the record. Its arrays are read-only, because other readers share them."""
        return self.store.load(self.key)


@dataclass(frozen=True)
class Unhashed[T]:
    """A wrapper for an argument that does not affect the result, such as a file's path.

    Its `value` is neither hashed nor stored.
    """

    value: T


class SerializedRecord:
    """A value split into a JSON header and the arrays that the header describes.

    Parameters
    ----------
    value : object
        A scalar, string, numeric array, `Ref`, `Unhashed` or `stored_type` instance, or a tuple, list or
        string-keyed dict of these.

    Attributes
    ----------
    header : bytes
        JSON description of `value`.
    arrays : list of ndarray of shape (n_bytes,), dtype uint8
        Raw bytes of each array in `value`.
    referenced_keys : list of str
        Key of each `Ref` in `value`.

    Raises
    ------
    TypeError
        If `value` contains any other type.
    """

    def __init__(self, value: object) -> None:
        self.arrays: list[np.ndarray] = []
        self.referenced_keys: list[str] = []
        self._data_size = 0
        self.header = json.dumps(self._encode_value(value), separators=(",", ":")).encode()

    def compute_digest(self) -> str:
        """Return the truncated hexadecimal SHA-256 digest of the header and the arrays."""
        hasher = hashlib.sha256(self.header)
        for array in self.arrays:
            hasher.update(array.data)
        return hasher.hexdigest()[:DIGEST_DIGITS]

    def to_bytes(self) -> np.ndarray:
        """Return the length-prefixed header and the aligned arrays as one uint8 array of shape (n_bytes,)."""
        prefixed_header = len(self.header).to_bytes(LENGTH_BYTES, "little") + self.header
        buffer = np.zeros(_align_size(len(prefixed_header)) + self._data_size, np.uint8)
        offset = 0
        for block in (np.frombuffer(prefixed_header, np.uint8), *self.arrays):
            buffer[offset : offset + block.size] = block
            offset += _align_size(block.size)
        return buffer

    def _encode_value(self, value: Any) -> Any:
        """Return the JSON description of `value`, and collect its arrays and references."""
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case Ref(key):
                self.referenced_keys.append(key)
                return {"ref": key}
            case Unhashed():
                return None
            case tuple() | list():
                return [self._encode_value(item) for item in value]
            case dict() if all(isinstance(name, str) for name in value):
                return {"dict": {name: self._encode_value(item) for name, item in value.items()}}
            case np.ndarray() if value.dtype.kind in "biufc":
                offset = self._data_size
                self._data_size += _align_size(value.nbytes)
                self.arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
                return {"array": value.dtype.str, "shape": value.shape, "offset": offset}
        if schema := get_schema(type(value)):
            fields = {name: self._encode_value(item) for name, item in get_stored_fields(value).items()}
            return {"type": schema.name, "fields": fields}
        raise TypeError(f"A record cannot contain a value of type {type(value).__name__}.")


def deserialize_record(buffer: np.ndarray, make_ref: Callable[[str], Ref[Any]]) -> Any:
    """Reconstruct a value from the result of `SerializedRecord.to_bytes`.

    Parameters
    ----------
    buffer : ndarray of shape (n_bytes,), dtype uint8
        Serialized record.
    make_ref : callable
        Returns the `Ref` for a key.

    Returns
    -------
    object
        The value. Lists become tuples, and arrays are read-only views of `buffer`.

    Raises
    ------
    SchemaError
        If the record has an unknown type, or an unknown or missing field.
    """
    header_end = LENGTH_BYTES + int.from_bytes(buffer[:LENGTH_BYTES].tobytes(), "little")
    header = json.loads(buffer[LENGTH_BYTES:header_end].tobytes())
    array_data = buffer[_align_size(header_end) :]
    array_data.flags.writeable = False
    return _decode_value(header, array_data, make_ref)


def _decode_value(description: Any, array_data: np.ndarray, make_ref: Callable[[str], Ref[Any]]) -> Any:
    """Reconstruct a value from its JSON description.

    A recursive closure would form a reference cycle, and keep `array_data` alive until garbage collection.
    """
    match description:
        case list():
            return tuple(_decode_value(item, array_data, make_ref) for item in description)
        case {"ref": key}:
            return make_ref(key)
        case {"array": dtype, "shape": shape, "offset": offset}:
            return np.frombuffer(array_data, dtype, math.prod(shape), offset).reshape(shape)
        case {"type": type_name, "fields": fields}:
            record_type = resolve_record_type(type_name)
            arguments = to_arguments(record_type, fields)
            return record_type(
                **{name: _decode_value(item, array_data, make_ref) for name, item in arguments.items()}
            )
        case {"dict": items}:
            return {name: _decode_value(item, array_data, make_ref) for name, item in items.items()}
    return description


def _align_size(size: int) -> int:
    """Round `size` up to a multiple of `ALIGNMENT`."""
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
