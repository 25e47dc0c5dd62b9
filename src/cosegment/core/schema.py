"""Stored names of record types and their fields.

The store, `model.zarr` and the JSON files of an output directory contain only the names declared here.
Renaming a Python class or field therefore changes no stored byte and no task key. Changing a stored name
changes a file format, and needs a migration.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, dataclass_transform

import msgspec

type Migration = Callable[[dict[str, Any]], dict[str, Any]]


class SchemaError(ValueError):
    """Stored data has a missing or an unknown field."""


@dataclass(frozen=True)
class Schema:
    """The stored form of a record type.

    Attributes
    ----------
    name : str
        Stored name of the type.
    attributes : dict
        Python attribute name for each stored field name, in declaration order.
    required : frozenset of str
        Stored names of the fields that every release has written.
    migrate : callable or None
        Converts the stored fields of an earlier release to the current ones.
    """

    name: str
    attributes: dict[str, str]
    required: frozenset[str]
    migrate: Migration | None


def stored_as(
    name: str,
    *,
    default: Any = MISSING,
    default_factory: Any = MISSING,
    added_in: str | None = None,
    repr: bool = True,
    metadata: Mapping[str, Any] | None = None,
) -> Any:
    """Declare a field of a `stored_type`.

    Parameters
    ----------
    name : str
        Name under which the field is serialized.
    default, default_factory, repr, metadata : optional
        As in `dataclasses.field`.
    added_in : str, optional
        First release that wrote the field. Data that lacks such a field gets its default.
        Without `added_in`, a missing field is an error even if it has a default.
    """
    metadata = {**(metadata or {}), "stored_name": name, "added_in": added_in}
    return field(default=default, default_factory=default_factory, repr=repr, metadata=metadata)


@dataclass_transform(frozen_default=True, field_specifiers=(stored_as,))
def stored_type[T](name: str, *, migrate: Migration | None = None) -> Callable[[type[T]], type[T]]:
    """Declare a frozen dataclass that is stored, or hashed into task keys.

    Parameters
    ----------
    name : str
        Name under which the type is serialized. Every field must be declared with `stored_as`.
    migrate : callable, optional
        Receives the serialized fields of any release, by stored name, and returns the current ones.
    """

    def decorator(cls: Any) -> Any:
        cls = dataclass(frozen=True)(cls)
        attributes = {}
        required = set()
        for declared in fields(cls):
            stored_name = declared.metadata.get("stored_name")
            if stored_name is None or stored_name in attributes:
                raise TypeError(f"{cls.__name__}.{declared.name} must have a unique name from stored_as.")
            attributes[stored_name] = declared.name
            if not declared.metadata["added_in"]:
                required.add(stored_name)
        cls.__schema__ = Schema(name, attributes, frozenset(required), migrate)
        return cls

    return decorator


def get_schema(record_type: type) -> Schema | None:
    """Return the schema that `stored_type` declared for exactly this type, or None."""
    return vars(record_type).get("__schema__")


def get_stored_fields(instance: Any) -> dict[str, Any]:
    """Return the field values of a record by stored name, in declaration order."""
    return {name: getattr(instance, attribute) for name, attribute in instance.__schema__.attributes.items()}


def to_arguments(record_type: Any, stored_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Convert values by stored name to the keyword arguments of `record_type`.

    Raises
    ------
    SchemaError
        If a field is unknown or missing, and no migration declares it.
    """
    schema: Schema = record_type.__schema__
    if schema.migrate:
        stored_fields = schema.migrate(dict(stored_fields))
    if unknown := stored_fields.keys() - schema.attributes.keys():
        raise SchemaError(f"{schema.name} has the unknown field {min(unknown)!r}")
    if missing := schema.required - stored_fields.keys():
        raise SchemaError(f"{schema.name} lacks the field {min(missing)!r}")
    return {schema.attributes[name]: value for name, value in stored_fields.items()}


def from_json_fields[T](record_type: type[T], stored_fields: Mapping[str, Any]) -> T:
    """Build a record from a decoded JSON object, and validate each value against its annotation.

    Raises
    ------
    ValueError
        If a field is unknown, missing or of the wrong type.
    """
    return msgspec.convert(to_arguments(record_type, stored_fields), record_type, str_keys=True)
