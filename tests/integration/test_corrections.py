"""Corrections are bound to the content of an image, not to its name."""

import shutil
import time

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from write_failures import fail_writes

import cosegment
from cosegment.storage.output.corrections import Correction, CorrectionStore, ImageIdentity
from cosegment.storage.output.directory import OutputDirectory

# No run predicts this mask, so it reveals which images a correction was applied to.
SENTINEL_MASK = np.zeros((72, 96), bool)
SENTINEL_MASK[5:25, 60:90] = True


def find_sentinel_masks(workspace):
    """Return the file names of the output masks that equal `SENTINEL_MASK`."""
    return [
        name
        for name in workspace.list_masks()
        if np.array_equal(workspace.read_mask(f"out/masks/{name}"), SENTINEL_MASK)
    ]


def open_corrections(directory, **keys_by_name):
    identities = {name: ImageIdentity(key, "", "", lambda _: None) for name, key in keys_by_name.items()}
    return CorrectionStore(OutputDirectory(directory), identities)


@pytest.fixture(params=["bound", "unbound"])
def corrected_workspace(workspace_with_run, request):
    """A run whose `img_00` has an accepted mask. The first release saved only unbound corrections."""
    workspace_with_run.run_classic_preset()
    workspace_with_run.save_image("out/accepted/img_00.png", SENTINEL_MASK)
    if request.param == "bound":
        workspace_with_run.run_classic_preset()
    return workspace_with_run


@pytest.mark.parametrize("change", ["different", "rotated", "shifted"])
def test_correction_of_replaced_image_is_orphaned_until_image_returns(corrected_workspace, change):
    workspace = corrected_workspace
    pixels = workspace.make_scene(0)[0]
    replacements = {
        "different": workspace.make_scene(4)[0],
        "rotated": pixels[::-1, ::-1],
        "shifted": np.roll(pixels, 2, axis=1),
    }
    workspace.save_image("photos/img_00.png", replacements[change])
    assert "out/shelved/1" in workspace.run_classic_preset().stderr
    assert find_sentinel_masks(workspace) == []
    assert "shelved" not in workspace.run_classic_preset().stderr

    workspace.save_image("photos/restored.png", pixels)
    workspace.run_classic_preset()
    assert find_sentinel_masks(workspace) == ["restored.png"]
    assert (workspace / "out/accepted/restored.png").exists()
    assert not (workspace / "out/shelved").exists()


def test_correction_survives_rename_metadata_change_and_reencoding(corrected_workspace):
    workspace = corrected_workspace
    image_directory = workspace / "photos"
    (image_directory / "img_00.png").rename(image_directory / "temporary")
    (image_directory / "img_01.png").rename(image_directory / "img_00.png")
    (image_directory / "temporary").rename(image_directory / "img_01.png")
    workspace.run_classic_preset()
    assert find_sentinel_masks(workspace) == ["img_01.png"]

    image = Image.fromarray(workspace.make_scene(0)[0])
    metadata = PngInfo()
    metadata.add_text("Author", "user")
    image.save(image_directory / "img_01.png", pnginfo=metadata)
    workspace.run_classic_preset()
    assert find_sentinel_masks(workspace) == ["img_01.png"]

    (image_directory / "img_01.png").unlink()
    image.save(image_directory / "img_01.jpg")
    workspace.run_classic_preset()
    assert find_sentinel_masks(workspace) == ["img_01.png"]


def test_correction_of_renamed_and_recompressed_image_is_orphaned_until_user_confirms(corrected_workspace):
    workspace = corrected_workspace
    (workspace / "photos/img_00.png").unlink()
    workspace.save_image("photos/copy.jpg", workspace.make_scene(0)[0])
    assert "move out/shelved/1/accepted/img_00.png to out/accepted/copy.png" in (
        workspace.run_classic_preset().stderr
    )
    assert find_sentinel_masks(workspace) == []

    (workspace / "out/accepted").mkdir()
    (workspace / "out/shelved/1/accepted/img_00.png").rename(workspace / "out/accepted/copy.png")
    workspace.run_classic_preset()
    assert find_sentinel_masks(workspace) == ["copy.png"]


