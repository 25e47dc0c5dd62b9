"""Recognition of earlier classes among those that the option `objects` discovers."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from cosegment.core.errors import CosegmentError, format_name_list, format_option
from cosegment.output.class_registry import (
    ClassRegistry,
    derive_identity,
    format_mapping_advice,
    load_class_mapping,
    read_anchor_classes,
)
from cosegment.pipeline.job import ImageResult, Job
from cosegment.pipeline.records import load_mask_record
from cosegment.storage.annotations.types import normalize_class_name
from cosegment.storage.output.directory import OutputDirectory

logger = logging.getLogger("cosegment")

# Both are fractions of an earlier class's anchors that lie in a cluster.
MIN_RETAINED_FRACTION = 1 / 3  # The class keeps the cluster that it was given before the run, as in a split.
MIN_CONTAINED_FRACTION = 2 / 3  # The cluster contains the class. If it contains two, they have been merged.


def match_discovered_classes(
    output_directory: OutputDirectory, registry: ClassRegistry, job: Job, images: Iterable[ImageResult]
) -> Job:
    """Give each cluster of a run the identity of the earlier class whose anchors it contains, or a new one.

    Parameters
    ----------
    output_directory : OutputDirectory
        The directory that receives the run.
    registry : ClassRegistry
        Its registry.
    job : Job
        The job. Its `class_identities` are those with which its corrections were read, if any.
    images : iterable of ImageResult
        Results of the job.

    Returns
    -------
    Job
        A copy of `job` with final identities.

    Raises
    ------
    CosegmentError
        If the run used the corrections of a class that it does not separate from the others.
    """
    corrected = registry.find_corrected_identities(output_directory)
    class_mapping = load_class_mapping(output_directory.path)
    tentative_ids = job.class_identities
    votes = _count_anchor_classes(registry, job, images)
    # These identities keep their tentative class: the user has said so, or only corrections contain them.
    fixed = {
        identity
        for identity in corrected.intersection(tentative_ids)
        if registry.classes[identity].name in class_mapping or not votes[identity]
    }
    significant = corrected | {identity for identity, record in registry.classes.items() if record.is_named}

    # For each class ID, the identities that it may have, with the fraction of their anchors that it contains.
    candidates = defaultdict[int, dict[str, float]](dict)
    for identity, record in registry.classes.items():
        counts = votes[identity]
        if identity in fixed:
            candidates[tentative_ids[identity]][identity] = 1
        elif counts and (identity in corrected or record.is_discovered):
            class_id = tentative_ids.get(identity, 0)
            if counts[class_id] < MIN_RETAINED_FRACTION * counts.total():
                class_id = counts.most_common(1)[0][0]
            candidates[class_id][identity] = counts[class_id] / counts.total()

    identities: dict[str, int] = {}
    seed = job.compute_class_seed()
    for class_id in job.discovered_class_ids:
        fractions = candidates[class_id]
        ranked = sorted(
            fractions,
            key=lambda identity: (
                identity not in fixed,
                identity not in significant,
                tentative_ids.get(identity) != class_id,
                -fractions[identity],
            ),
        )
        contained = [
            identity
            for identity in ranked
            if identity in significant
            and fractions[identity] >= MIN_CONTAINED_FRACTION
            and (identity in fixed or registry.classes[identity].name not in class_mapping)
        ]
        is_merged = len({normalize_class_name(registry.classes[identity].name) for identity in contained}) > 1
        owners = (
            [identity for identity in contained if identity in fixed]
            if is_merged
            else contained or ranked[:1]
        )
        identities |= dict.fromkeys(owners or [derive_identity(seed, class_id)], class_id)

    for identity in corrected.intersection(tentative_ids):
        if identities.get(identity) != tentative_ids[identity]:
            name = registry.classes[identity].name
            raise CosegmentError(
                f"The corrections use the class {name!r}, which this run no longer separates from the "
                f"others. Increase {format_option('objects')}, or "
                + format_mapping_advice(output_directory.path, name, name)
            )
    _warn_about_lost_names(registry, identities, votes)
    return replace(job, class_identities=identities, has_tentative_identities=False)


def _count_anchor_classes(
    registry: ClassRegistry, job: Job, images: Iterable[ImageResult]
) -> defaultdict[str, Counter[int]]:
    """Count the predicted classes at each identity's anchors. A corrected image has no prediction."""
    content_keys = {entry.name: entry.content_key for entry in job.entries}
    votes = defaultdict[str, Counter[int]](Counter)
    for image in images:
        if not image.mask or image.label:
            continue
        image_keys = (content_keys[image.name], str(image.picture))
        anchors_by_identity = {
            identity: anchors
            for identity, record in registry.classes.items()
            if (anchors := record.find_anchors(image_keys)) is not None
        }
        if anchors_by_identity and (instances := load_mask_record(job.store_url, image.mask).instances):
            class_map = instances.to_class_map()
            for identity, anchors in anchors_by_identity.items():
                votes[identity].update(filter(None, read_anchor_classes(class_map, anchors)))
    return votes


def _warn_about_lost_names(
    registry: ClassRegistry, identities: Mapping[str, int], votes: Mapping[str, Counter[int]]
) -> None:
    """Log the named classes whose images are in the run, but that have no cluster."""
    names = [
        record.name
        for identity, record in registry.classes.items()
        if record.is_named and record.is_discovered and votes[identity] and identity not in identities
    ]
    if names:
        logger.warning(
            "This run has no separate class for %s. A run that has one, with a larger %s, restores the name.",
            format_name_list(names),
            format_option("objects"),
        )
