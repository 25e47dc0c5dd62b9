"""From the classifier's logits and the maps' result to a random walk on each tile, and to instances."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.special import expit

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import RandomWalkerSettings
from cosegment.tasks.numerics.arrays import downsample_to_max_size, resize_image
from cosegment.tasks.numerics.quantization import PROBABILITY_SCALE, quantize_probabilities
from cosegment.tasks.pixel_classifier.classifier import PixelClassifier
from cosegment.tasks.pixel_classifier.separation import compute_normalized_depth, separate_instances
from cosegment.tasks.pixel_classifier.tiling import Tile, WorkingScale
from cosegment.tasks.random_walker.solver import solve_random_walker
from cosegment.tasks.refinement.walker_problem import build_random_walker_problem

LARGE_OBJECT_FILTER_SIZE = 256  # Pixels on the long side; large objects gain nothing from more.
MAP_PROBABILITY_FLOOR = 0.02  # Bounds the evidence of the maps, so that the classifier can overrule them.
SMOOTHING_RATIO = 2.5  # The objects' thickness over the distance across which the walk smooths its prior.
MIN_INSTANCE_AREA = 6  # Classifier pixels; a smaller instance is noise.
PEAK_SCALE = 10  # Peak logits are stored as int8, in tenths.


@dataclass(frozen=True)
class MapEvidence:
    """The result of the functional maps and their random walk, for an image or a tile.

    Attributes
    ----------
    potentials : ndarray of shape (h, w), float32
        Foreground probability.
    class_indices : ndarray of any 2-D shape, uint8
        1 + the index of the class that each pixel has if it is foreground.
    """

    potentials: np.ndarray
    class_indices: np.ndarray

    def crop(self, tile: Tile) -> MapEvidence:
        """Return the evidence for `tile`, at the tile's resolution."""
        return MapEvidence(
            tile.resample(self.potentials, cv2.INTER_LINEAR), tile.resample(self.class_indices)
        )

    def compute_logits(self, class_count: int) -> np.ndarray:
        """Return the log-probabilities of the background and of each class, along a new first axis."""
        foreground = np.log(self.potentials + MAP_PROBABILITY_FLOOR)
        floor = np.log(np.float32(MAP_PROBABILITY_FLOOR))
        logits = [
            np.where(self.class_indices == index, foreground, floor) for index in range(1, class_count + 1)
        ]
        return np.array([np.log(1 + MAP_PROBABILITY_FLOOR - self.potentials), *logits])


