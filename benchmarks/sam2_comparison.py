"""Compare Cosegment with SAM 2.1 tiny, on box prompts and on videos with a first-frame mask.

    python benchmarks/sam2_comparison.py ../shared/data [boxes videos] [--images 20] [--videos 8] [--frames 6]

SAM 2 takes seconds per frame on a CPU, so both methods get the same evenly spaced sample. Each is timed from
files to masks on all cores, after a warm-up call. Cosegment's time includes starting its cluster with an
empty store. SAM 2 runs in float32. Requires the `peers` extra.
"""

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from harness import VOID_VALUE, Benchmark, compute_mean, create_parser, print_header, print_row, sample_evenly
from PIL import Image
from torch.nn.functional import interpolate
from transformers import Sam2Model, Sam2VideoInferenceSession, Sam2VideoModel
from transformers.utils import logging
from voc_dataset import VocDataset

import cosegment
from cosegment.tasks.networks.dinov2 import IMAGENET_MEAN, IMAGENET_STD

SAM2_MODEL_ID = "facebook/sam2.1-hiera-tiny"
SAM2_TITLE = "SAM 2.1 tiny"
SAM2_INPUT_SIZE = 1024
SAM2_INPUT_SHAPE = SAM2_INPUT_SIZE, SAM2_INPUT_SIZE
VIDEO_OPTIONS = {"Default": {}, "`fast`": {"preset": "fast"}}
BOX_OPTIONS = VIDEO_OPTIONS | {"`--outliner sam2`": {"settings": {"outliner": "sam2"}}}
WARM_UP_IMAGE_COUNT = 2

type Masks = dict[str, np.ndarray]


@cache
def load_model(model_class: Any) -> Any:
    return model_class.from_pretrained(SAM2_MODEL_ID)


def preprocess_image(path: Path) -> torch.Tensor:
    """Read an image as SAM 2's normalized square input, with shape (3, H, W)."""
    pixels = np.asarray(Image.open(path).convert("RGB").resize(SAM2_INPUT_SHAPE, Image.Resampling.BILINEAR))
    return torch.tensor((pixels - IMAGENET_MEAN) / IMAGENET_STD, dtype=torch.float32).permute(2, 0, 1)


