"""The manual's commands and code, run on small images with the preset that needs no download."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cosegment
from cosegment.cli.commands import main
from cosegment.core.schema import get_stored_fields

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXECUTED_LANGUAGES = "sh|python"
COMMANDS_WITH_PRESET = ("demo", "run", "video", "submit")
FUNCTIONS_WITH_PRESET = ("segment", "segment_video", "submit")
# For each page with executable blocks, the number of files that they write, by glob pattern.
EXPECTED_FILE_COUNTS = {
    "README.md": {},
    "docs/index.md": {"demo/masks/*.png": 8, "out/masks/*.png": 4},
    "docs/contributing.md": {},
    "docs/guides/annotations.md": {
        "out/masks/*.png": 4,
        "by-class/masks/discs/*.png": 4,
        "voc/masks/*/*.png": 4,
        "discovered/classes/*.png": 4,
    },
    "docs/guides/correspondence.md": {"out/masks/*.png": 4},
    "docs/guides/export.md": {
        "out/yolo/labels/val/*.txt": 1,
        "edited/masks/*.png": 4,
        "products/cutouts/*.jpg": 4,
        "products/soft/*.png": 4,
        "out/*.csv": 2,
    },
    "docs/guides/inference.md": {"new-out/masks/*.png": 1},
    "docs/guides/scaling.md": {"fetched/masks/*.png": 4},
    "docs/guides/video.md": {"clip-out/masks/*.png": 4, "clip-out/overlay.mp4": 1},
}


def find_code_blocks(page, language_pattern):
    """Return the language and text of each matching fenced block, in page order."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in blocks if re.fullmatch(language_pattern, language)]


def split_command_lines(code):
    return [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]


def save_example_inputs(workspace):
    """Create the files that the examples cite."""
    shutil.copytree(workspace / "photos", workspace / "images")
    shutil.copytree(workspace / "photos", workspace / "animals/discs")
    workspace.save_image("new-images/new.png", workspace.make_scene(4)[0])
    workspace.save_voc_dataset()
    workspace.save_image("frame-masks/00000.png", workspace.save_video())
    workspace.save_image("masks/img_00.png", workspace.read_mask("truth/img_00.png"))

    scribbles = np.zeros((72, 96, 4), np.uint8)
    scribbles[30:38, 40:46] = 255, 0, 0, 255
    scribbles[:4] = 0, 255, 0, 255
    workspace.save_image("scribbles/img_01.png", scribbles)

    rectangle = {"label": "disc", "shape_type": "rectangle", "points": [[21, 15], [55, 49]]}
    (workspace / "boxes").mkdir()
    (workspace / "boxes/img_00.json").write_text(json.dumps({"shapes": [rectangle]}))


@pytest.fixture
def run_examples(workspace, dask_client, monkeypatch):
    """A function that runs a page's `sh` and `python` blocks, and returns the Python variables."""
    save_example_inputs(workspace)
    monkeypatch.chdir(workspace.path)
    for name in FUNCTIONS_WITH_PRESET:
        monkeypatch.setattr(cosegment, name, partial(getattr(cosegment, name), preset="classic"))

    def run_page(page_name):
        variables = {}
        for language, code in find_code_blocks(ROOT / page_name, EXECUTED_LANGUAGES):
            code = code.replace("tcp://scheduler:8786", dask_client.scheduler.address)
            code = code.replace("s3://bucket/store", str(workspace / "bucket"))
            assert "s3://" not in code
            if language == "python":
                exec(code, variables)
                continue
            for program, command, *arguments in split_command_lines(code):
                assert program == "cosegment"
                preset_options = ["--preset", "classic"] if command in COMMANDS_WITH_PRESET else []
                workspace.run_cli_expect_success(command, *arguments, *preset_options)
        return variables

    return run_page


def test_expected_file_counts_cover_every_page_with_examples():
    pages = [page for page in PAGES if find_code_blocks(page, EXECUTED_LANGUAGES)]
    assert {page.relative_to(ROOT).as_posix() for page in pages} == EXPECTED_FILE_COUNTS.keys()


@pytest.mark.parametrize("page_name", [name for name, counts in EXPECTED_FILE_COUNTS.items() if counts])
def test_examples_on_small_images_write_expected_files(workspace, run_examples, page_name):
    run_examples(page_name)
    expected = EXPECTED_FILE_COUNTS[page_name]
    assert {pattern: len(list(workspace.path.glob(pattern))) for pattern in expected} == expected


def test_readme_example_on_small_images_returns_mask(workspace, run_examples):
    variables = run_examples("README.md")
    assert (variables["mask"] == workspace.read_mask("truth/img_01.png")).mean() > 0.95


def test_contributing_example_serializes_under_stored_names(run_examples):
    record = run_examples("docs/contributing.md")["ExampleRecord"](image_count=3)
    assert get_stored_fields(record) == {"photos": 3, "threshold": 0.5}


def test_correspondence_example_on_small_images_transfers_mask(workspace, run_examples):
    variables = run_examples("docs/guides/correspondence.md")
    disc = workspace.read_mask("truth/img_02.png")
    assert all(disc[y, x] for x, y in variables["points"].round().astype(int))
    assert (variables["mask"] == disc).mean() > 0.95
    assert ((variables["pixel_scores"] > 0.5) == disc).mean() > 0.95


def test_commands_in_console_blocks_parse():
    blocks = [code for page in PAGES for _, code in find_code_blocks(page, "console")]
    commands = [
        words[1:] for code in blocks for words in split_command_lines(code) if words[:1] == ["cosegment"]
    ]
    assert commands
    parent = main.context_class(main, **main.context_settings)
    for name, *arguments in commands:
        main.commands[name].make_context(name, arguments, parent)
