"""Print resolution and physical pixel size from image metadata."""

import logging
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from PIL import Image

if TYPE_CHECKING:
    from tifffile import TiffFile

logger = logging.getLogger("cosegment")

RESOLUTION_TAGS = 282, 283, 296  # XResolution, YResolution and ResolutionUnit in TIFF and EXIF.
RESOLUTION_UNIT_INCH = 2
RESOLUTION_UNIT_CENTIMETER = 3
MAX_PRINT_DPI = 1200  # Up to this, a resolution may be a camera's or editor's default, not a calibration.
MAX_DPI = 10**8  # About the largest resolution that PNG can store.
MAX_JFIF_DPI = 65_535  # JFIF has 16-bit fields, in which a higher resolution wraps.
SQUARE_PIXEL_TOLERANCE = 1e-5  # Relative rounding error of a TIFF rational, as ImageJ writes it.
MICROMETER_UNIT = "µm"
MICROMETERS_PER_INCH = 25_400

_UNITS_PER_INCH = {RESOLUTION_UNIT_INCH: 1, RESOLUTION_UNIT_CENTIMETER: 2.54}
# The OME schema's symbols, within the range of imaging, and the names that users type in ImageJ.
_MICROMETERS_PER_UNIT = {
    unicodedata.normalize("NFKC", name): micrometers
    for names, micrometers in {
        "pm picometer picometre": 1e-6,
        "å angstrom ångström": 1e-4,
        "nm nanometer nanometre": 1e-3,
        "µm um micron micrometer micrometre": 1,
        "thou mil": 25.4,
        "mm millimeter millimetre": 1e3,
        "cm centimeter centimetre": 1e4,
        "in inch inches": MICROMETERS_PER_INCH,
        "dm": 1e5,
        "ft foot feet": 12 * MICROMETERS_PER_INCH,
        "m meter metre": 1e6,
        "km kilometer kilometre": 1e9,
    }.items()
    for name in names.split()
}
_UNCALIBRATED_UNITS = "", "pixel", "pixels", "reference frame"
_APERIO_PIXEL_SIZE_PATTERN = re.compile(r"\|\s*MPP\s*=\s*([^|\s]+)")  # In micrometers.
_JAVA_ESCAPE_PATTERN = re.compile(r"\\u([0-9A-Fa-f]{4})")  # ImageJ writes non-ASCII characters this way.
_METADATA_ERRORS = KeyError, TypeError, ValueError, ZeroDivisionError, SyntaxError

type Dpi = tuple[float, float]  # Horizontal and vertical pixels per inch.


@dataclass(frozen=True)
class PixelSize:
    """Physical size of one pixel.

    Attributes
    ----------
    width, height : float
        Extent in `unit`.
    unit : str
        Unit of length, or "px" for an uncalibrated image.
    """

    width: float = 1
    height: float = 1
    unit: str = "px"


def parse_dpi_tags(tags: Mapping[int, Any]) -> Dpi | None:
    """Return the resolution in TIFF or EXIF `tags`, or None if it is missing or invalid."""
    x_tag, y_tag, unit_tag = RESOLUTION_TAGS
    with suppress(*_METADATA_ERRORS):
        units_per_inch = _UNITS_PER_INCH[tags.get(unit_tag) or RESOLUTION_UNIT_INCH]
        return _parse_dpi([units_per_inch * _parse_rational(tags[tag]) for tag in (x_tag, y_tag)])
    return None


def get_image_dpi(image: Image.Image) -> Dpi | None:
    """Return the resolution stored in a Pillow image's file, or None."""
    with suppress(*_METADATA_ERRORS):
        if image.format in ("JPEG", "MPO") and "exif" in image.info:
            exif_dpi = parse_dpi_tags(image.getexif())
            if exif_dpi and max(exif_dpi) > MAX_JFIF_DPI:
                return exif_dpi
        # Pillow reports 72 dpi for a JPEG whose EXIF block has no resolution, so read the tags in that case.
        has_stored_dpi = "dpi" in image.info and image.info.get("jfif_unit", int(image.format != "JPEG"))
        return _parse_dpi(image.info["dpi"]) if has_stored_dpi else parse_dpi_tags(image.getexif())
    return None


