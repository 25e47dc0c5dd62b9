"""Tests of image discovery and output naming."""

import os
import shutil
from pathlib import PurePosixPath

import fsspec
import numpy as np
import pytest
from annotation_helpers import read_single_class_seeds
from hypothesis import given, settings
from hypothesis import strategies as st

from cosegment.core.errors import CosegmentError
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.images.codecs import decode_image, encode_image
from cosegment.storage.images.label_png import VOC_PALETTE
from cosegment.storage.images.source import make_output_names, normalize_filename
from cosegment.storage.output.directory import OutputDirectory, encode_mask, get_relative_mask_path

SMALL_PNG = encode_image(np.zeros((2, 3, 3), np.uint8))


@pytest.fixture
def list_names(tmp_path, save_file):
    """A function that creates image files and returns the names that `find_images` assigns."""

    def create_and_list(*files, **options):
        for file in files:
            save_file(file, SMALL_PNG)
        return [image.name for image in find_images(tmp_path, **options)]

    return create_and_list


def test_find_images_lists_subdirectories_in_natural_order(list_names):
    assert list_names("10.jpg", "2.JPG", "b/c/1.png") == ["2", "10", "b/c/1"]


def test_only_colliding_stems_keep_extension(list_names):
    assert sorted(list_names("a.jpg", "A.png", "b.jpg", "x/a.jpg")) == ["A.png", "a.jpg", "b", "x/a"]


@pytest.mark.parametrize("stem", ["a b.c", "[1]*?", "100%20 #1", "牛 корова", "a::b", "-x", "back\\slash"])
def test_image_with_special_characters_keeps_name(tmp_path, save_file, stem):
    save_file(f"{stem}/{stem}.jpg", SMALL_PNG)
    (image,) = find_images(tmp_path / stem)
    assert (image.name, image.read_bytes(), image.read_size()) == (stem, SMALL_PNG, (2, 3))


def test_legacy_encoded_name_becomes_valid_unicode(list_names):
    assert list_names(os.fsdecode(b"caf\xe9.jpg")) == ["caf\ufffd"]


def test_unknown_extension_is_detected_by_content(list_names, save_file):
    save_file("notes.md", b"P1 is a nice word")
    save_file("bmw.log", b"BMW drivers, listed by the year")
    save_file("broken.jpg", b"")
    assert list_names("download", "scan.dat", "shot.nef") == ["broken", "download", "scan"]


def test_system_files_are_ignored(list_names):
    ignored_files = ["._a.jpg", "Thumbs.db", "@eaDir/a.jpg/t.jpg", "__MACOSX/a.jpg", ".thumbnails/a.png"]
    assert list_names("a.jpg", *ignored_files) == ["a"]


@pytest.mark.parametrize("output_path", [".", "out", "deep/out"])
def test_output_directory_is_ignored(list_names, tmp_path, mask, output_path):
    output_directory = OutputDirectory(tmp_path / output_path)
    output_directory.write_file(get_relative_mask_path("a"), encode_mask(mask))
    output_directory.write_file("cutouts/a.png", SMALL_PNG)
    assert list_names("a.jpg") == ["a"]


def test_symlinks_are_followed_once_and_not_to_ancestors(tmp_path, save_file):
    for file in ("photos/real/a.jpg", "elsewhere/b.jpg", "private.jpg"):
        save_file(file, SMALL_PNG)
    links = {
        "alias": "real",
        "real/loop": "..",
        "up": "..",
        "far": "../elsewhere",
        "self": "self",
        "c.jpg": "real/a.jpg",
    }
    for link, target in links.items():
        (tmp_path / "photos" / link).symlink_to(target)
    assert [image.name for image in find_images(tmp_path / "photos")] == ["c", "far/b", "real/a"]


@pytest.mark.timeout(10)
def test_named_pipe_is_not_opened(list_names, tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "link").symlink_to("pipe.jpg")
    assert list_names("a.jpg") == ["a"]


def test_annotations_in_image_directory_are_excluded(list_names, tmp_path):
    assert list_names("a.jpg", "labels/a.png", annotation_paths=[tmp_path / "labels", None]) == ["a"]
    assert list_names("a_mask.png", "b.jpg", "b.png", annotation_paths=[tmp_path, tmp_path / "labels"]) == [
        "a",
        "b",
    ]


