"""Detection of image files, animations and TIFF stacks."""

from contextlib import suppress
from pathlib import PurePosixPath

from cosegment.core.errors import CosegmentError
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.codecs import open_image
from cosegment.storage.images.source import ImageSource
from cosegment.storage.images.tiff import TiffPageRef, is_tiff, open_tiff

# A file with one of these extensions counts as an image, so it is reported if it cannot be decoded.
_IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .tif .tiff .bmp .gif .heic .heif .hif .avif .jp2 .jxl "  # noqa: SIM905
    ".ppm .pgm .pbm .pnm".split()
)

# Sidecar files, videos and camera raw files are never opened. Raw files have a TIFF header, but decode to
# a thumbnail at best.
_NON_IMAGE_SUFFIXES = frozenset(
    ".json .xml .txt .csv .xmp .aae .thm .mov .mp4 "  # noqa: SIM905
    ".dng .cr2 .cr3 .nef .nrw .arw .sr2 .orf .rw2 .pef .srw .raf .3fr .iiq".split()
)


def is_image_file(file: File) -> bool:
    """Return whether `file` is an image, judging by its extension or, if that is unknown, its header."""
    suffix = PurePosixPath(file.name).suffix.lower()
    if suffix in _IMAGE_SUFFIXES:
        return True
    if suffix not in _NON_IMAGE_SUFFIXES:
        with suppress(CosegmentError):
            return bool(ImageSource("", file).read_size())
    return False


def is_animation(image: ImageSource) -> bool:
    """Return whether `image` is a GIF or WebP file with several frames, of which only the first is read."""
    file = image.file_or_array
    if isinstance(file, File) and file.name.lower().endswith((".gif", ".webp")):
        with suppress(CosegmentError), file.open() as stream, open_image(stream, file.display_path) as opened:
            return getattr(opened, "is_animated", False)
    return False


def list_stack_pages(file: File) -> list[TiffPageRef]:
    """List the pages of a multi-page TIFF file.

    The list is empty for any other file, and for a corrupt one, which is reported when it is decoded.
    """
    if PurePosixPath(file.name).suffix.lower() in _IMAGE_SUFFIXES - {".tif", ".tiff"}:
        return []
    with suppress(CosegmentError), file.open() as stream:
        if is_tiff(stream):
            with open_tiff(stream, file.display_path) as tiff:
                pages = tiff.list_pages()
                return pages if len(pages) > 1 else []
    return []