def convert_dpi_to_pixel_size(dpi: Dpi | None) -> PixelSize:
    """Return the pixel size in micrometers, or an uncalibrated size unless `dpi` exceeds `MAX_PRINT_DPI`."""
    if dpi and min(dpi) > MAX_PRINT_DPI:
        return PixelSize(MICROMETERS_PER_INCH / dpi[0], MICROMETERS_PER_INCH / dpi[1], MICROMETER_UNIT)
    return PixelSize()


def read_tiff_calibration(file: TiffFile, name: str) -> PixelSize | None:
    """Return the pixel size in the OME, ImageJ or Aperio metadata of `file`, or None.

    The result has the unit of the x axis. `name` is used in the warning about incommensurable units.
    """
    try:
        width, x_unit, height, y_unit = _read_axis_calibrations(file)
    except _METADATA_ERRORS:
        return None
    if x_unit.lower() in _UNCALIBRATED_UNITS or not (0 < width < math.inf and 0 < height < math.inf):
        return None
    x_scale = _get_micrometers_per_unit(x_unit)
    if y_unit != x_unit:
        y_scale = _get_micrometers_per_unit(y_unit)
        if not x_scale or not y_scale:
            logger.warning(
                "%s: the y unit %r cannot be converted to the x unit %r. Measuring in pixels.",
                name,
                y_unit,
                x_unit,
            )
            return PixelSize()
        height = height * y_scale / x_scale
    if math.isclose(width, height, rel_tol=SQUARE_PIXEL_TOLERANCE):
        height = width
    return PixelSize(width, height, MICROMETER_UNIT if x_scale == 1 else x_unit)


def _read_axis_calibrations(file: TiffFile) -> tuple[float, str, float, str]:
    """Return (pixel width, x unit, pixel height, y unit), or raise one of `_METADATA_ERRORS`."""
    first_page = file.pages.first
    if file.ome_metadata:
        calibrations = {
            (
                float(pixels.attrib["PhysicalSizeX"]),
                pixels.get("PhysicalSizeXUnit") or MICROMETER_UNIT,
                float(pixels.attrib["PhysicalSizeY"]),
                pixels.get("PhysicalSizeYUnit") or MICROMETER_UNIT,
            )
            for pixels in ElementTree.fromstring(file.ome_metadata).iterfind(".//{*}Pixels")
        }
        # Unpacking fails if the file's images differ, in which case no calibration applies to all.
        [calibration] = calibrations
        return calibration
    if file.is_svs and (match := _APERIO_PIXEL_SIZE_PATTERN.search(first_page.description)):
        size = float(match[1].replace(",", "."))  # The decimal separator follows the scanner's locale.
        return size, MICROMETER_UNIT, size, MICROMETER_UNIT
    metadata = file.imagej_metadata or {}
    x_unit = _unescape_unit(metadata["unit"])
    y_unit = _unescape_unit(metadata.get("yunit") or x_unit)
    width, height = (1 / _parse_rational(first_page.tags.valueof(tag)) for tag in RESOLUTION_TAGS[:2])
    return width, x_unit, height, y_unit


def _unescape_unit(unit: object) -> str:
    """Decode the Unicode escapes in a unit from an ImageJ description."""
    return _JAVA_ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), str(unit)).strip()


def _get_micrometers_per_unit(unit: str) -> float | None:
    """Return the length of `unit` in micrometers, or None if it is unknown."""
    name = unicodedata.normalize("NFKC", unit).lower()
    if len(name) > len("ms"):  # Symbols have no plural: "ms" is the time axis of a kymograph.
        name = name if name in _MICROMETERS_PER_UNIT else name.removesuffix("s")
    return _MICROMETERS_PER_UNIT.get(name)


def _parse_rational(value: Any) -> float:
    """Convert a number or a (numerator, denominator) pair to a float."""
    return value[0] / value[1] if isinstance(value, tuple) else float(value)


def _parse_dpi(values: Any) -> Dpi | None:
    """Convert two numbers to a resolution, or return None if either is out of range."""
    x_dpi, y_dpi = map(float, values)
    return (x_dpi, y_dpi) if 1 < x_dpi < MAX_DPI and 1 < y_dpi < MAX_DPI else None
