"""A perceptron with two hidden layers, and its training by AdamW (Loshchilov and Hutter, 2019).

The outputs are one logit for each class, followed by the logit of a regression target between 0 and 1.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

HIDDEN_SIZE = 48  # Units in each hidden layer; more gain nothing from a few images.
WARMUP_STEP_COUNT = 20
LEARNING_RATE = 0.01  # At the end of the warm-up; it then falls linearly to 0.
WEIGHT_DECAY = 0.2
FIRST_MOMENT_DECAY = 0.9
SECOND_MOMENT_DECAY = 0.99

# Each layer is an array of shape (n_inputs + 1, n_outputs), whose last row is the bias.
type Layers = list[np.ndarray]
# Inputs (n, n_inputs), class indices (n,) and regression targets (n,). A NaN target is ignored.
type Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


def apply_layer(layer: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return the pre-activations of `layer` for `inputs` of shape (n, n_inputs)."""
    outputs = inputs @ layer[:-1]
    outputs += layer[-1]
    return outputs


def compute_gradients(layers: Layers, batch: Batch) -> Layers:
    """Differentiate the mean of the softmax cross-entropy plus the regression's binary cross-entropy."""
    inputs, class_indices, regression_targets = batch
    activations = [inputs]
    for layer in layers[:-1]:
        activations.append(np.maximum(apply_layer(layer, activations[-1]), 0))
    errors = apply_layer(layers[-1], activations[-1])

    exponentials = np.exp(errors[:, :-1] - errors[:, :-1].max(axis=1, keepdims=True))
    errors[:, :-1] = exponentials / exponentials.sum(axis=1, keepdims=True)
    errors[np.arange(len(inputs)), class_indices] -= 1
    errors[:, -1] = np.where(np.isnan(regression_targets), 0, expit(errors[:, -1]) - regression_targets)
    errors /= len(inputs)

    gradients = []
    for index in reversed(range(len(layers))):
        gradients.append(np.vstack([activations[index].T @ errors, errors.sum(axis=0)]))
        if index > 0:
            errors = (errors @ layers[index][:-1].T) * (activations[index] > 0)
    return gradients[::-1]


def train_perceptron(
    draw_batch: Callable[[], Batch],
    input_count: int,
    class_count: int,
    step_count: int,
    rng: np.random.Generator,
) -> Layers:
    """Train a perceptron on `step_count` batches.

    Parameters
    ----------
    draw_batch : callable
        Returns the next batch, with float32 inputs of about unit variance.
    input_count, class_count, step_count : int
        Number of inputs, of classes including the background, and of optimization steps.
    rng : Generator
        Source of the initial weights.
    """
    layers = []
    for inputs, outputs in (
        (input_count, HIDDEN_SIZE),
        (HIDDEN_SIZE, HIDDEN_SIZE),
        (HIDDEN_SIZE, class_count + 1),
    ):
        layer = rng.standard_normal((inputs + 1, outputs), np.float32) / inputs**0.5
        layer[-1] = 0
        layers.append(layer)
    first_moments = [np.zeros_like(layer) for layer in layers]
    second_moments = [np.zeros_like(layer) for layer in layers]

    for step in range(1, step_count + 1):
        rate = LEARNING_RATE * min(step / WARMUP_STEP_COUNT, 1 - step / step_count)
        unbiased_rate = rate * (1 - SECOND_MOMENT_DECAY**step) ** 0.5 / (1 - FIRST_MOMENT_DECAY**step)
        gradients = compute_gradients(layers, draw_batch())
        for layer, gradient, first, second in zip(
            layers, gradients, first_moments, second_moments, strict=True
        ):
            first += (1 - FIRST_MOMENT_DECAY) * (gradient - first)
            second += (1 - SECOND_MOMENT_DECAY) * (gradient**2 - second)
            layer *= 1 - rate * WEIGHT_DECAY
            layer -= unbiased_rate * first / (np.sqrt(second) + 1e-8)
    return layers
