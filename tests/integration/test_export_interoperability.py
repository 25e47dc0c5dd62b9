"""Random class and instance maps, exported in each format and read by Cosegment and by other libraries."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pytest
import supervision
import yaml
from PIL import ExifTags, Image, ImageOps
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import cosegment
from cosegment.storage.annotations.reader import read_annotations
from cosegment.storage.datasets.discovery import find_images

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From pycocotools.

CLASS_NAMES = "zebra", "café au lait", "ant", "7up"  # Not in alphabetical order.
IMAGE_COUNT = 6
MIN_INSTANCE_AREA = 30
SPLIT_NAMES = "train", "val"


@dataclass(frozen=True)
class ExportedRun:
    """A finished run with exports. `instances` has the (class name, mask) pairs of each image, by name."""

    path: Path
    first_class_id: int
    instances: dict


def make_random_instances(rng, size):
    """Return disjoint, connected (class name, mask) pairs, which may touch and have holes."""
    noise = np.stack([cv2.GaussianBlur(rng.normal(size=size), (0, 0), 3) for _ in range(3)])
    regions = noise.argmax(axis=0) * (rng.random(size) > 0.01)
    masks = []
    for region_id in (1, 2):
        count, components = cv2.connectedComponents((regions == region_id).astype(np.uint8), connectivity=4)
        masks += [components == component_id for component_id in range(1, count)]
    return [(str(rng.choice(CLASS_NAMES)), mask) for mask in masks if mask.sum() >= MIN_INSTANCE_AREA]


def save_coco_annotations(path, instances, first_class_id):
    class_ids = {name: class_id for class_id, name in enumerate(CLASS_NAMES, first_class_id)}
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": class_id, "name": name} for name, class_id in class_ids.items()]
    for image_id, (image_name, pairs) in enumerate(instances.items()):
        height, width = pairs[0][1].shape
        document["images"].append({"id": image_id, "file_name": image_name, "height": height, "width": width})
        for class_name, mask in pairs:
            rle = coco_mask.encode(np.asfortranarray(mask))
            rle["counts"] = rle["counts"].decode()
            record = {"image_id": image_id, "category_id": class_ids[class_name], "segmentation": rle}
            document["annotations"].append(record | {"id": len(document["annotations"])})
    path.write_text(json.dumps(document))


def create_run(workspace, seed, first_class_id, orientations):
    """Run on fully annotated random images, one for each EXIF orientation in `orientations`."""
    rng = np.random.default_rng(seed)
    (workspace / "photos").mkdir()
    instances = {}
    for index, orientation in enumerate(orientations):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        pixels = rng.integers(0, 256, (*rng.integers(5, 9, 2), 3), np.uint8).repeat(8, 0).repeat(8, 1)
        path = workspace / f"photos/image {index}.jpg"
        Image.fromarray(pixels).save(path, exif=exif, quality=95)
        instances[path.stem] = make_random_instances(
            rng, ImageOps.exif_transpose(Image.open(path)).size[::-1]
        )
    save_coco_annotations(workspace / "labels.json", instances, first_class_id)
    workspace.run_classic_preset("--masks", "labels.json")
    return ExportedRun(workspace.path, first_class_id, instances)


@pytest.fixture(scope="module", params=[0, 1], ids=["ids_from_0", "ids_from_1"])
def exported_run(request, tmp_path_factory, workspace_factory):
    workspace = workspace_factory(tmp_path_factory.mktemp("exported_run"))
    run = create_run(workspace, request.param, request.param, [1] * IMAGE_COUNT)
    cosegment.export(run.path / "out", "coco", "labelme")
    cosegment.export(run.path / "out", "coco", "yolo", "voc", split=0.3)
    return run


@pytest.fixture(scope="module")
def rotated_run(tmp_path_factory, workspace_factory):
    run = create_run(workspace_factory(tmp_path_factory.mktemp("rotated_run")), 2, 1, range(1, 9))
    cosegment.export(run.path / "out", "coco")
    return run


def assert_same_instances(actual, expected):
    """Compare the (class name, mask) pairs of each image, in any order."""

    def serialize_pairs(pairs):
        return sorted((str(name), mask.shape, np.flatnonzero(mask).tolist()) for name, mask in pairs)

    assert actual.keys() == expected.keys()
    for image_name, pairs in expected.items():
        assert serialize_pairs(actual[image_name]) == serialize_pairs(pairs), image_name


def read_with_cosegment(annotation_path, image_directory):
    instances = {}
    for name, annotation in read_annotations(
        annotation_path, find_images(image_directory), is_ground_truth=True
    ):
        instance_ids = np.unique(annotation.instance_map)[1:]
        masks = [annotation.instance_map == instance_id for instance_id in instance_ids]
        instances[name] = [(annotation.categories[annotation.id_map[mask][0]].name, mask) for mask in masks]
    return instances


def read_with_pycocotools(*paths):
    return {
        Path(image["file_name"]).stem: [
            (coco.cats[record["category_id"]]["name"], coco.annToMask(record))
            for record in coco.imgToAnns[image_id]
        ]
        for coco in map(COCO, paths)
        for image_id, image in coco.imgs.items()
    }


def read_supervision_datasets(*datasets):
    instances = {}
    for dataset in datasets:
        for path, image, detections in dataset:
            assert image.shape[:2] == detections.mask.shape[1:]
            class_names = [dataset.classes[class_id] for class_id in detections.class_id]
            instances[Path(path).stem] = list(zip(class_names, detections.mask, strict=True))
    return instances


def load_supervision_dataset(dataset_format, *paths):
    load_dataset = getattr(supervision.DetectionDataset, f"from_{dataset_format}")
    return load_dataset(*map(str, paths), force_masks=True)


@pytest.mark.parametrize(
    "export_path", ["coco.json", "coco/annotations", "yolo", "labelme", "voc", "voc/Annotations"]
)
def test_export_read_by_cosegment_gives_same_instances(exported_run, export_path):
    actual = read_with_cosegment(exported_run.path / "out" / export_path, exported_run.path / "photos")
    assert_same_instances(actual, exported_run.instances)


def test_export_keeps_class_ids(exported_run):
    directory = exported_run.path / "out"
    # A dataset starts at 1 in any case, because Datumaro drops the labels of category 0.
    first_ids = {"coco.json": exported_run.first_class_id, "coco/annotations/instances_val.json": 1}
    for path, first_id in first_ids.items():
        actual = {class_id: record["name"] for class_id, record in COCO(directory / path).cats.items()}
        assert actual == dict(enumerate(CLASS_NAMES, first_id))
    assert yaml.safe_load((directory / "yolo/data.yaml").read_text())["names"] == list(CLASS_NAMES)
    class_lines = (directory / "voc/labelmap.txt").read_text().splitlines()[1:]
    assert [line.partition(":")[0] for line in class_lines] == ["background", *CLASS_NAMES]


def test_coco_export_read_by_pycocotools_gives_same_instances(exported_run):
    directory = exported_run.path / "out"
    for paths in ([directory / "coco.json"], directory.glob("coco/annotations/*.json")):
        assert_same_instances(read_with_pycocotools(*paths), exported_run.instances)


@pytest.mark.parametrize(
    ("dataset_format", "path_templates"),
    [
        ("coco", ("../photos", "coco.json")),
        ("coco", ("coco/images/{}", "coco/annotations/instances_{}.json")),
        ("yolo", ("yolo/images/{}", "yolo/labels/{}", "yolo/data.yaml")),
        ("labelme", ("labelme", "labelme")),
        ("pascal_voc", ("voc/JPEGImages", "voc/Annotations")),
    ],
)
def test_export_read_by_supervision_gives_same_instances(exported_run, dataset_format, path_templates):
    directory = exported_run.path / "out"
    datasets = (
        load_supervision_dataset(
            dataset_format, *(directory / path.format(split_name) for path in path_templates)
        )
        for split_name in SPLIT_NAMES
    )
    assert_same_instances(read_supervision_datasets(*datasets), exported_run.instances)


@pytest.mark.skipif(
    "DATUMARO_PYTHON" not in os.environ, reason="needs Datumaro's interpreter in DATUMARO_PYTHON"
)
@pytest.mark.parametrize("dataset_format", ["coco", "voc"])
def test_export_read_by_datumaro_gives_same_instances(exported_run, dataset_format, tmp_path):
    script_path = Path(__file__).with_name("datumaro_reader.py")
    arguments = exported_run.path / "out" / dataset_format, dataset_format, tmp_path / "masks.npz"
    subprocess.run([os.environ["DATUMARO_PYTHON"], script_path, *arguments], check=True)
    instances = {}
    split_names = set()
    for key, mask in np.load(tmp_path / "masks.npz").items():
        split_name, image_name, class_name, _ = key.split("|")
        if split_name != "trainval":
            split_names.add(split_name)
            instances.setdefault(image_name, []).append((class_name, mask))
    assert split_names == set(SPLIT_NAMES)
    assert_same_instances(instances, exported_run.instances)


def test_voc_export_lists_splits_for_detection_and_segmentation(exported_run):
    for split_name in (*SPLIT_NAMES, "trainval"):
        main_list, segmentation_list = exported_run.path.glob(f"out/voc/ImageSets/*/{split_name}.txt")
        assert main_list.read_text() == segmentation_list.read_text() != ""


def test_coco_file_with_exif_orientation_refers_to_upright_pixels(rotated_run):
    """Load the images as torchvision does, without applying the orientation."""
    coco = COCO(rotated_run.path / "out/coco.json")
    file_names = [image["file_name"] for image in coco.imgs.values()]
    assert file_names[:2] == ["image 0.jpg", "../out/coco_upright/images/default/image 1.jpg"]
    for file_name in file_names:
        actual = Image.open(rotated_run.path / "photos" / file_name)
        expected = ImageOps.exif_transpose(Image.open(rotated_run.path / "photos" / Path(file_name).name))
        assert actual.getexif().get(ExifTags.Base.Orientation, 1) == 1
        assert np.abs(np.asarray(actual, int) - expected).mean() < 8


def test_coco_export_with_exif_orientation_gives_same_instances(rotated_run):
    directory = rotated_run.path / "out"
    upright_paths = "coco_upright/images/default", "coco_upright/annotations/instances_default.json"
    upright_dataset = load_supervision_dataset("coco", *(directory / path for path in upright_paths))
    for actual in (
        read_with_pycocotools(directory / "coco.json"),
        read_with_cosegment(directory / "coco.json", rotated_run.path / "photos"),
        read_supervision_datasets(upright_dataset),
    ):
        assert_same_instances(actual, rotated_run.instances)
