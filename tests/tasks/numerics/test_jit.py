import errno

import numba
import pytest
from numba.core import caching

from cosegment.tasks.numerics.jit import compile_kernel


def compute_double(x):
    return 2 * x


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def is_loaded_from_cache():
    kernel = compile_kernel()(compute_double)
    assert kernel(21) == 42
    return bool(kernel.stats.cache_hits)


def test_compile_kernel_without_writable_directory_runs_uncached(monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError

    # File permissions would not stop the root user, as whom tests often run.
    with monkeypatch.context() as patch:
        patch.setattr(caching.os, "makedirs", raise_permission_error)
        kernel = compile_kernel()(compute_double)
    assert kernel(21) == 42
    assert numba.extending.is_jitted(kernel)
    assert kernel.stats.cache_path is None


def test_compile_kernel_with_full_disk_runs_uncached(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert [is_loaded_from_cache(), is_loaded_from_cache()] == [False, False]


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_compile_kernel_with_truncated_cache_file_recompiles_once(cache_directory, suffix, kept_fraction):
    assert [is_loaded_from_cache(), is_loaded_from_cache()] == [False, True]
    (path,) = cache_directory.rglob(f"*{suffix}")
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    assert [is_loaded_from_cache(), is_loaded_from_cache()] == [False, True]
