"""The output directory's lock, on file systems without `flock` and across hosts."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from cosegment.core.errors import CosegmentError
from cosegment.storage.output import lock
from cosegment.storage.output.directory import OutputDirectory
from cosegment.storage.output.transaction import OutputTransaction

LEASE_SECONDS = 1.5

# Takes the lock of the directory argv[1] on a host that has no flock, and exits without releasing it.
KILLED_WRITER_SCRIPT = f"""
import errno, fcntl, os, socket, sys
from cosegment.storage.output import directory, lock

def reject_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock = reject_flock
socket.gethostname = lambda: "another-node"
lock.LEASE_DURATION_SECONDS = {LEASE_SECONDS}
with directory.OutputDirectory(sys.argv[1]).lock():
    os._exit(0)
"""


def disable_flock(monkeypatch, error_code):
    def reject_flock(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", reject_flock)


def test_lock_without_flock_admits_exactly_one_writer(tmp_path, monkeypatch):
    disable_flock(monkeypatch, errno.ENOLCK)
    with (
        OutputDirectory(tmp_path).lock(),
        pytest.raises(CosegmentError, match="Another command"),
        OutputDirectory(tmp_path).lock(),
    ):
        pass
    with OutputDirectory(tmp_path).lock():
        pass


def test_lock_of_killed_process_on_another_host_expires(tmp_path, monkeypatch, caplog):
    subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path], check=True)
    disable_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(lock, "LEASE_DURATION_SECONDS", LEASE_SECONDS)
    with OutputDirectory(tmp_path).lock():
        assert "locked by a stopped command" in caplog.text


def test_commit_after_loss_of_lock_changes_nothing(tmp_path):
    output_directory = OutputDirectory(tmp_path)
    with output_directory.lock():
        (tmp_path / lock.LEASE_FILE).unlink()  # As when the lease expires.
        with OutputDirectory(tmp_path).lock():
            transaction = OutputTransaction(output_directory)
            transaction.write_file("a", b"1")
            with pytest.raises(CosegmentError, match="lost its lock"):
                transaction.commit()
    assert not (tmp_path / "a").exists()
