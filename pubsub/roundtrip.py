"""Compares an item with its copy part by part, where `==` is too strict or says too little.

The answers name places and types, never values, since a value may be a secret.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

_Path = tuple[object, ...]

_MAX_DEPTH = 200


def difference(item: object, copy: object, path: _Path = (), parent: object = None) -> str | None:
    """The first way in which `copy` is not `item`, and its fix, in words."""
    before, after = _parts(item), _parts(copy)
    if (before is None or after is None) and _equal(item, copy):
        return None
    fix = _fix_for_hidden_value(item, path, parent)
    if _kind(item) is not _kind(copy):
        change = f"a {type(item).__name__}, would arrive as a {type(copy).__name__}"
        return f"{_place(path)}, {change}. {fix or _fix_for_type(item, copy)}"
    if before is not None and after is not None and before.keys() == after.keys():
        for key, part in before.items():
            if found := difference(part, after[key], (*path, key), item):
                return f"{_place(path)} would differ. {fix}" if fix else found
        return None
    if isinstance(item, Mapping) and not all(isinstance(key, str) for key in item):
        fix = fix or "JSON's keys are strings: declare their type, as in dict[int, str]"
    fix = fix or (
        "Validators run again on arrival: make each leave its own result unchanged, and make each "
        "serializer write the whole value"
    )
    return f"{_place(path)} would differ. {fix}"


def _fix_for_hidden_value(item: object, path: _Path, parent: object) -> str | None:
    if isinstance(item, SecretStr | SecretBytes | Secret):
        return "A secret is stored as stars: reveal it in a field_serializer, or publish its name"
    if isinstance(parent, BaseModel):
        if path[-1] in (parent.__pydantic_private__ or {}):
            return "A private attribute is not stored: make it a field, or leave it at its default"
        field = type(parent).model_fields.get(str(path[-1]))
        if field and field.exclude:
            return "An excluded field is not stored: remove exclude=, or leave it at its default"
    return None


def _fix_for_type(item: object, copy: object) -> str:
    name = type(item).__name__
    if isinstance(copy, str | int | float | list | dict | None):
        return f"Declare that place as {name} in the queue's type, or convert the value first"
    if isinstance(item, type(copy)):
        return f"Name the subclass {name} in the queue's type, in a union if there are several"
    return "If they are members of a union, give each a Literal field that tells them apart"


def unknown_part(item: object, error: str, path: _Path = ()) -> str | None:
    """Where the value is whose type pydantic's `error` calls unknown, and the fix, in words."""
    if "unknown type" not in error or len(path) > _MAX_DEPTH:
        return None
    if repr(type(item)) in error:
        return (
            f"{_place(path)} is a {type(item).__name__}, which pydantic cannot write. Convert it "
            "first, or declare the queue with codec=Codec(encode, decode)"
        )
    for key, part in (_parts(item) or {}).items():
        if found := unknown_part(part, error, (*path, key)):
            return found
    return None


def loss(given: object, item: object, path: _Path = ()) -> str | None:
    """What was lost when `given` was validated into `item`, in words."""
    if isinstance(given, Iterator):
        return f"{_place(path)} is an iterator, which can be read only once: make it a list"
    before, after = _parts(given) or {}, _parts(item) or {}
    if isinstance(given, Mapping) and isinstance(item, Mapping) and len(item) < len(given):
        dropped = next(key for key in given if key not in item)
        return (
            f"{_place((*path, dropped))} is not in the queue's type, and would be dropped. "
            "Add it to the type, or leave it out"
        )
    for key, part in before.items():
        if found := loss(part, after.get(key), (*path, key)):
            return found
    return None


def _parts(value: Any) -> Mapping[Any, object] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, BaseModel):
        fields = {name: vars(value).get(name) for name in type(value).model_fields}
        return fields | (value.model_extra or {}) | (value.__pydantic_private__ or {})
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _kind(value: object) -> type:
    """As for `==`, any mapping is like any other, and `Box[int]` is like `Box`."""
    if isinstance(value, BaseModel):
        return value.__pydantic_generic_metadata__["origin"] or type(value)
    return next((kind for kind in (Mapping, list, tuple) if isinstance(value, kind)), type(value))


def _equal(item: object, copy: object) -> bool:
    if isinstance(item, datetime) and isinstance(copy, datetime):
        # In the hour that repeats when daylight saving ends, `==` across zones is always false.
        same_reading = item.replace(tzinfo=None) == copy.replace(tzinfo=None)
        return same_reading and item.utcoffset() == copy.utcoffset()
    both_nan = item != item and copy != copy
    return bool(item == copy or both_nan)


def _place(path: _Path) -> str:
    return repr(".".join(map(str, path))[:200]) if path else "the item"
