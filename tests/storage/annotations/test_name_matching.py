"""Tests of the matching of annotations to images by name."""

import numpy as np
import pytest
from annotation_helpers import read_single_class_seeds
from hypothesis import given, settings
from hypothesis import strategies as st

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.name_matching import ImageNameIndex
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.images.source import ImageSource, normalize_filename


@pytest.fixture
def match_files(tmp_path, save_file):
    """A function that saves images and masks, and returns the index of the mask that each image gets."""

    def save_and_match(images, mask_names):
        for file in images:
            save_file(f"images/{file}", np.full((1, 9, 3), 90, np.uint8))
        for mask_index, file in enumerate(mask_names):
            save_file(f"annotations/{file}", np.arange(9)[None] == mask_index)
        pairs = read_single_class_seeds(tmp_path / "annotations", find_images(tmp_path / "images"))
        return {name: int(seeds.argmin()) for name, seeds in pairs}

    return save_and_match


@pytest.mark.parametrize(
    ("images", "mask_names", "expected"),
    [
        (["a.jpg", "b.jpg", "c.jpg"], ["A_Mask.PNG", "b-gt.bmp", "mask_c.png"], {"a": 0, "b": 1, "c": 2}),
        (["a.jpg", "a_mask.jpg"], ["a_mask.png"], {"a_mask": 0}),
        (["a.jpg", "a.png"], ["a.jpg.png", "a.png_gt.png"], {"a.jpg": 0, "a.png": 1}),
        (["a.1.jpg", "a.2.jpg"], ["a.2.png", "a.1.jpg.png"], {"a.1": 1, "a.2": 0}),
        (["é.jpg"], ["e\u0301.png"], {"é": 0}),
        (["x/a.jpg", "y/a.jpg"], ["y/a.png"], {"y/a": 0}),
        (["x/a.jpg", "y/b.jpg"], ["b.png"], {"y/b": 0}),
        (["a.jpg"], ["old/a.png", "a.png"], {"a": 1}),
        (["x/images/a.jpg", "y/images/a.jpg"], ["y/truth/a.png"], {"y/images/a": 0}),
        (["a b.jpg", "a%20b.jpg"], ["a%20b.png"], {"a%20b": 0}),
        (["a b.jpg", "b.jpg"], ["a%20b.png", "0badcafe-b_cp_masks.png"], {"a b": 0, "b": 1}),
        (["a.jpg", "a.png"], [f"a_png.rf.{'0a' * 16}_mask.png"], {"a.png": 0}),
        (["00000.jpg", "00012.jpg"], ["frame_000012.PNG"], {"00012": 0}),
        (["a.jpg"], ["SegmentationClass/a.png", "SegmentationObject/a.png"], {"a": 0}),
        (["a.jpg"], ["x/instances/a.png", "x/classes/a.png"], {"a": 1}),
        (
            ["a.jpg"],
            ["JPEGImages/a.png", "SegmentationClass/a.bmp", "SegmentationClassPNG/a.png"],
            {"a": 2},
        ),
    ],
)
def test_annotation_matches_image_by_name(match_files, images, mask_names, expected):
    assert match_files(images, mask_names) == expected


@pytest.mark.parametrize(
    ("images", "mask_names", "message"),
    [
        (["a.jpg"], ["a.png", "a_mask.png"], r"two annotations: .*a\.png and .*a_mask\.png"),
        (["a.jpg", "a.png"], ["a.png"], r"could be the annotation of a\.jpg or a\.png"),
        (["x/a.jpg", "y/a.jpg"], ["a.png"], "could be the annotation of x/a or y/a"),
        (["x/a.jpg"], ["y/a.png"], "no annotation is named after an image"),
        (["00001.jpg"], ["frame_0001.png"], "no annotation is named after an image"),
        (["a b.jpg", "a-b.jpg"], ["0badcafe-a_b.png"], "could be the annotation of a b or a-b"),
    ],
)
def test_ambiguous_or_missing_match_raises_error(match_files, images, mask_names, message):
    with pytest.raises(CosegmentError, match=message):
        match_files(images, mask_names)


def test_unused_annotations_are_logged(match_files, save_file, caplog):
    save_file("annotations/b.xml", b"<annotation/>")
    with caplog.at_level("INFO"):
        assert match_files(["a.jpg", "b.jpg"], ["a.png", "typo.png", "typo2.png", "old/a.png"]) == {"a": 0}
    for expected_text in ("typo.png", "typo2.png", "old/a.png", "b.xml", "masks for 1 of the 2 images"):
        assert expected_text in caplog.text


def test_renamed_copy_of_image_is_not_an_annotation(save_file, tmp_path, rgb_image, mask):
    for name in "ab":
        save_file(f"images/{name}.png", rgb_image)
        save_file(f"export/train/{name}_png.rf.{'0a' * 16}.jpg", rgb_image)
    save_file(f"export/train/a_png.rf.{'0a' * 16}_mask.png", mask)
    assert list(dict(read_single_class_seeds(tmp_path / "export", find_images(tmp_path / "images")))) == ["a"]


def test_annotation_of_corrupt_image_is_skipped(match_files, save_file):
    save_file("images/b.jpg", b"")
    assert match_files(["a.jpg"], ["a.png", "b.png"]) == {"a": 0}


def test_in_memory_annotation_matches_by_name_or_index(save_file, rgb_image, mask):
    images = find_images([save_file("a.jpg", rgb_image), save_file("b.jpg", rgb_image)])
    for source in (
        [None, mask],
        {"b": mask},
        {"b.jpg": mask},
        {images[1].file_or_array.path: mask},
        {1: mask},
    ):
        assert list(dict(read_single_class_seeds(source, images))) == ["b"]
    for source in ([mask], {"c": mask}):
        with pytest.raises(CosegmentError, match="image"):
            list(read_single_class_seeds(source, images))


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(
        st.text("aB1 .-_[%#é牛", min_size=1, max_size=6), min_size=1, max_size=6, unique_by=normalize_filename
    ),
    st.sampled_from(["", "_mask", "-GT", ".Mask", " mask", ".jpg", ".jpg_gt"]),
    st.sampled_from([str, str.upper, str.lower]),
)
def test_find_match_ignores_case_and_affixes(stems, suffix, convert_case):
    images = [ImageSource(f"p{stem}p", np.zeros(0), source_path=f"/set/p{stem}p.jpg") for stem in stems]
    index = ImageNameIndex(images)
    for image in images:
        assert index.find_match(convert_case(f"{image.name}{suffix}.png")).images == (image,)
