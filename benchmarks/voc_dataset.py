"""The VOC 2007 segmentation images, with their class maps, instance maps and bounding boxes."""

import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from harness import ImageClass, sample_evenly
from PIL import Image
from scipy.ndimage import find_objects

CLASS_IDS = range(1, 21)
VOID_ID = 255
MIN_CLASS_COVERAGE = 0.02  # Fraction of an image that a class must cover for the image to be a positive.
MIN_INSTANCE_AREA = 400  # Pixels. Smaller instances are not scored.

# The title of each multi-class run, with its number of annotated images per class.
SUPERVISION_LEVELS = {
    "1 annotated image per class": 1,
    "3 annotated images per class": 3,
    "`--objects 20`": 0,
}


@dataclass(frozen=True)
class VocDataset:
    """A directory that contains `images/`, `classes/` and `instances/`."""

    directory: Path

    @cached_property
    def images(self) -> dict[str, Path]:
        return ImageClass(self.directory).images

    def read_label_map(self, subdirectory: str, name: str) -> np.ndarray:
        """Read an image's ground truth from `subdirectory`, which is "classes" or "instances"."""
        return np.asarray(Image.open(self.directory / subdirectory / f"{name}.png"))

    @cached_property
    def positive_images(self) -> dict[int, list[str]]:
        """The names of the images that contain each class, by class ID."""
        positives = {class_id: [] for class_id in CLASS_IDS}
        for name in self.images:
            areas = np.bincount(self.read_label_map("classes", name).ravel(), minlength=VOID_ID)
            for class_id in CLASS_IDS:
                if areas[class_id] > MIN_CLASS_COVERAGE * areas.sum():
                    positives[class_id].append(name)
        return positives

    def copy_annotations(self, names: Iterable[str], destination: Path) -> Path:
        """Replace the directory `destination` with the class and instance maps of `names`, and return it."""
        shutil.rmtree(destination, ignore_errors=True)
        for name in names:
            for subdirectory in "classes", "instances":
                (destination / subdirectory).mkdir(parents=True, exist_ok=True)
                shutil.copy(self.directory / subdirectory / f"{name}.png", destination / subdirectory)
        return destination

    def prepare_supervision(self, images_per_class: int, annotation_directory: Path) -> dict[str, Path | int]:
        """Return the options of a run with `images_per_class` annotations. With 0, it discovers classes."""
        if not images_per_class:
            return {"objects": len(CLASS_IDS)}
        annotated = {
            name for names in self.positive_images.values() for name in sample_evenly(names, images_per_class)
        }
        return {"masks": self.copy_annotations(annotated, annotation_directory)}

    def compute_boxes(self, name: str) -> dict[int, tuple[int, int, int, int]]:
        """Return the (left, top, right, bottom) box of each instance, by instance ID."""
        instance_map = self.read_label_map("instances", name)
        boxes = {}
        for instance_id, slices in enumerate(find_objects(instance_map * (instance_map != VOID_ID)), 1):
            if slices:
                rows, columns = slices
                boxes[instance_id] = columns.start, rows.start, columns.stop, rows.stop
        return boxes

    def write_coco_boxes(self, names: Sequence[str], path: Path) -> Path:
        """Write the boxes of `names` as a COCO file. Their order gives each image's instance IDs, from 1."""
        annotations = []
        for name in names:
            instance_map = self.read_label_map("instances", name)
            class_map = self.read_label_map("classes", name)
            for instance_id, (left, top, right, bottom) in self.compute_boxes(name).items():
                class_id = int(np.bincount(class_map[instance_map == instance_id]).argmax())
                box = [left, top, right - left, bottom - top]
                annotations.append({"image_id": name, "category_id": class_id, "bbox": box})
        images = [{"id": name, "file_name": self.images[name].name} for name in names]
        path.write_text(json.dumps({"images": images, "annotations": annotations}))
        return path

    def compute_instance_ious(self, name: str, predicted_map: np.ndarray) -> list[float]:
        """Return the IoU of each instance of at least `MIN_INSTANCE_AREA` pixels, in percent.

        The IDs in `predicted_map` follow the order of `compute_boxes`, from 1.
        """
        instance_map = self.read_label_map("instances", name)
        ious = []
        for predicted_id, instance_id in enumerate(self.compute_boxes(name), 1):
            predicted = predicted_map == predicted_id
            expected = instance_map == instance_id
            if expected.sum() >= MIN_INSTANCE_AREA:
                union = (predicted | expected) & (instance_map != VOID_ID)
                ious.append(100 * (predicted & expected).sum() / union.sum())
        return ious
