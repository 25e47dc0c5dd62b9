"""Multiclass, instance and bounding box annotations, from the input to every output."""

import json
import shutil

import numpy as np
import pytest
import skimage.data
from PIL import Image
from pycocotools.coco import COCO
from review_client import ReviewClient

import cosegment
from cosegment.tasks.metrics.binary import compute_iou

HEIGHT = 72
WIDTH = 96
RADIUS = 14
BACKGROUND_COLORS = [(60, 120, 60), (70, 100, 170), (130, 130, 130), (40, 60, 80)]
ORANGE = 3
PLUM = 7
CLASS_NAMES = {ORANGE: "orange", PLUM: "<b>plum"}
CLASS_COLORS = {ORANGE: (240, 110, 30), PLUM: (200, 30, 220)}
# The classes of the left and the right disc in each scene.
SCENE_CLASSES = [
    (ORANGE, PLUM),
    (PLUM, ORANGE),
    (ORANGE, ORANGE),
    (PLUM, PLUM),
    (ORANGE, PLUM),
    (PLUM, ORANGE),
]
# The row and column of a pixel in each disc.
LEFT = (36, 26)
RIGHT = (36, 70)
LEFT_PLUM_STROKE = {"points": [[18, 36], [34, 36]], "width": 5, "brush": "object", "class": PLUM}


def make_instance_map(index, x_offset=0):
    """Return the instance IDs of a scene: 1 for the left disc and 2 for the right."""
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    instance_map = np.zeros((HEIGHT, WIDTH), np.uint8)
    for instance_id, (y, x) in enumerate([LEFT, RIGHT], 1):
        instance_map[np.hypot(rows - y - index + 2, columns - x - x_offset) < RADIUS] = instance_id
    return instance_map


def make_class_map(index):
    return np.uint8([0, *SCENE_CLASSES[index]])[make_instance_map(index)]


def make_image(index, x_offset=0):
    disc_colors = [CLASS_COLORS[class_id] for class_id in SCENE_CLASSES[index]]
    colors = np.array([BACKGROUND_COLORS[index % 4], *disc_colors])
    noise = np.random.default_rng(index).normal(0, 3, (HEIGHT, WIDTH, 3))
    return (colors[make_instance_map(index, x_offset)] + noise).astype(np.uint8)


def read_label_map(path):
    return np.asarray(Image.open(path))


def read_manifest(workspace):
    return json.loads((workspace / "out/run.json").read_text())


@pytest.fixture(scope="module")
def baseline_workspace(tmp_path_factory, workspace_factory):
    """A finished run on six scenes, with the first two annotated in labels/. Tests must not modify it."""
    workspace = workspace_factory(tmp_path_factory.mktemp("multiclass"))
    class_list = "".join(f"{class_id} {name}\n" for class_id, name in CLASS_NAMES.items())
    for index in range(len(SCENE_CLASSES)):
        workspace.save_image(f"photos/{index}.png", make_image(index))
        for directory in ("truth", "labels") if index < 2 else ("truth",):
            workspace.save_image(f"{directory}/classes/{index}.png", make_class_map(index))
            workspace.save_image(f"{directory}/instances/{index}.png", 4 * make_instance_map(index))
            (workspace / directory / "classes.txt").write_text(class_list)
    workspace.run_classic_preset("--masks", "labels")
    return workspace


@pytest.fixture
def workspace(baseline_workspace, tmp_path, workspace_factory):
    """A writable copy of `baseline_workspace`."""
    shutil.copytree(baseline_workspace.path, tmp_path, dirs_exist_ok=True)
    return workspace_factory(tmp_path)


def test_run_with_multiclass_masks_keeps_class_names_and_ids(baseline_workspace):
    output = baseline_workspace / "out"
    manifest = read_manifest(baseline_workspace)
    assert manifest["classes"] == {str(class_id): name for class_id, name in CLASS_NAMES.items()}
    for image, (left_class, right_class) in zip(manifest["photos"], SCENE_CLASSES, strict=True):
        class_map = read_label_map(output / f"classes/{image['name']}.png")
        instance_map = read_label_map(output / f"instances/{image['name']}.png")
        assert (class_map[LEFT], class_map[RIGHT]) == (left_class, right_class)
        assert instance_map.dtype == np.uint16
        instance_classes = {instance["number"]: instance["class"] for instance in image["instances"]}
        assert instance_classes == {instance_map[LEFT]: left_class, instance_map[RIGHT]: right_class}
        assert np.array_equal(
            instance_map > 0, baseline_workspace.read_mask(f"out/masks/{image['name']}.png")
        )
    assert np.array_equal(read_label_map(output / "instances/0.png"), 4 * make_instance_map(0))
    assert "&lt;b&gt;plum" in (output / "report.html").read_text()


