"""The manifest run.json: the inputs, settings and results of a run."""

import json
import platform
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Self

from toolz import dissoc

from cosegment.core.errors import CosegmentError
from cosegment.core.schema import from_json_fields, get_stored_fields, stored_as, stored_type
from cosegment.core.settings import flatten_settings
from cosegment.output.class_registry import derive_identity
from cosegment.output.relocation import Relocation, relocate_run
from cosegment.pipeline.job import (
    ClassValidation,
    ImageResult,
    Job,
    JobResult,
    get_default_class_names,
    separate_shared_class_ids,
)
from cosegment.pipeline.request import RunRequest
from cosegment.storage.filesystem.files import File
from cosegment.storage.filesystem.retry import to_absolute_url
from cosegment.storage.filesystem.urls import redact_url
from cosegment.storage.images.limits import MAX_CLASS_ID
from cosegment.storage.output.directory import MANIFEST_FILE, UNFINISHED_MARKER_FILE, OutputDirectory

DEFAULT_STORE_NAME = "store.zarr"
# The libraries whose arithmetic or image decoding can change a mask.
RECORDED_LIBRARIES = (
    "cosegment",
    "numpy",
    "scipy",
    "numba",
    "opencv-python-headless",
    "onnxruntime",
    "pillow",
)


@stored_type("Manifest")
class Manifest:
    """The content of run.json. It holds no credentials.

    Attributes
    ----------
    run : str
        ID of the run in the store.
    store : str
        URL of the store. The default store is a relative path, so that the output directory can be moved.
    request : RunRequest
        The input paths and options.
    preset : str
        Name of the preset.
    settings : dict
        The value of every setting.
    device : str
        The requested device.
    weights : str or None
        Directory of the backbone's weights, unless they were downloaded.
    clip : bool
        Whether the images are video frames.
    versions : dict of str to str
        Versions of Python and of RECORDED_LIBRARIES.
    seconds : dict of str to float
        Task time by stage.
    reused : dict of str to int
        Number of tasks whose result was already in the store, by stage.
    walk : dict
        Energy of the coupled random walk and any lower bound, by group.
    photos : tuple of ImageResult
        The result of each image.
    sha256 : dict of str to str
        Digest of each mask file as it was written, by image name.
    devices : dict
        The devices that computed each stage.
    why_no_gpu : str or None
        The reason for a fallback from the GPU to the CPU.
    classes : dict of int to str
        Class names by ID. See `separate_shared_class_ids` for IDs that a class map cannot hold.
    groups : dict of str to list of int
        Class IDs by group.
    mixed : tuple of str
        The groups whose images have no single object class in common.
    validation : tuple of dict
        The cross-validated IoU of each class, in the groups with at least two masks.
    class_identities : dict of str to int
        As in `Job`.
    """

    run: str = stored_as("run")
    store: str = stored_as("store")
    request: RunRequest = stored_as("request")
    preset: str = stored_as("preset")
    settings: dict[str, object] = stored_as("settings")
    device: str = stored_as("device")
    weights: str | None = stored_as("weights")
    clip: bool = stored_as("clip")
    versions: dict[str, str] = stored_as("versions")
    seconds: dict[str, float] = stored_as("seconds")
    reused: dict[str, int] = stored_as("reused")
    walk: dict[str, dict[str, float]] = stored_as("walk")
    photos: tuple[ImageResult, ...] = stored_as("photos")
    sha256: dict[str, str] = stored_as("sha256")
    devices: dict[str, tuple[str, ...]] = stored_as("devices", default_factory=dict, added_in="0.2.0")
    why_no_gpu: str | None = stored_as("why_no_gpu", default=None, added_in="0.2.0")
    classes: dict[int, str] = stored_as("classes", default_factory=dict, added_in="0.2.0")
    groups: dict[str, list[int]] = stored_as("groups", default_factory=dict, added_in="0.2.0")
    mixed: tuple[str, ...] = stored_as("mixed", default=(), added_in="0.2.0")
    validation: tuple[ClassValidation, ...] = stored_as("validation", default=(), added_in="0.2.0")
    class_identities: dict[str, int] = stored_as("class_identities", default_factory=dict, added_in="0.2.0")

    @classmethod
    def from_job_result(
        cls, job: Job, job_result: JobResult, output_path: Path, mask_digests: dict[str, str]
    ) -> Self:
        """Create the manifest of a finished job. `mask_digests` holds each mask file's SHA-256, by name."""
        groups = sorted({entry.group for entry in job.entries})
        names_by_group = separate_shared_class_ids({group: job.get_class_names(group) for group in groups})
        store_url = to_absolute_url(job.store_url)
        is_default_store = store_url == to_absolute_url(output_path / DEFAULT_STORE_NAME)
        return cls(
            run=job_result.run_id,
            store=DEFAULT_STORE_NAME if is_default_store else redact_url(store_url),
            request=job.request,
            preset=job.preset,
            settings=flatten_settings(job.settings),
            device=job.device,
            weights=job.weights_directory,
            clip=job.is_video,
            versions=get_library_versions(),
            seconds={stage: round(seconds, 3) for stage, seconds in job_result.stage_seconds.items()},
            reused=job_result.reused_task_counts,
            walk=job_result.walk_metrics,
            photos=job_result.images,
            sha256=mask_digests,
            devices=job_result.stage_devices,
            why_no_gpu=job_result.gpu_fallback_reason,
            mixed=job_result.mixed_groups,
            validation=job_result.validation,
            class_identities=job.class_identities,
            classes=dict(
                sorted(item for class_names in names_by_group.values() for item in class_names.items())
            ),
            groups={group: list(class_names) for group, class_names in names_by_group.items()},
        )

    @classmethod
    def load(cls, output_path: Path) -> Self:
        """Read run.json from an output directory. Raise CosegmentError if it is missing or corrupt."""
        OutputDirectory(output_path).complete_commit()
        file = File.from_path(output_path / MANIFEST_FILE)
        if not file.exists():
            if (output_path / UNFINISHED_MARKER_FILE).exists():
                reason = "one is in progress, or was stopped: run it again"
            else:
                reason = f"it has no {MANIFEST_FILE}"
            raise CosegmentError(f"{output_path}: no finished run in this directory ({reason})")
        try:
            content = json.loads(file.read_bytes())
            content["photos"] = [_parse_image_result(image) for image in content["photos"]]
            content["request"] = from_json_fields(RunRequest, content["request"])
            manifest = from_json_fields(cls, content)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CosegmentError(
                f"{file.display_path}: corrupt, or written by another version ({error}). Run again."
            ) from None
        relocation = Relocation.find(
            [image.origin for image in manifest.photos], manifest.request, output_path
        )
        if relocation is None:
            return manifest
        return replace(
            manifest,
            store=relocation.map_path(manifest.store),
            request=relocation.map_request(manifest.request),
            weights=relocation.map_path(manifest.weights),
            photos=relocation.map_images(manifest.photos),
        )

    def get_class_identities(self) -> dict[str, int]:
        """Return `class_identities`. Earlier releases recorded none, so theirs derive from the run's ID."""
        if self.class_identities:
            return self.class_identities
        class_ids = {class_id for ids in self.groups.values() if len(ids) > 1 for class_id in ids}
        if self.request.objects:  # Even a single discovered class can be named.
            class_ids.update(self.groups.get("", ()))
        return {derive_identity(self.run, class_id): class_id for class_id in sorted(class_ids)}

    def get_class_names(self, group: str) -> dict[int, str]:
        """Return the class names of `group` by ID, as `Job.get_class_names` does."""
        class_ids = self.groups.get(group, ())
        if not class_ids:  # The first release recorded no classes.
            groups = (image.group for image in self.photos) if group else [group]
            return get_default_class_names(group, groups)
        if group and len(class_ids) == 1:
            return {min(class_ids[0], MAX_CLASS_ID): group}
        return {class_id: self.classes[class_id] for class_id in class_ids}

    def to_json(self) -> bytes:
        """Encode the manifest as JSON, with one line for each image.

        The review rewrites the file after every stroke, and indenting the images is ten times slower.
        """
        create_encoder = partial(json.JSONEncoder, default=lambda numpy_scalar: numpy_scalar.item())
        run_fields = dissoc(get_stored_fields(self), "photos") | {"request": self.request.to_json_fields()}
        header = create_encoder(indent=1).encode(run_fields).removesuffix("\n}")
        compact_encoder = create_encoder()
        images = (image.replace_shared_class_id(self.groups.get(image.group, ())) for image in self.photos)
        image_lines = ",\n  ".join(compact_encoder.encode(get_stored_fields(image)) for image in images)
        return f'{header},\n "photos": [\n  {image_lines}\n ]\n}}\n'.encode()

    def load_job_and_result(self, output_path: Path) -> tuple[Job, JobResult]:
        """Load the run's job and result from its store. `output_path` locates the default store."""
        from cosegment.pipeline.runtime.run_registry import load_finished_job

        store_url = self.store
        if store_url == DEFAULT_STORE_NAME:
            store_url = to_absolute_url(output_path / DEFAULT_STORE_NAME)
        job, job_result = load_finished_job(store_url, self.run)
        job = replace(job, class_identities=self.get_class_identities(), has_tentative_identities=False)
        return relocate_run(job, job_result, output_path)

    def load_job(self, output_path: Path) -> Job:
        """Load the run's job from its store. `output_path` locates the default store."""
        job, _ = self.load_job_and_result(output_path)
        return job


def _parse_image_result(fields: dict[str, object]) -> ImageResult:
    """Build an image's result from run.json, with the class IDs that its class map has."""
    image = from_json_fields(ImageResult, fields)
    has_shared_id = any(instance["class"] > MAX_CLASS_ID for instance in image.instances)
    return image.replace_class_id(MAX_CLASS_ID) if has_shared_id else image


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed RECORDED_LIBRARIES."""
    versions = {"python": platform.python_version()}
    for library in RECORDED_LIBRARIES:
        with suppress(PackageNotFoundError):  # Another distribution provides it, such as opencv-python.
            versions[library] = version(library)
    return versions
