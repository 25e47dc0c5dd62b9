"""The files in deploy/, validated by their own tools without a container engine."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from dask.utils import parse_bytes
from distributed.cli import dask_scheduler, dask_worker

ROOT = Path(__file__).parents[2]
DEPLOY_DIRECTORY = ROOT / "deploy"
KUBERNETES_VERSION = "1.33"


def check_command(command, has_gpu, memory):
    """Parse a `dask` command with Dask's parser, and check it against its container's `memory` limit."""
    parser = {"scheduler": dask_scheduler.main, "worker": dask_worker.main}[command[1]]
    flags = parser.make_context("dask", list(command[2:])).params
    assert flags.get("resources") == ("GPU=1" if has_gpu else None)
    if command[1] == "worker":
        assert parse_bytes(flags["memory_limit"]) == parse_bytes(memory) >= 4 * 2**30
        assert flags["n_workers"] is None and flags["nthreads"] >= (4 if has_gpu else 1)
    return flags


def test_dockerfile_copies_every_package_and_installs_existing_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    dockerfile = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
    copied_paths = {
        source for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.M) for source in line.split()
    }
    included_paths = re.findall(r"^!(.*)$", (DEPLOY_DIRECTORY / "Dockerfile.dockerignore").read_text(), re.M)
    packages = {
        Path(directory).parts[0] for directory in project["tool"]["setuptools"]["package-dir"].values()
    }
    assert packages < copied_paths == set(included_paths) and all(
        (ROOT / source).exists() for source in copied_paths
    )
    assert set(re.findall(r"\.whl\)\[(\w+)\]", dockerfile)) == {"s3", "gpu"}
    assert {"s3", "gpu"} <= set(project["project"]["optional-dependencies"])


def test_compose_file_is_valid_and_publishes_no_port(find_executable):
    command = [
        find_executable("docker-compose"),
        "-f",
        DEPLOY_DIRECTORY / "compose.yaml",
        "--profile",
        "*",
        "config",
    ]
    services = json.loads(subprocess.check_output([*command, "--format", "json"]))["services"]
    for name, service in services.items():
        assert "ports" not in service and "network_mode" not in service
        assert ("nvidia" in str(service)) == (name == "gpu-worker")
        if "build" in service:
            assert f" AS {service['build']['target']}\n" in (DEPLOY_DIRECTORY / "Dockerfile").read_text()
        if name != "client":
            limits = service.get("deploy", {}).get("resources", {}).get("limits", {})
            check_command(service["command"], name == "gpu-worker", limits.get("memory"))
    built_images = sorted(service["image"] for service in services.values() if "build" in service)
    assert built_images == sorted({service["image"] for service in services.values()})
    assert "gpu-worker" in services


def test_kubernetes_manifest_matches_schemas_and_is_internal():
    cluster, gpu_pool, policy = yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes.yaml").read_text())
    chart = "dask_kubernetes/operator/deployment/helm/dask-kubernetes-operator"
    for resource in (cluster, gpu_pool):
        file = distribution("dask-kubernetes").locate_file(f"{chart}/crds/{resource['kind'].lower()}.yaml")
        (version,) = yaml.safe_load(file.read_text())["spec"]["versions"]
        jsonschema.Draft4Validator(version["schema"]["openAPIV3Schema"]).validate(resource)

    def validate_spec(resource_type, spec):
        resource = {"apiVersion": "v1", "kind": resource_type, "metadata": {"name": "part"}, "spec": spec}
        kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)

    scheduler = cluster["spec"]["scheduler"]
    gpu_worker = gpu_pool["spec"]["worker"]
    for component in (scheduler, cluster["spec"]["worker"], gpu_worker):
        validate_spec("Pod", component["spec"])
        (container,) = component["spec"]["containers"]
        requests = container["resources"]["requests"]
        limits = container["resources"].get("limits", {})
        assert ("nvidia.com/gpu" in limits) == (component is gpu_worker)
        flags = check_command(container["args"], component is gpu_worker, limits.get("memory"))
        assert flags.get("nthreads", 1) == int(requests["cpu"])
    validate_spec("Service", scheduler["service"])
    kubernetes_validate.validate(policy, KUBERNETES_VERSION, strict=True)
    assert scheduler["service"]["type"] == "ClusterIP"
    assert policy["spec"]["podSelector"]["matchLabels"] == {
        "dask.org/cluster-name": gpu_pool["spec"]["cluster"]
    }


@pytest.fixture
def fake_slurm_path(tmp_path):
    """A PATH with a fake `sbatch` that saves its scripts, and a fake `scancel` that records job IDs."""
    for name, body in {
        "sbatch": 'cp "$1" new.$$ && mv new.$$ $$.job; echo $$',
        "scancel": "touch $1.gone",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    return f"{tmp_path}{os.pathsep}{os.environ['PATH']}"


def test_slurm_script_uses_tls_and_cancels_jobs_on_exit(helpers, fake_slurm_path, certificate, tmp_path):
    processes = helpers.ProcessGroup(tmp_path)
    arguments = (*certificate, "--workers=2", "--gpu-workers=1", "--host=127.0.0.1")
    scheduler = processes.start_process(
        sys.executable, DEPLOY_DIRECTORY / "slurm.py", *arguments, PATH=fake_slurm_path
    )
    try:
        helpers.wait_until(lambda: "Dashboard: http://127.0.0.1:" in (tmp_path / "0.log").read_text())
        helpers.wait_until(lambda: len(list(tmp_path.glob("*.job"))) == 3)
        assert json.loads((tmp_path / "scheduler.json").read_text())["address"].startswith("tls://")
        scheduler.terminate()
        scheduler.wait()
    finally:
        processes.kill_processes()

    gpu_flags = []
    for job in tmp_path.glob("*.job"):
        script = job.read_text()
        command = ["dask", "worker", *shlex.split(script.strip().splitlines()[-1])[3:]]
        gpu_flags.append("#SBATCH --gres=gpu:1" in script)
        flags = check_command(command, gpu_flags[-1], re.search(r"--mem=(\w+)", script)[1] + "iB")
        assert f"--cpus-per-task={flags['nthreads']}\n" in script
        assert f"--tls-key {certificate[1]}" in script and "--dashboard-address 127.0.0.1:0" in script
        assert job.with_suffix(".gone").exists()
    assert sorted(gpu_flags) == [False, False, True]
