"""Commands of the `cosegment` program. The Python API is imported only when a command runs."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import cosegment
from cosegment.cli.formatting import format_status_line, print_evaluation, print_result, print_run_status
from cosegment.cli.options import RunCommand
from cosegment.core.errors import CosegmentError, use_command_line_flags
from cosegment.output.terminal import (
    ConsoleLogHandler,
    escape_control_characters,
    pluralize,
    print_stderr,
    print_stdout,
    report_progress,
)

if TYPE_CHECKING:
    from cosegment.pipeline.runtime.run_registry import RunStatus

# The Python parameters whose flag has another name.
FLAGS_BY_PARAMETER = {"settings": "--set", "n": "-n"}
OUTPUT_HELP = "Output directory for the masks and the report."

output_option = click.option("-o", "--out", required=True, metavar="OUT", help=OUTPUT_HELP)
store_option = click.option("--store", required=True, metavar="URL", help="Zarr store that holds the runs.")
run_argument = click.argument("run", required=False)


class CommandGroup(click.Group):
    """The top-level command. It prints the log, and reports a `CosegmentError` in one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands in order of definition, which follows the workflow."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        """Run a command with console logging, and with options spelled as flags in messages."""
        logger = logging.getLogger("cosegment")
        handler = ConsoleLogHandler()
        previous_level = logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            with use_command_line_flags(FLAGS_BY_PARAMETER):
                return super().invoke(ctx)
        except CosegmentError as error:
            raise click.ClickException(escape_control_characters(error)) from None
        finally:
            logger.removeHandler(handler)
            logger.setLevel(previous_level)


@click.group(
    cls=CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Start with `cosegment demo`, then `cosegment run IMAGES -o OUT`.",
)
@click.version_option(package_name="cosegment", message="%(package)s %(version)s")
def main() -> None:
    """Segment the objects that a set of images has in common, with no annotations or a few."""


@main.command("demo")
@click.option(
    "-o", "--out", default="cosegment-demo", show_default=True, metavar="OUT", help="Output directory."
)
@click.option(
    "--preset", default="balanced", show_default=True, metavar="NAME", help="classic downloads nothing."
)
@click.option(
    "--weights",
    metavar="DIR",
    help="Directory with the backbone's weight files, used instead of the download.",
)
def run_demo(out: str, **options: Any) -> None:
    """Generate a small dataset, segment it and evaluate the masks."""
    result, evaluation = cosegment.demo(out, progress=True, **options)
    print_evaluation(evaluation)
    print_stdout()
    print_result(result)


@main.command("run", cls=RunCommand)
@click.argument("images")
@output_option
def segment_images(images: str, out: str, **options: Any) -> None:
    """Segment the foreground that a set of images has in common.

    IMAGES is a directory, a file or a URL. A rerun reuses every result that is still valid, and applies the
    corrections in OUT/scribbles and OUT/accepted.
    """
    print_result(cosegment.segment(images, out, **options))


@main.command("apply", cls=RunCommand, is_inference=True)
@click.argument("model", metavar="OUT")
@click.argument("new_images")
@click.option("-o", "--out", required=True, metavar="NEW_OUT", help=OUTPUT_HELP)
def apply_model(model: str, new_images: str, out: str, **options: Any) -> None:
    """Run inference on new images with the model of an earlier run.

    OUT is that run's output directory, or its model.zarr. The model includes the run's annotations and
    propagated corrections. No new mask depends on another new image.
    """
    print_result(cosegment.apply(model, new_images, out, **options))


@main.command("video", cls=RunCommand)
@click.argument("video_or_frames")
@output_option
def segment_video(video_or_frames: str, out: str, **options: Any) -> None:
    """Segment the foreground in every frame of a video.

    VIDEO_OR_FRAMES is a video file or a TIFF stack, whose frames are named 00000, 00001 and so on, or a
    directory of frames. OUT also receives overlay.mp4.
    """
    print_result(cosegment.segment_video(video_or_frames, out, **options))


@main.command("review")
@click.argument("out")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Port (default: any free one)."
)
@click.option("--no-browser", is_flag=True, help="Print the URL without opening a browser.")
def review_masks(out: str, port: int, no_browser: bool) -> None:
    """Correct the masks in OUT in the browser.

    A stroke corrects its image at once, and "Apply to all" propagates it to the other images. Every edit is
    saved immediately, in OUT/scribbles, OUT/accepted and OUT/masks.
    """
    from cosegment.review.server import serve_review

    serve_review(out, port, open_browser=not no_browser)


@main.command("suggest")
@click.argument("out")
@click.option(
    "-n", "count", type=click.IntRange(0), default=5, show_default=True, metavar="N", help="Number of images."
)
def suggest_images(out: str, count: int) -> None:
    """Print the images that are most useful to annotate next, one per line."""
    from cosegment.output.manifest import Manifest

    names = cosegment.suggest(out, count)
    source_paths = {image.name: image.origin for image in Manifest.load(Path(out).expanduser()).photos}
    for name in names:
        print_stdout(source_paths[name] or name)


@main.command("evaluate")
@click.argument("out")
@click.argument("truth")
@click.option(
    "--label",
    metavar="CLASS",
    help="Ground truth class to score, by name, number or color. 'all' merges all classes.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
def evaluate_masks(out: str, truth: str, label: str | None, as_json: bool) -> None:
    """Score the masks in OUT against ground truth.

    TRUTH takes every form that --masks does. IoU is the intersection over union, Acc the pixel accuracy and
    F the boundary F-measure (j, p and f in JSON), in percent and for the foreground of all classes together.
    Several classes add the IoU of each class, and instances in the ground truth add panoptic quality.
    """
    evaluation = cosegment.evaluate(out, truth, label)
    if as_json:
        click.echo(json.dumps(asdict(evaluation), indent=1))
    else:
        print_evaluation(evaluation)


@main.command("export")
@click.argument("out")
@click.argument("formats", nargs=-1, required=True, metavar="FORMAT...")
@click.option("--accepted", is_flag=True, help="Only the images that were accepted in the review.")
@click.option(
    "--min-confidence", type=float, metavar="0..1", help="Only the images with at least this confidence."
)
@click.option("--split", type=float, metavar="FRACTION", help="coco, yolo, voc: the validation fraction.")
@click.option("--background", metavar="COLOR", help="cutouts: background color, such as white or '#f0f0f0'.")
@click.option("--crop", is_flag=True, help="cutouts: crop to the bounding box of the foreground.")
@click.option(
    "--margin", type=float, metavar="FRACTION", help="cutouts: padding around the crop (default: 0.05)."
)
@click.option("--size", metavar="N|WxH", help="cutouts: scale to fit this size in pixels, and center.")
@click.option(
    "--file-type", default="png", metavar="png|jpeg|webp", help="cutouts: file format (default: png)."
)
@click.option("--each-instance", is_flag=True, help="cutouts: a file for each instance.")
def export_masks(out: str, formats: tuple[str, ...], **options: Any) -> None:
    """Write the masks in OUT in other formats.

    \b
    cutouts  the foreground alone, as RGBA with soft edges
    soft     alpha mattes
    coco     COCO JSON
    yolo     a YOLO segmentation dataset
    labelme  images and polygons, to edit in LabelMe
    voc      a PASCAL VOC tree
    csv      a table with a row for each image
    objects  a table of measurements with a row for each instance
    """
    for path in cosegment.export(out, *formats, **options):
        print_stdout(path)


@main.command("submit", cls=RunCommand)
@click.argument("images")
@click.option("--model", metavar="OUT", help="Run inference with this earlier run's model, as `apply` does.")
def submit_run(images: str, **options: Any) -> None:
    """Submit a run to a Dask cluster, and print the run ID.

    The run continues without this command. It requires a scheduler, and a --store that every worker can
    reach.
    """
    print_stdout(cosegment.submit(images, **options))


@main.command("status")
@run_argument
@store_option
@click.option("--wait", is_flag=True, help="Wait until RUN, or the newest run, ends. Fails if the run fails.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: an object for one run, or a list for all.")
def show_status(run: str | None, store: str, wait: bool, as_json: bool) -> None:
    """List the runs in a store, or show the progress of one."""
    if wait:
        final_status = _wait_with_progress(store, run)
        print_stdout(json.dumps(asdict(final_status)) if as_json else format_status_line(final_status))
        if final_status.state != "done":
            raise CosegmentError(final_status.error or f"The run is {final_status.state}.")
    elif as_json:
        content = cosegment.status(store, run) if run else cosegment.list_runs(store)
        print_stdout(json.dumps(content, default=asdict))
    elif run:
        print_run_status(cosegment.status(store, run))
    else:
        statuses = cosegment.list_runs(store)
        for status in statuses:
            print_stdout(format_status_line(status))
        if not statuses:
            print_stderr("The store holds no runs.")


@main.command("cancel")
@run_argument
@store_option
def cancel_run(run: str | None, store: str) -> None:
    """Cancel a submitted run, by default the newest."""
    print_stdout(format_status_line(cosegment.cancel(store, run)))


@main.command("fetch")
@run_argument
@store_option
@output_option
def fetch_run(run: str | None, store: str, out: str) -> None:
    """Write a finished run, by default the newest, to OUT."""
    print_result(cosegment.fetch(store, run, out))


@main.command("prune")
@store_option
@click.option(
    "--keep",
    type=click.IntRange(0),
    metavar="N",
    help="First remove all runs except the newest N, the newest N that finished, "
    "and those that a local output directory refers to.",
)
def prune_store(store: str, keep: int | None) -> None:
    """Delete the records of a store that none of its runs needs."""
    deleted_count = cosegment.prune(store, keep)
    print_stdout(f"Removed {pluralize(deleted_count, 'record')}.")


def _wait_with_progress(store: str, run_id: str | None) -> RunStatus:
    """Show progress bars until a run ends, and return its final status."""
    with report_progress(True) as callbacks:

        def update_progress(status: RunStatus) -> None:
            for stage, (completed_count, total_count) in status.stages.items():
                callbacks.on_progress(stage, completed_count, total_count)

        return cosegment.wait(store, run_id, update_progress)
