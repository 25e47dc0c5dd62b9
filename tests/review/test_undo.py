"""Stateful property test: undoing any sequence of review actions restores the earlier files exactly."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from review_client import CENTER_STROKE, CORNER_STROKE, DISTRACTOR_STROKE, ReviewClient

IMAGE_HEIGHT = 72
IMAGE_NAMES = st.sampled_from(["img_00", "img_01", "img_02"])
POINTS = st.lists(st.tuples(st.integers(-5, 100), st.integers(-5, 75)), min_size=1, max_size=3)
STROKES = st.sampled_from([DISTRACTOR_STROKE, CENTER_STROKE, CORNER_STROKE]) | st.fixed_dictionaries(
    {
        "points": POINTS,
        "width": st.integers(1, 12),
        "brush": st.sampled_from(["object", "background"]),
        "exact": st.booleans(),
    }
)


@dataclass(frozen=True)
class Checkpoint:
    """The mask and correction files by path, and the cards by image name."""

    files: dict
    cards: dict


@dataclass(frozen=True)
class UndoEntry:
    """An action, the function that reverts it, and the checkpoint that reverting must restore."""

    action: str
    image_name: str | None
    revert: Callable
    checkpoint: Checkpoint


def test_undo_after_any_action_sequence_restores_files_and_cards(workspace_with_distractor, dask_client):
    workspace = workspace_with_distractor
    output_path = workspace / "out"
    shutil.move(output_path, workspace / "initial")
    undone_actions = set()

    class ReviewStateMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            shutil.rmtree(output_path, ignore_errors=True)
            shutil.copytree(workspace / "initial", output_path)
            self.client = ReviewClient(output_path, dask_client)
            self.undo_stack = []
            self.corrected_masks = {}  # The last displayed mask of each corrected image.

        def create_checkpoint(self):
            files = {
                path: path.read_bytes()
                for directory in ("masks", "scribbles", "accepted")
                for path in (output_path / directory).glob("*")
            }
            # The version depends on modification times, which undo does not restore.
            cards = {name: card | {"version": ""} for name, card in self.client.get_cards().items()}
            return Checkpoint(files, cards)

        def record_corrected_mask(self, name):
            self.corrected_masks.pop(name, None)
            if self.client.get_image_view(name)["card"]["status"]:
                self.corrected_masks[name] = self.client.read_mask(name)

        def send_edit(self, action, name, body=None):
            """Send an edit, and assert that it either adds a history entry or changes nothing."""
            checkpoint = self.create_checkpoint()
            history_length = len(self.client.get_image_view(name)["authors"])
            view = self.client.post_action(action, name, body)
            if len(view["authors"]) > history_length:
                revert = partial(self.client.post_action, "undo", name)
                self.undo_stack.append(UndoEntry(action, name, revert, checkpoint))
            else:
                assert self.create_checkpoint() == checkpoint
            self.record_corrected_mask(name)

        @rule(name=IMAGE_NAMES, stroke=STROKES)
        def draw_stroke(self, name, stroke):
            self.send_edit("draw", name, stroke)

        @rule(name=IMAGE_NAMES, action=st.sampled_from(["accept", "absent", "clear", "redo"]))
        def send_command(self, name, action):
            self.send_edit(action, name)

        @rule(name=IMAGE_NAMES, row=st.integers(0, IMAGE_HEIGHT - 1))
        def edit_mask_externally(self, name, row):
            if self.client.get_image_view(name)["authors"]:
                return  # An external edit would discard the image's undo history.
            checkpoint = self.create_checkpoint()
            mask_path = output_path / f"masks/{name}.png"
            row_mask = (np.arange(IMAGE_HEIGHT) == row)[:, None]
            workspace.save_image(mask_path, self.client.read_mask(name) ^ row_mask)
            revert = partial(mask_path.write_bytes, checkpoint.files[mask_path])
            self.undo_stack.append(UndoEntry("external_edit", name, revert, checkpoint))
            self.record_corrected_mask(name)

        @precondition(lambda self: self.client.find_images_with("pending"))
        @rule()
        def apply_corrections(self):
            checkpoint = self.create_checkpoint()
            self.client.propagate_corrections()
            self.undo_stack.append(UndoEntry("propagate", None, self.client.undo_propagation, checkpoint))

        @precondition(lambda self: self.undo_stack)
        @rule()
        def undo_last_action(self):
            entry = self.undo_stack.pop()
            entry.revert()
            assert self.create_checkpoint() == entry.checkpoint
            undone_actions.add(entry.action)
            if entry.image_name:
                self.record_corrected_mask(entry.image_name)

        @invariant()
        def check_corrected_masks_unchanged(self):
            for name, expected_mask in self.corrected_masks.items():
                np.testing.assert_array_equal(self.client.read_mask(name), expected_mask)

        def teardown(self):
            while self.undo_stack:
                self.undo_last_action()

    test_settings = settings(
        max_examples=8,
        stateful_step_count=14,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(ReviewStateMachine, settings=test_settings)
    assert {"draw", "accept", "external_edit", "propagate"} <= undone_actions
