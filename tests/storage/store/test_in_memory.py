"""The in-memory overlay on a store."""

import gc
import weakref

import numpy as np

from cosegment.storage.store.in_memory import InMemoryStore
from cosegment.storage.store.store import Store


def test_in_memory_store_reads_backing_store_without_writing_to_it(tmp_path):
    backing_store = Store.open(str(tmp_path), create=True)
    persistent_ref = backing_store.save_by_content(np.arange(3))
    overlay = InMemoryStore(backing_store.url)
    overlay.save("new", (persistent_ref, overlay.save_by_content(np.arange(4))))
    assert [len(ref.load()) for ref in overlay.load("new")] == [3, 4]
    assert backing_store.list_children("records") == [persistent_ref.key]


def test_in_memory_store_frees_records_without_garbage_collection(tmp_path):
    gc.disable()
    try:
        overlay = InMemoryStore(str(tmp_path))
        overlay.save("parent", (overlay.save_by_content(np.arange(4)), np.arange(5)))
        buffer_reference = weakref.ref(overlay.load("parent")[1].base)
        del overlay
        assert buffer_reference() is None
    finally:
        gc.enable()
