"""Access to the chunks of a PNG file without decoding its pixels."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from PIL.PngImagePlugin import ChunkStream

PNG_SIGNATURE_BYTES = 8
PNG_CHECKSUM_BYTES = 4


def iter_png_chunks(stream: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's type and length, with `stream` at its content. Stop at a corrupt chunk header."""
    stream.seek(PNG_SIGNATURE_BYTES)
    chunks = ChunkStream(stream)
    with suppress(struct.error, SyntaxError):
        while True:
            chunk_type, offset, length = chunks.read()
            if chunk_type == b"IEND":
                return
            yield chunk_type, length
            stream.seek(offset + length + PNG_CHECKSUM_BYTES)
