"""Validated options of a run, shared by `segment`, `apply`, `segment_video` and `submit`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np
from PIL import Image

from cosegment.core.errors import CosegmentError, InvalidOptionError, format_option
from cosegment.core.settings import Settings, build_settings
from cosegment.output.terminal import ProgressCallback
from cosegment.pipeline.job import DeviceOption
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.storage.filesystem.files import PathLike
from cosegment.storage.images.limits import MAX_CLASS_ID
from cosegment.storage.images.raw_image import parse_channels

if TYPE_CHECKING:
    from distributed import Client

type DaskClient = Client  # Evaluated lazily, so signatures can be inspected without importing distributed.
type ImageLike = PathLike | np.ndarray | Image.Image
type ImageCollection = PathLike | Sequence[ImageLike] | Mapping[str, ImageLike]
type AnnotationSource = PathLike | Sequence[ImageLike | None] | Mapping[str, ImageLike]
type ClassMergeOption = Mapping[str, str | int | Iterable[str | int]]
EmptyMaskPolicy = Literal["absent", "unlabelled"]

# The settings that may differ between fitting a model and applying it.
INFERENCE_SETTINGS = ("all_present", "outliner", "outliner_size", "references")


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """Options that select the cluster and the progress display.

    They do not affect the masks, except slightly through a worker's GPU. `cosegment.segment` describes each
    field.
    """

    workers: int | None = None
    scheduler: PathLike | None = None
    client: DaskClient | None = None
    wait_for_workers: int | None = None
    tls_ca_file: PathLike | None = None
    tls_cert: PathLike | None = None
    tls_key: PathLike | None = None
    progress: bool | ProgressCallback = False

    def __post_init__(self) -> None:
        selectors = [name for name in ("workers", "scheduler", "client") if getattr(self, name) is not None]
        if len(selectors) > 1:
            first, second, *_ = map(format_option, selectors)
            raise CosegmentError(f"{first} cannot be combined with {second}: each selects the cluster.")
        if self.workers is not None and self.workers < 1:
            raise InvalidOptionError("workers", "must be at least 1", self.workers)
        for path in self._get_tls_paths().values():
            if not Path(path).is_file():
                raise CosegmentError(f"{path}: no such TLS file")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Create the options from the `locals()` of a public function. None selects a field's default."""
        names = (option.name for option in fields(cls))
        return cls(**{name: arguments[name] for name in names if arguments.get(name) is not None})

    @contextmanager
    def open_cluster(self, on_start: Callable[[str], None] | None = None) -> Iterator[Cluster]:
        """Yield the cluster. It connects on first use, and passes its dashboard URL to `on_start`."""
        import dask.config

        scheduler = None if self.scheduler is None else os.fspath(self.scheduler)
        config: dict[str, object] = {
            f"distributed.comm.tls.{key}": path for key, path in self._get_tls_paths().items()
        }
        if config:
            config["distributed.comm.require-encryption"] = True
        with (
            dask.config.set(config),
            Cluster(self.workers, scheduler, self.client, self.wait_for_workers, on_start) as cluster,
        ):
            yield cluster

    def _get_tls_paths(self) -> dict[str, str]:
        """Return the TLS files that are set, by their key in Dask's configuration."""
        paths = {"ca-file": self.tls_ca_file, "client.cert": self.tls_cert, "client.key": self.tls_key}
        return {key: os.fspath(path) for key, path in paths.items() if path is not None}


