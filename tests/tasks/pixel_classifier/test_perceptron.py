import numpy as np
from scipy.optimize import approx_fprime
from scipy.special import log_expit, log_softmax

from cosegment.tasks.pixel_classifier.perceptron import compute_gradients, train_perceptron


def compute_outputs(layers, inputs):
    for layer in layers:
        outputs = np.c_[inputs, np.ones(len(inputs))] @ layer
        inputs = outputs.clip(0)
    return outputs


def test_compute_gradients_random_network_matches_finite_differences():
    rng = np.random.default_rng(0)
    layers = [rng.normal(size=shape) for shape in [(5, 6), (7, 6), (7, 4)]]
    inputs, class_indices, targets = rng.normal(size=(9, 4)), rng.integers(3, size=9), rng.random(9)
    targets[:3] = np.nan

    def compute_loss(values, index):
        changed = [values.reshape(layer.shape) if i == index else layer for i, layer in enumerate(layers)]
        outputs = compute_outputs(changed, inputs)
        classification = log_softmax(outputs[:, :-1], axis=1)[np.arange(9), class_indices]
        regression = targets * log_expit(outputs[:, -1]) + (1 - targets) * log_expit(-outputs[:, -1])
        return -(classification.sum() + np.nansum(regression)) / 9

    for index, gradient in enumerate(compute_gradients(layers, (inputs, class_indices, targets))):
        expected = approx_fprime(layers[index].ravel(), compute_loss, 1e-7, index)
        np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-4)


def test_train_perceptron_exclusive_or_is_learned():
    rng = np.random.default_rng(0)

    def draw_batch():
        inputs = rng.standard_normal((128, 2), np.float32)
        return inputs, (inputs.prod(axis=1) > 0).astype(int), np.full(128, np.nan, np.float32)

    layers = train_perceptron(draw_batch, 2, 2, 300, rng)
    inputs, expected, _ = draw_batch()
    assert np.mean(compute_outputs(layers, inputs)[:, :-1].argmax(axis=1) == expected) > 0.95
