"""Start a cluster on Slurm: a scheduler on this machine, and one job per worker. Requires dask-jobqueue.

    openssl req -x509 -newkey rsa:3072 -nodes -days 3650 -subj /CN=cosegment -keyout key.pem -out cert.pem
    python deploy/slurm.py cert.pem key.pem --workers 16 --gpu-workers 1 &
    cosegment submit PHOTOS --scheduler scheduler.json --store /scratch/store.zarr \\
        --tls-ca-file cert.pem --tls-cert cert.pem --tls-key key.pem --wait-for-workers 17

Submit after the script has printed the dashboard's address. Terminating it with `kill` cancels the jobs.
Other users share the nodes' network, so every connection requires the certificate, and the dashboard
listens on loopback only. The certificate and the key must be on a file system that the nodes mount.
"""

import argparse
import logging
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from dask_jobqueue.slurm import SLURMJob
from distributed import Scheduler, Security, SpecCluster, Status

DASHBOARD_ADDRESS = "127.0.0.1:0"  # Any free port on loopback.


class WorkerJob(SLURMJob):
    """A Slurm job that reports when it is closed."""

    async def close(self) -> None:
        """Set the status, because Dask's assertion on it would mask Slurm's reason for rejecting a job."""
        await super().close()
        self.status = Status.closed


def resolve_existing_file(argument: str) -> str:
    """Return the absolute path of a file, or raise an argparse error if it does not exist."""
    path = Path(argument)
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"the file {argument} does not exist")
    return str(path.resolve())


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("certificate", type=resolve_existing_file)
    parser.add_argument("key", type=resolve_existing_file)
    parser.add_argument("--workers", type=int, default=4, help="number of one-core jobs (%(default)s)")
    parser.add_argument("--memory", default="4GiB", help="memory per CPU job (%(default)s)")
    parser.add_argument("--partition", help="partition of the CPU jobs")
    parser.add_argument("--gpu-workers", type=int, default=0, help="number of one-GPU jobs (%(default)s)")
    parser.add_argument("--gpu-cores", type=int, default=8, help="cores per GPU job (%(default)s)")
    parser.add_argument("--gpu-memory", default="16GiB", help="host memory per GPU job (%(default)s)")
    parser.add_argument("--gpu-partition", help="partition of the GPU jobs")
    parser.add_argument("--walltime", default="04:00:00", help="time limit of every job (%(default)s)")
    parser.add_argument("--interface", help="the only network interface to listen on, such as ib0")
    parser.add_argument("--host", help="the scheduler's address for the nodes; overrides its --interface")
    parser.add_argument("--scheduler-file", default="scheduler.json", help="address file (%(default)s)")
    return parser.parse_args()


def build_job_spec(options: argparse.Namespace, *worker_flags: str, **job_options: Any) -> dict[str, Any]:
    """Specify a job with one worker process, whose threads share the backbone and any GPU."""
    certificate = options.certificate
    tls_flags = ["--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", options.key]
    common_options = {
        "processes": 1,
        "walltime": options.walltime,
        "interface": options.interface,
        # dask-jobqueue inserts these two values into a shell script without quoting them.
        "python": shlex.quote(sys.executable),
        "worker_extra_args": [
            shlex.join([*tls_flags, "--dashboard-address", DASHBOARD_ADDRESS, *worker_flags])
        ],
    }
    return {"cls": WorkerJob, "options": common_options | job_options}


def start_cluster(options: argparse.Namespace) -> SpecCluster:
    """Start the scheduler and queue the jobs. If Slurm rejects one, the others are cancelled."""
    cpu_spec = build_job_spec(options, cores=1, memory=options.memory, queue=options.partition)
    gpu_spec = build_job_spec(
        options,
        "--resources=GPU=1",
        cores=options.gpu_cores,
        memory=options.gpu_memory,
        queue=options.gpu_partition,
        job_extra_directives=["--gres=gpu:1"],
    )
    worker_specs = {f"cpu-{index}": cpu_spec for index in range(options.workers)}
    worker_specs |= {f"gpu-{index}": gpu_spec for index in range(options.gpu_workers)}
    security = Security(
        require_encryption=True,
        tls_ca_file=options.certificate,
        tls_client_cert=options.certificate,
        tls_client_key=options.key,
        tls_scheduler_cert=options.certificate,
        tls_scheduler_key=options.key,
    )
    scheduler_options = {
        "host": options.host,
        "interface": None if options.host else options.interface,
        "protocol": "tls://",
        "security": security,
        "dashboard_address": DASHBOARD_ADDRESS,
        "scheduler_file": options.scheduler_file,
    }
    scheduler_spec = {"cls": Scheduler, "options": scheduler_options}
    return SpecCluster(worker_specs, scheduler_spec, security=security, silence_logs=logging.ERROR)


def main() -> None:
    """Run the cluster until the process is interrupted or terminated."""
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Like Ctrl-C, `kill` then cancels the jobs.
    try:
        with suppress(KeyboardInterrupt), start_cluster(options) as cluster:
            print(f"Dashboard: {cluster.dashboard_link}", flush=True)
            signal.pause()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"The cluster did not start. {error}")


if __name__ == "__main__":
    main()
