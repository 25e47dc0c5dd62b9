"""Tests of the YOLO, COCO and VOC files that annotation tools and detectors write."""

import json

import numpy as np
import pytest

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.class_ids import assign_class_ids
from cosegment.storage.annotations.reader import read_annotations
from cosegment.storage.datasets.discovery import find_images

# The images are 160 × 120 pixels.
BOX = 16, 12, 64, 60
YOLO_BOX = "0 0.25 0.3 0.3 0.4"
KEYPOINTS = [(0.12, 0.13), (0.38, 0.15), (0.25, 0.3), (0.13, 0.47), (0.37, 0.45)]
ROTATED_RECTANGLE = "0 0.175 0.1 0.4 0.4 0.325 0.5 0.1 0.2"
SQUARE = [16, 12, 64, 12, 64, 60, 16, 60]
ROBOFLOW_STEM = "a_png.rf.0123456789abcdef0123456789abcdef"


@pytest.fixture
def read_files(save_file, rgb_image, tmp_path):
    """A function that saves files under data/, and returns the annotations of the images a and b."""
    images = find_images(dict.fromkeys("ab", rgb_image))

    def save_and_read(files, source="", **options):
        for name, content in files.items():
            if isinstance(content, dict):
                content = json.dumps(content)
            save_file(f"data/{name}", content.encode() if isinstance(content, str) else content)
        return dict(read_annotations(tmp_path / "data" / source, images, **options))

    return save_and_read


def format_pose_line(suffix=""):
    return " ".join([YOLO_BOX, *(f"{x} {y}{suffix}" for x, y in KEYPOINTS)])


def make_coco_document(*shapes, categories=({"id": 1, "name": "cow"},), **image_fields):
    return {
        "images": [{"id": 1, "file_name": "a.png", **image_fields}, {"id": 2, "file_name": "b.png"}],
        "categories": list(categories),
        "annotations": [{"image_id": 1, "category_id": 1, **shape} for shape in shapes],
    }


def make_voc_xml(content, size=""):
    return f"<annotation>{size}<object><name>cow</name>{content}</object></annotation>"


def format_voc_box(*bounds):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), bounds, strict=True)
    return "<bndbox>" + "".join(f"<{tag}>{bound}</{tag}>" for tag, bound in tags) + "</bndbox>"


def list_class_names(annotation):
    return [category.name for category in annotation.categories.values()]


def assert_mask_fills_box(annotation, box=BOX):
    left, top, right, bottom = box
    expected = np.zeros((120, 160), bool)
    expected[top:bottom, left:right] = True
    assert annotation.annotation_type == "mask"
    assert np.array_equal(annotation.id_map > 0, expected)


@pytest.mark.parametrize("as_boxes", [True, False])
@pytest.mark.parametrize(
    ("line", "config"),
    [
        (f"{YOLO_BOX} 0.91 1", ""),
        (f"{YOLO_BOX} 0.91 2", ""),
        (f"{YOLO_BOX} 1 37", ""),
        (f"{YOLO_BOX} 37", ""),
        (format_pose_line(), "kpt_shape: [5, 2]"),
        (format_pose_line(" 2"), "kpt_shape: [5, 3]"),
        (format_pose_line(" 0.8") + " 0.9 4", "kpt_shape:\n- 5\n- 3"),
        (format_pose_line(" 2.000000"), ""),
        (ROTATED_RECTANGLE, ""),
        (f"{ROTATED_RECTANGLE} 0.5 1", ""),
        (f"{ROTATED_RECTANGLE} 0.5", ""),
        ("0 .1 .1 .4 .1 .4 .5 .1 .5", "task: obb"),
    ],
)
def test_yolo_box_with_extra_values_equals_plain_box(read_files, line, config, as_boxes):
    files = {"labels/a.txt": line, "data.yaml": f"names: [cow]\n{config}"}
    boxes = read_files(files, as_boxes=as_boxes)["a"].boxes
    # The bounding box of a filled polygon includes its last contour pixel.
    np.testing.assert_allclose(boxes[1], BOX, atol=1)


