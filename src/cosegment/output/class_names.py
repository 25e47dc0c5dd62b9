"""User-assigned names of the classes that the option `objects` discovers.

A job keeps the default names, such as "object 3". run.json has the user's names, and the class registry
carries them to later runs with the identities of their classes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from cosegment.core.errors import CosegmentError
from cosegment.output.class_registry import ClassRegistry
from cosegment.output.discovered_classes import match_discovered_classes
from cosegment.pipeline.job import ImageResult, Job, get_primary_identities
from cosegment.storage.annotations.types import normalize_class_name
from cosegment.storage.output.directory import OutputDirectory

MAX_NAME_LENGTH = 100  # Characters in a class name.


def has_discovered_classes(job: Job) -> bool:
    """Return whether `job` has discovered classes that can be named.

    With groups it has none, since the same ID denotes a different class in each group.
    """
    return job.discover_classes and set(job.class_ids) == {""}


def replace_class_names(job: Job, class_names: Mapping[int, str]) -> Job:
    """Return `job` with its discovered classes renamed to `class_names`, or unchanged if it has none."""
    if not has_discovered_classes(job):
        return job
    return replace(job, class_ids={"": {name: class_id for class_id, name in class_names.items()}})


def validate_class_names(job: Job, requested_names: Mapping[int, str]) -> dict[int, str]:
    """Validate the names that a user has entered for the discovered classes.

    Parameters
    ----------
    job : Job
        The job with the default names.
    requested_names : mapping of int to str
        A name for each class ID. A blank name restores the default.

    Returns
    -------
    dict of int to str
        The names, with whitespace normalized.

    Raises
    ------
    CosegmentError
        If the IDs differ from the job's, or a name is too long, unprintable or a duplicate.
    """
    if not has_discovered_classes(job) or requested_names.keys() != job.get_class_names("").keys():
        raise CosegmentError("The run has no such discovered classes. Reload the page.")
    default_names = job.get_class_names("")
    class_names = {}
    used_keys = set()
    for class_id, default_name in default_names.items():
        name = " ".join(requested_names[class_id].split()) or default_name
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise CosegmentError(
                f"The name of class {class_id} must be printable, with at most {MAX_NAME_LENGTH} characters."
            )
        key = normalize_class_name(name)
        is_default_of_other_class = name != default_name and name in default_names.values()
        if key in used_keys or is_default_of_other_class:
            raise CosegmentError(
                f"Two classes cannot both be {name}. Move instances between them with Set class."
            )
        used_keys.add(key)
        class_names[class_id] = name
    return class_names


def restore_class_names(output_directory: OutputDirectory, job: Job, images: Iterable[ImageResult]) -> Job:
    """Return `job` with the final identities of its discovered classes, and with the user's names for them.

    Raises
    ------
    CosegmentError
        If `images`, the job's results, do not separate a class that the corrections use.
    """
    if not job.discover_classes:
        return job
    registry = ClassRegistry.load(output_directory.path)
    if job.has_tentative_identities:
        job = match_discovered_classes(output_directory, registry, job, images)
    if not has_discovered_classes(job):
        return job
    class_names = job.get_class_names("")
    for class_id, identity in get_primary_identities(job.class_identities).items():
        record = registry.classes.get(identity)
        used_keys = set(map(normalize_class_name, class_names.values()))
        if record and record.is_named and normalize_class_name(record.name) not in used_keys:
            class_names[class_id] = record.name
    return replace_class_names(job, class_names)
