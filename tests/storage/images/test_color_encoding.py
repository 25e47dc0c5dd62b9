"""Wide-gamut and HDR files, encoded here from sRGB with Little CMS and the published formulas."""

import io
import struct

import av
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms
from PIL.PngImagePlugin import PngInfo, putchunk
from skimage.color import deltaE_cie76, rgb2lab

from cosegment.storage.images.codecs import decode_image, read_orientation
from cosegment.storage.images.color_encoding import ColorEncoding
from cosegment.storage.images.video import VideoReader
from cosegment.storage.output.directory import OutputDirectory
from cosegment.storage.output.overlay_video import write_overlay_video

PATCH_SIZE = 16
PATCH_COLORS = np.uint8(
    [
        [(200, 60, 40), (60, 160, 70), (50, 80, 200), (230, 200, 60)],
        [(140, 80, 60), (30, 30, 30), (128, 128, 128), (250, 250, 250)],
    ]
)
SRGB_PIXELS = PATCH_COLORS.repeat(PATCH_SIZE, axis=0).repeat(PATCH_SIZE, axis=1)
HEIGHT, WIDTH = SRGB_PIXELS.shape[:2]
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
CODE_POINTS = {"p3": (12, 13), "pq": (9, 16), "hlg": (9, 18)}
PNG_HEADER_BYTES = 33
PNG_TRAILER_BYTES = 12


def convert_with_little_cms(profile_name):
    profile = io.BytesIO(imagecodecs.cms_profile(profile_name))
    return ImageCms.profileToProfile(Image.fromarray(SRGB_PIXELS), ImageCms.createProfile("sRGB"), profile)


def encode_pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def make_samples(color_space, bit_depth):
    """Return `SRGB_PIXELS` in a color space of `CODE_POINTS`."""
    signal = SRGB_PIXELS / 255
    nits = 203 * np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    nits = nits @ BT709_TO_BT2020.T
    if color_space == "p3":
        signal = np.asarray(convert_with_little_cms("displayp3")) / 255
    elif color_space == "pq":
        signal = encode_pq(nits)
    else:
        luminance = nits @ (0.2627, 0.6780, 0.0593) / 1000
        scene = nits / 1000 * luminance[..., None] ** (-0.2 / 1.2)
        logarithmic = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    return np.rint(signal * (2**bit_depth - 1)).astype(np.uint8 if bit_depth == 8 else np.uint16)


def insert_png_chunk(png, chunk_type, content, offset=PNG_HEADER_BYTES):
    chunk = io.BytesIO()
    putchunk(chunk, chunk_type, content)
    return png[:offset] + chunk.getvalue() + png[offset:]


def encode_still(file_format, samples, bit_depth, primaries, transfer):
    if file_format == "png":
        png = bytes(imagecodecs.png_encode(samples))
        return insert_png_chunk(png, b"cICP", bytes([primaries, transfer, 0, 1]))
    if file_format == "avif":
        options = {"bitspersample": bit_depth, "primaries": primaries, "transfer": transfer, "speed": 10}
        return bytes(imagecodecs.avif_encode(samples, **options))
    mode = "RGBA"[: samples.shape[2]]
    if bit_depth > 8:
        mode += ";16"
        samples = samples << (16 - bit_depth)
    stream = io.BytesIO()
    options = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 6}
    pillow_heif.encode(mode, (WIDTH, HEIGHT), samples.tobytes(), stream, quality=-1, chroma=444, **options)
    return stream.getvalue()


def save_to_bytes(image, file_format, **options):
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return stream.getvalue()


def save_video(path, samples, primaries, transfer):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, {"crf": "1"}, width=WIDTH, height=HEIGHT)
        stream.codec_context.pix_fmt = "yuv420p10le"
        stream.codec_context.color_primaries = primaries
        stream.codec_context.color_trc = transfer
        stream.codec_context.colorspace = 1
        frame = av.VideoFrame.from_ndarray(samples, "rgb48le")
        container.mux(stream.encode(frame.reformat(format="yuv420p10le", dst_colorspace="ITU709")))
        container.mux(stream.encode())


