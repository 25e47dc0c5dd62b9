"""Writing of a run's model.zarr, and loading of it for inference."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from toolz import merge

from cosegment.core.errors import CosegmentError, format_option
from cosegment.core.schema import SchemaError
from cosegment.core.settings import Settings, build_settings, flatten_settings, migrate_settings
from cosegment.pipeline.job import Job, JobResult, ModelRecord, get_primary_identities
from cosegment.storage.filesystem.files import PathLike
from cosegment.storage.filesystem.retry import map_requests
from cosegment.storage.models.model_zarr import (
    MODEL_DIRECTORY,
    SerializedModel,
    concatenate_padded,
    read_models,
    write_models,
)
from cosegment.storage.output.directory import MASKS_DIRECTORY, OutputDirectory
from cosegment.storage.store.store import Store


def write_job_model(output_directory: OutputDirectory, job: Job, job_result: JobResult) -> None:
    """Write model.zarr: the model that `job` fitted, or a copy of the model that it applied."""
    store = Store(job.store_url)
    fitted_models = {
        group: _assemble_model(job, group, record, store) for group, record in job_result.models.items()
    }
    applied_models = {group: store.load(key) for group, key in job.model_file_keys.items()}
    write_models(output_directory, fitted_models | applied_models)


def _assemble_model(job: Job, group: str, record: ModelRecord, store: Store) -> SerializedModel:
    """Concatenate the stored shards of a group's model, and add the attributes of the job."""
    # For each image of the model, the names of all its duplicates in the job.
    name_lists = [[job.entries[index].name for index in indices] for indices in record.entry_indices]
    attributes: dict[str, Any] = {
        "preset": job.preset,
        "settings": flatten_settings(job.settings),
        "weights": record.weights_digest,
        "channels": list(job.request.channels) or None,
        "classes": {str(class_id): name for class_id, name in job.get_class_names(group).items()},
        "identities": {
            identity: class_id
            for class_id, identity in sorted(get_primary_identities(job.class_identities).items())
            if class_id in job.get_class_names(group)
        },
        "same_as": {duplicate: original for original, *duplicates in name_lists for duplicate in duplicates},
    }
    if job.request.merge_classes:
        attributes["merge_classes"] = {
            name: list(sources) for name, sources in job.request.merge_classes.items()
        }
    if job.request.category_ids:
        attributes["category_ids"] = job.request.category_ids
    shard_arrays: dict[str, list[np.ndarray]] = defaultdict(list)
    for shard in map_requests(store.url, store.load, record.shard_keys, is_cpu_bound=True):
        attributes |= shard.attributes
        for name, array in shard.arrays.items():
            shard_arrays[name].append(array)
    image_names = tuple(names[0] for names in name_lists)
    arrays = {name: concatenate_padded(chunks) for name, chunks in shard_arrays.items()}
    return SerializedModel(image_names, arrays, attributes)


def _contains_run_of_model(output_path: Path, model_path: Path) -> bool:
    """Return whether `output_path` holds the masks of the run that wrote `model_path`."""
    contains_model = model_path == output_path or model_path.is_relative_to(output_path / MODEL_DIRECTORY)
    return contains_model and (output_path / MASKS_DIRECTORY).exists()


