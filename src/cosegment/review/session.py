"""Synchronized access to an output directory that threads, browser tabs and other processes share."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.inputs.class_matching import assign_class_identities
from cosegment.inputs.corrections import apply_corrections
from cosegment.inputs.missing_images import skip_missing_images
from cosegment.output.writer import OutputWriter
from cosegment.pipeline.job import Job
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.pipeline.runtime.executor import ProgressCallback, execute_job
from cosegment.review.editor import EditHistory, EditStateCache, ImageEditor
from cosegment.review.propagation import (
    PropagationRecord,
    PropagationRequest,
    commit_propagation,
    revert_propagation,
)
from cosegment.review.state import ReviewState, get_file_signature
from cosegment.storage.annotations.alignment import FOREGROUND
from cosegment.storage.filesystem.files import PathLike
from cosegment.storage.output.corrections import BINDINGS_FILE
from cosegment.storage.output.directory import MANIFEST_FILE, OutputDirectory

IMAGE_ID_LENGTH = 16  # Hexadecimal digits. With 64 bits, collisions are negligible.


class ReviewSession:
    """A review of one output directory.

    Each operation first loads external changes, and holds the directory's lock only to write.

    Parameters
    ----------
    output_path : path
        Output directory of a finished run.
    cluster : Cluster
        Cluster on which corrections are propagated.

    Attributes
    ----------
    state : ReviewState
        Current masks and corrections. It is replaced when another process changes the run.
    image_indices : dict of str to int
        Index in the job's entries of each segmented image, by `compute_image_id`.
    propagation_history : list of PropagationRecord
        Propagations that can be undone, most recent last.
    """

    def __init__(self, output_path: PathLike, cluster: Cluster) -> None:
        self.output_directory = OutputDirectory(output_path)
        self.cluster = cluster
        self._lock = threading.RLock()
        self._run_signature = ""
        self._edit_state_cache = EditStateCache()
        self._load_state()

    def prefetch_records(self) -> None:
        """Load the kernels and build a task graph with a dummy stroke, so that the first real one is fast."""
        run = self.state.finished_run
        image_index = self.state.segmented_indices[0]
        empty_mask = np.zeros(run.load_display_image(image_index).original_size, bool)
        footprint = np.ones((1, 1), bool)
        run.predict_stroke(image_index, empty_mask, empty_mask.view(np.uint8), footprint, FOREGROUND)

    def get_image_index(self, image_id: str) -> int:
        """Return the index of an image in the job's entries."""
        if image_id not in self.image_indices:
            raise CosegmentError("This image is not in the run.")
        return self.image_indices[image_id]

    @contextmanager
    def synchronize(self, image_ids: Iterable[str] | None = ()) -> Iterator[ReviewState]:
        """Lock the session against other threads, and load the changes that other processes have made.

        Parameters
        ----------
        image_ids : iterable of str or None
            Images whose files are checked, or None for all. The run itself is always checked.

        Yields
        ------
        ReviewState
            The updated state.
        """
        with self._lock:
            if self._get_run_signature() != self._run_signature:
                self._load_state()
            known_ids = self.image_indices.keys()
            checked_ids = known_ids if image_ids is None else known_ids & image_ids
            checked_indices = map(self.get_image_index, checked_ids)
            stale_indices = list(filter(self.state.is_stale, checked_indices))
            if stale_indices:
                with self._write_changes():
                    for image_index in stale_indices:
                        self.state.synchronize_image(image_index)
                        # An undo would overwrite the other process's change.
                        self._edit_histories.pop(image_index, None)
            yield self.state

    @contextmanager
    def edit_image(
        self, image_id: str, author: str = "", expected_version: str | None = None
    ) -> Iterator[ImageEditor]:
        """Lock the output directory and edit one image.

        Parameters
        ----------
        image_id : str
            ID from `compute_image_id`.
        author : str
            ID of the browser tab, which the undo history records.
        expected_version : str, optional
            Version of the image that the user saw.

        Yields
        ------
        ImageEditor
            Editor of the image.

        Raises
        ------
        CosegmentError
            If the image is not in the run, its version differs, or another process holds the lock.
        """
        with self._begin_transaction([image_id]) as state:
            version = state.compute_version(self.get_image_index(image_id))
            if expected_version not in (None, version):
                raise CosegmentError("The mask has just changed, so the edit was rejected. Check it again.")
            yield self.create_editor(image_id, author)

    def create_editor(self, image_id: str, author: str = "") -> ImageEditor:
        """Return an editor without taking a lock. Use `edit_image` to modify the image."""
        image_index = self.get_image_index(image_id)
        history = self._edit_histories[image_index]
        return ImageEditor(self.state, image_index, history, self._edit_state_cache, author)

    def propagate_corrections(
        self, group: str | None = None, progress: ProgressCallback | None = None
    ) -> None:
        """Rerun the job with the corrections as annotations. Other threads may edit images meanwhile.

        Parameters
        ----------
        group : str, optional
            Group to update. By default, all groups with pending corrections.
        progress : callable, optional
            Called with a stage's name, and its completed and total task counts.

        Raises
        ------
        CosegmentError
            If no correction is pending, or the run is replaced before the job ends.
        """
        with self.output_directory.lock():
            with self.synchronize(None) as state:
                job = skip_missing_images(state.finished_run.job)
            if job != state.finished_run.job:
                self._replace_run(job, progress)
                return
            with self.synchronize(None) as state:
                request = PropagationRequest.from_state(state, group)
                previous_run = state.finished_run
            job_result = execute_job(request.job, self.cluster, progress)
            with self.synchronize(None) as state, self._write_changes():
                if state.finished_run is not previous_run:
                    raise CosegmentError("The masks were replaced while the job was running. Apply again.")
                self.propagation_history.append(commit_propagation(state, request, job_result))

    def undo_propagation(self, expected_run_id: str | None = None, group: str | None = None) -> None:
        """Revert the last propagation, if it produced `expected_run_id` and affected only `group`."""
        with self._begin_transaction(None) as state:
            if not self.propagation_history or expected_run_id not in (None, state.manifest.run):
                raise CosegmentError("That apply is no longer the most recent one, so nothing was undone.")
            groups = self.propagation_history[-1].request.groups
            if group is not None and groups != {group}:
                raise CosegmentError("The last apply changed other groups, so nothing was undone.")
            revert_propagation(state, self.propagation_history[-1])
            self.propagation_history.pop()

    def rename_classes(self, requested_names: Mapping[int, str], expected_run_id: str | None = None) -> None:
        """Rename the classes in `requested_names`, unless the current run differs from `expected_run_id`."""
        with self._begin_transaction(None) as state:
            if expected_run_id not in (None, state.manifest.run):
                raise CosegmentError("The classes have just changed, so none was renamed. Check them again.")
            state.rename_classes({**state.manifest.get_class_names(""), **requested_names})

    def _replace_run(self, job: Job, progress: ProgressCallback | None) -> None:
        """Run a job whose set of images differs, with all corrections. This cannot be undone."""
        with self._lock:
            job = assign_class_identities(replace(job, device="auto"), self.output_directory)
            job = apply_corrections(job, self.output_directory.path)
        job_result = execute_job(job, self.cluster, progress)
        with self._lock:
            OutputWriter(self.output_directory, job).finalize_output(job_result)
            self._load_state()

    def _load_state(self) -> None:
        """Read the state from disk, and discard all undo history."""
        with self.output_directory.lock(create=False):
            self.state = ReviewState(self.output_directory)
            self.image_indices = {
                compute_image_id(self.state.get_entry(index).name): index
                for index in self.state.segmented_indices
            }
            self.propagation_history: list[PropagationRecord] = []
            self._edit_histories = defaultdict[int, EditHistory](EditHistory)
            self.state.publish_changes()
            self._run_signature = self._get_run_signature()

    @contextmanager
    def _begin_transaction(self, image_ids: Iterable[str] | None) -> Iterator[ReviewState]:
        """Synchronize `image_ids` and modify the state, holding both locks throughout."""
        with (
            self._lock,
            self.output_directory.lock(),
            self.synchronize(image_ids) as state,
            self._write_changes(),
        ):
            yield state

    @contextmanager
    def _write_changes(self) -> Iterator[None]:
        """Hold the directory's lock while the block writes, then publish its changes."""
        with self.output_directory.lock():
            try:
                yield
                self.state.publish_changes()
            finally:
                if self.state.has_unpublished_changes:
                    self._run_signature = ""  # The state is ahead of the files, so it must be reloaded.
            self._run_signature = self._get_run_signature()

    def _get_run_signature(self) -> str:
        """Return a string that changes whenever the manifest or the correction bindings are written."""
        return get_file_signature(*map(self.output_directory.get_path, (MANIFEST_FILE, BINDINGS_FILE)))


def compute_image_id(name: str) -> str:
    """Return a URL-safe ID for an image `name`, which does not depend on the other images in the run."""
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:IMAGE_ID_LENGTH]
