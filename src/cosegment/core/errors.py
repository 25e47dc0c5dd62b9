"""User-facing errors, and helpers that format their messages."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

MAX_LISTED_NAMES = 20  # Names in one log line. run.json lists all of them.

_NO_VALUE: Any = object()

# Flags that differ from their parameter's name, or None in a Python caller. This is process-wide because
# messages are also made in worker threads.
_flags: Mapping[str, str] | None = None


class CosegmentError(Exception):
    """An error that the user can correct. The message names the file, address or option, and the cause."""


class InvalidOptionError(CosegmentError):
    """An option's value violates a constraint.

    Parameters
    ----------
    parameter : str
        Name of the Python parameter.
    constraint : str
        Predicate that follows the name, such as "must be positive".
    value : object
        The rejected value.
    """

    def __init__(self, parameter: str, constraint: str, value: object) -> None:
        super().__init__(parameter, constraint, value)
        self.parameter = parameter
        self._message = f"{format_option(parameter)} {constraint}; got {value!r}."

    def __str__(self) -> str:
        return self._message


@contextmanager
def use_command_line_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Make `format_option` return flags. `flags` maps the parameters whose flag has another name."""
    global _flags
    previous_flags = _flags
    _flags = flags
    try:
        yield
    finally:
        _flags = previous_flags


def format_option(parameter: str, value: object = _NO_VALUE) -> str:
    """Spell an option as the current interface takes it.

    Parameters
    ----------
    parameter : str
        Name of the Python parameter.
    value : object, optional
        Value to show with the name.

    Returns
    -------
    str
        For example, ``empty_masks='absent'`` in Python and ``--empty-masks absent`` on the command line.
    """
    if _flags is None:
        return parameter if value is _NO_VALUE else f"{parameter}={value!r}"
    flag = _flags.get(parameter, f"--{parameter.replace('_', '-')}")
    if value is _NO_VALUE or value is True:
        return flag
    if isinstance(value, Mapping):
        return " ".join(f"{flag} {name}={item}" for name, item in value.items())
    return f"{flag} {value}"


def format_name_list(names: Sequence[str], max_count: int = MAX_LISTED_NAMES) -> str:
    """Join the first `max_count` of `names` with commas, and count the rest."""
    remainder = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + remainder
