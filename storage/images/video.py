"""Decoding of videos, animated GIFs and TIFF stacks into frames, with detection of corrupt files."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import IO

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData
from PIL import ImageSequence

from cosegment.core.errors import CosegmentError
from cosegment.storage.filesystem.files import File, PathLike
from cosegment.storage.images.codecs import convert_to_srgb, open_image
from cosegment.storage.images.color_encoding import ColorEncoding
from cosegment.storage.images.limits import ImageSize, validate_image_size
from cosegment.storage.images.raw_image import ChannelSelection, RawImage
from cosegment.storage.images.source import format_frame_name
from cosegment.storage.images.tiff import is_tiff, open_tiff, translate_decode_errors

# Only self-contained formats are allowed, since FFmpeg would follow a playlist to other files and URLs.
ALLOWED_CONTAINERS = "mov,matroska,avi,mpegts"
DURATION_TOLERANCE_SECONDS = 0.2  # A video that ends this long before its declared duration is truncated.
GIF_SIGNATURE = b"GIF8"
GIF_TRAILER = b"\0;"  # Terminator of the last block, followed by the trailer byte.
DEFAULT_GIF_DELAY_MILLISECONDS = 100  # Browsers use this for a frame without a delay.
MATROSKA_TRUNCATION_MESSAGE = "ended prematurely"  # Text in FFmpeg's log.
MPEG_TS_PACKET_BYTES = 188
MPEG_TS_SYNC_BYTE = b"G"  # First byte of each packet.
CHUNK_HEADER_BYTES = 8  # Type and length of a RIFF chunk or an MP4 box.


@dataclass(frozen=True)
class VideoFrame:
    """A frame as a video player displays it.

    Attributes
    ----------
    name : str
        Zero-based frame index in five digits.
    pixels : ndarray of shape (H, W, 3) or (H, W, 4), uint8
        RGB, or RGBA if the frame has transparency.
    timestamp : float or None
        Seconds since the first frame, if known.
    stored_size : tuple of int or None
        Height and width after rotation but before resampling, if the stored pixels are not square.
    """

    name: str
    pixels: np.ndarray
    timestamp: float | None
    stored_size: ImageSize | None = None


def is_video(source: object) -> bool:
    """Return whether `source` is a single file rather than a directory or a list of frames."""
    return isinstance(source, str | os.PathLike) and not File.from_path(source).is_directory()


class VideoReader:
    """Reader of a video file, an animated GIF or a TIFF stack.

    Parameters
    ----------
    source : path or URL
        The file.
    channels : tuple of int, optional
        One-based indices of the channels to display.
    """

    def __init__(self, source: PathLike, channels: ChannelSelection = ()) -> None:
        self.file = File.from_path(source)
        self._channels = channels

    def iter_frames(self) -> Iterator[VideoFrame]:
        """Decode the frames one at a time.

        Yields
        ------
        VideoFrame
            Each stored frame exactly once, even if the frame rate varies.

        Raises
        ------
        CosegmentError
            If the file is not a video, or is corrupt or truncated.
        """
        with self.file.open() as stream:
            is_gif = stream.read(len(GIF_SIGNATURE)) == GIF_SIGNATURE
            stream.seek(0)
            if is_gif:
                yield from self._iter_gif_frames(stream)
            elif is_tiff(stream):
                yield from self._iter_tiff_frames(stream)
            else:
                yield from self._iter_container_frames(stream)

    def _iter_gif_frames(self, stream: IO[bytes]) -> Iterator[VideoFrame]:
        """Decode a GIF with Pillow. FFmpeg ignores truncation, and yields one frame if delays are missing."""
        frame_index = 0
        elapsed_milliseconds = 0
        with open_image(stream, self.file.display_path) as image:
            try:
                for frame in ImageSequence.Iterator(image):
                    validate_image_size((frame.height, frame.width), self.file.display_path)
                    pixels = self._convert_to_srgb(np.asarray(frame.convert("RGBA")))
                    yield VideoFrame(format_frame_name(frame_index), pixels, elapsed_milliseconds / 1000)
                    frame_index += 1
                    elapsed_milliseconds += frame.info.get("duration") or DEFAULT_GIF_DELAY_MILLISECONDS
                # Pillow stops without an error both at the trailer and at the end of a truncated file.
                stream.seek(stream.tell() - len(GIF_TRAILER))
                if stream.read(len(GIF_TRAILER)) != GIF_TRAILER:
                    raise EOFError("the file is truncated")
            except (OSError, EOFError, IndexError, struct.error) as error:
                raise self._make_corruption_error(frame_index, error) from error

    def _iter_tiff_frames(self, stream: IO[bytes]) -> Iterator[VideoFrame]:
        """Decode the pages of a TIFF stack, which have no timestamps."""
        with open_tiff(stream, self.file.display_path) as tiff:
            for frame_index, page in enumerate(tiff.list_pages()):
                name = f"{self.file.display_path}, frame {frame_index}"
                with translate_decode_errors(name):
                    pixels = convert_to_srgb(
                        tiff.read_raw_image(page), name, None, self._channels
                    ).rgb_or_rgba
                yield VideoFrame(format_frame_name(frame_index), pixels, None)

    def _iter_container_frames(self, stream: IO[bytes]) -> Iterator[VideoFrame]:
        """Decode a file in one of `ALLOWED_CONTAINERS` with FFmpeg."""
        try:
            # Opening reads ahead, so it may already report the truncation of a short video.
            with _capture_ffmpeg_errors() as log_entries:
                container = av.open(stream, "r", options={"format_whitelist": ALLOWED_CONTAINERS})
        except (av.FFmpegError, OSError) as error:
            raise CosegmentError(
                f"{self.file.display_path}: cannot read frame 0: not a video, or its index is missing"
            ) from error
        frame_index = 0
        start_time = None
        with container:
            try:
                for frame, pixel_aspect_ratio in self._decode_frames(container):
                    if frame_index == 0:
                        start_time = frame.time
                    timestamp = None if frame.time is None or start_time is None else frame.time - start_time
                    yield self._convert_frame(
                        frame, pixel_aspect_ratio, format_frame_name(frame_index), timestamp
                    )
                    frame_index += 1
                logged_truncation = any(MATROSKA_TRUNCATION_MESSAGE in text for _, _, text in log_entries)
                if logged_truncation or not _is_container_complete(container.format.name, stream):
                    raise EOFError("part of the file is missing")
            except (av.FFmpegError, OSError, EOFError) as error:
                raise self._make_corruption_error(frame_index, error) from error
        if frame_index == 0:
            raise CosegmentError(f"{self.file.display_path}: the video has no frames")

    def _convert_frame(
        self, frame: av.VideoFrame, pixel_aspect_ratio: Fraction, name: str, timestamp: float | None
    ) -> VideoFrame:
        """Convert `frame` to sRGB with square pixels, and orient it as its display matrix specifies."""
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        stored_size = frame.height, frame.width
        width = round(frame.width * pixel_aspect_ratio)
        if encoding := ColorEncoding.from_code_points(frame.color_primaries, frame.color_trc):
            pixel_format = "rgba64le" if has_alpha else "rgb48le"
            samples = frame.to_ndarray(format=pixel_format, width=width, height=frame.height)
            pixels = encoding.convert_to_srgb(samples, bit_depth=16)
        else:
            pixel_format = "rgba" if has_alpha else "rgb24"
            pixels = frame.to_ndarray(format=pixel_format, width=width, height=frame.height)
        display_matrix = frame.side_data.get(SideData.DISPLAYMATRIX)
        if display_matrix is not None:
            # The point (x, y) is displayed at (ax + cy, bx + dy).
            a, b, _, c, d = np.frombuffer(bytes(display_matrix), np.int32)[:5].tolist()
            is_transposed = abs(b) > abs(a)
            if is_transposed:
                pixels = pixels.transpose(1, 0, 2)
                stored_size = stored_size[::-1]
            x_scale = c if is_transposed else a
            y_scale = b if is_transposed else d
            pixels = pixels[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1]
        if has_alpha or self._channels:
            pixels = self._convert_to_srgb(pixels)
        has_square_pixels = pixel_aspect_ratio == 1
        return VideoFrame(
            name, np.ascontiguousarray(pixels), timestamp, None if has_square_pixels else stored_size
        )

    def _convert_to_srgb(self, pixels: np.ndarray) -> np.ndarray:
        """Apply the channel selection to RGB or RGBA `pixels`, and drop an opaque alpha channel."""
        name = self.file.display_path
        return convert_to_srgb(RawImage.from_array(pixels, name), name, channels=self._channels).rgb_or_rgba

    def _make_corruption_error(self, frame_index: int, error: Exception) -> CosegmentError:
        """Return an error that names the file, the frame and the decoder's reason."""
        reason = getattr(error, "strerror", None) or error
        return CosegmentError(f"{self.file.display_path}: corrupt at frame {frame_index}: {reason}")

    def _get_video_stream(self, container: av.container.InputContainer) -> av.VideoStream:
        """Return the main video stream, or raise `CosegmentError` if none can be decoded."""
        video = container.streams.best("video")
        if not isinstance(video, av.VideoStream) or video.codec_context is None:
            raise CosegmentError(f"{self.file.display_path}: the file has no video that can be decoded")
        return video

    def _decode_frames(
        self, container: av.container.InputContainer
    ) -> Iterator[tuple[av.VideoFrame, Fraction]]:
        """Yield each frame with its pixel aspect ratio. Raise `EOFError` if data is missing."""
        video = self._get_video_stream(container)
        codec = video.codec_context
        validate_image_size((max(codec.height, 1), max(codec.width, 1)), self.file.display_path)
        codec.options = {"err_detect": "crccheck+explode"}  # By default, FFmpeg conceals errors.
        end_time = 0.0  # Over all streams, since the audio may be longer than the video.
        frame_times: list[float] = []
        for packet in _iter_packets(container):
            if packet.pts is not None and packet.time_base is not None:
                end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is video:
                for frame in video.decode(packet):
                    if frame.is_corrupt:
                        raise EOFError("part of the frame is missing")
                    frame_times.append(frame.time or 0.0)
                    yield frame, video.sample_aspect_ratio or Fraction(1)
        # The duration of the last frame is not always stored, so allow for the longest one.
        max_frame_duration = max(np.diff(frame_times), default=np.inf)
        declared_duration = (container.duration or 0) / av.time_base
        if end_time + max_frame_duration + DURATION_TOLERANCE_SECONDS < declared_duration:
            raise EOFError(f"the file ends after {end_time:.1f} of its {declared_duration:.1f} seconds")


