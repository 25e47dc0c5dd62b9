"""Encode a video that highlights the foreground of each frame."""

import itertools
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from cosegment.core.parallel import map_in_threads
from cosegment.storage.images.codecs import compute_reduced_size
from cosegment.storage.output.directory import OVERLAY_FILE, OutputDirectory

OVERLAY_MAX_SIZE = 1920  # Pixels on the longer edge. All browsers play H.264 at this size.
DEFAULT_FRAME_RATE = 24  # Frames per second, for frames without timestamps.
TIME_BASE = Fraction(1, 90_000)  # Seconds per tick. Common frame durations are whole numbers of ticks.
TINT_COLOR = (255, 40, 140)  # An RGB color that is rare in natural images.
TINT_OPACITY = 0.45  # Weight of the tint in foreground pixels.
CONTOUR_THICKNESS = 2  # Pixels.

type MaskedFrame = tuple[np.ndarray, np.ndarray, float | None]


def write_overlay_video(output_directory: OutputDirectory, frames: Iterable[MaskedFrame]) -> Path:
    """Write an H.264 video in which the foreground is tinted and outlined.

    Parameters
    ----------
    output_directory : OutputDirectory
        Directory that receives `overlay.mp4`.
    frames : iterable of tuple
        At least one frame. Each is an RGB uint8 image of shape (H, W, 3), a boolean mask of any resolution,
        and a timestamp in seconds or None.

    Returns
    -------
    Path
        Path of the video.
    """
    frames = iter(frames)
    first_frame = next(frames)
    reduced_size = compute_reduced_size(first_frame[0].shape[:2], OVERLAY_MAX_SIZE)
    # 4:2:0 chroma subsampling requires even dimensions.
    height, width = (max(2, length // 2 * 2) for length in reduced_size)

    def render_frame(frame: MaskedFrame) -> tuple[np.ndarray, float | None]:
        image, mask, timestamp = frame
        return _draw_overlay(image, mask, (width, height)), timestamp

    with (
        output_directory.write_atomically(OVERLAY_FILE) as path,
        av.open(path, "w", "mp4", {"movflags": "faststart"}) as container,
    ):
        encoder_options = {"preset": "veryfast", "crf": "21", "bf": "0"}
        stream = container.add_stream("libx264", DEFAULT_FRAME_RATE, encoder_options)
        stream.codec_context.width = width
        stream.codec_context.height = height
        stream.codec_context.pix_fmt = "yuv420p"
        stream.codec_context.time_base = TIME_BASE
        # Without these tags, players infer the YUV matrix from the frame size.
        stream.codec_context.colorspace = Colorspace.ITU709
        stream.codec_context.color_range = ColorRange.MPEG
        stream.codec_context.color_primaries = ColorPrimaries.BT709
        stream.codec_context.color_trc = ColorTrc.IEC61966_2_1

        presentation_time = -1
        rendered_frames = map_in_threads(render_frame, itertools.chain([first_frame], frames))
        for index, (pixels, timestamp) in enumerate(rendered_frames):
            if timestamp is None:
                timestamp = index / DEFAULT_FRAME_RATE
            # Presentation times must increase strictly.
            presentation_time = max(presentation_time + 1, round(timestamp / TIME_BASE))
            video_frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            video_frame.pts = presentation_time
            video_frame.time_base = TIME_BASE
            container.mux(stream.encode(video_frame))
        container.mux(stream.encode())
    return output_directory.path / OVERLAY_FILE


def _draw_overlay(image: np.ndarray, mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `image` to `size` (width, height), then tint and outline the foreground of `mask`."""
    overlay = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    foreground = cv2.resize(mask.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
    blend_matrix = np.c_[(1 - TINT_OPACITY) * np.eye(3), TINT_OPACITY * np.array(TINT_COLOR)]
    cv2.copyTo(cv2.transform(overlay, blend_matrix), foreground, overlay)
    contours, _ = cv2.findContours(foreground, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(overlay, contours, -1, TINT_COLOR, CONTOUR_THICKNESS)