@dataclass(frozen=True)
class SavedModel:
    """A model.zarr that has been loaded for inference.

    Attributes
    ----------
    path : Path
        The model.zarr, or the output directory that contains it.
    groups : dict of str to SerializedModel
        The model of each group. All have the same settings.
    """

    path: Path
    groups: dict[str, SerializedModel]

    @classmethod
    def from_path(cls, model_path: PathLike, output_directory: OutputDirectory | None) -> Self:
        """Load a local model. Raise CosegmentError if writing `output_directory` would replace its run."""
        if "://" in os.fspath(model_path):
            raise CosegmentError("A model must be a local path, not a URL.")
        path = Path(model_path).expanduser()
        if output_directory and _contains_run_of_model(output_directory.path.resolve(), path.resolve()):
            raise CosegmentError(
                f"{output_directory.path} holds the run that fitted this model, whose masks would be lost. "
                "Choose another output directory."
            )
        return cls(path, read_models(path))

    @property
    def attributes(self) -> dict[str, Any]:
        """Attributes of the first group, for the values that all groups have in common."""
        return next(iter(self.groups.values())).attributes

    @property
    def is_grouped(self) -> bool:
        """Whether the model was fitted with `groups`."""
        return set(self.groups) != {""}

    def resolve_settings(self, overrides: Mapping[str, object]) -> Settings:
        """Return the model's settings with `overrides`, and without coupling between the new images."""
        stored_settings = migrate_settings(self.attributes["settings"])
        if mismatched_names := stored_settings.keys() ^ flatten_settings(Settings()).keys():
            raise CosegmentError(
                f"{self.path} is corrupt (the setting {min(mismatched_names)!r} is missing or unknown). "
                "Run again to restore it."
            )
        try:
            build_settings("balanced", stored_settings)
        except ValueError as error:
            raise CosegmentError(f"{self.path} is corrupt. {error} Run again to restore it.") from None
        return build_settings("balanced", stored_settings | {"histogram": "none"} | dict(overrides))

    def validate_groups(self, groups: Iterable[str]) -> None:
        """Raise CosegmentError if the model is grouped and lacks one of `groups`."""
        if self.is_grouped and (unknown_groups := set(groups) - set(self.groups)):
            raise CosegmentError(
                f"{self.path} has models for the groups {', '.join(filter(None, self.groups))}, "
                f"and none for {min(unknown_groups) or 'ungrouped images'}. Sort the images into the same "
                "subdirectories, or pass the path of one group within model.zarr."
            )

    def attach_to_job(self, job: Job, overrides: Mapping[str, object]) -> Job:
        """Save the model in a job's store, and turn the job into an inference job.

        Parameters
        ----------
        job : Job
            The job with the new images.
        overrides : mapping
            Overrides of the model's settings.

        Returns
        -------
        Job
            A copy of `job` with the model's settings, classes and store keys.

        Raises
        ------
        CosegmentError
            If the model is corrupt, or was fitted with other backbone weights.
        """
        from cosegment.pipeline.graph.builder import resolve_backbone_weights
        from cosegment.pipeline.stages.model_serialization import deserialize_model

        job = replace(job, preset=self.attributes["preset"], settings=self.resolve_settings(overrides))
        weights = resolve_backbone_weights(job)
        if weights and weights.digest != self.attributes["weights"]:
            raise CosegmentError(
                f"{self.path} was fitted with other weights. Set {format_option('weights')} to their path."
            )
        store = Store(job.store_url)
        try:
            keys = {
                group: store.save_by_content(deserialize_model(model)).key
                for group, model in self.groups.items()
            }
        except SchemaError as error:
            raise CosegmentError(f"{self.path} is corrupt ({error}). Run again to restore it.") from None
        merges = {name: tuple(sources) for name, sources in self.attributes.get("merge_classes", {}).items()}
        request = replace(
            job.request, merge_classes=merges, category_ids=self.attributes.get("category_ids", {})
        )
        return replace(
            job,
            request=request,
            class_ids={group: self._get_class_ids(group) for group in {entry.group for entry in job.entries}},
            class_identities=merge(
                self._get_attributes(entry.group).get("identities", {}) for entry in job.entries
            ),
            model_keys={entry.group: keys[entry.group if self.is_grouped else ""] for entry in job.entries},
            model_file_keys={group: store.save_by_content(model).key for group, model in self.groups.items()},
        )

    def _get_attributes(self, group: str) -> dict[str, Any]:
        """Return the attributes of the model that applies to `group`."""
        return self.groups[group if self.is_grouped else ""].attributes

    def _get_class_ids(self, group: str) -> dict[str, int]:
        """Return the class IDs, by name, of the model that applies to `group`."""
        class_names = self._get_attributes(group)["classes"]
        return {name: int(class_id) for class_id, name in class_names.items()}
