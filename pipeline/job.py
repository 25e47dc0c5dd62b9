"""The input and the result of a pipeline run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Literal, Self, TypedDict

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import Settings
from cosegment.pipeline.annotation import NO_ANNOTATION, ImageAnnotation
from cosegment.pipeline.migrations import migrate_entry, migrate_job
from cosegment.pipeline.request import RunRequest
from cosegment.storage.images.limits import MAX_CLASS_ID
from cosegment.storage.store.serialization import SerializedRecord
from cosegment.tasks.supervision.annotations import AnnotationType

DeviceOption = Literal["auto", "cpu", "gpu"]  # Not a `type` alias, because `get_args` inspects it.
InstanceInfo = TypedDict("InstanceInfo", {"number": int, "class": int, "confidence": float})
# A class's cross-validated IoU in percent (None without two masks that contain it), the number of masks that
# contain it, and whether the pixel classifier was chosen.
ClassValidation = TypedDict(
    "ClassValidation",
    {"group": str, "class": int, "iou": float | None, "masks": int, "pixel_classifier": bool},
)

# By content key or working image key: class ID, and row and column as fractions of the image's size.
type ClassAnchors = dict[str, tuple[tuple[int, float, float], ...]]


@stored_type("Entry", migrate=migrate_entry)
class JobEntry:
    """One image of a job.

    Attributes
    ----------
    name : str
        Path of the mask under masks/, without ".png".
    group : str
        Images of the same group are segmented together.
    source_path : str
        Path or URL, for messages and exports. Empty for an array.
    content_key : str
        Store key of the image file's bytes, or of its pixels.
    is_stored : bool
        Whether the store holds the content. Otherwise it is read from `source_path`.
    skip_reason : str or None
        Why the file could not be opened.
    annotation : ImageAnnotation
        The annotation that the run uses, with any correction applied.
    input_annotation : ImageAnnotation
        The annotation before any correction.
    """

    name: str = stored_as("name")
    group: str = stored_as("group")
    source_path: str = stored_as("origin")
    content_key: str = stored_as("photo")
    is_stored: bool = stored_as("stored", default=False)
    skip_reason: str | None = stored_as("skipped", default=None)
    annotation: ImageAnnotation = stored_as("annotation", default=NO_ANNOTATION)
    input_annotation: ImageAnnotation = stored_as("input_annotation", default=NO_ANNOTATION)

    @property
    def has_corrected_seeds(self) -> bool:
        """Whether a correction changed the seeds of the input annotation."""
        return self.annotation.seeds != self.input_annotation.seeds


@stored_type("Job", migrate=migrate_job)
class Job:
    """The complete input of a run. It refers to pixels by key, so it stays small.

    Attributes
    ----------
    entries : tuple of JobEntry
        The images.
    preset : str
        Name of the preset that `settings` derive from.
    settings : Settings
        Parameters of the method.
    store_url : str
        URL as the user entered it. It may contain credentials, so it is never logged or stored.
    device : {"auto", "cpu", "gpu"}
        Device for the stages that support a GPU.
    is_video : bool
        Whether the entries are consecutive frames.
    weights_directory : str or None
        Directory with the backbone's files, which replaces the download.
    request : RunRequest
        The paths and options that the run was started with.
    frame_times : tuple of float
        Timestamp of each video frame, in seconds.
    model_keys, model_file_keys : dict of str to str
        For inference, the keys of each group's model and of its complete model file.
    class_ids : dict
        For each group, the ID of each class name.
    discover_classes : bool
        Whether classes are found by clustering, because no annotation defines them.
    class_identities : dict of str to int
        The class ID for each identity of an output directory or a model. See `get_primary_identities`.
    class_anchors : dict
        Points whose class an earlier run determined. Each cluster takes the ID of its anchors.
    has_tentative_identities : bool
        Whether `class_identities` have yet to be checked against the clusters.
    """

    entries: tuple[JobEntry, ...] = stored_as("entries")
    preset: str = stored_as("preset")
    settings: Settings = stored_as("settings")
    store_url: str = stored_as("store", repr=False)
    device: DeviceOption = stored_as("device", default="auto")
    is_video: bool = stored_as("clip", default=False)
    weights_directory: str | None = stored_as("weights", default=None)
    request: RunRequest = stored_as("request", default_factory=RunRequest)
    frame_times: tuple[float, ...] = stored_as("times", default=())
    model_keys: dict[str, str] = stored_as("models", default_factory=dict, added_in="0.2.0")
    model_file_keys: dict[str, str] = stored_as("model_files", default_factory=dict, added_in="0.2.0")
    class_ids: dict[str, dict[str, int]] = stored_as("classes", default_factory=dict, added_in="0.2.0")
    discover_classes: bool = stored_as("discover", default=False, added_in="0.2.0")
    class_identities: dict[str, int] = stored_as("identities", default_factory=dict, added_in="0.2.0")
    class_anchors: ClassAnchors = stored_as("anchors", default_factory=dict, added_in="0.2.0")
    has_tentative_identities: bool = stored_as("tentative", default=False, added_in="0.2.0")

    @property
    def discovered_class_ids(self) -> list[int]:
        """The IDs of the clusters. Empty if annotations, a model or the groups define the classes."""
        group, class_ids = next(iter(self.class_ids.items()), ("", {}))
        is_group_class = bool(group) and len(class_ids) == 1
        return sorted(class_ids.values()) if self.discover_classes and not is_group_class else []

    def compute_class_seed(self) -> str:
        """Return a digest of everything that determines which class has which ID. Corrections do not."""
        images = sorted(
            (entry.group, entry.content_key, entry.input_annotation.keys)
            for entry in self.entries
            if not entry.skip_reason
        )
        class_ids = sorted((group, sorted(ids.items())) for group, ids in self.class_ids.items())
        parameters = (self.settings, self.discover_classes, self.is_video, sorted(self.model_keys.items()))
        return SerializedRecord((images, class_ids, self.class_anchors, parameters)).compute_digest()

    def get_class_names(self, group: str) -> dict[int, str]:
        """Return the class names of `group` by ascending ID.

        Jobs of the first release list no classes, and have one class for each group.
        """
        if group not in self.class_ids:
            return get_default_class_names(group, (entry.group for entry in self.entries))
        classes = sorted(self.class_ids[group].items(), key=itemgetter(1))
        return {class_id: name for name, class_id in classes}

    def get_streamed_groups(self) -> set[str]:
        """Return the groups that have more images than `settings.references`.

        Video is never streamed because frames depend on each other, and the "strokes" pixel stage
        fits no model to stream with.
        """
        if self.is_video or self.settings.random_walker.pixel_stage == "strokes":
            return set()
        image_counts = Counter(entry.group for entry in self.entries)
        return {group for group, count in image_counts.items() if count > self.settings.references}


def separate_shared_class_ids(names_by_group: Mapping[str, Mapping[int, str]]) -> dict[str, dict[int, str]]:
    """Give each class an ID of its own, for use outside the class maps.

    Class maps have 8 bits, so the single-class groups beyond `MAX_CLASS_ID` all have that value in them.
    Their own IDs continue from it, in order of name.
    """
    shared_names = sorted({names[MAX_CLASS_ID] for names in names_by_group.values() if MAX_CLASS_ID in names})
    group_class_ids = {name: class_id for class_id, name in enumerate(shared_names, MAX_CLASS_ID)}
    return {
        group: {
            group_class_ids[name] if class_id == MAX_CLASS_ID else class_id: name
            for class_id, name in names.items()
        }
        for group, names in names_by_group.items()
    }


def get_primary_identities(class_identities: Mapping[str, int]) -> dict[int, str]:
    """Return each class's own identity by ID, for the classes of multiclass groups.

    That is the first one with its ID. Any others belong to earlier classes that have been merged into it.
    """
    return {
        class_id: identity for identity, class_id in reversed(list(class_identities.items())) if class_id > 0
    }


def get_default_class_names(group: str, groups: Iterable[str]) -> dict[int, str]:
    """Return the single class of `group`, whose ID is its 1-based rank among the sorted `groups`."""
    class_id = min(1 + sorted(set(groups)).index(group), MAX_CLASS_ID)
    return {class_id: group or "object"}


@stored_type("PhotoOutcome")
class ImageResult:
    """The result for one job entry. The field names are those of run.json.

    Attributes
    ----------
    name, origin, group : str
        The entry's name, source path and group.
    skipped : str or None
        Why the image has no mask.
    mask, picture : str or None
        Keys of the `MaskRecord` and of the `WorkingImage`.
    label : str or None
        Annotation type.
    area : float
        Foreground fraction of the image.
    confidence : float
        Confidence in the mask, from 0 to 1.
    found : bool
        Whether the mask has any foreground.
    suggestion : int or None
        Rank for annotating next, where 0 is the most useful. None if annotated.
    instances : tuple of dict
        ID, class and confidence of each instance.
    preview : str or None
        For a streamed image, the key of the JPEG that is stored instead of the working image.
    pixel_count : int
        Number of pixels of the original. 0 for a streamed or skipped image.
    """

    name: str = stored_as("name")
    origin: str = stored_as("origin")
    group: str = stored_as("group")
    skipped: str | None = stored_as("skipped", default=None)
    mask: str | None = stored_as("mask", default=None)
    picture: str | None = stored_as("picture", default=None)
    label: AnnotationType | None = stored_as("label", default=None)
    area: float = stored_as("area", default=0.0)
    confidence: float = stored_as("confidence", default=0.0)
    found: bool = stored_as("found", default=False)
    suggestion: int | None = stored_as("suggestion", default=None)
    instances: tuple[InstanceInfo, ...] = stored_as("instances", default=(), added_in="0.2.0")
    preview: str | None = stored_as("preview", default=None, added_in="0.2.0")
    pixel_count: int = stored_as("pixel_count", default=0, added_in="0.2.0")

    @property
    def display_key(self) -> str:
        """The key for `records.load_display_image`. Empty for a skipped image."""
        return self.preview or self.picture or ""

    def replace_shared_class_id(self, group_class_ids: Iterable[int]) -> Self:
        """Return a copy whose instances have their group's ID from `separate_shared_class_ids`."""
        class_id = max(group_class_ids, default=0)
        return self.replace_class_id(class_id) if class_id > MAX_CLASS_ID else self

    def replace_class_id(self, class_id: int) -> Self:
        """Return a copy in which every instance has `class_id`."""
        return replace(self, instances=tuple({**instance, "class": class_id} for instance in self.instances))


