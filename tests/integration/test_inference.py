"""The saved model.zarr, and inference on new images."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from skimage import data

import cosegment
from cosegment.storage.models.model_zarr import read_models, write_models
from cosegment.storage.output.directory import OutputDirectory
from cosegment.tasks.metrics.binary import compute_iou

XARRAY_SCRIPT = """
import sys, warnings, xarray
warnings.simplefilter("error")
model = xarray.open_zarr(sys.argv[1], chunks=None).load()
assert "cosegment" not in sys.modules
print(*sorted(model.photo.values))
for name in ("basis", "functions", "latent", "maps", "source", "target"):
    print(name, model[name].dtype.kind, *model[name].dims)
"""
NEW_SCENE_INDICES = (5, 6, 7)
APPLY_COMMAND = ("apply", "out", "new", "-o", "applied")


@pytest.fixture
def inference_workspace(workspace_with_run):
    """A workspace with a finished run, and three unseen images in new/."""
    for index in NEW_SCENE_INDICES:
        workspace_with_run.save_image(f"new/n{index}.png", workspace_with_run.make_scene(index)[0])
    return workspace_with_run


def assert_masks_match_scenes(workspace, masks, is_inverted=False):
    """Compare each mask with the ground truth of the scene whose index ends its name."""
    for name, mask in masks.items():
        _, ground_truth = workspace.make_scene(int(name[-1]))
        assert compute_iou(mask != is_inverted, ground_truth) > 85


def test_model_opens_in_xarray_without_cosegment(workspace_with_run):
    output = subprocess.check_output(
        [sys.executable, "-c", XARRAY_SCRIPT, workspace_with_run / "out/model.zarr"], text=True
    )
    assert output.splitlines() == [
        "img_00 img_01 img_02 img_03",
        "basis f photo region mode",
        "functions f photo region",
        "latent f photo mode latent_mode",
        "maps f edge row column",
        "source i edge",
        "target i edge",
    ]


def test_apply_without_store_and_source_images_writes_complete_output(inference_workspace):
    workspace = inference_workspace
    shutil.move(workspace / "out/model.zarr", workspace / "moved.zarr")
    shutil.rmtree(workspace / "out")
    shutil.rmtree(workspace / "photos")
    workspace.run_cli_expect_success("apply", "moved.zarr", "new", "-o", "applied")
    masks = {f"n{index}": workspace.read_mask(f"applied/masks/n{index}.png") for index in NEW_SCENE_INDICES}
    assert_masks_match_scenes(workspace, masks)
    assert "n5" in (workspace / "applied/report.html").read_text()
    workspace.run_cli_expect_success("export", "applied", "coco", "cutouts")
    assert len(cosegment.suggest(workspace / "applied")) == 3

    shutil.rmtree(workspace / "moved.zarr")
    assert not any(cosegment.rerun(workspace / "applied").seconds.values())
    result = cosegment.apply(workspace / "applied", workspace / "new")
    assert np.array_equal(result.masks["n5"], workspace.read_mask("applied/masks/n5.png"))


def test_apply_on_single_image_matches_batch(workspace):
    workspace.run_classic_preset("--histogram", "l2")
    images = {
        "n5": workspace.make_scene(5)[0],
        "n6": workspace.make_scene(6)[0],
        "cat": data.chelsea()[::4, ::4],
    }
    batch_result = cosegment.apply(workspace / "out", images)
    single_result = cosegment.apply(workspace / "out", {"other name": images["n5"]})
    assert np.array_equal(batch_result.masks["n5"], single_result.masks["other name"])
    assert batch_result.photos["n5"].confidence == single_result.photos["other name"].confidence


def test_apply_on_only_negative_images_returns_empty_masks(backbone_weights, tmp_path):
    cup_images = [data.coffee()[10 * index :: 3, 15 * index :: 3] for index in range(4)]
    cosegment.segment(cup_images, tmp_path, settings={"patches": 100, "least_zoom": 0})
    negative_images = {"cat": data.chelsea()[::2, ::2], "rocket": data.rocket()[::3, ::3]}
    assert not any(mask.any() for mask in cosegment.apply(tmp_path, negative_images).masks.values())
    assert cosegment.apply(tmp_path, {"cup": data.coffee()[::3, ::-3]}).masks["cup"].any()
    assert cosegment.apply(tmp_path, negative_images, settings={"all_present": True}).masks["cat"].any()


def test_apply_with_corrected_model_excludes_distractor(workspace_with_distractor):
    workspace = workspace_with_distractor
    pixels, ground_truth = workspace.make_scene(5)
    pixels[8:24, 70:88] = 220, 40, 220
    assert cosegment.apply(workspace / "out", {"n5": pixels}).masks["n5"][16, 78]

    for index in 0, 1:
        workspace.save_image(f"out/accepted/img_0{index}.png", workspace.make_scene(index)[1])
    workspace.run_classic_preset()
    mask = cosegment.apply(workspace / "out", {"n5": pixels}).masks["n5"]
    assert not mask[16, 78]
    assert compute_iou(mask, ground_truth) > 85


def test_apply_with_inverted_model_returns_backgrounds(inference_workspace):
    workspace = inference_workspace
    workspace.save_image("masks/img_00.png", ~workspace.make_scene(0)[1])
    workspace.run_classic_preset("--masks", "masks", "--label", "255")
    masks = cosegment.apply(workspace / "out", workspace / "new").masks
    assert_masks_match_scenes(workspace, masks, is_inverted=True)


def test_rerun_of_inference_with_correction_changes_only_that_image(inference_workspace):
    workspace = inference_workspace
    original_masks = cosegment.apply(workspace / "out", workspace / "new", workspace / "applied").masks
    correction = np.pad(np.ones((20, 20), bool), ((5, 47), (5, 71)))
    workspace.save_image("applied/accepted/n5.png", correction)
    masks = cosegment.rerun(workspace / "applied").masks
    assert np.array_equal(masks["n5"], correction)
    assert np.array_equal(masks["n6"], original_masks["n6"])


def test_apply_with_grouped_model_uses_model_of_each_group(inference_workspace):
    workspace = inference_workspace
    for group in "discs", "__more":
        shutil.copytree(workspace / "photos", workspace / "grouped" / group)
        shutil.copytree(workspace / "new", workspace / "new_grouped" / group)
    workspace.run_cli_expect_success("run", "grouped", "-o", "out", "--groups", "--preset", "classic")
    assert not (workspace / "out/model.zarr/maps").exists()
    masks = cosegment.apply(workspace / "out", workspace / "new_grouped").masks
    assert len(masks) == 6
    assert_masks_match_scenes(workspace, masks)
    single_group_masks = cosegment.apply(workspace / "out/model.zarr/discs", workspace / "new").masks
    assert_masks_match_scenes(workspace, single_group_masks)
    assert "none for ungrouped images" in workspace.run_cli_expect_error(*APPLY_COMMAND)


def test_submit_with_model_copies_model_to_store(inference_workspace, dask_client):
    workspace = inference_workspace
    local_masks = cosegment.apply(workspace / "out", workspace / "new").masks
    store = str(workspace / "bucket")
    address = dask_client.scheduler.address
    workspace.run_cli_expect_success(
        "submit", "new", "--model", "out", "--scheduler", address, "--store", store
    )
    shutil.rmtree(workspace / "out")
    assert cosegment.wait(store).state == "done"
    cosegment.prune(store)
    result = cosegment.fetch(store, out=workspace / "fetched")
    assert all(np.array_equal(result.masks[name], mask) for name, mask in local_masks.items())
    assert (workspace / "fetched/model.zarr/maps").is_dir()


def test_apply_with_model_nested_in_output_directory_is_repeatable(inference_workspace):
    workspace = inference_workspace
    (workspace / "results").mkdir()
    shutil.move(workspace / "out", workspace / "results/first")
    for _ in range(2):
        workspace.run_cli_expect_success("apply", "results/first", "new", "-o", "results")
    assert workspace.list_masks("results") == ["n5.png", "n6.png", "n7.png"]
    assert len(workspace.list_masks("results/first")) == 4


@pytest.mark.parametrize(
    ("corrupt_model", "expected"),
    [
        (lambda model: model.attributes["figures"].pop("mixed"), "lacks the field 'mixed'"),
        (lambda model: model.attributes["figures"].update(extra=1), "unknown figure 'extra'"),
        (lambda model: model.attributes["settings"].pop("patches"), "'patches' is missing or unknown"),
        (lambda model: model.arrays.pop("coefficients"), "lacks the field 'coefficients'"),
    ],
)
def test_apply_model_with_missing_or_unknown_field_fails(inference_workspace, corrupt_model, expected):
    (model,) = read_models(inference_workspace / "out").values()
    corrupt_model(model)
    write_models(OutputDirectory(inference_workspace / "corrupt"), {"": model})
    assert expected in inference_workspace.run_cli_expect_error("apply", "corrupt", "new", "-o", "applied")


@pytest.mark.parametrize("deleted_path", ["probes/c.0.0.0", "zarr.json"])
def test_apply_model_with_missing_file_fails_until_rerun(inference_workspace, deleted_path):
    (inference_workspace / "out/model.zarr" / deleted_path).unlink()
    assert "model.zarr" in inference_workspace.run_cli_expect_error(*APPLY_COMMAND)
    inference_workspace.run_classic_preset()
    inference_workspace.run_cli_expect_success(*APPLY_COMMAND)


def test_apply_with_invalid_model_or_options_fails_before_writing(inference_workspace):
    workspace = inference_workspace
    original_manifest = (workspace / "out/run.json").read_bytes()
    for model_path in "out", "out/model.zarr":
        assert "masks would be lost" in workspace.run_cli_expect_error(
            "apply", model_path, "new", "-o", "out"
        )
    assert "no model.zarr" in workspace.run_cli_expect_error("apply", "photos", "new", "-o", "applied")
    with pytest.raises(cosegment.CosegmentError, match="its own annotations and settings, so masks"):
        cosegment.segment(workspace / "new", model=workspace / "out", masks=workspace / "truth")
    with pytest.raises(cosegment.CosegmentError, match="the setting patches cannot be set"):
        cosegment.apply(workspace / "out", workspace / "new", settings={"patches": 100})

    metadata_path = workspace / "out/model.zarr/zarr.json"
    metadata = json.loads(metadata_path.read_text())
    metadata["attributes"]["cosegment_model"] += 1
    metadata_path.write_text(json.dumps(metadata))
    assert "Upgrade" in workspace.run_cli_expect_error(*APPLY_COMMAND)
    assert (workspace / "out/run.json").read_bytes() == original_manifest
    assert not (workspace / "applied").exists()
