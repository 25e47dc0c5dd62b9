"""Selection of the devices that run a job's GPU-capable stages."""

import asyncio
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cosegment.core.errors import CosegmentError, format_option
from cosegment.pipeline.job import DeviceOption
from cosegment.pipeline.runtime.gpu_pool import GpuProbeResult, get_gpu_pool, require_gpu

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger("cosegment")

GPU_RESOURCE = "GPU"  # A worker declares this with `dask worker --resources GPU=1`.
# This amount restricts a task to GPU workers without limiting concurrency. A power of two sums exactly.
GPU_RESOURCE_REQUEST = {GPU_RESOURCE: 2.0**-10}


class NoGpuWorkerError(CosegmentError):
    """Tasks require a GPU, and no worker has one."""


@dataclass(frozen=True)
class DevicePlacement:
    """The GPUs that a run uses.

    Attributes
    ----------
    gpu_names : tuple of str
        Names of the usable GPUs. Empty for a CPU run.
    fallback_reason : str or None
        Why an installed GPU is not used.
    uses_worker_resources : bool
        Whether only the workers that declare `GPU_RESOURCE` have a GPU.
    """

    gpu_names: tuple[str, ...] = ()
    fallback_reason: str | None = None
    uses_worker_resources: bool = False

    def log_selection(self) -> None:
        """Log the selected devices, and warn about any unused GPU."""
        if self.fallback_reason:
            determiner = "every" if self.gpu_names else "the"
            logger.warning("Not using %s GPU: %s.", determiner, self.fallback_reason)
        logger.info("Device: %s", ", ".join(self.gpu_names) or "CPU")


def select_local_devices(device: DeviceOption) -> DevicePlacement:
    """Probe this machine's GPUs. Raise `CosegmentError` if `device` is "gpu" and none is usable."""
    if device == "cpu":
        return DevicePlacement()
    probe_result = get_gpu_pool().get_probe_result()
    if device == "gpu" and not probe_result.device_names:
        raise CosegmentError(f"{format_option('device', 'gpu')}: {probe_result.get_unavailable_reason()}.")
    errors = probe_result.errors if probe_result.is_installed else ()
    return DevicePlacement(probe_result.device_names, "; ".join(errors) or None)


def select_cluster_devices(client: Client, device: DeviceOption) -> DevicePlacement:
    """Probe each worker that declares a GPU. Raise `CosegmentError` if one of them cannot use any."""
    addresses = [] if device == "cpu" else list_gpu_workers(client)
    if device == "gpu" and not addresses:
        raise NoGpuWorkerError(
            f"{format_option('device', 'gpu')}: no worker declares a GPU. "
            f"Start one with `dask worker --resources {GPU_RESOURCE}=1`."
        )
    probe_results = client.run(_probe_gpus, workers=addresses, on_error="ignore") if addresses else {}
    gpu_names: list[str] = []
    errors: list[str] = []
    for address, probe_result in probe_results.items():
        require_gpu(probe_result, f"The worker at {address}")
        gpu_names += probe_result.device_names
        errors += [f"at {address}, {error}" for error in probe_result.errors]
    return DevicePlacement(tuple(gpu_names), "; ".join(errors) or None, uses_worker_resources=True)


def list_gpu_workers(client: Client) -> list[str]:
    """Return the addresses of the workers that declare a GPU."""
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [address for address, worker in workers.items() if worker["resources"].get(GPU_RESOURCE, 0) >= 1]


async def _probe_gpus() -> GpuProbeResult:
    """Wait for this worker's GPU probe without blocking its event loop."""
    return await asyncio.to_thread(get_gpu_pool().get_probe_result)
