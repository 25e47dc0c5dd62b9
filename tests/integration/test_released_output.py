"""Output directories that earlier releases wrote. `tests/fixtures/generate_4cd9203.py` describes them.

The expected values are the files in the archives. Never regenerate an archive to make a test pass.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import zarr
from PIL import Image
from pycocotools.coco import COCO
from review_client import ReviewClient

import cosegment
from cosegment.storage.store.store import Store

FORMAT_1_OUTPUT = "out"  # of 6df3a45
FILE_BASED_OUTPUT = "project/out"
BACKBONE_OUTPUTS = ["labels", "classes", "clip"]
FORMAT_2_OUTPUTS = [*BACKBONE_OUTPUTS, "corrections", "applied", "streamed", FILE_BASED_OUTPUT]
ALL_OUTPUTS = [FORMAT_1_OUTPUT, *FORMAT_2_OUTPUTS]
# Intermediate results of 6df3a45 whose stages and record types 4cd9203 removed. No run result refers to them.
REMOVED_STAGE_PREFIXES = "guide-", "joint-", "judge-"

# The images of `corrections`. The stroke on `cat` and the edit of `masks/galaxies.png` followed its last run.
CORRECTED_IMAGES = {
    "lawn": "accepted",
    "tiles": "accepted",  # after the tools Add and Split
    "moon": "accepted",  # with an empty mask
    "launch": "corrected",  # with the brush and the exact brush
    "gravel": "corrected",  # with the tools Add, Split and Set class
    "cat": "corrected",
}
CLASS_NAMES = {1: "red cup", 2: "blue café cup"}
SPLIT = {"train": {"lawn", "tiles", "moon", "galaxies"}, "val": {"launch", "gravel", "cat"}}
MIN_APPLY_IOU = 0.95  # floating-point results differ between processors
MIN_RERUN_IOU = 0.8  # a rerun may also fit another model


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    """The content of all archives. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("released")
    for name in "output-6df3a45.tar.xz", "outputs-4cd9203.tar.xz":
        with tarfile.open(Path(__file__).parents[1] / "fixtures" / name) as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def copy_output(release_directory, tmp_path, request):
    """A function that returns a writable copy of an output directory."""

    def copy_output(name):
        if name in BACKBONE_OUTPUTS:
            request.getfixturevalue("backbone_weights")
        top_directory = Path(name).parts[0]
        shutil.copytree(release_directory / top_directory, tmp_path / top_directory)
        return tmp_path / name

    return copy_output


def repeat_segmentation(output, images, **options):
    manifest = read_manifest(output)
    return cosegment.segment(
        images, output, preset=manifest["preset"], settings=manifest["settings"], **options
    )


def get_model_path(name):
    return "model.zarr/red" if name == FILE_BASED_OUTPUT else "model.zarr"


def read_manifest(output):
    return json.loads((output / "run.json").read_text())


def read_class_names(output):
    return {int(number): name for number, name in read_manifest(output).get("classes", {1: "object"}).items()}


def read_image(path):
    with Image.open(path) as image:
        return np.asarray(image)


def read_images(directory):
    """Return the PNG files below `directory`, by relative path without the extension."""
    images = {
        path.relative_to(directory).with_suffix("").as_posix(): read_image(path)
        for path in directory.rglob("*.png")
    }
    assert images, f"{directory} has no PNG file"
    return images


def read_masks(output):
    return {name: pixels > 0 for name, pixels in read_images(output / "masks").items()}


def read_files(directory, *patterns):
    paths = [path for pattern in patterns for path in directory.glob(pattern) if path.is_file()]
    assert paths, f"{directory} has no file that matches {patterns}"
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def compute_iou(actual, expected):
    """Return the IoU of two masks or class images, in which a pixel of another class is an error."""
    union = (actual > 0) | (expected > 0)
    return (actual == expected)[union].mean() if union.any() else 1.0


