"""A class keeps its identity, and corrections keep their class, when names, IDs and clusters change."""

import json
import shutil

import numpy as np
import pytest
import yaml
from disc_project import CENTER, SETTINGS, Project, get_class_names, get_classes_by_color, make_images
from PIL import Image
from pycocotools.coco import COCO
from review_client import ReviewClient

import cosegment
from cosegment.output.class_registry import CLASS_REGISTRY_FILE, RELEASED_NAMES_FILE
from cosegment.tasks.model.clustering import cluster_objects


@pytest.fixture(scope="module")
def discovered_template(tmp_path_factory, dask_client):
    """Three orange and two plum discs, whose discovered classes are named. `orange0` is accepted."""
    project = Project(tmp_path_factory.mktemp("discovered"), dask_client)
    result = project.segment(make_images(orange=3, plum=2), objects=2)
    assert get_classes_by_color(result) == {("orange", "object 1"), ("plum", "object 2")}
    reviewer = project.open_review()
    reviewer.session.rename_classes({1: "cow", 2: "bus"})
    reviewer.post_action("accept", "orange0")
    return project


@pytest.fixture(scope="module")
def annotated_template(tmp_path_factory, dask_client):
    """Orange discs are annotated as "Cow" and plum ones as "Dog". `orange2` is accepted."""
    project = Project(tmp_path_factory.mktemp("annotated"), dask_client)
    assert get_class_names(project.segment_annotated({"orange0": "Cow", "plum0": "Dog"}))["orange2"] == "Cow"
    project.open_review().post_action("accept", "orange2")
    return project


@pytest.fixture
def discovered(discovered_template, tmp_path):
    shutil.copytree(discovered_template.path, tmp_path, dirs_exist_ok=True)
    return Project(tmp_path, discovered_template.client)


@pytest.fixture
def annotated(annotated_template, tmp_path):
    shutil.copytree(annotated_template.path, tmp_path, dirs_exist_ok=True)
    return Project(tmp_path, annotated_template.client)


def test_reclustering_keeps_names_ids_and_accepted_class(discovered):
    first_run_id = cosegment.status(discovered.output_path / "store.zarr").id
    images = make_images(orange=3, plum=5)
    result = discovered.segment(images, objects=2)
    assert get_classes_by_color(result) == {("orange", "cow"), ("plum", "bus")}
    assert result.classes == {1: "cow", 2: "bus"}

    assert not any(discovered.segment(images, objects=2).seconds.values())
    fetched = cosegment.fetch(discovered.output_path / "store.zarr", first_run_id, discovered.output_path)
    assert get_classes_by_color(fetched) == {("orange", "cow"), ("plum", "bus")}


def test_fetch_of_run_with_other_class_ids_keeps_accepted_class(discovered):
    store_path = discovered.output_path / "store.zarr"
    images = make_images(orange=3, plum=5)
    cosegment.segment(
        images, objects=2, preset="classic", settings=SETTINGS, store=store_path, client=discovered.client
    )
    result = cosegment.fetch(store_path, out=discovered.output_path)
    assert result.classes == {1: "bus", 2: "cow"}
    assert get_classes_by_color(result) == {("orange", "cow"), ("plum", "bus")}
    discovered.open_review()
    assert np.asarray(Image.open(discovered.output_path / "classes/orange0.png"))[CENTER] == 2


def test_name_of_absent_class_is_not_reused_and_returns_with_its_images(discovered):
    result = discovered.segment(make_images(orange=3, lime=2), objects=2)
    assert get_classes_by_color(result) == {("orange", "cow"), ("lime", "object 2")}
    result = discovered.segment(make_images(orange=3, lime=2, plum=2), objects=3)
    assert get_classes_by_color(result) == {("orange", "cow"), ("lime", "object 2"), ("plum", "bus")}


def test_single_discovered_class_keeps_its_name(discovered):
    assert discovered.segment(make_images(orange=3), objects=1).classes == {1: "cow"}
    discovered.open_review().session.rename_classes({1: "fruit"})
    assert cosegment.rerun(discovered.output_path, client=discovered.client).classes == {1: "fruit"}


