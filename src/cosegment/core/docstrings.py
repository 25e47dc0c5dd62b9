"""Sharing of parameter descriptions between NumPy-style docstrings."""

import inspect
import re
from collections.abc import Callable
from typing import Any

_PARAMETERS_SECTION = re.compile(r"^Parameters\n-+\n(.*?)(?=\n\n\S|\Z)", re.DOTALL | re.MULTILINE)
_PARAMETER_ENTRY = re.compile(r"^\*?(\w+) : .*(?:\n+ +.*)*", re.MULTILINE)


def parse_parameter_docs(docstring: str) -> dict[str, str]:
    """Return the entries of the Parameters section of a dedented `docstring`, by parameter name."""
    section = _PARAMETERS_SECTION.search(docstring)
    entries = _PARAMETER_ENTRY.finditer(section[1] if section else "")
    return {entry[1]: entry[0] for entry in entries}


def inherit_parameter_docs[F: Callable[..., Any]](source: Callable[..., Any]) -> Callable[[F], F]:
    """Return a decorator that completes a function's Parameters section from the docstring of `source`."""

    def complete_docstring(function: F) -> F:
        docstring = inspect.getdoc(function) or ""  # `python -OO` removes docstrings.
        if section := _PARAMETERS_SECTION.search(docstring):
            entries = parse_parameter_docs(inspect.getdoc(source) or "") | parse_parameter_docs(docstring)
            parameters = "\n".join(entries[name] for name in inspect.signature(function).parameters)
            function.__doc__ = docstring[: section.start(1)] + parameters + docstring[section.end(1) :]
        return function

    return complete_docstring