def test_evaluate_with_wrong_class_lowers_class_iou_and_panoptic_quality(workspace):
    original = cosegment.evaluate(workspace / "out", workspace / "truth")
    assert list(original.iou) == ["background", *sorted(CLASS_NAMES.values())]
    assert min(original.mean_iou, original.panoptic_quality) > 90

    workspace.save_image("truth/classes/2.png", make_class_map(2) // ORANGE * PLUM)
    relabeled = cosegment.evaluate(workspace / "out", workspace / "truth")
    assert relabeled.mean == original.mean
    assert relabeled.iou["orange"] == pytest.approx(50, abs=5)
    assert relabeled.panoptic_quality == pytest.approx(73, abs=6)
    assert "panoptic quality" in workspace.run_cli_expect_success("evaluate", "out", "truth").output


def test_apply_with_multiclass_model_predicts_its_classes(baseline_workspace):
    result = cosegment.apply(baseline_workspace / "out", {"new": make_image(1, x_offset=3)})
    assert result.classes == CLASS_NAMES
    class_map = result.class_masks["new"]
    assert (class_map[LEFT], class_map[RIGHT]) == SCENE_CLASSES[1]
    assert len(result.photos["new"].instances) == result.instances["new"].max() == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_export_with_edited_mask_restricts_instances_to_it(workspace):
    mask = workspace.read_mask("out/masks/4.png")
    mask[:, 48:] = False
    mask[:4, :4] = True
    workspace.save_image("out/masks/4.png", mask)
    workspace.run_cli_expect_success("export", "out", "coco", "yolo")

    coco = COCO(workspace / "out/coco.json")
    assert {class_id: category["name"] for class_id, category in coco.cats.items()} == CLASS_NAMES
    # The right disc is erased, and the painted corner is an instance of its own.
    disc, corner = map(coco.annToMask, coco.imgToAnns[list(coco.imgs)[4]])
    assert np.array_equal(disc + corner, mask)
    assert corner.sum() == corner[:4, :4].sum() == 16
    yolo_lines = (workspace / "out/yolo/labels/1.txt").read_text().splitlines()
    assert [int(line.split()[0]) + 1 for line in yolo_lines] == list(SCENE_CLASSES[1])


@pytest.mark.parametrize("annotation_path", ["out/classes", "out/yolo", "out/coco.json"])
def test_segment_with_exported_output_as_masks_reproduces_classes(workspace, annotation_path):
    workspace.run_cli_expect_success("export", "out", "coco", "yolo")
    result = cosegment.segment(
        [workspace / "photos/4.png"], masks=workspace / annotation_path, preset="classic"
    )
    assert result.classes == CLASS_NAMES
    assert np.mean(result.class_masks["4"] == read_label_map(workspace / "out/classes/4.png")) > 0.98


def test_review_stroke_with_class_persists_through_renumbering(workspace, dask_client):
    class_map_path = workspace / "out/classes/2.png"
    reviewer = ReviewClient(workspace / "out", dask_client)
    workspace.run_cli_expect_success("export", "out", "coco")
    original_bytes = class_map_path.read_bytes()
    view = reviewer.draw_stroke("2", LEFT_PLUM_STROKE)
    assert [bool(class_view["path"]) for class_view in view["classes"]] == [True, True]
    assert not (workspace / "out/coco.json").exists()
    corrected_class_map = read_label_map(class_map_path)
    assert compute_iou(corrected_class_map == PLUM, make_instance_map(2) == 1) > 90

    reviewer.post_action("undo", "2")
    assert class_map_path.read_bytes() == original_bytes
    reviewer.post_action("redo", "2")
    reviewer.post_action("accept", "3")
    reviewer.propagate_corrections()
    assert not reviewer.find_images_with("pending")

    # Swap the class IDs. The correction refers to its classes by name.
    (workspace / "labels/classes.txt").write_text(f"{ORANGE} {CLASS_NAMES[PLUM]}\n{PLUM} orange\n")
    for index in range(2):
        swapped_class_map = (ORANGE + PLUM - make_class_map(index)) % (ORANGE + PLUM)
        workspace.save_image(f"labels/classes/{index}.png", swapped_class_map)
    workspace.run_classic_preset("--masks", "labels")
    assert np.array_equal(read_label_map(class_map_path) == ORANGE, corrected_class_map == PLUM)
    workspace.run_classic_preset("--masks", "labels", "--label", "orange")
    assert np.array_equal(workspace.read_mask("out/masks/2.png"), corrected_class_map == ORANGE)


def test_fetch_after_correction_keeps_corrected_classes(workspace, dask_client):
    ReviewClient(workspace / "out", dask_client).draw_stroke("2", LEFT_PLUM_STROKE)
    corrected_class_map = read_label_map(workspace / "out/classes/2.png")
    result = cosegment.fetch(workspace / "out/store.zarr", out=workspace / "out")
    assert np.array_equal(read_label_map(workspace / "out/classes/2.png"), corrected_class_map)
    assert sorted(instance["class"] for instance in result.photos["2"].instances) == [ORANGE, PLUM]


def test_run_with_objects_discovers_cooccurring_classes(workspace):
    workspace.run_classic_preset("--objects", "2")
    assert read_manifest(workspace)["classes"] == {"1": "object 1", "2": "object 2"}
    assert cosegment.evaluate(workspace / "out", workspace / "truth").mean_iou > 85


def test_run_with_bounding_boxes_gives_instances_in_all_images(workspace):
    (workspace / "boxes").mkdir()
    (workspace / "boxes/classes.txt").write_text("a\nb\norange\nd\ne\nf\n<b>plum\n")
    for index in range(2):
        lines = []
        for class_id, (y, x) in zip(SCENE_CLASSES[index], (LEFT, RIGHT), strict=True):
            center = f"{(x + 0.5) / WIDTH} {(y + index - 1.5) / HEIGHT}"
            lines.append(f"{class_id - 1} {center} {2 * RADIUS / WIDTH} {2 * RADIUS / HEIGHT}\n")
        (workspace / f"boxes/{index}.txt").write_text("".join(lines))
    workspace.run_classic_preset("--boxes", "boxes")

    assert [image["label"] for image in read_manifest(workspace)["photos"]] == ["boxes"] * 2 + [None] * 4
    assert compute_iou(read_label_map(workspace / "out/instances/0.png") == 2, make_instance_map(0) == 2) > 90
    assert cosegment.evaluate(workspace / "out", workspace / "truth").panoptic_quality > 90


def test_run_with_point_annotations_segments_their_classes(workspace):
    (workspace / "points").mkdir()
    for index in range(2):
        shapes = [
            {"label": CLASS_NAMES[class_id], "shape_type": "point", "points": [[x, y]]}
            for class_id, (y, x) in zip(SCENE_CLASSES[index], (LEFT, RIGHT), strict=True)
        ]
        (workspace / f"points/{index}.json").write_text(json.dumps({"shapes": shapes}))
    workspace.run_classic_preset("--masks", "points")
    assert cosegment.evaluate(workspace / "out", workspace / "truth").mean_iou > 85


def test_multiclass_run_with_binary_correction_predicts_its_class(workspace):
    right_disc = make_instance_map(4) == 2
    workspace.save_image("out/accepted/4.png", right_disc)
    workspace.run_classic_preset("--masks", "labels")
    assert np.array_equal(read_label_map(workspace / "out/classes/4.png"), PLUM * right_disc)


def test_segment_on_two_classes_warns_then_objects_separates_them_and_rejects_outlier(
    shared_data, backbone_weights, caplog, tmp_path
):
    images = {
        f"{class_name}{path.stem}": path
        for class_name in ("cow", "car")
        for path in sorted((shared_data / "msrc" / class_name / "images").iterdir())[:3]
    }
    settings = {"patches": 150, "superpixels": 120, "least_zoom": 0}
    output = tmp_path / "out"
    mixed_result = cosegment.segment(images, output, settings=settings)
    assert max(image.confidence for image in mixed_result.photos.values()) < 0.5
    assert "several object classes" in caplog.text
    assert "--objects" in (output / "report.html").read_text()
    inference_result = cosegment.apply(output, images, store=output / "store.zarr")
    assert max(image.confidence for image in inference_result.photos.values()) < 0.5

    result = cosegment.segment(images, output, objects=2, settings=settings)
    class_pairs = {
        (name[:3], instance["class"]) for name, image in result.photos.items() for instance in image.instances
    }
    assert len(class_pairs) == 2
    outlier_result = cosegment.apply(output, [skimage.data.coffee()])
    assert not any(image.found for image in outlier_result.photos.values())


def test_segment_video_with_annotated_instances_keeps_their_ids():
    frames = [make_image(2, x_offset) for x_offset in range(0, 9, 3)]
    annotation = np.uint8([0, 9, 4])[make_instance_map(2)]
    result = cosegment.segment_video(frames, masks={0: annotation}, label="all", preset="classic")
    instance_ids = [(instance_map[LEFT], instance_map[RIGHT]) for instance_map in result.instances.values()]
    assert instance_ids == [(9, 4)] * 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--objects", "0"], "from 1 to 254"),
        (["--objects", "2", "--masks", "labels"], "--objects 2 cannot be combined with --masks"),
        (["--masks", "labels", "--preset", "paper-walker"], "require functional maps"),
        (["--objects", "2", "--preset", "paper-walker"], "Omit --objects"),
        (["--boxes", "labels/classes/0.png"], "annotation files"),
    ],
)
def test_run_with_invalid_class_options_fails_without_masks(baseline_workspace, options, expected):
    result = baseline_workspace.run_cli("run", "photos", "-o", "rejected", *options)
    assert expected in result.output.splitlines()[-1]
    assert not (baseline_workspace / "rejected/masks").exists()