@pytest.mark.parametrize("suffix", ["", " 0.9", " 3", " 0.9 1", " 0.9 3"])
def test_yolo_polygon_ignores_score_and_track(read_files, suffix):
    polygon = "0 .1 .1 .25 .1 .397 .1 .397 .497 .1 .497"
    assert_mask_fills_box(read_files({"a.txt": polygon + suffix})["a"])


@pytest.mark.parametrize(
    "text",
    [
        "0 .2 .9 .8 .9 .5 1",
        "0 .2 .4 .2 .6 .5 1\n0 .6 .1 .9 .1 .9 .3 .7 .4 .6 .25",
        "0 .2 1 .2 .5 .5 .4 .8 .5 .8 1",
    ],
)
def test_yolo_vertex_on_image_border_is_not_a_track_id(read_files, text):
    assert read_files({"a.txt": text})["a"].id_map[-1].any()


def test_yolo_pose_without_keypoint_shape_requires_declaration(read_files):
    with pytest.raises(CosegmentError, match=r"a\.txt, line 1.*kpt_shape"):
        read_files({"a.txt": format_pose_line()})
    assert read_files({"data.yaml": "task: segment"})["a"].annotation_type == "mask"


def test_yolo_random_star_shaped_polygon_is_a_mask(read_files):
    generator = np.random.default_rng(0)
    for _ in range(30):
        vertex_count = generator.integers(5, 20)
        angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + generator.uniform(0, 2 * np.pi)
        radii = generator.uniform(0.03, 0.25, 2) * generator.uniform(0.7, 1, (vertex_count, 1))
        vertices = generator.uniform(0.25, 0.75, 2) + radii * np.c_[np.cos(angles), np.sin(angles)]
        line = " ".join(["0", *map("{:g}".format, vertices.flat)])
        assert read_files({"a.txt": line})["a"].annotation_type == "mask"


def test_yolo_rectangles_as_masks_are_filled_with_warning(read_files, caplog):
    assert_mask_fills_box(read_files({"a.txt": "0 .1 .1 .397 .1 .397 .497 .1 .497"})["a"])
    assert "every shape is a rectangle" in caplog.text


def test_yolo_rotated_rectangle_of_segment_task_is_a_mask(read_files):
    files = {"a.txt": ROTATED_RECTANGLE, "data.yaml": "task: segment"}
    assert read_files(files)["a"].annotation_type == "mask"


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        (f"{YOLO_BOX} 1.57", "", "neither a score nor a track ID"),
        (format_pose_line(), "kpt_shape: [17, 3]", "kpt_shape requires 55 values"),
    ],
)
def test_yolo_line_of_unknown_layout_is_rejected(read_files, line, config, message):
    with pytest.raises(CosegmentError, match=rf"a\.txt, line 1.*{message}"):
        read_files({"a.txt": line, "data.yaml": config})


@pytest.mark.parametrize(
    ("label_path", "config_path", "text", "source"),
    [
        ("labels/a.txt", "cattle.yaml", "names: {0: body, 1: head}", ""),
        ("labels/train/a.txt", "cattle.yml", "names: [body, head]", "labels/train"),
        ("data/train/labels/a.txt", "data.yaml", "names: [body, head]", ""),
        ("cows/train/labels/a.txt", "data.yaml", "path: cows\nnames: [body, head]", "cows/train/labels"),
        ("train/labels/a.txt", "cattle.yaml", "train: ../train/images\nnames: [body, head]", "train/labels"),
        ("a.txt", "_darknet.labels", "body\nhead", ""),
        ("obj/a.txt", "cattle.names", "body\r\nhead\r\n", "obj/a.txt"),
    ],
)
def test_yolo_class_names_are_found(read_files, label_path, config_path, text, source):
    files = {label_path: f"{YOLO_BOX}\n1 .7 .7 .2 .2", config_path: text, "hyp.yaml": "lr0: 0.01"}
    assert list_class_names(read_files(files, source)["a"]) == ["body", "head"]


