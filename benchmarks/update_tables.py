"""Run the benchmarks, and update the tables in docs/benchmarks.md and README.md. Use an idle machine.

    python benchmarks/update_tables.py ../shared/data [NAME ...] [--store PATH]

A script prints `<!-- table: NAME -->` before each table. That table replaces the text between the same
comment and `<!-- /table -->` in docs/benchmarks.md. The README's table is derived from that page.
"""

import re
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import create_parser

LIMIT_EXCEEDED_STATUS = 3  # Exit status of a script that completed, but measured a value beyond its limit.
ROOT = Path(__file__).parents[1]
BENCHMARKS_PAGE = "docs/benchmarks.md"
TABLE_PATTERN = re.compile(r"<!-- table: (?P<name>[\w-]+) -->\n+(?P<table>(?:\|.*\|\n)+)")
BLOCK_PATTERN = re.compile(r"<!-- table: (?P<name>[\w-]+) -->\n+(?:\|.*\|\n)*\n*<!-- /table -->")

# In order of importance. Commands with a store reuse the records of earlier commands.
COMMANDS = {
    "summary": "accuracy.py {data} summary --store {store}",
    "speed": "speed.py {data}/pascal/aero/images --presets balanced fast best",
    "multiclass": "multiclass.py {data} multiclass boxes classification --store {store}",
    "domains": "domains.py {data} domains mosaic --store {store}",
    "held-out": "accuracy.py {data} held-out --store {store}",
    "video": "video.py accuracy {data}/davis --store {store}",
    "video-scaling": "video.py scale {data}/davis/breakdance/images --frames 30 300",
    "scale": "scale.py {data}/pascal/cat/images",
    "streaming-cost": "streaming_cost.py {data}/pascal/cat/images",
    "streaming": "streaming.py {data} classes mixed voc --store {store}",
    "sam2": "sam2_comparison.py {data}",
    "scribbles": "accuracy.py {data} scribbles --store {store}",
    "review": "review.py {data}/pascal --store {store}",
    "keypoints": "keypoints.py {data}/willow --store {store}",
    "boundaries": "boundaries.py {data} boundaries --store {store}",
    "inference": "accuracy.py {data} inference --store {store}",
    "presence": "accuracy.py {data} presence --store {store}",
    "class-discovery": "class_discovery.py {data}/voc2007 --store {store}",
    "paper": "paper.py {data} tables curves --store {store}",
    "ablation": "accuracy.py {data} ablation --store {store}",
    "sam2-refinement": "boundaries.py {data} sam2-refinement --store {store}",
    "commands": "command_latency.py {data}/voc2007/images --small 3 300 --large 3 300",
    "map-solver": "functional_maps.py {data}/msrc/cow/images",
    "random-walker": "random_walker.py {data}/grabcut",
    "training-exports": "training_exports.py {data}",
    "near-duplicates": "near_duplicates.py {data}",
    "gpu": "gpu.py {data}",
}
DEFAULT_COMMAND_NAMES = [name for name in COMMANDS if name != "gpu"]

# The README's rows: each title in the `summary` table, with its title in the `speed` table if it is timed.
HEADLINE_ROWS = {"`--preset fast`": "`fast`", "Default": "`balanced`", "Five masks": None}


def find_tables(text: str) -> dict[str, str]:
    """Return the named Markdown tables in `text`."""
    return {match["name"]: match["table"] for match in TABLE_PATTERN.finditer(text)}


def replace_tables(page: Path, tables: Mapping[str, str]) -> list[str]:
    """Write `tables` between their markers in `page`, and return the names that have no markers."""

    def replace_block(match: re.Match[str]) -> str:
        name = match["name"]
        return f"<!-- table: {name} -->\n\n{tables[name]}\n<!-- /table -->" if name in tables else match[0]

    text = page.read_text(encoding="utf-8")
    page.write_text(BLOCK_PATTERN.sub(replace_block, text), encoding="utf-8")
    return sorted(tables.keys() - set(BLOCK_PATTERN.findall(text)))


def parse_table(table: str) -> tuple[list[str], dict[str, list[str]]]:
    """Return a table's column titles and its rows by title, both without the first column."""
    header, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines())
    return header[1:], {title: cells for title, *cells in rows}


def build_headline_table(tables: Mapping[str, str]) -> str:
    """Build the README's table of accuracy and time from the `summary` and `speed` tables."""
    dataset_titles, scores = parse_table(tables["summary"])
    _, timings = parse_table(tables["speed"])
    rows = [["IoU, %", *dataset_titles, "Relative time"]]
    for title, preset in HEADLINE_ROWS.items():
        ious = [cell.partition(" / ")[0] for cell in scores[title]]
        rows.append([title, *ious, timings[preset][-1] if preset else ""])
    header, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    separator = "|---" * len(rows[0]) + "|\n"
    return "".join([header, separator, *body])


def publish_tables(script_output: str, root: Path) -> list[str]:
    """Write a script's tables to the pages under `root`, and return the names that have no markers."""
    page = root / BENCHMARKS_PAGE
    missing_names = replace_tables(page, find_tables(script_output))
    headline = build_headline_table(find_tables(page.read_text(encoding="utf-8")))
    return missing_names + replace_tables(root / "README.md", {"headline": headline})


def run_benchmark(command: str, data_directory: Path, store: str) -> bool:
    """Run one of `COMMANDS` and publish its tables. Return whether both succeeded within all limits."""
    script, *arguments = (word.format(data=data_directory, store=store) for word in command.split())
    print("\n$", shlex.join(["python", f"benchmarks/{script}", *arguments]), flush=True)
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, ROOT / "benchmarks" / script, *arguments], stdout=subprocess.PIPE, text=True
    )
    print(f"{process.stdout}\n{time.perf_counter() - start_time:.0f} s", flush=True)
    if process.returncode not in (0, LIMIT_EXCEEDED_STATUS):
        print(f"{script} exited with status {process.returncode}; no table was updated.", flush=True)
        return False
    missing_names = publish_tables(process.stdout, ROOT)
    for name in missing_names:
        print(f"Table {name!r} was not written: its markers are missing.", flush=True)
    if process.returncode:
        print(f"{script} measured a value beyond its limit.", flush=True)
    return not process.returncode and not missing_names


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", choices=COMMANDS, help="default: all except gpu")
    parser.add_argument("--store", help="path of a persistent store, whose records later commands reuse")
    arguments = parser.parse_intermixed_args()
    with TemporaryDirectory() as temporary_directory:
        store = arguments.store or temporary_directory
        names = arguments.names or DEFAULT_COMMAND_NAMES
        failed_names = [name for name in names if not run_benchmark(COMMANDS[name], arguments.data, store)]
    sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()