def test_reclustering_within_group_keeps_accepted_class(tmp_path, dask_client):
    project = Project(tmp_path, dask_client)
    for counts in {"orange": 3, "plum": 2}, {"orange": 3, "plum": 5}:
        images = {f"group/{name}": image for name, image in make_images(**counts).items()}
        result = project.segment(images, objects=2, groups=True)
        assert get_classes_by_color(result) == {("group/orange", "object 1"), ("group/plum", "object 2")}
        project.open_review().post_action("accept", "group/orange0")


def test_reclustering_that_merges_corrected_class_raises_until_user_answers(discovered, monkeypatch):
    def merge_clusters(*arguments):
        merge_matrix = np.float32([[1, 0, 0], [0, 1, 0], [0, 1, 0]])
        return {index: fractions @ merge_matrix for index, fractions in cluster_objects(*arguments).items()}

    monkeypatch.setattr("cosegment.tasks.model.fit.cluster_objects", merge_clusters)
    images = make_images(orange=4, plum=2)
    previous_manifest = (discovered.output_path / "run.json").read_bytes()
    with pytest.raises(cosegment.CosegmentError, match=r"'cow'.*Increase objects.*class-mapping\.json"):
        discovered.segment(images, objects=2)
    assert (discovered.output_path / "run.json").read_bytes() == previous_manifest

    discovered.write_mapping(cow="cow")
    assert get_class_names(discovered.segment(images, objects=2))["orange0"] == "cow"


def test_names_of_release_for_absent_images_are_restored(discovered):
    manifest = json.loads((discovered.output_path / "run.json").read_text())
    image_keys = [image["picture"] for image in manifest["photos"] if image["name"].startswith("plum")]
    shutil.rmtree(discovered.output_path)
    discovered.segment(make_images(orange=2))
    assert not (discovered.output_path / CLASS_REGISTRY_FILE).exists()
    (discovered.output_path / RELEASED_NAMES_FILE).write_text(json.dumps({"bus": [1, image_keys]}))
    result = discovered.segment(make_images(orange=3, plum=2), objects=2)
    assert get_classes_by_color(result) == {("orange", "object 1"), ("plum", "bus")}


def test_correction_in_inference_output_follows_class_renamed_in_model(discovered):
    images = {"new": make_images(plum=4)["plum3"]}
    output_path = discovered.path / "applied"
    cosegment.apply(discovered.output_path, images, output_path, client=discovered.client)
    ReviewClient(output_path, discovered.client).post_action("accept", "new")
    discovered.open_review().session.rename_classes({1: "bus", 2: "coach"})
    result = cosegment.apply(discovered.output_path, images, output_path, client=discovered.client)
    assert get_class_names(result) == {"new": "coach"}


def test_class_map_copied_to_accepted_keeps_its_named_class(discovered):
    discovered.open_review().session.rename_classes({1: "", 2: "bus"})
    shutil.copy(discovered.output_path / "classes/plum0.png", discovered.output_path / "accepted")
    discovered.open_review()
    assert np.asarray(Image.open(discovered.output_path / "classes/plum0.png"))[CENTER] == 2
    assert (
        get_class_names(cosegment.rerun(discovered.output_path, client=discovered.client))["plum0"] == "bus"
    )


@pytest.mark.parametrize("new_name", ["cow", "Zebu"])
def test_accepted_mask_follows_renamed_class(annotated, new_name):
    result = annotated.segment_annotated({"orange0": new_name, "plum0": "Dog"})
    assert get_class_names(result)["orange2"] == new_name
    assert result.photos["orange2"].label == "mask"


def test_accepted_mask_follows_class_through_selection_and_merging(annotated):
    names = {"orange0": "Cattle", "plum0": "Dog"}
    assert annotated.segment_annotated(names, label="Cattle").masks["orange2"][CENTER]
    assert not annotated.segment_annotated(names, label="Dog").masks["orange2"].any()
    assert annotated.segment_annotated(names, label="all").masks["orange2"][CENTER]
    assert get_class_names(annotated.segment_annotated(names))["orange2"] == "Cattle"