def _iter_packets(container: av.container.InputContainer) -> Iterator[av.Packet]:
    """Yield all packets. Raise `EOFError` where the demuxer skips corrupt data, which it only logs."""
    packets = container.demux()
    while True:
        with _capture_ffmpeg_errors() as log_entries:
            packet = next(packets, None)
        if any(component == container.format.name for _, component, _ in log_entries):
            raise EOFError("part of the file is missing")
        if packet is None:
            return
        yield packet


@contextmanager
def _capture_ffmpeg_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Collect the errors that FFmpeg logs in the context, as (level, component, text)."""
    previous_level = av.logging.get_level()
    av.logging.set_skip_repeated(False)
    av.logging.set_level(av.logging.ERROR)
    try:
        with av.logging.Capture() as log_entries:
            yield log_entries
    finally:
        av.logging.set_level(previous_level)


def _is_container_complete(format_name: str, stream: IO[bytes]) -> bool:
    """Check the end of an AVI, MPEG-TS or fragmented MP4 file, whose duration FFmpeg only estimates."""
    file_size = stream.seek(0, os.SEEK_END)

    def read_at(offset: int, byte_count: int = 4) -> bytes:
        stream.seek(offset)
        return stream.read(byte_count)

    if format_name == "avi":
        return int.from_bytes(read_at(4), "little") + CHUNK_HEADER_BYTES <= file_size
    if format_name == "mpegts":
        return read_at(max(file_size - MPEG_TS_PACKET_BYTES, 0), 1) == MPEG_TS_SYNC_BYTE
    if not format_name.startswith("mov"):
        return True
    offset = 0
    box_type = b""
    while offset + CHUNK_HEADER_BYTES <= file_size:
        box_length = int.from_bytes(read_at(offset))
        if box_length < CHUNK_HEADER_BYTES:
            return True
        box_type = read_at(offset + 4)
        offset += box_length
    return box_type != b"moof"  # A final "moof" box is the index of a fragment whose frames are missing.
