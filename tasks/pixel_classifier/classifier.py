"""The pixel classifier: a perceptron on the backbone's tokens and on filter responses."""

from collections.abc import Sequence

import cv2
import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.numerics.arrays import EPSILON, sample_indices, to_float32
from cosegment.tasks.pixel_classifier.filters import compute_filter_responses
from cosegment.tasks.pixel_classifier.perceptron import Batch, apply_layer, train_perceptron
from cosegment.tasks.pixel_classifier.sampling import PixelSamples
from cosegment.tasks.pixel_classifier.tiling import WorkingScale

TOKEN_COMPONENT_COUNT = 96  # Principal components of the tokens that the perceptron sees.
PCA_SAMPLE_COUNT = 4000
MIN_RESPONSE_SCALE = 0.05  # Added to each response's standard deviation; the chroma of gray images has none.
BATCH_SIZE = 512
SMALL_OBJECT_STEP_COUNT = 600
LARGE_OBJECT_STEP_COUNT = 300  # The tokens almost separate large objects linearly, which is quick to learn.
# A few images are easy to memorize. Noise and dropout make the perceptron use both kinds of input.
RESPONSE_NOISE = 0.2  # Standard deviations.
TOKEN_NOISE = 1.0  # Standard deviations.
DROPOUT_COUNT = BATCH_SIZE // 4  # Examples of a batch without tokens; as many have no filter responses.
NOISE_POOL_SIZE = 8192  # Rows of noise that batches reuse; drawing new ones takes longer than a step.
PIXELS_PER_CHUNK = 2048  # The activations of this many pixels stay in the processor's cache.


@stored_type("PixelClassifier")
class PixelClassifier:
    """A trained perceptron, with the normalization of its inputs folded into the first layer.

    Attributes
    ----------
    token_layer : ndarray of shape (n_channels + 1, n_hidden)
        The first layer's weights for a token. In each layer, the last row is the bias.
    filter_weights : ndarray of shape (n_filters, n_hidden)
        The first layer's weights for the filter responses.
    hidden_layer : ndarray of shape (n_hidden + 1, n_hidden)
    output_layer : ndarray of shape (n_hidden + 1, n_classes + 2)
    """

    token_layer: np.ndarray = stored_as("token_layer")
    filter_weights: np.ndarray = stored_as("filter_weights")
    hidden_layer: np.ndarray = stored_as("hidden_layer")
    output_layer: np.ndarray = stored_as("output_layer")

    def predict_logits(self, rgb: np.ndarray, feature_map: FeatureMap) -> np.ndarray:
        """Classify each pixel of `rgb`, whose tokens are `feature_map`.

        Returns
        -------
        ndarray of shape (n_classes + 2, H, W), float32
            Logits of the background, of each class, and of the normalized depth within an instance.
        """
        height, width = rgb.shape[:2]
        responses = compute_filter_responses(rgb).reshape(-1, height * width)
        # The first layer is linear, so it can precede the interpolation of the tokens.
        token_terms = apply_layer(self.token_layer, feature_map.to_unit_features())
        token_terms = cv2.resize(token_terms, (width, height)).reshape(height * width, -1)
        logits = np.empty((self.output_layer.shape[1], height * width), np.float32)
        for start in range(0, height * width, PIXELS_PER_CHUNK):
            chunk = slice(start, start + PIXELS_PER_CHUNK)
            hidden = np.maximum(token_terms[chunk] + responses[:, chunk].T @ self.filter_weights, 0)
            hidden = np.maximum(apply_layer(self.hidden_layer, hidden), 0)
            logits[:, chunk] = apply_layer(self.output_layer, hidden).T
        return logits.reshape(-1, height, width)


def fit_pixel_classifier(
    samples: Sequence[PixelSamples], class_count: int, scale: WorkingScale
) -> PixelClassifier:
    """Train a classifier. The result depends only on the arguments.

    Parameters
    ----------
    samples : sequence of PixelSamples
        Examples from each annotated tile. None may be empty.
    class_count : int
        Number of foreground classes.
    scale : WorkingScale
        Decides the length of the training.
    """
    token_mean, projection = _fit_token_projection(samples)
    components = np.concatenate(
        [
            interpolate_grid((tile.feature_map.to_unit_features() - token_mean) @ projection, tile.positions)
            for tile in samples
        ]
    )
    responses = np.concatenate([to_float32(tile.responses) for tile in samples])
    response_mean = responses.mean(axis=0)
    response_scale = responses.std(axis=0) + MIN_RESPONSE_SCALE
    inputs = np.hstack([(responses - response_mean) / response_scale, components])
    class_indices = np.concatenate([tile.class_indices for tile in samples])
    depths = np.concatenate([tile.depths for tile in samples])

    rng = np.random.default_rng(0)
    filter_count = responses.shape[1]
    noise = rng.standard_normal((NOISE_POOL_SIZE + BATCH_SIZE, inputs.shape[1]), np.float32)
    noise[:, :filter_count] *= RESPONSE_NOISE
    noise[:, filter_count:] *= TOKEN_NOISE

    def draw_batch() -> Batch:
        indices = rng.integers(len(inputs), size=BATCH_SIZE)
        offset = rng.integers(NOISE_POOL_SIZE)
        batch = inputs.take(indices, axis=0)
        batch += noise[offset : offset + BATCH_SIZE]
        batch[:DROPOUT_COUNT, filter_count:] = 0
        batch[-DROPOUT_COUNT:, :filter_count] = 0
        return batch, class_indices[indices], depths[indices]

    step_count = SMALL_OBJECT_STEP_COUNT if scale.has_small_objects else LARGE_OBJECT_STEP_COUNT
    first_layer, hidden_layer, output_layer = train_perceptron(
        draw_batch, inputs.shape[1], class_count + 1, step_count, rng
    )
    filter_weights = first_layer[:filter_count] / response_scale[:, None]
    token_weights = projection @ first_layer[filter_count:-1]
    bias = first_layer[-1] - response_mean @ filter_weights - token_mean @ token_weights
    return PixelClassifier(np.vstack([token_weights, bias]), filter_weights, hidden_layer, output_layer)


def interpolate_grid(grid: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate `grid` (h, w, C) bilinearly at `positions` (n, 2), which are fractions of its extent."""
    coordinates = positions * np.array(grid.shape[:2], np.float32) - 0.5
    rows, columns = np.ascontiguousarray(coordinates.T[:, :, None])
    values = cv2.remap(grid, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return values.reshape(len(positions), -1)


def _fit_token_projection(samples: Sequence[PixelSamples]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the sampled tokens, and their partly whitened principal axes (n_channels, k)."""
    sampled_tokens = []
    for tile in samples:
        grid = tile.feature_map.to_unit_features()
        positions = tile.positions[sample_indices(len(tile.positions), PCA_SAMPLE_COUNT // len(samples) + 1)]
        rows, columns = (positions * grid.shape[:2]).astype(int).T
        sampled_tokens.append(grid[rows, columns])
    tokens = np.concatenate(sampled_tokens)
    mean = tokens.mean(axis=0)
    variances, axes = np.linalg.eigh((tokens - mean).T @ (tokens - mean) / len(tokens))
    deviations = np.sqrt(variances[-TOKEN_COMPONENT_COUNT:].clip(EPSILON))
    # Full whitening would give the weakest components, which are mostly noise, as much weight as the rest.
    return mean, axes[:, -TOKEN_COMPONENT_COUNT:] / np.sqrt(deviations * deviations.mean())
