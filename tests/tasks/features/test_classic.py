import cv2
import numpy as np
import pytest
import skimage.data
from scipy.spatial.distance import cdist

from cosegment.core.settings import build_settings
from cosegment.tasks.features.classic import (
    build_classic_functional_space,
    build_classic_region_graph,
    compute_classic_features,
)
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.features.sift_gist import compute_dense_sift, compute_gist
from cosegment.tasks.features.visual_words import assign_visual_words, fit_visual_words
from cosegment.tasks.functional_maps.image_graph import build_image_graph
from cosegment.tasks.functional_maps.network import MapNetwork
from cosegment.tasks.functional_maps.normalized_cut import build_segmentation_cost, compute_unanchored_masks
from cosegment.tasks.supervision.seeds import compute_border_fractions


def extract_classic_features(rgb, preset="classic"):
    """Return an image's SIFT feature map, region graph, visual words and functional space."""
    settings = build_settings(preset, {})
    sift = FeatureMap.from_features(compute_dense_sift(rgb), compute_gist(rgb))
    regions = build_classic_region_graph(rgb, sift, settings.regions, settings.classic)
    words = fit_visual_words(sift.to_unit_features(), settings.codebook.words)
    return sift, regions, words, build_classic_functional_space(rgb, regions, sift, words, settings.classic)


def compute_region_fractions(mask, labels):
    return np.bincount(labels.ravel(), mask.ravel()) / np.bincount(labels.ravel())


def create_disk_scene(center):
    """Return an image of a red disk on a noisy green background, and the disk's mask."""
    disk = cv2.circle(np.zeros((90, 120), np.uint8), center, 24, 1, -1) > 0
    noise = np.random.default_rng(0).integers(0, 20, (90, 120, 3))
    return (np.where(disk[..., None], (190, 40, 40), (60, 140, 60)) + noise).astype(np.uint8), disk


def create_stripes():
    """Return an image with vertical stripes on the left and horizontal stripes on the right."""
    y, x = np.mgrid[:64, :128]
    return np.dstack([np.where(x < 64, x, y) // 4 % 2 * 150 + 50] * 3).astype(np.uint8)


def test_fit_visual_words_returns_deterministic_k_means_fixed_point():
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(6, 1, 16)) * 10 + rng.normal(size=(6, 50, 16))).reshape(-1, 16)
    words = fit_visual_words(points, 3)
    assignments = assign_visual_words(points, words)
    np.testing.assert_array_equal(assignments, cdist(points, words).argmin(1))
    np.testing.assert_allclose(words, [points[assignments == index].mean(0) for index in range(3)], atol=1e-4)
    np.testing.assert_array_equal(words, fit_visual_words(points, 3))


def test_fit_visual_words_with_duplicate_descriptors_returns_distinct_words():
    points = np.r_[np.zeros((500, 4)), np.eye(4)]
    assert len(np.unique(fit_visual_words(points, 5), axis=0)) == 5


def test_sift_words_distinguish_textures_of_equal_color():
    descriptors = compute_dense_sift(create_stripes())
    words = assign_visual_words(descriptors, fit_visual_words(descriptors, 20))
    assert descriptors.shape == (16, 32, 128)
    assert not set(words[:, :12].ravel()) & set(words[:, -12:].ravel())


def test_dense_sift_is_invariant_to_brightness():
    np.testing.assert_allclose(
        compute_dense_sift(create_stripes()), compute_dense_sift(create_stripes() + 40), atol=1e-3
    )


def test_gist_of_crop_is_closer_than_gist_of_other_scene():
    cat = skimage.data.chelsea()
    crop_distance, other_distance = cdist(
        [compute_gist(cat)], [compute_gist(cat[10:, 10:]), compute_gist(skimage.data.coffee())]
    )[0]
    assert crop_distance < other_distance / 2


def test_paper_probes_are_mean_color_and_two_histograms():
    rgb, disk = create_disk_scene((60, 45))
    sift, regions, words, space = extract_classic_features(rgb, "paper-maps")
    mean_colors, color_histograms, texture_histograms = compute_classic_features(
        rgb, regions.labels, sift, words
    )
    is_inside_disk = compute_region_fractions(disk, regions.labels) == 1
    assert space.probes.shape == (30, 367)
    np.testing.assert_allclose(mean_colors[is_inside_disk].mean(0) * 255, rgb[disk].mean(0), atol=1)
    np.testing.assert_allclose(color_histograms[is_inside_disk][:, [2 * 16, 3 * 16]].sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(texture_histograms.sum(1), 1, atol=1e-5)


@pytest.mark.parametrize(
    "center", [(60, 45), (35, 35), (60, 70)], ids=["centered", "off-center", "truncated"]
)
def test_classic_prior_segments_salient_object(center):
    rgb, disk = create_disk_scene(center)
    _, regions, _, space = extract_classic_features(rgb)
    predicted = space.prior[regions.labels] > 0.5
    assert (predicted & disk).sum() / (predicted | disk).sum() > 0.95


@pytest.mark.parametrize("preset", ["classic", "paper-maps"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (700, 3), (40, 40)])
def test_classic_features_of_blank_and_tiny_images_are_finite(shape, preset):
    _, regions, _, space = extract_classic_features(np.full((*shape, 3), 90, np.uint8), preset)
    for values in (regions.features, space.probes, space.prior, space.descriptor):
        assert np.isfinite(values).all()


def test_segmentation_cost_with_annotation_removes_edges_across_mask_boundary():
    _, regions, _, space = extract_classic_features(create_disk_scene((60, 45))[0], "paper-maps")
    is_foreground = np.arange(len(regions.area)) % 3 == 0
    weights = regions.adjacency.to_weight_matrix(len(is_foreground))
    weights = weights / weights.sum(1).mean() * (is_foreground[:, None] == is_foreground)
    expected = space.basis.vectors.T @ (np.diag(weights.sum(1)) - weights) @ space.basis.vectors
    np.testing.assert_allclose(build_segmentation_cost(space, is_foreground * 1.0), expected, atol=1e-4)


@pytest.mark.parametrize("annotated", [None, "disk", "background"])
def test_unanchored_masks_take_sign_from_annotation_or_border(annotated):
    rgb, disk = create_disk_scene((60, 45))
    _, regions, _, space = extract_classic_features(rgb, "paper-maps")
    expected = ~disk if annotated == "background" else disk
    annotated_fractions = {0: compute_region_fractions(expected, regions.labels)} if annotated else {}
    network = MapNetwork(build_image_graph(np.ones((2, 1)), 1), np.stack([np.eye(30)] * 2))
    masks = compute_unanchored_masks(
        network, [space] * 2, [compute_border_fractions(regions.labels)] * 2, annotated_fractions, 10
    )
    assert (masks[1][regions.labels] == expected).mean() > 0.99
