"""Streaming of datasets with more images than the setting `references`, which is small here."""

import json
import shutil

import numpy as np
import pytest
from write_failures import read_visible_files

import cosegment
from cosegment.pipeline.runtime import scheduler
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.review.scribble_layer import BRUSH_SEED_VALUES, Stroke
from cosegment.review.session import ReviewSession, compute_image_id
from cosegment.storage.store import store
from cosegment.tasks.metrics.binary import compute_iou

IMAGE_COUNT = 12
REFERENCE_COUNT = 4
SETTINGS = {"superpixels": 60, "words": 20, "basis_size": 12, "references": REFERENCE_COUNT}
OPTIONS = {"preset": "classic", "settings": SETTINGS, "workers": 1}


def segment_workspace(workspace, **options):
    return cosegment.segment(workspace / "photos", workspace / "out", **OPTIONS | options)


def list_streamed_names(result):
    return sorted(name for name, image in result.photos.items() if image.preview)


def read_manifest(workspace):
    return json.loads((workspace / "out/run.json").read_text())


def read_computed_stages(workspace):
    """Return the stages of the last run that were not entirely reused."""
    return {stage for stage, seconds in read_manifest(workspace)["seconds"].items() if seconds}


@pytest.fixture(scope="module")
def baseline_workspace(tmp_path_factory, workspace_factory):
    workspace = workspace_factory(tmp_path_factory.mktemp("streaming"))
    for index in range(IMAGE_COUNT):
        workspace.save_image(f"photos/{index:02}.png", workspace.make_scene(index)[0])
    return workspace


@pytest.fixture(scope="module")
def baseline_result(baseline_workspace):
    """The result of a run in `baseline_workspace`. Tests must not modify its files."""
    return segment_workspace(baseline_workspace)


@pytest.fixture
def workspace(baseline_workspace, baseline_result, tmp_path, workspace_factory):
    """A writable copy of `baseline_workspace` with its finished run."""
    shutil.copytree(baseline_workspace.path, tmp_path, dirs_exist_ok=True)
    return workspace_factory(tmp_path)


def test_segment_above_reference_count_streams_remaining_images(baseline_workspace, baseline_result):
    assert len(list_streamed_names(baseline_result)) == IMAGE_COUNT - REFERENCE_COUNT
    for index in range(IMAGE_COUNT):
        mask = baseline_workspace.read_mask(f"out/masks/{index:02}.png")
        assert compute_iou(mask, baseline_workspace.make_scene(index)[1]) > 85
        assert np.array_equal(baseline_result.masks[f"{index:02}"], mask)
    assert sorted(image.suggestion for image in baseline_result.photos.values()) == list(range(IMAGE_COUNT))
    assert not (baseline_workspace / "out/UNFINISHED.txt").exists()


def test_store_holds_no_intermediate_records_of_streamed_images(baseline_result):
    prefixes = [path.name.split("-")[0] for path in (baseline_result.out / "store.zarr/records").iterdir()]
    assert {prefixes.count(prefix) for prefix in ("picture", "features", "regions", "random_walk")} == {
        REFERENCE_COUNT
    }
    assert prefixes.count("stream") == IMAGE_COUNT - REFERENCE_COUNT


def test_segment_caches_no_streamed_mask_or_preview_in_memory(workspace):
    store._cache.clear()
    segment_workspace(workspace)  # Everything is reused, so no worker fills the cache.
    prefixes = {key.split("-")[0] for _, key in store._cache}
    assert "mask" in prefixes
    assert not prefixes & {"stream", "preview"}


@pytest.mark.parametrize(("reference_count", "streamed_count"), [(2, 3), (IMAGE_COUNT, 0)])
def test_apply_with_or_without_streaming_reproduces_streamed_masks(
    workspace, baseline_result, reference_count, streamed_count
):
    images = {name: workspace / f"photos/{name}.png" for name in list_streamed_names(baseline_result)[:3]}
    result = cosegment.apply(workspace / "out", images, settings={"references": reference_count})
    assert len(list_streamed_names(result)) == streamed_count
    assert all(np.array_equal(result.masks[name], baseline_result.masks[name]) for name in images)


