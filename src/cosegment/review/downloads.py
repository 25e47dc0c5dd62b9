"""The exports that the page offers for download, and the responses that deliver each as a single file."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from flask import Response, send_file


@dataclass(frozen=True)
class Download:
    """An export that the page has requested.

    Attributes
    ----------
    path : Path
        File or directory of the export.
    revision : int
        Revision of the review state that was exported.
    """

    path: Path
    revision: int

    def is_current(self, revision: int) -> bool:
        """Return whether the export still exists, and holds the masks of the state's `revision`."""
        return self.revision == revision and self.path.exists()


def create_download_response(export_path: Path) -> Response:
    """Return `export_path` as an attachment: a file unchanged, or a directory as a ZIP archive."""
    if export_path.is_file():
        return send_file(export_path, as_attachment=True)
    # send_file opens the archive before the directory is deleted, so it stays readable until it is sent.
    with TemporaryDirectory(prefix="cosegment-", ignore_cleanup_errors=True) as temporary_directory:
        archive_path = shutil.make_archive(
            f"{temporary_directory}/{export_path.name}", "zip", export_path.parent, export_path.name
        )
        return send_file(archive_path, as_attachment=True)
