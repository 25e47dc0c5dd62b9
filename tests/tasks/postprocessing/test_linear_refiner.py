from types import SimpleNamespace

import numpy as np
import pytest

from cosegment.tasks.postprocessing.linear_refiner import fit_linear_refiner, fit_supervised_refiner


def test_linear_refiner_error_in_one_image_is_corrected(create_region_row):
    regions = create_region_row("aabbcccc")
    expected = np.float32([1, 1, 0, 0, 0, 0, 0, 0])
    scores = [expected] * 5 + [np.float32([1, 0, 1, 1, 0, 0, 0, 0])]
    images = [SimpleNamespace(load=lambda: regions)] * 6
    assert np.array_equal(
        fit_linear_refiner(scores, images, 1).refine_scores(regions, scores[5]) > 0.5, expected
    )


@pytest.mark.parametrize(("part_score", "annotated_score"), [(0.3, 1), (0.58, 0), (0.1, 1)])
def test_supervised_refiner_one_annotation_corrects_part_in_all_images(
    create_region_row, part_score, annotated_score
):
    regions = create_region_row("aabbcccc")
    image_count = 30
    predicted, annotated = (
        np.float32([1, 1, value, value, 0, 0, 0, 0]) for value in (part_score, annotated_score)
    )
    images = [SimpleNamespace(load=lambda: regions)] * image_count
    scores = [annotated] + [predicted] * (image_count - 1)
    unsupervised_refiner = fit_linear_refiner(scores, images, 1)
    supervised_refiner = fit_supervised_refiner(scores, images, 1, [0], [predicted] * image_count)
    assert np.array_equal(unsupervised_refiner.linear_model.predict(regions.features) > 0.5, predicted > 0.5)
    assert np.array_equal(supervised_refiner.refine_scores(regions, predicted) > 0.5, annotated)
