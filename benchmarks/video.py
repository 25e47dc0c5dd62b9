"""Measure video segmentation: accuracy, and time and memory by video length.

    python benchmarks/video.py accuracy ../shared/data/davis [--ablation] [--preset NAME] [--store PATH]
    python benchmarks/video.py scale ../shared/data/davis/breakdance/images [--frames 60 600] [--width 854]

A video is a directory with `images/` and `truth/`. All rows use one store, so features are computed once.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from harness import create_parser, print_header, print_row
from PIL import Image
from scale import WARM_UP_IMAGE_COUNT, measure_command
from update_tables import LIMIT_EXCEEDED_STATUS

import cosegment

ABLATION_SETTINGS = {"chain": {"chain_weight": 30}, "chain, no flow": {"chain_weight": 30, "flow": False}}
MIN_IOUS = {"first mask": 80, "none": 70}  # By annotation.
DRIFT_FRACTION = 0.1  # The crop window drifts by this fraction of each side, so that all frames differ.
MAX_TIME_GROWTH = 1.3  # Time per frame, relative to the first video length.
MAX_MEMORY_BYTES = 4e9


def evaluate_video(directory: Path, is_annotated: bool, **options: object) -> float:
    """Return the mean IoU, in percent, of all frames except the first."""
    first_path, *scored_paths = sorted((directory / "truth").iterdir())
    annotations = {first_path.stem: first_path} if is_annotated else None
    masks = cosegment.segment_video(directory / "images", masks=annotations, **options).masks
    ious = []
    for path in scored_paths:
        predicted = masks[path.stem]
        expected = np.asarray(Image.open(path)) > 127
        union = (predicted | expected).sum()
        ious.append((predicted & expected).sum() / union if union else 1)
    return 100 * float(np.mean(ious))


def check_accuracy(arguments: argparse.Namespace, temporary_directory: Path) -> bool:
    """Print each video's IoU, and return whether the default settings reach `MIN_IOUS`."""
    videos = sorted(path.parent for path in arguments.directory.glob("*/truth"))
    options = {"preset": arguments.preset, "store": arguments.store or temporary_directory / "store"}
    methods = {"default": {}} | (ABLATION_SETTINGS if arguments.ablation else {})
    print_header("Annotation", "Method", *(video.name for video in videos), "Mean", name="video")
    is_within_limits = True
    for annotation, min_iou in MIN_IOUS.items():
        for method, settings in methods.items():
            ious = [
                evaluate_video(video, annotation == "first mask", settings=settings, **options)
                for video in videos
            ]
            print_row(annotation, method, *ious, np.mean(ious))
            is_within_limits &= bool(settings or np.mean(ious) >= min_iou)
    return is_within_limits


def write_video(frame_paths: list[Path], path: Path, frame_count: int, output_width: int) -> None:
    """Encode `frame_count` frames by looping `frame_paths` forward and backward under a drifting crop."""
    loop = frame_paths + frame_paths[-2:0:-1]
    width, height = Image.open(frame_paths[0]).size
    size = output_width // 2 * 2, round(output_width * height / width / 2) * 2
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libx264", rate=24, width=size[0], height=size[1], options={"preset": "fast"}
        )
        for index in range(frame_count):
            offset = DRIFT_FRACTION * index / frame_count
            box = np.outer([offset, offset + 1 - DRIFT_FRACTION], [width, height]).ravel()
            with Image.open(loop[index % len(loop)]) as frame:
                container.mux(stream.encode(av.VideoFrame.from_image(frame.resize(size, box=tuple(box)))))
        container.mux(stream.encode())


def check_scaling(arguments: argparse.Namespace, temporary_directory: Path) -> bool:
    """Print time and memory by video length, and return whether both are within their limits."""

    def measure_video(frame_count: int) -> tuple[float, int]:
        path = temporary_directory / f"{frame_count}.mp4"
        write_video(sorted(arguments.directory.iterdir()), path, frame_count, arguments.width)
        return measure_command(
            ["video", str(path), "-o", str(path.with_suffix("")), "--preset", arguments.preset]
        )

    print_header(
        "Frames", "Seconds", "Frames per second", "Relative time per frame", "Peak GB", name="video-scaling"
    )
    measure_video(WARM_UP_IMAGE_COUNT)
    is_within_limits = True
    baseline_frame_seconds = None
    for frame_count in arguments.frames:
        seconds, peak_bytes = measure_video(frame_count)
        baseline_frame_seconds = baseline_frame_seconds or seconds / frame_count
        growth = seconds / frame_count / baseline_frame_seconds
        print_row(frame_count, seconds, frame_count / seconds, f"{growth:.2f}", f"{peak_bytes / 1e9:.2f}")
        is_within_limits &= growth <= MAX_TIME_GROWTH and peak_bytes < MAX_MEMORY_BYTES
    return is_within_limits


def main() -> int:
    parser = create_parser(__doc__)
    subparsers = parser.add_subparsers(required=True)

    accuracy_parser = subparsers.add_parser("accuracy")
    accuracy_parser.set_defaults(check=check_accuracy)
    accuracy_parser.add_argument("directory", type=Path)
    accuracy_parser.add_argument("--preset", default="balanced")
    accuracy_parser.add_argument("--ablation", action="store_true")
    accuracy_parser.add_argument("--store", help="path of a persistent store")

    scale_parser = subparsers.add_parser("scale")
    scale_parser.set_defaults(check=check_scaling)
    scale_parser.add_argument("directory", type=Path)
    scale_parser.add_argument("--preset", default="fast")
    scale_parser.add_argument("--frames", type=int, nargs="+", default=[60, 600])
    scale_parser.add_argument("--width", type=int, default=854, help="frame width in pixels")

    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        return 0 if arguments.check(arguments, Path(directory)) else LIMIT_EXCEEDED_STATUS


if __name__ == "__main__":
    sys.exit(main())
