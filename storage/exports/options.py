"""Export options and their validation."""

from collections.abc import Collection
from dataclasses import dataclass, fields

from PIL import ImageColor

from cosegment.core.errors import CosegmentError, InvalidOptionError, format_option

TRAINING_FORMATS = ("coco", "yolo", "labelme", "voc")
DEFAULT_VALIDATION_FRACTION = 0.2  # For YOLO without `split`, because its trainers require a validation set.
FILE_TYPE_EXTENSIONS = {"png": "png", "jpeg": "jpg", "jpg": "jpg", "webp": "webp"}
MAX_CANVAS_SIZE = 10_000  # Pixels per edge. All of the file types support this size.

_CUTOUT_OPTIONS = ("background", "crop", "margin", "size", "file_type", "each_instance")
_FORMATS_BY_OPTION = {"split": ("coco", "yolo", "voc")} | dict.fromkeys(_CUTOUT_OPTIONS, ("cutouts",))


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The keyword arguments of `cosegment.export`.

    Attributes
    ----------
    accepted : bool
        Export only the images whose masks the user has accepted.
    min_confidence : float, optional
        Export only the images with at least this confidence, from 0 to 1.
    split : float, optional
        Fraction of the images in the validation split, between 0 and 1, exclusive.
    background : str, optional
        CSS color behind a cutout. The default is transparent, or white for JPEG.
    crop : bool
        Crop each cutout to the bounding box of its foreground.
    margin : float, optional
        Padding around the bounding box, as a fraction of its longer edge. Requires `crop`.
    size : int or str, optional
        Canvas size of each cutout in pixels: the edge length of a square, or "WIDTHxHEIGHT".
    file_type : {"png", "jpeg", "webp"}
        File format of the cutouts.
    each_instance : bool
        Write one cutout per instance, rather than per image.

    Raises
    ------
    CosegmentError
        If a value is invalid.
    """

    accepted: bool = False
    min_confidence: float | None = None
    split: float | None = None
    background: str | None = None
    crop: bool = False
    margin: float | None = None
    size: int | str | None = None
    file_type: str = "png"
    each_instance: bool = False

    def __post_init__(self) -> None:
        if self.split is not None and not 0 < self.split < 1:
            raise InvalidOptionError("split", "must be between 0 and 1, exclusive", self.split)
        for parameter, fraction in (("min_confidence", self.min_confidence), ("margin", self.margin)):
            if fraction is not None and not 0 <= fraction <= 1:
                raise InvalidOptionError(parameter, "must be between 0 and 1", fraction)
        if self.margin is not None and not self.crop:
            raise CosegmentError(
                f"{format_option('margin', self.margin)} requires {format_option('crop', True)}."
            )
        if self.file_type.lower() not in FILE_TYPE_EXTENSIONS:
            raise InvalidOptionError("file_type", "must be 'png', 'jpeg' or 'webp'", self.file_type)
        # Parsing validates these values.
        self.parse_background_color()
        self.parse_canvas_size()

    @property
    def extension(self) -> str:
        """The file extension of the cutouts, without a dot."""
        return FILE_TYPE_EXTENSIONS[self.file_type.lower()]

    def parse_background_color(self) -> tuple[int, ...] | None:
        """Return the RGB background color, or None for a transparent background."""
        if self.background is None:
            return (255, 255, 255) if self.extension == "jpg" else None
        try:
            return ImageColor.getrgb(self.background)[:3]
        except ValueError:
            constraint = "must be a CSS color, such as 'white' or '#f0f0f0'"
            raise InvalidOptionError("background", constraint, self.background) from None

    def parse_canvas_size(self) -> tuple[int, int] | None:
        """Return the width and height of the cutouts in pixels, or None if they are not resized."""
        if self.size is None:
            return None
        tokens = str(self.size).lower().split("x", 1)
        if not all(token.isdecimal() and 0 < int(token) <= MAX_CANVAS_SIZE for token in tokens):
            constraint = f"must be 1 to {MAX_CANVAS_SIZE} pixels per edge, as in 1200 or 1200x900"
            raise InvalidOptionError("size", constraint, self.size)
        return int(tokens[0]), int(tokens[-1])

    def validate_for_formats(self, formats: Collection[str]) -> None:
        """Raise `CosegmentError` if an option is set that applies to none of `formats`."""
        for field in fields(self):
            applicable_formats = _FORMATS_BY_OPTION.get(field.name)
            is_set = getattr(self, field.name) != field.default
            if applicable_formats and is_set and set(applicable_formats).isdisjoint(formats):
                raise CosegmentError(
                    f"{format_option(field.name)} applies only to {', '.join(applicable_formats)}; "
                    f"got {', '.join(formats)}."
                )
