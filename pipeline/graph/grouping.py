"""Grouping and deduplication of a job's images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cosegment.pipeline.job import ImageResult, Job
from cosegment.pipeline.records import ImageInput, OriginalImage
from cosegment.storage.store.store import Store


@dataclass(frozen=True)
class ImageGroup:
    """Images that are segmented together.

    Attributes
    ----------
    name : str
        Name of the group.
    images : tuple of ImageInput
        Distinct images, or all frames of a video.
    entry_indices : tuple of list of int
        For each image, the indices of the job entries with that content.
    pixel_counts : tuple of int
        For each still image, the number of pixels of the original, or 0 if it is not known. May be empty.
    """

    name: str
    images: tuple[ImageInput, ...]
    entry_indices: tuple[list[int], ...]
    pixel_counts: tuple[int, ...] = ()


def build_image_groups(
    job: Job, results: Sequence[ImageResult], store: Store, streamed: bool = False
) -> list[ImageGroup]:
    """Group the decoded images of a job.

    Parameters
    ----------
    job : Job
        The job.
    results : sequence of ImageResult
        One result for each entry, with its image keys.
    store : Store
        Store that the references point into.
    streamed : bool
        Whether to return the streamed images instead of the reference images.

    Returns
    -------
    list of ImageGroup
        Still images are deduplicated and sorted by key. Video frames keep their order.
    """
    images_by_group: dict[str, dict[int, ImageInput]] = defaultdict(dict)
    for index, (entry, result) in enumerate(zip(job.entries, results, strict=True)):
        if result.picture and bool(result.preview) == streamed:
            images_by_group[entry.group][index] = ImageInput(
                working_image=store.get_ref(result.picture),
                original=OriginalImage.from_entry(entry, store),
                annotation=entry.annotation.bind_store(store),
            )
    if job.is_video:
        return [
            ImageGroup(name, tuple(frames.values()), tuple([index] for index in frames))
            for name, frames in images_by_group.items()
        ]
    groups = [_merge_duplicates(name, images) for name, images in images_by_group.items()]
    return [
        replace(group, pixel_counts=tuple(results[indices[0]].pixel_count for indices in group.entry_indices))
        for group in groups
    ]


def _merge_duplicates(group_name: str, images_by_entry: dict[int, ImageInput]) -> ImageGroup:
    """Merge duplicates unless their annotations differ. An unannotated copy inherits an annotation."""
    first_duplicates: dict[str, ImageInput] = {}
    images: dict[tuple[str, ...], ImageInput] = {}
    entry_indices: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for entry_index, image in sorted(images_by_entry.items(), key=lambda item: _get_sort_key(item[1])):
        first_duplicate = first_duplicates.setdefault(image.working_image.key, image)
        merged = (
            replace(image, original=first_duplicate.original) if image.annotation.type else first_duplicate
        )
        key = _get_sort_key(merged)
        images.setdefault(key, merged)
        entry_indices[key].append(entry_index)
    return ImageGroup(group_name, tuple(images.values()), tuple(map(sorted, entry_indices.values())))


def _get_sort_key(image: ImageInput) -> tuple[str, ...]:
    """Order by image key, then alphabetically by type: masks, scribbles, and unannotated images last."""
    annotation_type = image.annotation.type or "unannotated"
    return image.working_image.key, annotation_type, *image.annotation.keys, image.original.content.key