def assert_images_equal(actual_output, expected_output, names):
    """Compare the masks, class images and instance images. Release 6df3a45 wrote only masks."""
    assert names
    for layer in "masks", "classes", "instances":
        if (expected_output / layer).is_dir():
            actual = read_images(actual_output / layer)
            expected = read_images(expected_output / layer)
            for name in names:
                np.testing.assert_array_equal(actual[name], expected[name], err_msg=f"{layer}/{name}")


def assert_corrections_preserved(actual_output, expected_output):
    assert_images_equal(actual_output, expected_output, CORRECTED_IMAGES)
    patterns = "accepted/*", "scribbles/*", "shelved/**/*"
    assert read_files(actual_output, *patterns) == read_files(expected_output, *patterns)
    assert read_class_names(actual_output) == CLASS_NAMES


@pytest.mark.parametrize("name", ALL_OUTPUTS)
def test_store_of_release_loads_every_record(release_directory, name):
    store_path = release_directory / name / "store.zarr"
    store = Store.open(str(store_path))
    keys = [path.parent.name for path in store_path.glob("records/*/c.0")]
    assert f"job-{read_manifest(release_directory / name)['run']}" in keys
    for key in keys:
        if not (name == FORMAT_1_OUTPUT and key.startswith(REMOVED_STAGE_PREFIXES)):
            store.load(key)
    runs = cosegment.list_runs(store_path)
    assert {f"job-{run.id}" for run in runs} == {key for key in keys if key.startswith("job-")}
    assert {run.state for run in runs} == {"done"}


@pytest.mark.parametrize("name", ALL_OUTPUTS)
def test_fetch_into_new_directory_writes_released_masks_and_model(
    release_directory, copy_output, tmp_path, name
):
    output = copy_output(name)
    fetched = tmp_path / "fetched"
    cosegment.fetch(output / "store.zarr", out=fetched)

    names = read_masks(output).keys()
    assert read_masks(fetched).keys() == names
    assert_images_equal(fetched, output, names - ({"cat", "galaxies"} if name == "corrections" else set()))
    if name != "corrections":  # whose class names are in the output directory, not in the store
        assert read_class_names(fetched) == read_class_names(output)
    if name != FORMAT_1_OUTPUT:
        actual, expected = (
            dict(zarr.open_group(path / get_model_path(name), mode="r").arrays())
            for path in (fetched, output)
        )
        assert actual.keys() == expected.keys()
        for array_name, array in expected.items():
            np.testing.assert_array_equal(actual[array_name][...], array[...], err_msg=array_name)
    assert read_files(output, "store.zarr/records/*/*") == read_files(
        release_directory / name, "store.zarr/records/*/*"
    )


@pytest.mark.parametrize("name", ALL_OUTPUTS)
def test_export_of_released_output_has_its_masks_and_classes(release_directory, copy_output, name):
    output = copy_output(name)
    cosegment.export(output, "coco", "cutouts")

    coco = COCO(output / "coco.json")
    expected_masks = read_masks(release_directory / name)
    assert {category["name"] for category in coco.cats.values()} == set(
        read_class_names(release_directory / name).values()
    )
    actual_masks = {}
    for image_id, image in coco.imgs.items():
        mask = np.zeros((image["height"], image["width"]), bool)
        for annotation in coco.imgToAnns[image_id]:
            mask |= coco.annToMask(annotation) > 0
        actual_masks[image["file_name"].removesuffix(".png")] = mask
    np.testing.assert_equal(actual_masks, expected_masks)
    for image_name, cutout in read_images(output / "cutouts").items():
        assert compute_iou(cutout[..., 3] > 127, expected_masks[image_name]) > 0.7, image_name


