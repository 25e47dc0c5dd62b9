import numpy as np
import pytest
from scipy.ndimage import map_coordinates
from skimage.draw import disk
from skimage.measure import label

from cosegment.core.settings import RandomWalkerSettings
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.metrics.binary import compute_iou
from cosegment.tasks.pixel_classifier.classifier import fit_pixel_classifier, interpolate_grid
from cosegment.tasks.pixel_classifier.cross_validation import (
    HeldOutTile,
    average_candidates,
    compute_class_iou,
    count_matches,
    count_overlaps,
    cross_validate,
)
from cosegment.tasks.pixel_classifier.sampling import UNKNOWN, AnnotatedTile, sample_pixels
from cosegment.tasks.pixel_classifier.segmentation import (
    FusionParameters,
    MapEvidence,
    PixelPrediction,
    label_instances,
)
from cosegment.tasks.pixel_classifier.tiling import Tile, WorkingScale

SHAPE = (64, 64)
SCALE = WorkingScale(factor=1.0, tile_size=320, thickness=6.0)


def create_tile(seed):
    """Return bright disks, whose class only the tokens reveal: 1 in the left half, 2 in the right."""
    rng = np.random.default_rng(seed)
    class_indices = np.zeros(SHAPE, np.uint8)
    for class_index, column in (1, 14), (2, 50):
        class_indices[disk((rng.integers(10, 54), column), 7)] = class_index
    rgb = (60 + 100 * (class_indices > 0)[..., None] + rng.normal(0, 5, (*SHAPE, 3))).astype(np.uint8)
    tokens = rng.normal(0, 0.1, (8, 8, 16))
    tokens[:, :4, 0] += 1
    tokens[:, 4:, 1] += 1
    feature_map = FeatureMap.from_features(tokens, np.ones(1))
    instance_map = label(class_indices).astype(np.uint16)
    return AnnotatedTile(Tile(0, 0, SHAPE, SHAPE), rgb, feature_map, class_indices, instance_map)


def create_held_out_tile(seed, classifier_shift, map_shift):
    """Return a tile whose two predictions are its annotation, shifted by some rows."""
    annotated = create_tile(seed)
    classified, mapped = (
        np.roll(annotated.class_indices, shift, 0) for shift in (classifier_shift, map_shift)
    )
    logits = np.array([5 * (classified == index) for index in range(4)], np.float32)
    evidence = MapEvidence((mapped > 0).astype(np.float32), np.maximum(mapped, 1))
    return HeldOutTile(seed, annotated, logits, evidence, mapped, label(mapped))


def test_interpolate_grid_random_positions_match_scipy():
    rng = np.random.default_rng(0)
    grid, positions = rng.random((5, 7, 96), np.float32), rng.random((50, 2), np.float32)
    coordinates = (positions * (5, 7) - 0.5).T
    expected = [
        map_coordinates(plane, coordinates, order=1, mode="nearest") for plane in grid.transpose(2, 0, 1)
    ]
    np.testing.assert_allclose(interpolate_grid(grid, positions).T, expected, atol=0.03)


def test_fit_pixel_classifier_new_image_uses_both_tokens_and_filters():
    classifier = fit_pixel_classifier(
        [sample_pixels(create_tile(seed), SHAPE, 3000) for seed in range(3)], 2, SCALE
    )
    tile = create_tile(9)
    predicted = classifier.predict_logits(tile.rgb, tile.feature_map)[:-1].argmax(axis=0)
    for class_index in 1, 2:
        assert compute_iou(predicted == class_index, tile.class_indices == class_index) > 85


def test_sample_pixels_unknown_pixels_are_never_drawn():
    tile = create_tile(0)
    tile.class_indices[:, 32:] = UNKNOWN
    samples = sample_pixels(tile, SHAPE, 1000)
    assert set(samples.class_indices) == {0, 1} and samples.positions[:, 1].max() < 0.52


@pytest.mark.parametrize(("classifier_shift", "map_shift", "is_used"), [(0, 5, True), (5, 0, False)])
def test_cross_validate_large_objects_chooses_the_better_source(classifier_shift, map_shift, is_used):
    tiles = [create_held_out_tile(seed, classifier_shift, map_shift) for seed in range(3)]
    result = cross_validate(tiles, 2, WorkingScale.for_working_image(6.0), RandomWalkerSettings(), False)
    assert (result.fusion is not None) == is_used
    assert result.class_iou.min() > 0.95


@pytest.mark.parametrize(("classifier_shift", "map_shift"), [(0, 5), (5, 0)])
def test_cross_validate_small_objects_weights_the_better_source(classifier_shift, map_shift):
    tiles = [create_held_out_tile(seed, classifier_shift, map_shift) for seed in range(3)]
    result = cross_validate(tiles, 2, SCALE, RandomWalkerSettings(), False)
    assert (result.fusion.map_weight > 0.5) == (map_shift == 0)
    assert result.class_iou.min() > 0.95


def test_average_candidates_images_disagree_stays_nearer_the_middle():
    agreed = average_candidates([0, 1], [[0.5, 0.5], [0.6, 0.6]])
    disputed = average_candidates([0, 1], [[0.5, 0.5], [0.2, 1.0]])
    assert agreed > 0.99 and 0.5 < disputed < 0.7


def test_compute_class_iou_unknown_pixels_and_missing_class_are_ignored():
    expected = np.array([1, 1, 0, 2, UNKNOWN], np.uint8)
    predicted = np.array([1, 0, 1, 2, 2], np.uint8)
    np.testing.assert_allclose(
        compute_class_iou(count_overlaps(predicted, expected, 3)[None]), [1 / 3, 1, np.nan]
    )


def test_count_matches_half_overlap_is_no_match():
    expected = np.array([1, 1, 1, 0, 2, 2, 0, 0])
    predicted = np.array([4, 4, 0, 0, 1, 0, 0, 2])
    assert count_matches(predicted, expected).tolist() == [1, 5]


def test_label_instances_weak_and_tiny_instances_are_removed():
    potentials, peak_logits = np.zeros((10, 30), np.uint8), np.zeros((10, 30), np.int8)
    potentials[2:6, 2:6] = potentials[2:6, 12:16] = potentials[2, 22] = 255
    peak_logits[3, 3], peak_logits[3, 13], peak_logits[2, 22] = 4, 30, 30
    prediction = PixelPrediction(potentials, potentials, np.ones_like(potentials), peak_logits)
    expected = np.zeros((10, 30), int)
    expected[2:6, 12:16] = 1
    np.testing.assert_array_equal(label_instances(prediction, FusionParameters(0, 0, min_peak=0.5)), expected)
