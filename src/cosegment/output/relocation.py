"""Recovery of a run's input paths after the directory that contains its inputs and its output has moved.

A run records absolute paths. If they no longer exist, their trailing components are looked up around the
output directory. A wrong guess does no harm, since every reader verifies an image's content key.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cosegment.pipeline.job import ImageResult, Job, JobResult
from cosegment.pipeline.request import RunRequest

PROBE_COUNT = 8  # Images that are looked up. Several tolerate some deleted files.


@dataclass(frozen=True)
class Relocation:
    """The move of a directory from `old_root` to `new_root`."""

    old_root: Path
    new_root: Path

    @classmethod
    def find(cls, image_paths: Sequence[str], request: RunRequest, output_path: Path) -> Self | None:
        """Return the move that leads from missing inputs to files near `output_path`, if there is one."""
        sampled_paths = image_paths[:: max(1, len(image_paths) // PROBE_COUNT)]
        probes = _select_local_paths(sampled_paths) or _select_local_paths([request.photos, request.model])
        if any(probe.exists() for probe in probes):
            return None
        output_path = output_path.absolute()
        for probe in probes:
            # The longest relative path is the most specific one.
            for old_root, new_root in itertools.product(
                probe.parents[::-1], (output_path, *output_path.parents)
            ):
                if (new_root / probe.relative_to(old_root)).exists():
                    return cls(old_root, new_root)
        return None

    def map_path[T: (str, str | None)](self, path: T) -> T:
        """Return the new location of `path`. A URL, or a path that has not moved, is returned unchanged."""
        if not path or not Path(path).is_relative_to(self.old_root) or Path(path).exists():
            return path
        return str(self.new_root / Path(path).relative_to(self.old_root))

    def map_request(self, request: RunRequest) -> RunRequest:
        """Return `request` with the new paths."""
        return replace(
            request,
            photos=self.map_path(request.photos),
            masks=self.map_path(request.masks),
            scribbles=self.map_path(request.scribbles),
            boxes=self.map_path(request.boxes),
            model=self.map_path(request.model),
        )

    def map_images(self, images: Iterable[ImageResult]) -> tuple[ImageResult, ...]:
        """Return `images` with the new source paths."""
        return tuple(replace(image, origin=self.map_path(image.origin)) for image in images)


def relocate_run(job: Job, job_result: JobResult, output_path: Path) -> tuple[Job, JobResult]:
    """Return a stored job and its result with the current paths of their inputs."""
    relocation = Relocation.find([entry.source_path for entry in job.entries], job.request, output_path)
    if relocation is None:
        return job, job_result
    job = replace(
        job,
        entries=tuple(
            replace(entry, source_path=relocation.map_path(entry.source_path)) for entry in job.entries
        ),
        request=relocation.map_request(job.request),
        weights_directory=relocation.map_path(job.weights_directory),
    )
    return job, replace(job_result, images=relocation.map_images(job_result.images))


def _select_local_paths(paths: Iterable[str | None]) -> list[Path]:
    """Return the absolute local paths among `paths`."""
    return [Path(path) for path in paths if path and Path(path).is_absolute()]
