"""The benchmark scripts depend on private names, so a rename in the source can break them."""

from importlib import import_module
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture(autouse=True)
def benchmark_import_path(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARK_DIRECTORY.glob("*.py")))
def test_benchmark_module_imports(name):
    if name == "sam2_comparison":
        pytest.importorskip("torch")
        pytest.importorskip("transformers")
    assert Path(import_module(name).__file__).parent == BENCHMARK_DIRECTORY


def test_ablation_patch_targets_and_scenarios_exist():
    ablations = import_module("ablations")
    for table in ablations.TABLES.values():
        for _, patcher, *scenario_names in table:
            # Entering a patcher raises AttributeError if its target is missing.
            with patcher:
                assert scenario_names
                assert set(scenario_names) <= ablations.SCENARIOS.keys()


def test_keypoint_ablation_patches_change_existing_attributes():
    keypoints = import_module("keypoints")
    original = dict(vars(keypoints.correspondence))
    for patcher in keypoints.ABLATIONS.values():
        with patcher:
            assert vars(keypoints.correspondence) != original
