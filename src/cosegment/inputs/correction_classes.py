"""Translation of the classes in a correction file to the class IDs of a job."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cosegment.core.errors import CosegmentError, format_name_list, format_option
from cosegment.inputs.class_observation import get_ids_by_name
from cosegment.output.class_registry import (
    BACKGROUND_NAME,
    SOLE_CLASS_ID,
    find_class_id,
    format_mapping_advice,
    load_cached_registry,
    load_class_mapping,
)
from cosegment.output.manifest import Manifest
from cosegment.pipeline.job import Job
from cosegment.storage.annotations.class_selector import ClassSelector
from cosegment.storage.output.directory import MANIFEST_FILE, compute_file_digest


def translate_class_map(
    class_map: np.ndarray,
    embedded_names: Mapping[int, str],
    path: Path,
    job: Job,
    group: str,
    output_path: Path,
) -> np.ndarray:
    """Replace the values of a correction's class map with the IDs that their classes have in a job.

    Parameters
    ----------
    class_map : ndarray of shape (H, W), uint8
        Class map in the correction.
    embedded_names : mapping of int to str
        The class names that it embeds.
    path : Path
        The correction file.
    job : Job
        The job, with its `class_identities`.
    group : str
        Group of the corrected image.
    output_path : Path
        The output directory.

    Returns
    -------
    ndarray of shape (H, W), uint8

    Raises
    ------
    CosegmentError
        If a class with pixels has no certain match, and the user's mapping file has none either.
    """
    registry = load_cached_registry(output_path)
    identities = registry.corrections.get(compute_file_digest(path), {})
    class_names = job.get_class_names(group)
    ids_by_name = {name: class_id for class_id, name in class_names.items()}
    selector = ClassSelector.from_label(job.request.label)
    sole_id = min(class_names) if len(class_names) == 1 else None
    if sole_id and selector.text:
        ids_by_name[selector.text] = sole_id

    def match_name(name: str) -> int | None:
        class_id = find_class_id(name, ids_by_name)
        if class_id is None and job.discover_classes:  # The job has only the default names.
            user_ids = {
                registry.classes[identity].name: class_id
                for identity, class_id in job.class_identities.items()
                if identity in registry.classes
            }
            return find_class_id(name, user_ids | _load_ids_by_name(job, output_path))
        return class_id

    def match_class(name: str) -> int | None:
        class_id = job.class_identities.get(identities[name]) if name in identities else match_name(name)
        if class_id == SOLE_CLASS_ID:
            return sole_id
        return class_id if class_id in class_names else None

    lookup = np.zeros(256, np.uint8)
    for value in embedded_names.keys() & np.unique(class_map).tolist():
        embedded_name = embedded_names[value]
        name = (
            registry.classes[identities[embedded_name]].name if embedded_name in identities else embedded_name
        )
        class_id = match_class(embedded_name)
        if class_id is None and (target_name := load_class_mapping(output_path).get(name)):
            class_id = match_name(target_name) or (0 if target_name == BACKGROUND_NAME else None)
        elif class_id is None and sole_id:
            if selector.selects_all or (not selector.text and class_names[sole_id] in (group, "object")):
                class_id = sole_id  # The run does not distinguish classes.
            elif selector.text and _is_selected_class_known(job, embedded_names, ids_by_name):
                class_id = 0
        if class_id is None:
            advice = (
                f"Increase {format_option('objects')}, or"
                if job.discover_classes
                else "Restore the class, or"
            )
            raise CosegmentError(
                f"{path} has pixels of the class {name!r}, which has no certain match among this "
                f"run's classes ({format_name_list(list(class_names.values()))}). {advice} "
                + format_mapping_advice(output_path, name, next(iter(class_names.values())))
            )
        lookup[value] = class_id
    return lookup[class_map]


def _is_selected_class_known(
    job: Job, embedded_names: Mapping[int, str], ids_by_name: Mapping[str, int]
) -> bool:
    """Return whether the class that `label` selects is an earlier one, so that the others are deselected."""
    has_identity = SOLE_CLASS_ID in job.class_identities.values()
    return has_identity or any(find_class_id(name, ids_by_name) for name in embedded_names.values())


def _load_ids_by_name(job: Job, output_path: Path) -> dict[str, int]:
    """Return the class IDs by the names in run.json, if that describes the classes of `job`."""
    manifest = Manifest.load(output_path) if (output_path / MANIFEST_FILE).exists() else None
    if manifest and manifest.get_class_identities() == job.class_identities:
        return get_ids_by_name(manifest)
    return {}
