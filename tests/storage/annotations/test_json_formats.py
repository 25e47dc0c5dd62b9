"""Tests of COCO and LabelMe annotations."""

import base64
import json

import numpy as np
import pytest
from annotation_helpers import MultipleClassesError, read_single_class_seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.alignment import BACKGROUND, FOREGROUND, UNKNOWN
from cosegment.storage.annotations.coco import CocoAnnotation
from cosegment.storage.annotations.parsing import MAX_JSON_BYTES
from cosegment.storage.annotations.skip_log import SkippedAnnotationLog
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.images.codecs import encode_image

TRIANGLE = [10.5, 10.5, 90.2, 20, 40, 80.7]


@pytest.fixture
def read_json_seeds(save_file, rgb_image, tmp_path):
    """A function that saves a JSON document and returns the seeds of the images a and b by name."""
    save_file("set/a.jpg", rgb_image)
    save_file("set/b.jpg", rgb_image)

    def save_and_read(document, label=None, encoding="utf-8", **options):
        data = document if isinstance(document, bytes) else json.dumps(document).encode(encoding)
        path = save_file("export.json", data)
        return dict(read_single_class_seeds(path, find_images(tmp_path / "set"), label, **options))

    return save_and_read


def make_coco_document(*segmentations, file="a.jpg", height=120):
    return {
        "images": [
            {"id": index, "file_name": name, "height": height, "width": 160}
            for index, name in enumerate([file, "b.jpg"])
        ],
        "categories": [{"id": 1, "name": "cow"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {"id": index, "image_id": 0, "category_id": index + 1, "segmentation": segmentation}
            for index, segmentation in enumerate(segmentations)
        ],
    }


def make_labelme_document(*shapes):
    return {
        "imagePath": "..\\set\\a.jpg",
        "imageHeight": 120,
        "imageWidth": 160,
        "shapes": [
            {"label": label, "shape_type": shape_type, "points": points}
            for label, shape_type, points in shapes
        ],
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "segmentation",
    [[TRIANGLE, [100, 100, 170, 100, 150, 130]], {"size": [120, 160], "counts": [500, 700, 18000]}],
)
def test_coco_mask_matches_pycocotools(read_json_seeds, tmp_path, segmentation):
    seeds = read_json_seeds(make_coco_document(segmentation))["a"]
    oracle = COCO(tmp_path / "export.json")
    assert ((seeds == FOREGROUND) == oracle.annToMask(oracle.anns[0])).all()


@settings(derandomize=True, database=None, deadline=None)
@given(arrays(bool, st.tuples(st.integers(1, 9), st.integers(1, 9))), st.integers(1, 40))
def test_compressed_rle_decodes_exactly(coarse, scale):
    mask = coarse.repeat(scale, axis=0).repeat(scale, axis=1)
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    annotation = {"category_id": 1, "segmentation": {**rle, "counts": rle["counts"].decode()}}
    image = CocoAnnotation("", "", {"height": mask.shape[0], "width": mask.shape[1]}, [annotation], {})
    label_map = image.to_label_map(mask.shape, SkippedAnnotationLog(), "drawn")
    assert (label_map.rasterize({1: 1}, 0) == mask).all()


def test_label_selects_one_coco_category(read_json_seeds):
    document = make_coco_document([[0, 0, 5, 0, 5, 5]], [TRIANGLE])
    for label in ("Dog", 2):
        assert (
            read_json_seeds(document, label)["a"] == read_json_seeds(make_coco_document([TRIANGLE]))["a"]
        ).all()
    with pytest.raises(MultipleClassesError, match="cow, dog"):
        read_json_seeds(document)
    with pytest.raises(CosegmentError, match="They have: cow, dog"):
        read_json_seeds(document, "cat")


def test_image_without_shapes_is_unannotated_but_empty_in_ground_truth(read_json_seeds):
    assert list(read_json_seeds(make_coco_document([TRIANGLE]))) == ["a"]
    assert (read_json_seeds(make_coco_document([TRIANGLE]), is_ground_truth=True)["b"] == BACKGROUND).all()


@pytest.mark.parametrize("file", ["../../a.jpg", "/data/train/A.JPG", "C:\\photos\\a.jpg", "a.png"])
def test_coco_file_name_resolves_only_to_input_images(read_json_seeds, file):
    assert list(read_json_seeds(make_coco_document([TRIANGLE], file=file))) == ["a"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_windows_encoding_is_read(read_json_seeds, encoding):
    assert (
        read_json_seeds(make_coco_document([TRIANGLE]), encoding=encoding)["a"]
        == read_json_seeds(make_coco_document([TRIANGLE]))["a"]
    ).all()


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (b'{"images": [', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        ([1, 2], "neither COCO"),
        ({"images": []}, "'annotations' is missing"),
        (make_coco_document([]), "no segmentation"),
        (make_coco_document([[1, 2, 3]]), "malformed"),
        (make_coco_document([[0, 0, 1e9, 0, 5, 5]]), "far outside"),
        (make_coco_document([[0, 0, 1500, 1500] * 1000]), "over the limit"),
        (make_coco_document({"size": [120, 160], "counts": [5, 5]}), "do not add up"),
        (make_coco_document({"size": [120, 160], "counts": "~~"}), "corrupt"),
        (make_coco_document([TRIANGLE], height=10**9), "over the limit"),
        (make_labelme_document(("cow", "blob", [[0, 0]])), "unknown shape type"),
        (make_labelme_document(("cow", "circle", [[0, 0]])), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_json_error_names_file_and_reason(read_json_seeds, document, message):
    with pytest.raises(CosegmentError, match=rf"export\.json.*{message}"):
        read_json_seeds(document)


def test_oversized_json_is_rejected_before_reading(tmp_path, rgb_image):
    with (tmp_path / "big.json").open("wb") as stream:
        stream.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(CosegmentError, match="over the limit"):
        list(read_single_class_seeds(tmp_path / "big.json", find_images([rgb_image])))


def test_labelme_shapes_are_drawn_in_order(read_json_seeds):
    document = make_labelme_document(
        ("cow", "polygon", [[59, 49], [59, 10], [10, 10], [10, 49]]),
        ("_background_", "polygon", [[20, 20], [29, 20], [29, 29], [20, 29]]),
        ("__ignore__", "rectangle", [[0, 0], [159, 1]]),
        ("tag", "point", [[5, 5]]),
        ("Cow", "mask", [[100, 100], [102, 101]]),
    )
    document["shapes"][-1]["mask"] = base64.b64encode(encode_image(np.ones((2, 3), np.uint8))).decode()
    expected = np.full((120, 160), BACKGROUND)
    expected[10:50, 10:60] = expected[100:102, 100:103] = FOREGROUND
    expected[20:30, 20:30] = BACKGROUND
    expected[:2] = UNKNOWN
    assert (read_json_seeds(document, "cow")["a"] == expected).all()


def test_class_name_variants_are_merged_or_logged(read_json_seeds, caplog):
    names = ["cow", "Cow. ", "ｃｏｗ", "cows"]
    document = make_labelme_document(
        *((name, "polygon", [[index, 0], [index, 1], [index, 2]]) for index, name in enumerate(names))
    )
    assert read_json_seeds(document, "cow")["a"][0, :4].tolist() == [
        FOREGROUND,
        FOREGROUND,
        FOREGROUND,
        BACKGROUND,
    ]
    assert "cows" in caplog.text


def test_labelme_circle_has_expected_area(read_json_seeds):
    seeds = read_json_seeds(make_labelme_document(("cow", "circle", [[80, 60], [110, 100]])))["a"]
    assert (seeds == FOREGROUND).sum() == pytest.approx(np.pi * 50**2, rel=0.03)


@pytest.mark.parametrize("directory", ["set", "copies"])
def test_labelme_file_next_to_images_is_read(save_file, tmp_path, rgb_image, directory):
    for image_directory in ("set", directory):
        save_file(f"{image_directory}/a.jpg", rgb_image)
        save_file(f"{image_directory}/b.jpg", rgb_image)
    document = make_labelme_document(("cow", "polygon", [[0, 0], [0, 9], [9, 9], [9, 0]]))
    save_file(f"{directory}/a.json", json.dumps(document).encode())
    images = find_images(tmp_path / "set", annotation_paths=[tmp_path / directory])
    seeds_by_name = dict(read_single_class_seeds(tmp_path / directory, images))
    assert {name: (seeds == FOREGROUND).sum() for name, seeds in seeds_by_name.items()} == {"a": 100}


@pytest.mark.parametrize("size", [{}, {"height": 0, "width": 0}, {"height": None, "width": None}])
def test_coco_without_size_uses_image_size(read_json_seeds, size):
    document = make_coco_document([TRIANGLE])
    document["images"][0] = {"id": 0, "file_name": "a.jpg", **size}
    assert (read_json_seeds(document)["a"] == read_json_seeds(make_coco_document([TRIANGLE]))["a"]).all()


def test_label_all_merges_categories(read_json_seeds):
    first = [TRIANGLE]
    second = [[100, 100, 150, 100, 150, 115]]
    assert (
        read_json_seeds(make_coco_document(first, second), "all")["a"]
        == read_json_seeds(make_coco_document(first + second))["a"]
    ).all()


@pytest.mark.parametrize(
    ("shape_type", "points"),
    [("rotation", [[99, 5], [140, 9], [135, 40], [95, 35]]), ("cuboid", []), ("circle", [])],
)
def test_invalid_labelme_shape_of_ignored_class_is_not_an_error(read_json_seeds, caplog, shape_type, points):
    cow_shape = ("cow", "circle", [[30, 30], [40, 40]])
    with caplog.at_level("INFO"):
        assert (
            read_json_seeds(make_labelme_document(cow_shape, ("sign", shape_type, points)), "cow")["a"]
            == read_json_seeds(make_labelme_document(cow_shape))["a"]
        ).all()
    assert "sign" in caplog.text


def test_missing_segmentation_of_ignored_category_is_not_an_error(read_json_seeds):
    assert (
        read_json_seeds(make_coco_document([TRIANGLE], []), "cow")["a"]
        == read_json_seeds(make_coco_document([TRIANGLE]))["a"]
    ).all()


@pytest.mark.parametrize("other_shapes", [[], [("sign", "rectangle", [[0, 0], [9, 9]])]])
def test_labelme_line_without_area_is_scribble(save_file, tmp_path, rgb_image, other_shapes):
    shapes = {
        "a": [("cow", "linestrip", [[1, 1], [9, 9]]), *other_shapes],
        "b": [("cow", "circle", [[9, 9], [5, 5]])],
    }
    for name in shapes:
        save_file(f"set/{name}.jpg", rgb_image)
        save_file(f"annotations/{name}.json", json.dumps(make_labelme_document(*shapes[name])).encode())
    seeds = dict(read_single_class_seeds(tmp_path / "annotations", find_images(tmp_path / "set"), "cow"))
    assert (seeds["a"][5, 5], seeds["a"][-1, 0], seeds["b"][-1, 0]) == (FOREGROUND, UNKNOWN, BACKGROUND)


def test_coco_annotations_without_image_are_logged(read_json_seeds, caplog):
    document = make_coco_document([TRIANGLE])
    document["images"].append({"id": 7, "file_name": "gone.jpg"})
    document["annotations"] += [{**document["annotations"][0], "image_id": image_id} for image_id in (7, 8)]
    assert list(read_json_seeds(document)) == ["a"]
    assert "gone.jpg" in caplog.text
    assert "annotations of image 8" in caplog.text


@pytest.mark.parametrize(
    "file",
    [
        "my%20cow%20(1).jpg",
        "images/cb0618f6-my_cow_1.jpg",
        "..\\media\\upload\\4\\cb0618f6-my_cow_1.jpg",
        "images/cb0618f6__my%20cow%20(1).jpg",
        "/data/local-files/?d=set/my%20cow%20%281%29.jpg",
        "https://example.org/set/my%20cow%20(1).jpg?signature=a/b",
        "my-cow-1-_jpg.rf.0123456789abcdef0123456789abcdef.jpg",
    ],
)
def test_file_name_rewritten_by_tool_matches_image(read_json_seeds, save_file, rgb_image, file):
    save_file("set/my cow (1).jpg", rgb_image)
    assert list(read_json_seeds(make_coco_document([TRIANGLE], file=file))) == ["my cow (1)"]
