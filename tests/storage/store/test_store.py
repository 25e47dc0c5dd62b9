"""Serialization, caching, corruption handling and format checks of the store."""

import errno
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from cosegment.core.errors import CosegmentError
from cosegment.core.schema import stored_as, stored_type
from cosegment.pipeline import records
from cosegment.storage.filesystem.retry import call_with_retry
from cosegment.storage.store import record_types
from cosegment.storage.store import store as store_module
from cosegment.storage.store.serialization import SerializedRecord, Unhashed, deserialize_record
from cosegment.storage.store.store import CorruptRecordError, Store

RANDOM_BYTES = np.random.default_rng(0).integers(0, 256, 4000, np.uint8)
NUMERIC_DTYPES = npst.boolean_dtypes() | npst.integer_dtypes() | npst.floating_dtypes()


@stored_type("Sample")
class Sample:
    values: np.ndarray = stored_as("values")
    extra: object = stored_as("extra", default=None)


@pytest.fixture(autouse=True)
def register_sample_type(monkeypatch):
    monkeypatch.setattr(records, "Sample", Sample, raising=False)
    stored_names = record_types.RECORD_MODULES["pipeline.records"]
    monkeypatch.setitem(record_types.RECORD_MODULES, "pipeline.records", f"{stored_names} Sample")


@pytest.fixture
def store(tmp_path):
    return Store.open(str(tmp_path / "store.zarr"), create=True).start_session()


def reopen_store(store):
    """Return a handle to the same store with an empty cache."""
    return Store.open(store.url).start_session()


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def compute_digest(value):
    return SerializedRecord(value).compute_digest()


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:100])


def create_directory_with_file(directory, file_name, text):
    directory.mkdir()
    (directory / file_name).write_text(text)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(npst.arrays(NUMERIC_DTYPES, npst.array_shapes(min_dims=0, min_side=0)), max_size=3))
def test_serialization_round_trips_any_dtype_shape_and_memory_order(arrays):
    transposed_arrays = [array.T for array in arrays]
    restored_arrays = deserialize_record(SerializedRecord(transposed_arrays).to_bytes(), None)
    for actual, expected in zip(restored_arrays, transposed_arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("url_template", ["{}/plain", "{}/50% #1 [é]::x?", "file://{}/url", "memory://{}"])
def test_nested_record_round_trips_at_any_url(tmp_path, url_template):
    store = Store.open(url_template.format(tmp_path), create=True)
    child_ref = store.save_by_content(Sample(RANDOM_BYTES[:3]))
    store.save("parent", Sample(RANDOM_BYTES, (child_ref, {"é": float("inf")}, True)))

    record = reopen_store(store).load("parent")

    loaded_ref, mapping, flag = record.extra
    assert np.array_equal(record.values, RANDOM_BYTES)
    assert np.array_equal(loaded_ref.load().values, RANDOM_BYTES[:3])
    assert mapping == {"é": float("inf")}
    assert flag is True


def test_load_returns_same_record_from_cache_and_from_disk(store):
    array = np.zeros(3)
    store.save("key", Sample(array, [np.float32(0.5)]))
    array[0] = 1
    for record in (store.load("key"), reopen_store(store).load("key")):
        assert record.extra == (0.5,)
        assert type(record.extra[0]) is float
        assert not record.values.any()
        assert not record.values.flags.writeable


def test_digest_distinguishes_values_and_ignores_unhashed():
    values = [1, 1.0, True, "1", (1,), np.ones(1), np.zeros(1), np.ones((1, 1)), np.ones(1, "f4"), None]
    assert len(set(map(compute_digest, values))) == len(values)
    assert compute_digest((1, Unhashed("first"))) == compute_digest((1, Unhashed("second")))


@pytest.mark.parametrize("value", [object(), np.array([None]), {1: 2}, {3}, print])
def test_save_with_unsupported_type_raises(store, value):
    with pytest.raises(TypeError, match="cannot contain"):
        store.save("key", Sample(value))


@pytest.mark.parametrize("type_name", ["pathlib:Path", "this:s", "cosegment.__main__:main"])
def test_deserialize_record_rejects_unregistered_type_without_importing_it(type_name, capsys):
    header = json.dumps({"type": type_name, "fields": {}}).encode()
    buffer = np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)
    with pytest.raises(ValueError, match="not a record type"):
        deserialize_record(buffer, None)
    assert not capsys.readouterr().out


def test_store_is_readable_by_zarr(store):
    key = store.save_by_content(Sample(RANDOM_BYTES)).key
    store.write_attributes("runs/first", {"state": "é"})
    members = dict(zarr.open_group(store.url, mode="r").members(max_depth=None))
    assert RANDOM_BYTES.tobytes() in members[f"records/{key}"][:].tobytes()
    assert dict(members["runs/first"].attrs) == {"state": "é"}


