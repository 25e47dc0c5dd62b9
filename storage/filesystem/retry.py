"""Requests to a store's file system: URL resolution, retries and concurrency."""

import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import fsspec
import tenacity

from cosegment.core.errors import CosegmentError
from cosegment.core.parallel import map_in_threads
from cosegment.storage.filesystem.urls import (
    has_query,
    is_local_url,
    open_filesystem,
    redact_url,
    redact_urls_in_text,
)

RETRY_TIMEOUT_SECONDS = 60.0  # Longer than a server restart or a load balancer failover.
INITIAL_BACKOFF_SECONDS = 0.25  # Upper bound of the first random delay. It doubles with each retry.
MAX_BACKOFF_SECONDS = 4  # Upper bound of any delay between retries.
MAX_CONCURRENT_REQUESTS = 16  # Enough to hide the latency of an object store.

# A retry cannot fix denied access, a missing file or library, or an invalid URL.
NON_RETRYABLE_ERRORS = (
    FileNotFoundError,
    PermissionError,
    ImportError,
    ValueError,
    TypeError,
    CosegmentError,
)


def to_absolute_url(url: str | os.PathLike[str]) -> str:
    """Convert a local path or a ``file://`` URL to an absolute path. Other URLs are returned unchanged."""
    url = os.fspath(url)
    if not is_local_url(url):
        return url
    return str(Path(url.removeprefix("file://")).expanduser().absolute())


def resolve_store_url(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of the store at `url`, and the store's path in it."""
    if is_local_url(url):
        return fsspec.filesystem("file"), to_absolute_url(url)
    if has_query(url):
        raise CosegmentError(
            f"{redact_url(url)}: a store URL cannot have a query. "
            "Set options and credentials in environment variables."
        )
    return open_filesystem(url)


def call_with_retry[R](url: str, request: Callable[[], R], timeout: float = RETRY_TIMEOUT_SECONDS) -> R:
    """Call a function that accesses a URL, and retry transient failures with exponential backoff.

    Parameters
    ----------
    url : str
        Location that `request` accesses. Requests to a local path are not retried.
    request : callable
        Idempotent function without arguments.
    timeout : float, optional
        Seconds after which no further attempt is made.

    Returns
    -------
    object
        The result of `request`.

    Raises
    ------
    CosegmentError
        If the last attempt fails. The message contains no credentials.
    """
    try:
        if is_local_url(url):
            return request()
        return _get_retry_policy(timeout)(request)
    except CosegmentError:
        raise
    except Exception as error:  # Exception types differ between backends, and may quote the URL.
        cause = getattr(error, "strerror", None) or error
        raise CosegmentError(f"Cannot use {redact_url(url)} ({redact_urls_in_text(str(cause))}).") from None


def map_requests[T, R](
    url: str, request: Callable[[T], R], items: Iterable[T], is_cpu_bound: bool = False
) -> list[R]:
    """Apply a function that accesses a URL to each item, concurrently where that is faster.

    Parameters
    ----------
    url : str
        Location that `request` accesses. Requests to a remote URL always run concurrently.
    request : callable
        Function of one item.
    items : iterable
        Input items.
    is_cpu_bound : bool, optional
        Use threads for a local path too, because `request` decodes pixels and releases the GIL.

    Returns
    -------
    list
        The results, in the order of `items`.
    """
    if not is_local_url(url):
        # After a failure, no request may remain in flight while the caller repairs the store.
        return list(map_in_threads(request, items, MAX_CONCURRENT_REQUESTS, wait_on_exit=True))
    if is_cpu_bound:
        return list(map_in_threads(request, items))
    return list(map(request, items))


def _is_retryable(error: BaseException) -> bool:
    """Return whether `error` may be transient."""
    return isinstance(error, Exception) and not isinstance(error, NON_RETRYABLE_ERRORS)


@cache
def _get_retry_policy(timeout: float) -> tenacity.Retrying:
    """Return a policy that retries transient errors for `timeout` seconds."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_retryable),
        wait=tenacity.wait_random_exponential(INITIAL_BACKOFF_SECONDS, max=MAX_BACKOFF_SECONDS),
        stop=tenacity.stop_after_delay(timeout),
        reraise=True,
    )