@pytest.mark.parametrize("name", ALL_OUTPUTS)
def test_review_of_released_output_saves_stroke_through_apply(
    release_directory, copy_output, dask_client, name
):
    output = copy_output(name)
    expected_masks = read_masks(release_directory / name)
    reviewer = ReviewClient(output, dask_client)
    assert reviewer.find_images_with("image_key") == expected_masks.keys()
    np.testing.assert_equal(read_masks(output), expected_masks)

    # Use an unannotated image, since a stroke on any other does not use the stored segmentation function.
    images = read_manifest(output)["photos"]
    image_name = next(image["name"] for image in images if image["found"] and not image["label"])
    row, column = np.median(np.argwhere(expected_masks[image_name]), axis=0).astype(int).tolist()
    assert expected_masks[image_name][row, column]
    reviewer.draw_stroke(image_name, {"points": [[column, row]], "width": 5, "brush": "background"})
    corrected_mask = read_masks(output)[image_name]
    assert not corrected_mask[row, column]

    reviewer.propagate_corrections()
    assert read_manifest(output)["run"] != read_manifest(release_directory / name)["run"]
    np.testing.assert_array_equal(read_masks(output)[image_name], corrected_mask)
    assert read_class_names(output) == read_class_names(release_directory / name)


def test_export_after_review_apply_on_format_1_output_has_default_class(copy_output, dask_client):
    output = copy_output(FORMAT_1_OUTPUT)
    reviewer = ReviewClient(output, dask_client)
    reviewer.post_action("accept", "img_01")
    reviewer.propagate_corrections()
    cosegment.export(output, "coco")
    assert [category["name"] for category in COCO(output / "coco.json").cats.values()] == ["object"]


def test_open_run_of_released_output_transfers_mask(copy_output):
    output = copy_output("labels")
    masks = read_masks(output)
    source, target = [name for name, mask in masks.items() if mask.any()][:2]
    transferred = cosegment.open_run(output).transfer(masks[source], source, target)
    assert compute_iou(transferred, masks[target]) > 0.5


@pytest.mark.parametrize("name", FORMAT_2_OUTPUTS)
def test_apply_with_released_model_reproduces_released_class_images(
    release_directory, copy_output, dask_client, name
):
    model_path = copy_output(name) / get_model_path(name)
    result = cosegment.apply(model_path, release_directory / "images/new", client=dask_client)

    assert result.classes == (
        {2: "red"} if name == FILE_BASED_OUTPUT else read_class_names(release_directory / name)
    )
    for image_name, expected in read_images(release_directory / "expected" / name).items():
        assert expected.any()
        assert compute_iou(result.class_masks[image_name], expected) >= MIN_APPLY_IOU, image_name


@pytest.mark.parametrize("name", ALL_OUTPUTS)
def test_rerun_of_released_output_keeps_annotations_and_classes(
    release_directory, copy_output, dask_client, name
):
    output = copy_output(name)
    expected_masks = read_masks(release_directory / name)
    result = cosegment.rerun(output, client=dask_client)

    assert result.masks.keys() == expected_masks.keys()
    assert result.classes == read_class_names(release_directory / name)
    for image in read_manifest(release_directory / name)["photos"]:
        image_name = image["name"]
        if image["skipped"]:
            assert image_name in result.skipped
            continue
        actual = result.photos[image_name]
        assert (actual.picture, actual.label) == (image["picture"], image["label"])
        if image["label"] in ("mask", "mended"):
            assert_images_equal(output, release_directory / name, [image_name])
        elif (name, image_name) != ("corrections", "galaxies"):
            assert compute_iou(result.masks[image_name], expected_masks[image_name]) >= MIN_RERUN_IOU


def test_rerun_of_moved_project_reads_images_at_new_path(release_directory, copy_output, dask_client):
    output = copy_output(FILE_BASED_OUTPUT)
    result = cosegment.rerun(output, client=dask_client)
    assert result.masks.keys() == read_masks(release_directory / FILE_BASED_OUTPUT).keys()
    assert_images_equal(output, release_directory / FILE_BASED_OUTPUT, ["red/lawn"])


