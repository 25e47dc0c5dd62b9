"""Resolve the stored name of a record type to its class."""

import importlib
from functools import cache
from typing import Any

from cosegment.core.schema import SchemaError, get_schema

# The stored names that each module under `cosegment` declares. A store is untrusted input, so reading one
# imports only these modules and instantiates only these types. Types that are only hashed are not listed.
RECORD_MODULES = {
    "core.bounding_box": "Box",
    "core.settings": "ClassicSettings ClipSettings CouplingSettings EncoderSettings JointSettings "
    "MapSettings NetworkSettings RegionSettings Settings SharingSettings WalkSettings",
    "pipeline.annotation": "Annotation",
    "pipeline.job": "Entry Fitted Job Outcome PhotoOutcome",
    "pipeline.migrations": "PackedLabelsRef",
    "pipeline.records": "Mask Picture Preview Summary TransparentPicture",
    "pipeline.request": "Request",
    "pipeline.stages.decode": "Reading",
    "pipeline.stages.functional_maps": "Latent Links",
    "pipeline.stages.instances": "Contest",
    "pipeline.stages.model": "Found",
    "pipeline.stages.pixel_training": "PixelFit TrainingImage",
    "pipeline.stages.prescan": "Survey",
    "pipeline.stages.random_walker": "Walked",
    "storage.models.model_zarr": "ModelFile",
    "tasks.features.codebook": "Space Vocabulary",
    "tasks.features.feature_map": "Encoding",
    "tasks.features.laplacian_basis": "Basis",
    "tasks.features.regions": "Borders Regions",
    "tasks.functional_maps.image_graph": "ImageGraph",
    "tasks.instances.extraction": "Instances",
    "tasks.model.multiclass": "Classes",
    "tasks.model.predict": "Model",
    "tasks.model.presence": "Standard",
    "tasks.networks.sam2": "Sam2Embedding Sam2Features",
    "tasks.numerics.ridge": "LinearFit",
    "tasks.pixel_classifier.classifier": "PixelClassifier",
    "tasks.pixel_classifier.sampling": "AnnotatedTile PixelSamples",
    "tasks.pixel_classifier.segmentation": "Fusion PixelModel PixelPrediction",
    "tasks.pixel_classifier.tiling": "Tile WorkingScale",
    "tasks.postprocessing.cooccurrence": "Witnesses",
    "tasks.postprocessing.linear_refiner": "Sharpening",
    "tasks.postprocessing.predictions": "Findings",
    "tasks.random_walker.coupling": "Target",
    "tasks.random_walker.solver": "Walk",
    "tasks.refinement.roi": "CloseUp",
    "tasks.supervision.annotations": "CorrectedLabels Parts",
    "tasks.supervision.kernel_regression": "Examples Regression",
    "tasks.supervision.supervised_model": "Teaching",
    "tasks.video.exemplar": "Exemplar",
    "tasks.video.optical_flow": "Motion",
}


def get_short_name(stored_name: str) -> str:
    """Return `stored_name` without the `module:` prefix that store format 1 wrote."""
    return stored_name.rpartition(":")[2]


@cache
def resolve_record_type(stored_name: str) -> Any:
    """Return the class that is stored as `stored_name`, or raise `SchemaError`."""
    short_name = get_short_name(stored_name)
    for module_name, short_names in RECORD_MODULES.items():
        if short_name in short_names.split():
            for value in vars(importlib.import_module(f"cosegment.{module_name}")).values():
                schema = get_schema(value) if isinstance(value, type) else None
                if schema and get_short_name(schema.name) == short_name:
                    return value
    raise SchemaError(f"{stored_name} is not a record type")
