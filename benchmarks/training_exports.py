"""Check that training exports can be imported again, and measure the split's near-duplicate detection.

    python benchmarks/training_exports.py ../shared/data [--python PYTHON]

PYTHON is an interpreter with ultralytics and labelme installed. It does not need Cosegment.
"""

import itertools
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import create_parser, print_header, print_row, read_rgb
from PIL import Image

import cosegment
from cosegment.storage.annotations.reader import read_annotations
from cosegment.storage.annotations.voc import CLASS_NAMES
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.images.near_duplicates import compute_signature, find_similar_pairs

IMAGE_COUNT = 30  # VOC 2007 images, annotated with their ground truth.
EXPORT_PATHS = {"COCO": "coco/annotations", "YOLO": "yolo", "LabelMe": "labelme", "VOC": "voc"}
THIRD_PARTY_SCRIPT = """
import shutil, sys
from pathlib import Path
import matplotlib
from labelme._label_file import read_label_file

output = Path(sys.argv[1])
files = [read_label_file(str(path)) for path in output.glob("labelme/*.json")]
print("LabelMe loads", len(files), "files,", sum(len(file.shapes) for file in files), "polygons")

from ultralytics import YOLO
from ultralytics.utils import USER_CONFIG_DIR

# Ultralytics downloads this font if it is missing.
shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), USER_CONFIG_DIR / "Arial.ttf")
model = YOLO("yolo11n-seg.yaml")
options = {"imgsz": 96, "batch": 8, "workers": 0, "amp": False, "plots": False, "pretrained": False}
model.train(data=output / "yolo/data.yaml", epochs=1, project=output / "trained", verbose=False, **options)
loaders = model.trainer.train_loader, model.trainer.test_loader
train, val = ({Path(file).name for file in loader.dataset.im_files} for loader in loaders)
print("Ultralytics trained on", len(train), "validated on", len(val), "both:", len(train & val))
"""


def print_round_trips(voc_directory: Path, output_directory: Path) -> None:
    """Export a run in each format, import it, and print the instances' IoU. A wrong class scores 0."""
    paths = sorted((voc_directory / "images").iterdir())[:IMAGE_COUNT]
    cosegment.segment(paths, output_directory, masks=voc_directory, preset="classic")
    cosegment.export(output_directory, "coco", "yolo", "labelme", "voc", split=0.2)
    print_header("Exported and imported", "Instances", "Mean IoU", "Minimum IoU", name="export-round-trip")
    for title, export_path in EXPORT_PATHS.items():
        ious = []
        for name, annotation in read_annotations(
            output_directory / export_path, find_images(paths), is_ground_truth=True
        ):
            class_map = np.asarray(Image.open(output_directory / "classes" / f"{name}.png"))
            instance_map = np.asarray(Image.open(output_directory / "instances" / f"{name}.png"))
            for instance_id in np.unique(instance_map[instance_map > 0]):
                expected = instance_map == instance_id
                actual = annotation.instance_map == np.bincount(annotation.instance_map[expected]).argmax()
                category = annotation.categories[np.bincount(annotation.id_map[expected]).argmax()]
                is_class_correct = category.name == CLASS_NAMES[class_map[expected][0]]
                ious.append(100 * is_class_correct * (expected & actual).sum() / (expected | actual).sum())
        print_row(title, len(ious), np.mean(ious), min(ious))


def print_duplicate_detection(data_directory: Path) -> None:
    """Print how many image pairs of each type the split groups as near duplicates."""

    def compute_signatures(directory: Path, should_crop: bool = False) -> list[np.ndarray]:
        images = map(read_rgb, sorted(directory.iterdir()))
        if should_crop:
            images = (image[image.shape[0] // 20 :, image.shape[1] // 20 :].copy() for image in images)
        return [compute_signature(image) for image in images]

    def print_count(title: str, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        is_grouped = [any(i != j for _, i, j in find_similar_pairs(np.array(pair))) for pair in pairs]
        print_row(title, f"{sum(is_grouped):,} of {len(is_grouped):,}")

    originals = compute_signatures(data_directory / "voc2007/images")
    crops = compute_signatures(data_directory / "voc2007/images", should_crop=True)
    videos = map(compute_signatures, data_directory.glob("davis/*/images"))
    print_header("Image pair", "Grouped as near duplicates", name="split-duplicates")
    print_count("Original and cropped by 5%", zip(originals, crops, strict=True))
    print_count(
        "Consecutive video frames", (pair for frames in videos for pair in itertools.pairwise(frames))
    )
    print_count("Two different images", itertools.combinations(originals, 2))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--python")
    arguments = parser.parse_args()
    print_duplicate_detection(arguments.data)
    with TemporaryDirectory() as directory:
        print_round_trips(arguments.data / "voc2007", Path(directory))
        if arguments.python:
            environment = os.environ | {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": directory}
            subprocess.run(
                [arguments.python, "-c", THIRD_PARTY_SCRIPT, directory], env=environment, check=True
            )


if __name__ == "__main__":
    main()
