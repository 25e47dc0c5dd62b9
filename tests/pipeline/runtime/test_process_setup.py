"""The malloc thresholds of a worker process."""

import os
import platform
import subprocess
import sys

import dask.config
import distributed  # noqa: F401  (importing it registers its configuration)
import pytest

PAGE_FAULT_SCRIPT = """
import resource, numpy
from cosegment.pipeline.runtime.process_setup import raise_malloc_thresholds
raise_malloc_thresholds()
numpy.ones(2**18)
initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(100):
    numpy.ones(2**18)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has this setting")
def test_raise_malloc_thresholds_overrides_nanny_but_not_user():
    def count_page_faults(threshold):
        environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": str(threshold)}
        return int(subprocess.check_output([sys.executable, "-c", PAGE_FAULT_SCRIPT], env=environment))

    nanny_threshold = dask.config.get("distributed.nanny.pre-spawn-environ")["MALLOC_TRIM_THRESHOLD_"]
    assert count_page_faults(nanny_threshold) < 100 <= count_page_faults(0)
