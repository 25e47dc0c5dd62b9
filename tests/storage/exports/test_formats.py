"""Each export format, read back with an independent reader."""

import csv

import cv2
import numpy as np
import pytest
import supervision
from annotation_helpers import read_single_class_seeds
from PIL import Image
from pycocotools.coco import COCO

from cosegment.core.errors import CosegmentError
from cosegment.core.run_length import RunLengthArray
from cosegment.storage.annotations.alignment import FOREGROUND
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.exports.formats import EXPORT_FORMATS, write_export
from cosegment.storage.exports.options import ExportOptions
from cosegment.storage.exports.polygons import trace_polygons
from cosegment.storage.exports.sample import ExportSample, extract_export_instances
from cosegment.storage.images.codecs import DecodedImage
from cosegment.storage.output.directory import OutputDirectory
from cosegment.tasks.refinement import matting

CLASS_IDS = {"cow": 1, "emp": 2, "=1+": 3}


def make_random_mask(seed, sigma, shape=(120, 160)):
    """Threshold smoothed noise, which gives many components and holes."""
    noise = np.random.default_rng(seed).normal(size=shape)
    return cv2.GaussianBlur(noise, (0, 0), sigma) > -0.02


def make_sample(name, mask, pixels):
    """Return a sample whose foreground is one instance. Its group and class are the start of `name`."""
    group = name[:3]
    class_names = {CLASS_IDS[group]: group}
    entries = [{"number": 1, "class": CLASS_IDS[group], "confidence": 0.5}] if mask.any() else []
    return ExportSample(
        name,
        RunLengthArray.from_array(mask),
        lambda: DecodedImage(pixels, pixels.shape[:2]),
        source_path=f"/set/{name}.JPG",
        group=group,
        confidence=0.5,
        instances=extract_export_instances(mask.astype(np.uint16), entries, class_names),
        class_names=class_names,
        image_id=hash(name),
    )


def export_samples(directory, export_format, samples):
    return write_export(OutputDirectory(directory), export_format, iter(samples), matting, ExportOptions())


@pytest.fixture
def samples(rgb_image, mask):
    masks = {
        "cow/a": mask,
        "cow_a": make_random_mask(0, 3),
        "empty": np.zeros_like(mask),
        "=1+1": np.ones_like(mask),
    }
    return [make_sample(name, sample_mask, rgb_image) for name, sample_mask in masks.items()]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_export_read_by_pycocotools_gives_exact_masks(tmp_path, samples):
    coco = COCO(export_samples(tmp_path, "coco", samples))
    for sample, (image_id, image_record) in zip(samples, coco.imgs.items(), strict=True):
        assert image_record["file_name"] == f"{sample.name}.JPG"
        assert len(coco.imgToAnns[image_id]) == sample.mask.any()
        for annotation in coco.imgToAnns[image_id]:
            assert (coco.annToMask(annotation) == sample.mask).all()
            assert tuple(annotation["bbox"]) == cv2.boundingRect(sample.mask.astype(np.uint8))
            assert coco.cats[annotation["category_id"]]["name"] == sample.group


def test_coco_export_read_as_annotations_gives_exact_masks(tmp_path, samples, rgb_image):
    images = find_images({sample.name: rgb_image for sample in samples[:2]})
    seeds = dict(read_single_class_seeds(export_samples(tmp_path, "coco", samples), images))
    for sample in samples[:2]:
        assert ((seeds[sample.name] == FOREGROUND) == sample.mask).all()


def test_yolo_export_read_by_supervision_preserves_holes_and_components(tmp_path, samples):
    directory = export_samples(tmp_path, "yolo", samples)
    paths = (str(directory / name) for name in ("images", "labels", "data.yaml"))
    dataset = supervision.DetectionDataset.from_yolo(*paths, force_masks=True)
    assert dataset.classes == ["cow", "emp", "=1+"]
    for sample, stem in zip(samples, ["cow_a", "cow_a-2", "empty", "=1+1"], strict=True):
        detections = dataset.annotations[str(directory / f"images/{stem}.jpg")]
        actual = np.asarray(detections.mask).any(axis=0) if len(detections) else np.zeros_like(sample.mask)
        assert (actual ^ sample.mask).sum() <= 0.01 * sample.mask.sum()


@pytest.mark.parametrize("seed", range(40))
def test_trace_polygons_rasterizes_to_exact_mask(seed):
    mask = make_random_mask(seed, 0.3 + seed / 20, (40, 50))
    rasterized = np.zeros(mask.shape, np.uint8)
    for polygon in trace_polygons(mask):
        cv2.fillPoly(rasterized, [polygon.astype(np.int32)], 1)
    assert (rasterized == mask).all()


def test_cutout_and_soft_mask_match_at_full_resolution(tmp_path, samples, rgb_image, mask):
    cutout = np.asarray(Image.open(export_samples(tmp_path, "cutouts", samples) / "cow/a.png"))
    soft_mask = np.asarray(Image.open(export_samples(tmp_path, "soft", samples) / "cow/a.png"))
    assert (cutout[..., 3] == soft_mask).all()
    assert ((soft_mask > 127) == mask).mean() > 0.999
    assert (cutout[20:30, 55:65, :3] == rgb_image[20:30, 55:65]).all()


def test_csv_export_reports_sizes_and_escapes_formulas(tmp_path, samples, mask):
    with export_samples(tmp_path, "csv", samples).open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["name"] for row in rows] == ["cow/a", "cow_a", "empty", "'=1+1"]
    assert (rows[0]["width"], rows[0]["height"], rows[0]["pixels"]) == ("160", "120", str(mask.sum()))


def test_write_export_removes_stale_files_of_previous_export(tmp_path, samples):
    for selected_samples in (samples, samples[:1]):
        for export_format in EXPORT_FORMATS:
            export_samples(tmp_path, export_format, selected_samples)
    assert not list(tmp_path.rglob("empty*"))


def test_write_export_with_resized_image_raises(tmp_path, rgb_image, mask):
    sample = make_sample("cow", mask, rgb_image[1:])
    with pytest.raises(CosegmentError, match=r"differ in size \(160x119 and 160x120\)"):
        export_samples(tmp_path, "cutouts", [sample])
