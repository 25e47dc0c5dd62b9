"""Evaluation of runs with several classes, on scenes without a background."""

import numpy as np
import pytest

import cosegment
from cosegment.tasks.metrics.binary import Scores

IMAGE_SIZE = 48, 64
CLASS_COLORS = np.uint8([(0, 0, 0), (220, 60, 40), (40, 80, 220)])


def make_class_map(border_column):
    """Return class 1 left of `border_column`, and class 2 from it on."""
    return np.broadcast_to(1 + (np.arange(IMAGE_SIZE[1]) >= border_column), IMAGE_SIZE).astype(np.uint8)


@pytest.fixture(scope="module")
def scene_run(tmp_path_factory, workspace_factory):
    """A run whose prediction for image c is `make_class_map(32)`."""
    workspace = workspace_factory(tmp_path_factory.mktemp("scene_run"))
    for name, border_column in {"a": 20, "b": 44, "c": 32}.items():
        workspace.save_image(f"photos/{name}.png", CLASS_COLORS[make_class_map(border_column)])
        if name != "c":
            workspace.save_class_map(f"labels/{name}.png", make_class_map(border_column))
    (workspace / "classes.txt").write_text("0 background\n1 wall\n2 sky\n")
    workspace.run_classic_preset("--masks", "labels")
    workspace.save_image("out/masks/c.png", np.ones(IMAGE_SIZE, bool))
    workspace.save_class_map("out/classes/c.png", make_class_map(32))
    workspace.save_image("out/instances/c.png", make_class_map(32).astype(np.uint16))
    return workspace


def evaluate_scene(workspace, class_map, label=None):
    workspace.save_class_map("truth/c.png", class_map)
    return cosegment.evaluate(workspace / "out", workspace / "truth", label)


def test_evaluate_without_background_omits_it_from_mean_iou(scene_run):
    evaluation = evaluate_scene(scene_run, make_class_map(32))
    assert evaluation.iou == {"sky": 100, "wall": 100}
    assert evaluation.mean_iou == 100
    assert evaluation.mean == Scores(100, 100, 100)


def test_evaluate_with_displaced_class_border_counts_errors(scene_run):
    evaluation = evaluate_scene(scene_run, make_class_map(16))
    assert evaluation.mean == evaluation.photos["c"] == Scores(75, 75, 0)
    assert evaluation.iou == pytest.approx({"sky": 100 * 32 / 48, "wall": 50})


def test_evaluate_with_swapped_classes_and_little_background_scores_zero(scene_run):
    class_map = 3 - make_class_map(32)
    class_map[0] = 0
    evaluation = evaluate_scene(scene_run, class_map)
    assert (evaluation.mean.j, evaluation.mean.p) == (0, 0)
    assert evaluation.iou == {"background": 0, "sky": 0, "wall": 0}
    assert evaluate_scene(scene_run, class_map, "all").mean.j == pytest.approx(100 * 47 / 48)
