"""The stages that fit the pixel classifier, and cross-validate it against the functional maps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import RandomWalkerSettings
from cosegment.pipeline.records import ImageInput, MaskRecord
from cosegment.pipeline.stage import stage, store_child_record
from cosegment.pipeline.stages.model import FitResult
from cosegment.pipeline.stages.pixel_tiles import MapResult, TileSource, convert_to_class_indices
from cosegment.pipeline.stages.random_walker import PriorInputs
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.metrics.binary import compute_iou
from cosegment.tasks.model.salience import lacks_salient_object
from cosegment.tasks.numerics.arrays import sample_indices, to_float32
from cosegment.tasks.pixel_classifier import thresholding
from cosegment.tasks.pixel_classifier.classifier import PixelClassifier, fit_pixel_classifier
from cosegment.tasks.pixel_classifier.cross_validation import HeldOutTile, cross_validate
from cosegment.tasks.pixel_classifier.sampling import UNKNOWN, AnnotatedTile, PixelSamples, sample_pixels
from cosegment.tasks.pixel_classifier.segmentation import FusionParameters, PixelModel, prepare_filter_input
from cosegment.tasks.pixel_classifier.tiling import (
    Tile,
    WorkingScale,
    measure_thickness,
    select_working_scale,
)
from cosegment.tasks.random_walker.problem import BACKGROUND, FOREGROUND
from cosegment.tasks.supervision.seeds import resize_seeds

SAMPLE_BUDGET = 90_000  # Training pixels from all images together.
MIN_SAMPLES_PER_IMAGE = 4500
MAX_SAMPLES_PER_TILE = 30_000  # OpenCV interpolates fewer than 2**15 points at a time.
TILE_BUDGET = 40  # Tiles from all images together; each costs a pass of the backbone.
THRESHOLD_TILE_BUDGET = 12
MIN_THRESHOLD_IOU = 50  # Percent; below this, an annotation shows other objects than the threshold finds.
SCALE_ITERATION_COUNT = 3  # In a reduced image, small objects merge and appear thicker than they are.
# Without annotations nothing can be cross-validated, so these are typical choices for annotated nuclei.
THRESHOLD_FUSION = FusionParameters(0.15, 0.0, 0.0, thresholding.MIN_PROMINENCE)


@stored_type("TrainingImage")
class TrainingImage:
    """The annotated tiles of one image, and the pixels that were sampled from each.

    Attributes
    ----------
    tiles, samples
        One item for each tile of a subset.
    tile_count : int
        Number of tiles in the whole image.
    is_mask, has_instances : bool
        Whether the user annotated every pixel, and whether the annotation separates the instances.
    """

    tiles: Ref[tuple[AnnotatedTile, ...]] = stored_as("tiles")
    samples: tuple[PixelSamples, ...] = stored_as("samples")
    tile_count: int = stored_as("tile_count")
    is_mask: bool = stored_as("is_mask")
    has_instances: bool = stored_as("has_instances")


@stored_type("HeldOutImage")
class HeldOutImage:
    """An annotated image, and its results from the models of the fold that excludes it."""

    training_image: Ref[TrainingImage] = stored_as("training_image")
    logits: Ref[tuple[np.ndarray, ...]] = stored_as("logits")  # For each annotated tile.
    map_result: MapResult = stored_as("map_result")
    map_mask: Ref[MaskRecord] = stored_as("map_mask")


@stored_type("PixelFit")
class PixelFit:
    """The outcome of fitting the pixel stage.

    Attributes
    ----------
    model : PixelModel or None
        None if the classifier does not improve on the maps.
    class_iou : tuple of float or None
        Each class's cross-validated IoU, from 0 to 1. None if fewer than two masks contain the class.
        Empty without two masks: the IoU on scribbles says little about that on whole images.
    class_image_counts : tuple of int
        The number of cross-validated masks that contain each class.
    has_no_object : bool
        Whether all masks are empty, because nothing is annotated and nothing is salient.
    """

    model: PixelModel | None = stored_as("model")
    class_iou: tuple[float | None, ...] = stored_as("class_iou", default=())
    class_image_counts: tuple[int, ...] = stored_as("class_image_counts", default=())
    has_no_object: bool = stored_as("has_no_object", default=False, added_in="0.2.0")


@stage("working_scale", version=1)
def select_scale(masks: tuple[Ref[MaskRecord], ...], working_size: int) -> WorkingScale:
    """Choose the working scale from the annotated images' masks."""
    thicknesses, shapes = [], []
    for record in (mask.load() for mask in masks):
        if record.has_foreground:
            thicknesses.append(measure_thickness(record.pixels))
            shapes.append(record.pixels.shape)
    return select_working_scale(thicknesses, shapes, working_size)


