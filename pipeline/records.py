"""Input and output records of the task graph, and functions that load them."""

import hashlib
from dataclasses import replace

import numpy as np
from imagecodecs import jpeg8_decode

from cosegment.core.errors import CosegmentError
from cosegment.core.schema import stored_as, stored_type
from cosegment.pipeline.annotation import NO_ANNOTATION, ImageAnnotation
from cosegment.pipeline.job import InstanceInfo, JobEntry
from cosegment.storage.filesystem.files import File
from cosegment.storage.filesystem.retry import call_with_retry, to_absolute_url
from cosegment.storage.images.codecs import DecodedImage, convert_to_srgb, decode_image, encode_image
from cosegment.storage.images.limits import MAX_IMAGE_FILE_BYTES
from cosegment.storage.images.raw_image import RawImage
from cosegment.storage.store.serialization import DIGEST_DIGITS, Ref, SerializedRecord, Unhashed
from cosegment.storage.store.store import Store
from cosegment.tasks.instances.extraction import Instances

PREVIEW_JPEG_QUALITY = 85  # Higher than the quality of the thumbnails that are rendered from a preview.


# Output directories identify an image by a key that hashes this name, so it keeps format 1's spelling.
@stored_type("cosegment.pipeline.records:Picture")
class WorkingImage:
    """An image at working resolution. Its key depends on its pixels, not on its source file.

    Attributes
    ----------
    pixels : ndarray of shape (h, w, 3), uint8
        RGB values.
    original_size : tuple of int
        Height and width at full resolution.
    """

    pixels: np.ndarray = stored_as("pixels")
    original_size: tuple[int, int] = stored_as("size")

    @staticmethod
    def from_decoded(decoded: DecodedImage) -> WorkingImage:
        """Create a working image, which is a `TransparentWorkingImage` if `decoded` has alpha."""
        if decoded.rgba is None:
            return WorkingImage(decoded.pixels, decoded.full_size)
        alpha = decoded.rgba[..., 3]
        packed_alpha_mask = np.packbits(alpha > alpha.max() // 2, axis=1)
        return TransparentWorkingImage(decoded.pixels, decoded.full_size, packed_alpha_mask)

    def apply_alpha_mask(self, values: np.ndarray) -> np.ndarray:
        """Return a 2D mask or prior of any resolution with zeros where the image is transparent."""
        return values


@stored_type("TransparentPicture")
class TransparentWorkingImage(WorkingImage):
    """A working image whose transparent pixels cannot be foreground.

    Attributes
    ----------
    packed_alpha_mask : ndarray of shape (H, ceil(W / 8)), uint8
        Packed bits at full resolution, set where alpha exceeds half of its maximum.
    """

    packed_alpha_mask: np.ndarray = stored_as("visible")

    def apply_alpha_mask(self, values: np.ndarray) -> np.ndarray:
        """Multiply `values` by the alpha mask, sampled at their pixel centers."""
        rows, columns = (
            (2 * np.arange(size) + 1) * full_size // (2 * size)
            for size, full_size in zip(values.shape, self.original_size, strict=True)
        )
        is_opaque = np.unpackbits(self.packed_alpha_mask[rows], axis=1)[:, columns].view(bool)
        return values * is_opaque


@stored_type("Preview")
class JpegPreview:
    """A working image for display only, compressed to about a tenth of its size.

    Attributes
    ----------
    encoded_image : WorkingImage
        The image, with the bytes of a JPEG file as its `pixels`.
    """

    encoded_image: WorkingImage = stored_as("packed")

    @classmethod
    def from_image(cls, image: WorkingImage) -> JpegPreview:
        """Compress a working image."""
        jpeg_bytes = encode_image(image.pixels, "JPEG", PREVIEW_JPEG_QUALITY)
        return cls(replace(image, pixels=np.frombuffer(jpeg_bytes, np.uint8)))

    def decode_image(self) -> WorkingImage:
        """Decompress the preview."""
        return replace(self.encoded_image, pixels=jpeg8_decode(self.encoded_image.pixels.tobytes()))


@stored_type("Original")
class OriginalImage:
    """A reference to a full-resolution image.

    Attributes
    ----------
    content : Ref
        Key of the file's bytes or of the pixel array.
    source_path : Unhashed
        Path or URL to read the file from, or None if the store holds `content`.
    """

    content: Ref[np.ndarray] = stored_as("content")
    source_path: Unhashed[str | None] = stored_as("origin")

    @classmethod
    def from_entry(cls, entry: JobEntry, store: Store) -> OriginalImage:
        """Create the reference to a job entry's image."""
        source_path = None if entry.is_stored else entry.source_path
        return cls(store.get_ref(entry.content_key), Unhashed(source_path))

    def read_content(self) -> np.ndarray:
        """Return the file's bytes with shape (n,), or RGB or RGBA pixels with shape (H, W, C).

        Raises
        ------
        CosegmentError
            If the file is unreadable, or no longer matches the content key.
        """
        if self.source_path.value is None:
            return self.content.load()
        file = File.from_path(self.source_path.value)
        data = call_with_retry(file.display_path, lambda: file.filesystem.cat_file(file.path))
        actual_key = compute_etag_key(file) or compute_content_key(data)
        if actual_key != self.content.key:
            raise CosegmentError(f"{file.display_path} has changed since the run began. Run again.")
        return np.frombuffer(data, np.uint8)

    def load_pixels(self) -> np.ndarray:
        """Return the uint8 RGB pixels, with shape (H, W, 3)."""
        return self.decode_image().pixels

    def decode_image(self) -> DecodedImage:
        """Read and decode the image at full resolution."""
        return decode_content(self.read_content(), self.source_path.value or self.content.key)


@stored_type("Member")
class ImageInput:
    """One image of a group. It has no name, so that renaming a file changes no task key.

    Attributes
    ----------
    working_image, original
        The image at working and at full resolution.
    annotation : ImageAnnotation
        The annotation, with any correction applied.
    """

    working_image: Ref[WorkingImage] = stored_as("picture")
    original: OriginalImage = stored_as("original")
    annotation: ImageAnnotation = stored_as("annotation", default=NO_ANNOTATION)


@stored_type("Mask")
class MaskRecord:
    """The final segmentation of one image.

    Attributes
    ----------
    pixels : ndarray of shape (H, W), bool
        Foreground mask.
    confidence : float
        Confidence in the mask, from 0 to 1.
    has_foreground : bool
        Whether any pixel is foreground.
    instances : Instances or None
        None in records of the first release.
    """

    pixels: np.ndarray = stored_as("pixels")
    confidence: float = stored_as("confidence")
    has_foreground: bool = stored_as("found")
    instances: Instances | None = stored_as("instances", default=None, added_in="0.2.0")


@stored_type("Summary")
class GroupSummary:
    """Results that concern a whole group.

    Attributes
    ----------
    annotation_order : tuple of int or None
        Image indices, with the most useful to annotate first. None means ascending confidence.
    walk_metrics : dict
        The random walker energy and its lower bound, if there is one.
    is_mixed : bool
        Whether the images evidently have no object class in common.
    """

    annotation_order: tuple[int, ...] | None = stored_as("suggestions")
    walk_metrics: dict[str, float] = stored_as("walk")
    is_mixed: bool = stored_as("mixed", default=False, added_in="0.2.0")


def serialize_instances(instances: Instances) -> tuple[InstanceInfo, ...]:
    """Return the ID, class and confidence of each instance in the format of run.json."""
    return tuple(
        {
            "number": instance_id,
            "class": int(instances.class_ids[instance_id]),
            "confidence": round(float(instances.confidence[instance_id]), 4),
        }
        for instance_id in np.flatnonzero(instances.class_ids).tolist()
    )


def compute_content_key(data: bytes) -> str:
    """Return the store key of an image file with the bytes `data`."""
    return f"original-{hashlib.sha256(data).hexdigest()[:DIGEST_DIGITS]}"


def compute_etag_key(file: File) -> str | None:
    """Return a content key from an object store's ETag, or None if the file must be downloaded."""
    # URLs of other servers may need a password or a signature, which jobs never carry to workers.
    if file.is_local or file.host or file.path.startswith(("http://", "https://")):
        return None
    metadata = call_with_retry(file.display_path, lambda: file.filesystem.info(file.path, refresh=True))
    if metadata["size"] > MAX_IMAGE_FILE_BYTES:
        return None
    etag = metadata.get("ETag") or metadata.get("etag")
    return compute_content_key(f"{file.display_path} {etag}".encode()) if etag else None


def decode_content(content: np.ndarray, name: str, max_size: int | None = None) -> DecodedImage:
    """Decode the result of `OriginalImage.read_content`.

    Parameters
    ----------
    content : ndarray of shape (n,) or (H, W, C), uint8
        File bytes, or RGB or RGBA pixels.
    name : str
        Name of the image in error messages.
    max_size : int, optional
        Downsample so that the longer edge has at most this many pixels.
    """
    if content.ndim == 1:
        return decode_image(content.tobytes(), name, max_size)
    if content.shape[2] == 3 and (max_size is None or max_size >= max(content.shape[:2])):
        return DecodedImage(content, content.shape[:2])
    return convert_to_srgb(RawImage.from_array(content, name), name, max_size)


def read_working_image(store_url: str, entry: JobEntry, max_size: int) -> WorkingImage:
    """Decode the image of `entry` with a longer edge of at most `max_size` pixels."""
    content = OriginalImage.from_entry(entry, _get_store(store_url)).read_content()
    return WorkingImage.from_decoded(decode_content(content, entry.name, max_size))


def compute_image_key(image: WorkingImage) -> str:
    """Return the store key of a working image."""
    return f"picture-{SerializedRecord(image).compute_digest()}"


def load_mask_record(store_url: str, key: str) -> MaskRecord:
    """Load the record that `ImageResult.mask` refers to."""
    return _get_store(store_url).load(key)


def load_display_image(store: Store, key: str) -> WorkingImage:
    """Load a working image, or decode its JPEG preview. `key` is an `ImageResult.display_key`."""
    record = store.load(key)
    return record.decode_image() if isinstance(record, JpegPreview) else record


def load_display_pixels(store_url: str, key: str) -> np.ndarray:
    """Return a writable copy of the pixels (h, w, 3) of `load_display_image`."""
    return load_display_image(_get_store(store_url), key).pixels.copy()


def load_original_size(store_url: str, key: str) -> tuple[int, int]:
    """Return the full-resolution height and width of the image with the display key `key`."""
    return load_display_image(_get_store(store_url), key).original_size


def load_seeds(store_url: str, key: str) -> np.ndarray:
    """Return a writable copy of stored seeds (H, W)."""
    return _get_store(store_url).load(key).copy()


def load_original_pixels(store_url: str, entry: JobEntry) -> np.ndarray:
    """Return a writable copy of the full-resolution pixels (H, W, 3) of `entry`."""
    return decode_original(store_url, entry).pixels.copy()


def decode_original(store_url: str, entry: JobEntry) -> DecodedImage:
    """Decode the image of `entry` at full resolution."""
    return OriginalImage.from_entry(entry, _get_store(store_url)).decode_image()


def _get_store(store_url: str) -> Store:
    """Return an uncached handle to the store at a possibly relative path or URL."""
    return Store(to_absolute_url(store_url))
