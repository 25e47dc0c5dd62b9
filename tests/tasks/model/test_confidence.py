import numpy as np

from cosegment.tasks.functional_maps.image_graph import build_image_graph
from cosegment.tasks.model.confidence import (
    compute_image_confidence,
    compute_mask_confidence,
    compute_stability,
    rank_images_for_annotation,
)
from cosegment.tasks.numerics.arrays import normalize_l2


def test_stability_scores_near_threshold_lower_it():
    area = np.full(4, 0.25)
    assert compute_stability([np.array([0, 0, 1, 1])], area) > 0.99
    assert np.isclose(compute_stability([np.array([0, 0.45, 0.55, 1])], area), 1 / 3)


def test_stability_disagreeing_scores_lower_it():
    assert np.isclose(compute_stability([np.array([0, 0, 1, 1]), np.array([0, 0, 0, 1])], np.ones(4)), 0.5)


def test_mask_confidence_combines_image_confidence_and_pixel_stability():
    sharp = np.array([0, 0, 1, 1])
    blurred = np.array([0, 0.4, 0.6, 1])
    assert compute_mask_confidence(1, True, sharp) == 1
    assert np.isclose(compute_mask_confidence(1, True, blurred), 1 / 3)
    assert compute_mask_confidence(0.25, True, sharp) == 0.5
    assert compute_mask_confidence(1, True, np.zeros(4)) == 0


def test_mask_confidence_absent_object_is_low_for_any_potentials():
    max_confidence = compute_image_confidence(np.ones(1), np.array([-9.0]), np.array([False]))[0]
    assert compute_mask_confidence(max_confidence, False, np.array([0, 0, 1, 1])) == 0.25


def test_rank_images_covers_each_cluster_before_repeating_one():
    cluster_labels = np.repeat([0, 1, 2], [8, 5, 3])
    descriptors = normalize_l2(np.eye(8)[cluster_labels] + np.random.default_rng(0).normal(0, 0.05, (16, 8)))
    graph = build_image_graph(descriptors, 6)
    confidence = np.full(16, 0.6)
    order = rank_images_for_annotation(graph, descriptors, confidence, [])
    assert sorted(order) == list(range(16)) and cluster_labels[order[:3]].tolist() == [0, 1, 2]
    assert cluster_labels[rank_images_for_annotation(graph, descriptors, confidence, [2])[:3]].tolist() == [
        0,
        1,
        2,
    ]