@pytest.mark.parametrize(
    ("names", "answer"),
    [
        pytest.param({"orange1": "Cattle", "plum0": "Dog"}, "Cattle", id="renamed in another image"),
        pytest.param({"orange0": "Dog", "plum0": "Cow"}, "Dog", id="swapped"),
        pytest.param({"lime0": "Frog", "plum0": "Dog"}, "background", id="removed"),
    ],
)
def test_ambiguous_class_raises_until_user_answers(annotated, names, answer):
    with pytest.raises(cosegment.CosegmentError, match=r"orange2\.png.*'Cow'.*class-mapping\.json"):
        annotated.segment_annotated(names)
    annotated.write_mapping(Cow=answer)
    expected = None if answer == "background" else answer
    assert get_class_names(annotated.segment_annotated(names))["orange2"] == expected
    assert get_class_names(annotated.segment_annotated(names, radius=10))["orange2"] == expected


def test_groups_beyond_class_map_range_have_distinct_classes(tmp_path, dask_client):
    groups = [f"group{index:03}" for index in range(260)]
    # A group has a class even if its images are unreadable, which makes the first 252 cheap.
    for index, group in enumerate(groups):
        path = tmp_path / f"images/{group}/image.png"
        path.parent.mkdir(parents=True)
        path.write_bytes(b"corrupt")
        if index >= 252:
            Image.fromarray(make_images(orange=index - 251)[f"orange{index - 252}"]).save(path)
    project = Project(tmp_path, dask_client)
    result = project.segment(tmp_path / "images", groups=True)
    expected = {f"{group}/image": group for group in groups[252:]}
    assert get_class_names(result) == expected
    assert {
        name: result.classes[image.instances[0]["class"]] for name, image in result.photos.items()
    } == expected

    project.open_review().post_action("accept", "group259/image")
    manifest = json.loads((project.output_path / "run.json").read_text())
    class_ids = {
        image["name"]: image["instances"][0]["class"] for image in manifest["photos"] if image["mask"]
    }
    assert {name: manifest["classes"][str(class_id)] for name, class_id in class_ids.items()} == expected

    cosegment.export(project.output_path, "coco", "yolo")
    coco = COCO(project.output_path / "coco.json")
    assert [
        coco.cats[coco.imgToAnns[image_id][0]["category_id"]]["name"] for image_id in coco.imgs
    ] == groups[252:]
    yolo_names = yaml.safe_load((project.output_path / "yolo/data.yaml").read_text())["names"]
    (label_path,) = project.output_path.glob("yolo/labels/**/group259*.txt")
    assert yolo_names[int(label_path.read_text().split()[0])] == "group259"
    with pytest.raises(cosegment.CosegmentError, match="limit of PASCAL VOC is 254"):
        cosegment.export(project.output_path, "voc")


def test_coco_categories_with_similar_names_stay_distinct(tmp_path, dask_client):
    images = make_images(orange=2, plum=2)
    square = [[16, 12, 32, 12, 32, 28, 16, 28]]
    document = {
        "categories": [{"id": 1, "name": "A"}, {"id": 2, "name": "A."}],
        "images": [
            {"id": image_id, "file_name": f"{name}.png", "height": 40, "width": 48}
            for image_id, name in [(1, "orange0"), (2, "plum0")]
        ],
        "annotations": [
            {"id": key, "image_id": key, "category_id": key, "segmentation": square} for key in (1, 2)
        ],
    }
    annotation_path = tmp_path / "annotations.json"
    annotation_path.write_text(json.dumps(document))
    project = Project(tmp_path, dask_client)
    assert get_classes_by_color(project.segment(images, masks=annotation_path)) == {
        ("orange", "A"),
        ("plum", "A."),
    }

    project.open_review().post_action("accept", "plum1")
    class_directory = shutil.copytree(project.output_path / "classes", tmp_path / "classes")
    assert get_classes_by_color(project.segment(images, masks=class_directory)) == {
        ("orange", "A"),
        ("plum", "A."),
    }
    result = project.segment(images, masks=annotation_path, label="A.")
    assert [result.masks[name].any() for name in ("orange0", "plum0", "plum1")] == [False, True, True]