@stage("pixel_samples", version=2, supports_gpu=True)
def sample_training_image(
    source: TileSource,
    mask: Ref[MaskRecord],
    scale: Ref[WorkingScale],
    class_ids: tuple[int, ...],
    image_count: int,
) -> TrainingImage:
    """Sample one of `image_count` annotated images. `mask` has the classes and instances of its seeds."""
    all_tiles = source.compute_tiles(scale.load())
    shape = all_tiles[0].image_shape
    class_indices, instance_map = _load_annotation(source.image, mask.load(), class_ids, shape)
    pixels = source.load_pixels(shape)
    tiles = tuple(
        AnnotatedTile(
            tile,
            tile.crop(pixels),
            source.encode_tile(tile, tile.crop(pixels)),
            tile.crop(class_indices),
            tile.crop(instance_map),
        )
        for tile in _select_tiles(all_tiles, class_indices, max(2, TILE_BUDGET // image_count))
    )
    samples = _sample_tiles(tiles, scale.load(), max(MIN_SAMPLES_PER_IMAGE, SAMPLE_BUDGET // image_count))
    annotation = source.image.annotation
    labels = annotation.instances.load() if annotation.instances else None
    has_instances = labels is not None and labels.instance_map is not None
    return TrainingImage(
        store_child_record(tiles), samples, len(all_tiles), annotation.is_mask, has_instances
    )


@stage("pixel_classifier", version=1)
def train_classifier(
    images: tuple[Ref[TrainingImage], ...], scale: Ref[WorkingScale], class_count: int
) -> PixelClassifier | None:
    """Train a classifier, or return None if no pixel of `images` is annotated."""
    samples = [tile for image in images for tile in image.load().samples if len(tile.positions)]
    return fit_pixel_classifier(samples, class_count, scale.load()) if samples else None


@stage("cross_validation", version=1)
def classify_held_out_image(
    classifier: Ref[PixelClassifier | None], image: Ref[TrainingImage], scale: Ref[WorkingScale]
) -> tuple[np.ndarray, ...]:
    """Return the float16 logits of each annotated tile, or none without a classifier."""
    if not (trained := classifier.load()):
        return ()
    return tuple(
        trained.predict_logits(prepare_filter_input(tile.rgb, scale.load()), tile.feature_map).astype(
            np.float16
        )
        for tile in image.load().tiles.load()
    )


@stage("cross_validation", version=3)
def calibrate_classifier(
    held_out_images: tuple[HeldOutImage, ...],
    training_images: tuple[Ref[TrainingImage], ...],
    scale: Ref[WorkingScale],
    class_ids: tuple[int, ...],
    settings: RandomWalkerSettings,
) -> PixelFit:
    """Cross-validate, and train the classifier on all `training_images` if it improves on the maps."""
    images = [image.training_image.load() for image in held_out_images]
    class_counts = np.sum([_find_classes(image, len(class_ids)) for image in images], axis=0).tolist()
    model = None
    class_iou: list[float | None] = [None] * len(class_ids)
    if max(class_counts) >= 2:
        has_instances = all(image.has_instances for image in images)
        tiles = _HeldOutTiles(held_out_images, class_ids)
        result = cross_validate(tiles, len(class_ids), scale.load(), settings, has_instances)
        class_iou = [
            iou if count >= 2 else None
            for iou, count in zip(result.class_iou.tolist(), class_counts, strict=True)
        ]
        if result.fusion and (
            classifier := train_classifier.function(training_images, scale, len(class_ids))
        ):
            max_tile_count = max(image.load().tile_count for image in training_images)
            model = PixelModel(classifier, scale.load(), result.fusion, max_tile_count)
    if not all(image.is_mask for image in images):
        return PixelFit(model)
    return PixelFit(model, tuple(class_iou), tuple(class_counts))


@stage("threshold", version=1)
def fit_to_threshold(
    sources: tuple[TileSource, ...], annotated_image: ImageInput | None, working_size: int
) -> PixelFit:
    """Fit a classifier to thresholded images, if at least half of `sources` show many small objects."""
    if annotated_image and not _confirms_threshold(annotated_image):
        return PixelFit(None)
    scale = WorkingScale.for_working_image()
    tiles_per_image = max(1, THRESHOLD_TILE_BUDGET // len(sources))
    for _ in range(SCALE_ITERATION_COUNT):
        thresholded_sources = [
            (source, tiles)
            for source in sources
            if (tiles := _threshold_tiles(source, scale, tiles_per_image))
        ]
        if 2 * len(thresholded_sources) < len(sources):
            return PixelFit(None)
        thicknesses = []
        shapes = []
        for source, tiles in thresholded_sources:
            original_shape = source.image.working_image.load().original_size
            for tile, _rgb, mask in tiles:
                thicknesses.append(measure_thickness(mask) * max(original_shape) / max(tile.image_shape))
                shapes.append(original_shape)
        scale = select_working_scale(thicknesses, shapes, working_size)

    annotated_tiles = [
        AnnotatedTile(
            tile,
            rgb,
            source.encode_tile(tile, rgb),
            mask.view(np.uint8),
            thresholding.split_by_watershed(mask),
        )
        for source, tiles in thresholded_sources
        for tile, rgb, mask in tiles
    ]
    classifier = fit_pixel_classifier(_sample_tiles(annotated_tiles, scale, SAMPLE_BUDGET), 1, scale)
    return PixelFit(PixelModel(classifier, scale, THRESHOLD_FUSION, max_tile_count=1))


@stage("salience", version=1)
def check_salience(pixel_fit: Ref[PixelFit], prior_inputs: tuple[PriorInputs, ...]) -> PixelFit:
    """Return `pixel_fit`, with `has_no_object` if neither it nor the maps find an object in the images."""
    if pixel_fit.load().model:
        return pixel_fit.load()
    images = ((inputs.regions.load(), inputs.foreground_scores) for inputs in prior_inputs)
    return PixelFit(None, has_no_object=lacks_salient_object(images))


@stage("model_arrays", version=1)
def attach_pixel_model(fit_result: Ref[FitResult], pixel_fit: Ref[PixelFit]) -> FitResult:
    """Return `fit_result` with a model that includes the pixel stage."""
    result = fit_result.load()
    fit = pixel_fit.load()
    if fit.model or fit.has_no_object:
        model = replace(result.model.load(), pixel_model=fit.model, has_no_object=fit.has_no_object)
        return replace(result, model=store_child_record(model))
    return result


@dataclass(frozen=True)
class _HeldOutTiles:
    """A re-iterable sequence of `HeldOutTile` that holds one image's logits at a time."""

    images: Sequence[HeldOutImage]
    class_ids: Sequence[int]

    def __iter__(self) -> Iterator[HeldOutTile]:
        for image_index, image in enumerate(self.images):
            evidence = image.map_result.load_evidence(self.class_ids)
            mask = image.map_mask.load()
            assert mask.instances
            class_indices = convert_to_class_indices(mask.instances.to_class_map(), self.class_ids)
            instance_map = mask.instances.instance_map
            for annotated, logits in zip(
                image.training_image.load().tiles.load(), image.logits.load(), strict=True
            ):
                tile = annotated.tile
                yield HeldOutTile(
                    image_index,
                    annotated,
                    to_float32(logits),
                    evidence.crop(tile),
                    tile.resample(class_indices),
                    tile.resample(instance_map),
                )


def _load_annotation(
    image: ImageInput, mask: MaskRecord, class_ids: Sequence[int], shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `class_indices` and the `instance_map` of an `AnnotatedTile` for the whole image."""
    assert image.annotation.seeds and mask.instances
    seeds = resize_seeds(image.annotation.seeds.load(), shape)
    instances = mask.instances.restrict_to_mask(seeds == FOREGROUND)
    class_indices = convert_to_class_indices(instances.to_class_map(), class_ids)
    class_indices[(class_indices == 0) & (seeds != BACKGROUND)] = UNKNOWN
    # A scribble's shape says nothing about the depth within its instance.
    return class_indices, instances.instance_map * image.annotation.is_mask


def _select_tiles(tiles: Sequence[Tile], class_indices: np.ndarray, max_count: int) -> list[Tile]:
    """Return at most `max_count` annotated tiles, a quarter of them without foreground if possible."""
    with_foreground: list[Tile] = []
    without_foreground: list[Tile] = []
    for tile in tiles:
        known_indices = tile.crop(class_indices)[tile.crop(class_indices) != UNKNOWN]
        if known_indices.size:
            (with_foreground if known_indices.any() else without_foreground).append(tile)
    foreground_count = max_count - min(len(without_foreground), max_count // 4)
    selected = [with_foreground[index] for index in sample_indices(len(with_foreground), foreground_count)]
    background_indices = sample_indices(len(without_foreground), max_count - len(selected))
    return selected + [without_foreground[index] for index in background_indices]


def _sample_tiles(
    tiles: Sequence[AnnotatedTile], scale: WorkingScale, count: int
) -> tuple[PixelSamples, ...]:
    """Sample about `count` pixels, in equal numbers from each tile. Large objects need a third."""
    count_per_tile = min(count // len(tiles), MAX_SAMPLES_PER_TILE) // (1 if scale.has_small_objects else 3)
    return tuple(
        sample_pixels(tile, prepare_filter_input(tile.rgb, scale).shape, count_per_tile) for tile in tiles
    )


def _find_classes(image: TrainingImage, class_count: int) -> np.ndarray:
    """Return 1 for each class of which a pixel was sampled from `image`, and 0 for the others."""
    sampled = [index for tile in image.samples for index in np.unique(tile.class_indices)]
    return np.isin(np.arange(1, class_count + 1), sampled).astype(int)


def _confirms_threshold(image: ImageInput) -> bool:
    """Return whether the threshold finds small objects in `image` that match its annotation."""
    assert image.annotation.seeds
    mask = thresholding.threshold_small_objects(image.working_image.load().pixels)
    if mask is None:
        return False
    seeds = resize_seeds(image.annotation.seeds.load(), mask.shape)
    return compute_iou(mask & (seeds > 0), seeds == FOREGROUND) >= MIN_THRESHOLD_IOU


def _threshold_tiles(
    source: TileSource, scale: WorkingScale, max_count: int
) -> list[tuple[Tile, np.ndarray, np.ndarray]]:
    """Threshold `max_count` evenly spaced tiles, and return those that show small objects."""
    tiles = source.compute_tiles(scale)
    pixels = source.load_pixels(tiles[0].image_shape)
    thresholded = []
    for index in sample_indices(len(tiles), max_count):
        rgb = tiles[index].crop(pixels).copy()  # A view would keep the whole image in memory.
        if (mask := thresholding.threshold_small_objects(rgb)) is not None:
            thresholded.append((tiles[index], rgb, mask))
    return thresholded
