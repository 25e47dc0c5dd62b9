import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

from cosegment.tasks.model.class_assignment import MAX_CLASSES_PER_BATCH, SOFTMAX_TEMPERATURE
from cosegment.tasks.model.pixel_predictions import classify_pixels

IMAGE = np.zeros((256, 256, 3), np.uint8)
REGION_LABELS = np.kron(np.arange(256).reshape(16, 16), np.ones((16, 16), int))


def create_predictions(class_count):
    """Return predictions in which region r has the highest score for class 1 + r % class_count."""
    scores = np.random.default_rng(0).uniform(0, 0.5, (256, 1 + class_count)).astype(np.float32)
    scores[np.arange(256), 1 + np.arange(256) % class_count] = 1
    return SimpleNamespace(class_scorer=None, class_scores=[scores], class_ids=range(1, 1 + class_count))


def classify_image(predictions):
    return classify_pixels(IMAGE, predictions, 0, REGION_LABELS, None, lambda _, priors: list(priors))


@pytest.mark.parametrize("class_count", [2, MAX_CLASSES_PER_BATCH + 1, 40])
def test_classify_pixels_in_batches_equals_softmax_over_all_classes(class_count):
    predictions = create_predictions(class_count)
    class_map, confidence = classify_image(predictions)
    expected = softmax(predictions.class_scores[0][:, 1:] / SOFTMAX_TEMPERATURE, axis=1)[REGION_LABELS]
    np.testing.assert_array_equal(class_map, 1 + expected.argmax(axis=2))
    np.testing.assert_allclose(confidence, expected.max(axis=2), rtol=1e-5)


def test_classify_pixels_memory_does_not_grow_with_class_count():
    def measure_peak_bytes(class_count):
        predictions = create_predictions(class_count)
        tracemalloc.start()
        try:
            classify_image(predictions)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(254) < 1.2 * measure_peak_bytes(4 * MAX_CLASSES_PER_BATCH)
