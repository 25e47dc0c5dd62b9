"""Class names that `labelmap.txt` cannot hold."""

from xml.etree import ElementTree

import numpy as np

from cosegment.core.run_length import RunLengthArray
from cosegment.storage.exports.sample import ExportSample, extract_export_instances
from cosegment.storage.exports.voc import write_voc_dataset
from cosegment.storage.images.codecs import DecodedImage
from cosegment.storage.output.directory import OutputDirectory


def test_voc_export_has_same_unique_names_in_xml_and_class_table(tmp_path):
    class_names = dict(enumerate(["a b", "a:b", "#1", "background", "a\nb"], 1))
    instance_map = np.uint8([list(class_names)])
    entries = [{"number": class_id, "class": class_id, "confidence": 1} for class_id in class_names]
    sample = ExportSample(
        "a",
        RunLengthArray.from_array(instance_map > 0),
        lambda: DecodedImage(np.zeros((*instance_map.shape, 3), np.uint8), instance_map.shape),
        instances=extract_export_instances(instance_map, entries, class_names),
        class_names=class_names,
    )
    directory = write_voc_dataset(OutputDirectory(tmp_path), [sample])
    table_names = [
        line.partition(":")[0] for line in (directory / "labelmap.txt").read_text().splitlines()[2:]
    ]
    xml_names = [name.text for name in ElementTree.parse(directory / "Annotations/a.xml").iter("name")]
    assert xml_names == table_names == ["a b", "a b 2", "1 3", "background 4", "a b 5"]
