"""Pixel-level stages: region-of-interest features, the random walk and its histogram coupling."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import CouplingSettings, EncoderSettings, RandomWalkerSettings
from cosegment.pipeline.records import GroupSummary, ImageInput, WorkingImage
from cosegment.pipeline.stage import run_on_device, stage
from cosegment.pipeline.stages.features import extract_features
from cosegment.pipeline.stages.model import FitResult
from cosegment.storage.models.weights import PretrainedWeights
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.model.pixel_predictions import select_score_refiner
from cosegment.tasks.numerics.arrays import resize_image
from cosegment.tasks.numerics.device import Device
from cosegment.tasks.numerics.quantization import dequantize_probabilities, quantize_probabilities
from cosegment.tasks.postprocessing.predictions import RegionPredictions
from cosegment.tasks.random_walker import solver
from cosegment.tasks.random_walker.coupling import HistogramTarget
from cosegment.tasks.random_walker.group_target import compute_group_target
from cosegment.tasks.random_walker.histogram_bins import compute_color_texture_bins
from cosegment.tasks.random_walker.problem import HistogramBins
from cosegment.tasks.refinement.pixel_prior import (
    REGION_SCORE_WEIGHT,
    ScoreRefiner,
    compute_pixel_prior,
    refine_on_tokens,
)
from cosegment.tasks.refinement.roi import RoiFeatures
from cosegment.tasks.refinement.roi_encoding import encode_roi
from cosegment.tasks.refinement.walker_problem import build_random_walker_problem
from cosegment.tasks.video.exemplar import Exemplar
from cosegment.tasks.video.optical_flow import ResidualFlow

MAX_PIXELS_PER_BATCH = 2**23  # About 40 images at default settings, in under 2 GB of GPU memory.


@stored_type("Clues")
class PriorInputs:
    """The inputs of one image's pixel prior.

    Attributes
    ----------
    regions : Ref
        Superpixel graph.
    feature_map : Ref or None
        Backbone features. None without a backbone.
    fit_result : Ref
        Predictions on the regions.
    image_index : int
        Index of this image in those predictions.
    roi_features : Ref or None
        Features of a crop around the foreground.
    exemplars : tuple of Ref
        For video, the exemplars of annotated frames, nearest first.
    region_score_weight : float
        Weight of the region scores in the prior.
    """

    regions: Ref[RegionGraph] = stored_as("regions")
    feature_map: Ref[FeatureMap] | None = stored_as("tokens")
    fit_result: Ref[FitResult] = stored_as("found")
    image_index: int = stored_as("index")
    roi_features: Ref[RoiFeatures | None] | None = stored_as("close_up", default=None)
    exemplars: tuple[Ref[Exemplar | None], ...] = stored_as("exemplars", default=())
    region_score_weight: float = stored_as("region_share", default=REGION_SCORE_WEIGHT)

    @property
    def predictions(self) -> RegionPredictions:
        """The predictions for all images of the fit."""
        return self.fit_result.load().predictions

    @property
    def foreground_scores(self) -> np.ndarray:
        """The foreground scores of this image, with shape (n_regions,)."""
        return self.predictions.foreground_scores[self.image_index]

    def rasterize_scores(self, region_scores: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Convert scores with shape (n_regions,) to an image with the height and width of `shape`."""
        return resize_image(region_scores[self.regions.load().labels], shape)

    def compute_prior(
        self, pixels: np.ndarray, region_scores: np.ndarray, use_group_refiner: bool = False
    ) -> np.ndarray:
        """Compute the foreground probability (h, w) of each pixel.

        Parameters
        ----------
        pixels : ndarray of shape (h, w, 3), uint8
            Working image.
        region_scores : ndarray of shape (n_regions,)
            Foreground scores to refine.
        use_group_refiner : bool
            Also score the tokens with the group's fit. Valid only if `region_scores` come from that fit.
        """
        feature_map = self.feature_map.load() if self.feature_map else None
        roi_features = self.roi_features.load() if self.roi_features else None
        exemplar = next(filter(None, (ref.load() for ref in self.exemplars)), None)
        refiner: ScoreRefiner = refine_on_tokens
        if exemplar:
            refiner = exemplar.refine_scores
        elif use_group_refiner:
            refiner = select_score_refiner(self.predictions)
        pixel_scores = self.rasterize_scores(region_scores, pixels.shape)
        return compute_pixel_prior(
            pixels, pixel_scores, feature_map, roi_features, refiner, self.region_score_weight
        )


