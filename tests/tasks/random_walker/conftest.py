import cv2
import numpy as np
import pytest

from cosegment.tasks.random_walker.problem import HistogramBins, RandomWalkerProblem, compute_edge_weights


@pytest.fixture
def create_random_problem():
    """A factory of problems on a smooth random image, with two seeds per label and two bin maps."""

    def create_problem(seed, shape=(9, 11), confidence=0.05):
        rng = np.random.default_rng(seed)
        image = cv2.resize(rng.integers(0, 256, (4, 4, 3), np.uint8), shape[::-1])
        image = cv2.add(image, rng.integers(0, 20, image.shape, np.uint8))
        seeds = np.zeros(shape, np.uint8)
        seeds.flat[rng.choice(seeds.size, 4, replace=False)] = [1, 1, 2, 2]
        bins = HistogramBins(image[..., 0] // 64, 4), HistogramBins(rng.integers(0, 3, shape), 3)
        prior = (image[..., 1] > 140).astype(np.float32)
        return RandomWalkerProblem(
            compute_edge_weights(image), prior, confidence * rng.random(shape), seeds, bins
        )

    return create_problem
