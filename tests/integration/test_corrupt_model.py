"""An edited `model.zarr` is rejected with a message that names the cause, before its arrays are allocated."""

import json
import tracemalloc

import pytest

import cosegment

MAX_ALLOCATED_BYTES = 20_000_000
ATTRIBUTE_NAMES = ["preset", "settings", "weights", "channels", "classes", "same_as", "figures", "checksums"]


@pytest.fixture
def edit_metadata(workspace_with_run):
    """Return a function that passes the model's root metadata to `edit`, and saves the result."""

    def apply_edit(edit):
        path = workspace_with_run / "out/model.zarr/zarr.json"
        metadata = json.loads(path.read_text())
        edit(metadata)
        path.write_text(json.dumps(metadata))

    return apply_edit


def get_array_metadata(metadata, name):
    return metadata["consolidated_metadata"]["metadata"][name]


def assert_model_is_rejected(workspace, cause):
    with pytest.raises(cosegment.CosegmentError, match=f"corrupt.*{cause}"):
        cosegment.open_run(workspace / "out")
    assert cause in workspace.run_cli_expect_error("apply", "out", "photos", "-o", "applied")


@pytest.mark.parametrize("name", ["maps", "outline_region", "photo", "splitting"])
@pytest.mark.parametrize("edits_chunks", [False, True])
def test_open_run_with_enlarged_shape_raises_before_allocating(
    workspace_with_run, edit_metadata, name, edits_chunks
):
    def enlarge_array(metadata):
        array = get_array_metadata(metadata, name)
        array["shape"][0] = 20_000_000
        if edits_chunks:
            array["chunk_grid"]["configuration"]["chunk_shape"] = array["shape"]

    edit_metadata(enlarge_array)
    assert_model_is_rejected(workspace_with_run, name)
    tracemalloc.start()
    try:
        with pytest.raises(cosegment.CosegmentError):
            cosegment.open_run(workspace_with_run / "out")
        assert tracemalloc.get_traced_memory()[1] < MAX_ALLOCATED_BYTES
    finally:
        tracemalloc.stop()


def test_open_run_with_transposed_shape_raises(workspace_with_run, edit_metadata):
    def transpose_array(metadata):
        array = get_array_metadata(metadata, "eigenvalues")
        array["shape"].reverse()
        array["chunk_grid"]["configuration"]["chunk_shape"].reverse()

    edit_metadata(transpose_array)
    assert_model_is_rejected(workspace_with_run, "in the dimension")


@pytest.mark.parametrize("name", ATTRIBUTE_NAMES)
def test_open_run_with_missing_attribute_raises(workspace_with_run, edit_metadata, name):
    edit_metadata(lambda metadata: metadata["attributes"].pop(name))
    assert_model_is_rejected(workspace_with_run, name)


@pytest.mark.parametrize(
    ("name", "value"), [("classes", {"one": "cup"}), ("classes", {}), ("figures", []), ("groups", [])]
)
def test_open_run_with_invalid_attribute_raises(workspace_with_run, edit_metadata, name, value):
    edit_metadata(lambda metadata: metadata["attributes"].update({name: value}))
    assert_model_is_rejected(workspace_with_run, name)


def test_open_run_with_invalid_setting_raises(workspace_with_run, edit_metadata):
    edit_metadata(lambda metadata: metadata["attributes"]["settings"].update(patches=-1))
    assert_model_is_rejected(workspace_with_run, "patches")