def test_rerun_of_format_1_output_writes_model_and_keeps_earlier_runs(
    release_directory, copy_output, workspace, dask_client
):
    output = copy_output(FORMAT_1_OUTPUT)
    expected_masks = read_masks(release_directory / FORMAT_1_OUTPUT)
    assert "run again" in workspace.run_cli_expect_error("apply", output, "photos", "-o", "applied")
    cosegment.rerun(output, client=dask_client)

    assert zarr.open_group(output / "store.zarr", mode="r").attrs["cosegment_format"] == 3
    applied_mask = cosegment.apply(output, workspace / "photos", client=dask_client).masks["img_01"]
    assert compute_iou(applied_mask, workspace.read_mask("truth/img_01.png")) >= MIN_RERUN_IOU
    earlier_result = cosegment.fetch(
        output / "store.zarr", read_manifest(release_directory / FORMAT_1_OUTPUT)["run"]
    )
    np.testing.assert_equal(dict(earlier_result.masks), expected_masks)


@pytest.mark.parametrize("command", ["fetch", "rerun", "review"])
def test_corrections_after_command_keep_pixels_classes_and_instances(
    release_directory, copy_output, dask_client, command
):
    output = copy_output("corrections")
    if command == "fetch":
        cosegment.fetch(output / "store.zarr", out=output)
    elif command == "rerun":
        cosegment.rerun(output, client=dask_client)
    else:
        ReviewClient(output, dask_client).propagate_corrections()

    assert_corrections_preserved(output, release_directory / "corrections")
    # Both manual edits of the mask are kept: the one already in `edited/`, and the one that was in `masks/`.
    expected_files = read_files(release_directory / "corrections", "edited/masks/*", "masks/galaxies.png")
    assert sorted(read_files(output, "edited/**/*").values()) == sorted(expected_files.values())


def test_review_of_released_corrections_shows_status_and_class_names(copy_output, dask_client):
    reviewer = ReviewClient(copy_output("corrections"), dask_client)
    statuses = {name: card["status"] for name, card in reviewer.get_cards().items()}
    assert statuses == CORRECTED_IMAGES | {"galaxies": ""}
    assert reviewer.find_images_with("pending") == {"cat"}
    assert {
        entry["id"]: entry["name"] for entry in reviewer.send_request("GET", "/classes")["classes"]
    } == CLASS_NAMES
    view = reviewer.get_image_view("gravel")
    assert view["instance_count"] == 2
    assert all(entry["path"] for entry in view["classes"])


def test_orphaned_correction_when_image_returns_is_restored(release_directory, copy_output, dask_client):
    output = copy_output("corrections")
    expected_output = release_directory / "corrections"
    images = {path.stem: read_image(path) for path in sorted(release_directory.glob("images/*.png"))}
    images["renamed"] = images.pop("cells")
    result = repeat_segmentation(output, images, objects=2, client=dask_client)

    orphan_path = expected_output / "shelved/1/accepted/cells.png"
    assert (output / "accepted/renamed.png").read_bytes() == orphan_path.read_bytes()
    assert not list(output.glob("shelved/**/*.png"))
    np.testing.assert_array_equal(result.masks["renamed"], read_image(orphan_path) > 0)
    assert set(result.classes.values()) == set(CLASS_NAMES.values())


def test_export_with_split_keeps_released_subsets_and_ids(release_directory, copy_output):
    output = copy_output("corrections")
    # Exclude `galaxies`: without training.json, the other six images would get another split and other ids.
    cosegment.export(output, "coco", "yolo", split=0.4, min_confidence=1)

    for subset, names in SPLIT.items():
        assert {path.stem for path in output.glob(f"yolo/labels/{subset}/*")} == names - {"galaxies"}
        actual, expected = (
            json.loads((path / f"coco/annotations/instances_{subset}.json").read_text())
            for path in (output, release_directory / "corrections")
        )
        assert actual["images"] == [
            image for image in expected["images"] if image["file_name"] != "galaxies.jpg"
        ]
        assert actual["categories"] == expected["categories"]


def test_export_after_exported_manual_edit_keeps_other_exports(release_directory, copy_output):
    output = copy_output("corrections")
    cosegment.export(output, "cutouts")
    patterns = "coco/**/*", "yolo/**/*"
    assert read_files(output, *patterns) == read_files(release_directory / "corrections", *patterns)
