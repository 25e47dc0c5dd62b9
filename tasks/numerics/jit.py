"""Just-in-time compilation with Numba. Kernels release the GIL, because local workers are threads."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit  # Not imported lazily: two threads that import Numba concurrently can deadlock.
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):
    """Numba's disk cache, except that a corrupt entry is a cache miss and a failed write is ignored."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling corrupt bytes can raise any exception.
            with suppress(OSError):
                self.flush()  # An empty index lets the recompiled kernel be saved.
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # The disk is full, or the index is corrupt and cannot be replaced.
            super().save_overload(sig, data)


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a `numba.njit` decorator with `options` that caches the machine code on disk where possible.

    Restrict kernels to scalar loops. Each whole-array operation adds up to seconds of compilation.
    """
    options |= {"nogil": True, "no_cfunc_wrapper": True}

    def decorator(function: Callable[..., Any]) -> Any:
        kernel: Any = njit(function, **options)
        with suppress(RuntimeError):  # Neither the installation nor the user's cache directory is writable.
            kernel._cache = _OptionalCache(function)  # As `cache=True`, which has no parameter for the class.
        return kernel

    return decorator
