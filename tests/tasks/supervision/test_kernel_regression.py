from types import SimpleNamespace

import numpy as np

from cosegment.tasks.features.codebook import compute_diversity
from cosegment.tasks.supervision.kernel_regression import RegionSamples, fit_kernel_regressor


def test_kernel_regressor_with_mask_overrides_unsupervised_scores():
    categories = np.repeat([0, 1, 2], 10)  # Background, horse and rider.
    features = np.eye(3, dtype=np.float32)[categories]
    color = np.zeros((30, 3), np.float32)
    samples = RegionSamples(features, color, (categories > 0).astype(np.float32))
    regressor = fit_kernel_regressor({0: (categories == 2).astype(np.float32)}, lambda _: samples, True, 1)
    np.testing.assert_allclose(regressor.predict(samples), categories == 2, atol=0.1)


def test_compute_diversity_identical_descriptors_give_zero():
    def create_spaces(descriptors):
        return [SimpleNamespace(descriptor=descriptor) for descriptor in descriptors]

    assert compute_diversity(create_spaces(np.eye(5))) == 1
    assert (
        compute_diversity(create_spaces(np.full((5, 4), 0.5)))
        == compute_diversity(create_spaces(np.eye(1)))
        == 0
    )
