"""Run every pipeline stage through the documented API alone, so that any commit can be the source tree.

Usage: PYTHONPATH=TREE/src python stage_runs.py

Writes to the working directory: `store`, an output directory for each run, and `called_functions.json`.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import skimage.data
from random_sam2 import write_random_sam2_weights

import cosegment

HEIGHT = 56
WIDTH = 80
SETTINGS = {"superpixels": 60, "words": 20, "basis_size": 12, "patches": 30}
STORE_OPTIONS = {"store": "store", "device": "cpu"}


def create_images():
    source = skimage.data.coffee()
    return {str(index): source[9 * index :: 6, 14 * index :: 6][:HEIGHT, :WIDTH].copy() for index in range(4)}


def create_options(preset, **settings):
    return STORE_OPTIONS | {"preset": preset, "settings": SETTINGS | settings}


def write_boxes():
    """Write a LabelMe file with one box for image "0", and return the `boxes` option."""
    shapes = [{"label": "cup", "shape_type": "rectangle", "points": [[25, 5], [70, 45]]}]
    annotation = {"imagePath": "0.png", "imageHeight": HEIGHT, "imageWidth": WIDTH, "shapes": shapes}
    Path("0.json").write_text(json.dumps(annotation))
    return {"0": "0.json"}


def run_preset(preset):
    images = create_images()
    options = create_options(preset)
    mask = np.zeros((HEIGHT, WIDTH), bool)
    scribbles = np.zeros((HEIGHT, WIDTH, 4), np.uint8)
    mask[5:45, 25:70] = True
    scribbles[20:24, 35:55] = (0, 255, 0, 255)
    scribbles[:3] = (255, 0, 0, 255)
    cosegment.segment(images, f"{preset}-labels", masks={"0": mask}, scribbles={"1": scribbles}, **options)
    cosegment.apply(f"{preset}-labels", [images["2"][::-1]], f"{preset}-apply", **STORE_OPTIONS)
    if preset == "paper-maps":
        return
    class_map = mask.astype(np.uint8)
    class_map[46:, 10:60] = 2
    cosegment.segment(images, f"{preset}-classes", masks={"0": class_map}, **options)
    cosegment.segment(images, f"{preset}-boxes", boxes=write_boxes(), **options)
    cosegment.segment(images, f"{preset}-streamed", **create_options(preset, references=3))
    cosegment.segment(images, f"{preset}-coupled", **create_options(preset, histogram="scale-free"))
    video_options = create_options(preset, chain_weight=30)
    cosegment.segment_video(images, f"{preset}-video", masks={"0": mask}, **video_options)


def run_outliner():
    options = create_options("classic", outliner="sam2", all_present=True)
    write_random_sam2_weights(Path("weights"))
    cosegment.segment(create_images(), "outliner", boxes=write_boxes(), weights="weights", **options)


def run_pixel_classifier():
    """Cross-validate on two masks, and lower the size from which an image's tiles are separate tasks."""
    images = create_images()
    masks = {name: images[name][..., 2] > 150 for name in ("0", "1")}
    with patch("cosegment.pipeline.graph.classifier_builder.PIXELS_PER_TILE_TASK", HEIGHT * WIDTH // 6):
        cosegment.segment(images, "classifier", masks=masks, **create_options("balanced"))


def run_all_stages():
    run_pixel_classifier()
    for preset in "balanced", "classic", "paper-maps":
        run_preset(preset)
    run_outliner()


@contextmanager
def record_calls():
    """Yield a set that collects the (file name, first line number) of each function called in any thread."""
    locations = set()
    monitoring = sys.monitoring

    def record_call(code, offset):
        locations.add((code.co_filename, code.co_firstlineno))
        return monitoring.DISABLE

    monitoring.use_tool_id(monitoring.PROFILER_ID, "stage_runs")
    monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.PY_START, record_call)
    monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.PY_START)
    try:
        yield locations
    finally:
        monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.NO_EVENTS)
        monitoring.free_tool_id(monitoring.PROFILER_ID)


if __name__ == "__main__":
    with record_calls() as called_functions:
        run_all_stages()
    Path("called_functions.json").write_text(json.dumps(sorted(called_functions)))
