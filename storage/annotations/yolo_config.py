"""Discovery and parsing of the files that describe a YOLO data set: its YAML file or its class list."""

import posixpath
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath

import yaml

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.parsing import parse_identifier, translate_parse_errors
from cosegment.storage.annotations.skip_log import SkippedAnnotationLog
from cosegment.storage.annotations.types import Category, distinguish_similar_names
from cosegment.storage.filesystem.files import File, list_visible_names

MAX_CONFIG_BYTES = 1 << 24
MIN_SEARCH_DEPTH = 3  # Directories from labels/train/image.txt up to data.yaml.

# The default names of Ultralytics, the YOLOv5 converters, LabelImg and Darknet take precedence, in this
# order, over other files of their type.
_DEFAULT_FILE_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")
_YAML_SUFFIXES = (".yaml", ".yml")
_CLASS_LIST_SUFFIXES = (".names", ".labels")  # Darknet, and Roboflow's _darknet.labels.


@dataclass(frozen=True)
class YoloConfig:
    """The description of a YOLO data set.

    Attributes
    ----------
    categories : dict of str to Category
        Classes by class ID, which is YOLO's index plus one, because 0 is the background.
    keypoint_value_count : int
        Number of values that follow the box in a pose line, from "kpt_shape". 0 if there are no keypoints.
    task : str
        Value of "task", such as "segment" or "obb", or "".
    root_name : str
        Name of a directory that contains the labels, according to "path" or else "train", or "".
    """

    categories: dict[str, Category] = field(default_factory=dict)
    keypoint_value_count: int = 0
    task: str = ""
    root_name: str = field(default="", compare=False)


def find_yolo_config(label_directory: File, source_depth: int, skip_log: SkippedAnnotationLog) -> YoloConfig:
    """Read the nearest description of the labels in `label_directory`.

    Parameters
    ----------
    label_directory : File
        Directory that contains the label files.
    source_depth : int
        Number of directories from `label_directory` up to the one that the user passed, inclusive.
    skip_log : SkippedAnnotationLog
        Receives the unreadable files that may be unrelated to the labels.

    Returns
    -------
    YoloConfig
        The nearest class names, with the other fields of the nearest YAML file.

    Raises
    ------
    CosegmentError
        If a description is malformed, or two in one directory disagree.
    """
    categories: dict[str, Category] = {}
    directory = label_directory
    subdirectory_name = ""
    for depth in range(source_depth + MIN_SEARCH_DEPTH):
        is_in_source = depth < source_depth
        is_near = is_in_source or depth < MIN_SEARCH_DEPTH
        # Further up, a YAML file may belong to another data set.
        is_dataset_directory = is_in_source or depth <= 1 or subdirectory_name == "labels"
        root_names = None if is_dataset_directory else set(label_directory.path.split("/")) - {""}
        file_names = _list_candidate_names(directory)
        yaml_files = [directory / name for name in file_names if name.lower().endswith(_YAML_SUFFIXES)]
        if config := _select_config(yaml_files, is_near, root_names, skip_log):
            return replace(config, categories=categories or config.categories)
        list_files = [directory / name for name in file_names if _is_class_list(name)]
        if is_near and not categories and (config := _select_config(list_files, True, None, skip_log)):
            categories = config.categories
        if directory.path in ("", "/"):
            break
        subdirectory_name = directory.name
        directory = replace(directory, path=posixpath.dirname(directory.path))
    return YoloConfig(categories)


def _list_candidate_names(directory: File) -> list[str]:
    """List the names in `directory`, or the existing default names if it cannot be listed, as over HTTP."""
    with suppress(CosegmentError):
        return list_visible_names(directory)
    with suppress(CosegmentError):
        return [name for name in _DEFAULT_FILE_NAMES if (directory / name).exists()]
    return []


def _is_class_list(file_name: str) -> bool:
    """Return whether `file_name` is that of a text file with one class name per line."""
    return file_name.lower() == "classes.txt" or file_name.lower().endswith(_CLASS_LIST_SUFFIXES)


def _select_config(
    files: list[File], is_near: bool, root_names: set[str] | None, skip_log: SkippedAnnotationLog
) -> YoloConfig | None:
    """Read the file with a default name, or else the description on which the other `files` agree.

    If `root_names` is not None, a file may be unrelated: it applies only if it refers to one of them.
    """
    files_by_name = {file.name.lower(): file for file in files}
    for name in _DEFAULT_FILE_NAMES:
        if is_near and name in files_by_name and (config := _read_config(files_by_name[name])):
            return config
    configs = {}
    for file in files:
        try:
            config = _read_config(file)
        except CosegmentError as error:
            if root_names is None:
                raise
            skip_log.add(str(error), "it cannot be read")
            continue
        if config and (root_names is None or config.root_name in root_names):
            configs[file.display_path] = config
    first_path = next(iter(configs), None)
    if first_path is None:
        return None
    for path, config in configs.items():
        if config != configs[first_path]:
            raise CosegmentError(
                f"{first_path} and {path} describe different YOLO data sets. "
                "Copy the one that applies to data.yaml or obj.names."
            )
    return configs[first_path]


def _read_config(file: File) -> YoloConfig | None:
    """Parse a YAML file or a class list. Return None for YAML that describes no data set."""
    text = file.read_text(MAX_CONFIG_BYTES)
    if _is_class_list(file.name):
        return YoloConfig(_parse_names([line.strip() for line in text.splitlines()]))
    if "names" not in text and "kpt_shape" not in text and "task" not in text:
        return None
    try:
        # BaseLoader keeps all scalars as strings, so names such as "no" and "007" are preserved.
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise CosegmentError(f"{file.display_path}: not valid YAML: {reason}") from None
    # The args.yaml of a training run also has "task".
    keys = {"names", "kpt_shape", "task"} if file.name in _DEFAULT_FILE_NAMES else {"names", "kpt_shape"}
    if not isinstance(document, dict) or keys.isdisjoint(document):
        return None
    with translate_parse_errors(file.display_path):
        keypoint_count, dimension_count = map(int, document.get("kpt_shape") or (0, 2))
        if keypoint_count < 0 or dimension_count not in (2, 3):
            raise ValueError(f"kpt_shape must be [keypoint count, 2 or 3]; got {document['kpt_shape']}")
        return YoloConfig(
            _parse_names(document.get("names") or []),
            keypoint_count * dimension_count,
            document.get("task", "").lower(),
            _find_root_name(document),
        )


def _find_root_name(document: dict[str, object]) -> str:
    """Return the last directory name in "path", or else the first in "train", or else ""."""
    names = [
        *reversed(PureWindowsPath(str(document.get("path", ""))).parts),
        *PureWindowsPath(str(document.get("train", ""))).parts,
    ]
    return next((name for name in names if name != ".."), "")


def _parse_names(names: object) -> dict[str, Category]:
    """Convert a list of names, or a mapping from indices to names, to classes by class ID."""
    if not isinstance(names, list | dict):
        raise TypeError(f"names must be a list or a mapping; got {names!r}")
    entries = names.items() if isinstance(names, dict) else enumerate(names)
    categories = (Category(parse_identifier(name), int(index) + 1) for index, name in entries if name)
    return distinguish_similar_names({str(category.class_id): category for category in categories})
