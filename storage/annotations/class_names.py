"""Parsing of the text files that name the classes of mask images."""

import csv
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations import voc
from cosegment.storage.annotations.types import Category, distinguish_similar_names, pack_rgb
from cosegment.storage.filesystem.files import File

# File names used by CVAT, most scripts, LabelMe (two) and Roboflow, in order of precedence.
CLASS_NAME_FILES = ("labelmap.txt", "classes.txt", "class_names.txt", "label_names.txt", "_classes.csv")
MAX_CLASS_NAME_FILE_BYTES = 1 << 20
MAX_LINE_LENGTH = 200  # Characters. Lines are truncated because the patterns below are slow on long input.

_BACKGROUND_NAME_PATTERN = re.compile(r"_*(back[ _-]?ground|bg|unlabell?ed|void|none|null)_*", re.IGNORECASE)
_VOID_NAME_PATTERN = re.compile(r"_*(void|ignored?|unlabell?ed)_*", re.IGNORECASE)
_IGNORED_LINE_PATTERN = re.compile(r"#.*|__ignore__", re.IGNORECASE)
_CSV_ID_PATTERN = re.compile(r"(\d+)(?:\.0*)?")
_RGB_GROUP = r"(?P<rgb>\d{1,3}[,\s]+\d{1,3}[,\s]+\d{1,3})"
_LINE_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"(?P<name>[^:]+):\s*{_RGB_GROUP}?\s*:.*:.*",  # CVAT
        rf"(?P<name>.+?)[\s:,;]+{_RGB_GROUP}",
        rf"{_RGB_GROUP}\s+(?P<name>.+)",  # CamVid
        r"(?P<class_id>\d{1,9})[\s:,;=]+(?P<name>.+)",
        r"(?P<name>.+?)\s*[:,;=\t]\s*(?P<class_id>\d{1,9})",
        r"(?P<name>.+)",
    )
]


@dataclass(frozen=True)
class ClassNameTable:
    """The content of a class name file.

    Attributes
    ----------
    categories : tuple of Category
        The named classes. The one with ID 0 is the background.
    has_implicit_ids : bool
        True if the file has only names, so that the ID of its first line is an assumption.
    display_path : str
        Path of the file, for messages.
    """

    categories: tuple[Category, ...] = ()
    has_implicit_ids: bool = False
    display_path: str = field(default="", compare=False)

    def validate_first_id(self, mask_categories: Collection[Category]) -> None:
        """Raise `CosegmentError` unless the classes of the masks confirm the assumed ID of the first line.

        N names start at 1 if a mask has the value N, and at 0 if none does and the first means background.
        """
        if not self.has_implicit_ids:
            return
        # A class without a color has its name from the mask itself.
        mask_categories = [category for category in mask_categories if category.color is not None]
        if not any(category.name for category in mask_categories):
            return
        first = self.categories[0]
        name_count = len(self.categories)
        has_last_id = any(category.class_id == name_count for category in mask_categories)
        if has_last_id == (first.class_id == 1) or first.name.strip("_").lower() == "background":
            return
        raise CosegmentError(
            f"{self.display_path}: the first name, {first.name!r}, may be the value 0 or 1: the file has "
            f"{name_count} names, and {'a' if has_last_id else 'no'} mask has the value {name_count}. "
            "If it is 0, rename it to 'background'. If it is 1, insert a line 'background' above it."
        )

    def resolve_category(self, category: Category) -> Category:
        """Return the entry with the color of `category`, else the one with its ID, else `category`."""
        if category.color is not None:
            for entry in self.categories:
                if entry.color == category.color:
                    return entry
        for entry in self.categories:
            if entry.class_id == category.class_id and (entry.color is None or category.is_gray):
                return replace(entry, color=category.color)
        return category


def read_class_name_table(file: File) -> ClassNameTable:
    """Read one of `CLASS_NAME_FILES`.

    Lines without an ID are numbered from 0 if the first one is the background, and otherwise from 1.
    `ClassNameTable.validate_first_id` checks that against the masks.
    """
    text = file.read_text(MAX_CLASS_NAME_FILE_BYTES)
    entries = _parse_csv(text, file.display_path) if file.name.endswith(".csv") else _parse_lines(text)
    categories: list[Category] = []
    implicit_id = 0
    for entry in entries:
        name = entry["name"].strip("\"' \t")
        color = None
        if entry.get("rgb"):
            rgb = np.array(re.findall(r"\d+", entry["rgb"]), int)
            if rgb.max() > 255:
                raise CosegmentError(
                    f"{file.display_path}: the color of {name} must have values from 0 to 255; "
                    f"got {entry['rgb']}"
                )
            color = int(pack_rgb(rgb))
        if entry.get("class_id"):
            class_id = int(entry["class_id"])
        elif color == 0 or (is_background_name(name) and (color is not None or not categories)):
            class_id = 0
            if categories:
                implicit_id += 1
        else:
            implicit_id += 1
            class_id = implicit_id
        if class_id != voc.VOID_INDEX or not _VOID_NAME_PATTERN.fullmatch(name):
            categories.append(Category(name, class_id, color))
    has_implicit_ids = bool(categories) and all(entry.keys() == {"name"} for entry in entries)
    distinct_categories = distinguish_similar_names(dict(enumerate(categories))).values()
    return ClassNameTable(tuple(distinct_categories), has_implicit_ids, file.display_path)


def is_background_name(name: str) -> bool:
    """Return whether `name` is a usual name of class 0."""
    return bool(_BACKGROUND_NAME_PATTERN.fullmatch(name))


def _parse_lines(text: str) -> list[dict[str, str]]:
    """Parse with the first pattern that matches all lines, so "3 wheeler" among plain names is a name."""
    stripped_lines = (line.strip()[:MAX_LINE_LENGTH] for line in text.splitlines())
    lines = [line for line in stripped_lines if line and not _IGNORED_LINE_PATTERN.fullmatch(line)]
    pattern = next(pattern for pattern in _LINE_PATTERNS if all(map(pattern.fullmatch, lines)))
    return [match.groupdict() for match in map(pattern.fullmatch, lines) if match]


def _parse_csv(text: str, display_path: str) -> list[dict[str, str]]:
    """Parse the rows that start with an ID and a name, in either order, delimited by , or ; or a tab."""
    lines = (re.sub("[;\t]", ",", line[:MAX_LINE_LENGTH]) for line in text.splitlines())
    entries = []
    for row in csv.reader(lines, skipinitialspace=True):
        cells = [cell.strip() for cell in row if cell.strip()][:2]
        for class_id, name in itertools.permutations(cells, 2):
            if match := _CSV_ID_PATTERN.fullmatch(class_id):
                entries.append({"class_id": match[1], "name": name})
                break
    if not entries:
        raise CosegmentError(f"{display_path}: no row has a pixel value and a class name")
    return entries
