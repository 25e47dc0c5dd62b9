from types import SimpleNamespace

import numpy as np
import pytest

from cosegment.tasks.features.regions import RegionAdjacency

REGION_SIZE = 8  # Width and height of a region, in pixels.


@pytest.fixture
def create_region_row():
    def create_regions(categories):
        """Return a row of square regions, one per letter. Equal letters have equal features."""
        category_ids = np.array([ord(letter) - ord("a") for letter in categories])
        region_count = len(categories)
        pairs = np.array([np.arange(region_count - 1), np.arange(1, region_count)])
        affinity = np.where(category_ids[1:] == category_ids[:-1], 1, 0.01)
        return SimpleNamespace(
            labels=np.tile(np.arange(region_count).repeat(REGION_SIZE), (REGION_SIZE, 1)),
            features=np.eye(4, dtype=np.float16)[category_ids],
            color=np.zeros((region_count, 3)),
            area=np.full(region_count, 1 / region_count, np.float32),
            adjacency=RegionAdjacency(pairs, np.ones(region_count - 1), affinity),
        )

    return create_regions
