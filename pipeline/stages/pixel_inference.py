"""The stages that apply the pixel classifier to an image, tile by tile."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, chain

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import RandomWalkerSettings
from cosegment.pipeline.records import MaskRecord
from cosegment.pipeline.stage import stage, store_child_record
from cosegment.pipeline.stages.instances import finalize_mask
from cosegment.pipeline.stages.pixel_tiles import MapResult, TileSource
from cosegment.pipeline.stages.pixel_training import PixelFit
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.instances.extraction import MAX_INSTANCE_ID, Instances, remove_small_components
from cosegment.tasks.model.confidence import compute_mask_confidence
from cosegment.tasks.model.pixel_predictions import compute_pixel_confidence
from cosegment.tasks.model.predict import SegmentationModel
from cosegment.tasks.numerics.arrays import resize_image
from cosegment.tasks.numerics.quantization import dequantize_probabilities
from cosegment.tasks.pixel_classifier.segmentation import (
    PixelModel,
    PixelPrediction,
    blend_tiles,
    label_instances,
    prepare_filter_input,
    walk_tile,
)
from cosegment.tasks.pixel_classifier.tiling import Tile
from cosegment.tasks.refinement.upsampling import upsample_mask
from cosegment.tasks.supervision.seeds import resize_seeds

# The maps describe a whole image by 400 regions. In an image with this many times more tiles than any
# annotated one, their cross-validated weight does not apply.
MAX_RELATIVE_TILE_COUNT = 4

type TileInput = tuple[Tile, np.ndarray, np.ndarray | None]  # A tile, its pixels and its scribbles.
type TileResult = tuple[Tile, PixelPrediction]


@stored_type("ClassifierInputs")
class ClassifierInputs:
    """Everything that the pixel classifier needs to segment one image."""

    source: TileSource = stored_as("source")
    map_result: MapResult = stored_as("map_result")
    pixel_fit: Ref[PixelFit] = stored_as("pixel_fit")
    class_ids: tuple[int, ...] = stored_as("class_ids")
    settings: RandomWalkerSettings = stored_as("settings")
    all_present: bool = stored_as("all_present")

    def uses_maps(self, model: PixelModel) -> bool:
        """Return whether the maps' evidence and their decision on presence apply to the image."""
        tile_count = len(self.source.compute_tiles(model.scale))
        return tile_count <= MAX_RELATIVE_TILE_COUNT * model.max_tile_count

    def load_model(self) -> PixelModel | None:
        """Return the model for this image, or None if the maps alone decide its mask."""
        model = self.pixel_fit.load().model
        if model and not self.uses_maps(model):
            return replace(model, fusion=replace(model.fusion, map_weight=0.0))
        return model if model and self.map_result.is_present() else None

    def crop_tiles(self, model: PixelModel) -> list[TileInput]:
        tiles = self.source.compute_tiles(model.scale)
        pixels = self.source.load_pixels(tiles[0].image_shape)
        if not (scribbles := self.source.image.annotation.seeds):
            return [(tile, tile.crop(pixels), None) for tile in tiles]
        seeds = resize_seeds(scribbles.load(), pixels.shape)
        return [(tile, tile.crop(pixels), tile.crop(seeds)) for tile in tiles]

    def walk_tiles(self, model: PixelModel, tiles: Sequence[TileInput]) -> Iterator[TileResult]:
        evidence = self.map_result.load_evidence(self.class_ids)
        for tile, rgb, seeds in tiles:
            feature_map = self.source.encode_tile(tile, rgb)
            logits = model.classifier.predict_logits(prepare_filter_input(rgb, model.scale), feature_map)
            yield (
                tile,
                walk_tile(rgb, logits, evidence.crop(tile), seeds, model.fusion, model.scale, self.settings),
            )


@stage("pixel_classifier", version=2)
def extract_pixel_fit(model: Ref[SegmentationModel]) -> PixelFit:
    """Copy the pixel stage out of a saved model, so that an image's tasks need not load the rest."""
    return PixelFit(model.load().pixel_model, has_no_object=model.load().has_no_object)


