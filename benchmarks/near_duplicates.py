"""Measure how often the image matching for corrections treats two images as the same.

python benchmarks/near_duplicates.py ../shared/data
"""

import io
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import create_parser, print_header, print_row
from PIL import Image

from cosegment.storage.images.codecs import decode_image
from cosegment.storage.images.near_duplicates import COMPARISON_MAX_SIZE, is_near_duplicate


def reencode_image(pixels: np.ndarray, file_format: str = "BMP", **options: int) -> np.ndarray:
    """Encode `pixels`, and decode the result at the comparison size."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format, **options)
    return decode_image(buffer.getvalue(), "", COMPARISON_MAX_SIZE).pixels


def iter_variants(pixels: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the title and pixels of each transformed copy of an image."""
    half_size = Image.fromarray(pixels).resize((pixels.shape[1] // 2, pixels.shape[0] // 2))
    yield "half size", reencode_image(np.asarray(half_size))
    for file_format, quality in ("JPEG", 90), ("JPEG", 50), ("WebP", 80):
        yield f"{file_format}, quality {quality}", reencode_image(pixels, file_format, quality=quality)
    yield "mirrored", reencode_image(pixels[:, ::-1])
    yield "shifted by one pixel", reencode_image(np.pad(pixels, ((0, 0), (1, 0), (0, 0)), "edge")[:, :-1])


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path, help="directory that is searched for directories named images")
    parser.add_argument("--every", type=int, default=5, help="transform every n-th image of a set")
    arguments = parser.parse_args()
    matches = defaultdict[str, list[bool]](list)
    for directory in sorted(arguments.data.rglob("images")):
        paths = sorted(directory.iterdir())
        images = [decode_image(path.read_bytes(), str(path), COMPARISON_MAX_SIZE).pixels for path in paths]
        for path, image in list(zip(paths, images, strict=True))[:: arguments.every]:
            for title, variant in iter_variants(decode_image(path.read_bytes(), str(path)).pixels):
                matches[f"Original and {title}"].append(is_near_duplicate(image, variant))
        for first, second in itertools.pairwise(images):
            matches["Consecutive images or video frames"].append(is_near_duplicate(first, second))
    print_header("Image pair", "Matched as the same image", name="near-duplicates")
    for title, results in matches.items():
        print_row(title, f"{sum(results):,} of {len(results):,}")


if __name__ == "__main__":
    main()
