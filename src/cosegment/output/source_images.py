"""Reading of a finished run's source images at full resolution."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.output.manifest import Manifest
from cosegment.pipeline.job import ImageResult, JobEntry
from cosegment.pipeline.records import (
    WorkingImage,
    compute_content_key,
    compute_image_key,
    decode_content,
    decode_original,
)
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.codecs import DecodedImage
from cosegment.storage.images.intensity import IntensityImage, read_intensity_image
from cosegment.storage.images.limits import MAX_IMAGE_FILE_BYTES
from cosegment.storage.images.source import ImageSource


class SourceImageReader:
    """Reads the source images of a finished run. A file that has changed since raises CosegmentError.

    Parameters
    ----------
    manifest : Manifest
        The manifest of the run.
    output_path : Path
        Its output directory. The store may be missing.
    """

    def __init__(self, manifest: Manifest, output_path: Path) -> None:
        self._manifest = manifest
        self._store_url = ""
        self._entries: dict[str, JobEntry] = {}
        with suppress(CosegmentError):
            job = manifest.load_job(output_path)
            self._store_url = job.store_url
            self._entries = {entry.name: entry for entry in job.entries}

    def get_content_keys(self, image: ImageResult) -> list[str]:
        """Return the key of an image's working pixels and, unless the store is missing, that of its bytes.

        The first is independent of the file's metadata, and the second of the run's settings.
        """
        entry = self._entries.get(image.name)
        return [str(image.picture), *([entry.content_key] if entry else [])]

    def decode_image(self, image: ImageResult) -> DecodedImage:
        """Decode an image through the store, or directly from its file if the store is missing."""
        if self._entries:
            return decode_original(self._store_url, self._entries[image.name])
        if not image.origin or self._manifest.request.channels:
            raise CosegmentError(
                f"{image.name}: only the store held this image, and it is missing. Run again."
            )
        content = np.frombuffer(File.from_path(image.origin).read_bytes(MAX_IMAGE_FILE_BYTES), np.uint8)
        working_size = int(str(self._manifest.settings["working_side"]))
        working_image = WorkingImage.from_decoded(decode_content(content, image.origin, working_size))
        if compute_image_key(working_image) != image.picture:
            raise _create_changed_file_error(image.origin)
        return decode_content(content, image.origin)

    def read_intensities(self, image: ImageResult) -> IntensityImage:
        """Read raw intensities from an image's file, since the store may hold only display values.

        An array or a video frame has no such file, and gives its display values.
        """
        if image.origin:
            source = ImageSource(image.name, File.from_path(image.origin))
        elif image.name in self._stack_pages:
            source = self._stack_pages[image.name]
        else:
            return IntensityImage(self.decode_image(image).pixels, has_raw_values=False)
        if not self._is_unchanged(image, source):
            raise _create_changed_file_error(image.origin or image.name)
        return read_intensity_image(source)

    def _is_unchanged(self, image: ImageResult, source: ImageSource) -> bool:
        """Return whether `source` has the bytes that the run read, or at least the same pixels."""
        entry = self._entries.get(image.name)
        if entry and image.origin and compute_content_key(source.read_bytes()) == entry.content_key:
            return True
        channels = self._manifest.request.channels
        return np.array_equal(
            self.decode_image(image).pixels, replace(source, channels=channels).read_pixels()
        )

    @cached_property
    def _stack_pages(self) -> dict[str, ImageSource]:
        """The pages of multi-page files, by image name. A run does not record their source paths."""
        input_path = self._manifest.request.photos
        if not input_path:
            return {}
        pages = [image for image in find_images(input_path) if image.page]
        is_single_stack = self._manifest.clip and not File.from_path(input_path).is_directory()
        return {page.name.rpartition("/")[2] if is_single_stack else page.name: page for page in pages}


def _create_changed_file_error(path: str) -> CosegmentError:
    """Return the error for a source file that differs from the one that the run read."""
    return CosegmentError(f"{path} has changed since the run began. Run again.")
