"""`make run` with fake interpreters and a fake uv. PATH holds no real Python."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
REQUIRED_VERSION = (ROOT / ".python-version").read_text().strip()
SYSTEM_COMMANDS = ("make", "sh", "cat", "cp", "mkdir", "mktemp", "rm", "touch")

FAKE_PYTHON = """
case "$*" in
  "-c import sys"*) echo {version} ;;
  "-c import ensurepip") exit {ensurepip_status} ;;
  "-m venv "*)
    for target; do :; done
    mkdir -p "$target/bin" && cp "$0" "$target/bin/python" && cp "$FAKES/pip" "$target/bin"
    touch "$target/pyvenv.cfg" ;;
  "-m pip install uv") cp "$FAKES/uv" "${{0%/*}}" ;;
  "-m pip install "*) [ ! -e "$FAKES/offline" ] && cp "$FAKES/cosegment" .venv/bin && echo >> installs.log ;;
esac
"""
FAKE_UV = """
case "$2" in
  install) [ ! -e "$FAKES/offline" ] || { echo "download failed" >&2; exit 2; } ;;
  find) echo "$FAKES/downloaded-python" ;;
esac
"""

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_python(path, version=REQUIRED_VERSION, ensurepip_status=0):
    write_script(path, FAKE_PYTHON.format(version=version, ensurepip_status=ensurepip_status))


class Machine:
    """A checkout and two PATH directories, all with spaces in their paths. `python3` is 3.99."""

    def __init__(self, root):
        self.checkout, self.fakes = root / "the checkout", root / "fakes"
        self.first_bin, self.second_bin = root / "first bin", root / "second bin"
        self.venv = self.checkout / ".venv"
        (self.checkout / "scripts").mkdir(parents=True)
        for name in ("Makefile", "pyproject.toml", ".python-version", "scripts/create_venv.sh"):
            shutil.copy(ROOT / name, self.checkout / name)
        write_python(self.first_bin / "python3", "3.99")
        for name in SYSTEM_COMMANDS:
            (self.first_bin / name).symlink_to(shutil.which(name))
        write_python(self.fakes / "downloaded-python")
        write_script(self.fakes / "uv", FAKE_UV)
        write_script(self.fakes / "pip", "")
        write_script(self.fakes / "cosegment", 'printf "%s\\n" "$@"')

    def run_make(self, *variables):
        return subprocess.run(
            ["make", "--silent", "run", "PHOTOS=my images", *variables],
            cwd=self.checkout,
            env={"PATH": f"{self.first_bin}:{self.second_bin}", "FAKES": self.fakes},
            capture_output=True,
            text=True,
        )

    def assert_make_succeeds(self, *variables):
        result = self.run_make(*variables)
        assert (result.returncode, result.stderr) == (0, "")
        assert result.stdout.splitlines() == ["run", "my images", "-o", "out"]
        assert f"echo {REQUIRED_VERSION} " in (self.venv / "bin/python").read_text()

    def count_installs(self):
        return (self.checkout / "installs.log").read_text().count("\n")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("name", ["python3", f"python{REQUIRED_VERSION}"])
@pytest.mark.parametrize("defect", ["failing shim", "other version", "no ensurepip"])
def test_make_skips_unusable_interpreter_earlier_on_path(machine, name, defect):
    (machine.fakes / "uv").unlink()
    if defect == "failing shim":
        write_script(machine.first_bin / name, "echo 'pyenv: command not found' >&2; exit 127")
    elif defect == "other version":
        write_python(machine.first_bin / name, "3.99")
    else:
        write_python(machine.first_bin / name, ensurepip_status=1)
    write_python(machine.second_bin / name)
    machine.assert_make_succeeds()
    assert (machine.venv / "bin/python").read_text() == (machine.second_bin / name).read_text()


def test_make_uses_python_variable(machine):
    (machine.fakes / "uv").unlink()
    write_python(machine.second_bin / "custom")
    machine.assert_make_succeeds(f"PYTHON={machine.second_bin / 'custom'}")


def test_make_downloads_python_with_uv_on_path(machine):
    write_script(machine.second_bin / "uv", FAKE_UV)
    (machine.fakes / "uv").unlink()
    machine.assert_make_succeeds()


def test_make_installs_uv_when_pyenv_shim_fails_inside_checkout(machine):
    python = FAKE_PYTHON.format(version="3.99", ensurepip_status=0)
    write_script(machine.first_bin / "python3", f"[ -e .python-version ] && exit 1\n{python}")
    machine.assert_make_succeeds()


def test_make_names_required_version_and_keeps_venv_when_download_fails(machine):
    (machine.fakes / "offline").touch()
    write_python(machine.venv / "bin/python", "3.11")
    result = machine.run_make()
    (message,) = (line for line in result.stderr.splitlines() if not line.startswith("make:"))
    assert result.returncode != 0 and f"install Python {REQUIRED_VERSION}" in message
    assert (machine.venv / "bin/python").exists()


def test_make_reuses_complete_venv(machine):
    machine.assert_make_succeeds()
    machine.assert_make_succeeds()
    assert machine.count_installs() == 1


@pytest.mark.parametrize("defect", ["other version", "bin/python", "bin/pip", "pyvenv.cfg"])
def test_make_rebuilds_unusable_venv(machine, defect):
    machine.assert_make_succeeds()
    (machine.venv / "stale").touch()
    if defect == "other version":
        write_python(machine.venv / "bin/python", "3.99")
    else:
        (machine.venv / defect).unlink()
    machine.assert_make_succeeds()
    assert machine.count_installs() == 2 and not (machine.venv / "stale").exists()


def test_make_repeats_failed_install(machine):
    write_python(machine.second_bin / "python3")
    (machine.fakes / "offline").touch()
    assert machine.run_make().returncode != 0
    (machine.fakes / "offline").unlink()
    machine.assert_make_succeeds()
