"""Exported IDs and splits depend on an image's content, and a run finds its images after they have moved."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from review_client import CORNER_STROKE, ReviewClient

import cosegment

SETTINGS = {"working_side": 48, "superpixels": 16, "basis_size": 6, "words": 4, "latent_size": 6}


def make_image(index):
    """Return an image whose width is `index` + 40, and that resembles no other."""
    blocks = np.random.default_rng(index).integers(0, 256, (6, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(blocks).resize((40 + index, 40)))


def segment_images(indices, output_path, **options):
    images = [make_image(index) for index in indices]
    return cosegment.segment(images, output_path, preset="classic", settings=SETTINGS, **options)


def export_entries(output_path):
    """Export a COCO dataset. Return the split, ID and annotation IDs of each image, by its index."""
    cosegment.export(output_path, "coco", split=0.4)
    entries = {}
    for split_name in "train", "val":
        document = json.loads((output_path / f"coco/annotations/instances_{split_name}.json").read_text())
        for image in document["images"]:
            annotation_ids = [
                item["id"] for item in document["annotations"] if item["image_id"] == image["id"]
            ]
            entries[image["width"] - 40] = (split_name, image["id"], annotation_ids)
    return entries


def test_export_after_renumbering_keeps_splits_and_ids(tmp_path, dask_client):
    segment_images(range(8), tmp_path, client=dask_client)
    expected = export_entries(tmp_path)
    segment_images([7, *range(7)], tmp_path, client=dask_client)
    assert export_entries(tmp_path) == expected


@pytest.mark.parametrize("is_model_copied", [False, True])
def test_exports_from_one_model_are_combinable(tmp_path, dask_client, is_model_copied):
    model_path = tmp_path / "fitted"
    segment_images(range(4), model_path, client=dask_client)
    exports = [] if is_model_copied else [export_entries(model_path)]
    if is_model_copied:
        model_path = shutil.copytree(model_path / "model.zarr", tmp_path / "copy.zarr")
    for name, indices in {"week1": range(2, 10), "week2": range(5, 15)}.items():
        images = [make_image(index) for index in indices]
        cosegment.apply(
            model_path, images, tmp_path / name, settings={"all_present": True}, client=dask_client
        )
        exports.append(export_entries(tmp_path / name))

    combined = {}
    for entries in exports:
        for index, entry in entries.items():
            assert combined.setdefault(index, entry)[:2] == entry[:2]
    image_ids = [image_id for _, image_id, _ in combined.values()]
    annotation_ids = [annotation_id for _, _, ids in combined.values() for annotation_id in ids]
    for ids in image_ids, annotation_ids:
        assert len(set(ids)) == len(ids) > 0
        assert max(ids) < 2**53


def test_review_and_apply_after_renaming_project_directory_succeed(workspace_with_run, dask_client):
    project_path = workspace_with_run / "project"
    project_path.mkdir()
    for name in "photos", "out":
        (workspace_with_run / name).rename(project_path / name)
    cosegment.segment(project_path / "photos", project_path / "out", preset="classic", client=dask_client)
    ReviewClient(project_path / "out", dask_client).draw_stroke("img_00", CORNER_STROKE)

    for name in "renamed", "renamed again":
        project_path = project_path.rename(workspace_with_run / name)
        reviewer = ReviewClient(project_path / "out", dask_client)
        reviewer.draw_stroke("img_01" if name == "renamed" else "img_02", CORNER_STROKE)
        reviewer.propagate_corrections()
        assert reviewer.read_mask("img_00")[4, 8]

    shutil.rmtree(project_path / "out/store.zarr")
    project_path = project_path.rename(workspace_with_run / "without store")
    (cutout_directory,) = cosegment.export(project_path / "out", "cutouts")
    assert len(list(cutout_directory.iterdir())) == 4


@pytest.mark.parametrize("deleted_name", ["img_00", "img_01", "img_03"])
def test_review_and_apply_after_deleting_image_skip_it_until_it_returns(
    workspace_with_run, dask_client, deleted_name
):
    workspace = workspace_with_run
    workspace.run_classic_preset()
    ReviewClient(workspace / "out", dask_client).draw_stroke("img_00", CORNER_STROKE)
    workspace.save_image("out/scribbles/img_01.png", np.eye(72, 96, dtype=np.uint8))
    image_path = workspace / f"photos/{deleted_name}.png"
    image_path.rename(workspace / "deleted.png")

    reviewer = ReviewClient(workspace / "out", dask_client)
    reviewer.draw_stroke("img_02", CORNER_STROKE)
    reviewer.propagate_corrections()
    assert reviewer.find_images_with("image_key") == {f"img_0{index}" for index in range(4)} - {deleted_name}
    assert not reviewer.find_images_with("pending")

    (workspace / "deleted.png").rename(image_path)
    result = cosegment.rerun(workspace / "out", client=dask_client)
    assert [image.label for image in result.photos.values()] == ["mended", "scribbles", "mended", None]
