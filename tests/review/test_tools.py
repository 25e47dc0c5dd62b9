"""Tests that the editor's tools compose, as pure functions and through a review session."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from PIL import Image
from review_client import CORNER_STROKE, ReviewClient
from scipy import ndimage

import cosegment
from cosegment.core.errors import CosegmentError
from cosegment.review.scribble_layer import BRUSH_SEED_VALUES, Stroke
from cosegment.review.session import compute_image_id
from cosegment.review.tools import TOOLS, ToolContext
from cosegment.tasks.instances.edit_state import EditState
from cosegment.tasks.instances.watershed import split_mask

IMAGE_SHAPE = (72, 96)
IMAGE_NAME = "img_00"
VOC_ANNOTATED_NAMES = ["001239", "001526", "001586"]  # Dogs, horses and people.
VOC_EDITED_NAMES = ["002293", "003110", "003134", "003373"]
VOC_PERSON_ID = 15
EIGHT_CONNECTED = np.ones((3, 3), bool)
LINE_THROUGH_DISC = [[38, 6], [38, 60]]
# Points on the disc, on the square and on the background of `workspace_with_distractor`, or anywhere.
POINTS = st.sampled_from([(28, 32), (48, 32), (38, 6), (38, 60), (78, 16), (68, 6), (90, 26)]) | st.tuples(
    st.integers(-5, 100), st.integers(-5, 75)
)
GESTURES = st.fixed_dictionaries(
    {
        "points": st.lists(POINTS, min_size=1, max_size=2),
        "width": st.integers(1, 9),
        "class": st.integers(1, 2),
        "exact": st.sampled_from([False, False, False, True]),
    }
)


def create_gesture(points, brush="object", class_id=1):
    return {"points": points, "width": 5, "brush": brush, "class": class_id}


def convert_to_stroke(gesture):
    seed_value = BRUSH_SEED_VALUES[gesture["brush"]]
    points = np.array(gesture["points"], float)
    return Stroke(points, gesture["width"], seed_value, gesture.get("exact", False), gesture["class"])


class PureEditor:
    """Apply the tools to a disc and a square in memory, with a model that predicts random blobs."""

    def __init__(self):
        rng = np.random.default_rng(0)
        rows, columns = np.indices(IMAGE_SHAPE)
        instance_map = (np.hypot(rows - 32, columns - 38) < 17).astype(np.uint16)
        instance_map[8:24, 70:88] = 2
        no_scribbles = np.zeros(IMAGE_SHAPE, np.uint8)
        self.state = EditState(instance_map.astype(np.uint8), instance_map, 0 * instance_map, no_scribbles)

        def predict_stroke(*_):
            return ndimage.gaussian_filter(rng.normal(size=IMAGE_SHAPE), 3) > rng.uniform(-0.2, 0.2)

        def segment_box(box):
            left, top, right, bottom = box
            return (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)

        self.context = ToolContext((1, 2), 0, predict_stroke, segment_box, split_mask, lambda: None)

    def apply_tool(self, tool_name, gesture):
        try:
            self.state = TOOLS[tool_name](self.state, convert_to_stroke(gesture), self.context)
        except CosegmentError:
            return False
        return True

    def read_labels(self):
        return self.state.class_map, self.state.instance_map


class SessionEditor:
    """Apply the tools to one image through the server's routes, and read the result files."""

    def __init__(self, output_path, dask_client, image_name=IMAGE_NAME):
        self.output_path = output_path
        self.dask_client = dask_client
        self.image_name = image_name
        self.restart_session()

    def restart_session(self):
        self.client = ReviewClient(self.output_path, self.dask_client)

    def apply_tool(self, tool_name, gesture):
        url = f"/images/{compute_image_id(self.image_name)}/{tool_name}"
        query = {"token": self.client.authenticator.token}
        response = self.client.app.test_client().post(url, json=gesture, query_string=query)
        assert response.status_code in (200, 409), response.text
        return response.status_code == 200

    def read_labels(self):
        return tuple(
            np.asarray(Image.open(self.output_path / directory / f"{self.image_name}.png"))
            for directory in ("classes", "instances")
        )

    def read_mask(self):
        return self.client.read_mask(self.image_name)