def test_yolo_yaml_of_another_dataset_is_ignored(read_files):
    files = {"cows/v1/labels/a.txt": YOLO_BOX, "coco8.yaml": "path: ../coco8\nnames: [person]"}
    assert list_class_names(read_files(files, "cows/v1")["a"]) == ["1"]


def test_yolo_conflicting_yaml_files_are_rejected(read_files):
    with pytest.raises(CosegmentError, match=r"first\.yaml and .*second\.yaml"):
        read_files({"a.txt": YOLO_BOX, "first.yaml": "names: [cow]", "second.yaml": "names: [dog]"})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("all.json", make_coco_document({"bbox": [50, 20, 40, 80], "attributes": {"rotation": 90.0}})),
        (
            "a.xml",
            make_voc_xml(
                "<robndbox><cx>70</cx><cy>60</cy><w>40</w><h>80</h><angle>1.5708</angle></robndbox>"
            ),
        ),
        (
            "a.xml",
            make_voc_xml(
                format_voc_box(51, 21, 90, 100)
                + "<attributes><attribute><name>rotation</name><value>270</value></attribute></attributes>"
            ),
        ),
    ],
)
def test_rotated_box_is_replaced_by_enclosing_box(read_files, name, content):
    assert read_files({name: content})["a"].boxes == {1: (30, 40, 110, 80)}


@pytest.mark.parametrize(
    "content",
    [
        format_voc_box(17, 13, 64, 60) + "<polygon><x1>17</x1><y1>13</y1><x2>64</x2><y2>13</y2>"
        "<x3>64</x3><y3>60</y3><x4>17</x4><y4>60</y4></polygon>",
        "<polygon><pt><x>16</x><y>12</y></pt><pt><x>63</x><y>12</y></pt>"
        "<pt><x>63</x><y>59</y></pt><pt><x>16</x><y>59</y></pt></polygon>",
    ],
)
def test_voc_polygon_is_mask_unless_read_as_boxes(read_files, content):
    assert_mask_fills_box(read_files({"a.xml": make_voc_xml(content)})["a"])
    assert read_files({}, as_boxes=True)["a"].boxes == {1: BOX}


def test_coco_categories_from_zero_keep_their_order(read_files):
    categories = [{"id": 0, "name": "body"}, {"id": 1, "name": "head"}, {"id": 2, "name": "tail"}]
    shapes = [{"category_id": index, "bbox": [10 * index, 0, 9, 9]} for index in range(3)]
    annotation = read_files({"all.json": make_coco_document(*shapes, categories=categories)})["a"]
    classes = assign_class_ids({"": annotation.categories.values()})[""]
    assert dict(classes.values()) == {"body": 1, "head": 2, "tail": 3}
    assert [category.category_id for category in annotation.categories.values()] == [0, 1, 2]
    assert list_class_names(read_files({}, label=0)["a"]) == ["body"]
    assert list_class_names(read_files({}, label=1)["a"]) == ["head"]


@pytest.mark.parametrize(("first_name", "class_id"), [("animals", 1), ("__background__", 1), ("dog", 2)])
def test_coco_unused_category_zero_counts_unless_placeholder(read_files, first_name, class_id):
    categories = [{"id": 0, "name": first_name}, {"id": 1, "name": "cow", "supercategory": "animals"}]
    document = make_coco_document({"segmentation": [SQUARE]}, categories=categories)
    assert read_files({"all.json": document})["a"].categories[1].class_id == class_id


@pytest.mark.parametrize(
    "document",
    [
        {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [{"image_id": 1, "caption": "A cow."}]},
        {"images": [{"id": 1, "file_name": "a.png"}]},
        make_coco_document({"bbox": [1, 1, 9, 9], "keypoints": [5, 5, 2]}),
    ],
)
def test_coco_file_of_another_task_is_skipped_and_logged(read_files, caplog, document):
    files = {"instances.json": make_coco_document({"segmentation": [SQUARE]}), "other.json": document}
    assert_mask_fills_box(read_files(files)["a"])
    assert "other.json" in caplog.text