@pytest.mark.parametrize(
    ("corrected_file", "replacement_file", "other_files"),
    [
        ("part.png", "part.png", []),
        ("part.png", "part.bmp", []),
        ("part.jpg", "part.jpg", []),
        ("part.jpg", "next.jpg", []),
        ("part.png", "part.jpg", ["other.png"]),
    ],
)
def test_correction_is_not_transferred_to_image_with_another_thin_scratch(
    workspace, corrected_file, replacement_file, other_files
):
    def save_part(file_name, scratch_row):
        pixels = np.asarray(Image.fromarray(workspace.make_scene(0)[0]).resize((1536, 1152))).copy()
        pixels[scratch_row, 100:300] += 20
        workspace.save_image(f"parts/{file_name}", pixels)

    def list_annotated_images():
        result = cosegment.segment(
            workspace / "parts", workspace / "out", preset="classic", settings={"working_side": 64}
        )
        return [name for name, image in result.photos.items() if image.label]

    for file_name in other_files:
        save_part(file_name, 60)
    save_part(corrected_file, 100)
    workspace.save_image("out/accepted/part.png", np.kron(SENTINEL_MASK, np.ones((16, 16), bool)))
    assert list_annotated_images() == ["part"]

    (workspace / "parts" / corrected_file).unlink()
    save_part(replacement_file, 140)
    assert list_annotated_images() == []
    assert (workspace / "out/shelved/1/accepted/part.png").exists()


def test_correction_survives_rename_without_store(corrected_workspace):
    workspace = corrected_workspace
    shutil.rmtree(workspace / "out/store.zarr")
    (workspace / "photos/img_00.png").rename(workspace / "photos/moved.png")
    workspace.save_image("photos/img_00.png", workspace.make_scene(4)[0])
    workspace.run_classic_preset()
    assert find_sentinel_masks(workspace) == ["moved.png"]


def test_correction_written_after_image_replacement_applies_to_new_image(workspace_with_run):
    workspace = workspace_with_run
    workspace.run_classic_preset()
    workspace.save_image("photos/img_00.png", workspace.make_scene(4)[0])
    time.sleep(0.05)  # Longer than the file system's timestamp resolution.
    workspace.save_image("out/accepted/img_00.png", SENTINEL_MASK)
    workspace.run_classic_preset()
    assert find_sentinel_masks(workspace) == ["img_00.png"]


def test_correction_is_not_transferred_to_near_duplicate_from_same_run(workspace_with_run):
    workspace = workspace_with_run
    workspace.save_image("photos/copy.jpg", workspace.make_scene(0)[0])
    workspace.save_image("out/accepted/img_00.png", SENTINEL_MASK)
    workspace.run_classic_preset()
    (workspace / "photos/img_00.png").unlink()
    workspace.run_classic_preset()
    assert find_sentinel_masks(workspace) == []


def test_video_corrections_are_matched_by_frame_content_not_index(workspace):
    frames = [np.roll(workspace.make_scene(0)[0], 3 * index, axis=1) for index in range(4)]
    cosegment.segment_video(frames[:3], workspace / "out", preset="classic")
    workspace.save_image("out/accepted/0.png", SENTINEL_MASK)
    scribbles_png = workspace.save_image("out/scribbles/2.png", SENTINEL_MASK.astype(np.uint8)).read_bytes()

    result = cosegment.segment_video(frames[1:], workspace / "out", preset="classic")

    assert [frame_result.label for frame_result in result.photos.values()] == [None, "scribbles", None]
    assert (workspace / "out/scribbles/1.png").read_bytes() == scribbles_png


