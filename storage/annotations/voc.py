"""The directory layout and classes of the PASCAL VOC data set."""

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.raster import find_unique_values, read_raster
from cosegment.storage.filesystem.files import File, walk_files
from cosegment.storage.images.source import ImageSource

IMAGE_DIRECTORY = "JPEGImages"
CLASS_MAP_DIRECTORY = "SegmentationClass"
INSTANCE_MAP_DIRECTORY = "SegmentationObject"
XML_DIRECTORY = "Annotations"
TRAIN_SPLIT_FILE = "ImageSets/Segmentation/train.txt"
VOID_INDEX = 255  # Palette index of undecided pixels in a class map file.
CLASS_NAMES = tuple(
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "  # noqa: SIM905
    "motorbike person pottedplant sheep sofa train tvmonitor".split()
)

_DEVKIT_DIRECTORY = "VOCdevkit"
_YEARS = range(2012, 2006, -1)  # Newest first.


def find_voc_root(directory: File) -> File | None:
    """Return `directory` if it has the VOC layout, else the newest year in its VOCdevkit, else None."""
    devkit = directory / _DEVKIT_DIRECTORY
    if not devkit.is_directory():
        devkit = directory
    candidates = [directory]
    if devkit.name == _DEVKIT_DIRECTORY:
        candidates += [devkit / f"VOC{year}" for year in _YEARS]
    for root in candidates:
        if (root / IMAGE_DIRECTORY).is_directory() and (root / CLASS_MAP_DIRECTORY).is_directory():
            return root
    return None


def list_voc_images(root: File, label: str | int | None = None) -> list[ImageSource]:
    """List the images of the segmentation task, once for each class that they contain.

    The classes are read from the masks, because the lists of the classification task omit many of
    these images.

    Parameters
    ----------
    root : File
        Directory with the VOC layout.
    label : str or int, optional
        Name or ID of the only class to list.

    Returns
    -------
    list of ImageSource
        Images named "class/id" and grouped by class, sorted by name.

    Raises
    ------
    CosegmentError
        If no mask contains a requested class.
    """
    requested_class = None if label is None else str(label).strip().lower()
    class_names = {
        class_id: name
        for class_id, name in enumerate(CLASS_NAMES)
        if class_id and requested_class in (None, name, str(class_id))
    }
    mask_directory = root / CLASS_MAP_DIRECTORY
    images = []
    for path, mask_file in walk_files(mask_directory):
        if path.suffix != ".png":
            continue
        image_file = root / IMAGE_DIRECTORY / f"{path.stem}.jpg"
        class_map = read_raster(mask_file, mask_file.display_path).values
        for class_id in find_unique_values(class_map).tolist():
            if group := class_names.get(class_id):
                images.append(ImageSource(f"{group}/{path.stem}", image_file, group, image_file.display_path))
    if not images:
        raise CosegmentError(
            f"{mask_directory.display_path}: no mask contains {requested_class or 'a VOC class'}"
        )
    return sorted(images, key=lambda image: image.name)


def read_training_ids(root: File) -> set[str] | None:
    """Return the image IDs of the training split, or None if `root` has no split file."""
    split_file = root / TRAIN_SPLIT_FILE
    if not split_file.exists():
        return None
    return {line.strip() for line in split_file.read_text().splitlines()}