def test_groups_are_first_level_directories(list_names, tmp_path):
    list_names("cow/x/1.jpg", "dog/1.jpg", "loose.jpg")
    assert [image.group for image in find_images(tmp_path, groups=True)] == ["cow", "dog", ""]
    assert {image.group for image in find_images(tmp_path)} == {""}


def test_sequences_mappings_and_arrays_get_names(save_file, rgb_image):
    first = save_file("x/b.jpg", SMALL_PNG)
    second = save_file("y/b.jpg", SMALL_PNG)
    for source, expected in [
        (first, ["b"]),
        ([second, rgb_image, str(first)], ["y/b", "1", "x/b"]),
        (np.stack([rgb_image, rgb_image]), ["0", "1"]),
        ({"cow": rgb_image}, ["cow"]),
    ]:
        assert [image.name for image in find_images(source)] == expected
    assert (decode_image(find_images(rgb_image)[0].read_bytes(), "a").pixels == rgb_image).all()


def test_url_is_listed_as_directory():
    fsspec.filesystem("memory").pipe(
        {"/album/a [1].jpg": SMALL_PNG, "/album/sub/b.png": SMALL_PNG, "/album/._b.png": SMALL_PNG}
    )
    images = find_images("memory://album/")
    assert [image.name for image in images] == ["a [1]", "sub/b"]
    assert [find_images(image.source_path)[0].read_bytes() for image in images] == [SMALL_PNG, SMALL_PNG]


def test_zip_archive_is_listed_as_directory(tmp_path, save_file):
    save_file("set/x/a.jpg", SMALL_PNG)
    archive_path = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "set")
    (image,) = find_images(f"zip://::{archive_path}")
    assert (image.name, find_images(image.source_path)[0].read_bytes()) == ("x/a", SMALL_PNG)


def test_empty_or_missing_source_raises_error(tmp_path):
    for source, message in [
        (tmp_path, "no images in"),
        (tmp_path / "typo", "typo: No such"),
        ([], "contains no images"),
    ]:
        with pytest.raises(CosegmentError, match=message):
            find_images(source)


def test_voc_dataset_yields_class_groups_and_training_masks(tmp_path, save_file, make_palette_image):
    root = "VOCdevkit/VOC2012"
    for stem, indices in {"one": [[0, 8, 255], [12, 12, 0]], "two": [[8, 0, 0], [0, 0, 0]]}.items():
        save_file(f"{root}/JPEGImages/{stem}.jpg", SMALL_PNG)
        save_file(f"{root}/SegmentationClass/{stem}.png", make_palette_image(indices, VOC_PALETTE))
    save_file(f"{root}/JPEGImages/unsegmented.jpg", SMALL_PNG)
    save_file(f"{root}/ImageSets/Segmentation/train.txt", b"one\r\n")
    images = find_images(tmp_path, groups=True)
    assert [(image.name, image.group) for image in images] == [
        ("cat/one", "cat"),
        ("cat/two", "cat"),
        ("dog/one", "dog"),
    ]
    assert {name: seeds.tolist() for name, seeds in read_single_class_seeds(tmp_path, images)} == {
        "cat/one": [[2, 1, 0], [2, 2, 2]],
        "dog/one": [[2, 2, 0], [1, 1, 2]],
    }
    assert [image.name for image in find_images(tmp_path, groups=True, label="Dog")] == ["dog/one"]
    assert (
        len(
            list(read_single_class_seeds(tmp_path / root / "SegmentationClass", images, is_ground_truth=True))
        )
        == 3
    )


PATH_COMPONENTS = st.builds(
    str.__add__,
    st.sampled_from(["a", "A", "é", "e\u0301", "a.jpg", "a.jpg-2", "ß" * 125]),
    st.sampled_from(["", ".jpg", ".JPG", ".png"]),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.lists(PATH_COMPONENTS, min_size=1, max_size=2).map("/".join), unique=True, max_size=8))
def test_output_names_are_unique_and_order_independent(files):
    paths = [PurePosixPath(file) for file in files]
    names = make_output_names(paths)
    masks = [PurePosixPath(normalize_filename(f"{name}.png")) for name in names]
    assert len(set(masks)) == len(paths)
    assert not set(masks) & {mask.parent for mask in masks}
    assert all(len(PurePosixPath(f"{name}.png").name.encode()) <= 255 for name in names)
    assert make_output_names(paths[::-1]) == names[::-1]