@stored_type("Fusion")
class FusionParameters:
    """The values that cross-validation chooses.

    Attributes
    ----------
    map_weight : float
        Weight of the maps' log-probabilities, from 0 to 1. The classifier's logits get the remainder.
    bias : float
        Added to the classifier's foreground logits.
    min_peak : float
        An instance is removed unless its fused logit, without `bias`, exceeds this somewhere.
    min_prominence : int
        See `separate_instances`.
    """

    map_weight: float = stored_as("map_weight")
    bias: float = stored_as("bias")
    min_peak: float = stored_as("min_peak", default=0.0)
    min_prominence: int = stored_as("min_prominence", default=PROBABILITY_SCALE + 1)

    def fuse_logits(self, logits: np.ndarray, map_logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the foreground logit and the class index, from two arrays of shape (1 + n_classes, ...)."""
        fused = (1 - self.map_weight) * logits + self.map_weight * map_logits
        foreground_logit = fused[1:].max(axis=0) - fused[0] + (1 - self.map_weight) * self.bias
        if len(fused) == 2:
            return foreground_logit, np.ones(foreground_logit.shape, np.uint8)
        return foreground_logit, 1 + fused[1:].argmax(axis=0).astype(np.uint8)


@stored_type("PixelModel")
class PixelModel:
    """Everything that the pixel stage has learned.

    Attributes
    ----------
    classifier : PixelClassifier
    scale : WorkingScale
    fusion : FusionParameters
    max_tile_count : int
        The maps' evidence is ignored in an image with more tiles: cross-validation saw none that large.
    """

    classifier: PixelClassifier = stored_as("classifier")
    scale: WorkingScale = stored_as("scale")
    fusion: FusionParameters = stored_as("fusion")
    max_tile_count: int = stored_as("max_tile_count")


@stored_type("PixelPrediction")
class PixelPrediction:
    """The result of the random walk on a tile, or on a whole image. All arrays have shape (H, W).

    Attributes
    ----------
    potentials : ndarray, uint8
        Foreground probability times `PROBABILITY_SCALE`.
    depth : ndarray, uint8
        Normalized depth within an instance, times `PROBABILITY_SCALE`.
    class_indices : ndarray, uint8
        1 + the index of the class that each pixel has if it is foreground.
    peak_logits : ndarray, int8
        The smoothed foreground logit without the bias, times `PEAK_SCALE`.
    """

    potentials: np.ndarray = stored_as("potentials")
    depth: np.ndarray = stored_as("depth")
    class_indices: np.ndarray = stored_as("class_indices")
    peak_logits: np.ndarray = stored_as("peak_logits")


def prepare_filter_input(rgb: np.ndarray, scale: WorkingScale) -> np.ndarray:
    """Return a tile's pixels at the resolution at which the classifier filters them."""
    return rgb if scale.has_small_objects else downsample_to_max_size(rgb, LARGE_OBJECT_FILTER_SIZE)


def resize_logits(logits: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize each plane of the classifier's output to `shape`."""
    return np.array([resize_image(plane, shape) for plane in logits])


def walk_tile(
    rgb: np.ndarray,
    logits: np.ndarray,
    evidence: MapEvidence,
    seeds: np.ndarray | None,
    fusion: FusionParameters,
    scale: WorkingScale,
    settings: RandomWalkerSettings,
) -> PixelPrediction:
    """Solve a tile's random walk, with the fused evidence as its prior.

    Parameters
    ----------
    rgb : ndarray of shape (H, W, 3), uint8
    logits : ndarray of shape (n_classes + 2, h, w)
        Output of `PixelClassifier.predict_logits`.
    evidence : MapEvidence
        Of shape (H, W).
    seeds : ndarray of shape (H, W), optional
        Scribbles that the walk must keep.
    fusion, scale, settings
        The parameters of the fusion, the thickness of the objects, and the walk's settings.
    """
    logits = resize_logits(logits, rgb.shape)
    foreground_logit, class_indices = fusion.fuse_logits(
        logits[:-1], evidence.compute_logits(len(logits) - 2)
    )
    # The walk smooths across about 1 / sqrt(prior_weight) pixels, which would erase a thin object.
    prior_weight = max(settings.prior_weight, (SMOOTHING_RATIO / scale.thickness) ** 2)
    walk_settings = replace(settings, prior_weight=prior_weight)
    problem = build_random_walker_problem(rgb, expit(foreground_logit), seeds, walk_settings)
    potentials = solve_random_walker(problem, tolerance=settings.tolerance).potentials

    # Touching objects separate where the predicted depth or the mask's distance transform is low.
    components = cv2.connectedComponents((potentials > 0.5).view(np.uint8))[1]
    depth = cv2.GaussianBlur((expit(logits[-1]) + compute_normalized_depth(components)) / 2, (0, 0), 1)
    peak_logits = cv2.GaussianBlur(foreground_logit, (0, 0), 1) - (1 - fusion.map_weight) * fusion.bias
    return PixelPrediction(
        quantize_probabilities(potentials),
        quantize_probabilities(depth),
        class_indices,
        np.ceil(PEAK_SCALE * peak_logits).clip(-128, 127).astype(np.int8),
    )


def blend_tiles(tiles: Iterable[tuple[Tile, PixelPrediction]], shape: tuple[int, int]) -> PixelPrediction:
    """Join the predictions for all tiles of an image of `shape`, holding one tile at a time.

    Potentials and depths are cross-faded. The other arrays come from the tile with the largest weight.
    """
    sums = np.zeros(
        (2, *shape), np.uint16
    )  # Fixed point with 8 fractional bits; float32 needs twice as much.
    best_weights = np.zeros(shape, np.uint8)
    class_indices = np.zeros(shape, np.uint8)
    peak_logits = np.zeros(shape, np.int8)
    for tile, prediction in tiles:
        weights = tile.compute_blend_weights()
        for total, values in zip(sums, (prediction.potentials, prediction.depth), strict=True):
            tile.crop(total)[:] += np.rint(256 * weights * values).astype(np.uint16)
        weight_bytes = quantize_probabilities(weights)
        is_best = weight_bytes > tile.crop(best_weights)
        np.copyto(tile.crop(best_weights), weight_bytes, where=is_best)
        np.copyto(tile.crop(class_indices), prediction.class_indices, where=is_best)
        np.copyto(tile.crop(peak_logits), prediction.peak_logits, where=is_best)
    sums += 128
    sums >>= 8
    potentials, depth = sums.astype(np.uint8)
    return PixelPrediction(potentials, depth, class_indices, peak_logits)


def label_instances(prediction: PixelPrediction, fusion: FusionParameters) -> np.ndarray:
    """Return the instance IDs (H, W) of a prediction, from 1 and without gaps, less the weak instances."""
    class_map = prediction.class_indices * (prediction.potentials > PROBABILITY_SCALE // 2)
    instance_map = separate_instances(class_map, prediction.depth, fusion.min_prominence)
    areas = np.bincount(instance_map[class_map > 0], minlength=1)
    is_kept = np.zeros(len(areas), bool)
    is_kept[instance_map[prediction.peak_logits > PEAK_SCALE * fusion.min_peak]] = True
    is_kept &= areas >= MIN_INSTANCE_AREA
    return (np.cumsum(is_kept, dtype=np.int32) * is_kept)[instance_map]
