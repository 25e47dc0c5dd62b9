"""Files and directories on any file system that fsspec supports."""

import errno
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, Any, Self
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from cosegment.core.errors import CosegmentError
from cosegment.storage.filesystem import write_log
from cosegment.storage.filesystem.urls import (
    HTTP_PREFIXES,
    open_filesystem,
    redact_url,
    redact_urls_in_text,
    strip_credentials,
)

type PathLike = str | os.PathLike[str]

# Metadata that operating systems, archivers and file servers create. Hidden names are ignored too.
_IGNORED_NAME_PATTERN = re.compile(
    r"(eh)?thumbs\.db|desktop\.ini|__macosx|@eadir|@__thumb|[@#]recycle|#snapshot|@recently-snapshot"
    r"|\$recycle\.bin|system volume information|lost\+found",
    re.IGNORECASE,
)


class TextEncodingError(CosegmentError):
    """A text file is not in a Unicode encoding."""


@dataclass(frozen=True)
class File:
    """A path on a local or remote file system. It may be a file or a directory, and need not exist.

    Methods that access the file system raise `CosegmentError` with the path and the cause.

    Attributes
    ----------
    filesystem : fsspec.AbstractFileSystem
        File system that contains the path.
    path : str
        Path within `filesystem`.
    host : str
        Server name, for file systems that do not include it in `path`.
    archive_suffix : str
        Outer part of a chained URL, such as ``::/images.zip`` in ``zip://a.jpg::/images.zip``.
    """

    filesystem: fsspec.AbstractFileSystem
    path: str
    host: str = ""
    archive_suffix: str = ""

    @classmethod
    def from_path(cls, location: PathLike) -> Self:
        """Create a `File` from a local path or an fsspec URL."""
        path_or_url = os.fspath(location)
        if "://" not in path_or_url:
            # Bypass fsspec, which would parse "::" in a local name as a URL chain.
            absolute_path = os.path.abspath(Path(path_or_url).expanduser())  # noqa: PTH100
            return cls(LocalFileSystem(), Path(absolute_path).as_posix())
        with _translate_read_errors(redact_url(path_or_url)):
            filesystem, path = open_filesystem(path_or_url)
        archive_match = re.fullmatch(r"(?:zip|tar)://.*?::(.+)", path_or_url)
        archive_suffix = f"::{cls.from_path(archive_match[1]).display_path}" if archive_match else ""
        return cls(filesystem, path.rstrip("/"), getattr(filesystem, "host", ""), archive_suffix)

    @property
    def display_path(self) -> str:
        """The absolute path, or the URL without credentials."""
        if self.is_local:
            return self.path
        url = self.filesystem.unstrip_protocol(self.host + self.path)
        return strip_credentials(url) + self.archive_suffix

    @property
    def is_local(self) -> bool:
        """Whether the path is on the local file system."""
        return isinstance(self.filesystem, LocalFileSystem)

    @property
    def name(self) -> str:
        """The last path component. For an HTTP URL, it is percent-decoded and has no query."""
        if self.path.startswith(HTTP_PREFIXES):
            return unquote(PurePosixPath(strip_credentials(self.path)).name)
        return PurePosixPath(self.path).name

    @property
    def canonical_path(self) -> str:
        """The path with symbolic links resolved, which identifies the file."""
        return os.path.realpath(self.path) if self.is_local else self.display_path

    def __truediv__(self, name: str) -> File:
        child_path = f"{self.path.rstrip('/')}/{name}" if self.path else name
        return replace(self, path=child_path)

    def exists(self) -> bool:
        """Return whether the path exists."""
        with self._get_lock(), _translate_read_errors(self.display_path):
            return self.filesystem.exists(self.path)

    def is_directory(self) -> bool:
        """Return whether the path is a directory."""
        with self._get_lock(), _translate_read_errors(self.display_path):
            return self.filesystem.isdir(self.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file as a seekable binary stream.

        An HTTP resource is downloaded to a temporary file, because not all servers support range requests.
        """
        with self._get_lock(), ExitStack() as stack:
            with _translate_read_errors(self.display_path):
                if self.path.startswith(HTTP_PREFIXES):
                    temporary_directory = stack.enter_context(TemporaryDirectory(prefix="cosegment-"))
                    local_copy = Path(temporary_directory, "copy")
                    self.filesystem.get_file(self.path, local_copy)
                    stream = stack.enter_context(local_copy.open("rb"))
                else:
                    stream = stack.enter_context(self.filesystem.open(self.path, "rb"))
            yield stream

    def read_bytes(self, max_bytes: int | None = None) -> bytes:
        """Return the file's content, or raise `CosegmentError` if it is larger than `max_bytes`."""
        with self._get_lock(), _translate_read_errors(self.display_path):
            if max_bytes is not None and (self.filesystem.size(self.path) or 0) > max_bytes:
                raise CosegmentError(
                    f"{self.display_path}: the file is over the limit of {max_bytes // 2**20} MiB"
                )
            return self.filesystem.cat_file(self.path)

    def read_text(self, max_bytes: int | None = None) -> str:
        """Decode the result of `read_bytes` from UTF-8, UTF-16 or UTF-32, or raise `TextEncodingError`."""
        data = self.read_bytes(max_bytes)
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            raise TextEncodingError(
                f"{self.display_path}: cannot be decoded ({error}). Save it as UTF-8."
            ) from None

    def check_exists(self) -> None:
        """Raise `CosegmentError` with the cause if the path is missing or inaccessible."""
        with self._get_lock(), _translate_read_errors(self.display_path):
            self.filesystem.info(self.path)

    def _get_lock(self) -> AbstractContextManager[object]:
        """Return a lock for file systems, such as FTP and tar, whose files share a single stream."""
        if self.is_local or self.filesystem.async_impl:
            return nullcontext()
        return vars(self.filesystem).setdefault("cosegment_lock", threading.RLock())


def walk_files(
    root: File, excluded_paths: frozenset[str] = frozenset()
) -> Iterator[tuple[PurePosixPath, File]]:
    """List the user's files under a directory, recursively.

    Hidden files, operating system metadata, Zarr stores and files that Cosegment generated are skipped.
    Each directory is visited once, through its real path if that is under `root`, so symbolic links cause
    neither cycles nor duplicates.

    Parameters
    ----------
    root : File
        Directory to search.
    excluded_paths : frozenset of str, optional
        Canonical paths of files and directories to skip.

    Yields
    ------
    relative_path : PurePosixPath
        Path relative to `root`.
    file : File
        The file at that path.
    """
    visited_paths: set[str] = set()
    generated_paths: set[PurePosixPath] = set()
    directories = [(PurePosixPath(), root)]
    linked_directories: list[tuple[PurePosixPath, File]] = []
    while directories or linked_directories:
        relative_directory, directory = (directories or linked_directories).pop()
        if directory.canonical_path in visited_paths:
            continue
        visited_paths.add(directory.canonical_path)

        entries = _list_directory(directory)
        if "zarr.json" in entries:
            continue
        log_file = directory / write_log.WRITE_LOG_FILE
        if write_log.STATE_DIRECTORY in entries and log_file.exists():
            log_entries = write_log.parse_entries(log_file.read_bytes())
            generated_paths.update(relative_directory / path for path, _ in log_entries)

        for name, (child, metadata) in sorted(entries.items()):
            relative_path = relative_directory / name
            if name.startswith(".") or _IGNORED_NAME_PATTERN.fullmatch(name):
                continue
            if relative_path in generated_paths:
                continue
            if excluded_paths and child.canonical_path in excluded_paths:
                continue
            if metadata.get("islink") and child.is_directory():
                if not Path(root.canonical_path).is_relative_to(child.canonical_path):
                    linked_directories.append((relative_path, child))
            elif metadata["type"] == "directory":
                directories.append((relative_path, child))
            elif metadata["type"] == "file" or (metadata.get("islink") and not _is_special_file(child)):
                yield relative_path, child


def list_visible_names(directory: File) -> list[str]:
    """Return the sorted names in `directory` that are not hidden."""
    with _translate_read_errors(directory.display_path):
        paths = directory.filesystem.ls(directory.path, detail=False)
    names = (PurePosixPath(path).name for path in paths)
    return sorted(name for name in names if not name.startswith("."))


def _list_directory(directory: File) -> dict[str, tuple[File, dict[str, Any]]]:
    """Return the children of `directory` by name, each with its fsspec metadata."""
    with _translate_read_errors(directory.display_path):
        listing = directory.filesystem.ls(directory.path, detail=True)
    entries = {}
    for metadata in listing:
        child = replace(directory, path=metadata["name"].rstrip("/"))
        # Object stores also list the directory itself, and web servers list its parent.
        if len(child.path) > len(directory.path):
            entries[child.name] = (child, metadata)
    return entries


def _is_special_file(link: File) -> bool:
    """Return whether `link` points to a pipe or a device, where a read could block indefinitely.

    A broken link is not special: it stays in the listing, so that it is reported.
    """
    return link.is_local and Path(link.path).exists() and not Path(link.path).is_file()


@contextmanager
def _translate_read_errors(display_path: str) -> Iterator[None]:
    """Convert file system errors to a `CosegmentError` that names `display_path` and has no credentials."""
    try:
        yield
    except CosegmentError:
        raise
    except FileNotFoundError:
        raise CosegmentError(f"{display_path}: {os.strerror(errno.ENOENT)}") from None
    except Exception as error:  # Each fsspec backend raises different exception types.
        cause = getattr(error, "strerror", None) or redact_urls_in_text(str(error))
        raise CosegmentError(f"{display_path}: cannot be read: {cause}") from None