class ToolStateMachine(RuleBasedStateMachine):
    """Apply any sequence of tools, and check each result against the previous one."""

    def __init__(self, editor, applied_tools):
        super().__init__()
        self.editor = editor
        self.applied_tools = applied_tools
        self.deleted_objects = []  # The mask of each deleted object that has not been drawn on.

    def apply_tool(self, tool_name, gesture, drawn_area):
        """Apply a tool, check the properties of all tools, and return the instance maps before and after."""
        _, before = self.editor.read_labels()
        if self.editor.apply_tool(tool_name, gesture):
            self.applied_tools.add(tool_name)
        class_map, after = self.editor.read_labels()

        np.testing.assert_array_equal(class_map > 0, after > 0)
        for instance_id in np.unique(after):
            assert len(np.unique(class_map[after == instance_id])) == 1
        self.deleted_objects = [mask for mask in self.deleted_objects if not (mask & drawn_area).any()]
        for mask in self.deleted_objects:
            assert not after[mask].any()
        return before, after

    def draw_stroke(self, gesture):
        """Draw, check that only connected pixels change, and return the instance maps and the footprint."""
        footprint = convert_to_stroke(gesture).rasterize(IMAGE_SHAPE) > 0
        before, after = self.apply_tool("draw", gesture, footprint & (gesture["brush"] == "object"))
        components, _ = ndimage.label((before != after) | footprint, EIGHT_CONNECTED)
        assert set(components[before != after]) <= set(components[footprint])
        return before, after, footprint

    @rule(gesture=GESTURES)
    def draw_foreground(self, gesture):
        before, after, footprint = self.draw_stroke(gesture | {"brush": "object"})
        assert after[before > 0].all()
        is_retained = (before > 0) & ~footprint
        np.testing.assert_array_equal(after[is_retained], before[is_retained])
        new_ids = set(after[after > 0]) - set(before.ravel())
        assert len(new_ids) <= 1
        assert new_ids <= set(after[footprint])

    @rule(gesture=GESTURES)
    def draw_background(self, gesture):
        before, after, footprint = self.draw_stroke(gesture | {"brush": "background"})
        np.testing.assert_array_equal(after[after > 0], before[after > 0])
        assert set(before[before != after]) <= set(before[footprint])

    @rule(gesture=GESTURES)
    def delete_instances(self, gesture):
        before, after = self.apply_tool("delete", gesture | {"brush": "object"}, False)
        self.deleted_objects += [before == instance_id for instance_id in np.unique(before[before != after])]

    @rule(gesture=GESTURES)
    def add_instance(self, gesture):
        (left, top), (right, bottom) = np.sort(np.array(gesture["points"])[[0, -1]], axis=0).clip(0)
        box_mask = np.zeros(IMAGE_SHAPE, bool)
        box_mask[top : bottom + 1, left : right + 1] = True
        self.apply_tool("add", gesture | {"brush": "object"}, box_mask)

    @rule(tool_name=st.sampled_from(["split", "join", "relabel"]), gesture=GESTURES)
    def change_labels(self, tool_name, gesture):
        before, after = self.apply_tool(tool_name, gesture | {"brush": "object"}, False)
        np.testing.assert_array_equal(after > 0, before > 0)


class SessionStateMachine(ToolStateMachine):
    """Also accept, restart and propagate, none of which may change the edited labels."""

    @rule(action=st.sampled_from(["accept", "restart", "propagate"]))
    def save_and_reload(self, action):
        client = self.editor.client
        expected_labels = self.editor.read_labels()
        if action == "accept":
            client.post_action("accept", IMAGE_NAME)
        elif action == "restart":
            self.editor.restart_session()
        elif client.find_images_with("pending"):
            client.propagate_corrections()
        np.testing.assert_array_equal(self.editor.read_labels(), expected_labels)


