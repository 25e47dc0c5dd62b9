"""Export of the masks in an output directory as datasets, cutouts and tables."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from toolz import groupby, merge

from cosegment.core.errors import CosegmentError, format_option
from cosegment.core.parallel import map_in_threads
from cosegment.core.run_length import RunLengthArray
from cosegment.inputs.interrupted_run import restore_corrections
from cosegment.output.dataset_identity import assign_ids_and_splits
from cosegment.output.instance_files import read_generated_size, read_instance_files
from cosegment.output.manifest import Manifest
from cosegment.output.report import get_review_status
from cosegment.output.source_images import SourceImageReader
from cosegment.pipeline.job import ImageResult, separate_shared_class_ids
from cosegment.pipeline.records import serialize_instances
from cosegment.storage.annotations.alignment import align_to_image
from cosegment.storage.exports.formats import EXPORT_FORMATS, write_export
from cosegment.storage.exports.image_registry import ImageRegistry
from cosegment.storage.exports.options import DEFAULT_VALIDATION_FRACTION, TRAINING_FORMATS, ExportOptions
from cosegment.storage.exports.sample import SPLIT_NAMES, ExportSample, extract_export_instances
from cosegment.storage.filesystem import write_log
from cosegment.storage.filesystem.files import File, PathLike
from cosegment.storage.images.source import ImageSource
from cosegment.storage.output.directory import OutputDirectory, compute_file_digest, get_relative_mask_path
from cosegment.storage.output.transaction import OutputTransaction
from cosegment.tasks.refinement import matting

logger = logging.getLogger("cosegment")

# Holds the digest of each manually edited mask, as of the last export.
EXPORTED_EDITS_FILE = f"{write_log.STATE_DIRECTORY}/exported-edits.json"


def export(
    out: PathLike | OutputDirectory,
    *formats: str,
    accepted: bool = False,
    min_confidence: float | None = None,
    split: float | None = None,
    background: str | None = None,
    crop: bool = False,
    margin: float | None = None,
    size: int | str | None = None,
    file_type: str = "png",
    each_instance: bool = False,
) -> list[Path]:
    """Write the current masks of an output directory in other formats.

    Parameters
    ----------
    out : path
        Output directory of a finished run. Manual edits of the files in masks/ are included.
    *formats : str
        Formats to write:

        - "cutouts": the foreground alone, as RGBA with soft edges.
        - "soft": alpha mattes.
        - "coco": COCO JSON.
        - "yolo": a YOLO segmentation dataset.
        - "labelme": images and polygons, to edit in LabelMe.
        - "voc": a PASCAL VOC tree.
        - "csv": a table with a row for each image.
        - "objects": a table of measurements with a row for each instance.
    accepted : bool, default False
        Export only the images that were accepted in the review.
    min_confidence : float, optional
        Export only the images with at least this confidence, from 0 to 1.
    split : float, optional
        For "coco", "yolo" and "voc": the validation fraction, between 0 and 1, exclusive. The default is
        0.2 for "yolo", and no split for the others.
    background : str, optional
        For "cutouts": a CSS color, such as "white" or "#f0f0f0". The default is transparent, or white in a
        JPEG file.
    crop : bool, default False
        For "cutouts": crop to the bounding box of the foreground.
    margin : float, optional
        For "cutouts": padding around the bounding box, as a fraction of its longer side. The default is
        0.05. Requires `crop`.
    size : int or str, optional
        For "cutouts": scale to fit a canvas of this size in pixels, such as 1200 or "1200x900", and center.
    file_type : {"png", "jpeg", "webp"}, default "png"
        For "cutouts": the file format.
    each_instance : bool, default False
        For "cutouts": write a file for each instance.

    Returns
    -------
    list of Path
        The file or directory of each export.

    Raises
    ------
    CosegmentError
        If a format or option is invalid, `out` holds no finished run, or no image matches the filters.
    """
    for format_name in formats:
        if format_name not in EXPORT_FORMATS:
            raise CosegmentError(f"Unknown format {format_name!r}. Choose from {', '.join(EXPORT_FORMATS)}.")
    options = ExportOptions(
        accepted=accepted,
        min_confidence=min_confidence,
        split=split,
        background=background,
        crop=crop,
        margin=margin,
        size=size,
        file_type=file_type,
        each_instance=each_instance,
    )
    output_directory = out if isinstance(out, OutputDirectory) else OutputDirectory(out)
    options.validate_for_formats(formats)
    with output_directory.lock(create=False):
        restore_corrections(output_directory)
        loader = _SampleLoader(output_directory, options)
        transaction = OutputTransaction(output_directory)
        _invalidate_exports_of_edited_masks(transaction, loader.manifest)
        paths = []
        for format_name in dict.fromkeys(formats):
            if format_name in TRAINING_FORMATS:
                samples = loader.iter_training_samples(format_name, transaction)
            else:
                samples = loader.iter_samples()
            paths.append(write_export(transaction, format_name, samples, matting, options))
            transaction.commit()
        return paths


class _SampleLoader:
    """Loads the images of an output directory that pass the export's filters."""

    def __init__(self, output_directory: OutputDirectory, options: ExportOptions) -> None:
        self.manifest = Manifest.load(output_directory.path)
        self._directory = output_directory
        self._options = options
        self._source_reader = SourceImageReader(self.manifest, output_directory.path)
        self._sample_cache: dict[str, ExportSample] = {}
        self._images = [image for image in self.manifest.photos if image.mask]
        groups = {image.group for image in self.manifest.photos}
        self._class_names = separate_shared_class_ids(
            {group: self.manifest.get_class_names(group) for group in groups}
        )
        if not any(map(self._is_selected, self._images)):
            raise CosegmentError(
                f"{output_directory.path}: no image matches {self._format_filters()}. Nothing was exported."
            )

    def iter_samples(self) -> Iterator[ExportSample]:
        """Return an iterator with one sample for each selected image."""
        return map_in_threads(self._load_sample, filter(self._is_selected, self._images))

    def iter_training_samples(
        self, format_name: str, transaction: OutputTransaction
    ) -> Iterator[ExportSample]:
        """Assign image IDs and splits, and return an iterator over the samples of a training dataset."""
        registry = ImageRegistry(transaction)
        images_by_name = self._group_training_images({entry.name for entry in registry.images})
        names = [image.name for image in self._images if image.name in images_by_name]
        if not names:
            raise CosegmentError(
                f"{self._directory.path}: no image matches {self._format_filters()} in all of its groups."
            )

        def load_merged_sample(name: str) -> ExportSample:
            return _merge_samples([self._load_sample(image) for image in images_by_name[name]])

        default_fraction = DEFAULT_VALIDATION_FRACTION if format_name == "yolo" else None
        image_ids, splits = assign_ids_and_splits(
            registry,
            self.manifest,
            {name: images_by_name[name][0] for name in names},
            self._source_reader,
            self._options.split or default_fraction,
        )
        if splits:
            self._check_splits_not_empty(names, splits)
        registry.save()
        return (
            replace(sample, image_id=image_ids[sample.name], split_name=splits.get(sample.name, ""))
            for sample in map_in_threads(load_merged_sample, names)
        )

    def _group_training_images(self, exported_names: set[str]) -> dict[str, list[ImageResult]]:
        """Return the images that make up each training sample, by the sample's name.

        An image that occurs in several groups becomes one sample with all of its classes, or is omitted if
        any occurrence fails the filters. One of `exported_names` is preferred as its name.
        """
        images_by_name = {}
        for duplicates in groupby(lambda image: image.picture, self._images).values():
            has_distinct_groups = len({image.group for image in duplicates}) == len(duplicates)
            candidates = [duplicates] if has_distinct_groups else [[image] for image in duplicates]
            for images in candidates:
                if all(map(self._is_selected, images)):
                    ordered = sorted(images, key=lambda image: image.name not in exported_names)
                    images_by_name[ordered[0].name] = ordered
        return images_by_name

    def _check_splits_not_empty(self, names: Sequence[str], splits: Mapping[str, str]) -> None:
        """Raise CosegmentError if a requested split has no image. Only warn for YOLO's default split."""
        for split_name in set(SPLIT_NAMES) - {splits[name] for name in names}:
            message = f"no image is left for {split_name}. Export more images, or choose another fraction."
            if self._options.split:
                raise CosegmentError(f"{format_option('split', self._options.split)}: {message}")
            logger.warning("In the YOLO dataset, %s", message)

    def _is_selected(self, image: ImageResult) -> bool:
        """Return whether `image` passes the filters `min_confidence` and `accepted`."""
        if image.confidence < (self._options.min_confidence or 0):
            return False
        return not self._options.accepted or get_review_status(image, self._directory.path) == "accepted"

    def _format_filters(self) -> str:
        """Format the active filters for an error message."""
        filters = {"accepted": self._options.accepted, "min_confidence": self._options.min_confidence}
        return " and ".join(format_option(name, value) for name, value in filters.items() if value)

    def _load_sample(self, image: ImageResult) -> ExportSample:
        """Return the sample of `image`. Its files are decoded once for all formats."""
        if image.name not in self._sample_cache:
            self._sample_cache[image.name] = self._read_sample(image)
        return self._sample_cache[image.name]

    def _read_mask(self, image: ImageResult) -> np.ndarray:
        """Read the boolean mask of `image`. An edited mask is scaled to the size of the image."""
        mask = self._directory.read_mask(image.name)
        path = self._directory.get_mask_path(image.name)
        if compute_file_digest(path) == self.manifest.sha256.get(image.name):
            return mask
        size = read_generated_size(self._directory, image.name)
        size = size or self._source_reader.decode_image(image).full_size
        return align_to_image(mask, ImageSource(image.name, np.empty(size, np.uint8)), str(path))

    def _read_sample(self, image: ImageResult) -> ExportSample:
        """Read the current mask and instances of `image`. Its pixels are loaded on demand."""
        mask = self._read_mask(image)
        instances = read_instance_files(self._directory, self.manifest, image, mask)
        encoded_mask = RunLengthArray.from_array(instances.instance_map > 0)
        class_names = self._class_names[image.group]
        listed_image = replace(image, instances=serialize_instances(instances))
        last_listed_id = max((instance["number"] for instance in image.instances), default=0)
        if len(class_names) > 1 and instances.instance_map.max() > last_listed_id:
            logger.warning(
                "%s: a binary mask does not give the class of the object that was added to it. "
                "Check it in the review.",
                self._directory.get_mask_path(image.name),
            )
        return ExportSample(
            image.name,
            encoded_mask,
            partial(self._source_reader.decode_image, image),
            image.origin,
            image.group,
            confidence=image.confidence,
            has_foreground=bool(encoded_mask.values.any()),
            review_status=get_review_status(image, self._directory.path),
            instances=extract_export_instances(
                instances.instance_map,
                listed_image.replace_shared_class_id(class_names).instances,
                class_names,
            ),
            class_names=class_names,
            category_ids=self.manifest.request.category_ids,
            intensity_loader=partial(self._source_reader.read_intensities, image),
        )


