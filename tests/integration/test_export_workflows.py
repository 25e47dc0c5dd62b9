"""Export of training datasets, cutouts and measurement tables from a finished run."""

import csv
import json
import shutil

import numpy as np
import pytest
import tifffile
import yaml
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from skimage.measure import regionprops

import cosegment
from cosegment.storage.annotations.reader import read_annotations
from cosegment.storage.datasets.discovery import find_images
from cosegment.tasks.metrics.binary import compute_iou

CLASS_NAMES = {3: "@pear", 7: "<b>plum & co"}
IMAGE_NAMES = ("0", "1", "2", "nested/3", "nested/4")


def make_instance_scene(index):
    """Return the instance map, class map and image of a ring with a detached pixel, and two touching bars."""
    rows, columns = np.ogrid[:72, :96]
    radius = np.hypot(rows - 30, columns - 22 - index)
    instance_map = (np.abs(radius - 12) < 6).astype(np.uint8)
    instance_map[60, 8] = 1
    instance_map[10:50, 56:70] = 2
    instance_map[20 + index : 72, 70:88] = 3
    class_map = np.uint8([0, 3, 7, 7])[instance_map]

    rng = np.random.default_rng(index)
    background = np.kron(rng.integers(0, 255, (6, 8, 1)), np.ones((12, 12, 3)))
    pixels = np.where(instance_map[..., None], rng.integers(150, 250, (72, 96, 3)), background)
    return instance_map, class_map, pixels.astype(np.uint8)


@pytest.fixture(scope="module")
def shared_annotated_run(tmp_path_factory, workspace_factory):
    """A workspace with a finished run on fully annotated images. Tests must not modify it."""
    workspace = workspace_factory(tmp_path_factory.mktemp("annotated_run"))
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (51.0, 30.0, 0.0)}
    for index, name in enumerate(IMAGE_NAMES):
        instance_map, class_map, pixels = make_instance_scene(index)
        workspace.save_image(f"labels/classes/{name}.png", class_map)
        workspace.save_image(f"labels/instances/{name}.png", instance_map)
        image_path = workspace.save_image(f"photos/{name}.png", pixels)
        Image.fromarray(pixels).save(image_path, dpi=(300, 300), exif=exif)
    class_lines = (f"{class_id} {name}\n" for class_id, name in CLASS_NAMES.items())
    (workspace / "labels/classes.txt").write_text("".join(class_lines))
    workspace.run_classic_preset("--masks", "labels")
    return workspace


@pytest.fixture
def annotated_run(shared_annotated_run, tmp_path, workspace_factory):
    """A private copy of `shared_annotated_run`."""
    shutil.copytree(shared_annotated_run.path, tmp_path, dirs_exist_ok=True)
    return workspace_factory(tmp_path)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def export_instance_rows(output_directory, image_name):
    """Export `objects.csv`, and return the rows of one image."""
    rows = read_csv(cosegment.export(output_directory, "objects")[0])
    return [row for row in rows if row["name"] == image_name]


def export_consistent_splits(workspace):
    """Export three formats and assert that their splits agree. Return each file's split and COCO IDs."""
    workspace.run_cli_expect_success("export", "out", "coco", "yolo", "voc", "--split", 0.4)
    yolo_configuration = yaml.safe_load((workspace / "out/yolo/data.yaml").read_text())
    entries = {}
    for split_name in ("train", "val"):
        coco = COCO(workspace / f"out/coco/annotations/instances_{split_name}.json")
        image_ids = {record["file_name"]: image_id for image_id, record in coco.imgs.items()}
        assert all(
            (workspace / "out/coco/images" / split_name / file_name).is_file() for file_name in image_ids
        )
        assert entries.keys().isdisjoint(image_ids)

        yolo_directory = workspace / "out/yolo" / yolo_configuration[split_name]
        yolo_file_names = {path.name for path in yolo_directory.iterdir()}
        assert yolo_file_names == {file_name.replace("/", "_") for file_name in image_ids}

        voc_names = (workspace / f"out/voc/ImageSets/Segmentation/{split_name}.txt").read_text().split()
        assert {f"{name}.jpg" for name in voc_names} == image_ids.keys()

        for file_name, image_id in image_ids.items():
            entries[file_name] = (split_name, image_id, coco.getAnnIds(image_id))
    return entries


