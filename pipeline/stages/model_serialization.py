"""Conversion between a fitted model with its training images and the arrays of model.zarr."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from types import NoneType
from typing import Any, get_args

import numpy as np

from cosegment.core.run_length import RunLengthArray
from cosegment.core.schema import SchemaError, get_stored_fields, to_arguments
from cosegment.pipeline.stage import stage
from cosegment.pipeline.stages.functional_maps import ImageGraphRecord, LatentBasisRecord, MapBatchRefs
from cosegment.pipeline.stages.model import FitResult
from cosegment.storage.models.model_zarr import OMITTED_WHEN_EMPTY, SerializedModel, concatenate_padded
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.model.predict import SegmentationModel


@stage("model_arrays", version=1)
def serialize_graph_shard(
    first_index: int,
    regions: tuple[Ref[RegionGraph], ...],
    graph_record: Ref[ImageGraphRecord],
    map_batches: MapBatchRefs,
    latent: Ref[LatentBasisRecord] | None,
) -> SerializedModel:
    """Serialize consecutive images and their outgoing maps, which are independent of annotations."""
    region_graphs = [ref.load() for ref in regions]
    graph = graph_record.load().graph
    stop_index = first_index + len(region_graphs)
    edges = slice(graph.get_outgoing_edges(first_index).start, graph.get_outgoing_edges(stop_index - 1).stop)
    label_maps = [RunLengthArray.from_array(region_graph.labels) for region_graph in region_graphs]
    arrays = {
        "basis": concatenate_padded([region_graph.basis.vectors[None] for region_graph in region_graphs]),
        "area": concatenate_padded([region_graph.area[None] for region_graph in region_graphs]),
        "maps": np.concatenate([batch.load() for batch in map_batches]),
        "source": graph.sources[edges],
        "target": graph.targets[edges],
        "weight": graph.weights[edges],
        "outline_size": np.array([label_map.shape for label_map in label_maps]),
        "outline_runs": np.array([len(label_map.values) for label_map in label_maps]),
        "outline_region": np.concatenate([label_map.values for label_map in label_maps]),
        "outline_length": np.concatenate([label_map.lengths for label_map in label_maps]),
    }
    if latent:
        arrays["latent"] = latent.load().basis[first_index:stop_index]
    return SerializedModel((), arrays, {})


@stage("model_arrays", version=1)
def serialize_model(fit_result: Ref[FitResult]) -> SerializedModel:
    """Serialize a model's parameters and its predictions on the training images."""
    predictions = fit_result.load().predictions
    values = dict(_flatten_record(fit_result.load().model.load()))
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray) and value.size}
    arrays["functions"] = concatenate_padded([scores[None] for scores in predictions.foreground_scores])
    arrays["present"] = predictions.is_present
    if predictions.class_scores:
        arrays["scores"] = concatenate_padded([scores[None] for scores in predictions.class_scores])
    scalars = {name: value for name, value in values.items() if not isinstance(value, np.ndarray)}
    return SerializedModel((), arrays, {"figures": scalars})


def deserialize_model(serialized: SerializedModel) -> SegmentationModel:
    """Build a model from the contents of model.zarr.

    Raises
    ------
    SchemaError
        If a value is missing or unknown.
    """
    scalars = serialized.attributes["figures"]
    values = serialized.arrays | scalars
    model = _unflatten_record(SegmentationModel, values)
    if unknown := scalars.keys() & values.keys():
        raise SchemaError(f"the model has the unknown figure {min(unknown)!r}")
    return model


def _flatten_record(record: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is not None, under the stored names of its path joined by underscores."""
    for name, value in get_stored_fields(record).items():
        if is_dataclass(value):
            yield from _flatten_record(value, f"{prefix}{name}_")
        elif value is not None:
            yield prefix + name, value


def _unflatten_record(record_type: Any, values: dict[str, Any], prefix: str = "") -> Any:
    """Invert `_flatten_record`, and remove the entries that are used from `values`."""
    stored_fields = {}
    for field in fields(record_type):
        stored_name = field.metadata["stored_name"]
        path = prefix + stored_name
        member_types = get_args(field.type) or (field.type,)
        if nested_type := next(filter(is_dataclass, member_types), None):
            is_none = NoneType in member_types and not any(name.startswith(f"{path}_") for name in values)
            stored_fields[stored_name] = (
                None if is_none else _unflatten_record(nested_type, values, f"{path}_")
            )
        elif path in values:
            stored_fields[stored_name] = values.pop(path)
        elif path in OMITTED_WHEN_EMPTY:
            stored_fields[stored_name] = np.zeros(0, np.float32)
    return record_type(**to_arguments(record_type, stored_fields))
