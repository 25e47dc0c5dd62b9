import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt, gaussian_filter
from skimage.draw import disk
from skimage.measure import label
from skimage.morphology import h_maxima

from cosegment.tasks.pixel_classifier.separation import compute_normalized_depth, separate_instances
from cosegment.tasks.pixel_classifier.thresholding import split_by_watershed, threshold_small_objects


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("min_prominence", [3, 20])
def test_separate_instances_random_relief_has_one_instance_for_each_h_maximum(seed, min_prominence):
    relief = np.random.default_rng(seed).permutation(256).astype(np.uint8).reshape(16, 16)  # Without ties.
    instance_map = separate_instances(np.ones_like(relief), relief, min_prominence)
    peak_ids = instance_map[h_maxima(relief, min_prominence) > 0]
    assert sorted(peak_ids) == list(range(1, instance_map.max() + 1))


def test_separate_instances_maximum_prominence_gives_components_of_each_class():
    rng = np.random.default_rng(0)
    class_map = gaussian_filter(rng.normal(size=(3, 60, 60)), (0, 2, 2)).argmax(axis=0).astype(np.uint8)
    instance_map = separate_instances(class_map, rng.integers(0, 256, (60, 60), np.uint8), 256)
    expected = label(class_map, connectivity=2)
    pairs = np.unique([instance_map.ravel(), expected.ravel()], axis=1)
    assert pairs.shape[1] == expected.max() + 1 == instance_map.max() + 1


def test_compute_normalized_depth_touching_instances_match_scipy():
    instance_map = np.zeros((40, 60), np.uint16)
    instance_map[disk((20, 18), 14)] = 1
    instance_map[disk((20, 36), 8)] = 3
    distances = [distance_transform_edt(instance_map == instance_id) for instance_id in (1, 3)]
    expected = sum(distance / distance.max() for distance in distances)
    np.testing.assert_allclose(compute_normalized_depth(instance_map), expected, atol=0.03)


def test_split_by_watershed_overlapping_disks_are_two_instances():
    mask = np.zeros((40, 60), bool)
    mask[disk((20, 20), 10)] = mask[disk((20, 37), 10)] = True
    instance_map = split_by_watershed(mask)
    assert np.unique(instance_map[:, :27]).size == np.unique(instance_map[:, 30:]).size == 2
    assert instance_map.max() == 2


@pytest.mark.parametrize(("background", "foreground"), [(20, 120), (230, 90)])
def test_threshold_small_objects_either_polarity_finds_them(background, foreground):
    expected = np.zeros((200, 200), bool)
    for offset in range(20, 200, 30):
        expected[disk((offset, offset), 8)] = True
    mask = threshold_small_objects(
        np.dstack([np.where(expected, foreground, background)] * 3).astype(np.uint8)
    )
    assert (mask & expected).sum() / (mask | expected).sum() > 0.9


@pytest.mark.parametrize("content", ["flat", "noise", "one object"])
def test_threshold_small_objects_other_content_gives_none(content):
    rgb = np.full((200, 200, 3), 50, np.uint8)
    if content == "noise":
        rgb = np.random.default_rng(0).integers(0, 256, rgb.shape, np.uint8)
    elif content == "one object":
        rgb[disk((100, 100), 15)] = 200
    assert threshold_small_objects(rgb) is None
