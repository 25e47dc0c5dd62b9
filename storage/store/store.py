"""The Zarr store: immutable records under content-derived keys, and run metadata.

See `docs/reference/store.md`.
"""

import json
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import zict
from zarr.buffer.cpu import Buffer
from zarr.storage import LocalStore

from cosegment.core.errors import CosegmentError, format_option
from cosegment.core.schema import SchemaError, get_schema
from cosegment.storage.filesystem.retry import call_with_retry, resolve_store_url, to_absolute_url
from cosegment.storage.filesystem.urls import is_local_url, redact_url
from cosegment.storage.store.record_types import get_short_name
from cosegment.storage.store.serialization import Ref, SerializedRecord, deserialize_record
from cosegment.storage.store.zarr_format import (
    CHUNK_FILE,
    METADATA_FILE,
    decode_chunk,
    encode_array_metadata,
    encode_chunk,
    encode_group_metadata,
)

STORE_FORMAT_VERSION = 3
STORE_FORMAT_ATTRIBUTE = "cosegment_format"
MAX_CACHE_BYTES = 256 * 2**20  # Enough for all records of a few dozen images.
RECORD_OVERHEAD_BYTES = 2048  # Approximate size of a record's Python objects, excluding array data.
CONNECT_TIMEOUT_SECONDS = 8.0  # If the first request fails, a wrong URL is more likely than an outage.

# Raised while decoding a chunk, its metadata or a record header that is missing or corrupt.
DECODING_ERRORS = (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, ModuleNotFoundError)

# Maps (store, key) to (record, serialized size in bytes).
_cache: zict.LRU = zict.LRU(MAX_CACHE_BYTES, {}, weight=lambda _, entry: entry[1] + RECORD_OVERHEAD_BYTES)
_cache_lock = threading.Lock()
_get_local_store = lru_cache(maxsize=16)(LocalStore)


class CorruptRecordError(CosegmentError):
    """A record is missing or cannot be decoded."""


def _get_key_prefix(record: object) -> str:
    """Return the stored name of the record's type in lower case, or the name of its built-in type."""
    schema = get_schema(type(record))
    return (get_short_name(schema.name) if schema else type(record).__name__).lower()


