"""The demo: a small dataset with ground truth, composited from scikit-image's sample images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from skimage import data

from cosegment.api import segment
from cosegment.core.docstrings import inherit_parameter_docs
from cosegment.evaluation import Evaluation, evaluate
from cosegment.inputs.options import AnnotationSource, ClassMergeOption, DaskClient, EmptyMaskPolicy, Options
from cosegment.output.terminal import ProgressCallback
from cosegment.pipeline.job import DeviceOption
from cosegment.result import Result
from cosegment.storage.filesystem.files import PathLike
from cosegment.storage.images.codecs import encode_image
from cosegment.storage.output.directory import OutputDirectory, encode_mask

IMAGE_DIRECTORY = "photos"
GROUND_TRUTH_DIRECTORY = "truth"
IMAGE_SIZE = (480, 360)  # Width and height in pixels.
SUPERSAMPLING_FACTOR = 4  # The alpha channel is drawn this much larger and then reduced, to antialias it.
# Pixel coordinates of the foreground in `skimage.data.coffee()`.
SAUCER_BOX = (77, 50, 479, 388)
CUP_RIM_BOX = (174, 19, 408, 208)
SPOON_POLYGON = ((396, 74), (404, 68), (417, 69), (423, 78), (416, 107), (402, 118))


@dataclass(frozen=True)
class Scene:
    """A background image and the pose of the cup on it."""

    name: str
    background: Image.Image
    center: tuple[int, int]  # (x, y) in pixels.
    width: int  # Width of the cup in pixels, before rotation.
    angle: int  # Counterclockwise, in degrees.
    is_mirrored: bool = False


@inherit_parameter_docs(segment)
def demo(
    out: PathLike = "cosegment-demo",
    *,
    masks: AnnotationSource | None = None,
    boxes: AnnotationSource | None = None,
    scribbles: AnnotationSource | None = None,
    label: str | int | None = None,
    merge_classes: ClassMergeOption | None = None,
    objects: int | None = None,
    empty_masks: EmptyMaskPolicy | None = None,
    scribble_colors: str | None = None,
    channels: str | int | Sequence[int] | None = None,
    groups: bool = False,
    preset: str = "balanced",
    settings: Mapping[str, object] | None = None,
    model: PathLike | None = None,
    weights: PathLike | None = None,
    device: DeviceOption = "auto",
    store: PathLike | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    client: DaskClient | None = None,
    wait_for_workers: int | None = None,
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    progress: bool | ProgressCallback = False,
) -> tuple[Result, Evaluation]:
    """Generate a small dataset, segment it, and evaluate the masks against its ground truth.

    The other parameters are as in `segment`.

    Parameters
    ----------
    out : path, default "cosegment-demo"
        Output directory. The images are written to photos/ in it, and the ground truth to truth/.

    Returns
    -------
    result : Result
        The masks of the demo images.
    evaluation : Evaluation
        Their scores.

    Raises
    ------
    CosegmentError
        If an option is invalid. Nothing is written in that case.
    """
    options = Options.from_arguments(locals())
    output_directory = OutputDirectory(out)
    with output_directory.lock():
        for name, pixels, mask in generate_demo_images():
            output_directory.write_file(f"{IMAGE_DIRECTORY}/{name}.jpg", encode_image(pixels, "JPEG"))
            output_directory.write_file(f"{GROUND_TRUTH_DIRECTORY}/{name}.png", encode_mask(mask))
    result = segment(output_directory.path / IMAGE_DIRECTORY, out, **vars(options))
    return result, evaluate(out, output_directory.path / GROUND_TRUTH_DIRECTORY)


def generate_demo_images() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each image's name, its uint8 pixels (H, W, 3) and its boolean ground truth mask (H, W)."""
    cup = _extract_cup()
    for scene in _create_scenes():
        foreground = _render_foreground(cup, scene)
        alpha = foreground.getchannel("A")
        blurred_alpha = alpha.filter(ImageFilter.GaussianBlur(scene.width / 30))
        shadow = blurred_alpha.point(lambda value: value // 2)
        shadow_offset = (-scene.width // 40, scene.width // 30)
        image = ImageOps.fit(scene.background, IMAGE_SIZE, Image.Resampling.LANCZOS)
        image.paste("black", shadow_offset, shadow)
        image.paste(foreground, mask=alpha)
        yield scene.name, np.asarray(image), np.asarray(alpha) > 127


def _colorize_image(grayscale: np.ndarray, dark_color: str, light_color: str) -> Image.Image:
    """Stretch the contrast of a grayscale image (H, W), and map it to a gradient between two colors."""
    stretched = ImageOps.autocontrast(Image.fromarray(grayscale), cutoff=1)
    return ImageOps.colorize(stretched, dark_color, light_color)


def _create_scenes() -> list[Scene]:
    """Return the eight scenes of the demo."""
    lawn = _colorize_image(data.grass(), "#0c2408", "#b4dc78")
    gravel = _colorize_image(data.gravel(), "#26211c", "#efe4d2")
    tiles = _colorize_image(data.brick(), "#1f5f7a", "#f2f6f4")
    moon = _colorize_image(data.moon(), "#2b2d36", "#e6e4de")
    return [
        Scene("lawn", lawn, (300, 200), 230, 8),
        Scene("launch", Image.fromarray(data.rocket()), (140, 130), 150, -24, is_mirrored=True),
        Scene("gravel", gravel, (200, 185), 300, -6, is_mirrored=True),
        Scene("galaxies", Image.fromarray(data.hubble_deep_field()[:450, :600]), (290, 160), 190, 32),
        Scene("tiles", tiles, (170, 220), 200, 0),
        Scene("cat", Image.fromarray(data.chelsea()), (385, 270), 160, -10),
        Scene("moon", moon, (330, 130), 130, 18, is_mirrored=True),
        Scene("cells", Image.fromarray(data.immunohistochemistry()), (230, 175), 260, 14, is_mirrored=True),
    ]


def _extract_cup() -> Image.Image:
    """Return the cup with its saucer and spoon as a tightly cropped RGBA image."""
    cup = Image.fromarray(data.coffee())
    alpha = Image.new("L", (cup.width * SUPERSAMPLING_FACTOR, cup.height * SUPERSAMPLING_FACTOR))
    draw = ImageDraw.Draw(alpha)
    for box in SAUCER_BOX, CUP_RIM_BOX:
        draw.ellipse([SUPERSAMPLING_FACTOR * value for value in box], fill=255)
    draw.polygon([(SUPERSAMPLING_FACTOR * x, SUPERSAMPLING_FACTOR * y) for x, y in SPOON_POLYGON], fill=255)
    cup.putalpha(alpha.reduce(SUPERSAMPLING_FACTOR))
    return cup.crop(cup.getbbox())


def _render_foreground(cup: Image.Image, scene: Scene) -> Image.Image:
    """Return a transparent RGBA canvas with the cup in the pose of `scene`."""
    oriented = ImageOps.mirror(cup) if scene.is_mirrored else cup
    rotated = oriented.rotate(scene.angle, Image.Resampling.BICUBIC, expand=True)
    scaled = ImageOps.scale(rotated, scene.width / cup.width, Image.Resampling.LANCZOS)
    canvas = Image.new("RGBA", IMAGE_SIZE)
    canvas.paste(scaled, (scene.center[0] - scaled.width // 2, scene.center[1] - scaled.height // 2))
    return canvas