def assert_rows_match_regionprops(rows, instance_map, intensities, spacing):
    regions = regionprops(instance_map, np.atleast_3d(intensities), spacing=(spacing, spacing))
    assert len(rows) == len(regions) > 0
    for row, region in zip(rows, regions, strict=True):
        top, left, bottom, right = region.bbox
        expected = {
            "instance": region.label,
            "area": region.area,
            "perimeter": region.perimeter,
            "box_left": left,
            "box_top": top,
            "box_width": right - left,
            "box_height": bottom - top,
            "centre_y": region.centroid[0],
            "centre_x": region.centroid[1],
            "major_axis": region.axis_major_length,
            "minor_axis": region.axis_minor_length,
        }
        for channel, mean in enumerate(np.ravel(region.intensity_mean), 1):
            expected[f"mean_{channel}"] = mean
        assert {column: float(row[column]) for column in expected} == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("export_format", "split", "annotation_path"),
    [
        ("coco", None, "coco.json"),
        ("coco", 0.4, "coco/annotations"),
        ("yolo", None, "yolo"),
        ("yolo", 0.4, "yolo"),
        ("labelme", None, "labelme"),
        ("voc", 0.4, "voc"),
    ],
)
def test_dataset_export_round_trips_classes_and_instances(
    annotated_run, export_format, split, annotation_path
):
    cosegment.export(annotated_run / "out", export_format, split=split)
    images = find_images(annotated_run / "photos")
    annotations = dict(
        read_annotations(annotated_run / "out" / annotation_path, images, is_ground_truth=True)
    )
    for index, name in enumerate(IMAGE_NAMES):
        expected_instances, expected_classes, _ = make_instance_scene(index)
        foreground = expected_instances > 0
        annotation = annotations[name]
        if export_format == "yolo":
            # A one-pixel bridge joins the detached pixel to its ring.
            assert compute_iou(annotation.instance_map > 0, foreground) > 99
            annotation.instance_map[~foreground] = 0
        assert np.array_equal(annotation.instance_map > 0, foreground)

        instance_id_pairs = set(zip(annotation.instance_map.flat, expected_instances.flat, strict=True))
        assert len(instance_id_pairs) == len(np.unique(annotation.instance_map)) == 4
        class_id_pairs = set(zip(annotation.id_map[foreground], expected_classes[foreground], strict=True))
        for actual_id, expected_id in class_id_pairs:
            assert annotation.categories[actual_id].name == CLASS_NAMES[expected_id]


def test_yolo_export_without_split_option_has_disjoint_validation_set(annotated_run):
    assert annotated_run.run_cli_expect_success("export", "out", "yolo").stderr == ""
    directory = annotated_run / "out/yolo"
    configuration = yaml.safe_load((directory / "data.yaml").read_text())
    training_paths = (directory / configuration["train"]).read_text().splitlines()
    validation_paths = (directory / configuration["val"]).read_text().splitlines()
    assert len(validation_paths) == 1
    listed_paths = sorted(directory / path for path in training_paths + validation_paths)
    assert listed_paths == sorted(directory.glob("images/*"))


def test_split_of_single_image_raises_if_requested_and_warns_otherwise(annotated_run):
    annotated_run.save_image("out/accepted/1.png", annotated_run.read_mask("out/masks/1.png"))
    expected_message = "no image is left for train"
    with pytest.raises(cosegment.CosegmentError, match=expected_message):
        cosegment.export(annotated_run / "out", "yolo", accepted=True, split=0.2)
    assert (
        expected_message in annotated_run.run_cli_expect_success("export", "out", "yolo", "--accepted").stderr
    )


def test_split_is_consistent_across_formats_and_stable_when_images_are_added(annotated_run):
    original_entries = export_consistent_splits(annotated_run)
    assert sorted(split_name for split_name, *_ in original_entries.values()) == 3 * ["train"] + 2 * ["val"]

    Image.open(annotated_run / "photos/2.png").save(annotated_run / "photos/0-copy.jpg", quality=60)
    annotated_run.run_classic_preset("--masks", "labels")
    assert not any((annotated_run / "out" / directory).exists() for directory in ("coco", "yolo", "voc"))

    updated_entries = export_consistent_splits(annotated_run)
    assert original_entries.items() <= updated_entries.items()
    assert updated_entries["0-copy.jpg"][0] == updated_entries["2.jpg"][0]


def test_image_in_two_groups_is_exported_once_with_both_classes(workspace):
    for group, names in {"cups": ("img_00", "img_01"), "mugs": ("img_00", "img_02")}.items():
        for name in names:
            pixels = np.asarray(Image.open(workspace / f"photos/{name}.png"))
            workspace.save_image(f"sets/{group}/{name}.png", pixels)
    cosegment.segment(workspace / "sets", workspace / "out", groups=True, preset="classic")
    coco = COCO(cosegment.export(workspace / "out", "coco")[0])
    class_ids = [[record["category_id"] for record in coco.imgToAnns[image_id]] for image_id in coco.imgs]
    assert class_ids == [[1, 2], [1], [2]]


