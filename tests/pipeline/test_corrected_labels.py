"""Tests of the migration of the corrected labels in store format 2."""

import numpy as np
import pytest

from cosegment.core.schema import stored_as, stored_type
from cosegment.pipeline.job import JobEntry
from cosegment.storage.store.serialization import SerializedRecord, deserialize_record
from cosegment.storage.store.store import Store

CLASS_MAP = np.array([[0, 3, 254]], np.uint8)
INSTANCE_MAP = np.array([[0, 300, 65535]], np.uint16)


@stored_type("Entry")
class Format2Entry:
    """A job entry with the fields that store format 2 wrote."""

    painted: str = stored_as("painted")
    name: str = stored_as("name", default="image")
    group: str = stored_as("group", default="")
    origin: str = stored_as("origin", default="")
    photo: str = stored_as("photo", default="")
    stored: bool = stored_as("stored", default=False)
    skipped: None = stored_as("skipped", default=None)
    label: str = stored_as("label", default="mended")
    marks: None = stored_as("marks", default=None)
    given_label: None = stored_as("given_label", default=None)
    given: None = stored_as("given", default=None)


@pytest.mark.parametrize(
    ("packed", "expected_instance_map"),
    [(CLASS_MAP, None), (np.array([[0, 0x012C03, 0xFFFFFE]], np.uint32), INSTANCE_MAP)],
)
def test_format_2_entry_with_packed_labels_loads_classes_and_instances(
    tmp_path, packed, expected_instance_map
):
    store = Store.open(str(tmp_path / "store"), create=True)
    key = store.save_by_content(packed, "marks").key
    entry = Format2Entry(key)

    for _ in range(2):  # The migrated entry is stored again by the next run.
        entry = deserialize_record(SerializedRecord(entry).to_bytes(), store.get_ref)
        assert isinstance(entry, JobEntry)
        assert key in entry.annotation.keys
        labels = entry.annotation.bind_store(store).load_corrected_labels()
        np.testing.assert_array_equal(labels.class_map, CLASS_MAP, strict=True)
        np.testing.assert_array_equal(labels.instance_map, expected_instance_map, strict=True)
