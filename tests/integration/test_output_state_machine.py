"""Stateful property tests of arbitrary sequences of user actions on one output directory."""

import hashlib
import itertools
import json
import re
import shutil

import numpy as np
import pytest
from disc_project import CENTER, Project, make_images
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from PIL import Image
from write_failures import fail_writes

import cosegment
from cosegment.storage.models.model_zarr import read_models

IMAGE_NAMES = st.sampled_from(["a", "b", "c"])
SCENE_INDICES = range(4)
STORE_PATH = "out/store.zarr"
WRITE_LIMITS = range(0, 100, 3)  # A run makes about 100 writes before its commit point, and as many after.


class OutputDirectoryMachine(RuleBasedStateMachine):
    """A model in which three names refer to three of four scenes, and each user-drawn mask is unique."""

    def __init__(self, workspace):
        super().__init__()
        self.workspace = workspace
        self.output_directory = workspace / "out"
        self.store = str(workspace / STORE_PATH)
        self.input_scenes = {}  # Scene index by image name, in the input directory.
        self.output_scenes = {}  # The same, for the run in the output directory.
        self.scenes_by_run_id = {}
        self.accepted_masks = {}  # By scene index.
        self.user_files = {}  # Relative path by content.
        self.has_unpublished_names = False  # Whether a failed run may have renamed the corrections.
        self.mask_ids = itertools.count(1)
        for scene_index, name in enumerate("abc"):
            self.write_image(name, scene_index)
        self.run_segmentation()

    def write_image(self, name, scene_index, extension="png"):
        for old_path in (self.workspace / "set").glob(f"{name}.*"):
            old_path.unlink()
        self.workspace.save_image(f"set/{name}.{extension}", self.workspace.make_scene(scene_index)[0])
        self.input_scenes[name] = scene_index

    def write_unique_mask(self, relative_path):
        mask = np.zeros((72, 96), bool)
        mask[20:50, 30:60] = True
        mask[0, : next(self.mask_ids)] = True
        path = self.output_directory / relative_path
        if path.exists():
            # A file that the user overwrites does not count as lost.
            self.user_files.pop(path.read_bytes(), None)
        self.workspace.save_image(path, mask)
        self.user_files[path.read_bytes()] = relative_path
        return mask

    def read_manifest(self):
        return json.loads((self.output_directory / "run.json").read_text())

    def list_stems(self, pattern):
        return sorted(path.stem for path in self.output_directory.glob(pattern))

    def export_datasets(self):
        try:
            cosegment.export(self.output_directory, "yolo", "coco")
        except cosegment.CosegmentError as error:
            # The export also fails part way if one of its images has been replaced.
            if not re.search("No such file|has changed", str(error)):
                raise

    def check_masks(self, result):
        self.output_scenes = self.scenes_by_run_id[self.read_manifest()["run"]]
        self.has_unpublished_names = False
        for name, scene_index in self.output_scenes.items():
            mask = self.workspace.read_mask(f"out/masks/{name}.png")
            assert np.array_equal(mask, result.masks[name])
            for accepted_scene_index, accepted_mask in self.accepted_masks.items():
                assert np.array_equal(mask, accepted_mask) == (accepted_scene_index == scene_index)
        self.check_exports()

    def check_exports(self):
        areas = [self.workspace.read_mask(f"out/masks/{name}.png").sum() for name in self.output_scenes]
        coco_path = self.output_directory / "coco.json"
        if coco_path.exists():
            document = json.loads(coco_path.read_text())
            exported_areas = dict.fromkeys((image["id"] for image in document["images"]), 0)
            for annotation in document["annotations"]:
                exported_areas[annotation["image_id"]] += annotation["area"]
            assert list(exported_areas.values()) == areas

    @rule()
    def run_segmentation(self):
        result = cosegment.segment(self.workspace / "set", self.output_directory, preset="classic")
        self.scenes_by_run_id[cosegment.status(self.store).id] = dict(sorted(self.input_scenes.items()))
        self.check_masks(result)

    @rule(age=st.integers(0, 3))
    def fetch_run(self, age):
        recent_runs = cosegment.list_runs(self.store)[-1 - age :]
        self.check_masks(cosegment.fetch(self.store, recent_runs[0].id, self.output_directory))

    @rule(
        command=st.sampled_from(["run", "fetch", "export"]),
        write_limit=st.sampled_from(WRITE_LIMITS),
        is_kill=st.booleans(),
        after_commit=st.booleans(),
    )
    def fail_at_write(self, command, write_limit, is_kill, after_commit):
        oldest_run_id = cosegment.list_runs(self.store)[0].id
        with fail_writes(self.output_directory, write_limit, is_kill, after_commit):
            if command == "run":
                self.run_segmentation()
            elif command == "fetch":
                self.check_masks(cosegment.fetch(self.store, oldest_run_id, self.output_directory))
            else:
                self.export_datasets()
            return
        self.has_unpublished_names |= command != "export"
        self.scenes_by_run_id.setdefault(
            cosegment.status(self.store).id, dict(sorted(self.input_scenes.items()))
        )
        cosegment.suggest(self.output_directory)  # Any access completes an interrupted commit.
        self.output_scenes = self.scenes_by_run_id[self.read_manifest()["run"]]

    @precondition(lambda self: not self.has_unpublished_names)
    @rule(name=IMAGE_NAMES)
    def accept_mask(self, name):
        # If the image has changed since the run, it is ambiguous which scene the mask is for.
        if self.input_scenes[name] == self.output_scenes[name]:
            self.accepted_masks[self.output_scenes[name]] = self.write_unique_mask(f"accepted/{name}.png")

    @rule(name=IMAGE_NAMES)
    def edit_mask(self, name):
        self.write_unique_mask(f"masks/{name}.png")

    @rule(first_name=IMAGE_NAMES, second_name=IMAGE_NAMES)
    def swap_names(self, first_name, second_name):
        if first_name == second_name:
            return
        (first_path,) = (self.workspace / "set").glob(f"{first_name}.*")
        (second_path,) = (self.workspace / "set").glob(f"{second_name}.*")
        temporary_path = first_path.rename(self.workspace / "temporary")
        second_path.rename(second_path.with_stem(first_name))
        temporary_path.rename(first_path.with_stem(second_name))
        scenes = self.input_scenes
        scenes[first_name], scenes[second_name] = scenes[second_name], scenes[first_name]

    @rule(name=IMAGE_NAMES)
    def replace_image(self, name):
        (unused_scene_index,) = set(SCENE_INDICES).difference(self.input_scenes.values())
        self.write_image(name, unused_scene_index)

    @rule(name=IMAGE_NAMES)
    def reencode_image(self, name):
        self.write_image(name, self.input_scenes[name], "bmp")

    @rule()
    def export_coco(self):
        cosegment.export(self.output_directory, "coco")
        self.check_exports()

    @precondition(lambda self: len(self.scenes_by_run_id) > 1)
    @rule(keep_count=st.integers(0, 1))
    def prune_store(self, keep_count):
        cosegment.prune(self.store, keep_count)

    @invariant()
    def check_user_files_exist(self):
        existing_contents = {path.read_bytes() for path in self.output_directory.rglob("*.png")}
        assert [path for content, path in self.user_files.items() if content not in existing_contents] == []

    @invariant()
    def check_result_is_complete(self):
        manifest = self.read_manifest()
        names = sorted(image["name"] for image in manifest["photos"])
        assert not (self.output_directory / "UNFINISHED.txt").exists()
        assert self.list_stems("masks/*") == self.list_stems("classes/*") == names
        assert self.list_stems("instances/*") == names
        for image in manifest["photos"]:
            mask_path = self.output_directory / f"masks/{image['name']}.png"
            if mask_path.read_bytes() not in self.user_files:
                assert hashlib.sha256(mask_path.read_bytes()).hexdigest() == manifest["sha256"][image["name"]]
            for subdirectory in ("classes", "instances"):
                label_map = np.asarray(Image.open(self.output_directory / subdirectory / mask_path.name))
                assert (label_map > 0).mean() == image["area"]
        report = (self.output_directory / "report.html").read_text()
        assert sorted(set(re.findall(r"report_files/(\w+)", report))) == self.list_stems("report_files/*")
        assert manifest["run"] in report
        (model,) = read_models(self.output_directory).values()
        assert sorted(model.image_names) == names
        if (self.output_directory / "yolo").exists():
            assert (self.output_directory / "yolo/data.yaml").exists()
            assert self.list_stems("yolo/**/*.jpg") == names

    def teardown(self):
        self.run_segmentation()