def test_export_filters_select_only_accepted_or_confident_images(workspace_with_run):
    workspace = workspace_with_run
    assert "no image matches --accepted" in workspace.run_cli_expect_error(
        "export", "out", "csv", "--accepted"
    )

    workspace.save_image("out/accepted/img_02.png", workspace.read_mask("truth/img_02.png"))
    workspace.run_classic_preset()
    manifest = json.loads((workspace / "out/run.json").read_text())
    for entry in manifest["photos"]:
        if not entry["label"]:
            entry["confidence"] = 0.5
    (workspace / "out/run.json").write_text(json.dumps(manifest))

    for filter_options in (["--accepted"], ["--min-confidence", 0.6]):
        workspace.run_cli_expect_success("export", "out", "csv", "coco", *filter_options)
        assert [row["name"] for row in read_csv(workspace / "out/masks.csv")] == ["img_02"]
        assert len(json.loads((workspace / "out/coco.json").read_text())["images"]) == 1


@pytest.mark.parametrize(("file_type", "extension"), [("png", "png"), ("jpeg", "jpg"), ("webp", "webp")])
def test_cutout_export_applies_layout_keeps_resolution_and_omits_gps(annotated_run, file_type, extension):
    options = ("--background", "navy", "--crop", "--margin", 0.125, "--size", "300x200", "--each-instance")
    annotated_run.run_cli_expect_success("export", "out", "cutouts", *options, "--file-type", file_type)
    assert len(list(annotated_run.path.glob(f"out/cutouts/**/*.{extension}"))) == 3 * len(IMAGE_NAMES)

    cutout = Image.open(annotated_run / f"out/cutouts/0-obj2.{extension}")
    assert (cutout.size, cutout.mode) == ((300, 200), "RGB")
    assert cutout.getpixel((0, 0)) == pytest.approx((0, 0, 128), abs=3)
    rows, columns = np.nonzero(np.asarray(cutout)[..., 0] > 100)
    assert (rows.min(), rows.max(), columns.mean()) == pytest.approx((20, 180, 150), abs=5)
    dpi = cutout.getexif().get(ExifTags.Base.XResolution) or cutout.info["dpi"][0]
    assert dpi == pytest.approx(300, abs=0.01)
    assert ExifTags.IFD.GPSInfo not in cutout.getexif()


def test_export_after_mask_change_removes_stale_instance_cutouts(annotated_run):
    cosegment.export(annotated_run / "out", "cutouts", each_instance=True, file_type="webp")
    annotated_run.save_image("out/masks/1.png", np.zeros((72, 96), bool))
    cosegment.export(annotated_run / "out", "csv")
    assert {path.name[0] for path in annotated_run.path.glob("out/cutouts/*.webp")} == {"0", "2"}
    assert (
        "No cutout of 1" in annotated_run.run_cli_expect_success("export", "out", "cutouts", "--crop").stderr
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "yolo --split 20",
        "cutouts --split 0.2",
        "coco --crop",
        "cutouts --size 0",
        "cutouts --size 99999",
        "cutouts --background nothing",
        "cutouts --margin 0.1",
        "cutouts --file-type gif",
        "csv --min-confidence 80",
    ],
)
def test_export_with_invalid_option_names_flag_and_writes_nothing(shared_annotated_run, arguments):
    flag = arguments.split()[1]
    assert flag in shared_annotated_run.run_cli_expect_error("export", "out", *arguments.split())
    for name in ("cutouts", "yolo", "coco.json", "masks.csv"):
        assert not (shared_annotated_run / "out" / name).exists()


def test_instance_table_matches_regionprops_and_escapes_class_names(annotated_run):
    rows = export_instance_rows(annotated_run / "out", "nested/3")
    instance_map = np.asarray(Image.open(annotated_run / "out/instances/nested/3.png"))
    _, _, pixels = make_instance_scene(3)
    assert_rows_match_regionprops(rows, instance_map, pixels, spacing=1)
    assert [row["class"] for row in rows] == ["'@pear", CLASS_NAMES[7], CLASS_NAMES[7]]
    assert [(row["unit"], row["touches_edge"]) for row in rows[1:]] == [("px", "false"), ("px", "true")]


@pytest.mark.parametrize(("command", "image_name"), [("run", "cells/00001"), ("video", "00001")])
def test_instance_table_of_tiff_stack_uses_raw_values_and_physical_units(workspace, command, image_name):
    pages = np.stack([workspace.make_scene(index)[0] for index in range(3)]).astype(np.uint16) * 9 + 700
    tiff_options = {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "micron", "axes": "TCYX"}}
    tifffile.imwrite(workspace / "cells.tif", np.moveaxis(pages, 3, 1), **tiff_options)
    workspace.run_cli_expect_success(
        command, "cells.tif", "-o", "out", "--preset", "classic", "--channels", 1
    )

    rows = export_instance_rows(workspace / "out", image_name)
    instance_map = np.asarray(Image.open(workspace / f"out/instances/{image_name}.png"))
    assert_rows_match_regionprops(rows, instance_map, pages[1], spacing=0.25)
    assert (rows[0]["unit"], rows[0]["means_of"]) == ("µm", "file")

    tifffile.imwrite(workspace / "cells.tif", np.moveaxis(pages[::-1], 3, 1), **tiff_options)
    assert "has changed" in workspace.run_cli_expect_error("export", "out", "objects")
