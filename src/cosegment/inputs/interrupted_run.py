"""Return of the corrections to the published result, after a run that was never published.

A run renames the corrections to match its own images before it starts, because it reads them as annotations.
"""

from contextlib import suppress

from cosegment.core.errors import CosegmentError
from cosegment.inputs.correction_matching import reconcile_corrections
from cosegment.output.manifest import Manifest
from cosegment.output.writer import try_load_manifest
from cosegment.storage.filesystem import write_log
from cosegment.storage.output.directory import OutputDirectory

# Holds the ID of the run that the last command set out to replace.
REPLACED_RUN_FILE = f"{write_log.STATE_DIRECTORY}/replaced-run"


def record_replaced_run(output_directory: OutputDirectory) -> None:
    """Record the published run, before the corrections are matched to the images of another one."""
    if manifest := try_load_manifest(output_directory):
        output_directory.write_file(REPLACED_RUN_FILE, manifest.run.encode())


def restore_corrections(output_directory: OutputDirectory) -> None:
    """Match the corrections to the published run again, if it was not replaced after all."""
    if not output_directory.is_unmodified(REPLACED_RUN_FILE):
        return
    manifest = Manifest.load(output_directory.path)
    if output_directory.get_path(REPLACED_RUN_FILE).read_text() != manifest.run:
        return
    job = None
    with suppress(CosegmentError):  # An export does not require the store.
        job = manifest.load_job(output_directory.path)
    if job:
        reconcile_corrections(job, output_directory)
        output_directory.remove_file(REPLACED_RUN_FILE)
