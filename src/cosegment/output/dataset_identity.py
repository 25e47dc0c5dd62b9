"""Assignment of persistent IDs and splits to the images of an exported dataset."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from cosegment.output.manifest import Manifest
from cosegment.output.source_images import SourceImageReader
from cosegment.pipeline.job import ImageResult
from cosegment.storage.exports.dataset_split import assign_splits
from cosegment.storage.exports.image_registry import ImageRegistry
from cosegment.storage.filesystem import write_log
from cosegment.storage.models.model_zarr import MODEL_DIRECTORY
from cosegment.storage.output.directory import OutputDirectory


def assign_ids_and_splits(
    registry: ImageRegistry,
    manifest: Manifest,
    images: Mapping[str, ImageResult],
    source_reader: SourceImageReader,
    validation_fraction: float | None,
) -> tuple[dict[str, int], dict[str, str]]:
    """Return the ID and the split of each image, by name. The caller saves `registry`.

    An inference run also shares its splits with the output directory of its model, so that all exports from
    one model can be combined.

    Parameters
    ----------
    registry : ImageRegistry
        Registry of the exported directory.
    manifest : Manifest
        Manifest of its run.
    images : mapping of str to ImageResult
        Images of the dataset, by name.
    source_reader : SourceImageReader
        Reader of those images.
    validation_fraction : float or None
        Target fraction of validation images. With None, no split is assigned.
    """
    entries = registry.register_images(
        {name: source_reader.get_content_keys(image) for name, image in images.items()},
        lambda name: source_reader.decode_image(images[name]).pixels,
        needs_signatures=bool(validation_fraction),
    )
    image_ids = {name: entry.id for name, entry in entries.items()}
    if not validation_fraction:
        return image_ids, {}

    with ExitStack() as stack:
        known_images = list(registry.images)
        model_registry = None
        if model_directory := _find_model_output_directory(manifest):
            stack.enter_context(model_directory.lock())
            model_registry = ImageRegistry(model_directory)
            known_images += model_registry.images
        split_names = assign_splits(
            list(entries.values()),
            known_images,
            validation_fraction,
            is_video=manifest.clip,
            is_independent=bool(manifest.request.model) and not model_registry,
        )
        if model_registry:
            model_registry.merge_images(entries.values())
            model_registry.save()
    return image_ids, dict(zip(entries, split_names, strict=True))


def _find_model_output_directory(manifest: Manifest) -> OutputDirectory | None:
    """Return the output directory that contains an inference run's model, if it exists and is writable."""
    if not manifest.request.model:
        return None
    model_path = Path(manifest.request.model)
    root = next(
        (path.parent for path in (model_path, *model_path.parents) if path.name == MODEL_DIRECTORY),
        model_path,
    )
    return OutputDirectory(root) if os.access(root / write_log.STATE_DIRECTORY, os.W_OK) else None
