"""Persistent splits and image IDs of exported datasets."""

import json

import cv2
import numpy as np
import pytest

from cosegment.storage.exports.dataset_split import assign_splits
from cosegment.storage.exports.image_registry import IMAGE_REGISTRY_FILE, ImageRegistry
from cosegment.storage.images.near_duplicates import compute_signature
from cosegment.storage.output.directory import OutputDirectory


def make_image(name):
    """Return the image for "SCENE VARIANT". Variants of a scene differ by a shift and in brightness."""
    scene, variant = map(int, name.split())
    coarse_image = np.random.default_rng(scene).uniform(40, 200, (6, 6, 3))
    image = cv2.resize(coarse_image, (120, 120)) + 5 * variant
    return np.roll(image, variant, axis=1).astype(np.uint8)


def split_dataset(directory, contents, validation_fraction=0.2, key_prefix="", **options):
    """Update the registry in `directory`, and return the split name and the ID for each of `contents`.

    The images are named by their index, so that a name refers to other content in each call.
    """
    registry = ImageRegistry(OutputDirectory(directory))
    keys_by_name = {str(index): [key_prefix + content] for index, content in enumerate(contents)}
    entries = registry.register_images(keys_by_name, lambda name: make_image(contents[int(name)]), True)
    splits = assign_splits(list(entries.values()), registry.images, validation_fraction, **options)
    registry.save()
    return {content: (splits[index], entries[str(index)].id) for index, content in enumerate(contents)}


def get_split_names(entries):
    return {content: split_name for content, (split_name, _) in entries.items()}


@pytest.mark.parametrize("seed", range(5))
def test_registry_keeps_entries_stable_and_duplicates_together_as_dataset_changes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    all_names = [f"{scene} {variant}" for scene in range(30) for variant in range(1 + scene % 3)]
    first_entries = {}
    for image_count in (20, 40, 30, 60):
        entries = split_dataset(tmp_path, rng.permutation(all_names)[:image_count].tolist())
        first_entries = entries | first_entries
        assert entries.items() <= first_entries.items()

    assert len({image_id for _, image_id in first_entries.values()}) == len(all_names)
    scene_splits = {(name.split()[0], split_name) for name, (split_name, _) in first_entries.items()}
    assert len(scene_splits) == 30
    assert 8 <= sum(split_name == "val" for split_name, _ in first_entries.values()) <= 18


def test_assign_splits_for_video_gives_two_contiguous_ranges(tmp_path):
    entries = split_dataset(tmp_path, [f"{frame} 0" for frame in range(20)], is_video=True)
    assert [split_name for split_name, _ in entries.values()] == 16 * ["train"] + 4 * ["val"]


@pytest.mark.parametrize("validation_fraction", [0.01, 0.5, 0.99])
def test_assign_splits_for_two_images_fills_both_splits(tmp_path, validation_fraction):
    entries = split_dataset(tmp_path, ["1 0", "2 0"], validation_fraction)
    assert {split_name for split_name, _ in entries.values()} == {"train", "val"}


def test_assign_splits_for_reencoded_and_trimmed_video_keeps_splits(tmp_path):
    frames = [f"{frame} 0" for frame in range(20)]
    original_splits = get_split_names(split_dataset(tmp_path, frames, is_video=True))
    entries = split_dataset(tmp_path, frames[10:], key_prefix="reencoded ", is_video=True)
    assert get_split_names(entries).items() <= original_splits.items()


def test_register_images_with_duplicates_gives_distinct_stable_ids(tmp_path):
    registry = ImageRegistry(OutputDirectory(tmp_path))
    first_entries = registry.register_images({"a": ["key"], "b": ["key"]}, make_image, False)
    assert first_entries["a"].id != first_entries["b"].id
    assert registry.register_images({"c": ["key"], "a": ["key"]}, make_image, False) == {
        "c": first_entries["b"],
        "a": first_entries["a"],
    }


def test_assign_splits_independently_agrees_between_registries(tmp_path):
    contents = [f"{scene} 0" for scene in range(100)]
    first_entries = split_dataset(tmp_path / "first", contents[:70], is_independent=True)
    second_entries = split_dataset(tmp_path / "second", contents[30:], is_independent=True)
    assert all(first_entries[content] == second_entries[content] for content in contents[30:70])
    assert 10 <= list(get_split_names(first_entries | second_entries).values()).count("val") <= 30


def test_registry_of_release_keeps_ids_and_splits_after_renumbering(tmp_path):
    contents = [f"{scene} 0" for scene in range(6)]
    expected = {content: (("train", "val")[index % 2], index + 1) for index, content in enumerate(contents)}
    names = {content: str(index) for index, content in enumerate(contents)}
    document = {
        "ids": {names[content]: image_id for content, (_, image_id) in expected.items()},
        "sides": {"0.2": {names[content]: split_name for content, (split_name, _) in expected.items()}},
        "sketches": {
            name: compute_signature(make_image(content)).tobytes().hex() for content, name in names.items()
        },
    }
    OutputDirectory(tmp_path).write_file(IMAGE_REGISTRY_FILE, json.dumps(document).encode())
    assert split_dataset(tmp_path, contents[:1:-1]).items() <= expected.items()
    assert split_dataset(tmp_path, contents[::-1]) == expected
