"""Log of the annotations that are skipped."""

import logging
from collections import defaultdict

from cosegment.core.errors import format_name_list

logger = logging.getLogger("cosegment")


class SkippedAnnotationLog:
    """The annotation files, pages and shapes that are not used.

    Attributes
    ----------
    names_by_reason : dict of str to list of str
        Skipped items by reason. The reasons are the keys of `request.unused_labels` in run.json, so
        their wording must not change.
    """

    def __init__(self) -> None:
        self.names_by_reason: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, name: str, reason: str) -> None:
        """Record that the item `name` is skipped for `reason`."""
        self.names_by_reason[reason].append(name)

    def log_warnings(self) -> None:
        """Log one warning for each reason."""
        for reason, names in self.names_by_reason.items():
            logger.warning("Not used, as %s: %s", reason, format_name_list(names))
