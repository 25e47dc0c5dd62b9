"""Editing operations on one image's mask, with undo and redo."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from cosegment.inputs.corrections import get_scribble_colors
from cosegment.review.image_state import NO_CORRECTION, MaskSnapshot
from cosegment.review.scribble_layer import (
    Stroke,
    encode_scribble_layer,
    read_embedded_mask_png,
    read_scribble_layer,
)
from cosegment.review.state import ReviewState
from cosegment.review.tools import TOOLS, ToolContext
from cosegment.storage.images.codecs import encode_image
from cosegment.storage.images.label_png import embed_instances, read_embedded_instances, replace_class_names
from cosegment.storage.output.corrections import Correction
from cosegment.tasks.instances.edit_state import EditState
from cosegment.tasks.supervision.annotations import AnnotationType, CorrectedLabels


@dataclass(frozen=True)
class HistoryEntry:
    """The files of an image before an edit. Undo restores these bytes and recomputes nothing.

    Attributes
    ----------
    correction : Correction
        Contents of the correction files.
    snapshot : MaskSnapshot
        Contents of the result files.
    author : str
        ID of the browser tab that made the edit.
    """

    correction: Correction
    snapshot: MaskSnapshot
    author: str


@dataclass(frozen=True)
class EditHistory:
    """The undo and redo stacks of one image, each with its most recent entry last."""

    undo_stack: list[HistoryEntry] = field(default_factory=list)
    redo_stack: list[HistoryEntry] = field(default_factory=list)


@dataclass
class EditStateCache:
    """The most recently used `EditState`, and the file contents that it was decoded from or encoded to."""

    entry: tuple[object, EditState] | None = None


@dataclass(frozen=True)
class ImageEditor:
    """Load one image's `EditState` from the output directory, apply a tool, and save the result.

    Attributes
    ----------
    state : ReviewState
        State of the output directory.
    image_index : int
        Index of the image in the job's entries.
    history : EditHistory
        Undo history of the image, which all browser tabs share.
    cache : EditStateCache
        Cache that all editors of a session share, since decoding costs as much as a stroke.
    author : str
        ID of the browser tab that makes the edits.
    """

    state: ReviewState
    image_index: int
    history: EditHistory
    cache: EditStateCache
    author: str = ""

    def load_edit_state(self) -> EditState:
        """Return the displayed classes and instances, with the scribbles and deletions of the correction."""
        cache_key = self._compute_cache_key()
        if self.cache.entry is None or self.cache.entry[0] != cache_key:
            self.cache.entry = (cache_key, self._decode_edit_state())
        return self.cache.entry[1]

    def apply_tool(self, tool_name: str, stroke: Stroke) -> None:
        """Apply one of `TOOLS`, and save the result as the image's correction.

        Parameters
        ----------
        tool_name : str
            Key in `TOOLS`.
        stroke : Stroke
            Path of the pointer. If it changes an accepted mask, that mask is no longer accepted.

        Raises
        ------
        CosegmentError
            If the tool does not apply to `stroke`.
        """
        state = self.state
        previous = self.load_edit_state()
        edited = TOOLS[tool_name](previous, stroke, self._create_tool_context())
        opaque_mask = state.finished_run.load_display_image(self.image_index).apply_alpha_mask(edited.mask)
        if opaque_mask is not edited.mask:
            edited = replace(edited.remove_pixels(~opaque_mask), scribbles=edited.scribbles)

        is_accepted = bool(state.read_correction(self.image_index).accepted_mask_png)
        has_same_scribbles = np.array_equal(edited.scribbles, previous.scribbles)
        if (is_accepted or has_same_scribbles) and edited.has_same_labels(previous):
            return
        snapshot, mask_png = self._encode_labels(edited, "mask" if self._has_input_mask() else "mended")
        colors = get_scribble_colors(state.finished_run.job, state.output_directory.path)
        scribbles_png = encode_scribble_layer(edited.scribbles, colors, mask_png)
        self._commit_edit(Correction(scribbles_png, None), snapshot)
        self.cache.entry = (self._compute_cache_key(), edited)

    def accept_mask(self) -> None:
        """Save the displayed classes and instances as the image's accepted mask."""
        snapshot, mask_png = self._encode_labels(self.load_edit_state(), "mask")
        correction = replace(self.state.read_correction(self.image_index), accepted_mask_png=mask_png)
        self._commit_edit(correction, snapshot)

    def mark_absent(self) -> None:
        """Accept an empty mask, and discard the scribbles."""
        empty_mask = np.zeros(self.state.get_image_size(self.image_index), bool)
        snapshot = self.state.create_snapshot(self.image_index, empty_mask, "mask")
        self._commit_edit(Correction(None, snapshot.mask_png), snapshot)

    def clear_correction(self) -> None:
        """Remove the scribbles and the accepted mask, which restores the run's mask."""
        self._commit_edit(NO_CORRECTION, self.state.read_snapshot(self.image_index))

    def undo_edit(self) -> None:
        """Revert the most recent edit, if there is one."""
        self._restore_history_entry(self.history.undo_stack, self.history.redo_stack)

    def redo_edit(self) -> None:
        """Repeat the most recently reverted edit, if there is one."""
        self._restore_history_entry(self.history.redo_stack, self.history.undo_stack)

    def _has_input_mask(self) -> bool:
        """Return whether the image's mask was an input annotation of the run."""
        return self.state.get_entry(self.image_index).input_annotation.type == "mask"

    def _create_tool_context(self) -> ToolContext:
        """Bind the run's queries to this image. Strokes on an input mask are exact."""
        run = self.state.finished_run
        frames = self.state.image_results if self.state.manifest.clip else []
        reserved_ids = [instance["number"] for frame in frames for instance in frame.instances]
        return ToolContext(
            class_ids=self.state.get_class_names(self.image_index).keys(),
            max_reserved_id=max(reserved_ids, default=0),
            predict_stroke=None if self._has_input_mask() else partial(run.predict_stroke, self.image_index),
            segment_box=partial(run.segment_box, self.image_index),
            split_mask=partial(run.split_mask, self.image_index),
            load_regions=partial(run.load_regions, self.image_index),
            predict_box=partial(run.predict_box, self.image_index),
        )

    def _compute_cache_key(self) -> object:
        """Return the contents of all files that determine the image's `EditState`."""
        snapshot = self.state.read_snapshot(self.image_index)
        return snapshot, self.state.read_correction(self.image_index)

    def _decode_edit_state(self) -> EditState:
        """Decode the image's result and correction files."""
        state = self.state
        mask = state.read_mask(self.image_index)
        instances = state.read_instances(self.image_index)
        correction = state.read_correction(self.image_index)
        scribbles = np.zeros(mask.shape, np.uint8)
        if correction.scribbles_png is not None:
            entry = state.get_entry(self.image_index)
            scribbles = read_scribble_layer(state.finished_run.job, entry, state.output_directory.path)
        mask_png = correction.accepted_mask_png or read_embedded_mask_png(correction.scribbles_png or b"")
        embedded_ids = read_embedded_instances(mask_png)
        deleted_map = np.zeros(mask.shape, np.uint16)
        if embedded_ids is not None and embedded_ids.shape == mask.shape:
            deleted_map = embedded_ids.astype(np.uint16) * ~mask
        return EditState(instances.to_class_map(), instances.instance_map, deleted_map, scribbles)

    def _encode_labels(
        self, edited: EditState, annotation_type: AnnotationType
    ) -> tuple[MaskSnapshot, bytes]:
        """Return the result files of `edited`, and the PNG that its correction stores.

        That PNG is the class map if there are several classes, and otherwise the binary mask. It embeds
        the instance map, whose background holds the deleted map.
        """
        labels = CorrectedLabels(edited.class_map, edited.instance_map)
        snapshot = self.state.create_snapshot(self.image_index, edited.mask, annotation_type, labels)
        group = self.state.get_entry(self.image_index).group
        class_names = self.state.finished_run.job.get_class_names(group)
        mask_png = snapshot.mask_png
        if len(class_names) > 1:
            mask_png = replace_class_names(snapshot.class_png, class_names)
        instance_png = snapshot.instance_png
        if edited.deleted_map.any():
            instance_png = encode_image(edited.instance_map | edited.deleted_map)
        return snapshot, embed_instances(mask_png, instance_png)

    def _commit_edit(self, correction: Correction, snapshot: MaskSnapshot) -> None:
        """Save `correction` and push an undo entry, unless it equals the current correction."""
        current_entry = self._create_history_entry()
        if correction != current_entry.correction:
            self.state.save_correction(self.image_index, correction, snapshot)
            self.history.undo_stack.append(current_entry)
            self.history.redo_stack.clear()

    def _restore_history_entry(self, source: list[HistoryEntry], destination: list[HistoryEntry]) -> None:
        """Restore the top entry of the stack `source`, and push the current files onto `destination`."""
        if not source:
            return
        current_entry = self._create_history_entry()
        restored_entry = source[-1]
        self.state.save_correction(self.image_index, restored_entry.correction, restored_entry.snapshot)
        source.pop()  # Only after the write, so that a failed write loses no entry.
        destination.append(replace(current_entry, author=restored_entry.author))

    def _create_history_entry(self) -> HistoryEntry:
        """Read the image's current files."""
        correction = self.state.read_correction(self.image_index)
        return HistoryEntry(correction, self.state.read_snapshot(self.image_index), self.author)
