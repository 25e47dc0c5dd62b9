"""Tests of multi-page TIFF files as images, video frames and masks."""

import numpy as np
import pytest
import tifffile
from annotation_helpers import read_single_class_seeds

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.alignment import FOREGROUND
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.images.video import VideoReader

PAGE_NAMES = [f"stack/0000{index}" for index in range(6)]


@pytest.fixture
def pages(rgb_image):
    return np.stack([np.roll(rgb_image, 9 * index, axis=1) for index in range(6)])


@pytest.fixture
def stack_path(tmp_path):
    return tmp_path / "stack.tif"


@pytest.mark.parametrize(
    ("arrange_pages", "options"),
    [
        (lambda pages: pages, {}),
        (lambda pages: pages, {"metadata": None, "bigtiff": True, "compression": "lzw"}),
        (lambda pages: pages.reshape(2, 3, 120, 160, 3), {"imagej": True}),
        (lambda pages: np.moveaxis(pages, 3, 1), {"imagej": True, "metadata": {"axes": "TCYX"}}),
        (lambda pages: np.moveaxis(pages, 3, 0), {"ome": True, "metadata": {"axes": "CZYX"}}),
    ],
)
def test_stack_pages_are_read_as_images_and_frames(stack_path, pages, arrange_pages, options):
    tifffile.imwrite(stack_path, arrange_pages(pages), **options)
    images = find_images(stack_path.parent)
    assert [image.name for image in images] == PAGE_NAMES
    assert np.array_equal([image.read_pixels() for image in images], pages)
    assert np.array_equal([frame.pixels for frame in VideoReader(stack_path).iter_frames()], pages)


@pytest.mark.parametrize("metadata", [None, {}])
def test_pages_of_different_sizes_keep_file_order(stack_path, rgb_image, metadata):
    steps = [1, 2, 1, 4, 3]
    with tifffile.TiffWriter(stack_path) as file:
        for step in steps:
            file.write(rgb_image[::step, ::step], metadata=metadata)
    assert [image.read_size() for image in find_images(stack_path)] == [
        rgb_image[::step, ::step].shape[:2] for step in steps
    ]


@pytest.mark.parametrize("layout", ["thumbnail first", "thumbnail last", "levels", "nested levels"])
def test_thumbnails_and_pyramid_levels_are_not_pages(stack_path, rgb_image, layout):
    steps = {"thumbnail first": [5, 1], "thumbnail last": [1, 5]}.get(layout, [1, 2, 4])
    with tifffile.TiffWriter(stack_path) as file:
        for step in steps:
            subifd_count = 2 if layout == "nested levels" and step == 1 else None
            file.write(
                rgb_image[::step, ::step], subfiletype=int(step > 1), subifds=subifd_count, metadata=None
            )
    (image,) = find_images(stack_path)
    assert image.name == "stack"
    assert (image.read_pixels() == rgb_image).all()


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"compression": "zlib"}, {"metadata": None}])
def test_truncated_stack_raises_error(stack_path, pages, options):
    tifffile.imwrite(stack_path, pages, **options)
    stack_path.write_bytes(stack_path.read_bytes()[: stack_path.stat().st_size // 2])
    with pytest.raises(CosegmentError, match=r"stack\.tif.*truncated"):
        [image.read_pixels() for image in find_images(stack_path)]


def test_mask_stack_matches_image_stack_by_page(stack_path, pages, mask):
    masks = np.stack([np.roll(mask, 9 * index, axis=1) for index in range(6)])
    tifffile.imwrite(stack_path, pages)
    tifffile.imwrite(stack_path.with_name("stack_masks.tif"), masks.astype(np.uint16))
    images = find_images(stack_path.parent, annotation_paths=[stack_path.parent])
    seeds_by_name = dict(read_single_class_seeds(stack_path.parent, images))
    assert list(seeds_by_name) == PAGE_NAMES
    assert np.array_equal(np.array(list(seeds_by_name.values())) == FOREGROUND, masks)
