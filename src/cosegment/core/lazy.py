"""The protocol for values that are loaded on demand."""

from typing import Protocol


class Lazy[T](Protocol):
    """A value that is loaded at each use, because the values of all images would not fit in memory."""

    def load(self) -> T:
        """Load and return the value."""
