"""Time each preset's whole command against a baseline. Requires the `peers` extra.

    python benchmarks/speed.py ../shared/data/pascal/aero/images [--presets balanced fast]

The baseline is `transformers` running facebook/dinov2-small on the same images in float32, at a long side of
448 pixels, on all cores. Its time excludes imports and model loading. Cosegment starts with an empty store.
"""

import sys
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from command_latency import run_cli
from harness import create_parser, print_header, print_row
from PIL import Image
from update_tables import LIMIT_EXCEEDED_STATUS

BASELINE_LONG_SIDE = 448  # Pixels.
PATCH_SIZE = 14  # Pixels.
MAX_RELATIVE_TIMES = {"balanced": 0.65, "fast": 0.38}
REPEAT_COUNT = 3  # Runs are interleaved because machine speed drifts. The minimum time is reported.


@cache
def load_baseline_model() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained("facebook/dinov2-small").eval()


def time_baseline(image_directory: Path) -> float:
    """Return the seconds that `transformers` takes to encode all images."""
    import torch

    model = load_baseline_model()
    start_time = time.perf_counter()
    for path in image_directory.iterdir():
        image = Image.open(path).convert("RGB")
        size = [
            PATCH_SIZE * round(length * BASELINE_LONG_SIDE / max(image.size) / PATCH_SIZE)
            for length in image.size
        ]
        pixels = np.asarray(image.resize(size, Image.Resampling.BICUBIC), np.float32) / 255
        with torch.inference_mode():
            model(torch.from_numpy(pixels).permute(2, 0, 1)[None])
    return time.perf_counter() - start_time


def time_cold_run(image_directory: Path, *options: str) -> float:
    """Return the seconds that `cosegment run` takes with an empty store."""
    with TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        run_cli("run", image_directory, "-o", output_directory, *options)
        return time.perf_counter() - start_time


def main() -> int:
    parser = create_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--presets", nargs="+", default=list(MAX_RELATIVE_TIMES))
    arguments = parser.parse_args()
    images = arguments.images
    samples = [
        [time_baseline(images), *(time_cold_run(images, "--preset", preset) for preset in arguments.presets)]
        for _ in range(REPEAT_COUNT)
    ]
    baseline_seconds, *preset_seconds = np.min(samples, axis=0)
    print_header(f"{len(list(images.iterdir()))} images", "Seconds", "Relative time", name="speed")
    print_row("Baseline", baseline_seconds, "1")
    is_within_limits = True
    for preset, seconds in zip(arguments.presets, preset_seconds, strict=True):
        relative_time = seconds / baseline_seconds
        print_row(f"`{preset}`", seconds, f"{relative_time:.2f}")
        is_within_limits &= relative_time <= MAX_RELATIVE_TIMES.get(preset, np.inf)
    return 0 if is_within_limits else LIMIT_EXCEEDED_STATUS


if __name__ == "__main__":
    sys.exit(main())