@stage("tiles", version=1)
def split_image(inputs: ClassifierInputs, batch_count: int) -> tuple[Ref[tuple[TileInput, ...]], ...]:
    """Decode a large image once, and store its tiles in at most `batch_count` batches."""
    if not (model := inputs.load_model()):
        return ()
    tiles = inputs.crop_tiles(model)
    return tuple(map(store_child_record, batched(tiles, math.ceil(len(tiles) / batch_count), strict=False)))


@stage("tiles", version=1, supports_gpu=True)
def walk_tile_batch(
    inputs: ClassifierInputs, batches: Ref[tuple[Ref[tuple[TileInput, ...]], ...]], batch_index: int
) -> tuple[TileResult, ...]:
    """Classify and walk one of the batches of `split_image`, if it made that many."""
    model = inputs.load_model()
    if not model or batch_index >= len(batches.load()):
        return ()
    return tuple(inputs.walk_tiles(model, batches.load()[batch_index].load()))


# This stage replaces `finalize_mask` and calls it, which saves a task if there is no classifier.
@stage("mask", version=2)
def finalize_classified_mask(
    inputs: ClassifierInputs, tile_batches: tuple[Ref[tuple[TileResult, ...]], ...]
) -> MaskRecord:
    """Compute an image's mask and instances. Without `tile_batches`, this task walks the tiles itself."""
    image = inputs.source.image
    extractor = inputs.map_result.extractor
    if inputs.pixel_fit.load().has_no_object and not inputs.all_present:
        mask = np.zeros(image.working_image.load().original_size, bool)
        return MaskRecord(mask, 0.0, False, extractor.extract_instances(mask, None, 0.0))
    if not (model := inputs.load_model()):
        return finalize_mask.function(image, inputs.map_result.walk, extractor)

    if tile_batches:
        results = chain.from_iterable(batch.load() for batch in tile_batches)
    else:
        results = chain(inputs.walk_tiles(model, inputs.crop_tiles(model)))
    prediction = blend_tiles(results, inputs.source.compute_tiles(model.scale)[0].image_shape)
    potentials = dequantize_probabilities(prediction.potentials)
    class_map = np.array([0, *inputs.class_ids], np.uint8)[prediction.class_indices]
    working_image = image.working_image.load()
    seeds = image.annotation.seeds.load() if image.annotation.seeds else None

    if model.scale.has_small_objects:
        instance_map = label_instances(prediction, model.fusion)
        potentials[(instance_map == 0) & (potentials > 0.5)] = 0
        image_confidence = 1.0
    else:
        assert extractor.prior_inputs
        image_confidence = extractor.prior_inputs.predictions.confidence[extractor.prior_inputs.image_index]
    mask = potentials > 0.5
    if mask.shape != working_image.original_size or seeds is not None:
        mask = upsample_mask(potentials, inputs.source.load_pixels(working_image.original_size), seeds)
    mask = working_image.apply_alpha_mask(mask)

    if model.scale.has_small_objects and seeds is None:
        instances = _describe_instances(instance_map, class_map, potentials).restrict_to_mask(mask)
    else:
        working_potentials = resize_image(potentials, working_image.pixels.shape)
        pixel_confidence = compute_pixel_confidence(image_confidence, working_potentials)
        labels = image.annotation.load_corrected_labels()
        instances = extractor.extract_instances(mask, labels, pixel_confidence, class_map)
        mask = mask if seeds is not None else remove_small_components(mask, instances)
    confidence = compute_mask_confidence(image_confidence, bool(mask.any()), potentials)
    return MaskRecord(mask, float(confidence), bool(mask.any()), instances)


def _describe_instances(instance_map: np.ndarray, class_map: np.ndarray, potentials: np.ndarray) -> Instances:
    """Find each instance's class and confidence. Those beyond `MAX_INSTANCE_ID` share the last ID."""
    instance_map = np.minimum(instance_map, MAX_INSTANCE_ID).astype(np.uint16)
    is_foreground = instance_map > 0
    instance_ids = instance_map[is_foreground]
    areas = np.bincount(instance_ids, minlength=1)
    class_ids = np.zeros(len(areas), np.uint8)
    class_ids[instance_ids] = class_map[is_foreground]
    confidence = np.bincount(instance_ids, 2 * potentials[is_foreground] - 1, minlength=1) / areas.clip(1)
    return Instances(instance_map, class_ids, confidence.astype(np.float32))
