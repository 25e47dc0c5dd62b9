"""Small images of colored discs, and an output directory in which each color is a class."""

import json
import shutil

import numpy as np
from review_client import ReviewClient

import cosegment

COLORS = {"orange": (240, 110, 30), "plum": (200, 30, 220), "lime": (120, 250, 40)}
CENTER = 20, 24
SETTINGS = {"working_side": 48, "superpixels": 40, "basis_size": 12, "latent_size": 6}


def make_disc(index):
    rows, columns = np.ogrid[:40, :48]
    return np.hypot(rows - CENTER[0], columns - CENTER[1] - index % 3) < 11


def make_images(**counts):
    """Return images named "orange0" and so on, each with one disc of that color."""
    images = {}
    for color_name, count in counts.items():
        for index in range(count):
            noise = np.random.default_rng(index).normal(0, 3, (40, 48, 3))
            pixels = np.where(make_disc(index)[..., None], COLORS[color_name], (60, 70, 90)) + noise
            images[f"{color_name}{index}"] = pixels.clip(0, 255).astype(np.uint8)
    return images


def get_class_names(result):
    """Return the name of the class at the center of each image."""
    return {name: result.classes.get(class_map[CENTER]) for name, class_map in result.class_masks.items()}


def get_classes_by_color(result):
    return {(name.rstrip("0123456789"), class_name) for name, class_name in get_class_names(result).items()}


class Project:
    """Runs on generated images, with an output directory and annotations under `path`."""

    def __init__(self, path, client):
        self.path = path
        self.output_path = path / "out"
        self.client = client

    def segment(self, images, **options):
        return cosegment.segment(
            images, self.output_path, preset="classic", settings=SETTINGS, client=self.client, **options
        )

    def write_annotations(self, names, radius=11):
        """Write a LabelMe file for each image name in `names`, with that class. Return their directory."""
        directory = self.path / "labels"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        for image_name, class_name in names.items():
            points = [CENTER[::-1], (CENTER[1] + radius, CENTER[0])]
            shape = {"label": class_name, "shape_type": "circle", "points": points}
            (directory / f"{image_name}.json").write_text(json.dumps({"shapes": [shape]}))
        return directory

    def segment_annotated(self, names, radius=11, **options):
        images = make_images(orange=3, plum=2, lime=1)
        return self.segment(images, masks=self.write_annotations(names, radius), **options)

    def open_review(self):
        return ReviewClient(self.output_path, self.client)

    def write_mapping(self, **mapping):
        (self.output_path / "class-mapping.json").write_text(json.dumps(mapping))