def compute_max_delta_e(pixels):
    """Return the largest CIE76 difference of a patch's center from its sRGB color."""
    step = pixels.shape[0] // len(PATCH_COLORS)
    centers = pixels[step // 2 :: step, step // 2 :: step, :3]
    return deltaE_cie76(rgb2lab(centers), rgb2lab(PATCH_COLORS)).max()


@pytest.mark.parametrize("file_format", ["heic", "avif", "png"])
@pytest.mark.parametrize(("color_space", "bit_depth"), [("p3", 8), ("p3", 10), ("pq", 10), ("hlg", 10)])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_decode_image_with_code_points_gives_srgb(file_format, color_space, bit_depth, has_alpha):
    if file_format == "png" and bit_depth > 8:
        bit_depth = 16
    samples = make_samples(color_space, bit_depth)
    if has_alpha:
        samples = np.dstack([samples, np.full_like(samples[..., 0], 2**bit_depth - 1)])
        samples[0, :, 3] = 0
    data = encode_still(file_format, samples, bit_depth, *CODE_POINTS[color_space])
    for max_size in (None, WIDTH // 2):
        assert compute_max_delta_e(decode_image(data, "a", max_size).pixels) < 1.5
    if has_alpha:
        assert np.array_equal(decode_image(data, "a").rgba[..., 3], (samples[..., 3] > 0) * 255)


@pytest.mark.parametrize("file_format", ["heic", "avif"])
def test_decode_image_without_colr_box_uses_bitstream_code_points(file_format):
    data = encode_still(file_format, make_samples("pq", 10), 10, *CODE_POINTS["pq"])
    assert compute_max_delta_e(decode_image(data.replace(b"colr", b"free"), "a").pixels) < 1.5


@pytest.mark.parametrize("file_format", ["heic", "avif", "png"])
@pytest.mark.parametrize("code_points", [(1, 13), (1, 1), (2, 2), (6, 6)])
def test_decode_image_with_standard_code_points_keeps_pixels(file_format, code_points):
    data = encode_still(file_format, SRGB_PIXELS, 8, *code_points)
    actual = decode_image(data, "a").pixels
    assert np.array_equal(actual, Image.open(io.BytesIO(data)))


def test_decode_image_with_code_points_applies_orientation():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    png = encode_still("png", make_samples("pq", 16), 16, *CODE_POINTS["pq"])
    pixels = decode_image(insert_png_chunk(png, b"eXIf", exif.tobytes()[6:]), "a").pixels
    assert compute_max_delta_e(np.rot90(pixels)) < 1


@pytest.mark.parametrize("offset", [PNG_HEADER_BYTES, -PNG_TRAILER_BYTES])
def test_read_orientation_finds_exif_before_and_after_png_pixels(offset):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    png = save_to_bytes(Image.fromarray(SRGB_PIXELS), "PNG")
    assert read_orientation(io.BytesIO(png), "a") == 1
    rotated_png = insert_png_chunk(png, b"eXIf", exif.tobytes()[6:], offset)
    assert read_orientation(io.BytesIO(rotated_png), "a") == 6


def test_decode_image_with_hdr_code_points_in_icc_profile_gives_srgb():
    profile = imagecodecs.cms_profile("rec2020") + b"cicp\0\0\0\0" + bytes([9, 18, 0, 1])
    png = save_to_bytes(Image.fromarray(make_samples("hlg", 8)), "PNG", icc_profile=profile)
    assert compute_max_delta_e(decode_image(png, "a").pixels) < 2


def test_decode_image_with_adobe_rgb_exif_index_gives_srgb():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: "R03"}}
    jpeg = save_to_bytes(convert_with_little_cms("adobergb"), "JPEG", exif=exif, quality=100, subsampling=0)
    assert compute_max_delta_e(decode_image(jpeg, "a").pixels) < 2


@pytest.mark.parametrize(
    ("profile_name", "chromaticities"),
    [
        ("adobergb", (0.3127, 0.329, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)),
        ("srgb", (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)),
        ("srgb", (0,) * 8),
    ],
)
def test_decode_image_with_png_chromaticities_gives_srgb(profile_name, chromaticities):
    chunks = PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 45455))
    chunks.add(b"cHRM", struct.pack(">8I", *(round(100_000 * value) for value in chromaticities)))
    png = save_to_bytes(convert_with_little_cms(profile_name), "PNG", pnginfo=chunks, icc_profile=None)
    assert compute_max_delta_e(decode_image(png, "a").pixels) < 1


def test_convert_to_srgb_with_hdr_highlights_keeps_midtones_and_gradation():
    nits = np.array([0, 10, 40, 203, 300, 500, 1000, 1000])
    samples = np.rint(encode_pq(nits) * 65535).astype(np.uint16).reshape(1, -1, 1)
    gray_levels = ColorEncoding.from_code_points(9, 16).convert_to_srgb(samples, 16)[0, :, 1]
    assert gray_levels[:3].tolist() == [0, 63, 123]  # The sRGB values of 10 / 203 and 40 / 203.
    assert (np.diff(gray_levels[:-1].astype(int)) > 0).all()
    assert gray_levels[-1] == 255


@pytest.mark.parametrize("color_space", CODE_POINTS)
def test_video_reader_with_code_points_gives_srgb(tmp_path, color_space):
    save_video(tmp_path / "clip.mov", make_samples(color_space, 16), *CODE_POINTS[color_space])
    [frame] = VideoReader(tmp_path / "clip.mov").iter_frames()
    assert compute_max_delta_e(frame.pixels) < 2


def test_overlay_video_has_color_tags_that_match_its_samples(tmp_path):
    frames = [(SRGB_PIXELS, np.zeros((HEIGHT, WIDTH), bool), None)]
    with av.open(write_overlay_video(OutputDirectory(tmp_path), frames)) as container:
        [frame] = container.decode(video=0)
    assert (frame.color_primaries, frame.color_trc, frame.colorspace, frame.color_range) == (1, 13, 1, 1)
    assert compute_max_delta_e(frame.to_ndarray(format="rgb24")) < 3
