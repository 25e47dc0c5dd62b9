import numpy as np
from scipy.special import expit, logit

from cosegment.tasks.numerics.arrays import add_log_odds, to_float32


def test_add_log_odds_shifts_logits_and_preserves_zero_and_one():
    rng = np.random.default_rng(0)
    probabilities = np.r_[0, 1, rng.random(500)].astype(np.float32)
    log_odds = rng.uniform(-25, 25, probabilities.shape).astype(np.float32)
    actual = add_log_odds(probabilities, log_odds)
    assert np.allclose(actual, expit(logit(probabilities.astype(float)) + log_odds), atol=1e-6)
    assert actual[:2].tolist() == [0, 1]


def test_to_float32_matches_numpy_for_every_finite_float16():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    assert to_float32(values).tobytes() == values.astype(np.float32).tobytes()