def run_state_machine(create_machine, example_count):
    test_settings = settings(
        max_examples=example_count,
        stateful_step_count=20,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(create_machine, settings=test_settings)


@pytest.fixture
def multiclass_output(workspace_with_distractor):
    """The output directory of a run in which the disc and the square have different classes."""
    workspace_with_distractor.run_classic_preset("--objects", 2)
    return workspace_with_distractor / "out"


def test_any_tool_sequence_with_arbitrary_predictions_changes_only_intended_pixels():
    applied_tools = set()
    run_state_machine(lambda: ToolStateMachine(PureEditor(), applied_tools), example_count=50)
    assert applied_tools == TOOLS.keys()


def test_any_tool_sequence_in_session_changes_only_intended_pixels(multiclass_output, dask_client):
    initial_path = shutil.move(multiclass_output, multiclass_output.with_name("initial"))
    applied_tools = set()

    def create_machine():
        shutil.rmtree(multiclass_output, ignore_errors=True)
        shutil.copytree(initial_path, multiclass_output)
        return SessionStateMachine(SessionEditor(multiclass_output, dask_client), applied_tools)

    run_state_machine(create_machine, example_count=5)
    assert {"draw", "add", "delete"} <= applied_tools


def test_deleted_instance_after_restart_returns_only_when_drawn_on(multiclass_output, dask_client):
    editor = SessionEditor(multiclass_output, dask_client)
    assert editor.apply_tool("split", create_gesture(LINE_THROUGH_DISC))
    _, instance_map = editor.read_labels()
    left_half = instance_map == instance_map[32, 28]
    right_half = instance_map == instance_map[32, 48]
    assert editor.apply_tool("delete", create_gesture([[28, 32], [48, 32]]))
    editor.restart_session()

    assert editor.apply_tool("draw", create_gesture([[28, 26], [28, 38]], class_id=2))

    assert editor.read_mask()[left_half].mean() > 0.9
    assert not editor.read_mask()[right_half].any()


def test_restart_after_failed_result_write_applies_saved_split(workspace_with_run, dask_client, monkeypatch):
    editor = SessionEditor(workspace_with_run / "out", dask_client)
    assert editor.apply_tool("draw", CORNER_STROKE)

    def fail_to_publish(_):
        raise CosegmentError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr("cosegment.review.state.ReviewState.publish_changes", fail_to_publish)
        assert not editor.apply_tool("split", create_gesture(LINE_THROUGH_DISC))
    editor.restart_session()

    _, instance_map = editor.read_labels()
    assert instance_map[32, 28] != instance_map[32, 48]


def test_edited_labels_after_propagation_rerun_and_restart_match_coco_export(
    workspace, multiclass_output, dask_client
):
    coco_api = pytest.importorskip("pycocotools.coco")
    editor = SessionEditor(multiclass_output, dask_client)
    assert editor.apply_tool("split", create_gesture(LINE_THROUGH_DISC))
    assert editor.apply_tool("delete", create_gesture([[78, 16]]))
    assert editor.apply_tool("draw", create_gesture([[22, 32], [24, 32]], "background"))
    assert editor.apply_tool("draw", CORNER_STROKE | {"class": 2})
    class_map, instance_map = editor.read_labels()
    instance_ids = np.unique(instance_map[instance_map > 0])
    assert len(instance_ids) == 3

    editor.client.propagate_corrections()
    workspace.run_classic_preset("--objects", 2)
    editor.restart_session()

    np.testing.assert_array_equal(editor.read_labels(), (class_map, instance_map))
    coco = coco_api.COCO(cosegment.export(multiclass_output, "coco")[0])
    (image_id,) = (image["id"] for image in coco.imgs.values() if IMAGE_NAME in image["file_name"])
    exported_areas = sorted(annotation["area"] for annotation in coco.imgToAnns[image_id])
    assert exported_areas == sorted(np.bincount(instance_map.ravel())[instance_ids])


def test_short_background_stroke_on_added_object_retains_most_of_it(workspace, dask_client):
    pixels, _ = workspace.make_scene(0)
    pixels[44:68, 66:92] = (50, 150, 110)  # A rectangle that resembles the background.
    workspace.save_image(f"photos/{IMAGE_NAME}.png", pixels)
    workspace.run_classic_preset()
    editor = SessionEditor(workspace / "out", dask_client)
    rectangle = np.s_[44:68, 66:92]
    assert not editor.read_mask()[rectangle].any()
    assert editor.apply_tool("add", create_gesture([[65, 43], [93, 69]]))
    assert editor.read_mask()[rectangle].mean() > 0.9

    assert editor.apply_tool("draw", create_gesture([[67, 45], [68, 45]], "background") | {"width": 3})

    assert not editor.read_mask()[45, 67]
    assert editor.read_mask()[rectangle].mean() > 0.8


def test_strokes_after_split_on_voc_images_create_no_distant_pixels_or_instances(
    tmp_path, shared_data, backbone_weights, dask_client
):
    image_paths = [
        shared_data / f"voc2007/images/{name}.jpg" for name in VOC_ANNOTATED_NAMES + VOC_EDITED_NAMES
    ]
    mask_paths = [shared_data / f"voc2007/classes/{name}.png" for name in VOC_ANNOTATED_NAMES]
    cosegment.segment(image_paths, tmp_path, masks=mask_paths, preset="fast", client=dask_client)
    added_areas = []
    new_instance_counts = []

    for name in VOC_EDITED_NAMES:
        editor = SessionEditor(tmp_path, dask_client, name)
        depth = ndimage.distance_transform_edt(np.pad(editor.read_mask(), 1))
        y, x = divmod(int(depth.argmax()), depth.shape[1])
        assert editor.apply_tool("split", create_gesture([[x, 0], [x, len(depth)]]))
        _, before = editor.read_labels()
        assert editor.apply_tool(
            "draw", create_gesture([[x - 25, y], [x + 25, y + 10]], "background", VOC_PERSON_ID)
        )
        added_areas.append(np.count_nonzero(editor.read_mask() & (before == 0)))
        assert editor.apply_tool("draw", create_gesture([[x - 25, y], [x + 25, y]], class_id=VOC_PERSON_ID))
        _, after = editor.read_labels()
        new_instance_counts.append(len(np.setdiff1d(after, before)))

    assert max(added_areas) == 0, new_instance_counts
    assert max(new_instance_counts) <= 1


@pytest.mark.parametrize(("points", "expected_count"), [([[66, 44], [70, 44]], 3), ([[50, 38], [66, 44]], 2)])
def test_foreground_stroke_beside_instance_creates_one_and_stroke_from_it_extends_it(points, expected_count):
    editor = PureEditor()
    rows, columns = np.indices(IMAGE_SHAPE)
    touching_disc = np.hypot(rows - 46, columns - 66) < 15
    editor.context = replace(editor.context, predict_stroke=lambda mask, *_: mask | touching_disc)

    assert editor.apply_tool("draw", create_gesture(points))

    assert editor.state.mask[touching_disc].all()
    assert editor.state.instance_map.max() == expected_count


def test_background_stroke_erases_small_fragment_that_it_cuts_off():
    editor = PureEditor()
    fragment = np.zeros(IMAGE_SHAPE, bool)
    fragment[30:32, 24:26] = True
    editor.context = replace(editor.context, predict_stroke=lambda *_: fragment)

    assert editor.apply_tool("draw", create_gesture([[38, 32]], "background"))

    assert np.unique(editor.state.instance_map).tolist() == [0, 2]
