"""Save the masks that Datumaro imports. It needs older NumPy and OpenCV, so it has its own interpreter.

Usage: python datumaro_reader.py DATASET FORMAT OUTPUT.npz
"""

import sys

import datumaro
import numpy as np


def save_masks(dataset_path, dataset_format, output_path):
    """Save each mask under the key "subset|image name|class name|index"."""
    dataset = datumaro.Dataset.import_from(dataset_path, dataset_format)
    labels = dataset.categories()[datumaro.AnnotationType.label]
    masks = {}
    for item in dataset:
        for index, annotation in enumerate(item.annotations):
            class_name = labels[annotation.label].name
            if annotation.type == datumaro.AnnotationType.mask and class_name != "background":
                assert item.media.data.shape[:2] == annotation.image.shape
                masks[f"{item.subset}|{item.id}|{class_name}|{index}"] = annotation.image
    np.savez(output_path, **masks)


if __name__ == "__main__":
    save_masks(*sys.argv[1:])
