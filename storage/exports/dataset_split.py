"""Train/validation splits that are stable over time, and that keep near-duplicate images together."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cosegment.storage.exports.image_registry import RegisteredImage
from cosegment.storage.exports.sample import SPLIT_NAMES
from cosegment.storage.images.near_duplicates import SimilarPair, find_similar_pairs, is_duplicate_candidate

# Pairs merge by increasing distance, which is from 0 to 2. These offsets give two kinds of pair precedence.
EARLIER_COPY_OFFSET = -4  # A new image and an earlier encoding of it.
ADJACENT_FRAME_DISTANCE = -1
TRAIN_SPLIT, VALIDATION_SPLIT = SPLIT_NAMES


def assign_splits(
    images: Sequence[RegisteredImage],
    known_images: Iterable[RegisteredImage],
    validation_fraction: float,
    *,
    is_video: bool = False,
    is_independent: bool = False,
) -> list[str]:
    """Assign each image of a dataset to the training or the validation split, and record that in its entry.

    Earlier assignments for the same fraction are kept. A new image joins the split of its near-duplicates, or
    else the split that brings the validation size closer to its target.

    Parameters
    ----------
    images : sequence of RegisteredImage
        Images of the dataset, with signatures.
    known_images : iterable of RegisteredImage
        Images of earlier exports. They may include `images`.
    validation_fraction : float
        Target fraction of validation images, between 0 and 1.
    is_video : bool, default False
        Whether `images` are consecutive frames. Adjacent frames are then treated as duplicates.
    is_independent : bool, default False
        Draw each split from the image's hash, and meet the target only in expectation. Exports that cannot
        share a registry then agree, unless an image has different near-duplicates in them.

    Returns
    -------
    list of str
        Split name for each of `images`.
    """
    fraction_key = str(float(validation_fraction))
    all_images = list(
        dict.fromkeys([*images, *(image for image in known_images if fraction_key in image.splits)])
    )
    splits = {
        index: image.splits[fraction_key]
        for index, image in enumerate(all_images)
        if fraction_key in image.splits
    }
    signatures = np.array([np.frombuffer(bytes.fromhex(image.signature), np.uint8) for image in all_images])
    pairs = []
    for distance, first, second in find_similar_pairs(signatures):
        is_copy = second in splits and is_duplicate_candidate(signatures[first], signatures[second])
        pairs.append((distance + EARLIER_COPY_OFFSET * is_copy, first, second))
    if is_video:
        pairs += [(ADJACENT_FRAME_DISTANCE, index, index + 1) for index in range(len(images) - 1)]

    validation_size = max(1, round(validation_fraction * len(images)))
    max_group_size = max(validation_size, len(images) - validation_size)
    new_groups = []
    for group in _group_duplicates(len(all_images), pairs, splits, max_group_size):
        if split_name := next((splits[index] for index in group if index in splits), None):
            splits |= dict.fromkeys(group, split_name)
        else:
            new_groups.append((min(_hash_to_unit_interval(images[index].id) for index in group), group))

    split_sizes = Counter(split_name for index, split_name in splits.items() if index < len(images))
    # Assign the largest groups first, so that single images can fill the remainder of the validation split.
    for group_hash, group in sorted(new_groups, key=lambda item: (-len(item[1]), item[0])):
        if is_independent:
            # The minimum of n uniform values is below this threshold with the probability of the fraction.
            threshold = 1 - (1 - validation_fraction) ** (1 / len(group))
            is_validation = group_hash < threshold and len(group) <= validation_size
        else:
            is_validation = split_sizes[VALIDATION_SPLIT] + len(group) <= validation_size
        split_name = VALIDATION_SPLIT if is_validation else TRAIN_SPLIT
        if split_sizes.total() + len(group) == len(images):  # The last group fills an empty split.
            split_name = next((name for name in SPLIT_NAMES[::-1] if not split_sizes[name]), split_name)
        split_sizes[split_name] += len(group)
        splits |= dict.fromkeys(group, split_name)

    for index, image in enumerate(images):
        image.splits[fraction_key] = splits[index]
    return [splits[index] for index in range(len(images))]


def _group_duplicates(
    image_count: int, pairs: list[SimilarPair], splits: dict[int, str], max_group_size: int
) -> list[set[int]]:
    """Merge `pairs` in order of increasing distance, as in Kruskal's algorithm, and return the groups.

    Groups in different splits are never merged, and a group without a split never exceeds `max_group_size`.
    """
    groups = DisjointSet(range(image_count))
    split_by_root = dict(splits)
    for _, first_index, second_index in sorted(pairs):
        roots = (groups[first_index], groups[second_index])
        assigned_splits = {split_by_root[root] for root in roots if root in split_by_root}
        if len(assigned_splits) == 1:
            groups.merge(*roots)
            split_by_root[groups[roots[0]]] = assigned_splits.pop()
        elif not assigned_splits and sum(map(groups.subset_size, roots)) <= max_group_size:
            groups.merge(*roots)
    return groups.subsets()


def _hash_to_unit_interval(image_id: int) -> float:
    """Return a deterministic pseudorandom number from 0 to 1 for `image_id`."""
    digest = hashlib.sha256(str(image_id).encode()).digest()
    return int.from_bytes(digest) / 256 ** len(digest)
