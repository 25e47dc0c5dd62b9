"""The paths and options that a run was started with."""

from typing import Any

from cosegment.core.schema import get_schema, get_stored_fields, stored_as, stored_type


@stored_type("Request")
class RunRequest:
    """The `request` object of run.json.

    The fields are the options of the same names, except as listed. A path is None for in-memory data,
    and contains no credentials.

    Attributes
    ----------
    unused_annotations : dict
        Names of the annotations that were not used, by reason.
    category_ids : dict of str to int
        The COCO category ID of each class name. Empty if these equal the class IDs.
    stored_size : tuple of int
        Size of a video's frames as stored, before rotation and aspect-ratio correction.
    edited_files : tuple of str
        Files of the output directory that hold the user's edits and were read as annotations.
    """

    photos: str | None = stored_as("photos", default=None)
    masks: str | None = stored_as("masks", default=None)
    scribbles: str | None = stored_as("scribbles", default=None)
    label: str | None = stored_as("label", default=None)
    scribble_colors: str | None = stored_as("scribble_colors", default=None)
    groups: bool = stored_as("groups", default=False)
    empty_masks: str | None = stored_as("empty_masks", default=None, added_in="0.2.0")
    channels: tuple[int, ...] = stored_as("channels", default=(), added_in="0.2.0")
    unused_annotations: dict[str, tuple[str, ...]] = stored_as(
        "unused_labels", default_factory=dict, added_in="0.2.0"
    )
    boxes: str | None = stored_as("boxes", default=None, added_in="0.2.0")
    objects: int | None = stored_as("objects", default=None, added_in="0.2.0")
    model: str | None = stored_as("model", default=None, added_in="0.2.0")
    stored_size: tuple[int, int] | None = stored_as("stored_size", default=None, added_in="0.2.0")
    merge_classes: dict[str, tuple[str, ...]] = stored_as(
        "merge_classes", default_factory=dict, added_in="0.2.0"
    )
    category_ids: dict[str, int] = stored_as("category_ids", default_factory=dict, added_in="0.2.0")
    edited_files: tuple[str, ...] = stored_as("edited_files", default=(), added_in="0.2.0")

    def to_json_fields(self) -> dict[str, Any]:
        """Return the fields by stored name. Optional fields are omitted when they are empty."""
        schema = get_schema(RunRequest)
        assert schema
        return {
            name: value for name, value in get_stored_fields(self).items() if value or name in schema.required
        }
