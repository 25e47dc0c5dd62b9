"""What the manual cites exists: pages, headings, files, functions, options and settings."""

import ast
import pkgutil
import re
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import pytest

from cosegment.cli.commands import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODULES = sorted((ROOT / "src").rglob("*.py", recurse_symlinks=True))
SCRIPTS = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("deploy/*.py")]
# The directories, besides the root, to which a page's paths and dotted names are relative.
BASE_DIRECTORIES = {"stages.md": ["tasks"]}
DATA_FILE_PATTERN = r".*\.(csv|db|jpeg|jpg|json|html|md|mp4|names|png|sh|tif|toml|txt|yaml|zarr)"
EXTERNAL_NAMES = {"False", "None", "True", "make", "nvcc", "python3", "transformers", "PATH", "--resources"}
# Other programs' names, examples, removed names, and names that the code builds at run time.
EXEMPT_NAMES_BY_PAGE = {
    "annotation-formats.md": "SegmentationClassPNG mask_",
    "benchmarks.md": "TABLES bf cg_j cg_mg random_walker",
    "contributing.md": "console sh",
    "deployment.md": "--memory-limit --nthreads DASK_JOBQUEUE__SLURM__ACCOUNT",
    "export.md": "mean_1 mean_2 regionprops",
    "output-directory.md": "unused_labels",
    "scaling.md": "AWS_ACCESS_KEY_ID AWS_ENDPOINT_URL AWS_SECRET_ACCESS_KEY CUDA_VISIBLE_DEVICES "
    "DASK_SCHEDULER_ADDRESS MALLOC_TRIM_THRESHOLD_ minimum",
}

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def find_citations(page, pattern):
    spans = re.findall(r"`([^`]+)`", read_prose(page))
    names = {name for span in spans for name in re.findall(pattern, span)}
    return names - EXTERNAL_NAMES - set(EXEMPT_NAMES_BY_PAGE.get(page.name, "").split())


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def can_resolve(name):
    """Also accepts a dataclass field without a default, which is not a class attribute."""
    owner, _, attribute = name.rpartition(".")
    try:
        if attribute not in getattr(pkgutil.resolve_name(owner), "__dataclass_fields__", ()):
            pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        return False
    return True


@cache
def list_defined_names(path):
    """A module's functions, classes, fields and whole string literals. Comments and locals do not count."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.FunctionDef(name=name) | ast.Constant(value=str(name)):
                names.add(name)
            case ast.Assign(value=ast.Constant(value=str(text)), targets=[ast.Name(id=name)]) if (
                "COLUMNS" in name
            ):
                names.update(text.split())
            case ast.ClassDef(name=name, body=body):
                names |= {name, *(item.target.id for item in body if isinstance(item, ast.AnnAssign))}
    return names


def list_script_names(page):
    """The names in the scripts that a page cites. benchmarks.md describes all benchmark scripts."""
    cited = [path for path in SCRIPTS if f"{path.parent.name}/{path.name}" in page.read_text()]
    scripts = ROOT.glob("benchmarks/*.py") if page.name == "benchmarks.md" else cited
    return set().union(*map(list_defined_names, scripts))


@parametrize_pages
def test_links_on_page_resolve_to_file_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{path}#{anchor}"


@parametrize_pages
def test_source_paths_on_page_exist(page):
    directories = [ROOT / name for name in ["", *BASE_DIRECTORIES.get(page.name, [])]]
    paths = find_citations(page, r"[\w/]+\.(?:py|cu)\b")
    assert {path for path in paths if not any((base / path).is_file() for base in directories)} == set()


@parametrize_pages
def test_dotted_names_on_page_resolve(page):
    packages = [f"cosegment.{name.replace('/', '.')}." for name in BASE_DIRECTORIES.get(page.name, [])]
    prefixes = ["", "cosegment.", *packages]
    names = find_citations(page, r"^[A-Za-z]\w*(?:\.[A-Za-z_]\w*)+(?=$|\()")
    names = {name for name in names if not re.fullmatch(rf"{DATA_FILE_PATTERN}|.*\.(py|cu)", name)}
    assert {name for name in names if not any(can_resolve(prefix + name) for prefix in prefixes)} == set()


@parametrize_pages
def test_options_on_page_are_declared(page):
    parameters = [parameter for command in (main, *main.commands.values()) for parameter in command.params]
    options = {"--help"}.union(*(parameter.opts + parameter.secondary_opts for parameter in parameters))
    assert find_citations(page, r"--[a-z][a-z0-9-]*") - options - list_script_names(page) == set()


@parametrize_pages
def test_identifiers_on_page_are_defined(page):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    directories = {path.parent.name for path in (*MODULES, *ROOT.glob("tests/*/*.py"))}
    defined_names = set().union(
        *map(list_defined_names, MODULES), list_script_names(page), extras, directories
    )
    assert find_citations(page, r"^[A-Za-z]\w+(?=$|\(|=)") - defined_names == set()


def test_readme_and_site_navigation_include_every_page():
    readme = (ROOT / "README.md").read_text()
    site_configuration = (ROOT / "zensical.toml").read_text()
    names = [page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [name for name in names if f"(docs/{name})" not in readme] == []
    assert [name for name in names if f'"{name}"' not in site_configuration] == []


def test_stage_table_lists_exactly_the_stages():
    declared = {
        name for path in MODULES for name in re.findall(r'^@stage\("(\w+)"', path.read_text(), re.MULTILINE)
    }
    table = read_prose(ROOT / "docs/method/stages.md").partition("## Equations")[0]
    first_cells = re.findall(r"^\| ([^|]*)", table, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == declared


def test_generated_pages_match_help_and_docstrings(tmp_path):
    script = ROOT / "scripts/generate_reference.py"
    subprocess.run([sys.executable, script, "--output-directory", tmp_path], check=True)
    for name in "cli.md", "api.md":
        committed = (ROOT / "docs/reference" / name).read_text()
        assert committed == (tmp_path / name).read_text(), f"{name} is stale: run `make reference`."
