"""pyproject.toml agrees with the source tree and with .python-version."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_package_data_patterns_match_every_source_file():
    """An editable install finds every file, but a wheel holds only those that match a pattern."""
    settings = PYPROJECT["tool"]["setuptools"]
    patterns = ["*.py", *settings["package-data"]["*"]]
    files = [
        path.relative_to(ROOT)
        for directory in settings["package-dir"].values()
        for path in (ROOT / directory).rglob("*")
        if path.is_file()
    ]
    sources = [
        file for file in files if not any(part.startswith((".", "__pycache__")) for part in file.parts)
    ]
    assert sources
    assert [file for file in sources if not any(map(file.match, patterns))] == []


def test_python_version_is_the_same_in_every_configuration():
    version = (ROOT / ".python-version").read_text().strip()
    assert PYPROJECT["project"]["requires-python"] == f"=={version}.*"
    assert PYPROJECT["tool"]["mypy"]["python_version"] == version
    assert PYPROJECT["tool"]["ruff"]["target-version"] == "py" + version.replace(".", "")
    assert set(re.findall(r"FROM python:([\d.]+)", (ROOT / "deploy/Dockerfile").read_text())) == {version}
