"""Tests of boxes in each format, YOLO polygons and class ID assignment."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.class_ids import assign_class_ids
from cosegment.storage.annotations.reader import read_annotations
from cosegment.storage.annotations.types import UNNAMED_CATEGORY, Category
from cosegment.storage.datasets.discovery import find_images

BOX = 16, 12, 64, 60
SIZE_XML = "<size><width>160</width><height>120</height></size>"
VOC_XML = f"""<annotation>{SIZE_XML}<object><name>cow</name>
<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></part>
<bndbox><xmin>17</xmin><ymin>13.0</ymin><xmax>64</xmax><ymax>60</ymax></bndbox></object></annotation>"""


def make_coco_json(**shape):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 2, "name": "cow"}],
        "annotations": [{"image_id": 1, "category_id": 2, **shape}],
    }
    return json.dumps(document)


def make_labelme_json(shape_type, points):
    return json.dumps({"shapes": [{"label": "cow", "shape_type": shape_type, "points": points}]})


@pytest.fixture
def read_annotation(save_file, rgb_image, tmp_path):
    """A function that saves text files as Windows editors do, and reads the annotation of image "a"."""
    save_file("set/a.jpg", rgb_image)

    def save_and_read(files, **options):
        for name, text in files.items():
            save_file(f"annotations/{name}", text.replace("\n", "\r\n").encode("utf-8-sig"))
        return dict(read_annotations(tmp_path / "annotations", find_images(tmp_path / "set"), **options))["a"]

    return save_and_read


@pytest.mark.parametrize("as_boxes", [True, False])
@pytest.mark.parametrize(
    "files",
    [
        {"all.json": make_coco_json(bbox=[16, 12, 48, 48], segmentation=[])},
        {"a.json": make_labelme_json("rectangle", [[64, 60], [16, 12]])},
        {"a.xml": VOC_XML},
        {"a.txt": "1 0.25 0.3 0.3 0.4\n\n", "classes.txt": "dog\ncow\n"},
        {"labels/train/a.txt": "1 .25 .3 .3 .4 0.97", "data.yaml": "names:\n  0: no\n  1: cow\n"},
    ],
)
def test_box_is_equal_in_all_formats(read_annotation, files, as_boxes):
    annotation = read_annotation(files, as_boxes=as_boxes)
    assert annotation.annotation_type == "boxes"
    assert dict(annotation.boxes) == {1: BOX}
    assert annotation.categories[1].name == "cow"
    assert not annotation.id_map.any()


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "0 .1 .1 .397 .1 .397 .497 .1 .497"},
        {"all.json": make_coco_json(segmentation=[[16, 12, 64, 12, 64, 60, 16, 60]])},
    ],
)
def test_polygon_is_mask_unless_read_as_boxes(read_annotation, files):
    assert np.count_nonzero(read_annotation(files).id_map[12:60, 16:64]) == 48 * 48
    assert read_annotation(files, as_boxes=True).boxes == {1: BOX}


def test_box_follows_exif_orientation(read_annotation, save_file, rgb_image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_file("set/a.jpg", rgb_image, exif=exif)
    assert read_annotation({"a.xml": VOC_XML}).boxes == {1: (60, 16, 108, 64)}


def test_box_without_area_is_skipped_and_logged(read_annotation, caplog):
    assert list(read_annotation({"a.txt": "0 .5 .5 0 .1\n0 .25 .3 .3 .4"}).boxes.values()) == [BOX]
    assert "no area" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "0 .5 .5 .1 .1\n0 40 36 48 48", "line 2.*fractions"),
        ("a.txt", "0 .5 .5", "line 1.*a box or a polygon"),
        ("a.xml", VOC_XML[:-9], "not valid XML"),
        ("a.xml", VOC_XML.replace("ymax", "bottom"), "'ymax' is missing"),
    ],
)
def test_malformed_object_list_error_names_file_and_reason(read_annotation, name, text, message):
    with pytest.raises(CosegmentError, match=f"{name}.*{message}"):
        read_annotation({name: text}, as_boxes=True)


def test_assign_class_ids_keeps_ids_within_8_bits():
    categories = [
        Category("cow", 1),
        Category("bus", 300),
        Category("ant"),
        Category("dog", 3),
        UNNAMED_CATEGORY,
    ]
    assert sorted(assign_class_ids({"": categories})[""].values()) == [
        ("ant", 2),
        ("bus", 4),
        ("cow", 1),
        ("dog", 3),
    ]
    assert assign_class_ids({"b": [UNNAMED_CATEGORY], "a": []}) == {
        "b": {"None": ("b", 2)},
        "a": {"None": ("a", 1)},
    }
    with pytest.raises(CosegmentError, match="255 classes"):
        assign_class_ids({"": [Category(f"c{index}") for index in range(255)]})
