"""The append-only log of the files that Cosegment has written to an output directory.

The last entry for a path is authoritative. It holds the digest of the generated file, or an empty string if
the file at that path belongs to the user. While a file is being replaced, the entry holds both the old and
the new digest. Every generated file is therefore in the log, whenever the process is killed.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

STATE_DIRECTORY = ".cosegment"
WRITE_LOG_FILE = f"{STATE_DIRECTORY}/written"


class WriteLog:
    """The write log of a local output directory. Threads can share it.

    Attributes
    ----------
    mutex : RLock
        Hold it to change a file and its entry together.
    """

    def __init__(self, output_path: Path) -> None:
        self.mutex = threading.RLock()
        self._path = output_path / WRITE_LOG_FILE
        self._entries: dict[str, str] = {}  # The last entry for each path.
        self._offset = 0  # Bytes that have been parsed.

    def __contains__(self, path: str) -> bool:
        return path in self._entries

    def list_paths(self) -> list[str]:
        """Return every path that has an entry."""
        return list(self._entries)

    def get_digests(self, path: str) -> list[str]:
        """Return the digests with which the file at `path` counts as unmodified."""
        return self._entries.get(path, "").split()

    def append_entry(self, path: str, *digests: str) -> None:
        """Append an entry, unless it equals the last one for `path`."""
        entry = " ".join(filter(None, digests))
        with self.mutex:
            if entry != self._entries.get(path):
                self._path.parent.mkdir(exist_ok=True)
                with self._path.open("ab") as stream:
                    stream.write(encode_entry(path, entry))
                self._entries[path] = entry

    def read_new_entries(self) -> None:
        """Read the entries that any process has appended since the last call."""
        with self.mutex, suppress(FileNotFoundError), self._path.open("rb") as stream:
            stream.seek(self._offset)
            data = stream.read()
            # The last line may be incomplete, so the next call reads it again.
            self._offset += max(data.rfind(b"\n"), 0)
            self._entries.update(parse_entries(data))


def encode_entry(path: str, digest: str) -> bytes:
    """Encode one log entry. The leading newline terminates any partially written line before it."""
    return b"\n" + json.dumps([path, digest]).encode()


def parse_entries(data: bytes) -> Iterator[tuple[str, str]]:
    """Yield the path and the digest of each complete entry in `data`."""
    for line in data.splitlines():
        with suppress(ValueError, TypeError):
            path, digest = json.loads(line)
            yield path, digest