class IdentityMachine(RuleBasedStateMachine):
    """A model in which each color is a class, and images are identified by content, such as "orange0".

    Classes are discovered, and numbered by frequency at first, or else annotated, and numbered by name.
    """

    def __init__(self, project, is_annotated):
        super().__init__()
        self.project = project
        self.is_annotated = is_annotated
        self.store = project.path / "store.zarr"  # It outlives the machine, which saves most computation.
        self.class_names = {"orange": "cow", "plum": "bus"}
        self.contents = list(make_images(orange=3, plum=2))  # The index is the file's number.
        self.runs = []  # The ID, contents and class names of each run.
        self.accepted_masks = {}  # By content.
        self.export_entries = {}  # Split and ID, by content.
        self.run_segmentation()
        self.rename_classes(("cow", "bus"))
        self.accept_mask(0)

    def get_color(self, content):
        return content.rstrip("0123456789")

    def read_class_map(self, index):
        return np.asarray(Image.open(self.project.output_path / f"classes/{index}.png"))

    def run_segmentation(self):
        options = {"objects": 2}
        if self.is_annotated:
            names = {self.contents.index(f"{color}0"): name for color, name in self.class_names.items()}
            options = {"masks": self.project.write_annotations(names)}
        images = make_images(orange=4, plum=4)
        self.project.segment([images[content] for content in self.contents], store=self.store, **options)
        self.runs.append((cosegment.status(self.store).id, self.contents, self.class_names))

    @rule(names=st.permutations(["cow", "bus", "Zebu", "ant"]))
    def rename_classes(self, names):
        new_names = dict(zip(self.class_names, names, strict=False))
        if not self.is_annotated:
            class_ids = {
                color: self.read_class_map(self.contents.index(f"{color}0"))[CENTER] for color in new_names
            }
            self.project.open_review().session.rename_classes(
                {int(class_ids[color]): name for color, name in new_names.items()}
            )
            self.class_names = new_names
        # An annotated class that takes the name of the other one is ambiguous, and raises an error.
        elif all(
            name == self.class_names[color] or name not in self.class_names.values()
            for color, name in new_names.items()
        ):
            self.class_names = new_names
            self.run_segmentation()

    @rule(counts=st.sampled_from([(2, 4), (4, 2), (3, 2), (2, 3)]))
    def recluster_images(self, counts):
        self.contents = list(make_images(orange=counts[0], plum=counts[1]))
        self.run_segmentation()

    @rule(offset=st.integers(1, 4))
    def renumber_files(self, offset):
        self.contents = self.contents[offset:] + self.contents[:offset]
        self.run_segmentation()

    @rule(age=st.integers(0, 3))
    def fetch_run(self, age):
        run_id, self.contents, class_names = self.runs[-1 - age :][0]
        cosegment.fetch(self.store, run_id, self.project.output_path)
        if self.is_annotated:
            self.class_names = class_names

    @rule(index=st.integers(0, 4))
    def accept_mask(self, index):
        self.project.open_review().post_action("accept", str(index))
        self.accepted_masks[self.contents[index]] = self.read_class_map(index) > 0

    @invariant()
    def check_classes_and_splits(self):
        cosegment.export(self.project.output_path, "coco", split=0.4)
        for path in self.project.output_path.glob("coco/annotations/*.json"):
            document = json.loads(path.read_text())
            category_names = {category["id"]: category["name"] for category in document["categories"]}
            for image in document["images"]:
                index = int(image["file_name"].removesuffix(".jpg"))
                content = self.contents[index]
                entry = (path.name, image["id"])
                assert self.export_entries.setdefault(content, entry) == entry
                assert {
                    category_names[annotation["category_id"]]
                    for annotation in document["annotations"]
                    if annotation["image_id"] == image["id"]
                } == {self.class_names[self.get_color(content)]}
                if content in self.accepted_masks:
                    assert np.array_equal(self.read_class_map(index) > 0, self.accepted_masks[content])


def test_any_action_sequence_preserves_accepted_masks_and_user_files(workspace_with_run):
    workspace = workspace_with_run

    def create_machine():
        """Reset the workspace, but keep the stored records, which saves most of the computation."""
        shutil.rmtree(workspace / "set", ignore_errors=True)
        (workspace / STORE_PATH).rename(workspace / "store")
        shutil.rmtree(workspace / "out")
        shutil.rmtree(workspace / "store/runs")
        (workspace / "out").mkdir()
        (workspace / "store").rename(workspace / STORE_PATH)
        return OutputDirectoryMachine(workspace)

    run_machine(create_machine, example_count=8, step_count=25)


@pytest.mark.parametrize("is_annotated", [False, True])
def test_any_action_sequence_preserves_classes_and_splits(tmp_path, dask_client, is_annotated):
    def create_machine():
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return IdentityMachine(Project(tmp_path, dask_client), is_annotated)

    run_machine(create_machine, example_count=2, step_count=10)


def run_machine(create_machine, example_count, step_count):
    hypothesis_settings = settings(
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        max_examples=example_count,
        stateful_step_count=step_count,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(create_machine, settings=hypothesis_settings)
