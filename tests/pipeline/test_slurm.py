"""deploy/slurm.py on a real one-node Slurm cluster with its own key, directory and loopback ports."""

import getpass
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import Client, Security
from PIL import Image

SCRIPT = Path(__file__).parents[2] / "deploy/slurm.py"
# The node declares more cores and memory than the machine may have, and a placeholder GPU.
CONFIGURATION = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={directory}/munge.socket
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=32768 Gres=gpu:1
PartitionName=main Nodes=node Default=YES
"""


def run_command(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


def list_jobs():
    """Return the cores, memory and devices of each job in Slurm's queue."""
    return sorted(
        line.split() for line in run_command("squeue", "--noheader", "--format=%C %m %b").splitlines()
    )


def find_listening_addresses(*directories):
    """Return the listening addresses of the processes whose working directory is in `directories`."""
    process_ids = {
        process.pid
        for process in psutil.process_iter(["cwd"])
        if process.info["cwd"] in map(str, directories)
    }
    return {
        connection.laddr.ip
        for connection in psutil.net_connections()
        if connection.status == "LISTEN" and connection.pid in process_ids
    }


@pytest.fixture(scope="module")
def slurm(helpers, find_executable, tmp_path_factory):
    slurmctld, slurmd, munged, mungekey, *_ = map(
        find_executable, ["slurmctld", "slurmd", "munged", "mungekey", "sbatch"]
    )
    directory = tmp_path_factory.mktemp("slurm")
    host_and_user = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    (directory / "slurm.conf").write_text(
        CONFIGURATION.format(directory=directory, ports=helpers.find_free_ports(2), **host_and_user)
    )
    (directory / "gres.conf").write_text("Name=gpu File=/dev/null\n")
    run_command(mungekey, "--create", f"--keyfile={directory}/munge.key")
    munge_files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    processes = helpers.ProcessGroup(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        try:
            # --force accepts a directory that other users cannot access.
            processes.start_process(
                munged,
                "-F",
                "--force",
                *(f"--{flag}={directory}/munge.{suffix}" for flag, suffix in munge_files.items()),
            )
            helpers.wait_until((directory / "munge.socket").exists)
            processes.start_process(slurmctld, "-D")
            processes.start_process(slurmd, "-D", "-N", "node")
            helpers.wait_until(lambda: run_command("sinfo", "--noheader", "--format=%T").strip() == "idle")
            yield processes
            run_command("scancel", "--partition=main")
            helpers.wait_until(lambda: not list_jobs())
        finally:
            processes.kill_processes()


def test_slurm_script_run_matches_local_masks(
    slurm, helpers, certificate, image_directory, expected_masks, tmp_path
):
    (tmp_path / "Ann's $keys").mkdir()
    cert, key = (shutil.copy(path, tmp_path / "Ann's $keys") for path in certificate)
    scheduler_file = tmp_path / "scheduler.json"
    processes = helpers.ProcessGroup(tmp_path)
    try:
        script_process = processes.start_process(
            sys.executable, SCRIPT, cert, key, "--workers=2", "--gpu-workers=1", "--interface=lo"
        )
        helpers.wait_until(lambda: "Dashboard" in (tmp_path / "0.log").read_text())
        assert list_jobs() == [["1", "4G", "N/A"], ["1", "4G", "N/A"], ["8", "16G", "gres:gpu:1"]]

        cli_command = (sys.executable, "-m", "cosegment")
        store = f"--store={tmp_path}/store.zarr"
        cluster = (
            f"--scheduler={scheduler_file}",
            f"--tls-ca-file={cert}",
            f"--tls-cert={cert}",
            f"--tls-key={key}",
        )
        settings = "--preset=classic", "--device=cpu", "--wait-for-workers=3"
        run_command(*cli_command, "submit", image_directory, store, *cluster, *settings)
        run_command(*cli_command, "status", store, "--wait")
        run_command(*cli_command, "fetch", store, "-o", tmp_path / "out")

        security = Security(tls_ca_file=cert, tls_client_cert=cert, tls_client_key=key)
        with Client(
            json.loads(scheduler_file.read_text())["address"], security=security, set_as_default=False
        ) as client:
            workers = client.scheduler_info(-1)["workers"].values()
        assert {
            worker["name"]: (worker["nthreads"], worker["memory_limit"] / 2**30, worker["resources"])
            for worker in workers
        } == {
            "cpu-0": (1, 4, {}),
            "cpu-1": (1, 4, {}),
            "gpu-0": (8, min(16, psutil.virtual_memory().total / 2**30), {"GPU": 1}),
        }
        assert find_listening_addresses(tmp_path, slurm.directory) == {"127.0.0.1"}
        script_process.terminate()
        assert script_process.wait() == 0
        helpers.wait_until(lambda: not list_jobs())
    finally:
        processes.kill_processes()
    masks = {path.stem: np.asarray(Image.open(path)) > 0 for path in tmp_path.glob("out/masks/*.png")}
    assert {name: mask.tobytes() for name, mask in masks.items()} == expected_masks


def test_slurm_script_with_rejected_job_exits_and_cancels_others(slurm, helpers, certificate, tmp_path):
    flags = "--workers=1", "--gpu-workers=1", "--gpu-partition=mistyped", "--interface=lo"
    process = subprocess.run(
        [sys.executable, SCRIPT, *certificate, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 1 and "invalid partition specified: mistyped" in process.stderr
    assert "Traceback" not in process.stderr
    helpers.wait_until(lambda: not list_jobs(), timeout=30)
