"""Handling of the images of a stored job whose files have been deleted since."""

from dataclasses import replace
from pathlib import Path

from cosegment.pipeline.job import Job, JobEntry

MISSING_FILE_REASON = "the file has been deleted"


def is_source_missing(entry: JobEntry) -> bool:
    """Return whether `entry` is read from a local file that does not exist."""
    path = Path(entry.source_path)
    return not entry.is_stored and path.is_absolute() and not path.exists()


def skip_missing_images(job: Job) -> Job:
    """Return `job` with the deleted images skipped, and without skipping those that have been restored.

    If no image would remain, their drive is probably not mounted, and `job` is returned unchanged.
    """

    def update_entry(entry: JobEntry) -> JobEntry:
        if entry.skip_reason and not entry.skip_reason.endswith(MISSING_FILE_REASON):
            return entry
        skip_reason = f"{entry.source_path}: {MISSING_FILE_REASON}" if is_source_missing(entry) else None
        return replace(entry, skip_reason=skip_reason)

    entries = tuple(map(update_entry, job.entries))
    return job if all(entry.skip_reason for entry in entries) else replace(job, entries=entries)
