"""The geometry of Roboflow exports, whose annotations refer to preprocessed copies of the images."""

import re
from dataclasses import dataclass

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.alignment import has_same_aspect_ratio
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.limits import ImageSize
from cosegment.storage.images.source import ImageSource

NAME_INFIX = ".rf."  # Between the original name and a hash.
README_FILES = ("README.roboflow.txt",)
README_SEARCH_DEPTH = 3  # Directories from train/labels/image.txt up to the README.
MAX_README_BYTES = 1 << 20

_RESIZE_PATTERN = re.compile(r"^\* (?P<step>Resize to (?P<width>\d+)x(?P<height>\d+) \((?P<mode>.+)\))", re.M)
_CROP_PATTERN = re.compile(r"^\* (?P<step>(?:Static Crop|Dynamic Crop|Tile|Isolate Objects).*)", re.M | re.I)
_FULL_FRAME_MODES = ("stretch", "fit within")  # The other modes pad or crop to the target size.


@dataclass(frozen=True)
class RoboflowExport:
    """The preprocessing of an export. The default is a stretch, which is Roboflow's default too.

    Attributes
    ----------
    display_path : str
        Path of the README, for messages.
    reframing_step : str
        The step that pads or crops the images, or "".
    target_size : ImageSize or None
        The size that this step produces, if it leaves images of that aspect ratio intact.
    """

    display_path: str = ""
    reframing_step: str = ""
    target_size: ImageSize | None = None

    def validate_full_frame(self, image: ImageSource) -> None:
        """Raise `CosegmentError` unless the exported copy of `image` shows exactly the area of `image`."""
        if not self.reframing_step:
            return
        if not (self.target_size and has_same_aspect_ratio(self.target_size, image.read_size())):
            raise CosegmentError(
                f"{self.display_path}: the step {self.reframing_step!r} padded or cropped the images, so the "
                f"annotations do not fit the original {image.name}. Segment the exported images, or export "
                "again without this step."
            )


def read_roboflow_readme(file: File) -> RoboflowExport:
    """Parse the preprocessing steps in one of `README_FILES`."""
    text = file.read_text(MAX_README_BYTES)
    if crop := _CROP_PATTERN.search(text):
        return RoboflowExport(file.display_path, crop["step"].strip())
    resize = _RESIZE_PATTERN.search(text)
    if resize and resize["mode"].lower() not in _FULL_FRAME_MODES:
        return RoboflowExport(
            file.display_path, resize["step"], (int(resize["height"]), int(resize["width"]))
        )
    return RoboflowExport(file.display_path)
