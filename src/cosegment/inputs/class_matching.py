"""Matching of the classes that an output directory has seen to the classes of a job."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cosegment.core.errors import CosegmentError
from cosegment.inputs.class_observation import (
    bind_correction_classes,
    load_annotated_class_map,
    register_anchors,
    register_classes,
)
from cosegment.output.class_registry import (
    SOLE_CLASS_ID,
    ClassRegistry,
    derive_identity,
    find_class_id,
    load_class_mapping,
    read_anchor_classes,
)
from cosegment.output.discovered_classes import match_discovered_classes
from cosegment.output.manifest import Manifest, get_library_versions
from cosegment.output.writer import try_load_manifest
from cosegment.pipeline.job import ClassAnchors, ImageResult, Job, get_primary_identities
from cosegment.storage.output.directory import OutputDirectory

MIN_RENAMED_FRACTION = 0.75  # Of a class's anchors that must have one other name, for that to be a renaming.


def assign_class_identities(
    job: Job, output_directory: OutputDirectory, images: Sequence[ImageResult] | None = None
) -> Job:
    """Map the identities of an output directory's classes to the classes of a job.

    An identity without a certain match is left out. That is an error only if a correction uses it.

    Parameters
    ----------
    job : Job
        The job that is about to replace the directory's run.
    output_directory : OutputDirectory
        The directory. The caller holds its lock.
    images : sequence of ImageResult, optional
        The results of `job`, if it has finished.

    Returns
    -------
    Job
        A copy of `job` with `class_identities`. If it has yet to discover its classes, they are tentative,
        and `class_anchors` make each cluster take the ID of its identity.
    """
    output_path = output_directory.path
    registry = ClassRegistry.load(output_path)
    manifest = try_load_manifest(output_directory)
    previous_job = None
    previous_identities = manifest.get_class_identities() if manifest else {}
    if manifest and previous_identities:
        register_classes(registry, manifest)
        with suppress(CosegmentError):
            previous_job = manifest.load_job(output_path)
    bind_correction_classes(registry, manifest, output_path)

    if previous_job and images is None:
        job = replace(job, class_anchors=previous_job.class_anchors)
    is_unchanged = previous_job is not None and previous_job.compute_class_seed() == job.compute_class_seed()
    # The same task keys give the same clusters. Other versions or devices may number them differently.
    is_reproducible = is_unchanged and manifest is not None and _has_same_environment(manifest, job)
    if manifest and previous_identities and not is_reproducible:
        register_anchors(registry, manifest, previous_job, output_path)
    _prune_classes(registry, previous_identities)
    registry.save(output_directory)

    is_discovering = bool(job.discovered_class_ids)
    if is_unchanged:
        identities = previous_identities
    elif not is_discovering:
        identities = _match_defined_classes(registry, job, previous_identities, previous_job, output_path)
    elif images is None:
        identities = _reserve_class_ids(registry, job, previous_identities, output_directory)
    else:
        return match_discovered_classes(output_directory, registry, replace(job, class_identities={}), images)
    if images is None and not is_reproducible:
        job = replace(job, class_anchors=_collect_anchors(registry, identities) if is_discovering else {})
    return replace(
        job, class_identities=identities, has_tentative_identities=is_discovering and not is_unchanged
    )


def _has_same_environment(manifest: Manifest, job: Job) -> bool:
    """Return whether the run of `manifest` had this release's libraries, and the device of `job`."""
    has_same_versions = bool(manifest.class_identities) and manifest.versions == get_library_versions()
    return has_same_versions and manifest.device == job.device


def _prune_classes(registry: ClassRegistry, current_identities: dict[str, int]) -> None:
    """Forget the classes that no correction, no user-assigned name and no current class refers to."""
    used_identities = set(current_identities).union(
        *(names.values() for names in registry.corrections.values())
    )
    registry.classes = {
        identity: record
        for identity, record in registry.classes.items()
        if identity in used_identities or (record.is_named and record.is_discovered)
    }


