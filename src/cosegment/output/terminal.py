"""Text output and progress display for terminals and notebooks."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import click

type ProgressCallback = Callable[[str, int, int], None]  # Stage name, completed tasks, total tasks.

# Control characters, line separators, bidirectional overrides, and surrogates from undecodable file names.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class ProgressCallbacks:
    """The callbacks through which a run reports its progress."""

    on_start: Callable[[str], None]  # Receives the dashboard URL.
    on_progress: ProgressCallback


class ConsoleLogHandler(logging.Handler):
    """A log handler that prints each record to stderr as one plain line."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record`, with a prefix if it is a warning or an error."""
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print_stderr(prefix + record.getMessage())


def escape_control_characters(text: object) -> str:
    """Return `text` as one line without terminal control sequences, which a file name could contain."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def print_stdout(text: object = "") -> None:
    """Print one escaped line of a command's result."""
    click.echo(escape_control_characters(text))


def print_stderr(text: object) -> None:
    """Print one escaped diagnostic line. It appears above any progress bars."""
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def pluralize(count: int, noun: str) -> str:
    """Format `count` with `noun`, adding "s" unless it is 1."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


@contextmanager
def report_progress(progress: bool | ProgressCallback) -> Iterator[ProgressCallbacks]:
    """Provide the progress callbacks of a run.

    Parameters
    ----------
    progress : bool or callable
        True shows the dashboard URL and a bar for each stage, and False shows nothing. A callable receives
        the progress updates.

    Yields
    ------
    ProgressCallbacks
        The callbacks, valid until the context exits.
    """
    if callable(progress) or not progress:
        yield ProgressCallbacks(_ignore_arguments, progress if callable(progress) else _ignore_arguments)
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

    console = Console(stderr=True)
    is_interactive = console.is_interactive or console.is_jupyter
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bars = Progress(
        *columns, console=console, refresh_per_second=4, disable=not is_interactive, redirect_stdout=False
    )
    task_ids: dict[str, TaskID] = {}
    logged_stages = set()

    def update_progress(stage: str, completed_count: int, total_count: int) -> None:
        if stage not in task_ids:
            task_ids[stage] = bars.add_task(escape_control_characters(stage), total=total_count)
        bars.update(task_ids[stage], completed=completed_count, total=total_count)
        # A log file gets one line for each finished stage instead of a bar.
        if not is_interactive and completed_count == total_count and stage not in logged_stages:
            logged_stages.add(stage)
            print_stderr(f"{stage}: {pluralize(total_count, 'task')} done")

    with bars:
        yield ProgressCallbacks(lambda url: print_stderr(f"Dashboard: {url}"), update_progress)


def _ignore_arguments(*_: object) -> None:
    """Do nothing. This is the callback when progress is not reported."""
