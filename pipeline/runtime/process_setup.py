"""Restoration of the malloc thresholds that Dask's nanny overrides in a worker process."""

import ctypes
import os
import platform
from functools import cache

NANNY_TRIM_THRESHOLD = "65536"  # Bytes. Any other value in the environment was set by the user.
M_TRIM_THRESHOLD = -1  # A `mallopt` parameter from glibc's malloc.h.
M_MMAP_THRESHOLD = -3  # A `mallopt` parameter from glibc's malloc.h.
MMAP_THRESHOLD_BYTES = 32 * 2**20  # The upper limit of glibc's default, dynamic threshold.


@cache
def raise_malloc_thresholds() -> None:
    """Undo the nanny's setting, which returns the memory of every freed array to the operating system.

    The resulting page faults double the time of a random walk.
    """
    is_nanny_setting = os.environ.get("MALLOC_TRIM_THRESHOLD_") == NANNY_TRIM_THRESHOLD
    if is_nanny_setting and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        mallopt(M_TRIM_THRESHOLD, 2 * MMAP_THRESHOLD_BYTES)