@stored_type("Walked")
class WalkResult:
    """The state of one image after a round of the random walk.

    Attributes
    ----------
    prior : ndarray of shape (h, w), uint8, or None
        Quantized prior, which is kept only for coupled rounds.
    solution : RandomWalkerSolution
        Solution with quantized potentials.
    """

    prior: np.ndarray | None = stored_as("prior")
    solution: solver.RandomWalkerSolution = stored_as("solution")

    def dequantize_potentials(self) -> np.ndarray:
        """Return the potentials (h, w) as float32 values from 0 to 1."""
        return dequantize_probabilities(self.solution.potentials)


@stage("roi_features", version=3, supports_gpu=True)
def extract_roi_features(
    image: Ref[WorkingImage],
    prior_inputs: PriorInputs,
    weights: PretrainedWeights,
    settings: EncoderSettings,
    min_zoom: float,
) -> RoiFeatures | None:
    """Encode a crop around the foreground, if that magnifies it by at least `min_zoom`."""
    pixels = image.load().pixels
    pixel_scores = prior_inputs.rasterize_scores(prior_inputs.foreground_scores, pixels.shape)
    encode = partial(extract_features, weights=weights, settings=settings)
    return encode_roi(pixels, pixel_scores, settings.patches, min_zoom, encode)


@stage("random_walk", version=8, supports_gpu=True)
def run_initial_walk(
    image: ImageInput,
    prior_inputs: PriorInputs | None,
    flow: Ref[ResidualFlow] | None,
    settings: RandomWalkerSettings,
    is_coupled: bool,
) -> WalkResult:
    """Solve one image's random walk independently. `is_coupled` prepares it for coupled rounds."""
    if prior_inputs is None:
        return solve_image_walk(image, None, flow, settings, is_coupled)
    working_image = image.working_image.load()
    prior = prior_inputs.compute_prior(
        working_image.pixels, prior_inputs.foreground_scores, use_group_refiner=not image.annotation.seeds
    )
    if prior_inputs.predictions.is_inverted:
        prior = 1 - prior
    prior = working_image.apply_alpha_mask(prior)
    if flow:
        prior = flow.load().refine_prior(prior)
    return solve_image_walk(image, quantize_probabilities(prior), flow, settings, is_coupled)


@stage("random_walk", version=1)
def rasterize_region_scores(image: ImageInput, prior_inputs: PriorInputs) -> WalkResult:
    """Use the region scores as potentials, for methods without a pixel stage."""
    shape = image.working_image.load().pixels.shape
    potentials = prior_inputs.rasterize_scores(prior_inputs.foreground_scores, shape).clip(0, 1)
    if prior_inputs.predictions.is_inverted:
        potentials = 1 - potentials
    return WalkResult(None, solver.RandomWalkerSolution(quantize_probabilities(potentials), np.zeros(1), 0.0))


@stage("histogram", version=2)
def compute_group_histogram_target(
    walks: tuple[Ref[WalkResult], ...], fit_result: Ref[FitResult] | None, settings: CouplingSettings
) -> HistogramTarget:
    """Compute the mean histogram h̄, which is the only data that images exchange between rounds."""
    histograms = [walk.load().solution.histogram for walk in walks]
    image_weights = None
    if fit_result:
        predictions = fit_result.load().predictions
        image_weights = predictions.confidence * predictions.is_present
    return compute_group_target(histograms, image_weights, settings)


