"""Tests of crowd regions in panoptic quality."""

import numpy as np
import pytest

from cosegment.tasks.metrics.panoptic import ConfusionAccumulator


@pytest.mark.parametrize(("crowd_class", "false_positive_count"), [(1, 1), (2, 3)])
def test_panoptic_quality_ignores_predictions_in_crowd_of_their_class(crowd_class, false_positive_count):
    ground_truth = np.array([[1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 0, 0]])
    predicted = np.array([[1, 1, 1, 0, 2, 2, 2, 2, 3, 3, 4, 4, 4]])
    true_classes = np.array([0, 1, crowd_class])[ground_truth]
    accumulator = ConfusionAccumulator()
    accumulator.add_instance_maps(
        (true_classes, ground_truth), (1 * (predicted > 0), predicted), ground_truth >= 0, crowd_ids={2}
    )
    expected = 100 * 0.75 / (1 + false_positive_count / 2)
    assert accumulator.compute_panoptic_quality()[1, 1] == pytest.approx(expected)
