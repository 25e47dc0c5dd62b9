"""The HTML report: mask overlays in order of confidence, and the details of the run."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote

import jinja2
import numpy as np
from PIL import Image

from cosegment.output.manifest import Manifest
from cosegment.pipeline.job import ImageResult
from cosegment.storage.images.codecs import compute_reduced_size, encode_image
from cosegment.storage.images.label_png import VOC_PALETTE, get_class_color
from cosegment.storage.output.corrections import (
    ACCEPTED_DIRECTORY,
    SCRIBBLES_DIRECTORY,
    get_relative_correction_path,
)
from cosegment.tasks.instances.extraction import Instances
from cosegment.tasks.numerics.arrays import resize_nearest

REPORT_FILE = "report.html"
THUMBNAIL_DIRECTORY = "report_files"
THUMBNAIL_MAX_SIZE = 512  # Pixels: the width of a card on a high-density screen.
THUMBNAIL_JPEG_QUALITY = 80
THUMBNAIL_NAME_LENGTH = 20  # Hexadecimal digits of the digest in a file name.
BACKGROUND_DIM_COLOR = (16, 20, 28)
BACKGROUND_DIM_OPACITY = 160  # Out of 255. Missed foreground stays visible at this opacity.
CONTOUR_COLOR = (64, 255, 200)  # Rare in natural images, and distinct from red for color-blind users.
TINT_OPACITY = 0.45  # Opacity of the class colors in a multiclass overlay.
CARDS_PER_SECTION = 120  # The browser lays out a section as a unit, and skips it while it is off screen.
MAX_CARD_COUNT = 10 * CARDS_PER_SECTION  # Bounds the time to rewrite the report after each review stroke.


def render_overlay(pixels: np.ndarray, instances: Instances, tint_classes: bool) -> Image.Image:
    """Render an image with its background dimmed and the contour of each instance drawn.

    Parameters
    ----------
    pixels : ndarray of shape (h, w, 3), uint8
        The image.
    instances : Instances
        Its instances, at any resolution.
    tint_classes : bool
        Whether to tint each instance with the color of its class.

    Returns
    -------
    PIL.Image.Image
        The RGB overlay, at most THUMBNAIL_MAX_SIZE pixels on its longer side.
    """
    height, width = compute_reduced_size(pixels.shape[:2], THUMBNAIL_MAX_SIZE)
    overlay = Image.fromarray(pixels).resize((width, height))
    instance_map = resize_nearest(instances.instance_map, (height, width))
    padded = np.pad(instance_map, 1, mode="edge")
    is_contour = (padded[:-2, 1:-1] != padded[2:, 1:-1]) | (padded[1:-1, :-2] != padded[1:-1, 2:])
    dim_opacity = BACKGROUND_DIM_OPACITY
    if tint_classes:
        class_colors = VOC_PALETTE[instances.class_ids][instance_map]
        overlay = Image.blend(overlay, Image.fromarray(class_colors), TINT_OPACITY)
        dim_opacity //= 2  # The tint has already darkened the background.
    dim_alpha = (instance_map == 0).view(np.uint8) * np.uint8(dim_opacity)
    overlay.paste(BACKGROUND_DIM_COLOR, mask=Image.fromarray(dim_alpha))
    overlay.paste(CONTOUR_COLOR, mask=Image.fromarray(is_contour))
    return overlay


def render_thumbnail(pixels: np.ndarray, instances: Instances, tint_classes: bool) -> bytes:
    """Return the result of `render_overlay` as a JPEG file."""
    overlay = render_overlay(pixels, instances, tint_classes)
    return encode_image(np.asarray(overlay), "JPEG", THUMBNAIL_JPEG_QUALITY)


def get_thumbnail_path(image: ImageResult) -> str:
    """Return a thumbnail's relative path. It depends on the content, so a cached file is never stale."""
    digest = hashlib.sha256(f"{image.picture} {image.mask}".encode()).hexdigest()
    return f"{THUMBNAIL_DIRECTORY}/{digest[:THUMBNAIL_NAME_LENGTH]}.jpg"


def get_review_status(image: ImageResult, output_path: Path) -> str:
    """Return "accepted", "corrected", "given" (annotated in the input), or "" for an unannotated image.

    The report, the CSV export and the review all show this status.
    """
    if not image.label:
        return ""
    if (output_path / get_relative_correction_path(ACCEPTED_DIRECTORY, image.name)).is_file():
        return "accepted"
    if (output_path / get_relative_correction_path(SCRIBBLES_DIRECTORY, image.name)).is_file():
        return "corrected"
    return "given"


def render_report(manifest: Manifest, output_path: Path, video_path: str | None) -> bytes:
    """Render report.html as UTF-8. `video_path` is the relative path of the overlay video, if any."""
    masked_images = (image for image in manifest.photos if image.mask)
    html = load_template(REPORT_FILE).render(
        manifest=manifest,
        images=sorted(masked_images, key=lambda image: image.confidence),
        skipped_images=[image for image in manifest.photos if image.skipped],
        video_path=video_path,
        count_instances=_count_instances,
        get_class_color=get_class_color,
        get_thumbnail_path=get_thumbnail_path,
        get_review_status=partial(get_review_status, output_path=output_path),
        quote=partial(quote, errors="surrogateescape"),  # A file name need not be valid UTF-8.
        cards_per_section=CARDS_PER_SECTION,
        max_card_count=MAX_CARD_COUNT,
    )
    return html.encode(errors="replace")


def _count_instances(images: Iterable[ImageResult]) -> list[tuple[int, int]]:
    """Return each class ID in `images` with its instance count, in order of ID."""
    counts = Counter(instance["class"] for image in images for instance in image.instances)
    return sorted(counts.items())


@cache
def load_template(name: str) -> jinja2.Template:
    """Load a template from the package's templates/ directory, with HTML escaping enabled."""
    loader = jinja2.PackageLoader("cosegment")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(name)