@stored_type("Fitted")
class ModelRecord:
    """The location of a group's fitted model in the store.

    Attributes
    ----------
    shard_keys : tuple of str
        Keys of the records that together hold the model's arrays.
    entry_indices : tuple of tuple of int
        For each image of the model, the indices of the job entries with that content.
    weights_digest : str or None
        SHA-256 of the backbone's weights.
    """

    shard_keys: tuple[str, ...] = stored_as("parts")
    entry_indices: tuple[tuple[int, ...], ...] = stored_as("entries")
    weights_digest: str | None = stored_as("weights")


@stored_type("Outcome")
class JobResult:
    """The result of a run.

    Attributes
    ----------
    run_id : str
        ID of the run in the store.
    images : tuple of ImageResult
        One result for each job entry.
    stage_seconds : dict
        Time by stage, summed over tasks.
    reused_task_counts : dict
        Number of tasks, by stage, whose record was already in the store.
    walk_metrics : dict
        By group, the random walker energy and its lower bound, if there is one.
    stage_devices : dict
        Names of the devices that computed each stage.
    gpu_fallback_reason : str or None
        Why CPUs did the work of a GPU that was present or was lost.
    models : dict
        Fitted model by group.
    mixed_groups : tuple of str
        Groups whose images evidently have no object class in common.
    groups_without_object : tuple of str
        Groups whose masks are empty because no object is salient.
    validation : tuple of dict
        The cross-validation of each class, in the groups with at least two masks.
    """

    run_id: str = stored_as("run")
    images: tuple[ImageResult, ...] = stored_as("photos")
    stage_seconds: dict[str, float] = stored_as("seconds")
    reused_task_counts: dict[str, int] = stored_as("reused")
    walk_metrics: dict[str, dict[str, float]] = stored_as("walk")
    stage_devices: dict[str, tuple[str, ...]] = stored_as("devices", default_factory=dict, added_in="0.2.0")
    gpu_fallback_reason: str | None = stored_as("why_no_gpu", default=None, added_in="0.2.0")
    models: dict[str, ModelRecord] = stored_as("models", default_factory=dict, added_in="0.2.0")
    mixed_groups: tuple[str, ...] = stored_as("mixed", default=(), added_in="0.2.0")
    groups_without_object: tuple[str, ...] = stored_as("without_object", default=(), added_in="0.2.0")
    validation: tuple[ClassValidation, ...] = stored_as("validation", default=(), added_in="0.2.0")
