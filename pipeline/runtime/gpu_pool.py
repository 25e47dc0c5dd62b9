"""Detection of this process's usable GPUs, and the queue that batches requests for them."""

import shutil
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from typing import Any

from cosegment.core.errors import CosegmentError, format_option
from cosegment.pipeline.stage import BatchFunction
from cosegment.tasks.numerics.device import Device, open_gpu


@dataclass(frozen=True)
class GpuProbeResult:
    """The result of running a test kernel on each GPU.

    Attributes
    ----------
    device_names : tuple of str
        Names of the usable GPUs.
    errors : tuple of str
        Why the other GPUs are unusable, or why there are none.
    is_installed : bool
        Whether the machine appears to have any GPU.
    """

    device_names: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()
    is_installed: bool = True

    def get_unavailable_reason(self) -> str | None:
        """Return why no GPU is usable, or None if one is."""
        return None if self.device_names else "; ".join(self.errors)


@dataclass(frozen=True, eq=False)
class _GpuRequest:
    """The arguments of one `run_batched` call, and a future for its result and GPU name."""

    function: BatchFunction[Any, Any]
    item: object
    batch_key: Hashable
    batch_fraction: float
    future: Future[tuple[Any, str]] = field(default_factory=Future)


class GpuPool:
    """One thread for each GPU. An idle thread takes as many queued requests with equal keys as fit."""

    def __init__(self) -> None:
        self._queue: list[_GpuRequest] = []
        self._queue_condition = threading.Condition()
        self._probe_result: Future[GpuProbeResult] = Future()
        threading.Thread(target=self._start_gpu_threads, name="cosegment GPUs", daemon=True).start()

    def get_probe_result(self) -> GpuProbeResult:
        """Block until every GPU has been probed, and return the result."""
        return self._probe_result.result()

    def run_batched[ItemT, ResultT](
        self, function: BatchFunction[ItemT, ResultT], item: ItemT, batch_key: Hashable, batch_fraction: float
    ) -> tuple[ResultT, str]:
        """Queue an item, and return its result and the GPU's name. See `run_on_device` for the parameters."""
        request = _GpuRequest(function, item, batch_key, batch_fraction)
        with self._queue_condition:
            self._queue.append(request)
            self._queue_condition.notify()
        return request.future.result()

    def _start_gpu_threads(self) -> None:
        """Start a thread for each GPU, and publish the probe result."""
        is_installed = shutil.which("nvidia-smi") is not None
        try:
            import cupy

            gpu_count = cupy.cuda.runtime.getDeviceCount()
        except Exception as error:  # A broken installation can raise any type, and callers must not hang.
            if find_spec("cupy"):
                message = f"CUDA cannot start ({_get_first_line(error)})"
            else:
                message = "CuPy is not installed (it comes with Cosegment's gpu extra)"
            self._probe_result.set_result(GpuProbeResult((), (message,), is_installed))
            return
        if not gpu_count:
            self._probe_result.set_result(GpuProbeResult((), ("CUDA finds no GPU",), is_installed))
            return
        probes: list[Future[str]] = [Future() for _ in range(gpu_count)]
        for index, probe in enumerate(probes):
            threading.Thread(
                target=self._serve_requests, args=(index, probe), name=f"GPU {index}", daemon=True
            ).start()
        names = tuple(probe.result() for probe in probes if not probe.exception())
        errors = tuple(str(probe.exception()) for probe in probes if probe.exception())
        self._probe_result.set_result(GpuProbeResult(names, errors))

    def _serve_requests(self, gpu_index: int, probe: Future[str]) -> None:
        """Open a GPU, report its name or its error to `probe`, and run batches until the process exits."""
        try:
            gpu = open_gpu(gpu_index)
        except Exception as error:
            message = f"GPU {gpu_index} cannot run a kernel ({_get_first_line(error)})"
            probe.set_exception(CosegmentError(message))
            return
        probe.set_result(gpu.name)
        while True:
            _run_batch(gpu, self._dequeue_batch())

    def _dequeue_batch(self) -> list[_GpuRequest]:
        """Wait for a request, and remove it with the compatible requests that fit in its batch."""
        with self._queue_condition:
            self._queue_condition.wait_for(lambda: self._queue)
            first, *candidates = self._queue
            batch = [first]
            max_fraction = first.batch_fraction
            for request in candidates:
                # Every item is padded to the size of the largest.
                padded_fraction = max(max_fraction, request.batch_fraction)
                if request.batch_key == first.batch_key and (len(batch) + 1) * padded_fraction <= 1:
                    batch.append(request)
                    max_fraction = padded_fraction
            self._queue = [request for request in self._queue if request not in batch]
            return batch


_pool_lock = threading.Lock()


@cache
def _get_cached_pool() -> GpuPool:
    """Create the pool once. The caller holds `_pool_lock`."""
    return GpuPool()


def get_gpu_pool() -> GpuPool:
    """Return this process's pool. The first call starts probing the GPUs in the background."""
    with _pool_lock:
        return _get_cached_pool()


def require_gpu(probe_result: GpuProbeResult, worker_description: str) -> None:
    """Raise `CosegmentError` if a worker that declares a GPU has no usable one."""
    if reason := probe_result.get_unavailable_reason():
        raise CosegmentError(
            f"{worker_description} declares a GPU and cannot use one: {reason}. "
            f"Start `dask worker` without --resources, or run with {format_option('device', 'cpu')}."
        )


def _run_batch(gpu: Device, batch: list[_GpuRequest]) -> None:
    """Run a batch on `gpu`, and resolve each request's future with its result or the error."""
    try:
        results = batch[0].function(gpu, [request.item for request in batch])
    except Exception as error:
        if not isinstance(error, CosegmentError):  # A client without CuPy cannot unpickle CuPy's errors.
            cause = f"{type(error).__name__}: {_get_first_line(error)}"
            error = CosegmentError(
                f"The GPU {gpu.name} failed ({cause}). Run again, or with {format_option('device', 'cpu')}."
            )
        for request in batch:
            request.future.set_exception(error)
    else:
        for request, result in zip(batch, results, strict=True):
            request.future.set_result((result, gpu.name))


def _get_first_line(error: Exception) -> str:
    """Return the first line of an error's message."""
    return str(error).strip().partition("\n")[0]