def _merge_samples(samples: Sequence[ExportSample]) -> ExportSample:
    """Combine samples of the same image into one, with the instances renumbered from 1."""
    if len(samples) == 1:
        return samples[0]
    instances = (instance for sample in samples for instance in sample.instances)
    renumbered = tuple(replace(instance, instance_id=number) for number, instance in enumerate(instances, 1))
    class_names = merge(sample.class_names for sample in samples)
    return replace(samples[0], instances=renumbered, class_names=class_names)


def _invalidate_exports_of_edited_masks(output_directory: OutputDirectory, manifest: Manifest) -> None:
    """Remove the exports that predate the last manual edit of a mask file."""
    digests = {
        image.name: compute_file_digest(output_directory.get_mask_path(image.name))
        for image in manifest.photos
        if image.mask and not output_directory.is_unmodified(get_relative_mask_path(image.name))
    }
    exported_digests = {}
    if output_directory.is_unmodified(EXPORTED_EDITS_FILE):
        exported_digests = json.loads(
            File.from_path(output_directory.path / EXPORTED_EDITS_FILE).read_bytes()
        )
    changed_names = {name for name, _ in digests.items() ^ exported_digests.items()}
    output_directory.invalidate_exports(changed_names, kept_paths=manifest.request.edited_files)
    output_directory.write_file(EXPORTED_EDITS_FILE, json.dumps(digests).encode())