@dataclass(frozen=True, kw_only=True)
class Options(ClusterOptions):
    """All options of a run, validated on construction.

    The fields are the keyword-only parameters of `cosegment.segment`, which describes each of them.

    Raises
    ------
    CosegmentError
        If a value is invalid, or two options conflict.
    """

    masks: AnnotationSource | None = None
    boxes: AnnotationSource | None = None
    scribbles: AnnotationSource | None = None
    label: str | int | None = None
    merge_classes: ClassMergeOption | None = None
    objects: int | None = None
    empty_masks: EmptyMaskPolicy | None = None
    scribble_colors: str | None = None
    channels: str | int | Sequence[int] | None = None
    groups: bool = False
    preset: str = "balanced"
    settings: Mapping[str, object] = field(default_factory=dict)
    model: PathLike | None = None
    weights: PathLike | None = None
    device: DeviceOption = "auto"
    store: PathLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.resolve_settings()
        parse_channels(self.channels)
        self._validate_annotation_options()
        if self.model is not None:
            self._validate_inference_options()
        if self.device not in get_args(DeviceOption):
            raise InvalidOptionError("device", "must be 'auto', 'cpu' or 'gpu'", self.device)

    def resolve_settings(self) -> Settings:
        """Return the settings of `preset`, overridden by `settings`."""
        try:
            return build_settings(self.preset, self.settings)
        except ValueError as error:
            raise CosegmentError(str(error)) from None

    def resolve_class_merges(self) -> dict[str, tuple[str, ...]]:
        """Return `merge_classes` with a tuple of strings for each target class."""
        constraint = "must map each new class name to one or more class names, numbers or colors"
        if not isinstance(self.merge_classes, Mapping | None):
            raise InvalidOptionError("merge_classes", constraint, self.merge_classes)
        merges: dict[str, tuple[str, ...]] = {}
        for target, value in (self.merge_classes or {}).items():
            sources = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
            if not sources or not all(name is not None and str(name).strip() for name in (target, *sources)):
                raise InvalidOptionError("merge_classes", constraint, {target: value})
            name = str(target).strip()
            merges[name] = (*merges.get(name, ()), *(str(source).strip() for source in sources))
        return merges

    def _list_annotation_options(self) -> list[str]:
        """Return the names of the annotation options that are set."""
        return [name for name in ("masks", "boxes", "scribbles") if getattr(self, name) is not None]

    def _validate_annotation_options(self) -> None:
        """Raise CosegmentError if an option that selects annotations or classes is invalid."""
        if self.empty_masks not in (None, *get_args(EmptyMaskPolicy)):
            raise InvalidOptionError("empty_masks", "must be 'absent' or 'unlabelled'", self.empty_masks)
        if self.label is not None and self.masks is None and self.boxes is None and not self.groups:
            raise CosegmentError(
                f"{format_option('label', self.label)} selects a class of the annotations, "
                f"so it requires {format_option('masks')} or {format_option('boxes')}."
            )
        if self.resolve_class_merges() and self.masks is None and self.boxes is None:
            raise CosegmentError(
                f"{format_option('merge_classes')} applies to the classes of the annotations, "
                f"so it requires {format_option('masks')} or {format_option('boxes')}."
            )
        if self.scribble_colors is not None and self.scribbles is None:
            raise CosegmentError(f"{format_option('scribble_colors')} requires {format_option('scribbles')}.")
        if self.objects is None:
            return
        if self.objects not in range(1, MAX_CLASS_ID + 1):
            raise InvalidOptionError("objects", f"must be an integer from 1 to {MAX_CLASS_ID}", self.objects)
        if names := self._list_annotation_options():
            raise CosegmentError(
                f"{format_option('objects', self.objects)} cannot be combined with "
                f"{format_option(names[0])}, since annotations define the classes."
            )

    def _validate_inference_options(self) -> None:
        """Raise CosegmentError if an option would change what `model` was fitted with."""
        conflicts = [format_option(name) for name in self._list_annotation_options()]
        if self.objects is not None:
            conflicts.append(format_option("objects"))
        if self.preset != Options.preset:
            conflicts.append(format_option("preset"))
        conflicts += [f"the setting {name}" for name in self.settings if name not in INFERENCE_SETTINGS]
        if conflicts:
            raise CosegmentError(
                f"A model has its own annotations and settings, so {conflicts[0]} cannot be set. "
                f"Only these settings can be changed: {', '.join(INFERENCE_SETTINGS)}."
            )
