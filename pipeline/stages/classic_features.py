"""Feature stages that use color and dense SIFT instead of a backbone."""

import numpy as np

from cosegment.core.settings import ClassicSettings, RegionSettings
from cosegment.pipeline.records import WorkingImage
from cosegment.pipeline.stage import stage
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.classic import build_classic_functional_space, build_classic_region_graph
from cosegment.tasks.features.codebook import Codebook, FunctionalSpace
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.features.visual_words import MAX_DESCRIPTOR_SAMPLES, fit_visual_words, sample_descriptors


@stage("regions", version=1)
def extract_classic_regions(
    image: Ref[WorkingImage],
    sift: Ref[FeatureMap],
    region_settings: RegionSettings,
    classic_settings: ClassicSettings,
) -> RegionGraph:
    """Compute an image's superpixel graph and Laplacian basis."""
    return build_classic_region_graph(image.load().pixels, sift.load(), region_settings, classic_settings)


@stage("codebook", version=2)
def build_classic_codebook(sift_maps: tuple[Ref[FeatureMap], ...], word_count: int) -> Codebook:
    """Cluster SIFT descriptors from a sample of images into `word_count` visual words."""
    samples_per_image = MAX_DESCRIPTOR_SAMPLES // len(sift_maps)
    descriptors = [
        sample_descriptors(sift.load().to_unit_features(), samples_per_image) for sift in sift_maps
    ]
    return Codebook(fit_visual_words(np.concatenate(descriptors), word_count))


@stage("probes", version=1)
def project_classic_probes(
    image: Ref[WorkingImage],
    regions: Ref[RegionGraph],
    sift: Ref[FeatureMap],
    codebook: Ref[Codebook],
    settings: ClassicSettings,
) -> FunctionalSpace:
    """Project the color and visual-word probe functions onto an image's basis."""
    return build_classic_functional_space(
        image.load().pixels, regions.load(), sift.load(), codebook.load().words, settings
    )
