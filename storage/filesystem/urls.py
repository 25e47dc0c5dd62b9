"""Parse and open URLs, and remove credentials from them before they are displayed or stored.

A chained URL, such as ``zip://a.jpg::s3://bucket/images.zip``, consists of segments separated by ``::``.
"""

import ipaddress
import re
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import fsspec

from cosegment.core.errors import CosegmentError

HTTP_PREFIXES = ("http://", "https://")

_CHAIN_SEPARATOR_PATTERN = re.compile(r"::(?=[a-zA-Z][\w+.-]*://)")
_URL_PATTERN = re.compile(r"[a-zA-Z][\w+.-]*://\S+")
_HOSTLESS_PREFIXES = ("file://", "zip://", "tar://", "memory://")  # The rest of such a URL is a path.


def is_local_url(url: str) -> bool:
    """Return whether `url` is a plain path or a ``file://`` URL."""
    return "://" not in url or url.startswith("file://")


def strip_credentials(url: str) -> str:
    """Remove the user name and password from `url`, and the query if it is an HTTP URL."""
    return _sanitize_url(url, keep_query=not url.startswith(HTTP_PREFIXES))


def redact_url(url: str) -> str:
    """Remove the user name, password and query from `url`, so that it is safe to display."""
    return _sanitize_url(url, keep_query=False)


def redact_urls_in_text(text: str) -> str:
    """Apply `redact_url` to each URL in `text`, such as an error message from another library."""
    return _URL_PATTERN.sub(lambda match: redact_url(match[0]), text)


def has_query(url: str) -> bool:
    """Return whether a segment of `url` that has a host also has a query."""
    return any("?" in segment for segment in _CHAIN_SEPARATOR_PATTERN.split(url) if _has_host(segment))


def open_filesystem(url: str) -> tuple[Any, str]:
    """Open the file system of a URL, without cached listings, because other processes write to it too.

    Parameters
    ----------
    url : str
        An fsspec URL, optionally chained. A user name and password must be percent-encoded.

    Returns
    -------
    filesystem : fsspec.AbstractFileSystem
        The file system.
    path : str
        The path that `url` names in `filesystem`.

    Raises
    ------
    CosegmentError
        If `url` is malformed, or has credentials that its protocol does not accept.
    """
    segments = _CHAIN_SEPARATOR_PATTERN.split(url)
    options_by_protocol: dict[str, dict[str, Any]] = {}
    for index, segment in enumerate(segments):
        if _has_host(segment):
            protocol = segment.partition("://")[0]
            segments[index], options_by_protocol[protocol] = _extract_storage_options(segment)
    filesystem, path = fsspec.url_to_fs("::".join(segments), **options_by_protocol)
    filesystem.invalidate_cache()
    return filesystem, path


def _extract_storage_options(segment: str) -> tuple[str, dict[str, Any]]:
    """Return the URL and the storage options to pass to fsspec for one segment.

    Credentials become options, because fsspec does not percent-decode them, and would parse them as part of
    a bucket name.
    """
    components = _parse_segment(segment)
    if components is None:
        raise CosegmentError(
            f"{redact_url(segment)}: the URL is malformed, or the end of its password is ambiguous. "
            "Percent-encode the password (/ is %2F), and any @ after the host (%40)."
        )
    filesystem_class = fsspec.get_filesystem_class(components.scheme)
    options: dict[str, Any] = {"use_listings_cache": False} if filesystem_class.async_impl else {}
    if "s3" in filesystem_class.protocol:
        options["max_concurrency"] = 1  # Otherwise s3fs sends a HEAD request before each read, to split it.
    if segment.startswith(HTTP_PREFIXES) or ":" not in components.netloc:
        return segment, options
    if components.password is not None:
        if "host" not in filesystem_class._get_kwargs_from_urls(segment):
            raise CosegmentError(
                f"{redact_url(segment)}: set this service's credentials in environment variables, "
                "not in the URL."
            )
        options["username"] = unquote(components.username or "")
        options["password"] = unquote(components.password)
        segment = strip_credentials(segment)
    return segment.replace("%40", "@"), options


def _sanitize_url(url: str, keep_query: bool) -> str:
    """Apply `_sanitize_segment` to each segment of `url`."""
    segments = _CHAIN_SEPARATOR_PATTERN.split(url)
    return "::".join(_sanitize_segment(segment, keep_query) for segment in segments)


def _sanitize_segment(segment: str, keep_query: bool) -> str:
    """Remove the credentials from `segment`. If it is ambiguous, elide everything before its last "@"."""
    if not _has_host(segment):
        return segment
    scheme, _, location = segment.partition("://")
    components = _parse_segment(segment)
    authority = components.netloc if components else location
    user_info, separator, _ = authority.rpartition("@")
    location = location.removeprefix(user_info + separator)
    if not components and "?" in user_info:
        # The "?" may start a query, in which case the remainder is part of that query.
        location = ""
    if not keep_query:
        location = location.partition("?")[0]
    placeholder = "…@" if separator and not components else ""
    return f"{scheme}://{placeholder}{location}"


def _parse_segment(segment: str) -> SplitResult | None:
    """Parse `segment`, or return None if it is malformed or ambiguous.

    It is ambiguous if an "@" after the host could be the end of a password that contains a "/".
    """
    try:
        components = urlsplit(segment)
    except ValueError:
        return None
    if components.netloc not in segment:  # urlsplit removed a line break.
        return None
    if "::" in (components.password or ""):  # fsspec would parse this as a URL chain.
        return None
    has_later_at_sign = segment.count("@") != components.netloc.count("@")
    if ":" in components.netloc and has_later_at_sign and not _has_literal_address(components):
        return None
    return components


def _has_literal_address(components: SplitResult) -> bool:
    """Return whether the host is localhost or an IP address, and so not a user name, with a valid port."""
    try:
        _ = components.port  # Raises ValueError unless the port is absent or numeric.
        if components.hostname != "localhost":
            ipaddress.ip_address(components.hostname or "")
    except ValueError:
        return False
    return True


def _has_host(segment: str) -> bool:
    """Return whether `segment` is a URL whose protocol has a host or bucket name."""
    return "://" in segment and not segment.startswith(_HOSTLESS_PREFIXES)
