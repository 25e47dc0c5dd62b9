"""Measure the percentage of correct keypoints (PCK) of `Run.match`.

    python benchmarks/keypoints.py ../shared/data/willow [--store PATH]

A class is a directory with `images/` and `keypoints.csv` (photo, point, x, y), and is segmented in one run.
Every third image is matched to all others. A keypoint is correct within 10% of the longer side of the
bounding box of the target's keypoints. PCK is averaged over image pairs, then over classes.
"""

import csv
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from harness import compute_mean, create_parser, print_header, print_row

import cosegment
from cosegment.tasks.functional_maps import correspondence

PCK_THRESHOLD = 0.1
PRESETS = {"Default": "balanced", "`fast`": "fast", "`classic`": "classic"}
ABLATIONS = {
    "Without the maps": patch.multiple(correspondence, MAP_WEIGHT=0),
    "Without the patch tokens": patch.multiple(
        correspondence, _append_context=lambda features: np.zeros((features[..., 0].size, 0), np.float32)
    ),
}

type Keypoints = dict[str, np.ndarray]  # (x, y) coordinates of shape (n_points, 2), by image name.


def read_keypoints(directory: Path) -> Keypoints:
    points = defaultdict(list)
    with (directory / "keypoints.csv").open(newline="") as file:
        for row in sorted(csv.DictReader(file), key=lambda row: (row["photo"], row["point"])):
            points[row["photo"]].append((float(row["x"]), float(row["y"])))
    return {name: np.array(coordinates) for name, coordinates in points.items()}


def compute_pck(output_directory: Path, keypoints: Keypoints) -> float:
    """Return the mean PCK over the image pairs of a finished run."""
    run = cosegment.open_run(output_directory)
    fractions = []
    for source in list(keypoints)[::3]:
        for target, expected in keypoints.items():
            if target != source:
                errors = np.linalg.norm(run.match(keypoints[source], source, target) - expected, axis=1)
                fractions.append(np.mean(errors <= PCK_THRESHOLD * np.ptp(expected, axis=0).max()))
    return 100 * compute_mean(fractions)


def print_pck_row(title: str, runs: dict[Path, Keypoints]) -> None:
    scores = [compute_pck(output_directory, keypoints) for output_directory, keypoints in runs.items()]
    print_row(title, *scores, compute_mean(scores))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--store", help="path of a persistent store")
    arguments = parser.parse_args()
    class_directories = sorted(path.parent for path in arguments.directory.glob("*/keypoints.csv"))
    print_header("PCK, %", *(f"{path.name.title()}s" for path in class_directories), "Mean", name="keypoints")
    for title, preset in PRESETS.items():
        with TemporaryDirectory() as temporary_directory:
            runs = {}
            for directory in class_directories:
                output_directory = Path(temporary_directory, directory.name)
                cosegment.segment(
                    directory / "images", output_directory, preset=preset, store=arguments.store
                )
                runs[output_directory] = read_keypoints(directory)
            print_pck_row(title, runs)
            if preset == "balanced":
                for ablation_title, patcher in ABLATIONS.items():
                    with patcher:
                        print_pck_row(ablation_title, runs)


if __name__ == "__main__":
    main()