@dataclass(frozen=True)
class Store:
    """A handle to a store. It holds no connection, so it can be pickled and sent to workers.

    Attributes
    ----------
    url : str
        Absolute path or fsspec URL of the store.
    session_id : str or None
        Handles with the same session ID share a per-process record cache. None disables caching.
    """

    url: str
    session_id: str | None = None

    def __repr__(self) -> str:
        return f"Store({redact_url(self.url)!r})"

    @classmethod
    def open(cls, url: str, create: bool = False) -> Store:
        """Open a store and check its format version.

        Parameters
        ----------
        url : str
            Local path or fsspec URL.
        create : bool, optional
            Open for writing: create the store if `url` is empty, and update an older format version.

        Returns
        -------
        Store
            A handle without a cache. See `start_session`.

        Raises
        ------
        CosegmentError
            If `url` is inaccessible, is not a store, or has a newer format version.
        """
        store = cls(to_absolute_url(url))
        current_attributes = {STORE_FORMAT_ATTRIBUTE: STORE_FORMAT_VERSION}
        root_attributes = call_with_retry(
            store.url, partial(store._fetch_attributes, ""), CONNECT_TIMEOUT_SECONDS
        )
        if root_attributes is None and create:
            # Temporary files may belong to another run that is creating the same store.
            if all(name.endswith(".partial") for name in store._list_directory("")):
                store.write_attributes("", current_attributes)
            root_attributes = store.read_attributes("")
            if root_attributes is None:
                raise CosegmentError(
                    f"{redact_url(url)} contains other files and is not a Cosegment store. "
                    f"Set {format_option('store')} to an empty directory."
                )

        version = (root_attributes or {}).get(STORE_FORMAT_ATTRIBUTE)
        if not isinstance(version, int):
            raise CosegmentError(f"There is no Cosegment store at {redact_url(url)}.")
        if version > STORE_FORMAT_VERSION:
            raise CosegmentError(
                f"The store {redact_url(url)} has format {version}, and this release reads formats up to "
                f"{STORE_FORMAT_VERSION}. Upgrade Cosegment, or set {format_option('store')} to another path."
            )
        if create:
            if version < STORE_FORMAT_VERSION:
                # Existing records remain readable and are not rewritten.
                store.write_attributes("", current_attributes)
            for group in ("records", "runs"):
                if store.read_attributes(group) is None:
                    store.write_attributes(group, {})
        return store

    def start_session(self) -> Store:
        """Return a handle that caches records. It does not see the cached records of earlier sessions."""
        return Store(self.url, secrets.token_hex(8))

    def get_ref(self, key: str) -> Ref[Any]:
        """Return a reference to the record under `key`, without accessing the store."""
        return Ref(key, self)

    def has_record(self, key: str) -> bool:
        """Return whether a record was completely written. Its content is not verified."""
        return self._call_with_retry(self._path_exists, f"records/{key}/{METADATA_FILE}")

    def verify_record(self, key: str) -> bool:
        """Return whether a record and all its child records can be loaded."""
        try:
            self.load(key)
        except CorruptRecordError:
            return False
        return all(map(self.verify_record, self.get_child_keys(key)))

    def get_child_keys(self, key: str) -> list[str]:
        """Return the `child_keys` that the record was saved with."""
        attributes = self.read_attributes(f"records/{key}") or {}
        return attributes.get("parts", [])

    def save(self, key: str, record: object, child_keys: Sequence[str] = ()) -> None:
        """Store a record under a key that the caller derived from its inputs.

        Parameters
        ----------
        key : str
            Key of the record.
        record : object
            Any value that `SerializedRecord` accepts.
        child_keys : sequence of str, optional
            Keys of separately stored records that this record is incomplete without.
        """
        self._write_record(key, SerializedRecord(record), child_keys)

    def save_by_content[T](self, record: T, key_prefix: str = "") -> Ref[T]:
        """Store a record under a key derived from its content, unless a valid copy exists.

        Parameters
        ----------
        record : object
            Any value that `SerializedRecord` accepts.
        key_prefix : str, optional
            Start of the key. The default is the stored name of the record's type, in lower case.

        Returns
        -------
        Ref
            A reference to the stored record.
        """
        serialized = SerializedRecord(record)
        key = f"{key_prefix or _get_key_prefix(record)}-{serialized.compute_digest()}"
        if not (self.has_record(key) and self.verify_record(key)):
            self._write_record(key, serialized, ())
        return self.get_ref(key)

    def load(self, key: str) -> Any:
        """Return the record under `key`, from the cache if possible.

        Raises
        ------
        CorruptRecordError
            If the record is missing or cannot be decoded. A record with corrupt bytes is also marked
            incomplete, so that the next run recomputes it.
        """
        with _cache_lock:
            if cache_entry := _cache.get((self, key)):
                return cache_entry[0]
        return self._call_with_retry(self._read_record, key)

    def read_attributes(self, path: str) -> dict[str, Any] | None:
        """Return the attributes of the group or array at `path`, or None if there is none."""
        return self._call_with_retry(self._fetch_attributes, path)

    def write_attributes(self, path: str, attributes: dict[str, Any]) -> None:
        """Create the group at `path`, or replace its attributes atomically."""
        metadata_path = f"{path}/{METADATA_FILE}".lstrip("/")
        self._call_with_retry(self._write_file, metadata_path, encode_group_metadata(attributes))

    def list_children(self, path: str) -> list[str]:
        """Return the sorted names of the members of the group at `path`."""
        return sorted(self._list_directory(path) - {METADATA_FILE})

    def remove(self, path: str) -> None:
        """Delete the group or record at `path`."""
        # Delete the metadata first, so that a partially deleted record never appears complete.
        self._call_with_retry(self._delete_path, f"{path}/{METADATA_FILE}")
        self._call_with_retry(self._delete_path, path)

    def _write_record(self, key: str, serialized: SerializedRecord, child_keys: Sequence[str]) -> None:
        """Write a record's chunk, and then its metadata, which marks the record complete."""
        buffer = serialized.to_bytes()
        metadata = encode_array_metadata(buffer.size, child_keys)
        self._call_with_retry(self._write_file, f"records/{key}/{CHUNK_FILE}", encode_chunk(buffer))
        self._call_with_retry(self._write_file, f"records/{key}/{METADATA_FILE}", metadata)
        self._deserialize_and_cache(key, buffer)

    def _read_record(self, key: str) -> Any:
        """Read a record from the file system, or raise `CorruptRecordError`."""
        filesystem, directory = self._resolve_path(f"records/{key}")
        metadata = None
        buffer = None
        try:
            metadata = filesystem.cat_file(f"{directory}/{METADATA_FILE}")
            buffer = decode_chunk(metadata, filesystem.cat_file(f"{directory}/{CHUNK_FILE}"))
            return self._deserialize_and_cache(key, buffer)
        except SchemaError as error:
            raise CorruptRecordError(
                f"Cannot read {key} in the store {redact_url(self.url)}: {error}. "
                "If a later release wrote it, upgrade Cosegment."
            ) from error
        except DECODING_ERRORS as error:
            # Invalidate only corrupt bytes. A chunk with a valid checksum may come from another release,
            # and a record without metadata may still be being written.
            if buffer is None and metadata is not None:
                with suppress(OSError):
                    self._delete_path(f"records/{key}/{METADATA_FILE}")
            raise CorruptRecordError(
                f"{key} is corrupt or missing in the store {redact_url(self.url)}. Run again to restore it."
            ) from error

    def _deserialize_and_cache(self, key: str, buffer: np.ndarray) -> Any:
        """Return the record in `buffer`, and cache it if this handle has a session."""
        record = deserialize_record(buffer, self.get_ref)
        if self.session_id:
            with _cache_lock:
                _cache[self, key] = (record, buffer.nbytes)
        return record

    def _fetch_attributes(self, path: str) -> dict[str, Any] | None:
        """Read the attributes at `path` without retries. Return None if they are missing or corrupt."""
        filesystem, metadata_path = self._resolve_path(f"{path}/{METADATA_FILE}".lstrip("/"))
        try:
            return dict(json.loads(filesystem.cat_file(metadata_path))["attributes"])
        except (NotADirectoryError, *DECODING_ERRORS):
            return None

    def _list_directory(self, path: str) -> set[str]:
        """Return the names in the directory at `path`. A missing directory is treated as empty."""

        def list_paths() -> list[str]:
            filesystem, directory = self._resolve_path(path)
            try:
                return filesystem.ls(directory, detail=False)
            except FileNotFoundError:
                return []

        return {child.rstrip("/").rpartition("/")[2] for child in self._call_with_retry(list_paths)}

    def _path_exists(self, path: str) -> bool:
        """Return whether `path` exists in the store."""
        filesystem, full_path = self._resolve_path(path)
        return filesystem.exists(full_path)

    def _write_file(self, path: str, data: bytes) -> None:
        """Write a file. Object stores do this atomically, and so does Zarr's `LocalStore`."""
        if is_local_url(self.url):
            _get_local_store(to_absolute_url(self.url)).set_sync(path, Buffer.from_bytes(data))
        else:
            filesystem, full_path = self._resolve_path(path)
            filesystem.pipe_file(full_path, data)

    def _delete_path(self, path: str) -> None:
        """Delete a metadata file or a directory tree, if it exists."""
        filesystem, full_path = self._resolve_path(path)
        with suppress(FileNotFoundError):
            if path.endswith(METADATA_FILE):
                filesystem.rm_file(full_path)
            else:
                filesystem.rm(full_path, recursive=True)

    def _resolve_path(self, path: str) -> tuple[Any, str]:
        """Return the store's file system, and the full path in it for the relative `path`."""
        filesystem, root = resolve_store_url(self.url)
        return filesystem, f"{root.rstrip('/')}/{path}".rstrip("/")

    def _call_with_retry[R](self, request: Callable[..., R], *arguments: object) -> R:
        """Call ``request(*arguments)``, and retry transient failures of a remote store."""
        return call_with_retry(self.url, partial(request, *arguments))
