"""Propagation of the corrections to the other images ("Apply" on the page), and its reversal."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from cosegment.core.errors import CosegmentError
from cosegment.core.parallel import map_in_threads
from cosegment.inputs.corrections import apply_corrections
from cosegment.output.instance_files import get_full_size_instances
from cosegment.output.manifest import Manifest
from cosegment.output.snapshot import MaskSnapshot
from cosegment.pipeline.interactive.finished_run import FinishedRun
from cosegment.pipeline.job import Job, JobEntry, JobResult
from cosegment.review.state import ReviewState
from cosegment.storage.output.corrections import Correction
from cosegment.storage.output.directory import encode_mask
from cosegment.tasks.metrics.binary import compute_iou


@dataclass(frozen=True)
class PropagationRequest:
    """The input of one propagation.

    Attributes
    ----------
    groups : set of str
        Groups whose masks are updated.
    job : Job
        Job that has the corrections as annotations.
    corrections : dict of int to Correction
        Correction of each image in the affected groups, by image index.
    """

    groups: set[str]
    job: Job
    corrections: dict[int, Correction]

    @classmethod
    def from_state(cls, state: ReviewState, group: str | None) -> Self:
        """Create a request for the groups with pending corrections. Other groups' masks cannot improve."""
        groups = {state.get_entry(index).group for index in state.pending_indices}
        if group is not None:
            groups &= {group}
        if not groups:
            raise CosegmentError("There are no new corrections to apply. Correct or accept an image first.")
        job = apply_corrections(state.finished_run.job, state.output_directory.path, groups)
        # The run may come from a machine with a GPU, which this machine may lack.
        job = replace(job, device="auto")
        corrections = {
            index: state.read_correction(index)
            for index in state.segmented_indices
            if state.get_entry(index).group in groups
        }
        return cls(groups, job, corrections)


@dataclass(frozen=True)
class PropagationRecord:
    """A finished propagation, with the data that is needed to undo it.

    Attributes
    ----------
    request : PropagationRequest
        Input of the propagation.
    previous_manifest : Manifest
        Manifest of the run that it replaced.
    previous_job : Job
        Job of that run.
    previous_job_result : JobResult
        Result of that run.
    previous_corrections : dict of int to Correction or None
        Corrections that were input to that run, by image index.
    previous_snapshots : dict of int to MaskSnapshot
        Masks that the propagation replaced, by image index.
    changed_fractions : dict of int to float
        Fraction of the foreground that changed, for the images where any did.
    """

    request: PropagationRequest
    previous_manifest: Manifest
    previous_job: Job
    previous_job_result: JobResult
    previous_corrections: dict[int, Correction | None]
    previous_snapshots: dict[int, MaskSnapshot]
    changed_fractions: dict[int, float]


def commit_propagation(
    state: ReviewState, request: PropagationRequest, job_result: JobResult
) -> PropagationRecord:
    """Write the masks of `job_result` to the output directory, except over user-corrected masks."""
    run = FinishedRun(request.job, job_result)
    record = PropagationRecord(
        request,
        previous_manifest=state.manifest,
        previous_job=state.finished_run.job,
        previous_job_result=state.finished_run.job_result,
        previous_corrections=state.propagated_corrections,
        previous_snapshots={},
        changed_fractions={},
    )
    indices = [index for index in request.corrections if _is_mask_predicted(request.job.entries[index])]
    with state.batch_updates():
        predictions = map_in_threads(partial(_load_prediction, state, run), indices)
        for index, (snapshot, changed_fraction) in zip(indices, predictions, strict=True):
            previous_snapshot = state.swap_snapshot(index, snapshot, request.corrections[index])
            if previous_snapshot:
                record.previous_snapshots[index] = previous_snapshot
            is_displayed = state.images[index].result == snapshot.result
            if is_displayed and changed_fraction > 0:
                record.changed_fractions[index] = changed_fraction
        manifest = Manifest.from_job_result(request.job, job_result, state.output_directory.path, {})
        state.replace_run(run, manifest, state.propagated_corrections | request.corrections)
    return record


def revert_propagation(state: ReviewState, record: PropagationRecord) -> None:
    """Restore the run that preceded `record`. Each correction stays on its image."""
    run = FinishedRun(record.previous_job, record.previous_job_result)
    with state.batch_updates():
        for index, snapshot in record.previous_snapshots.items():
            state.swap_snapshot(index, snapshot, record.request.corrections[index])
        state.replace_run(run, record.previous_manifest, record.previous_corrections)


def _is_mask_predicted(entry: JobEntry) -> bool:
    """Return whether the run determines the image's mask, as opposed to a correction that stores one."""
    return entry.annotation.type == "scribbles" or not entry.has_corrected_seeds


def _load_prediction(state: ReviewState, run: FinishedRun, image_index: int) -> tuple[MaskSnapshot, float]:
    """Return the mask that `run` predicts, and the fraction of the foreground that differs in `state`."""
    result = run.job_result.images[image_index]
    previous_snapshot = state.read_snapshot(image_index)
    mask_record = run.store.load(str(result.mask))
    mask = mask_record.pixels
    mask_png = encode_mask(mask)
    if mask_png == previous_snapshot.mask_png and result.mask == previous_snapshot.result.mask:
        return replace(previous_snapshot, result=result), 0.0

    class_names = state.get_class_names(image_index)
    instances = get_full_size_instances(mask_record, class_names)
    previous_mask = state.decode_snapshot(previous_snapshot)
    pixels = state.finished_run.load_display_image(image_index).pixels
    snapshot = MaskSnapshot.from_instances(result, mask_png, instances, class_names, pixels)

    if previous_mask.shape != mask.shape:
        return snapshot, 1.0
    if len(class_names) > 1:
        # A pixel also changes if it stays in the foreground but gets another class.
        is_changed = state.read_instances(image_index).to_class_map() != instances.to_class_map()
        return snapshot, float(is_changed[previous_mask | mask].mean()) if is_changed.any() else 0.0
    return snapshot, 1 - compute_iou(previous_mask, mask) / 100
