"""Dispatch an export to the writer for its format."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from cosegment.storage.exports import coco, cutouts, labelme, tables, voc, yolo
from cosegment.storage.exports.options import ExportOptions
from cosegment.storage.exports.sample import ExportSample
from cosegment.storage.output.directory import OutputDirectory

EXPORT_FORMATS = ("cutouts", "soft", "coco", "yolo", "labelme", "voc", "csv", "objects")


def write_export(
    output_directory: OutputDirectory,
    export_format: str,
    samples: Iterable[ExportSample],
    matting: cutouts.MattingBackend,
    options: ExportOptions,
) -> Path:
    """Write an export, and replace any earlier export in the same format.

    Parameters
    ----------
    output_directory : OutputDirectory
        Directory that receives the export.
    export_format : str
        One of `EXPORT_FORMATS`.
    samples : iterable of ExportSample
        Images to export. They are consumed lazily, so that only a few are in memory at a time.
    matting : MattingBackend
        Alpha matting functions for the "cutouts" and "soft" formats.
    options : ExportOptions
        Split and cutout options.

    Returns
    -------
    Path
        The file or directory that was written.
    """
    writers: dict[str, Callable[[OutputDirectory, Iterable[ExportSample]], Path]] = {
        "cutouts": partial(cutouts.write_cutouts, matting=matting, options=options),
        "soft": partial(cutouts.write_soft_masks, matting=matting),
        "coco": coco.write_coco_dataset if options.split else coco.write_coco_file,
        "yolo": partial(yolo.write_yolo_dataset, use_split_directories=bool(options.split)),
        "labelme": labelme.write_labelme_dataset,
        "voc": voc.write_voc_dataset,
        "csv": tables.write_image_table,
        "objects": tables.write_instance_table,
    }
    return writers[export_format](output_directory, samples)
