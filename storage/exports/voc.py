"""Export in the PASCAL VOC format: class maps, instance maps, and XML with bounding boxes and polygons."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations import voc
from cosegment.storage.exports.polygons import trace_polygons
from cosegment.storage.exports.sample import SPLIT_NAMES, ExportInstance, ExportSample, encode_jpegs
from cosegment.storage.images.codecs import encode_image
from cosegment.storage.images.label_png import VOC_PALETTE, encode_class_map
from cosegment.storage.images.limits import MAX_CLASS_ID
from cosegment.storage.output.directory import VOC_DIRECTORY, OutputDirectory

# Detection tools read the first directory, and segmentation tools the second.
SPLIT_DIRECTORIES = "ImageSets/Main", posixpath.dirname(voc.TRAIN_SPLIT_FILE)


def write_voc_dataset(output_directory: OutputDirectory, samples: Iterable[ExportSample]) -> Path:
    """Write `voc/`, and return its path. Samples without a split are listed as training images."""

    def generate_files() -> Iterator[tuple[str, bytes]]:
        names_by_split: defaultdict[str, list[str]] = defaultdict(list)
        class_names = {0: voc.CLASS_NAMES[0]}
        for sample, jpeg in encode_jpegs(samples):
            class_names |= sample.class_names
            names_by_split[sample.split_name or SPLIT_NAMES[0]].append(sample.name)
            names_by_split["trainval"].append(sample.name)
            class_png, instance_png = _encode_label_maps(sample)
            yield f"{VOC_DIRECTORY}/{voc.IMAGE_DIRECTORY}/{sample.name}.jpg", jpeg
            yield f"{VOC_DIRECTORY}/{voc.CLASS_MAP_DIRECTORY}/{sample.name}.png", class_png
            yield f"{VOC_DIRECTORY}/{voc.INSTANCE_MAP_DIRECTORY}/{sample.name}.png", instance_png
            yield f"{VOC_DIRECTORY}/{voc.XML_DIRECTORY}/{sample.name}.xml", _encode_xml_annotation(sample)

        for split_directory in SPLIT_DIRECTORIES:
            for split_name, names in names_by_split.items():
                yield f"{VOC_DIRECTORY}/{split_directory}/{split_name}.txt", _encode_lines(names)
        yield f"{VOC_DIRECTORY}/labelmap.txt", _encode_lines(_format_class_table(class_names))

    return output_directory.replace_directory(VOC_DIRECTORY, generate_files())


def _encode_label_maps(sample: ExportSample) -> tuple[bytes, bytes]:
    """Return the class map and the instance map as PNGs. Instances are numbered in the order of the XML.

    The instance map is a 16-bit image if its IDs do not fit in the palette.
    """
    if max(sample.class_names, default=0) > MAX_CLASS_ID:
        raise CosegmentError(
            f"The class ID of {sample.name} is {max(sample.class_names)}, and the limit of PASCAL VOC is "
            f"{MAX_CLASS_ID}. Export another format."
        )
    fits_palette = len(sample.instances) < voc.VOID_INDEX
    exported_ids = {instance.instance_id: index for index, instance in enumerate(sample.instances, 1)}
    class_map = np.zeros(sample.size, np.uint8)
    instance_map = np.zeros(sample.size, np.uint8 if fits_palette else np.uint16)
    for instance in sample.sort_instances_by_area():
        mask = instance.cropped_mask
        class_map[instance.box.slices][mask] = instance.class_id
        instance_map[instance.box.slices][mask] = exported_ids[instance.instance_id]
    class_png = encode_class_map(class_map, sample.class_names)
    instance_png = encode_class_map(instance_map, {}) if fits_palette else encode_image(instance_map)
    return class_png, instance_png


def _encode_xml_annotation(sample: ExportSample) -> bytes:
    """Return the XML file of a sample's instances, whose coordinates are 1-based and inclusive."""
    height, width = sample.size
    root = _create_element("annotation", filename=f"{sample.name}.jpg", segmented=1)
    root.append(_create_element("size", width=width, height=height, depth=3))
    for instance in sample.instances:
        left, top, box_width, box_height = instance.box.xywh
        class_name = _format_class_name(instance.class_name, instance.class_id)
        element = _create_element("object", name=class_name, pose="Unspecified", truncated=0, difficult=0)
        element.append(
            _create_element(
                "bndbox", xmin=left + 1, ymin=top + 1, xmax=left + box_width, ymax=top + box_height
            )
        )
        root.append(element)
    indent(root)
    # Added after the indentation, which would put each coordinate on its own line.
    for element, instance in zip(root.findall("object"), sample.instances, strict=True):
        element.extend(_iter_polygon_elements(instance))
    return tostring(root, "utf-8")


def _iter_polygon_elements(instance: ExportInstance) -> Iterator[Element]:
    """Yield a <polygon> for each connected component. supervision reads masks only from these."""
    for polygon in trace_polygons(instance.cropped_mask):
        element = Element("polygon")
        for vertex_number, (x, y) in enumerate(
            (polygon + (instance.box.left, instance.box.top) + 1).tolist(), 1
        ):
            SubElement(element, f"x{vertex_number}").text = str(x)
            SubElement(element, f"y{vertex_number}").text = str(y)
        yield element


def _format_class_name(name: str, class_id: int) -> str:
    """Return a name that is valid both in XML and in `labelmap.txt`, since readers join the two by name.

    In `labelmap.txt`, ":" separates fields and "#" starts a comment. If `name` needs a change, or is that of
    the background, `class_id` is appended to keep it unique.
    """
    printable_name = "".join(character if character.isprintable() else " " for character in name)
    valid_name = " ".join(printable_name.replace(":", " ").split()).lstrip("# ")
    is_reserved = class_id != 0 and name == voc.CLASS_NAMES[0]
    return name if valid_name == name and not is_reserved else f"{valid_name} {class_id}".strip()


def _create_element(tag: str, **children: object) -> Element:
    """Create an XML element with a text child for each keyword. Unprintable characters are removed."""
    element = Element(tag)
    for child_tag, value in children.items():
        SubElement(element, child_tag).text = "".join(filter(str.isprintable, str(value)))
    return element


def _format_class_table(class_names: dict[int, str]) -> Iterator[str]:
    """Yield the lines of CVAT's `labelmap.txt`, in which a class's position is its ID."""
    yield "# label:color_rgb:parts:actions"
    for class_id in range(max(class_names) + 1):
        name = class_names.get(class_id, f"unused {class_id}")
        color = ",".join(map(str, VOC_PALETTE[class_id]))
        yield f"{_format_class_name(name, class_id)}:{color}::"


def _encode_lines(lines: Iterable[str]) -> bytes:
    """Encode `lines` as newline-terminated UTF-8."""
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")
