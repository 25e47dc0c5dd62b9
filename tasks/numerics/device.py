"""Compute devices: NumPy on the CPU, or CuPy on one GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

type Array = Any  # A NumPy or CuPy array.

THREADS_PER_BLOCK = 256  # A whole number of warps that every CUDA device accepts.


@dataclass(frozen=True, eq=False)
class Device:
    """An array library and its transfer functions.

    Attributes
    ----------
    name : str
        "cpu", or the GPU's product name.
    xp : module
        `numpy` or `cupy`.
    to_numpy : callable
        Copies a device array to the host.
    copy_from_host : callable
        Fills a device array from a host array of the same dtype and shape.
    """

    name: str
    xp: Any
    to_numpy: Callable[[Array], np.ndarray]
    copy_from_host: Callable[[Array, np.ndarray], None]


CPU = Device("cpu", np, np.asarray, np.copyto)


def open_gpu(index: int) -> Device:
    """Make the GPU `index` current for the calling thread, and check that it runs a kernel.

    CUDA also lists devices whose compute capability it does not support. Those raise here.
    """
    import cupy

    cupy.cuda.Device(index).use()
    cupy.cuda.Stream(non_blocking=True).use()  # The default stream does not support graph capture.
    ones = cupy.ones((2, 2), np.float32)
    if (total := float((ones @ ones).sum())) != 8:
        raise RuntimeError(f"a test matrix product sums to {total}, expected 8")
    name = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
    return Device(name, cupy, cupy.asnumpy, cupy.ndarray.set)


def get_cuda_kernel(gpu: Device, name: str) -> Callable[..., None]:
    """Return a launcher for the kernel `name` of kernels.cu.

    The launcher takes the thread count, then the kernel's remaining integer and array arguments.
    """

    def launch_kernel(thread_count: int, *arguments: Array) -> None:
        # CUDA does not check argument types, so each kernel's name ends in the dtypes of its arrays.
        dtype_suffix = "".join(value.dtype.str[1:] for value in arguments if not isinstance(value, int))
        kernel = _compile_cuda_kernel(gpu, f"{name}_{dtype_suffix}")
        kernel_arguments = tuple(
            np.int32(value) if isinstance(value, int) else value for value in (thread_count, *arguments)
        )
        block_count = thread_count // THREADS_PER_BLOCK + 1
        kernel((block_count,), (THREADS_PER_BLOCK,), kernel_arguments)

    return launch_kernel


@cache
def _compile_cuda_kernel(gpu: Device, name: str) -> Callable[..., None]:
    source = files(__package__).joinpath("kernels.cu").read_text()
    return gpu.xp.RawModule(code=source).get_function(name)
