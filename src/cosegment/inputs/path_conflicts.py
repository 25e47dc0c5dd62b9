"""Separation of a run's input files from its output files, where their directories overlap."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cosegment.core.errors import CosegmentError
from cosegment.output.writer import try_load_manifest
from cosegment.storage.filesystem.files import File
from cosegment.storage.filesystem.urls import is_local_url
from cosegment.storage.images.codecs import open_image
from cosegment.storage.images.source import ImageSource
from cosegment.storage.output.corrections import (
    CORRECTION_DIRECTORIES,
    SCRIBBLES_DIRECTORY,
    get_relative_correction_path,
    list_bound_names,
    list_correction_names,
)
from cosegment.storage.output.directory import (
    EXPORT_PATHS,
    RESULT_DIRECTORIES,
    OutputDirectory,
    get_relative_mask_path,
)
from cosegment.tasks.supervision.annotations import is_mask_type

FLAT_COLOR_COUNT = 3  # Colors of a mask or scribble layer: foreground, background and unknown.
MIN_FLAT_COLOR_FRACTION = 0.9  # Fraction of its pixels in those colors. The rest may be antialiased edges.


def find_correction_paths(images: Sequence[ImageSource], output_directory: OutputDirectory) -> list[str]:
    """Return the paths among `images` that are corrections of the output directory.

    The location alone is not conclusive, since a user's own accepted/ directory may hold input images.
    """
    files = _find_files_in_directory(images, output_directory)
    image_names = {image.name for image in images} | list_bound_names(output_directory)
    correction_paths = []
    for subdirectory in CORRECTION_DIRECTORIES:
        for name in list_correction_names(output_directory, subdirectory):
            file = files.get(get_relative_correction_path(subdirectory, name))
            # Scribbles may be drawn on a copy of their image, and then they have no flat colors.
            is_scribble_file = subdirectory == SCRIBBLES_DIRECTORY and name in image_names
            if file and (is_scribble_file or _has_flat_colors(file)):
                correction_paths.append(file.path)
    return correction_paths


def validate_no_path_conflicts(images: Sequence[ImageSource], output_directory: OutputDirectory) -> None:
    """Raise CosegmentError if an input image would be read as a correction, or overwritten by the run."""
    files = _find_files_in_directory(images, output_directory)
    if not files:
        return
    reserved_paths = {
        get_relative_correction_path(subdirectory, image.name)
        for subdirectory in CORRECTION_DIRECTORIES
        for image in images
    }
    reserved_paths.update(output_directory.list_generated_files(*RESULT_DIRECTORIES, *EXPORT_PATHS))
    if conflicts := files.keys() & reserved_paths:
        raise CosegmentError(
            f"The image {files[min(conflicts)].display_path} lies where {output_directory.path} keeps "
            "its corrections or results. Choose another output directory."
        )


def find_result_paths(
    annotation_sources: Sequence[object], output_directory: OutputDirectory | None
) -> tuple[frozenset[str], tuple[str, ...]]:
    """Find a previous run's results within `annotation_sources`.

    Returns
    -------
    ignored_paths : frozenset of str
        Canonical paths of the generated results, which are not annotations.
    edited_files : tuple of str
        Paths, relative to the output directory, of the results that the user has edited.
    """
    source_paths = _resolve_local_paths(annotation_sources)
    if output_directory is None or not source_paths:
        return frozenset(), ()
    output_directory.complete_commit()
    root = output_directory.path.resolve()
    generated_paths = output_directory.list_generated_files(*RESULT_DIRECTORIES, *EXPORT_PATHS)
    paths = {path for path in generated_paths if any(map((root / path).is_relative_to, source_paths))}
    if not paths:
        return frozenset(), ()
    ignored_paths = set(
        filter(output_directory.is_unmodified, paths - _find_rewritten_edits(output_directory))
    )
    return frozenset(str(root / path) for path in ignored_paths), tuple(sorted(paths - ignored_paths))


def _find_rewritten_edits(output_directory: OutputDirectory) -> set[str]:
    """Return the edited masks that the previous run read as annotations, and then wrote as its results."""
    manifest = try_load_manifest(output_directory)
    if manifest is None:
        return set()
    names = [image.name for image in manifest.photos if is_mask_type(image.label)]
    paths = {get_relative_mask_path(name, directory) for name in names for directory in RESULT_DIRECTORIES}
    return paths.intersection(manifest.request.edited_files)


def validate_annotations_not_moved(
    annotation_sources: Sequence[object], output_directory: OutputDirectory
) -> None:
    """Raise CosegmentError if annotations were read from a correction directory.

    Call this after corrections were renamed, since such annotations were matched by their previous names.
    """
    root = output_directory.path.resolve()
    for path in _resolve_local_paths(annotation_sources):
        if any(path.is_relative_to(root / subdirectory) for subdirectory in CORRECTION_DIRECTORIES):
            raise CosegmentError(
                f"{path} was passed as annotations, but corrections in it have just moved to match renamed "
                "images. Run again."
            )


def _resolve_local_paths(sources: Sequence[object]) -> list[Path]:
    """Return the canonical form of each of `sources` that is a local path."""
    paths = (os.fspath(source) for source in sources if isinstance(source, str | os.PathLike))
    return [Path(File.from_path(path).canonical_path) for path in paths if is_local_url(path)]


def _find_files_in_directory(
    images: Sequence[ImageSource], output_directory: OutputDirectory
) -> dict[str, File]:
    """Return the image files that are inside the output directory, by relative POSIX path."""
    prefix = f"{output_directory.path.resolve()}{os.sep}"
    files = {}
    for image in images:
        file = image.file_or_array
        if isinstance(file, File) and (path := file.canonical_path).startswith(prefix):
            files[Path(path.removeprefix(prefix)).as_posix()] = file
    return files


def _has_flat_colors(file: File) -> bool:
    """Return whether a few colors cover nearly all of an image, as in a mask or a scribble layer."""
    with suppress(CosegmentError), file.open() as stream, open_image(stream, file.display_path) as image:
        color_counts = sorted(count for count, _ in image.convert("RGBA").getcolors() or ())
        return sum(color_counts[-FLAT_COLOR_COUNT:]) >= MIN_FLAT_COLOR_FRACTION * image.width * image.height
    return False
