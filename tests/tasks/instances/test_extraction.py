from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cosegment.tasks.instances.extraction import extract_instances, label_components, remove_small_components
from cosegment.tasks.instances.watershed import fit_merge_weights, split_mask
from cosegment.tasks.metrics.panoptic import ConfusionAccumulator
from cosegment.tasks.model.clustering import is_mixed_set
from cosegment.tasks.numerics.arrays import normalize_l2, resize_nearest
from cosegment.tasks.supervision.annotations import AnnotatedImage, InstanceAnnotation

SHAPE = 90, 160
ROWS, COLUMNS = np.ogrid[: SHAPE[0], : SHAPE[1]]


def draw_disk(x, radius=20, y=45):
    return np.hypot(ROWS - y, COLUMNS - x) < radius


def run_extraction(mask, predicted_classes=None, annotation=None):
    predicted_classes = np.ones(SHAPE, np.uint8) if predicted_classes is None else predicted_classes
    return extract_instances(
        mask, predicted_classes, np.ones(predicted_classes.shape), annotation, split_mask
    )


def test_split_mask_touching_disks_are_separated():
    instance_map = split_mask(draw_disk(40) | draw_disk(78) | draw_disk(116))
    assert instance_map.max() == 3
    assert all(len(np.unique(instance_map[draw_disk(x, 17)])) == 1 for x in (40, 78, 116))


def test_extract_instances_joins_occluded_fragments_but_not_neighbor():
    body = np.hypot((ROWS - 45) / 25, (COLUMNS - 55) / 50) < 1
    mask = body & (abs(COLUMNS - 80) > 1) | draw_disk(135)
    instance_map = run_extraction(mask).instance_map
    assert (instance_map[45, 40], instance_map[45, 95], instance_map[45, 135]) == (1, 1, 2)


def test_extract_instances_small_component_is_removed():
    mask = draw_disk(50) | draw_disk(140, 2, 10)
    instances = run_extraction(mask)
    assert instances.class_ids.tolist() == [0, 1]
    assert np.array_equal(remove_small_components(mask, instances), draw_disk(50))


def test_fit_merge_weights_reproduces_annotated_splitting():
    def draw_disk_pair(x):
        return draw_disk(x) | draw_disk(x + 38)

    def create_annotations(instances):
        annotation = InstanceAnnotation((instances > 0).view(np.uint8), instances.astype(np.uint16))
        return [AnnotatedImage(i, None, "mask", SimpleNamespace(load=lambda: annotation)) for i in range(3)]

    assert (
        split_mask(draw_disk_pair(60), fit_merge_weights(create_annotations(1 * draw_disk_pair(40)), 1)).max()
        == 1
    )
    assert (
        split_mask(
            draw_disk_pair(60),
            fit_merge_weights(create_annotations(np.maximum(draw_disk(40), 2 * draw_disk(78))), 1),
        ).max()
        == 2
    )


@settings(max_examples=60, deadline=None)
@given(
    arrays(np.uint8, (2, 5, 6), elements=st.integers(0, 3)),
    st.integers(1, 9),
    st.sampled_from([3, 12]),
    st.booleans(),
)
def test_extract_instances_preserves_annotation_at_any_scale(images, scale, working_size, has_instance_map):
    class_map, instance_map = images.repeat(scale, 1).repeat(scale, 2)
    annotated_map = (
        (class_map > 0) * (instance_map + 4 * class_map).astype(np.uint16) if has_instance_map else None
    )
    predicted = run_extraction(
        class_map > 0,
        np.ones((working_size, working_size), np.uint8),
        InstanceAnnotation(class_map, annotated_map),
    ).restrict_to_mask(class_map > 0)
    assert np.array_equal(predicted.to_class_map(), class_map)
    assert annotated_map is None or np.array_equal(predicted.instance_map, annotated_map)


@settings(max_examples=60, deadline=None)
@given(
    arrays(np.uint8, (2, 5, 6), elements=st.integers(0, 2)), st.integers(1, 9), st.sampled_from([1, 4, 30])
)
def test_extract_instances_assigns_every_mask_pixel(images, scale, working_size):
    mask = images[0].repeat(scale, 0).repeat(scale, 1) > 0
    instances = run_extraction(mask, resize_nearest(1 + images[1], (working_size, working_size)))
    mask = remove_small_components(mask, instances)
    resized = instances.restrict_to_mask(mask)
    assert np.array_equal(resized.to_class_map() > 0, mask)
    assert np.array_equal(resized.class_ids, instances.class_ids)


def test_panoptic_quality_counts_matches_and_misses_but_ignores_void():
    ground_truth = np.array([[1, 1, 1, 1, 2, 2, 0, 0]])
    predicted = np.array([[1, 1, 1, 0, 0, 0, 2, 3]])
    accumulator = ConfusionAccumulator()
    accumulator.add_instance_maps(
        (1 * (ground_truth > 0), ground_truth), (1 * (predicted > 0), predicted), np.arange(8)[None] < 7
    )
    assert accumulator.compute_panoptic_quality()[1, 1] == pytest.approx(100 * 0.75 / (1 + 0.5 + 0.5))


@pytest.mark.parametrize(
    ("categories", "expected"),
    [("aaaaaaaa", False), ("aaaaaaab", False), ("aaaabbbb", True), ("abcdefgh", True)],
)
def test_is_mixed_set_is_true_without_majority_class(categories, expected):
    noise = np.random.default_rng(0).normal(0, 0.05, (8, 128))
    assert is_mixed_set(normalize_l2(np.eye(128)[list(map(ord, categories))] + noise)) == expected


def test_extract_instances_many_small_components_are_kept():
    mask = np.zeros((200, 300), bool)
    mask[:50, :100] = True
    sparse_mask = mask.copy()
    sparse_mask[100:103, 100:103] = True
    for row, column in np.ndindex(13, 30):
        mask[60 + 10 * row :, 10 * column :][:3, :3] = True
    for pixels, expected_count in (sparse_mask, 1), (mask, 1 + 13 * 30):
        predicted = extract_instances(
            pixels, np.ones(mask.shape, np.uint8), np.ones(mask.shape), None, label_components
        )
        assert predicted.instance_map.max() == expected_count
