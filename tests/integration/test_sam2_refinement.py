"""Boundary refinement and box annotations with SAM 2."""

import json

import huggingface_hub.constants
import numpy as np
import pytest
import zarr
from random_sam2 import write_random_sam2_weights

from cosegment.output.saved_model import SavedModel
from cosegment.tasks.metrics.binary import compute_iou
from cosegment.tasks.networks.sam2 import Sam2Predictor


@pytest.fixture
def prompts(monkeypatch):
    """Collects each prompt that the network receives."""
    predict_masks = Sam2Predictor.predict_masks
    received_prompts = []

    def record_prompts(self, embedding, prompts):
        received_prompts.extend(prompts)
        return predict_masks(self, embedding, prompts)

    monkeypatch.setattr(Sam2Predictor, "predict_masks", record_prompts)
    return received_prompts


def get_bounding_box(mask):
    rows, columns = np.nonzero(mask)
    return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]


def get_box_in_pixels(prompt, shape):
    return prompt.box * np.tile(shape[::-1], 2)


def read_manifest(output_directory):
    return json.loads((output_directory / "run.json").read_text())


def run_with_box(workspace, images, box, shape, *options):
    shapes = [{"label": "disc", "shape_type": "rectangle", "points": [box[:2], box[2:]]}]
    annotation = {
        "imagePath": "img_00.png",
        "imageHeight": shape[0],
        "imageWidth": shape[1],
        "shapes": shapes,
    }
    (workspace / "img_00.json").write_text(json.dumps(annotation))
    options += "--boxes", "img_00.json", "--preset", "classic", "--outliner", "sam2"
    workspace.run_cli_expect_success("run", images, "-o", "out", *options)
    return workspace.read_mask("out/masks/img_00.png")


def test_outliner_without_network_names_alternatives(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty-cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    options = "--preset", "classic", "--outliner", "sam2"
    message = " ".join(workspace.run_cli_expect_error("run", "photos", "-o", "out", *options).split())
    assert "--weights to a directory that contains sam2/model.safetensors" in message
    assert "--outliner none" in message


def test_apply_with_outliner_prompts_network_with_instance_box(sam2_weights, prompts, workspace_with_run):
    workspace_with_run.run_cli_expect_success(
        "apply", "out", "photos/img_01.png", "-o", "new", "--all-present", "--outliner", "sam2"
    )
    ground_truth = workspace_with_run.read_mask("truth/img_01.png")
    assert "sam2" not in read_manifest(workspace_with_run / "out")["seconds"]
    assert "sam2" in read_manifest(workspace_with_run / "new")["seconds"]
    box = get_box_in_pixels(prompts[0], ground_truth.shape)
    assert box == pytest.approx(get_bounding_box(ground_truth), abs=1.5)
    assert compute_iou(workspace_with_run.read_mask("new/masks/img_01.png"), ground_truth) > 95


def test_run_with_box_and_outliner_prompts_network_with_that_box(sam2_weights, prompts, workspace):
    ground_truth = workspace.read_mask("truth/img_00.png")
    expected_box = get_bounding_box(ground_truth)
    mask = run_with_box(workspace, "photos/img_00.png", expected_box, ground_truth.shape)
    (prompt,) = prompts
    assert get_box_in_pixels(prompt, ground_truth.shape) == pytest.approx(expected_box, abs=0.01)
    assert compute_iou(mask, ground_truth) > 95


def test_run_with_changed_annotation_reuses_embeddings(workspace):
    write_random_sam2_weights(workspace / "weights")
    shape = workspace.read_mask("truth/img_00.png").shape
    options = "--weights", "weights", "--all-present"
    run_with_box(workspace, "photos", [18, 16, 78, 56], shape, *options)
    run_with_box(workspace, "photos", [10, 10, 60, 50], shape, *options)
    manifest = read_manifest(workspace / "out")
    assert manifest["reused"]["sam2_embedding"] == len(manifest["photos"])
    assert manifest["reused"]["box_masks"] == manifest["reused"]["sam2"] == 0


def test_model_from_release_without_outliner_size_keeps_1024_pixels(workspace_with_run):
    model_path = workspace_with_run / "out/model.zarr"
    assert SavedModel.from_path(model_path, None).resolve_settings({}).outliner_size == 512
    attributes = zarr.open_group(model_path, mode="r+", use_consolidated=False).attrs
    settings = dict(attributes["settings"])
    del settings["outliner_size"]
    attributes["settings"] = settings
    model = SavedModel.from_path(model_path, None)
    assert model.resolve_settings({}).outliner_size == 1024
    assert model.resolve_settings({"outliner_size": 512}).outliner_size == 512
