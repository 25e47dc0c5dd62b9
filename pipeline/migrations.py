"""Migrations of the job records of store formats 1 and 2. They operate on serialized field values."""

import json
from typing import Any

import numpy as np

from cosegment.core.schema import from_json_fields, stored_as, stored_type
from cosegment.pipeline.request import RunRequest
from cosegment.storage.store.serialization import Ref, SerializedRecord
from cosegment.tasks.supervision.annotations import CorrectedLabels

PACKED_CLASS_BIT_COUNT = 8  # Low bits of a packed uint32 label that hold the class ID.


@stored_type("PackedLabelsRef")
class PackedLabelsRef:
    """A reference to the corrected labels of store format 2, which loads them as `CorrectedLabels`.

    Attributes
    ----------
    array : Ref
        Array of shape (H, W): uint8 class IDs, or uint32 values with the instance ID above the class ID.
    """

    array: Ref[np.ndarray] = stored_as("array")

    @property
    def key(self) -> str:
        """The store key of the array."""
        return self.array.key

    def load(self) -> CorrectedLabels:
        """Load and unpack the array."""
        packed = self.array.load()
        if packed.dtype == np.uint8:
            return CorrectedLabels(packed)
        return CorrectedLabels(packed.astype(np.uint8), (packed >> PACKED_CLASS_BIT_COUNT).astype(np.uint16))


def migrate_entry(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the seven annotation fields of an earlier job entry to two `ImageAnnotation` values."""
    if "annotation" in fields:
        return fields
    instances_key = fields.pop("parts", None)  # Format 1 has no instances, boxes or class maps.
    has_boxes = fields.pop("boxed", False)

    def serialize_annotation(annotation_type: str | None, seeds_key: str | None, map_key: str | None) -> Any:
        keys = {"seeds": seeds_key, "instances": instances_key}
        refs = {name: key and {"ref": key} for name, key in keys.items()}
        labels = map_key and {"type": "PackedLabelsRef", "fields": {"array": {"ref": map_key}}}
        values = {"type": annotation_type, "has_boxes": has_boxes, "corrected_labels": labels}
        return {"type": "Annotation", "fields": values | refs}

    fields["annotation"] = serialize_annotation(
        fields.pop("label"), fields.pop("marks"), fields.pop("painted", None)
    )
    fields["input_annotation"] = serialize_annotation(fields.pop("given_label"), fields.pop("given"), None)
    return fields


def migrate_job(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON text in an earlier job's request to a `RunRequest`."""
    if isinstance(text := fields.get("request"), str):
        request = from_json_fields(RunRequest, json.loads(text)) if text else RunRequest()
        fields["request"] = json.loads(SerializedRecord(request).header)
    return fields
