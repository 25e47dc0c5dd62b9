"""A strict fake of CuPy that computes with NumPy and runs kernels.cu serially, compiled by g++.

Like CuPy, it rejects NumPy operands, arrays on another device, and transfers during graph capture.
"""

import ctypes
import operator
import re
import subprocess
import threading
from contextlib import nullcontext
from functools import partial
from importlib.resources import files
from types import SimpleNamespace

import numpy as np

KERNEL_SOURCE = files("cosegment.tasks.numerics") / "kernels.cu"
C_TYPE_DTYPES = {
    "int": "i4",
    "unsigned": "u4",
    "long long": "i8",
    "unsigned long long": "u8",
    "float": "f4",
    "double": "f8",
}
SERIAL_CUDA_PRELUDE = """
#include <math.h>
#define __global__
#define __device__
static thread_local struct { int x; } blockIdx, blockDim, threadIdx;
static void atomicAdd(double* sum, double value) { *sum += value; }
static void atomicMax(int* target, int value) { if (value > *target) *target = value; }
static int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
#define LAUNCH(name, parameters, arguments) extern "C" void launch_##name parameters { \\
    blockDim.x = threads; \\
    for (blockIdx.x = grid - 1; blockIdx.x >= 0; blockIdx.x--) \\
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) name arguments; }
"""
FUNCTION_NAMES = "arange ascontiguousarray concatenate cumsum exp eye flatnonzero full maximum minimum"
FUNCTION_NAMES += " searchsorted sqrt unique zeros zeros_like"
METHOD_NAMES = "astype clip copy fill max mean ravel reshape sum swapaxes __getitem__ __setitem__"
OPERATOR_NAMES = "add sub mul truediv floordiv mod matmul and or lshift rshift"

# Holds each thread's `device_index`, and its `captured_steps` during graph capture.
thread_state = threading.local()


def compile_kernels(directory):
    """Compile kernels.cu in `directory`, and return a launcher by kernel name that checks argument types."""
    code = KERNEL_SOURCE.read_text()
    signatures = {
        name: parameter_list.split(",")
        for name, parameter_list in re.findall(r"KERNEL (\w+)\(([^)]*)\)", code)
    }
    for name, parameters in signatures.items():
        names = ", ".join(parameter.split()[-1] for parameter in parameters)
        code += f"LAUNCH({name}, (int grid, int threads, {','.join(parameters)}), ({names}))\n"
    library_path = directory / "kernels.so"
    command = ["g++", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-xc++", "-", "-o", library_path]
    subprocess.run(command, input=SERIAL_CUDA_PRELUDE + code, text=True, check=True)
    library = ctypes.CDLL(str(library_path))

    def launch_kernel(name, grid, block, arguments):
        values = []
        for parameter, value in zip(signatures[name], arguments, strict=True):
            c_type = " ".join(parameter.replace("const", "").replace("*", "").split()[:-1])
            assert value.dtype == C_TYPE_DTYPES[c_type]
            assert isinstance(value, np.ndarray) == ("*" in parameter)
            assert value.flags.c_contiguous
            values.append(ctypes.c_void_p(value.ctypes.data) if "*" in parameter else int(value))
        library[f"launch_{name}"](*grid, *block, *values)

    return {name: partial(launch_kernel, name) for name in signatures}


class FakeArray:
    """A device array that wraps a NumPy array and never converts to one implicitly."""

    __array_ufunc__ = None

    def __init__(self, values):
        self.values = values
        self.device_index = thread_state.device_index
        self.shape = values.shape
        self.dtype = values.dtype
        self.size = values.size

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        return bool(copy_to_host(self))

    def __float__(self):
        return float(copy_to_host(self))

    @property
    def T(self):
        return execute_operation(np.transpose, self)

    def set(self, values):
        assert (values.dtype, values.shape) == (self.dtype, self.shape)
        assert self.values.flags.c_contiguous
        self.values[...] = copy_to_device(values).values


def unwrap_arrays(value):
    """Replace each `FakeArray` in `value` with its NumPy array, and reject host arrays."""
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, FakeArray):
        assert value.device_index == thread_state.device_index, "the array is on another GPU"
        return value.values
    return type(value)(map(unwrap_arrays, value)) if isinstance(value, tuple | list) else value


