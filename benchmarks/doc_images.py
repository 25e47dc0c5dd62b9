"""Render docs/jobs.jpg from the exports of the demo.

python benchmarks/doc_images.py OUTPUT_DIRECTORY
"""

import csv
from pathlib import Path

import numpy as np
from harness import create_parser
from PIL import Image, ImageDraw, ImageFont

import cosegment

# All sizes are in pixels.
TILE_WIDTH = 240
TILE_HEIGHT = 180
GAP = 8
TITLE_HEIGHT = 30
TITLE_FONT = ImageFont.load_default(16)
CAPTION_FONT = ImageFont.load_default(30)


def render_polygons(output_directory: Path, name: str) -> Image.Image:
    """Draw an image's YOLO polygons, captioned with its split."""
    (label_path,) = output_directory.glob(f"yolo/labels/*/{name}.txt")
    image = Image.open(output_directory / f"photos/{name}.jpg")
    for line in label_path.read_text().splitlines():
        points = np.array(line.split()[1:], float).reshape(-1, 2) * image.size
        ImageDraw.Draw(image).polygon(points.ravel().tolist(), outline="cyan", width=4)
    draw_caption(image, label_path.parent.name)
    return image


def read_cutout(output_directory: Path, name: str) -> Image.Image:
    return Image.open(output_directory / f"cutouts/{name}.png")


def render_measurements(output_directory: Path, name: str) -> Image.Image:
    """Draw the bounding box of an image's largest instance, captioned with its area and perimeter."""
    with (output_directory / "objects.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["name"] == name]
    largest = max(rows, key=lambda row: int(row["pixels"]))
    left, top, width, height = (int(largest[f"box_{key}"]) for key in ("left", "top", "width", "height"))
    image = Image.open(output_directory / f"photos/{name}.jpg")
    ImageDraw.Draw(image).rectangle((left, top, left + width, top + height), outline="yellow", width=3)
    draw_caption(image, f"area {largest['pixels']}, perimeter {float(largest['perimeter']):.0f}")
    return image


def draw_caption(image: Image.Image, text: str) -> None:
    """Draw `text` on a black box in the top left corner of `image`."""
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, CAPTION_FONT.getlength(text) + 20, 44), "black")
    draw.text((10, 4), text, "white", CAPTION_FONT)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("output_directory", type=Path)
    directory = parser.parse_args().output_directory
    cosegment.demo(directory)
    cosegment.export(
        directory, "yolo", "cutouts", "objects", split=0.25, background="white", crop=True, size="480x360"
    )
    names = [min(directory.glob(f"yolo/labels/{split}/*")).stem for split in ("train", "val")]
    renderers = {
        "A training set": render_polygons,
        "A catalog": read_cutout,
        "Measurements": render_measurements,
    }
    size = len(renderers) * (TILE_WIDTH + GAP) + GAP, TITLE_HEIGHT + len(names) * (TILE_HEIGHT + GAP)
    canvas = Image.new("RGB", size, "#e8e8e8")
    for column, (title, render) in enumerate(renderers.items()):
        left = GAP + column * (TILE_WIDTH + GAP)
        ImageDraw.Draw(canvas).text((left, 6), title, "black", TITLE_FONT)
        for row, name in enumerate(names):
            tile = render(directory, name).resize((TILE_WIDTH, TILE_HEIGHT))
            canvas.paste(tile, (left, TITLE_HEIGHT + row * (TILE_HEIGHT + GAP)))
    canvas.save(Path(__file__).parents[1] / "docs/jobs.jpg", quality=88)


if __name__ == "__main__":
    main()