def resize_logits(logits: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return interpolate(logits[None], tuple(shape), mode="bilinear")[0]


@torch.inference_mode()
def segment_boxes_with_sam2(voc: VocDataset, names: Sequence[str]) -> Masks:
    """Predict one mask per box, as SAM 2's authors recommend. Overlaps go to the higher logit."""
    instance_maps = {}
    for name in names:
        size = Image.open(voc.images[name]).size
        boxes = torch.tensor([[*voc.compute_boxes(name).values()]]) * SAM2_INPUT_SIZE / torch.tensor(2 * size)
        pixels = preprocess_image(voc.images[name])[None]
        output = load_model(Sam2Model)(pixels, input_boxes=boxes, multimask_output=False)
        max_logits, box_indices = resize_logits(output.pred_masks[0, :, 0], size[::-1]).max(0)
        instance_maps[name] = ((box_indices + 1) * (max_logits > 0)).numpy()
    return instance_maps


def segment_boxes_with_cosegment(voc: VocDataset, names: Sequence[str], **options: Any) -> Masks:
    with TemporaryDirectory() as directory:
        boxes_path = voc.write_coco_boxes(names, Path(directory, "boxes.json"))
        return dict(
            cosegment.segment([voc.images[name] for name in names], boxes=boxes_path, **options).instances
        )


@torch.inference_mode()
def segment_video_with_sam2(first_mask: np.ndarray, frames: Mapping[str, Path]) -> Masks:
    video = torch.stack([*map(preprocess_image, frames.values())])
    session = Sam2VideoInferenceSession(video, *first_mask.shape, dtype=video.dtype)
    prompt = resize_logits(torch.tensor(first_mask[None]).float(), SAM2_INPUT_SHAPE) >= 0.5
    session.add_mask_inputs(session.obj_id_to_idx(1), 0, prompt[None].float())
    session.obj_with_new_inputs = [1]
    outputs = load_model(Sam2VideoModel).propagate_in_video_iterator(session, start_frame_idx=0)
    masks = ((resize_logits(output.pred_masks[0], first_mask.shape)[0] > 0).numpy() for output in outputs)
    return dict(zip(frames, masks, strict=True))


def segment_video_with_cosegment(first_mask: np.ndarray, frames: Mapping[str, Path], **options: Any) -> Masks:
    annotations = {next(iter(frames)): first_mask}
    return dict(cosegment.segment_video([*frames.values()], masks=annotations, **options).masks)


def compare_methods(
    methods: Mapping[str, Callable[..., Masks]],
    warm_up_input: tuple,
    inputs: Sequence[tuple],
    compute_iou: Callable[[list[Masks]], float],
) -> None:
    """Call each method with each argument tuple in `inputs`, and print its row. The first is the baseline."""
    baseline_seconds = None
    for title, segment in methods.items():
        segment(*warm_up_input)
        start_time = time.perf_counter()
        results = [segment(*arguments) for arguments in inputs]
        seconds = (time.perf_counter() - start_time) / sum(map(len, results))
        baseline_seconds = baseline_seconds or seconds
        print_row(title, compute_iou(results), f"{seconds:.2f}", baseline_seconds / seconds)


def print_boxes(arguments: argparse.Namespace) -> None:
    """Compare the methods on ground-truth boxes of VOC 2007."""
    voc = VocDataset(arguments.data / "voc2007")
    names = sample_evenly(list(voc.images), arguments.images)

    def compute_iou(results: list[Masks]) -> float:
        return compute_mean(
            iou for name in names for iou in voc.compute_instance_ious(name, results[0][name])
        )

    methods = {SAM2_TITLE: segment_boxes_with_sam2}
    methods |= {
        title: partial(segment_boxes_with_cosegment, **options) for title, options in BOX_OPTIONS.items()
    }
    print_header(f"Boxes, {len(names)} images", "IoU", "Seconds per image", "Speedup", name="sam2-boxes")
    compare_methods(methods, (voc, names[:WARM_UP_IMAGE_COUNT]), [(voc, names)], compute_iou)


def print_videos(arguments: argparse.Namespace) -> None:
    """Compare the methods on evenly spaced frames of DAVIS. The annotated first frame is not scored."""
    all_videos = Benchmark(arguments.data).list_classes("davis")
    videos = [all_videos[index * len(all_videos) // arguments.videos] for index in range(arguments.videos)]
    inputs = []
    for video in videos:
        names = list(video.images)
        indices = np.linspace(0, len(names) - 1, min(arguments.frames, len(names))).round().astype(int)
        frames = {names[index]: video.images[names[index]] for index in indices}
        inputs.append((video.read_ground_truth(names[0]) > VOID_VALUE, frames))
    first_mask, frames = inputs[0]
    warm_up_input = first_mask, dict(list(frames.items())[:WARM_UP_IMAGE_COUNT])

    def compute_iou(results: list[Masks]) -> float:
        return compute_mean(
            video.compute_mean_iou(masks, [min(masks)]) for video, masks in zip(videos, results, strict=True)
        )

    methods = {SAM2_TITLE: segment_video_with_sam2}
    methods |= {
        title: partial(segment_video_with_cosegment, **options) for title, options in VIDEO_OPTIONS.items()
    }
    title = f"{len(videos)} videos, {arguments.frames} frames each"
    print_header(title, "IoU", "Seconds per image", "Speedup", name="sam2-videos")
    compare_methods(methods, warm_up_input, inputs, compute_iou)


def main() -> None:
    printers = {"boxes": print_boxes, "videos": print_videos}
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", nargs="*", default=list(printers))
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--videos", type=int, default=8)
    parser.add_argument("--frames", type=int, default=6, help="frames per video, from the first to the last")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # The image model warns about the checkpoint's unused video layers.
    thread_count = torch.get_num_threads()
    for name in arguments.tables:
        torch.set_num_threads(thread_count)  # `--outliner sam2` sets it to 1.
        printers[name](arguments)


if __name__ == "__main__":
    main()
