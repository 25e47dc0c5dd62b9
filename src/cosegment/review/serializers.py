"""JSON responses of the review server. Callers serialize a session inside `ReviewSession.synchronize`."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import cv2
import numpy as np

from cosegment.core.run_length import RunLengthArray
from cosegment.output.class_names import has_discovered_classes
from cosegment.output.report import get_review_status
from cosegment.pipeline.interactive.finished_run import FinishedRun
from cosegment.pipeline.interactive.region_tracing import RegionTrace
from cosegment.review import rendering
from cosegment.review.propagation import PropagationRecord
from cosegment.review.scribble_layer import BRUSH_SEED_VALUES
from cosegment.review.session import ReviewSession, compute_image_id
from cosegment.review.state import ReviewState
from cosegment.storage.images.label_png import get_class_color

type JsonObject = dict[str, Any]

MIN_CHANGED_FRACTION = 0.02  # Fraction of the foreground. A smaller change is boundary noise.
MAX_EXAMPLE_COUNT = 4  # Images per discovered class, which fill one row of the dialog.


@dataclass(frozen=True)
class ImageCard:
    """Summary of one image, which the grid displays as a card.

    Attributes
    ----------
    id : str
        ID of the image in URLs.
    name, group : str
        Name and group of the image.
    extension : str
        Extension of the image's file, such as ".jpg", which `name` lacks.
    index : int
        Index in the order of names or video frames.
    skip_reason : str or None
        Why the run skipped the image, if it did.
    confidence : float
        Confidence of the mask, from 0 to 1.
    has_foreground : bool
        Whether the image contains the object.
    status : str
        Review status, as in the report.
    pending : bool
        Whether the image's correction has yet to be propagated.
    changed_fraction : float
        Fraction of the foreground that its group's last propagation changed, or 0 if that is negligible.
    image_key : str or None
        Cache key that changes with the image's pixels.
    version : str
        Cache key that changes with the image's mask and correction.
    """

    id: str
    name: str
    group: str
    extension: str
    index: int
    skip_reason: str | None
    confidence: float
    has_foreground: bool
    status: str
    pending: bool
    changed_fraction: float
    image_key: str | None
    version: str


def serialize_image_set(
    session: ReviewSession, since_revision: int = 0, open_image_id: str = ""
) -> JsonObject:
    """Serialize the images that have changed since a revision.

    Parameters
    ----------
    session : ReviewSession
        Session to serialize.
    since_revision : int
        Revision that the client has. If it precedes the last run or propagation, all images are listed.
    open_image_id : str
        ID of the image in the client's editor. Its view is included if it has changed.

    Returns
    -------
    dict
        The response. Its ``cards`` are in ascending order of confidence, with accepted and input masks last.
    """
    state = session.state
    is_complete = since_revision < state.reset_revision
    changed_indices = [index for index, image in enumerate(state.images) if image.revision > since_revision]
    listed_indices = range(len(state.images)) if is_complete else changed_indices
    cards = [_create_card(session, index) for index in listed_indices]
    cards.sort(key=lambda card: (card.status in ("accepted", "given"), card.confidence))

    open_view = None
    if session.image_indices.get(open_image_id) in changed_indices:
        open_view = serialize_image_view(session, open_image_id)
    last_propagation = None
    if session.propagation_history:
        last_propagation = _serialize_propagation(state, session.propagation_history[-1])
    return {
        "title": session.output_directory.path.resolve().name,
        "revision": state.revision,
        "is_complete": is_complete,
        "has_discovered_classes": has_discovered_classes(state.finished_run.job),
        "cards": [vars(card) for card in cards],
        "open_view": open_view,
        "last_propagation": last_propagation,
    }


def serialize_discovered_classes(session: ReviewSession) -> JsonObject:
    """Serialize each discovered class with its highest-confidence example images."""
    state = session.state
    class_names = state.manifest.get_class_names("")
    classes = []
    for class_id, default_name in state.finished_run.job.get_class_names("").items():
        image_indices = _rank_images_of_class(state, class_id)
        examples = [vars(_create_card(session, index)) for index in image_indices[:MAX_EXAMPLE_COUNT]]
        classes.append(
            {
                "id": class_id,
                "name": class_names[class_id],
                "default_name": default_name,
                "color": get_class_color(class_id),
                "image_count": len(image_indices),
                "examples": examples,
            }
        )
    return {"run": state.manifest.run, "classes": classes}


def serialize_image_view(session: ReviewSession, image_id: str) -> JsonObject:
    """Serialize what the editor displays of one image. Masks and scribbles are SVG path data."""
    state = session.state
    editor = session.create_editor(image_id)
    image_index = editor.image_index
    card = _create_card(session, image_index)
    edit_state = editor.load_edit_state()
    mask = edit_state.mask
    instance_ids = np.unique(RunLengthArray.from_array(edit_state.instance_map).values)
    instance_count = int(np.count_nonzero(instance_ids))
    boundaries = rendering.trace_instance_boundaries(edit_state.instance_map) if instance_count > 1 else ""

    previous_contours = ""
    if card.changed_fraction and (record := _find_last_propagation(session, image_index)):
        previous_snapshot = record.previous_snapshots[image_index]
        previous_contours = rendering.trace_contours(state.decode_snapshot(previous_snapshot))
    scribble_contours = {
        brush: rendering.trace_contours(edit_state.scribbles == seed_value)
        for brush, seed_value in BRUSH_SEED_VALUES.items()
    }
    return {
        "card": vars(card),
        "height": mask.shape[0],
        "width": mask.shape[1],
        "mask": rendering.trace_contours(mask),
        "classes": _serialize_class_contours(state.get_class_names(image_index), edit_state.class_map),
        "instance_boundaries": boundaries,
        "instance_count": instance_count,
        "previous_mask": previous_contours,
        "scribbles": scribble_contours,
        "authors": [entry.author for entry in editor.history.undo_stack],
        "can_redo": bool(editor.history.redo_stack),
    }


def serialize_region_trace(run: FinishedRun, trace: RegionTrace) -> JsonObject:
    """Serialize the heatmap of `trace` with the image that it belongs to."""
    result = run.job_result.images[trace.entry_index]
    return {
        "id": compute_image_id(result.name),
        "name": result.name,
        "image_key": result.picture,
        "heatmap": rendering.render_heatmap(trace.heatmap),
    }


def _serialize_propagation(state: ReviewState, record: PropagationRecord) -> JsonObject:
    """Serialize the groups of a propagation, and the numbers of masks that it changed."""
    changed_count = sum(fraction > MIN_CHANGED_FRACTION for fraction in record.changed_fractions.values())
    return {
        "run": state.manifest.run,
        "groups": sorted(record.request.groups),
        "changed_count": changed_count,
        "slightly_changed_count": len(record.changed_fractions) - changed_count,
    }


def _find_last_propagation(session: ReviewSession, image_index: int) -> PropagationRecord | None:
    """Return the most recent propagation that included the image."""
    records = reversed(session.propagation_history)
    return next((record for record in records if image_index in record.request.corrections), None)


def _create_card(session: ReviewSession, image_index: int) -> ImageCard:
    """Summarize the image at `image_index`."""
    image = session.state.images[image_index]
    result = image.result
    record = _find_last_propagation(session, image_index)
    changed_fraction = record.changed_fractions.get(image_index, 0.0) if record else 0.0
    return ImageCard(
        id=compute_image_id(result.name),
        name=result.name,
        group=result.group,
        extension=PurePosixPath(result.origin).suffix,
        index=image_index,
        skip_reason=result.skipped,
        confidence=result.confidence,
        has_foreground=result.found,
        status=get_review_status(result, session.output_directory.path),
        pending=image.is_pending,
        changed_fraction=changed_fraction if changed_fraction > MIN_CHANGED_FRACTION else 0.0,
        image_key=result.picture,
        version=session.state.compute_version(image_index),
    )


def _rank_images_of_class(state: ReviewState, class_id: int) -> list[int]:
    """Return the indices of the images that contain `class_id`, in descending order of confidence."""
    detections = [
        (instance["confidence"], index)
        for index in state.segmented_indices
        for instance in state.images[index].result.instances
        if instance["class"] == class_id
    ]
    detections.sort(reverse=True)
    return list(dict.fromkeys(index for _, index in detections))


def _serialize_class_contours(class_names: dict[int, str], class_map: np.ndarray) -> list[JsonObject]:
    """Serialize every class with its contours in one image. The list is empty for a single class."""
    if len(class_names) == 1:
        return []
    is_present = cv2.calcHist([class_map], [0], None, [256], [0, 256]).ravel() > 0
    return [
        {
            "id": class_id,
            "name": name,
            "color": get_class_color(class_id),
            "path": rendering.trace_contours(class_map == class_id) if is_present[class_id] else "",
        }
        for class_id, name in class_names.items()
    ]
