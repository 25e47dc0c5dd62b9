"""Tests of video decoding and of the overlay video."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from cosegment.core.errors import CosegmentError
from cosegment.storage.images.video import VideoReader, is_video
from cosegment.storage.output.directory import OutputDirectory
from cosegment.storage.output.overlay_video import write_overlay_video

FILES_AND_CODECS = [("a.mp4", "libx264"), ("a.mov", "libx264"), ("a.webm", "libvpx-vp9")]


@pytest.fixture
def write_video(tmp_path, rgb_image):
    """A function that encodes a panning video, with a frame at each timestamp, and returns its path."""

    def encode_video(
        file="a.mp4", codec="libx264", milliseconds=range(0, 1200, 40), rotation=None, audio_seconds=0
    ):
        options = {"movflags": "faststart"} if file.endswith(("mp4", "mov")) else {}
        with av.open(tmp_path / file, "w", options=options) as container:
            speed_options = {} if codec == "libx264" else {"cpu-used": "8"}
            video = container.add_stream(codec, 25, {"crf": "12", "g": "3"} | speed_options)
            video.codec_context.width = 160
            video.codec_context.height = 120
            video.codec_context.time_base = Fraction(1, 1000)
            if rotation:
                degrees, is_mirrored = rotation
                video.set_display_rotation(degrees, hflip=is_mirrored)
            if audio_seconds:
                audio = container.add_stream(
                    "libopus" if file.endswith("webm") else "aac", 48000, layout="mono"
                )
                silence = av.AudioFrame.from_ndarray(
                    np.zeros((1, 48000 * audio_seconds), np.int16), layout="mono"
                )
                silence.sample_rate = 48000
                silence.pts = 0
                container.mux(audio.encode(silence) + audio.encode())
            for index, timestamp in enumerate(milliseconds):
                frame = av.VideoFrame.from_ndarray(np.roll(rgb_image, 5 * index, axis=1), "rgb24")
                frame.pts = timestamp
                container.mux(video.encode(frame))
            container.mux(video.encode())
        return tmp_path / file

    return encode_video


def is_close(first, second):
    return first.shape == second.shape and np.abs(first.astype(int) - second).mean() < 6


@pytest.mark.parametrize(("file", "codec"), FILES_AND_CODECS)
def test_variable_rate_video_yields_each_frame_once(write_video, rgb_image, file, codec):
    times = [0, 40, 50, 700, 740, 2000]
    frames = list(VideoReader(write_video(file, codec, times, audio_seconds=4)).iter_frames())
    assert [frame.name for frame in frames] == [f"0000{index}" for index in range(6)]
    assert [frame.timestamp * 1000 for frame in frames] == pytest.approx(times, abs=1)
    assert all(
        is_close(frame.pixels, np.roll(rgb_image, 5 * index, axis=1)) for index, frame in enumerate(frames)
    )


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_rotation_is_applied(write_video, rgb_image, quarter_turns, is_mirrored):
    frame = next(
        VideoReader(write_video(milliseconds=[0], rotation=(90 * quarter_turns, is_mirrored))).iter_frames()
    )
    assert is_close(frame.pixels, np.rot90(rgb_image, quarter_turns)[:, :: -1 if is_mirrored else 1])


@pytest.mark.parametrize(("file", "codec"), FILES_AND_CODECS)
@pytest.mark.parametrize("corruption", ["truncated", "zeroed"])
def test_corrupt_video_error_names_frame(write_video, file, codec, corruption):
    path = write_video(file, codec)
    data = path.read_bytes()
    midpoint = len(data) // 2
    path.write_bytes(
        data[:midpoint] + (b"" if corruption == "truncated" else bytes(9000) + data[midpoint + 9000 :])
    )
    for _ in range(2):  # By default, FFmpeg suppresses a repeated log message.
        with pytest.raises(CosegmentError, match=rf"{file}: corrupt at frame 1\d\b"):
            list(VideoReader(path).iter_frames())


@pytest.mark.parametrize("fraction", [0.35, 0.6, 0.97])
@pytest.mark.parametrize("file", ["a.gif", "a.avi", "a.ts", "a.mkv", "a.tif"])
def test_truncated_video_raises_error(write_video, save_file, rgb_image, file, fraction):
    if file in ("a.gif", "a.tif"):
        frames = [Image.fromarray(np.roll(rgb_image, 5 * index, axis=1)) for index in range(9)]
        path = save_file(file, frames[0], save_all=True, append_images=frames[1:])
    else:
        path = write_video(file, milliseconds=range(0, 360, 40))
    assert len(list(VideoReader(path).iter_frames())) == 9
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size) | 1])
    with pytest.raises(CosegmentError, match=rf"{file}.*(frame|page) \d"):
        list(VideoReader(path).iter_frames())


def test_non_video_file_is_rejected(save_file, write_video, tmp_path):
    assert is_video(write_video())
    assert not is_video(tmp_path)
    for data in (b"", b"words", b"ffconcat version 1.0\nfile a.mp4\n"):
        with pytest.raises(CosegmentError, match="not a video"):
            list(VideoReader(save_file("b.mp4", data)).iter_frames())


def test_overlay_video_is_streamable_h264_with_original_timing(tmp_path, rgb_image, mask):
    frames = [(rgb_image[:119, :159], mask, seconds) for seconds in (0, 0.04, 0.5)]
    path = write_overlay_video(OutputDirectory(tmp_path), frames)
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    decoded_frames = list(VideoReader(path).iter_frames())
    assert [frame.timestamp for frame in decoded_frames] == pytest.approx([0, 0.04, 0.5])
    assert is_close(decoded_frames[0].pixels[:30, 120:150], rgb_image[:30, 120:150])
    assert not is_close(decoded_frames[0].pixels[20:30, 55:65], rgb_image[20:30, 55:65])


def test_metadata_in_legacy_encoding_is_ignored(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        container.metadata["title"] = "cafe-title"
        stream = container.add_stream("libx264", rate=10, width=32, height=32)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24")))
        container.mux(stream.encode())
    (tmp_path / "b.mp4").write_bytes((tmp_path / "a.mp4").read_bytes().replace(b"cafe-", b"caf\xe9-"))
    assert len(list(VideoReader(tmp_path / "b.mp4").iter_frames())) == 1