def test_streaming_with_renamed_duplicate_and_corrupt_images_gives_identical_masks(
    workspace, baseline_result
):
    (workspace / "corrupt.png").write_bytes(b"not an image")
    images = {
        f"x{IMAGE_COUNT - index}": workspace.make_scene(index)[0] for index in reversed(range(IMAGE_COUNT))
    }
    images |= {f"copy{index}": workspace / f"photos/{index:02}.png" for index in range(IMAGE_COUNT)}
    images["corrupt"] = workspace / "corrupt.png"
    result = cosegment.segment(images, store=workspace / "out/store.zarr", **OPTIONS)
    assert list(result.skipped) == ["corrupt"]
    for index in range(IMAGE_COUNT):
        for name in f"x{IMAGE_COUNT - index}", f"copy{index}":
            assert result.photos[name].preview == baseline_result.photos[f"{index:02}"].preview
            assert np.array_equal(result.masks[name], baseline_result.masks[f"{index:02}"])


def test_streaming_makes_annotated_and_corrected_images_references(workspace, baseline_result):
    annotated_name, corrected_name, *remaining_names = list_streamed_names(baseline_result)
    correction = np.roll(workspace.make_scene(int(corrected_name))[1], 2, axis=0)
    workspace.save_image(f"out/accepted/{corrected_name}.png", correction)
    result = segment_workspace(
        workspace, masks={annotated_name: workspace.make_scene(int(annotated_name))[1]}
    )
    assert list_streamed_names(result) == remaining_names
    assert np.array_equal(workspace.read_mask(f"out/masks/{corrected_name}.png"), correction)


def interrupt_streaming(stage, completed_count, _):
    if stage == "stream" and completed_count >= 3:
        raise KeyboardInterrupt


def test_interrupted_run_keeps_previous_result_and_exports(workspace, monkeypatch):
    monkeypatch.setattr(scheduler, "WINDOW_TASKS_PER_THREAD", 1)  # Results then arrive one at a time.
    cosegment.export(workspace / "out", "csv", "cutouts")
    expected_files = read_visible_files(workspace / "out")
    with pytest.raises(KeyboardInterrupt):
        segment_workspace(workspace, settings=SETTINGS | {"contrast": 4}, progress=interrupt_streaming)
    assert read_visible_files(workspace / "out") == expected_files
    assert not list(workspace.path.glob("out/.cosegment/staging-*"))


@pytest.mark.parametrize("deletion_stage", ["prescan", "stream"])
def test_image_deleted_during_streamed_run_is_skipped(workspace, baseline_result, deletion_stage):
    name = list_streamed_names(baseline_result)[0]
    image = baseline_result.photos[name]
    records_path = workspace / "out/store.zarr/records"
    shutil.rmtree(records_path / image.mask)
    if deletion_stage == "prescan":
        for path in records_path.glob("prescan-*"):
            shutil.rmtree(path)

    def delete_image(stage, *_):
        if stage == deletion_stage:
            (workspace / f"photos/{name}.png").unlink(missing_ok=True)

    result = segment_workspace(workspace, progress=delete_image)
    assert result.skipped == {name: f"{workspace.path}/photos/{name}.png: deleted during the run"}
    assert len(result.masks) == len(workspace.list_masks()) == IMAGE_COUNT - 1
    if deletion_stage == "stream":
        assert not read_computed_stages(workspace)


def test_interrupted_first_run_keeps_only_new_masks_and_resumes(workspace, baseline_result, monkeypatch):
    monkeypatch.setattr(scheduler, "WINDOW_TASKS_PER_THREAD", 1)
    (workspace / "out/store.zarr").rename(workspace / "store.zarr")
    shutil.rmtree(workspace / "out")
    (workspace / "out").mkdir()
    (workspace / "store.zarr").rename(workspace / "out/store.zarr")
    settings = SETTINGS | {"contrast": 4}
    with pytest.raises(KeyboardInterrupt):
        segment_workspace(workspace, settings=settings, progress=interrupt_streaming)
    mask_paths = [workspace / "out/masks" / name for name in workspace.list_masks()]
    assert len(mask_paths) == REFERENCE_COUNT + 2
    file_names = {path.name for path in (workspace / "out").iterdir()}
    assert "UNFINISHED.txt" in file_names
    assert not file_names & {"run.json", "report.html", "model.zarr", "masks.csv"}
    with pytest.raises(cosegment.CosegmentError, match="was stopped"):
        cosegment.export(workspace / "out", "csv")

    original_mtimes = [path.stat().st_mtime_ns for path in mask_paths]
    result = segment_workspace(workspace, settings=settings)
    assert list_streamed_names(result) == list_streamed_names(baseline_result)
    assert read_manifest(workspace)["reused"]["stream"] >= 3
    assert read_computed_stages(workspace) == {"stream"}
    assert len(workspace.list_masks()) == IMAGE_COUNT
    assert [path.stat().st_mtime_ns for path in mask_paths] == original_mtimes


