import numpy as np
import pytest

from cosegment.tasks.functional_maps.kernel_herding import select_reference_images
from cosegment.tasks.numerics.arrays import normalize_l2


@pytest.mark.parametrize("seed", range(5))
def test_select_reference_images_samples_clusters_proportionally(seed):
    rng = np.random.default_rng(seed)
    cluster_sizes = np.array([400, 150, 20, 10, 10, 10])
    cluster_ids = rng.permutation(np.repeat(np.arange(len(cluster_sizes)), cluster_sizes))
    descriptors = normalize_l2(
        rng.normal(size=(len(cluster_sizes), 64))[cluster_ids] + rng.normal(0, 0.3, (len(cluster_ids), 64))
    )
    selected = select_reference_images(np.rint(127 * descriptors).astype(np.int8), 60)
    assert np.bincount(cluster_ids[selected]).tolist() == (cluster_sizes // 10).tolist()


def test_select_reference_images_with_identical_descriptors_selects_each_once():
    assert sorted(select_reference_images(np.zeros((5, 8), np.int8), 9)) == [0, 1, 2, 3, 4]
