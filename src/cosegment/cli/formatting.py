"""Terminal output of results, evaluations and run statuses."""

import time
from collections import Counter
from typing import TYPE_CHECKING

from cosegment.core.errors import format_name_list
from cosegment.output.terminal import pluralize, print_stdout

if TYPE_CHECKING:
    from cosegment.evaluation import Evaluation
    from cosegment.pipeline.runtime.run_registry import RunStatus
    from cosegment.result import Result
    from cosegment.tasks.metrics.binary import Scores

MAX_LISTED_NAMES = 5  # Images without foreground that are listed by name. The report has all of them.


def print_result(result: Result) -> None:
    """Print the counts of masks and instances, and the paths of the masks and the report."""
    assert result.out
    skipped_note = f" ({pluralize(len(result.skipped), 'image')} skipped)" if result.skipped else ""
    print_stdout(f"{pluralize(len(result.masks), 'mask')} in {result.out / 'masks'}{skipped_note}")
    if len(result.classes) > 1:
        counts = Counter(
            instance["class"] for image in result.photos.values() for instance in image.instances
        )
        summaries = (f"{name} ({counts[class_id]})" for class_id, name in result.classes.items())
        print_stdout(f"Instances: {', '.join(summaries)}")
    if result.cross_validated_iou:
        scores = (
            f"{result.classes[class_id]} {'needs two masks' if iou is None else f'{iou:.0f}%'}"
            for class_id, iou in result.cross_validated_iou.items()
        )
        print_stdout(f"Cross-validated IoU: {', '.join(scores)}")
    empty_names = [name for name, image in result.photos.items() if not image.found and image.label != "mask"]
    if empty_names:
        print_stdout(f"Object not found in {format_name_list(empty_names, MAX_LISTED_NAMES)}")
    print_stdout(f"Report: {result.out / 'report.html'}")


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the scores of each image, their means, and the multiclass metrics."""
    print_stdout(f"{'IoU':>6} {'Acc':>6} {'F':>6}  image")
    for name, scores in evaluation.photos.items():
        _print_score_row(scores, f"{name} (no mask)" if name in evaluation.missing else name)
    print_stdout()
    if len(evaluation.classes) > 1:
        for name, scores in evaluation.classes.items():
            _print_score_row(scores, name or "(no class)")
        _print_score_row(evaluation.mean, f"mean of {len(evaluation.classes)} classes")
    else:
        _print_score_row(evaluation.mean, f"mean of {pluralize(len(evaluation.photos), 'image')}")
    if evaluation.mean_iou is not None:
        print_stdout()
        print_stdout(f"{'IoU':>6}  class")
        for name, iou in evaluation.iou.items():
            print_stdout(f"{iou:6.1f}  {name}")
        print_stdout(f"{evaluation.mean_iou:6.1f}  mean IoU")
    if evaluation.panoptic_quality is not None:
        print_stdout(f"{evaluation.panoptic_quality:6.1f}  panoptic quality")
    for reason, count in Counter(evaluation.left_out.values()).items():
        print_stdout(f"Excluded: {pluralize(count, 'image')} ({reason})")


def _print_score_row(scores: Scores, row_name: str) -> None:
    """Print IoU, pixel accuracy and boundary F-measure as one table row."""
    print_stdout(f"{scores.j:6.1f} {scores.p:6.1f} {scores.f:6.1f}  {row_name}")


def print_run_status(status: RunStatus) -> None:
    """Print a run's summary line, the progress of each stage, and any error."""
    print_stdout(format_status_line(status))
    for stage, (completed_count, total_count) in status.stages.items():
        print_stdout(f"{completed_count:>8} / {total_count:<8}{stage}")
    if status.state in ("running", "dead"):
        print_stdout(f"Last heartbeat {time.time() - status.heartbeat:.0f} s ago.")
    if status.error:
        print_stdout(f"Error: {status.error}")


def format_status_line(status: RunStatus) -> str:
    """Format a run's ID, state, start time, image count and source as one line."""
    start_time = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.started))
    source = f"  {status.source}" if status.source else ""
    return f"{status.id}  {status.state:<9}  {start_time}  {pluralize(status.photos, 'image')}{source}"
