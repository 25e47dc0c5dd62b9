"""Command-line options that `run`, `apply`, `video` and `submit` share."""

import csv
from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import click

GENERAL_SECTION = "Options"
ANNOTATION_SECTION = "Annotations"
METHOD_SECTION = "Method"
EXECUTION_SECTION = "Execution"
HELP_COLUMN_WIDTH = 22  # Characters for an option's name. A longer name gets a line of its own.
SETTINGS_WITH_FLAGS = ("all_present", "outliner", "histogram", "map_solver")
INFERENCE_METHOD_OPTIONS = ("all_present", "outliner", "weights")  # A fitted model fixes all others.


class RunOption(click.Option):
    """An option that `--help` lists under the heading `section`."""

    def __init__(self, *names: str, section: str, **attributes: Any) -> None:
        super().__init__(names, **attributes)
        self.section = section


class RunCommand(click.Command):
    """A command that takes the options of a run, and passes them on as the keywords of `segment`.

    With `is_inference`, it omits the options that only affect fitting.
    """

    def __init__(
        self, name: str, callback: Callable[..., None], is_inference: bool = False, **attributes: Any
    ) -> None:
        super().__init__(name, callback=_wrap_run_callback(callback), **attributes)
        self.params += (
            option for option in _create_run_options() if not (is_inference and _is_fit_option(option))
        )

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the help of the options, grouped by section."""
        rows_by_section = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows_by_section[getattr(parameter, "section", GENERAL_SECTION)].append(row)
        for section, rows in rows_by_section.items():
            with formatter.section(section):
                formatter.write_dl(rows, col_max=HELP_COLUMN_WIDTH)


def _is_fit_option(option: RunOption) -> bool:
    """Return whether `option` only affects the fitting of a model."""
    return (
        option.section in (ANNOTATION_SECTION, METHOD_SECTION) and option.name not in INFERENCE_METHOD_OPTIONS
    )


def _create_run_options() -> list[RunOption]:
    """Create the options of a run, in the order of the help page."""
    general_option = partial(RunOption, section=GENERAL_SECTION)
    annotation_option = partial(RunOption, section=ANNOTATION_SECTION)
    method_option = partial(RunOption, section=METHOD_SECTION)
    execution_option = partial(RunOption, section=EXECUTION_SECTION)
    return [
        general_option("--groups", is_flag=True, help="Treat each subdirectory as a separate class."),
        general_option(
            "--channels",
            metavar="R,G,B",
            help="One channel, or up to three as red, green and blue, counted from 1.",
        ),
        annotation_option(
            "--masks",
            metavar="PATH",
            help="Masks for some images, matched by name: image files, LabelMe, COCO or YOLO.",
        ),
        annotation_option(
            "--boxes",
            metavar="PATH",
            help="Bounding boxes for some or all images: COCO, YOLO, VOC XML or LabelMe.",
        ),
        annotation_option(
            "--label",
            metavar="CLASS",
            help="Segment only this annotated class, by name, number or color. 'all' merges all classes.",
        ),
        annotation_option(
            "--merge-classes",
            multiple=True,
            callback=_parse_class_merges,
            metavar="NEW=OLD,OLD",
            help="Merge annotated classes into NEW. background=OLD drops OLD; * is all others. Repeatable.",
        ),
        annotation_option("--objects", type=int, metavar="N", help="Discover N classes without annotations."),
        annotation_option(
            "--empty-masks",
            metavar="absent|unlabelled",
            help="Whether an empty mask means that the object is absent, or not annotated yet.",
        ),
        annotation_option(
            "--scribbles",
            metavar="DIR",
            help="Foreground and background strokes for some images, matched by name.",
        ),
        annotation_option(
            "--scribble-colors",
            metavar="FOREGROUND,BACKGROUND",
            help="Colors of the strokes (default: green,red).",
        ),
        method_option(
            "--preset",
            default="balanced",
            metavar="NAME",
            help="balanced (default), fast, best, classic (downloads nothing), paper-maps or paper-walker.",
        ),
        method_option(
            "--all-present",
            "--unrelated",
            is_flag=True,
            help="Leave no mask empty: every image contains the common object, or an object of its own.",
        ),
        method_option(
            "--outliner",
            metavar="sam2|none",
            help="Refine the boundaries with SAM 2. Slower, especially on a CPU.",
        ),
        method_option(
            "--histogram",
            metavar="l2|scale-free|none",
            help="How the random walk couples the images' foreground histograms.",
        ),
        method_option(
            "--map-solver",
            metavar="admm|cvxpy",
            help="Solver of the functional maps. cvxpy is the slow reference solver.",
        ),
        method_option(
            "--set", multiple=True, metavar="NAME=VALUE", help="Override a setting of the preset. Repeatable."
        ),
        method_option(
            "--weights",
            metavar="DIR",
            help="Directory with the backbone's weight files, used instead of the download.",
        ),
        execution_option(
            "--workers", type=int, metavar="N", help="Number of local workers (default: one for each core)."
        ),
        execution_option(
            "--scheduler",
            "--scheduler-file",
            metavar="ADDRESS",
            help="Address or scheduler file of a Dask scheduler.",
        ),
        execution_option(
            "--wait-for-workers", type=int, metavar="N", help="Start once the cluster has N workers."
        ),
        execution_option(
            "--store", metavar="URL", help="Zarr store for intermediate results (default: OUT/store.zarr)."
        ),
        execution_option(
            "--device",
            default="auto",
            metavar="auto|cpu|gpu",
            help="auto (default) uses a GPU if there is one.",
        ),
        execution_option("--tls-ca-file", metavar="FILE", help="Certificate authority of the cluster."),
        execution_option("--tls-cert", metavar="FILE", help="TLS certificate of this client."),
        execution_option("--tls-key", metavar="FILE", help="Private key of this client."),
    ]


def _parse_class_merges(
    _context: click.Context, _parameter: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, list[str]] | None:
    """Convert the values of `--merge-classes` to a mapping. A name that contains a comma is double-quoted."""
    merges: dict[str, list[str]] = {}
    for assignment in assignments:
        target, _, sources = " ".join(assignment.splitlines()).partition("=")
        if not target or not sources:
            raise click.BadParameter(f"{assignment!r} is not of the form NEW=OLD,OLD")
        merges.setdefault(target, []).extend(next(csv.reader([sources], skipinitialspace=True)))
    return merges or None


def _wrap_run_callback(callback: Callable[..., None]) -> Callable[..., None]:
    """Wrap `callback` so that it receives `--set` and the settings' own flags as one `settings` mapping."""

    @wraps(callback)
    def invoke_callback(**options: Any) -> None:
        for name, value in options.items():
            # An unset shell variable expands to "", which as a path would mean the working directory.
            if value == "":
                raise click.UsageError(f"The value for {name.replace('_', '-')} is empty.")
        settings: dict[str, object] = {}
        for assignment in options.pop("set", ()):
            name, separator, value = assignment.partition("=")
            if not separator:
                raise click.BadParameter(f"{assignment!r} is not of the form NAME=VALUE", param_hint="--set")
            settings[name.strip()] = value.strip()
        for name in SETTINGS_WITH_FLAGS:
            if value := options.pop(name, None):
                settings[name] = value
        callback(**options, settings=settings, progress=True)

    return invoke_callback