def _reserve_class_ids(
    registry: ClassRegistry, job: Job, previous_identities: dict[str, int], output_directory: OutputDirectory
) -> dict[str, int]:
    """Give earlier classes the IDs of the clusters that `job` will discover, keeping IDs where possible."""
    if len(job.discovered_class_ids) == 1:
        return {}  # The pixels of any correction belong to the only class.
    corrected = registry.find_corrected_identities(output_directory)
    class_mapping = load_class_mapping(output_directory.path)
    candidates = [
        identity
        for identity, record in registry.classes.items()
        if (identity in corrected or record.is_discovered)
        and class_mapping.get(record.name, record.name) == record.name
    ]
    candidates.sort(
        key=lambda identity: (
            identity not in corrected,
            identity not in previous_identities,
            not registry.classes[identity].is_named,
        )
    )
    # Identities that shared a class, or that have the same name, continue to share one.
    sharing_groups = defaultdict[object, list[str]](list)
    primary_identities = get_primary_identities(previous_identities)
    for identity in candidates:
        primary = primary_identities.get(previous_identities.get(identity, 0), identity)
        record = registry.classes[primary]
        sharing_groups[record.name if record.is_named else (primary,)].append(identity)

    unused_ids = list(job.discovered_class_ids)
    groups = list(sharing_groups.values())[: len(unused_ids)]
    identities: dict[str, int] = {}
    for keeps_id in True, False:
        for group in groups:
            previous_id = registry.classes[group[0]].class_id
            if group[0] not in identities and (previous_id in unused_ids or not keeps_id):
                class_id = previous_id if keeps_id else unused_ids[0]
                unused_ids.remove(class_id)
                identities |= dict.fromkeys(group, class_id)
    return identities


def _collect_anchors(registry: ClassRegistry, identities: dict[str, int]) -> ClassAnchors:
    """Return the anchors of the classes in `identities`, with their class IDs."""
    anchors: ClassAnchors = {}
    for class_id, identity in get_primary_identities(identities).items():
        for image_key, points in registry.classes[identity].anchors.items():
            anchors[image_key] = anchors.get(image_key, ()) + tuple((class_id, *point) for point in points)
    return anchors


def _match_defined_classes(
    registry: ClassRegistry,
    job: Job,
    previous_identities: dict[str, int],
    previous_job: Job | None,
    output_path: Path,
) -> dict[str, int]:
    """Match earlier classes to those of the job's annotations or model, by name and by their anchors."""
    names_by_group = [job.get_class_names(group) for group in {entry.group for entry in job.entries}]
    multiclass_ids = {
        name: class_id for names in names_by_group if len(names) > 1 for class_id, name in names.items()
    }
    sole_names = [name for names in names_by_group if len(names) == 1 for name in names.values()]
    ids_by_name = dict.fromkeys(sole_names, SOLE_CLASS_ID) | multiclass_ids
    identities = dict(job.class_identities) if job.model_keys else {}
    if (
        previous_job
        and job.model_keys
        and set(job.model_keys.values()) == set(previous_job.model_keys.values())
    ):
        identities |= previous_identities

    votes = _count_anchor_classes(registry, job)
    class_mapping = load_class_mapping(output_path)
    records = sorted(registry.classes.items(), key=lambda item: item[0] not in previous_identities)
    renamed = defaultdict[int, list[str]](list)
    for identity, record in records:
        is_replaced = identity not in previous_identities and record.name in class_mapping
        if identity in identities or is_replaced:
            continue
        counts = votes[identity]
        voted_id = next(
            (key for key, count in counts.items() if count >= MIN_RENAMED_FRACTION * counts.total()), 0
        )
        named_id = find_class_id(record.name, ids_by_name) if record.is_named else None
        if named_id is None and voted_id:
            renamed[voted_id].append(identity)
        elif named_id and (counts[named_id] or not voted_id):  # Otherwise the name and the anchors disagree.
            identities[identity] = named_id

    seed = job.compute_class_seed()
    for class_id in sorted({*multiclass_ids.values(), SOLE_CLASS_ID} - set(identities.values())):
        # A class that merges several earlier ones, like any new class, has an identity of its own.
        if class_id != SOLE_CLASS_ID and len(renamed[class_id]) != 1:
            identities[derive_identity(seed, class_id)] = class_id
        identities |= dict.fromkeys(renamed[class_id], class_id)
    return identities


def _count_anchor_classes(registry: ClassRegistry, job: Job) -> defaultdict[str, Counter[int]]:
    """Count the annotated classes at each identity's anchors. The background is 0."""
    votes = defaultdict[str, Counter[int]](Counter)
    for entry in job.entries:
        if not entry.input_annotation.type:
            continue
        anchors_by_identity = {
            identity: anchors
            for identity, record in registry.classes.items()
            if (anchors := record.find_anchors([entry.content_key]))
        }
        if anchors_by_identity:
            class_map = load_annotated_class_map(entry, len(job.get_class_names(entry.group)) == 1)
            for identity, anchors in anchors_by_identity.items():
                votes[identity].update(read_anchor_classes(class_map, anchors))
    return votes
