"""Compares an item with its copy part by part, where `==` is too strict or says too little.

The answers name places and types, never values, since a value may be a secret.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel

_Path = tuple[object, ...]


def difference(item: object, copy: object, path: _Path = ()) -> str | None:
    """The first way in which `copy` is not `item`, in words."""
    before, after = _parts(item), _parts(copy)
    if (before is None or after is None) and _equal(item, copy):
        return None
    if _kind(item) is not _kind(copy):
        return f"{_place(path)}, a {type(item).__name__}, would arrive as a {type(copy).__name__}"
    if before is None or after is None or before.keys() != after.keys():
        return f"{_place(path)} would differ"
    for key, part in before.items():
        if found := difference(part, after[key], (*path, key)):
            return found
    return None


def loss(given: object, item: object, path: _Path = ()) -> str | None:
    """What was lost when `given` was validated into `item`, in words."""
    if isinstance(given, Iterator):
        return f"{_place(path)} is an iterator, which can be read only once: make it a list"
    before, after = _parts(given) or {}, _parts(item) or {}
    if isinstance(given, Mapping) and isinstance(item, Mapping) and len(item) < len(given):
        dropped = next(key for key in given if key not in item)
        return f"{_place((*path, dropped))} is not in the queue's type, and would be dropped"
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
