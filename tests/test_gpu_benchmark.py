"""The parts of benchmarks/gpu.py that can be checked without a GPU."""

from argparse import Namespace
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path


def test_command_line_timing_passes_each_device_to_the_cli(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    benchmark = import_module("gpu")
    for subdirectory in ("images", "truth"):
        (tmp_path / "pascal/aero" / subdirectory).mkdir(parents=True)
    commands = []
    monkeypatch.setattr("speed.run_cli", lambda *arguments: commands.append(arguments))
    monkeypatch.setattr(benchmark, "start_gpu_worker", nullcontext)
    monkeypatch.setattr(benchmark, "segment_on_worker", lambda *_: (1.0, None))
    benchmark.print_timing(Namespace(data=tmp_path, classes=["aero"]))
    assert {arguments[-2:] for arguments in commands} == {("--device", "cpu"), ("--device", "gpu")}
