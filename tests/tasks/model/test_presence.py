from types import SimpleNamespace

import numpy as np
import pytest

from cosegment.tasks.model.presence import PresenceClassifier, fit_presence_classifier

NO_DESCRIPTORS = np.zeros((0, 4), np.float32)


def compute_scores(similarities):
    classifier = PresenceClassifier(NO_DESCRIPTORS, NO_DESCRIPTORS, NO_DESCRIPTORS, False)
    return classifier.calibrate(similarities).score_similarities(similarities, adjust_for_outlier_rate=True)


def sample_similarities(inlier_count, outlier_count):
    rng = np.random.default_rng(0)
    return np.r_[
        rng.normal((0.6, 0.4), 0.04, (inlier_count, 2)), rng.normal((0.25, 0.05), 0.04, (outlier_count, 2))
    ]


def test_presence_rejects_any_number_of_outliers():
    for outlier_count in 0, 1, 8:
        is_present = compute_scores(sample_similarities(30, outlier_count)) > 0
        assert is_present.tolist() == [True] * 30 + [False] * outlier_count


def test_presence_accepts_good_match_among_identical_objects():
    assert (compute_scores(np.array([(0.95, 0.9)] * 9 + [(0.6, 0.05)])) > 0).all()


def test_presence_accepts_all_images_of_small_set():
    assert (compute_scores(sample_similarities(2, 1)) > 0).all()


def test_presence_atypical_annotation_rejects_other_image_only_if_mask(create_region_row):
    images = [create_region_row("aac"), create_region_row("bbc")]
    atypical_prototype = np.eye(4, dtype=np.float32)[[1]]
    for has_masks, expected in (False, [True, True]), (True, [False, True]):
        classifier = PresenceClassifier(NO_DESCRIPTORS, NO_DESCRIPTORS, atypical_prototype, has_masks)
        similarities = np.array([classifier.compute_similarities(image) for image in images])
        scores = classifier.score_similarities(similarities, adjust_for_outlier_rate=True)
        assert (scores > 0).tolist() == expected


def predict_presence(*groups):
    """Classify one-region images. A group is (size, intra-group cosine, inter-group cosine)."""
    image_count = sum(group_size for group_size, _, _ in groups)
    rows = [(group_index, *group[1:]) for group_index, group in enumerate(groups) for _ in range(group[0])]
    features = np.zeros((image_count, 1 + len(groups) + image_count), np.float32)
    for index, (group_index, within_cosine, between_cosine) in enumerate(rows):
        features[index, [0, 1 + group_index, index - image_count]] = np.sqrt(
            [between_cosine, within_cosine - between_cosine, 1 - within_cosine]
        )
    images = [SimpleNamespace(features=feature[None], descriptor=feature) for feature in features]
    lazy_regions = [SimpleNamespace(load=lambda image=image: image) for image in images]
    return (fit_presence_classifier(lazy_regions, features, features, (), False)[1] > 0).tolist()


@pytest.mark.parametrize("duplicate_count", [1, 10, 14, 40])
def test_presence_near_duplicates_do_not_reject_other_images(duplicate_count):
    is_present = predict_presence((10, 0.5, 0.5), (duplicate_count, 0.97, 0.5), (1, 0, 0))
    assert is_present == [True] * (10 + duplicate_count) + [False]


@pytest.mark.parametrize("outlier_count", [1, 6])
def test_presence_rejects_outliers_among_near_duplicates(outlier_count):
    is_present = predict_presence((20, 0.97, 0.2), (outlier_count, 0.2, 0.2))
    assert is_present == [True] * 20 + [False] * outlier_count
