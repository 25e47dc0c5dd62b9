"""The pixel classifier, end to end, on drawn images of small disks. Accuracy is measured by benchmarks/."""

import json

import numpy as np
import pytest
from PIL import Image
from skimage.draw import disk

import cosegment
from cosegment.cli.formatting import print_result
from cosegment.core.settings import Settings
from cosegment.output.diagnostics import describe_empty_results
from cosegment.pipeline.graph import classifier_builder
from cosegment.pipeline.job import ImageResult, Job, JobResult
from cosegment.tasks.metrics.binary import compute_iou

SIZE = 160
SETTINGS = {"patches": 100, "superpixels": 60, "words": 20, "basis_size": 12, "least_zoom": 0}


def draw_field(seed, disk_count=12, size=SIZE):
    """Return a noisy image of separate bright disks on a jittered grid, and its instance map."""
    rng = np.random.default_rng(seed)
    instance_map = np.zeros((size, size), np.uint16)
    cells_per_side = size // 20
    for instance_id, cell in enumerate(rng.permutation(cells_per_side**2)[:disk_count], 1):
        center = 20 * np.array(divmod(cell, cells_per_side)) + rng.integers(8, 13, 2)
        instance_map[disk(tuple(center), rng.uniform(4, 6))] = instance_id
    gray = 30 + 90 * (instance_map > 0) + rng.normal(0, 4, instance_map.shape)
    return np.dstack([gray] * 3).astype(np.uint8), instance_map


@pytest.fixture(scope="module")
def fields():
    return {f"field{seed}": draw_field(seed) for seed in range(5)}


@pytest.fixture(scope="module")
def options(backbone_weights, dask_client, tmp_path_factory):
    return {"store": tmp_path_factory.mktemp("store"), "client": dask_client}


@pytest.fixture(scope="module")
def segment_fields(fields, options):
    def segment(masks, output_path=None, **settings):
        images = {name: pixels for name, (pixels, _) in fields.items()}
        return cosegment.segment(images, output_path, masks=masks, settings=SETTINGS | settings, **options)

    return segment


@pytest.fixture(scope="module")
def masks(fields):
    return {name: fields[name][1] > 0 for name in ("field0", "field1")}


@pytest.fixture(scope="module")
def result(segment_fields, masks, tmp_path_factory):
    return segment_fields(masks, tmp_path_factory.mktemp("run") / "out")


def test_segment_two_masks_of_small_objects_finds_and_counts_the_others(result, fields):
    assert compute_iou(result.masks["field4"], fields["field4"][1] > 0) > 90
    assert len(result.photos["field4"].instances) == 12


def test_segment_two_masks_reports_cross_validated_iou_everywhere(result, fields, capsys):
    (row,) = json.loads((result.out / "run.json").read_text())["validation"]
    iou = result.cross_validated_iou[1]
    assert row == {"group": "", "class": 1, "iou": iou, "masks": 2, "pixel_classifier": True}
    assert iou == pytest.approx(compute_iou(result.masks["field4"], fields["field4"][1] > 0), abs=8)
    assert f"<td>{iou:.0f}%</td>" in (result.out / "report.html").read_text()
    print_result(result)
    assert f"Cross-validated IoU: object {iou:.0f}%" in capsys.readouterr().out


def test_apply_image_without_objects_gets_an_empty_mask(result, options):
    pixels, instance_map = draw_field(7)
    applied = cosegment.apply(result.out, {"new": pixels, "empty": draw_field(8, 0)[0]}, **options)
    assert compute_iou(applied.masks["new"], instance_map > 0) > 90
    assert not applied.masks["empty"].any()


def test_apply_large_image_in_tile_tasks_counts_each_instance_once(result, options, monkeypatch):
    pixels, instance_map = draw_field(9, 300, size=700)
    in_one_task = cosegment.apply(result.out, {"large": pixels}, **options)
    monkeypatch.setattr(classifier_builder, "PIXELS_PER_TILE_TASK", 700**2 // 6)
    in_tile_tasks = cosegment.apply(result.out, {"large": pixels}, **options)
    assert "tiles" in in_tile_tasks.seconds and "tiles" not in in_one_task.seconds
    np.testing.assert_array_equal(in_tile_tasks.instances["large"], in_one_task.instances["large"])
    assert len(in_tile_tasks.photos["large"].instances) == 300
    assert compute_iou(in_tile_tasks.masks["large"], instance_map > 0) > 90


def test_segment_streamed_images_use_the_classifier(segment_fields, masks, fields):
    streamed = segment_fields(masks, references=1)
    names = [name for name, image in streamed.photos.items() if image.preview]
    assert names and all(compute_iou(streamed.masks[name], fields[name][1] > 0) > 90 for name in names)


def test_segment_without_annotations_finds_small_objects(segment_fields, fields):
    unannotated = segment_fields(None)
    assert compute_iou(unannotated.masks["field4"], fields["field4"][1] > 0) > 85
    assert len(unannotated.photos["field4"].instances) == 12
    assert unannotated.cross_validated_iou == {}


def test_segment_scribbles_train_the_classifier_and_report_no_iou(segment_fields, fields, options):
    scribbles = {}
    for name in "field0", "field1":
        is_object = fields[name][1] > 0
        scribbles[name] = np.zeros((SIZE, SIZE, 4), np.uint8)
        scribbles[name][::10] = np.where(is_object[::10, :, None], (0, 255, 0, 255), (255, 0, 0, 255))
    images = {name: pixels for name, (pixels, _) in fields.items()}
    scribbled = cosegment.segment(images, scribbles=scribbles, settings=SETTINGS, **options)
    assert scribbled.cross_validated_iou == {}
    for name in "field0", "field4":
        assert compute_iou(scribbled.masks[name], fields[name][1] > 0) > 80


def test_segment_listed_class_without_annotation_warns(fields, options, tmp_path, caplog):
    class_map = np.uint8(fields["field0"][1] > 0)
    class_map[-20:] = 3
    Image.fromarray(class_map).save(tmp_path / "field0.png")
    (tmp_path / "classes.txt").write_text("background\ndisk\nring\nmargin\n")
    images = {name: pixels for name, (pixels, _) in fields.items()}
    cosegment.segment(images, masks=tmp_path, settings=SETTINGS, **options)
    (message,) = (message for message in caplog.messages if message.startswith("No annotation has"))
    assert "ring" in message and "disk" not in message


def test_describe_empty_results_class_in_annotations_only_is_named():
    def create_result(name, label, class_ids):
        instances = tuple({"number": 1, "class": class_id, "confidence": 1.0} for class_id in class_ids)
        return ImageResult(name, "", "", mask="key", label=label, instances=instances)

    job = Job((), "balanced", Settings(), "", class_ids={"": {"top": 1, "dress": 2}})
    images = create_result("a", "mask", [1, 2]), create_result("b", None, [1])
    (message,) = describe_empty_results(job, JobResult("run", images, {}, {}, {}))
    assert "dress" in message and "top" not in message


def test_segment_plain_surfaces_gives_empty_masks_and_says_why(shared_data, options, tmp_path, caplog):
    paths = sorted((shared_data / "domains/defects/images").glob("free*"))[:5]
    fitted = cosegment.segment(paths[:4], tmp_path / "out", **options)
    assert "No object stands out in the images" in caplog.text
    applied = cosegment.apply(tmp_path / "out", paths[4:], **options)
    assert not any(mask.any() for mask in [*fitted.masks.values(), *applied.masks.values()])
