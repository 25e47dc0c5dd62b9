"""Data set access, scoring and Markdown output for the benchmark scripts."""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

import cosegment

VOID_VALUE = 128  # Ground-truth pixels with this value are not scored. Higher values are foreground.
OUTLIER_FRACTION = 0.2  # Fraction of a class's images that the presence benchmarks replace.
DATASET_TITLES = {"icoseg": "iCoseg", "msrc": "MSRC", "pascal": "PASCAL"}


@dataclass(frozen=True)
class ImageClass:
    """The images of one object class: a directory that contains `images/` and `truth/`."""

    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def images(self) -> dict[str, Path]:
        """The image paths by name, in sorted order."""
        return {path.stem: path for path in sorted((self.directory / "images").iterdir())}

    def read_ground_truth(self, name: str) -> np.ndarray:
        """Read an image's ground truth as a uint8 array of shape (H, W)."""
        return np.asarray(Image.open(self.directory / "truth" / f"{name}.png").convert("L"))

    def read_masks(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Read the boolean ground-truth mask of each of `names`."""
        return {name: self.read_ground_truth(name) > VOID_VALUE for name in names}

    def sample_outliers(self, classes: Sequence[ImageClass], rng: np.random.Generator) -> dict[str, Path]:
        """Sample images of the other `classes`, keyed by the names of the images that they replace."""
        other_classes = [other for other in classes if other != self]
        outlier_count = round(OUTLIER_FRACTION * len(self.images))
        outliers = {}
        for name in rng.permutation(list(self.images))[:outlier_count]:
            source_class = other_classes[rng.integers(len(other_classes))]
            outliers[name] = rng.choice(list(source_class.images.values()))
        return outliers

    def score_masks(
        self, masks: Mapping[str, np.ndarray], excluded: Iterable[str] = ()
    ) -> dict[str, np.ndarray]:
        """Return the IoU and pixel accuracy, in percent, of each mask whose name is not in `excluded`."""
        names = sorted(set(masks) - set(excluded))
        return {name: score_mask(masks[name], self.read_ground_truth(name)) for name in names}

    def compute_mean_iou(self, masks: Mapping[str, np.ndarray], excluded: Iterable[str] = ()) -> float:
        """Return the mean IoU, in percent, of the masks whose names are not in `excluded`."""
        return compute_mean(self.score_masks(masks, excluded).values())[0]


@dataclass(frozen=True)
class Benchmark:
    """The data to evaluate on, and the options that are passed to every run."""

    data_directory: Path
    datasets: Sequence[str] = tuple(DATASET_TITLES)
    class_names: Sequence[str] = ()  # Empty selects all classes.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def dataset_titles(self) -> dict[str, str]:
        return {dataset: DATASET_TITLES.get(dataset, dataset) for dataset in self.datasets}

    def list_classes(self, dataset: str) -> list[ImageClass]:
        """Return the selected classes of `dataset`, sorted by name."""
        directories = sorted(path.parent for path in (self.data_directory / dataset).glob("*/truth"))
        return [
            ImageClass(path) for path in directories if not self.class_names or path.name in self.class_names
        ]

    def segment(self, images: Mapping[str, Path], **options: Any) -> cosegment.Result:
        """Segment `images`. `options` override the benchmark's options."""
        return cosegment.segment(images, **self.options | options)

    def evaluate_class(self, image_class: ImageClass, mask_count: int = 0, **options: Any) -> np.ndarray:
        """Segment a class, and return its mean IoU and pixel accuracy in percent.

        `mask_count` evenly spaced images are annotated with their ground truth and are not scored.
        """
        annotated = sample_evenly(list(image_class.images), mask_count)
        result = self.segment(image_class.images, masks=image_class.read_masks(annotated) or None, **options)
        return compute_mean(image_class.score_masks(result.masks, annotated).values())


type TablePrinters = Mapping[str, Callable[[Benchmark], None]]


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Create an argument parser whose help preserves the line breaks of `description`."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def create_table_parser(description: str | None, table_names: Iterable[str]) -> argparse.ArgumentParser:
    """Create a parser for the arguments that `print_tables` reads."""
    parser = create_parser(description)
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", nargs="+", choices=list(table_names))
    parser.add_argument("--sets", nargs="+", default=list(DATASET_TITLES))
    parser.add_argument("--classes", nargs="+", default=[], help="classes to evaluate (default: all)")
    parser.add_argument("--preset", default="balanced")
    parser.add_argument("--store", help="path of a persistent store, whose records later commands reuse")
    return parser


def print_tables(arguments: argparse.Namespace, printers: TablePrinters) -> None:
    """Measure and print each table that `arguments.tables` names."""
    with TemporaryDirectory() as temporary_directory:
        options = {"preset": arguments.preset, "store": arguments.store or temporary_directory}
        for name in arguments.tables:
            printers[name](Benchmark(arguments.data, arguments.sets, arguments.classes, options))


def run_script(description: str | None, printers: TablePrinters) -> None:
    """Parse the command line and print the requested tables."""
    print_tables(create_table_parser(description, printers).parse_args(), printers)


def read_rgb(path: Path) -> np.ndarray:
    """Read an image as a uint8 array of shape (H, W, 3)."""
    return np.array(Image.open(path).convert("RGB"))


def score_mask(mask: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
    """Return the IoU and pixel accuracy of a boolean `mask` in percent, ignoring void pixels."""
    is_scored = ground_truth != VOID_VALUE
    predicted = mask[is_scored]
    expected = ground_truth[is_scored] > VOID_VALUE
    union = (predicted | expected).sum()
    iou = (predicted & expected).sum() / union if union else 1
    return 100 * np.array([iou, (predicted == expected).mean()])


def sample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return `count` evenly spaced items, always omitting at least one."""
    count = min(count, len(items) - 1)
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def compute_mean(rows: Iterable[Any]) -> np.ndarray:
    """Average an iterable of scalars or equal-length rows along its first axis."""
    return np.mean(list(rows), axis=0)


def format_scores(scores: np.ndarray) -> str:
    """Format an (IoU, pixel accuracy) pair as one table cell."""
    iou, accuracy = scores
    return f"{iou:.1f} / {accuracy:.1f}"


def print_header(*cells: str, name: str | None = None) -> None:
    """Start a Markdown table. `update_tables.py` publishes the tables that have a `name`."""
    if name:
        print(f"\n<!-- table: {name} -->")
    print("\n|", " | ".join(cells), "|\n" + "|---" * len(cells) + "|")


def print_row(*cells: object) -> None:
    """Print a Markdown table row, with floats rounded to one decimal."""
    formatted = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(formatted), "|", flush=True)
