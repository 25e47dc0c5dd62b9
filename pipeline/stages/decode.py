"""The first stage of a run, which decodes each image to a record that is independent of its name."""

import math
from collections.abc import Container

from cosegment.core.errors import CosegmentError
from cosegment.core.schema import stored_as, stored_type
from cosegment.pipeline.job import Job, JobEntry
from cosegment.pipeline.records import OriginalImage, WorkingImage, decode_content
from cosegment.pipeline.stage import Graph, stage, store_child_record
from cosegment.storage.store.serialization import Ref

# Replaces the file name in a stored error message, because the record serves all files with those bytes.
FILE_NAME_PLACEHOLDER = "<photo>"


@stored_type("Reading")
class DecodeResult:
    """A working image and the original's number of pixels, or the error message of a failed decode."""

    working_image: Ref[WorkingImage] | None = stored_as("picture")
    error_message: str = stored_as("problem", default="")
    pixel_count: int = stored_as("pixel_count", default=0, added_in="0.2.0")

    def get_skip_reason(self, entry: JobEntry) -> str | None:
        """Return why `entry` could not be opened or decoded, or None on success."""
        decode_error = self.error_message.replace(FILE_NAME_PLACEHOLDER, entry.source_path or entry.name)
        return entry.skip_reason or decode_error or None


@stage("decode", version=4)
def decode_working_image(original: OriginalImage, max_size: int) -> DecodeResult:
    """Decode an image with a longer edge of at most `max_size` pixels."""
    # Read errors may be transient, so they propagate instead of being stored.
    content = original.read_content()
    try:
        decoded = decode_content(content, FILE_NAME_PLACEHOLDER, max_size)
    except CosegmentError as error:
        return DecodeResult(None, str(error))
    image = WorkingImage.from_decoded(decoded)
    return DecodeResult(store_child_record(image), pixel_count=math.prod(image.original_size))


def add_decode_tasks(
    graph: Graph, job: Job, streamed_indices: Container[int] = ()
) -> list[Ref[DecodeResult] | None]:
    """Add a decode task for each entry. The list has None for skipped and streamed entries."""
    results: list[Ref[DecodeResult] | None] = []
    for index, entry in enumerate(job.entries):
        if entry.skip_reason or index in streamed_indices:
            results.append(None)
        else:
            original = OriginalImage.from_entry(entry, graph.store)
            results.append(graph.add_task(decode_working_image, original, job.settings.working_side))
    return results
