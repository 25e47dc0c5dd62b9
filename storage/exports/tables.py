"""Export CSV tables with one row per image or per instance."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from toolz import concat

from cosegment.core.bounding_box import BoundingBox
from cosegment.core.parallel import map_in_threads
from cosegment.storage.exports.sample import ExportInstance, ExportSample
from cosegment.storage.images.intensity import IntensityImage
from cosegment.storage.output.directory import IMAGE_TABLE_FILE, INSTANCE_TABLE_FILE, OutputDirectory

_IMAGE_COLUMNS = (
    "name photo group width height found confidence area pixels box_left box_top box_width box_height status "
    "instances classes"
)
_INSTANCE_COLUMNS = (
    "name photo instance class confidence pixels box_left box_top box_width box_height touches_edge "
    "unit pixel_width pixel_height area centre_x centre_y major_axis minor_axis perimeter means_of"
)
_FORMULA_PREFIXES = ("=", "+", "-", "@")

type Row = Sequence[object]


def write_image_table(output_directory: OutputDirectory, samples: Iterable[ExportSample]) -> Path:
    """Write `masks.csv`, with one row per image, and return its path."""
    rows = map(_build_image_row, samples)
    return _write_table(output_directory, IMAGE_TABLE_FILE, _IMAGE_COLUMNS.split(), rows)


def write_instance_table(output_directory: OutputDirectory, samples: Iterable[ExportSample]) -> Path:
    """Write `objects.csv`, with shape and intensity measurements per instance, and return its path."""
    samples_with_instances = (sample for sample in samples if sample.instances)
    rows = list(concat(map_in_threads(_build_instance_rows, samples_with_instances)))

    # Each row ends with one mean per channel, and images may differ in their channel counts.
    columns = _INSTANCE_COLUMNS.split()
    max_channel_count = max(map(len, rows), default=0) - len(columns)
    columns += [f"mean_{channel + 1}" for channel in range(max_channel_count)]
    padded_rows = ([*row] + [None] * (len(columns) - len(row)) for row in rows)
    return _write_table(output_directory, INSTANCE_TABLE_FILE, columns, padded_rows)


def _build_image_row(sample: ExportSample) -> Row:
    """Return a sample's values for `_IMAGE_COLUMNS`."""
    mask = sample.mask
    height, width = sample.size
    pixel_count = np.count_nonzero(mask)
    class_names = dict.fromkeys(instance.class_name for instance in sample.instances)
    return (
        sample.name,
        sample.source_path,
        sample.group,
        width,
        height,
        sample.has_foreground,
        f"{sample.confidence:.4f}",
        f"{pixel_count / mask.size:.6f}",
        pixel_count,
        *BoundingBox.from_mask(mask).xywh,
        sample.review_status,
        len(sample.instances),
        "; ".join(class_names),
    )


def _build_instance_rows(sample: ExportSample) -> list[Row]:
    """Return a row for each instance: the values for `_INSTANCE_COLUMNS`, then the channel means."""
    intensity_image = sample.load_intensity_image()
    return [
        (sample.name, sample.source_path, *_measure_instance(instance, intensity_image))
        for instance in sample.instances
    ]


def _measure_instance(instance: ExportInstance, intensity_image: IntensityImage) -> Row:
    """Return an instance's values from the "instance" column onward, in the units of the pixel size."""
    from skimage.measure import regionprops

    left, top, width, height = instance.box.xywh
    image_height, image_width = intensity_image.values.shape[:2]
    touches_border = left == 0 or top == 0 or left + width == image_width or top + height == image_height

    mask = instance.cropped_mask
    pixel_size = intensity_image.pixel_size
    (region,) = regionprops(mask.view(np.uint8), spacing=(pixel_size.height, pixel_size.width))
    centroid_y, centroid_x = region.centroid_local
    # The perimeter estimator requires square pixels.
    perimeter = region.perimeter if pixel_size.width == pixel_size.height else None

    # Averaging one channel at a time is five times as fast as averaging all channels together.
    channels = np.moveaxis(intensity_image.values[instance.box.slices], 2, 0)
    channel_means = [channel[mask].mean(dtype=np.float64) for channel in channels]
    return (
        instance.instance_id,
        instance.class_name,
        instance.confidence,
        np.count_nonzero(mask),
        *instance.box.xywh,
        touches_border,
        pixel_size.unit,
        pixel_size.width,
        pixel_size.height,
        region.area,
        centroid_x + left * pixel_size.width,
        centroid_y + top * pixel_size.height,
        region.axis_major_length,
        region.axis_minor_length,
        perimeter,
        "file" if intensity_image.has_raw_values else "picture",
        *channel_means,
    )


def _write_table(
    output_directory: OutputDirectory, file_name: str, columns: Row, rows: Iterable[Row]
) -> Path:
    """Write a CSV file with a byte order mark, which Excel needs to detect UTF-8, and return its path."""
    with (
        output_directory.write_atomically(file_name) as path,
        path.open("w", encoding="utf-8-sig", errors="replace", newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(columns)
        writer.writerows(map(_format_cell, row) for row in rows)
    return output_directory.path / file_name


def _format_cell(value: object) -> object:
    """Write booleans in lower case, and escape text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_PREFIXES) or value.startswith(("\t", "\r"))
    ):
        return f"'{value}"
    return value
