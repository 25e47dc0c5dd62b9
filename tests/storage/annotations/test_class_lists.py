"""Tests of the numbering and encoding of class lists, and of merging classes."""

import numpy as np
import pytest

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.reader import read_annotations
from cosegment.storage.datasets.discovery import find_images

CLASS_LIST = "background\nshirt\ncoat\nhair\nbelt\nhat\n"


@pytest.fixture
def read_classes(save_file, rgb_image, tmp_path):
    """A function that saves a mask with one stripe per value, and returns each one's class name and ID."""

    def save_and_read(class_list, values, **options):
        mask = np.zeros(rgb_image.shape[:2], np.uint8)
        for index, value in enumerate(values, 1):
            mask[10:-10, 3 * index : 3 * index + 3] = value
        save_file("masks/a.png", mask)
        if class_list:
            save_file(
                "masks/classes.txt", class_list if isinstance(class_list, bytes) else class_list.encode()
            )
        annotation = dict(read_annotations(tmp_path / "masks", find_images({"a": rgb_image}), **options))["a"]
        region_ids = annotation.id_map[60, 3 : 3 * len(values) + 1 : 3].tolist()
        categories = [annotation.categories.get(region_id) for region_id in region_ids]
        return [category and (category.name, category.class_id) for category in categories]

    return save_and_read


@pytest.mark.parametrize("first_lines", ["null\n", "NULL\n", "background\n", ""])
def test_class_list_numbering_follows_mask_values(read_classes, first_lines):
    assert read_classes(f"{first_lines}gloves\nhair\n", [1, 2]) == [("gloves", 1), ("hair", 2)]


@pytest.mark.parametrize(
    ("class_list", "values"), [("Hintergrund\ngloves\nhair\n", [1, 2]), ("null\ngloves\nhair\n", [1, 3])]
)
def test_class_list_with_undecided_numbering_is_rejected(read_classes, class_list, values):
    with pytest.raises(CosegmentError, match=r"classes\.txt: the first name.*0 or 1"):
        read_classes(class_list, values)
    assert read_classes(f"background\n{class_list}", values)[0] == (class_list.split()[0], 1)


@pytest.mark.parametrize("text", ["Class,Pixel Value\nhair,2\ngloves,1", "1.0,gloves\n2.0,hair"])
def test_class_csv_is_read_in_either_column_order(read_classes, save_file, text):
    save_file("masks/_classes.csv", text.encode())
    assert read_classes("", [1, 2]) == [("gloves", 1), ("hair", 2)]


def test_class_csv_without_values_is_rejected(read_classes, save_file):
    save_file("masks/_classes.csv", b"Class\ngloves\nhair")
    with pytest.raises(CosegmentError, match=r"_classes\.csv: no row has a pixel value"):
        read_classes("", [1, 2])


def test_class_list_in_legacy_encoding_is_rejected(read_classes):
    with pytest.raises(CosegmentError, match=r"classes\.txt: cannot be decoded.*UTF-8"):
        read_classes("café\ncafè\n".encode("cp1252"), [1, 2])
    assert read_classes("café\ncafè\n", [1, 2]) == [("café", 1), ("cafè", 2)]


@pytest.mark.parametrize(
    ("merges", "expected"),
    [
        ({"top": ["coat", "Shirt"]}, [("top", 1), ("top", 1), ("hair", 3), ("belt", 4)]),
        ({"coat": ["1"]}, [("coat", 2), ("coat", 2), ("hair", 3), ("belt", 4)]),
        ({"background": ["coat", "hat"]}, [("shirt", 1), None, ("hair", 3), ("belt", 4)]),
        ({"head": ["hair", "hat"], "body": ["*"]}, [("body", 2), ("body", 2), ("head", 1), ("body", 2)]),
        ({"belt": ["belt"], "background": ["*"]}, [None, None, None, ("belt", 1)]),
        ({"coat": ["shirt"], "shirt": ["coat"]}, [("coat", 1), ("shirt", 2), ("hair", 3), ("belt", 4)]),
    ],
)
def test_merge_classes_maps_names_and_ids(read_classes, caplog, merges, expected):
    assert read_classes(CLASS_LIST, [1, 2, 3, 4], merge_classes=merges) == expected
    assert "no annotation has" not in caplog.text


def test_merge_classes_reads_many_unnamed_values_as_classes(read_classes):
    merges = {"low": list(map(str, range(1, 21))), "high": ["*"]}
    assert read_classes("", range(1, 41), merge_classes=merges) == [("low", 1)] * 20 + [("high", 2)] * 20


def test_label_selects_merged_class(read_classes):
    classes = read_classes(CLASS_LIST, [1, 2, 3], merge_classes={"top": ["shirt", "coat"]}, label="top")
    assert classes == [("top", 1), ("top", 1), None]


def test_merge_classes_logs_unknown_source(read_classes, caplog):
    read_classes(CLASS_LIST, [1, 2], merge_classes={"top": ["shirt", "caot"]})
    assert "no annotation has the class caot" in caplog.text


@pytest.mark.parametrize(
    ("merges", "message"),
    [
        ({"shirt": ["top"]}, "no annotation has the class top"),
        ({"top": ["shirt"], "body": ["1"]}, "into both top and body"),
        ({"background": ["*"]}, "drops all classes"),
    ],
)
def test_invalid_merge_is_rejected(read_classes, merges, message):
    with pytest.raises(CosegmentError, match=message):
        read_classes(CLASS_LIST, [1, 2], merge_classes=merges)


def test_merge_classes_keeps_annotations_that_are_already_merged(read_classes):
    merges = {"top": ["2", "3"], "bottom": ["1"]}
    assert read_classes("top\nbottom\n", [1, 2], merge_classes=merges) == [("top", 1), ("bottom", 2)]
