"""Install the package outside the checkout, and run it.

To avoid downloading every dependency, the package is installed alone and imports this environment's
libraries. The dependencies of a full installation are resolved from the installed metadata.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PIP_COMMAND = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
GPU_PACKAGE_KEYWORDS = ("torch", "cuda", "nvidia", "cupy")


def run_command(*command, **options):
    """Run a command, assert that it succeeds, and return its standard output."""
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def collect_dependencies(root_package):
    """Return the names of the transitive dependencies of a distribution that is installed without extras."""
    visited = set()
    pending = [(root_package, ())]
    while pending:
        package, extras = pending.pop()
        for requirement in map(Requirement, package.requires or []):
            marker = requirement.marker
            is_required = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
            key = (canonicalize_name(requirement.name), frozenset(requirement.extras))
            if is_required and key not in visited:
                visited.add(key)
                pending.append((distribution(requirement.name), requirement.extras))
    return {name for name, _ in visited}


def list_committed_package_files():
    """Return paths relative to the installed package. The symlinks in src/cosegment are for mypy only."""
    source_directories = ("src/cosegment", "pipeline", "storage", "tasks")
    paths = run_command(
        "git", "ls-tree", "-r", "--name-only", "HEAD", *source_directories, cwd=ROOT
    ).splitlines()
    return {Path(path.removeprefix("src/cosegment/")) for path in paths if not (ROOT / path).is_symlink()}


@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_installed_package_runs_demo_without_pytorch_or_cuda(install_method, tmp_path):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("requires git and a checkout")
    if install_method == "wheel":
        run_command("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        run_command(*PIP_COMMAND, "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "clone")
        (source,) = tmp_path.glob("*.whl")
    else:
        source = f"git+{ROOT.as_uri()}"
    site_directory = tmp_path / "site"
    run_command(*PIP_COMMAND, "install", "--no-deps", "--no-compile", "--target", site_directory, source)
    assert {path.name.split("-")[0] for path in site_directory.iterdir()} == {"bin", "cosegment"}
    package_directory = site_directory / "cosegment"
    installed_files = {
        path.relative_to(package_directory) for path in package_directory.rglob("*") if path.is_file()
    }
    assert installed_files == list_committed_package_files()

    # -S disables the import hook of the editable installation, which would load files from the checkout.
    demo_command = (sys.executable, "-S", site_directory / "bin/cosegment", "demo", "--preset", "classic")
    import_paths = [str(site_directory), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    assert "mean of 8 images" in run_command(*demo_command, cwd=tmp_path, env=environment)
    assert (tmp_path / "cosegment-demo/report.html").is_file()

    dependencies = collect_dependencies(Distribution.at(next(site_directory.glob("*.dist-info"))))
    assert "numpy" in dependencies
    assert [name for name in dependencies if any(keyword in name for keyword in GPU_PACKAGE_KEYWORDS)] == []