@pytest.mark.parametrize(("fields", "crowd_ids"), [({}, {1}), ({"attributes": {"occluded": False}}, set())])
def test_coco_iscrowd_is_crowd_unless_written_by_cvat(read_files, fields, crowd_ids):
    document = make_coco_document({"segmentation": [SQUARE], "iscrowd": 1, **fields})
    annotation = read_files({"all.json": document})["a"]
    assert annotation.crowd_ids == crowd_ids
    assert np.count_nonzero(annotation.instance_map) == 48 * 48


def make_stretched_files(format_name):
    if format_name == "coco":
        shape = {"segmentation": [[64, 64, 256, 64, 256, 320, 64, 320]]}
        document = make_coco_document(shape, file_name=f"{ROBOFLOW_STEM}.jpg", width=640, height=640)
        return {"train/_annotations.coco.json": document}
    if format_name == "voc":
        size = "<size><width>640</width><height>640</height></size>"
        return {f"train/{ROBOFLOW_STEM}.xml": make_voc_xml(format_voc_box(65, 65, 256, 320), size)}
    if format_name == "yolo":
        return {f"train/labels/{ROBOFLOW_STEM}.txt": YOLO_BOX}
    mask = np.zeros((640, 640), np.uint8)
    mask[64:320, 64:256] = 1
    return {f"train/{ROBOFLOW_STEM}_mask.png": mask}


@pytest.mark.parametrize("format_name", ["coco", "voc", "yolo", "png"])
def test_roboflow_annotation_is_stretched_back_unless_padded(read_files, format_name):
    annotation = read_files(make_stretched_files(format_name))["a"]
    if annotation.boxes:
        assert annotation.boxes == {1: BOX}
    else:
        assert_mask_fills_box(annotation)
    assert read_files({"README.roboflow.txt": "* Resize to 640x640 (Stretch)\n"}).keys() == {"a"}
    with pytest.raises(CosegmentError, match=r"README\.roboflow\.txt.*black edges"):
        read_files({"README.roboflow.txt": "* Resize to 640x640 (Fit (black edges))\n"})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "0 .5 .5 0 .1"),
        ("a.txt", "0 .5 .5 .0001 .0001"),
        ("a.xml", make_voc_xml(format_voc_box(40, 40, 40, 40))),
        ("all.json", make_coco_document({"bbox": [200, 10, 20, 20]})),
        ("all.json", make_coco_document({"segmentation": [[10, 10, 20, 20]]})),
        ("a.json", {"shapes": [{"label": "cow", "shape_type": "rectangle", "points": [[5, 5], [5, 9]]}]}),
    ],
)
def test_image_whose_only_shape_has_no_area_is_unannotated(read_files, name, content):
    with pytest.raises(CosegmentError, match=f"{name}.*no shape has an area"):
        read_files({name: content})
    assert read_files({"b.xml": make_voc_xml(format_voc_box(17, 13, 64, 60))}).keys() == {"b"}


def test_invalid_box_prevents_negative_example_only_of_its_class(read_files):
    files = {
        "a.txt": "0 .5 .5 0 0\n1 .5 .5 .2 .2",
        "b.txt": f"{YOLO_BOX}\n2 .7 .7 .2 .2",
        "classes.txt": "cow\ndog\nant",
    }
    assert read_files(files, label="cow").keys() == {"b"}
    assert read_files(files, label="ant")["a"].annotation_type == "mask"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("all.json", make_coco_document({"bbox": [0.1, 0.1, 0.3, 0.4]})),
        ("all.json", make_coco_document({"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.5, 0.9]]})),
        ("a.xml", make_voc_xml(format_voc_box(0.1, 0.1, 0.4, 0.5))),
        ("a.json", {"shapes": [{"label": "cow", "shape_type": "rectangle", "points": [[0.1, 0], [0.4, 1]]}]}),
    ],
)
def test_normalized_coordinates_in_pixel_format_are_rejected(read_files, name, content):
    with pytest.raises(CosegmentError, match=f"{name}.*requires pixels"):
        read_files({name: content})
