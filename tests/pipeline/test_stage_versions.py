"""A key identifies one result: compare the working tree with the last commit that changed an `@stage` line.

Both run here, on the same libraries and processor, so their records can be compared byte for byte.
In a shallow or squashed history the reference is the oldest available commit, which may be HEAD.
The comparison then checks only uncommitted changes and determinism.
"""

import ast
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import pytest
import stage_runs

from cosegment.tasks.networks import sam2
from cosegment.tasks.networks.mask_proposals import MaskProposals

ROOT = Path(__file__).parents[2]
RUN_RECORD_PREFIXES = "job-", "outcome-", "needs-"  # keyed by a random run id


@dataclass(frozen=True)
class Declaration:
    name: str
    version: int
    path: Path
    line_number: int


@dataclass(frozen=True)
class RunResult:
    declarations: list[Declaration]
    called_functions: set[tuple[Path, int]]
    records: dict[str, bytes]

    def list_versions(self):
        return sorted((declaration.name, declaration.version) for declaration in self.declarations)

    def list_uncalled_declarations(self):
        return [
            declaration
            for declaration in self.declarations
            if (declaration.path, declaration.line_number) not in self.called_functions
        ]


def list_modules(tree):
    return (tree / "src").rglob("*.py", recurse_symlinks=True)


def find_declarations(tree):
    """Parse each `@stage(...)`. Several functions can declare the same stage name."""
    for path in list_modules(tree):
        for node in ast.walk(ast.parse(path.read_bytes())):
            for decorator in getattr(node, "decorator_list", ()):
                if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "stage":
                    arguments = dict(zip(("name", "version"), decorator.args, strict=False))
                    arguments |= {keyword.arg: keyword.value for keyword in decorator.keywords}
                    name, version = (ast.literal_eval(arguments[key]) for key in ("name", "version"))
                    yield Declaration(name, version, path.resolve(), node.decorator_list[0].lineno)


def read_records(directory):
    chunks = directory.glob("store/records/*/c.0")
    records = {chunk.parent.name: chunk.read_bytes() for chunk in chunks}
    return {key: data for key, data in records.items() if not key.startswith(RUN_RECORD_PREFIXES)}


def get_prefixes(keys):
    return {key.partition("-")[0] for key in keys}


def find_changed_stages(actual, expected):
    return get_prefixes(key for key in actual.keys() & expected.keys() if actual[key] != expected[key])


def run_stages(tree, directory):
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    subprocess.run([sys.executable, stage_runs.__file__], cwd=directory, env=environment, check=True)
    locations = json.loads((directory / "called_functions.json").read_text())
    called_functions = {(Path(name).resolve(), line_number) for name, line_number in locations}
    return RunResult(list(find_declarations(tree)), called_functions, read_records(directory))


def run_git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout


def copy_numba_cache(tree):
    """Reuse the kernels of unchanged modules. Numba validates its cache by the source's mtime and size."""
    for path in list_modules(tree):
        original = ROOT / path.relative_to(tree)
        if original.is_file() and original.read_bytes() == path.read_bytes():
            shutil.copystat(original, path)
            for cache_file in original.parent.glob(f"__pycache__/{original.stem}.*.nb[ic]"):
                (path.parent / "__pycache__").mkdir(exist_ok=True)
                shutil.copy(cache_file, path.parent / "__pycache__")


def extract_reference_tree(tree):
    """Extract the whole commit, so that modules added, moved or deleted since then have no effect."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git and a checkout")
    log_options = "-1", "--root", "--find-renames", "--no-patch", "--format=%H", "-G^@stage"
    commit = run_git("log", *log_options, "--", "*.py", ":!tests").decode().strip()
    assert commit, "no commit changes a line that starts with @stage"
    with tarfile.open(fileobj=io.BytesIO(run_git("archive", commit))) as archive:
        archive.extractall(tree)
    copy_numba_cache(tree)
    return tree


@pytest.mark.timeout(600)  # two source trees, each possibly with an empty Numba cache
def test_stage_records_with_unchanged_versions_equal_reference(backbone_weights, tmp_path_factory):
    actual = run_stages(ROOT, tmp_path_factory.mktemp("actual"))
    stage_names = {declaration.name for declaration in actual.declarations}
    assert stage_names, "no @stage declaration was found"
    assert actual.list_uncalled_declarations() == [], "add a run to stage_runs.py"
    assert stage_names - get_prefixes(actual.records) == set(), "add a run to stage_runs.py"

    reference_tree = extract_reference_tree(tmp_path_factory.mktemp("reference"))
    expected = run_stages(reference_tree, tmp_path_factory.mktemp("expected"))
    assert expected.declarations
    assert expected.list_uncalled_declarations() == [], "the reference run did not use the reference tree"
    assert actual.records.keys() & expected.records.keys(), "the two stores have no key in common"
    assert find_changed_stages(actual.records, expected.records) == set(), (
        "the same key has different bytes: increment the version of the earliest of these stages"
    )
    # An uncommitted version increment changes the keys of that stage and of all that depend on it.
    if actual.list_versions() == expected.list_versions():
        assert get_prefixes(actual.records.keys() ^ expected.records.keys()) == set(), (
            "keys changed without a version change, which invalidates existing stores: "
            "restore them, or increment the version of the earliest of these stages"
        )


def test_record_comparison_with_changed_network_output_reports_dependent_stages(
    tmp_path_factory, monkeypatch
):
    def run_outliner():
        with chdir(directory := tmp_path_factory.mktemp("run")):
            stage_runs.run_outliner()
        return read_records(directory)

    expected = run_outliner()
    monkeypatch.setattr(sam2, "MaskProposals", lambda logits, ious: MaskProposals(-logits, ious))
    changed_stages = find_changed_stages(run_outliner(), expected)
    assert {"box_masks", "sam2"} <= changed_stages
    assert not {"decode", "features", "functional_maps", "sam2_embedding"} & changed_stages