@stage("coupled_walk", version=2, supports_gpu=True)
def run_coupled_walk(
    image: ImageInput,
    previous_walk: Ref[WalkResult],
    target: Ref[HistogramTarget],
    flow: Ref[ResidualFlow] | None,
    settings: RandomWalkerSettings,
) -> WalkResult:
    """Solve one image's random walk with a penalty on its histogram's distance from `target`."""
    previous = previous_walk.load()
    return solve_image_walk(
        image,
        previous.prior,
        flow,
        settings,
        is_coupled=True,
        target=target.load(),
        initial_potentials=previous.dequantize_potentials(),
    )


@stage("summary", version=3)
def summarize_group(walks: tuple[Ref[WalkResult], ...], fit_result: Ref[FitResult] | None) -> GroupSummary:
    """Sum the energies of a group's walks, and copy the group-level results of its fit."""
    energies = []
    lower_bounds = []
    for walk in walks:
        solution = walk.load().solution
        energies.append(solution.energy)
        if solution.lower_bound is not None:
            lower_bounds.append(solution.lower_bound)
    metrics = {"energy": sum(energies)}
    if len(lower_bounds) == len(walks):
        metrics["lower_bound"] = sum(lower_bounds)
    if not fit_result:
        return GroupSummary(None, metrics)
    predictions = fit_result.load().predictions
    return GroupSummary(predictions.annotation_order, metrics, bool(predictions.is_mixed))


def solve_image_walk(
    image: ImageInput,
    quantized_prior: np.ndarray | None,
    flow: Ref[ResidualFlow] | None,
    settings: RandomWalkerSettings,
    is_coupled: bool,
    target: HistogramTarget | None = None,
    initial_potentials: np.ndarray | None = None,
) -> WalkResult:
    """Solve one image's random walk from its seeds and a uint8 prior (h, w), inside a stage.

    If `is_coupled`, the result includes the prior and the foreground histogram for the next round.
    """
    pixels = image.working_image.load().pixels
    seeds = image.annotation.seeds.load() if image.annotation.seeds else None
    prior = None if quantized_prior is None else dequantize_probabilities(quantized_prior)
    bins: tuple[HistogramBins, ...] = ()
    if is_coupled:
        flow_bins = (flow.load().compute_bins(pixels.shape),) if flow else ()
        bins = (compute_color_texture_bins(pixels), *flow_bins)
    (solution,) = _solve_walks(pixels, [prior], seeds, settings, bins, target, initial_potentials)
    solution = replace(solution, potentials=quantize_probabilities(solution.potentials))
    return WalkResult(quantized_prior if is_coupled else None, solution)


def solve_priors(
    pixels: np.ndarray,
    priors: Iterable[np.ndarray | None],
    settings: RandomWalkerSettings,
    seeds: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Return the potentials (h, w) of an uncoupled walk for each of `priors`, subject to `seeds`."""
    return [solution.potentials for solution in _solve_walks(pixels, priors, seeds, settings)]


def _solve_walks(
    pixels: np.ndarray,
    priors: Iterable[np.ndarray | None],
    seeds: np.ndarray | None,
    settings: RandomWalkerSettings,
    bins: tuple[HistogramBins, ...] = (),
    target: HistogramTarget | None = None,
    initial_potentials: np.ndarray | None = None,
) -> list[solver.RandomWalkerSolution]:
    """Solve one random walk on `pixels` for each of `priors`, as one system on the task's device."""
    problems = [
        replace(build_random_walker_problem(pixels, prior, seeds, settings), bins=bins) for prior in priors
    ]
    requests = [
        solver.RandomWalkerRequest(problem, target, initial_potentials, settings.tolerance)
        for problem in problems
    ]
    batch_fraction = sum(problem.weights.right.size for problem in problems) / MAX_PIXELS_PER_BATCH
    return run_on_device(_solve_request_lists, requests, requests[0].batch_key, batch_fraction)


def _solve_request_lists(
    device: Device, request_lists: Sequence[list[solver.RandomWalkerRequest]]
) -> list[list[solver.RandomWalkerSolution]]:
    """Solve the requests of several tasks in one batch, and regroup the solutions by task."""
    all_requests = [request for requests in request_lists for request in requests]
    solutions = iter(solver.solve_random_walker_batch(device, all_requests))
    return [list(islice(solutions, len(requests))) for requests in request_lists]
