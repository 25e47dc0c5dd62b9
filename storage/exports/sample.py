"""The per-image input of the export writers."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cosegment.core.bounding_box import BoundingBox
from cosegment.core.errors import CosegmentError
from cosegment.core.parallel import map_in_threads
from cosegment.core.run_length import RunLengthArray
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.codecs import DecodedImage, encode_image, read_orientation
from cosegment.storage.images.intensity import IntensityImage

SPLIT_NAMES = ("train", "val")


@dataclass(frozen=True)
class ExportInstance:
    """An object instance in an image.

    Attributes
    ----------
    instance_id : int
        Value of the instance in the image's instance map, starting at 1.
    class_id : int
        ID of the instance's class.
    class_name : str
        Name of the instance's class.
    confidence : float
        Confidence, from 0 to 1.
    box : BoundingBox
        Tight bounding box.
    encoded_mask : RunLengthArray
        Boolean mask, cropped to `box`.
    """

    instance_id: int
    class_id: int
    class_name: str
    confidence: float
    box: BoundingBox
    encoded_mask: RunLengthArray

    @property
    def cropped_mask(self) -> np.ndarray:
        """The boolean mask within the bounding box."""
        return self.encoded_mask.to_array()

    def to_full_mask(self, size: tuple[int, ...]) -> np.ndarray:
        """Return the boolean mask for an image of `size` (height, width)."""
        mask = np.zeros(size, bool)
        mask[self.box.slices] = self.cropped_mask
        return mask


def extract_export_instances(
    instance_map: np.ndarray, entries: Iterable[Mapping[str, Any]], class_names: Mapping[int, str]
) -> tuple[ExportInstance, ...]:
    """Extract the bounding box and the cropped mask of each instance.

    Parameters
    ----------
    instance_map : ndarray of shape (H, W)
        Instance ID of each pixel, and 0 for the background.
    entries : iterable of mapping
        Instances as `run.json` lists them, with the keys "number", "class" and "confidence".
    class_names : mapping of int to str
        Name for each class ID.

    Returns
    -------
    tuple of ExportInstance
        One instance for each of `entries`.
    """
    from scipy.ndimage import find_objects

    bounding_slices = find_objects(instance_map)
    instances = []
    for entry in entries:
        instance_id = entry["number"]
        rows, columns = bounding_slices[instance_id - 1]
        instance = ExportInstance(
            instance_id=instance_id,
            class_id=entry["class"],
            class_name=class_names[entry["class"]],
            confidence=entry["confidence"],
            box=BoundingBox.from_slices(rows, columns),
            encoded_mask=RunLengthArray.from_array(instance_map[rows, columns] == instance_id),
        )
        instances.append(instance)
    return tuple(instances)


@dataclass(frozen=True)
class ExportSample:
    """An image's current mask, instances and metadata. Pixels are loaded only by formats that need them.

    Attributes
    ----------
    name : str
        Image name, a relative POSIX path.
    encoded_mask : RunLengthArray
        Boolean foreground mask at full resolution.
    image_loader : callable
        Returns the image at full resolution.
    source_path : str
        Path or URL of the image file, if there is one.
    group : str
        Name of the image's group.
    confidence : float
        Confidence of the mask, from 0 to 1.
    has_foreground : bool
        Whether the object was detected in the image.
    review_status : str
        Value of the "status" column in `masks.csv`.
    instances : tuple of ExportInstance
        Instances in the image.
    class_names : mapping of int to str
        Name for each class ID of the image's group.
    intensity_loader : callable, optional
        Returns the raw pixel values and the pixel size, for measurements.
    image_id : int
        Persistent ID in exported datasets.
    split_name : str
        One of `SPLIT_NAMES`, or an empty string if the dataset is not split.
    category_ids : mapping of str to int
        COCO category ID by class name. The default for a class is its class ID.
    """

    name: str
    encoded_mask: RunLengthArray
    image_loader: Callable[[], DecodedImage]
    source_path: str = ""
    group: str = ""
    confidence: float = 0.0
    has_foreground: bool = True
    review_status: str = ""
    instances: tuple[ExportInstance, ...] = ()
    class_names: Mapping[int, str] = field(default_factory=dict)
    intensity_loader: Callable[[], IntensityImage] | None = None
    image_id: int = 0
    split_name: str = ""
    category_ids: Mapping[str, int] = field(default_factory=dict)

    @property
    def mask(self) -> np.ndarray:
        """The boolean foreground mask, of shape (H, W)."""
        return self.encoded_mask.to_array()

    @property
    def size(self) -> tuple[int, ...]:
        """The height and width of the mask."""
        return self.encoded_mask.shape

    @property
    def file_name(self) -> str:
        """The image file's path within the dataset. A video frame or an array uses its mask's file name."""
        directory, base_name = posixpath.split(self.name)
        source_name = posixpath.basename(self.source_path)
        has_source_file = base_name in (source_name, posixpath.splitext(source_name)[0])
        return posixpath.join(directory, source_name if has_source_file else f"{base_name}.png")

    def sort_instances_by_area(self) -> list[ExportInstance]:
        """Return the instances by decreasing area, so that a smaller one is drawn on top of an overlap."""
        return sorted(self.instances, key=lambda instance: -int(np.count_nonzero(instance.cropped_mask)))

    def read_orientation(self) -> int:
        """Return the EXIF orientation of the image file, or 1 if there is no readable file."""
        if self.source_path:
            with suppress(CosegmentError), File.from_path(self.source_path).open() as stream:
                return read_orientation(stream, self.source_path)
        return 1

    def load_intensity_image(self) -> IntensityImage:
        """Load the raw pixel values, or the RGB values if there is no `intensity_loader`."""
        if self.intensity_loader:
            intensity_image = self.intensity_loader()
        else:
            intensity_image = IntensityImage(self.image_loader().pixels, has_raw_values=False)
        self._validate_size(intensity_image.values.shape[:2])
        return intensity_image

    def load_image(self) -> DecodedImage:
        """Load the image, and check that it has the size of the mask."""
        image = self.image_loader()
        self._validate_size(image.full_size)
        return image

    def _validate_size(self, image_size: tuple[int, ...]) -> None:
        """Raise `CosegmentError` unless `image_size` (height, width) equals the size of the mask."""
        if image_size != self.size:
            raise CosegmentError(
                f"{self.source_path or self.name}: the image and its mask differ in size "
                f"({image_size[1]}x{image_size[0]} and {self.size[1]}x{self.size[0]}). Run again."
            )


def encode_jpegs(samples: Iterable[ExportSample]) -> Iterator[tuple[ExportSample, bytes]]:
    """Yield each sample with its image as a JPEG.

    The EXIF orientation is applied and metadata is omitted, so the image aligns with its mask in any reader.
    """
    return map_in_threads(lambda sample: (sample, encode_image(sample.load_image().pixels, "JPEG")), samples)
