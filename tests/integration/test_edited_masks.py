"""Export of masks that were edited in another program."""

import json

import numpy as np
import pytest
from PIL import Image

import cosegment

MASK_PATH = "out/masks/img_00.png"


def create_palette_image(mask):
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette([0, 0, 0, 128, 0, 0])
    return image


IMAGE_FACTORIES = {
    "0 and 1": lambda mask: Image.fromarray(mask.astype(np.uint8)),
    "16-bit 0 and 1": lambda mask: Image.fromarray(mask.astype(np.uint16)),
    "palette": create_palette_image,
    "red": lambda mask: Image.fromarray(mask[..., None] * np.uint8([255, 0, 0])),
    "transparent background": lambda mask: Image.fromarray(np.uint8(255) * np.dstack([mask | True, mask])),
    "double size": lambda mask: Image.fromarray(mask.repeat(2, 0).repeat(2, 1)),
}


def export_coco(workspace):
    return json.loads(cosegment.export(workspace / "out", "coco")[0].read_text())


@pytest.mark.parametrize("create_image", IMAGE_FACTORIES.values(), ids=IMAGE_FACTORIES)
def test_export_of_mask_saved_in_another_form_is_unchanged(workspace_with_run, create_image):
    expected = export_coco(workspace_with_run)
    create_image(workspace_with_run.read_mask(MASK_PATH)).save(workspace_with_run / MASK_PATH)
    assert export_coco(workspace_with_run) == expected


def test_export_of_cropped_mask_names_file_and_sizes(workspace_with_run):
    workspace_with_run.save_image(MASK_PATH, workspace_with_run.read_mask(MASK_PATH)[:, :72])
    with pytest.raises(cosegment.CosegmentError, match=r"masks/img_00\.png.* 72 × 72.* 96 × 72"):
        export_coco(workspace_with_run)


def test_export_gives_separate_painted_objects_their_own_instances(workspace_with_run):
    mask = workspace_with_run.read_mask(MASK_PATH)
    mask[30:34, 50:64] = True  # Attached to the disc.
    disc_area = mask.sum()
    mask[2:8, 80:90] = True
    mask[60:65, 80:85] = True
    workspace_with_run.save_image(MASK_PATH, mask)
    document = export_coco(workspace_with_run)
    annotations = [
        item for item in document["annotations"] if item["image_id"] == document["images"][0]["id"]
    ]
    assert [annotation["area"] for annotation in annotations] == [disc_area, 60, 25]
    assert {annotation["category_id"] for annotation in annotations} == {1}
