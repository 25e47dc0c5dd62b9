"""An in-memory overlay on a store."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cosegment.storage.store.serialization import Ref, SerializedRecord, deserialize_record
from cosegment.storage.store.store import Store


@dataclass(frozen=True, repr=False)
class InMemoryStore(Store):
    """A store that reads existing records from `url`, and keeps new records in memory for its lifetime."""

    _records: dict[str, Any] = field(default_factory=dict, compare=False)

    def has_record(self, key: str) -> bool:
        """Return whether the record is in memory, or is valid in the backing store.

        A record in the backing store is verified, because no repair pass runs on an overlay.
        """
        if key in self._records:
            return True
        return self._backing_store.has_record(key) and self._backing_store.verify_record(key)

    def load(self, key: str) -> Any:
        """Return the record from memory, or else from the backing store."""
        if key in self._records:
            return self._records[key]
        return self._backing_store.load(key)

    @property
    def _backing_store(self) -> Store:
        """The persistent store at `url`."""
        return Store(self.url, self.session_id)

    def _write_record(self, key: str, serialized: SerializedRecord, child_keys: Sequence[str]) -> None:
        """Keep a record in memory, with the types and layouts that a persistent store would return."""
        # A strong reference would form a cycle, and keep all records alive until garbage collection.
        make_ref = partial(Ref, store=weakref.proxy(self))
        self._records[key] = deserialize_record(serialized.to_bytes(), make_ref)