def execute_operation(function, *arguments, **keywords):
    """Call a NumPy `function` on device arrays, and record the call during graph capture."""
    keywords = {name: unwrap_arrays(value) for name, value in keywords.items()}
    step = partial(function, *unwrap_arrays(arguments), **keywords)
    with np.errstate(all="ignore"):
        result = step()
    if isinstance(result, tuple):
        return tuple(map(FakeArray, result))
    result = None if result is None else np.asarray(result)
    if getattr(thread_state, "captured_steps", None) is not None:
        thread_state.captured_steps.append((step, result))
    return None if result is None else FakeArray(result)


def copy_to_device(values):
    assert getattr(thread_state, "captured_steps", None) is None, (
        "transfers are not allowed during graph capture"
    )
    return values if isinstance(values, FakeArray) else FakeArray(np.array(values))


def copy_to_host(array):
    return np.array(unwrap_arrays(copy_to_device(array)))


def wrap_operation(function):
    return lambda *arguments, **keywords: execute_operation(function, *arguments, **keywords)


for name in METHOD_NAMES.split():
    setattr(FakeArray, name, wrap_operation(getattr(np.ndarray, name)))
for name in (*OPERATOR_NAMES.split(), "neg", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(FakeArray, f"__{name}__", wrap_operation(getattr(operator, f"__{name}__")))
for name in OPERATOR_NAMES.split():
    setattr(FakeArray, f"__i{name}__", wrap_operation(getattr(operator, f"__i{name}__")))
    setattr(
        FakeArray,
        f"__r{name}__",
        wrap_operation(lambda b, a, name=name: getattr(operator, f"__{name}__")(a, b)),
    )


class FakeStream:
    """A synchronous stream that supports graph capture."""

    def __init__(self, non_blocking=False):
        pass

    def use(self):
        pass

    def begin_capture(self):
        thread_state.captured_steps = []

    def end_capture(self):
        steps = thread_state.captured_steps
        thread_state.captured_steps = None

        def launch_graph():
            for step, result in steps:
                replayed_result = step()
                if result is not None:
                    result[...] = replayed_result

        return SimpleNamespace(launch=launch_graph)


def create_poisoned_array(shape, dtype=float):
    """Create an array whose values expose reads of uninitialized memory."""
    return np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 2**31 - 1, dtype)


class FakeCupy:
    """The `cupy` module. A GPU whose entry in `device_names` starts with "old" fails to launch kernels."""

    ndarray = FakeArray

    def __init__(self, kernels):
        self.device_names = ["Fake GPU"]
        self.__spec__ = SimpleNamespace()
        self.asarray = copy_to_device
        self.asnumpy = copy_to_host
        self.empty = wrap_operation(create_poisoned_array)
        self.empty_like = wrap_operation(lambda array: create_poisoned_array(array.shape, array.dtype))
        self.argsort = wrap_operation(partial(np.argsort, kind="stable"))
        self.linalg = SimpleNamespace(inv=wrap_operation(np.linalg.inv))
        vars(self).update({name: wrap_operation(getattr(np, name)) for name in FUNCTION_NAMES.split()})
        self.RawModule = lambda code: SimpleNamespace(get_function=lambda name: wrap_operation(kernels[name]))
        self.cuda = SimpleNamespace(
            Device=lambda index: SimpleNamespace(use=partial(self._use_device, index)),
            Stream=FakeStream,
            get_current_stream=FakeStream,
            MemoryPool=lambda: SimpleNamespace(malloc=None),
            using_allocator=nullcontext,
            runtime=SimpleNamespace(
                getDeviceCount=lambda: len(self.device_names),
                getDeviceProperties=lambda index: {"name": self.device_names[index].encode()},
            ),
        )
        self.ones = self._create_ones

    def _use_device(self, index):
        thread_state.device_index = index

    def _create_ones(self, *arguments):
        """Implement `cupy.ones`, which is the first kernel that runs on a device."""
        if self.device_names[thread_state.device_index].startswith("old"):
            raise RuntimeError("no kernel image is available for execution on the device")
        return execute_operation(np.ones, *arguments)
