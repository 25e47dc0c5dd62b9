import numpy as np

from cosegment.tasks.numerics.ridge import fit_ridge


def test_fit_ridge_matches_weighted_least_squares_on_annotated_regions():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3, 20, 5)).astype(np.float16)
    targets = rng.random((3, 20), np.float32)
    targets[rng.random((3, 20)) < 0.3] = np.nan
    weights = rng.uniform(1, 4, (3, 20))
    model = fit_ridge(zip(features, targets, weights, strict=True), 4)

    is_annotated = ~np.isnan(targets)
    sqrt_weights = np.sqrt(weights[is_annotated])
    design_matrix = np.r_[
        sqrt_weights[:, None] * np.c_[features[is_annotated], np.ones(is_annotated.sum())], 2 * np.eye(6)
    ]
    expected = np.linalg.lstsq(design_matrix, np.r_[sqrt_weights * targets[is_annotated], np.zeros(6)])[0]
    np.testing.assert_allclose(np.r_[model.coefficients, model.intercept], expected, atol=1e-5)
