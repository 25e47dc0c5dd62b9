"""Publishing measured tables in docs/benchmarks.md and README.md."""

import re
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SUMMARY_TABLE = """\
| IoU / pixel accuracy | A | B |
|---|---|---|
| Default | {} / 99.0 | 80.0 / 98.0 |
| One mask | 91.0 / 99.1 | 81.0 / 98.1 |
| Five masks | 95.0 / 99.5 | 85.0 / 98.5 |
| `--preset fast` | 70.0 / 97.0 | 60.0 / 96.0 |
"""
SPEED_TABLE = """\
| 66 images | Seconds | Relative time |
|---|---|---|
| `balanced` | 9.5 | 0.61 |
| `fast` | 4.9 | 0.32 |
"""


def format_block(name, table):
    return f"<!-- table: {name} -->\n\n{table}\n<!-- /table -->\n"


def format_page(default_iou):
    summary = format_block("summary", SUMMARY_TABLE.format(default_iou))
    return f"Text\n\n{summary}\nUnmarked\n\n{SUMMARY_TABLE.format(0)}\n{format_block('speed', SPEED_TABLE)}"


@pytest.fixture
def update_tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("update_tables")


@pytest.fixture
def repository(tmp_path):
    """A directory with a benchmarks page, another page with the same text, and a README."""
    (tmp_path / "docs").mkdir()
    for name in ("benchmarks.md", "other.md"):
        (tmp_path / "docs" / name).write_text(format_page(90.0))
    (tmp_path / "README.md").write_text(f"Title\n\n{format_block('headline', '')}\nText\n")
    return tmp_path


def test_publish_tables_replaces_only_the_named_table_on_the_benchmarks_page(update_tables, repository):
    output = f"Log\n<!-- table: summary -->\n\n{SUMMARY_TABLE.format(92.5)}\n"
    output += f"<!-- table: unknown -->\n\n{SPEED_TABLE}"
    assert update_tables.publish_tables(output, repository) == ["unknown"]
    assert (repository / "docs/benchmarks.md").read_text() == format_page(92.5)
    assert (repository / "docs/other.md").read_text() == format_page(90.0)


def test_publish_tables_updates_readme_from_printed_table(update_tables, repository, capsys):
    harness = import_module("harness")
    harness.print_header("66 images", "Seconds", "Relative time", name="speed")
    harness.print_row("`balanced`", 7.0, "0.50")
    harness.print_row("`fast`", 3.5, "0.25")
    assert update_tables.publish_tables(capsys.readouterr().out, repository) == []
    expected = (
        "| IoU, % | A | B | Relative time |\n"
        "|---|---|---|---|\n"
        "| `--preset fast` | 70.0 | 60.0 | 0.25 |\n"
        "| Default | 90.0 | 80.0 | 0.50 |\n"
        "| Five masks | 95.0 | 85.0 |  |\n"
    )
    assert (repository / "README.md").read_text() == f"Title\n\n{format_block('headline', expected)}\nText\n"


def test_readme_headline_matches_benchmarks_page(update_tables):
    tables = update_tables.find_tables((ROOT / "docs/benchmarks.md").read_text())
    readme_tables = update_tables.find_tables((ROOT / "README.md").read_text())
    assert readme_tables == {"headline": update_tables.build_headline_table(tables)}


def test_benchmarks_page_has_each_measured_table_once(update_tables):
    sources = "".join(path.read_text() for path in ROOT.glob("benchmarks/*.py"))
    names = set(re.findall(r'\bname="([\w-]+)"', sources)) | {"paper-icoseg", "paper-msrc", "random-walker"}
    counts = Counter(update_tables.BLOCK_PATTERN.findall((ROOT / "docs/benchmarks.md").read_text()))
    # The GPU tables are optional, because they need hardware that `make benchmarks` does not assume.
    assert {name: count for name, count in counts.items() if not name.startswith("gpu-")} == {
        name: 1 for name in names if not name.startswith("gpu-")
    }


def test_commands_refer_to_existing_scripts(update_tables):
    for command in update_tables.COMMANDS.values():
        assert (ROOT / "benchmarks" / command.split()[0]).is_file()
