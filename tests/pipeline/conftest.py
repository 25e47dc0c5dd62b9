"""Small synthetic images, and real servers on loopback that the pipeline tests share."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
from distributed import Client
from PIL import Image

from cosegment.core.settings import build_settings
from cosegment.pipeline.inputs import JobInput, create_job
from cosegment.pipeline.records import load_mask_record
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.pipeline.runtime.executor import execute_job
from cosegment.storage.filesystem.files import File

TEST_DIRECTORY = Path(__file__).parent
SECRET_KEY = "a-secret-that-must-not-leak"


def wait_until(condition, timeout=120):
    """Poll `condition` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.1)


def draw_image(seed):
    """Draw a red ellipse at a random position on a noisy green background."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:64, :80]
    center_y = rng.uniform(26, 38)
    center_x = rng.uniform(30, 50)
    is_foreground = np.hypot((y - center_y) / 15, (x - center_x) / 20) < 1
    colors = np.where(is_foreground[..., None], (205, 45, 45), (45, 140, 80)) + rng.normal(0, 6, (64, 80, 3))
    return colors.clip(0, 255).astype(np.uint8)


def create_test_job(sources, store, **options):
    """Create a job from a directory, a mapping of names to arrays or paths, or a list of inputs."""
    if isinstance(sources, Path):
        sources = {path.stem: path for path in sorted(sources.iterdir())}
    if isinstance(sources, dict):
        sources = [
            JobInput(name, source if isinstance(source, np.ndarray) else File.from_path(source))
            for name, source in sources.items()
        ]
    settings = build_settings("classic", {})
    return create_job(sources, store_url=str(store), preset="classic", settings=settings, **options)


def load_masks(job, result):
    """Return the bytes of each mask by image name."""
    return {
        image.name: load_mask_record(job.store_url, image.mask).pixels.tobytes()
        for image in result.images
        if image.mask
    }


@pytest.fixture(scope="session")
def helpers():
    """This module, for access to its helper functions."""
    return sys.modules[__name__]


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("client-only")
    for seed in range(5):
        Image.fromarray(draw_image(seed)).save(directory / f"{seed}.png")
    return directory


@pytest.fixture(scope="module")
def local_cluster():
    """A local cluster. It silences Dask's loggers while open, so it must not outlive the test module."""
    with Cluster(workers=2) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def reference_run(image_directory, tmp_path_factory):
    """The job and the result of an uninterrupted run with one local thread."""
    job = create_test_job(image_directory, tmp_path_factory.mktemp("reference"))
    with Cluster(workers=1) as cluster:
        return job, execute_job(job, cluster)


@pytest.fixture(scope="session")
def expected_masks(reference_run):
    masks = load_masks(*reference_run)
    assert len(set(masks.values())) == 5, "identical masks would hide mismatched images"
    return masks


@pytest.fixture(scope="session")
def find_executable():
    def find_path(name):
        path = shutil.which(
            name, path=f"{TEST_DIRECTORY.parents[1] / '.tools/bin'}{os.pathsep}{os.environ['PATH']}"
        )
        return path or pytest.skip(f"needs {name} in .tools/bin or on the PATH (see docs/contributing.md)")

    return find_path


@pytest.fixture(scope="session")
def certificate(find_executable, tmp_path_factory):
    """The paths of a self-signed certificate and of its private key."""
    directory = tmp_path_factory.mktemp("tls")
    certificate = str(directory / "certificate.pem")
    key = str(directory / "key.pem")
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=tests"]
    subprocess.run([find_executable("openssl"), *request, "-keyout", key, "-out", certificate], check=True)
    return certificate, key


class ProcessGroup:
    """Child processes that log to one directory, and are killed at teardown."""

    def __init__(self, directory):
        self.directory = directory
        self.processes = []

    def start_process(self, *command, **environment):
        with (self.directory / f"{len(self.processes)}.log").open("w") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=os.environ | environment,
            )
        self.processes.append(process)
        return process

    def kill_processes(self, *processes):
        for process in processes or self.processes:
            process.kill()
            process.wait()