def test_correction_survives_group_rename_but_is_not_transferred_to_other_group(workspace):
    command = ("run", "set", "-o", "out", "--groups", "--preset", "classic")
    for group in ("cats", "dogs"):
        workspace.save_image(f"set/{group}/both.png", workspace.make_scene(0)[0])
    workspace.save_image("out/accepted/cats/both.png", SENTINEL_MASK)
    workspace.run_cli_expect_success(*command)
    assert find_sentinel_masks(workspace) == ["cats/both.png"]

    (workspace / "set/cats").rename(workspace / "set/felines")
    workspace.run_cli_expect_success(*command)
    assert find_sentinel_masks(workspace) == ["felines/both.png"]

    shutil.rmtree(workspace / "set/felines")
    workspace.run_cli_expect_success(*command)
    assert find_sentinel_masks(workspace) == []


def test_conflicting_corrections_apply_newer_and_back_up_older(corrected_workspace):
    workspace = corrected_workspace
    (workspace / "photos/img_00.png").rename(workspace / "photos/new.png")
    workspace.save_image("out/accepted/new.png", ~SENTINEL_MASK)
    workspace.run_classic_preset()
    assert np.array_equal(workspace.read_mask("out/masks/new.png"), ~SENTINEL_MASK)
    (backup_path,) = (workspace / "out/edited").rglob("*.png")
    assert np.array_equal(workspace.read_mask(backup_path), SENTINEL_MASK)


def test_correction_also_passed_as_annotation_survives_rename(corrected_workspace):
    workspace = corrected_workspace
    (workspace / "photos/img_00.png").rename(workspace / "photos/moved.png")
    workspace.save_image("photos/img_00.png", workspace.make_scene(4)[0])
    command = ("run", "photos", "-o", "out", "--preset", "classic", "--masks", "out/accepted")
    assert "Run again" in workspace.run_cli(*command).stderr
    workspace.run_cli_expect_success(*command)
    assert find_sentinel_masks(workspace) == ["moved.png"]


def test_reconcile_files_recovers_from_crash_at_any_step_of_name_swap(tmp_path):
    first_correction = Correction(b"1", b"2")
    second_correction = Correction(b"3", b"4")
    for step_count in range(200):
        directory = tmp_path / str(step_count)
        open_corrections(directory, a="x").save("a", first_correction)
        open_corrections(directory, b="y").save("b", second_correction)
        with fail_writes(directory, step_count):
            open_corrections(directory, a="y", b="x").reconcile_files(dict)
            break
        recovered = open_corrections(directory, a="y", b="x")
        recovered.reconcile_files(dict)
        assert recovered.read("a") == second_correction
        assert recovered.read("b") == first_correction
    assert 10 < step_count < 199


def test_fetch_applies_accepted_masks_and_scribbles(workspace_with_run):
    workspace = workspace_with_run
    workspace.save_image("out/accepted/img_00.png", SENTINEL_MASK)
    workspace.save_image("out/scribbles/img_01.png", SENTINEL_MASK.astype(np.uint8))
    uncorrected_mask = workspace.read_mask("out/masks/img_02.png")

    result = cosegment.fetch(workspace / "out/store.zarr", out=workspace / "out")

    assert find_sentinel_masks(workspace) == ["img_00.png"]
    assert np.array_equal(result.masks["img_00"], SENTINEL_MASK)
    assert (result.photos["img_00"].label, result.photos["img_00"].confidence) == ("mask", 1)
    assert workspace.read_mask("out/masks/img_01.png")[SENTINEL_MASK].all()
    assert np.array_equal(workspace.read_mask("out/masks/img_02.png"), uncorrected_mask)


def test_fetch_applies_accepted_mask_when_source_image_is_missing(workspace_with_run):
    workspace = workspace_with_run
    workspace.run_classic_preset()
    workspace.save_image("out/accepted/img_00.png", SENTINEL_MASK)
    shutil.rmtree(workspace / "photos")
    cosegment.fetch(workspace / "out/store.zarr", out=workspace / "out")
    assert find_sentinel_masks(workspace) == ["img_00.png"]
