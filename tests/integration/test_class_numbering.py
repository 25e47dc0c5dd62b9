"""COCO category IDs, merged classes and crowds, from the annotations to exports, models and `evaluate`."""

import json

import numpy as np
import pytest
import yaml

import cosegment
from cosegment.core.errors import CosegmentError
from cosegment.inputs.options import Options
from cosegment.storage.annotations.category_ids import assign_category_ids
from cosegment.storage.annotations.class_ids import assign_class_ids
from cosegment.storage.annotations.types import Category

CATEGORY_NAMES = {0: "body", 1: "head", 2: "hat, felt", 3: "belt"}
IMAGE_COUNT = 3


def make_coco_document(image_count=IMAGE_COUNT):
    """Return a document with one bar of each category in each image."""
    return {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(image_count)],
        "categories": [{"id": category_id, "name": name} for category_id, name in CATEGORY_NAMES.items()],
        "annotations": [
            {
                "image_id": index,
                "category_id": category_id,
                "segmentation": [[left, 10, left + 16, 10, left + 16, 60, left, 60]],
            }
            for index in range(image_count)
            for category_id, left in zip(CATEGORY_NAMES, range(8, 80, 20), strict=True)
        ],
    }


@pytest.fixture
def coco_workspace(tmp_path, workspace_factory):
    """A workspace with annotated images in bars/, and their annotations in bars.json."""
    workspace = workspace_factory(tmp_path)
    for index in range(IMAGE_COUNT):
        pixels = np.random.default_rng(index).integers(0, 60, (72, 96, 3), np.uint8)
        for category_id in CATEGORY_NAMES:
            pixels[10:60, 8 + 20 * category_id : 24 + 20 * category_id] += np.roll(
                np.uint8([190, 50 * category_id, 0]), category_id
            )
        workspace.save_image(f"bars/{index}.png", pixels)
    (workspace / "bars.json").write_text(json.dumps(make_coco_document()))
    return workspace


def run_on_bars(workspace, *options):
    workspace.run_cli_expect_success(
        "run", "bars", "-o", "out", "--preset", "classic", "--masks", "bars.json", *options
    )


def test_merge_classes_applies_to_run_model_and_ground_truth(coco_workspace):
    merges = ['top=head,"hat, felt"', "background=3", "rest=*"]
    run_on_bars(coco_workspace, *(f"--merge-classes={merge}" for merge in merges))
    manifest = json.loads((coco_workspace / "out/run.json").read_text())
    assert manifest["classes"] == {"1": "top", "2": "rest"}
    assert coco_workspace.read_mask("out/masks/0.png").sum() == 3 * 16 * 50
    coco_workspace.run_cli_expect_success("apply", "out", "bars", "-o", "applied")
    evaluation = cosegment.evaluate(coco_workspace / "applied", coco_workspace / "bars.json")
    assert evaluation.iou.keys() == {"background", "top", "rest"}


@pytest.mark.parametrize(
    "options",
    [
        {"merge_classes": {"top": "coat"}},
        {"masks": "masks", "merge_classes": {"belt": None}},
        {"masks": "masks", "merge_classes": {"top": []}},
        {"masks": "masks", "merge_classes": "top=coat"},
    ],
)
def test_invalid_merge_classes_option_is_rejected(options):
    with pytest.raises(CosegmentError, match="merge_classes"):
        Options(**options)


def test_assign_category_ids_keeps_coco_ids_and_avoids_collisions():
    categories = {
        "": [
            Category("ant", 1, category_id=0),
            Category("bus", 1001, category_id=1000),
            Category("cow", 4, category_id=3),
            Category("dog"),
        ]
    }
    assert assign_category_ids(categories, assign_class_ids(categories)) == {
        "ant": 0,
        "bus": 1000,
        "cow": 3,
        "dog": 1001,
    }


def test_coco_category_zero_keeps_its_number_in_exports(coco_workspace):
    run_on_bars(coco_workspace)
    coco_workspace.run_cli_expect_success("apply", "out", "bars", "-o", "applied")
    for directory in "applied", "out":
        coco_workspace.run_cli_expect_success("export", directory, "coco")
        document = json.loads((coco_workspace / directory / "coco.json").read_text())
        assert {entry["id"]: entry["name"] for entry in document["categories"]} == CATEGORY_NAMES
    assert {(shape["bbox"][0], shape["category_id"]) for shape in document["annotations"]} == {
        (8 + 20 * category_id, category_id) for category_id in CATEGORY_NAMES
    }
    coco_workspace.run_cli_expect_success("export", "out", "yolo")
    assert yaml.safe_load((coco_workspace / "out/yolo/data.yaml").read_text())["names"] == list(
        CATEGORY_NAMES.values()
    )
