"""The result of a run, as returned by the Python API."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from toolz import identity, merge

from cosegment.core.parallel import map_in_threads
from cosegment.core.run_length import RunLengthArray
from cosegment.output import report
from cosegment.output.instance_files import get_full_size_instances
from cosegment.output.terminal import pluralize
from cosegment.pipeline.job import ImageResult, Job, JobResult, separate_shared_class_ids
from cosegment.pipeline.records import load_display_pixels, load_mask_record
from cosegment.storage.images.limits import MAX_CLASS_ID
from cosegment.tasks.instances.extraction import Instances
from cosegment.tasks.numerics.arrays import downsample_to_max_size

MAX_PREVIEW_COUNT = 12  # Overlays that a notebook shows, which fill a few rows.
PREVIEW_MAX_SIZE = 256  # Pixels on the longer side, which keeps the notebook file small.


@dataclass(frozen=True)
class _EncodedMask:
    """The run-length encoded mask and instances of one image."""

    mask: RunLengthArray  # (H, W) bool.
    instance_map: RunLengthArray  # Instance IDs, at any resolution.
    class_ids: np.ndarray  # The class of each instance ID.
    group_class_id: int  # The group's highest class ID, which replaces `class_ids` if it exceeds their range.

    @classmethod
    def load(cls, store_url: str, key: str, class_names: dict[int, str]) -> Self:
        """Load and encode the mask record at `key`."""
        record = load_mask_record(store_url, key)
        map_names = {min(class_id, MAX_CLASS_ID): name for class_id, name in class_names.items()}
        instances = record.instances or get_full_size_instances(record, map_names)
        return cls(
            RunLengthArray.from_array(record.pixels),
            RunLengthArray.from_array(instances.instance_map),
            instances.class_ids,
            max(class_names),
        )

    def decode_mask(self) -> np.ndarray:
        """Return the boolean foreground mask (H, W)."""
        return self.mask.to_array()

    def decode_class_map(self) -> np.ndarray:
        """Return the class IDs (H, W), as uint8 if they fit."""
        if self.group_class_id > MAX_CLASS_ID:
            return self.decode_mask() * np.uint32(self.group_class_id)
        return self.decode_instances().to_class_map()

    def decode_instance_map(self) -> np.ndarray:
        """Return the uint16 instance IDs (H, W)."""
        return self.decode_instances().instance_map

    def decode_instances(self) -> Instances:
        """Return the instances at the resolution of the mask."""
        instances = Instances(self.instance_map.to_array(), self.class_ids, np.ones(len(self.class_ids)))
        return instances.restrict_to_mask(self.mask.to_array())


type _MaskLoader = Callable[[], _EncodedMask]


def _create_mask_loader(
    store_url: str, image: ImageResult, class_names: dict[int, str], is_store_persistent: bool
) -> _MaskLoader:
    """Return a picklable function that provides the encoded mask of `image`.

    The mask of a streamed image stays in a persistent store, since all of them may not fit in memory.
    """
    load_mask = partial(_EncodedMask.load, store_url, str(image.mask), class_names)
    if image.preview and is_store_persistent:
        return load_mask
    return partial(identity, load_mask())


class MaskMapping(Mapping[str, np.ndarray]):
    """Read-only mapping from image names to arrays of shape (H, W). Each lookup decodes a new array."""

    def __init__(self, loaders: dict[str, _MaskLoader], decode: Callable[[_EncodedMask], np.ndarray]) -> None:
        self._loaders = loaders
        self._decode = decode

    def __getitem__(self, name: str) -> np.ndarray:
        return self._decode(self._loaders[name]())

    def __contains__(self, name: object) -> bool:
        return name in self._loaders  # The inherited method would decode the mask.

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)

    def __repr__(self) -> str:
        return f"<{pluralize(len(self), 'mask')}>"


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The result of a finished run.

    Masks are held run-length encoded, and each lookup returns a new array. They need no file after the call,
    except those of images streamed into an output directory, which are read from the store on demand. A
    notebook displays a result as overlays of the twelve images with the lowest confidence.

    Attributes
    ----------
    masks : mapping of str to ndarray of shape (H, W), bool
        Foreground mask of all objects together, by image name.
    class_masks : mapping of str to ndarray of shape (H, W), uint8
        Class ID of each pixel, by image name. The background is 0. An ID above 254, which only a run with
        more groups than that has, makes the array uint32.
    instances : mapping of str to ndarray of shape (H, W), uint16
        Instance ID of each pixel, by image name. The background is 0.
    classes : dict of int to str
        Class names by ID.
    photos : dict of str to ImageResult
        For each image with a mask: `confidence` and the foreground `area`, both from 0 to 1; `found`,
        whether the object is present; `label`, the type of its annotation or None; `group`; `origin`, its
        path or URL; and `instances`, each with "number", "class" and "confidence", as in run.json.
    skipped : dict of str to str
        For each image without a mask, the reason.
    seconds : dict of str to float
        Time spent in each stage, summed over the workers.
    cross_validated_iou : dict of int to float or None
        By class ID, the IoU in percent that the masks in the input get when each is withheld. None for a
        class in fewer than two masks. Empty if there are fewer than two masks.
    out : Path or None
        The output directory, if there is one.
    """

    masks: MaskMapping
    class_masks: MaskMapping
    instances: MaskMapping
    classes: dict[int, str]
    photos: dict[str, ImageResult]
    skipped: dict[str, str]
    seconds: dict[str, float]
    cross_validated_iou: dict[int, float | None]
    out: Path | None
    _previews: dict[str, tuple[np.ndarray, _EncodedMask]]  # Held in memory, since the store may be temporary.

    @classmethod
    def from_job_result(cls, job: Job, job_result: JobResult, output_path: Path | None) -> Self:
        """Load the masks of `job_result` from the store of `job`."""
        groups = {image.group for image in job_result.images}
        class_names = separate_shared_class_ids({group: job.get_class_names(group) for group in groups})
        masked_images = [image for image in job_result.images if image.mask]

        def create_named_loader(image: ImageResult) -> tuple[str, _MaskLoader]:
            return image.name, _create_mask_loader(
                job.store_url, image, class_names[image.group], bool(output_path)
            )

        loaders = dict(map_in_threads(create_named_loader, masked_images))
        previews = {}
        for image in sorted(masked_images, key=lambda image: image.confidence)[:MAX_PREVIEW_COUNT]:
            pixels = load_display_pixels(job.store_url, image.display_key)
            previews[image.name] = downsample_to_max_size(pixels, PREVIEW_MAX_SIZE), loaders[image.name]()
        return cls(
            masks=MaskMapping(loaders, _EncodedMask.decode_mask),
            class_masks=MaskMapping(loaders, _EncodedMask.decode_class_map),
            instances=MaskMapping(loaders, _EncodedMask.decode_instance_map),
            classes=dict(sorted(merge(class_names.values()).items())),
            photos={
                image.name: image.replace_shared_class_id(class_names[image.group]) for image in masked_images
            },
            skipped={image.name: image.skipped for image in job_result.images if image.skipped},
            seconds=job_result.stage_seconds,
            cross_validated_iou={row["class"]: row["iou"] for row in job_result.validation},
            out=output_path,
            _previews=previews,
        )

    def __repr__(self) -> str:
        return f"<Result: {self._format_summary()}>"

    def _repr_html_(self) -> str:
        """Render the overlays with the lowest confidence for a notebook."""
        cards = []
        for name, (pixels, encoded_mask) in self._previews.items():
            jpeg = report.render_thumbnail(pixels, encoded_mask.decode_instances(), len(self.classes) > 1)
            cards.append((self.photos[name], b64encode(jpeg).decode()))
        template = report.load_template("result.html")
        html = template.render(summary=self._format_summary(), cards=cards, card_width=PREVIEW_MAX_SIZE)
        return html.encode(errors="replace").decode()  # File names may contain surrogates.

    def _format_summary(self) -> str:
        """Format the counts of masks and skipped images."""
        return f"{pluralize(len(self.masks), 'mask')}, {len(self.skipped)} skipped"