def find_free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class S3Server(ProcessGroup):
    """SeaweedFS, with its S3 gateway in a separate process that tests can stop."""

    def __init__(self, directory, weed):
        super().__init__(directory)
        self.weed = weed
        self.port, self.grpc_port, *ports = find_free_ports(8)
        self.filer = f"127.0.0.1:{ports[4]}.{ports[5]}"
        port_flags = [
            f"-{service}.port{suffix}"
            for service in ("master", "volume", "filer")
            for suffix in ("", ".grpc")
        ]
        credentials = [{"accessKey": "tests", "secretKey": SECRET_KEY}]
        identity = {
            "name": "tests",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.start_process(
            *(weed, "server", "-dir=.", "-filer", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=64"),
            *("-volume.max=32", "-volume.minFreeSpace=0"),
            *(f"{name}={port}" for name, port in zip(port_flags, ports, strict=True)),
        )
        wait_until(lambda: is_port_open(ports[5]))
        self.start_gateway()

    def start_gateway(self):
        self.gateway = self.start_process(
            *(self.weed, "s3", "-ip.bind=127.0.0.1", f"-filer={self.filer}", "-config=s3.json"),
            *(f"-port={self.port}", f"-port.grpc={self.grpc_port}", "-port.iceberg=0"),
        )
        wait_until(lambda: is_port_open(self.port))


@pytest.fixture(scope="module")
def s3(find_executable, tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"), find_executable("weed"))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
            patch.setenv("AWS_ACCESS_KEY_ID", "tests")
            patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
            # A cached instance would keep the endpoint of an earlier module's server.
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            server.filesystem = fsspec.filesystem("s3", use_listings_cache=False)
            server.filesystem.mkdir("bucket")
            yield server
    finally:
        server.kill_processes()


class DaskCluster(ProcessGroup):
    """`dask scheduler` and `dask worker` processes. `worker_preload.py` lets tests block their tasks."""

    def __init__(self, directory, *flags):
        super().__init__(directory)
        self.flags = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard", *flags)
        self.scheduler_file = directory / "scheduler.json"
        self.barrier_directory = directory / "barrier"
        self.workers = {}
        self.start_scheduler()

    def start_scheduler(self):
        self.scheduler_file.unlink(missing_ok=True)
        self.scheduler = self.start_dask_command("scheduler", "--port", 0)
        wait_until(lambda: self.scheduler_file.exists() and self.scheduler_file.read_text().endswith("}"))
        self.address = json.loads(self.scheduler_file.read_text())["address"]

    def start_dask_command(self, command, *flags, **environment):
        base_command = (
            sys.executable,
            "-m",
            "dask",
            command,
            "--scheduler-file",
            self.scheduler_file,
            *self.flags,
        )
        return self.start_process(*base_command, *flags, **environment)

    def start_worker(self, **environment):
        name = f"worker{len(self.processes)}"
        flags = (
            "--no-nanny",
            "--nthreads",
            1,
            "--name",
            name,
            "--preload",
            TEST_DIRECTORY / "worker_preload.py",
        )
        self.workers[name] = self.start_dask_command("worker", *flags, **environment)
        return self.workers[name]

    def create_client(self):
        return Client(self.address, set_as_default=False)

    def wait_for_workers(self):
        """Wait until the scheduler lists exactly the running worker processes."""
        running_names = {name for name, process in self.workers.items() if process.poll() is None}
        with self.create_client() as client:
            wait_until(
                lambda: (
                    {worker["name"] for worker in client.scheduler_info(-1)["workers"].values()}
                    == running_names
                )
            )

    def block_tasks(self):
        """Block every task after the decode stage until `unblock_tasks` is called."""
        self.barrier_directory.mkdir()

    def wait_for_blocked_task(self):
        wait_until(lambda: any(self.barrier_directory.iterdir()))

    def unblock_tasks(self):
        if self.barrier_directory.exists():
            self.barrier_directory.rename(self.directory / f"released-{time.monotonic_ns()}")


@pytest.fixture(scope="module")
def shared_dask_cluster(s3, tmp_path_factory):
    processes = DaskCluster(tmp_path_factory.mktemp("dask"))
    yield processes
    processes.kill_processes()


@pytest.fixture
def dask(shared_dask_cluster):
    """A scheduler with two workers, which replaces any that the previous test killed."""
    for _ in range(2 - sum(process.poll() is None for process in shared_dask_cluster.workers.values())):
        shared_dask_cluster.start_worker()
    shared_dask_cluster.wait_for_workers()
    yield shared_dask_cluster
    shared_dask_cluster.unblock_tasks()