@pytest.mark.parametrize(
    ("file_name", "corrupt_file"),
    [
        ("c.0", flip_bit),
        ("c.0", Path.unlink),
        ("c.0", truncate_file),
        ("c.0", lambda path: path.write_bytes(b"")),
        ("zarr.json", Path.unlink),
        ("zarr.json", truncate_file),
        ("zarr.json", lambda path: path.write_text("[]")),
        (".", shutil.rmtree),
    ],
)
def test_corrupt_record_is_detected_in_new_session_and_repaired_by_saving(store, file_name, corrupt_file):
    key = store.save_by_content(Sample(RANDOM_BYTES)).key
    corrupt_file(Path(store.url, "records", key, file_name))

    new_session = reopen_store(store)
    with pytest.raises(CorruptRecordError, match=key):
        new_session.load(key)
    assert not new_session.has_record(key)

    new_session.save_by_content(Sample(RANDOM_BYTES))
    assert np.array_equal(reopen_store(store).load(key).values, RANDOM_BYTES)


def test_record_of_unknown_type_fails_verification_but_is_not_deleted(store, monkeypatch):
    key = store.save_by_content(Sample(RANDOM_BYTES)).key
    monkeypatch.delattr(records, "Sample")
    record_types.resolve_record_type.cache_clear()
    assert not reopen_store(store).verify_record(key)
    assert store.has_record(key)


def test_verify_record_with_missing_child_returns_false(store):
    child_ref = store.save_by_content(RANDOM_BYTES)
    store.save("parent", (child_ref,), [child_ref.key])
    assert reopen_store(store).verify_record("parent")
    store.remove(f"records/{child_ref.key}")
    assert not reopen_store(store).verify_record("parent")


def test_failed_save_reports_cause_and_leaves_no_record(store, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(zarr.storage.LocalStore, "set_sync", raise_disk_full)
    with pytest.raises(CosegmentError, match=r"store\.zarr.*No space left"):
        store.save("key", RANDOM_BYTES)
    assert not store.has_record("key")


def test_concurrent_writers_can_create_same_store_and_save_same_key(tmp_path):
    def round_trip_record(index):
        store = Store.open(str(tmp_path / str(index // 4)), create=True)
        store.save("key", RANDOM_BYTES)
        return reopen_store(store).load("key")

    with ThreadPoolExecutor(4) as executor:
        for actual in executor.map(round_trip_record, range(60)):
            assert np.array_equal(actual, RANDOM_BYTES)


def test_cache_evicts_records_above_byte_limit(store, monkeypatch):
    monkeypatch.setattr(store_module._cache, "n", 5 * RANDOM_BYTES.nbytes)
    for index in range(20):
        store.save(f"key{index}", RANDOM_BYTES)
    assert 0 < len(store_module._cache) < 5
    assert np.array_equal(store.load("key0"), RANDOM_BYTES)


def test_open_with_newer_format_raises_without_writing(store):
    store.write_attributes("", {"cosegment_format": store_module.STORE_FORMAT_VERSION + 1})
    store.remove("runs")
    original_files = read_files(store.url)
    with pytest.raises(CosegmentError, match="Upgrade Cosegment"):
        Store.open(store.url, create=True)
    assert read_files(store.url) == original_files


@pytest.mark.parametrize(
    "create_content",
    [
        lambda path: create_directory_with_file(path, "thesis.txt", "user data"),
        lambda path: create_directory_with_file(path, "zarr.json", "{not json"),
        lambda path: path.write_text("a file"),
        zarr.create_group,
    ],
)
def test_open_with_unrelated_content_raises_without_writing(tmp_path, create_content):
    create_content(tmp_path / "occupied")
    original_files = read_files(tmp_path)
    with pytest.raises(CosegmentError, match="occupied"):
        Store.open(str(tmp_path / "occupied"), create=True)
    assert read_files(tmp_path) == original_files


def test_open_missing_store_raises_without_creating_it(tmp_path):
    with pytest.raises(CosegmentError, match="no Cosegment store"):
        Store.open(str(tmp_path / "absent"))
    assert not list(tmp_path.iterdir())


def test_store_handle_is_picklable_and_repr_omits_credentials():
    store = Store("sftp://ann:p@ss@host/data?token=t0p")
    assert pickle.loads(pickle.dumps(store)) == store
    assert repr(store) == "Store('sftp://host/data')"


def test_call_with_retry_retries_connection_error_but_not_permission_error():
    pending_errors = [ConnectionError(), PermissionError("ftp://ann:secret@host")]

    def raise_next_error():
        if pending_errors:
            raise pending_errors.pop(0)

    with pytest.raises(CosegmentError, match="ftp://host/data") as error_info:
        call_with_retry("ftp://ann:secret@host/data", raise_next_error)
    assert not pending_errors
    assert "secret" not in str(error_info.value)
