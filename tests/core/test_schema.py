import dataclasses
import json

import numpy as np
import pytest

from cosegment.core.schema import (
    SchemaError,
    from_json_fields,
    get_schema,
    get_stored_fields,
    stored_as,
    stored_type,
    to_arguments,
)
from cosegment.storage.store.record_types import RECORD_MODULES, get_short_name, resolve_record_type
from cosegment.storage.store.serialization import SerializedRecord, deserialize_record

STORED_NAMES = " ".join(RECORD_MODULES.values()).split()


def migrate_sample(stored_fields):
    if "diameter" in stored_fields:
        stored_fields["r"] = stored_fields.pop("diameter") / 2
    return stored_fields


@stored_type("Sample", migrate=migrate_sample)
class Sample:
    radius: float = stored_as("r")
    name: str | None = stored_as("n", default=None)
    tags: tuple[str, ...] = stored_as("t", default=(), added_in="0.2.0")


def rename_identifiers(record_type):
    """Return a copy of `record_type` with another class name and other field names."""
    schema = get_schema(record_type)
    declarations = {f"renamed_{index}": stored_as(name) for index, name in enumerate(schema.attributes)}
    namespace = declarations | {"__annotations__": dict.fromkeys(declarations, object)}
    return stored_type(schema.name)(type("Renamed", (), namespace))


def pack_layout(layout):
    text = json.dumps(layout).encode()
    return np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)


@pytest.mark.parametrize("stored_name", STORED_NAMES)
def test_serialization_after_renaming_identifiers_keeps_bytes_and_key(stored_name):
    record_type = resolve_record_type(stored_name)
    values = [np.arange(index + 1) for index in range(len(dataclasses.fields(record_type)))]
    original = SerializedRecord(record_type(*values))
    renamed = SerializedRecord(rename_identifiers(record_type)(*values))
    assert renamed.compute_digest() == original.compute_digest()
    assert renamed.to_bytes().tobytes() == original.to_bytes().tobytes()


def test_resolve_record_type_with_format_1_prefix_finds_one_type_per_name():
    assert len(STORED_NAMES) == len(set(STORED_NAMES))
    for name in STORED_NAMES:
        assert get_short_name(get_schema(resolve_record_type(f"cosegment.moved:{name}")).name) == name


@pytest.mark.parametrize(
    "stored_fields, expected",
    [
        ({"top": 0, "bottom": 1, "left": 0}, "Box lacks the field 'right'"),
        ({"top": 0, "bottom": 1, "left": 0, "right": 1, "depth": 1}, "Box has the unknown field 'depth'"),
    ],
)
def test_deserialization_with_missing_or_unknown_field_raises(stored_fields, expected):
    with pytest.raises(SchemaError, match=expected):
        deserialize_record(pack_layout({"type": "Box", "fields": stored_fields}), None)


def test_to_arguments_with_missing_field_that_has_a_default_raises():
    with pytest.raises(SchemaError, match="lacks the field 'n'"):
        to_arguments(Sample, {"r": 1.0})


def test_from_json_fields_with_earlier_format_migrates():
    assert from_json_fields(Sample, {"diameter": 3.0, "n": "a"}) == Sample(1.5, "a", ())


def test_from_json_fields_inverts_get_stored_fields():
    sample = Sample(2.0, "\udcff", ("a", "b"))
    assert from_json_fields(Sample, json.loads(json.dumps(get_stored_fields(sample)))) == sample


def test_from_json_fields_with_wrong_type_raises():
    with pytest.raises(ValueError, match="radius"):
        from_json_fields(Sample, {"r": "wide", "n": None})


def test_stored_type_with_undeclared_field_raises():
    with pytest.raises(TypeError, match=r"Undeclared\.value"):
        stored_type("Undeclared")(type("Undeclared", (), {"__annotations__": {"value": int}}))


def test_serialization_of_undeclared_subclass_raises():
    with pytest.raises(TypeError, match="cannot contain"):
        SerializedRecord(type("Subclass", (Sample,), {})(1.0))
