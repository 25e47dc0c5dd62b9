"""An image's tiles, tokens and map evidence, for the stages that fit and apply the pixel classifier."""

from collections.abc import Sequence

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import EncoderSettings
from cosegment.pipeline.records import ImageInput
from cosegment.pipeline.stages.features import extract_features
from cosegment.pipeline.stages.instances import InstanceExtractor
from cosegment.pipeline.stages.random_walker import WalkResult
from cosegment.storage.models.weights import PretrainedWeights
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.numerics.arrays import resize_image
from cosegment.tasks.pixel_classifier.segmentation import MapEvidence
from cosegment.tasks.pixel_classifier.tiling import Tile, WorkingScale


@stored_type("TileSource")
class TileSource:
    """An image, its tokens at working size, and the encoder for tiles at a higher resolution."""

    image: ImageInput = stored_as("image")
    feature_map: Ref[FeatureMap] = stored_as("feature_map")
    weights: PretrainedWeights = stored_as("weights")
    settings: EncoderSettings = stored_as("settings")

    def compute_tiles(self, scale: WorkingScale) -> list[Tile]:
        working_image = self.image.working_image.load()
        return scale.compute_tiles(working_image.original_size, working_image.pixels.shape[:2])

    def load_pixels(self, shape: tuple[int, int]) -> np.ndarray:
        """Return the whole image at `shape`. The original is decoded only if the working image is smaller."""
        pixels = self.image.working_image.load().pixels
        if pixels.shape[:2] != shape:
            pixels = self.image.original.load_pixels()
        return pixels if pixels.shape[:2] == shape else resize_image(pixels, shape)

    def encode_tile(self, tile: Tile, rgb: np.ndarray) -> FeatureMap:
        """Return the tokens of `tile`, whose pixels are `rgb`."""
        if tile.shape == tile.image_shape:
            return self.feature_map.load()
        return extract_features(np.ascontiguousarray(rgb), self.settings.patches, self.weights, self.settings)


@stored_type("MapResult")
class MapResult:
    """An image's random walk on the maps' prior, and the classes that compete for its pixels."""

    walk: Ref[WalkResult] = stored_as("walk")
    extractor: InstanceExtractor = stored_as("extractor")

    def is_present(self) -> bool:
        """Return whether the maps' model finds that the image contains an object."""
        prior_inputs = self.extractor.prior_inputs
        assert prior_inputs
        return bool(prior_inputs.predictions.is_present[prior_inputs.image_index])

    def load_evidence(self, class_ids: Sequence[int]) -> MapEvidence:
        potentials = self.walk.load().dequantize_potentials() * np.float32(self.is_present())
        assignment = self.extractor.class_assignment
        class_map = (
            assignment.load().class_map if isinstance(assignment, Ref) else np.full((1, 1), assignment)
        )
        return MapEvidence(potentials, convert_to_class_indices(class_map, class_ids))


def convert_to_class_indices(class_map: np.ndarray, class_ids: Sequence[int]) -> np.ndarray:
    """Replace each class ID by 1 + its index in `class_ids`. The background stays 0."""
    table = np.zeros(256, np.uint8)
    table[list(class_ids)] = np.arange(1, len(class_ids) + 1)
    return table[class_map]
