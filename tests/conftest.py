"""Fixtures for all tests: benchmark data, backbone weights and GPU backends."""

import shutil
import signal
import sys
from functools import cache
from pathlib import Path

import pytest
from fake_cupy import FakeCupy, compile_kernels

from cosegment.core.errors import CosegmentError
from cosegment.pipeline.runtime import gpu_pool
from cosegment.storage.models.weights import SAM2_MODEL_ID, PretrainedWeights
from cosegment.tasks.numerics.device import open_gpu

pytest_plugins = ["workspace"]

# A shell's background jobs ignore SIGINT, and the subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_data():
    """The benchmark data, which is not part of the repository."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the benchmark data in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def backbone_weights():
    """The default backbone's weights, downloaded on first use."""
    return resolve_weights_or_skip("facebook/dinov2-small")


@pytest.fixture(scope="session")
def sam2_weights():
    """SAM 2's weights, downloaded on first use."""
    return resolve_weights_or_skip(SAM2_MODEL_ID)


def resolve_weights_or_skip(model_id):
    try:
        return PretrainedWeights.resolve(model_id, None)
    except CosegmentError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def cpu_compiled_kernels(tmp_path_factory):
    """The CUDA kernels by name, compiled for the CPU."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return compile_kernels(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def fake_cupy(cpu_compiled_kernels, monkeypatch):
    """Replace CuPy with a fake that has one GPU. Set `device_names` before the first probe to change that."""
    cupy = FakeCupy(cpu_compiled_kernels)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(gpu_pool, "_get_cached_pool", cache(gpu_pool.GpuPool))
    return cupy


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu_backend(request):
    """Run the test once with the fake CuPy and once with the real one."""
    if request.param == "fake":
        request.getfixturevalue("fake_cupy")
    elif reason := gpu_pool.get_gpu_pool().get_probe_result().get_unavailable_reason():
        pytest.skip(reason)


@pytest.fixture
def gpu(gpu_backend):
    """The first GPU, opened for the test's thread."""
    return open_gpu(0)