def test_pruned_store_supports_rerun_export_and_transfer(workspace, baseline_result):
    assert cosegment.prune(workspace / "out/store.zarr", keep=1) == 0
    segment_workspace(workspace)
    assert not read_computed_stages(workspace)
    (cutout_directory,) = cosegment.export(workspace / "out", "cutouts")
    assert len(list(cutout_directory.iterdir())) == IMAGE_COUNT

    streamed_names = list_streamed_names(baseline_result)
    source = streamed_names[0]
    target = min(baseline_result.photos.keys() - streamed_names)
    transferred = cosegment.open_run(workspace / "out").transfer(
        baseline_result.masks[source], source, target
    )
    assert compute_iou(transferred, baseline_result.masks[target]) > 60


def test_rerun_with_corrupt_streamed_records_recomputes_them(workspace, baseline_result):
    first_name, second_name, *_ = list_streamed_names(baseline_result)
    for key in baseline_result.photos[first_name].mask, baseline_result.photos[second_name].preview:
        (workspace / f"out/store.zarr/records/{key}/c.0").write_bytes(b"corrupt")
    result = segment_workspace(workspace)
    assert read_computed_stages(workspace) == {"prescan", "stream"}
    assert np.array_equal(result.masks[first_name], baseline_result.masks[first_name])


def test_streaming_with_corrupt_record_of_earlier_run_gives_identical_mask(workspace, baseline_result):
    name = list_streamed_names(baseline_result)[0]
    image = baseline_result.photos[name]
    cosegment.apply(workspace / "out", [workspace / f"photos/{name}.png"], store=workspace / "out/store.zarr")
    (workspace / f"out/store.zarr/records/{image.picture}/c.0").write_bytes(b"corrupt")
    shutil.rmtree(workspace / f"out/store.zarr/records/{image.mask}")
    assert np.array_equal(segment_workspace(workspace).masks[name], baseline_result.masks[name])


def test_review_correction_of_streamed_image_makes_it_a_reference(workspace, baseline_result):
    name, *remaining_names = list_streamed_names(baseline_result)
    with Cluster(1) as cluster:
        session = ReviewSession(workspace / "out", cluster)
        with session.edit_image(compute_image_id(name)) as editor:
            editor.apply_tool("draw", Stroke(np.array([[4.0, 4], [14, 4]]), 5, BRUSH_SEED_VALUES["object"]))
        corrected_mask = workspace.read_mask(f"out/masks/{name}.png")
        assert corrected_mask[4, 8]
        assert not baseline_result.masks[name][4, 8]
        session.propagate_corrections()
    assert [
        image["name"] for image in read_manifest(workspace)["photos"] if image["preview"]
    ] == remaining_names
    assert np.array_equal(workspace.read_mask(f"out/masks/{name}.png"), corrected_mask)


def test_submit_with_groups_streams_only_large_group_with_its_classes(
    workspace_factory, dask_client, tmp_path
):
    images = {
        f"{'large' if index > 1 else 'small'}/{index}": workspace_factory.make_scene(index)[0]
        for index in range(8)
    }
    store_path = tmp_path / "store"
    run_id = cosegment.submit(
        images,
        client=dask_client,
        store=store_path,
        preset="classic",
        settings=SETTINGS,
        groups=True,
        objects=2,
    )
    assert cosegment.wait(store_path, run_id).stages["stream"] == (2, 2)
    result = cosegment.fetch(store_path, run_id, tmp_path / "out")
    assert len(result.masks) == 8
    for name in list_streamed_names(result):
        assert name.startswith("large")
        assert result.class_masks[name].max() in result.classes
