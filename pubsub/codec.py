"""Turns items into bytes and back, and refuses those that would come back changed."""

import base64
import math
from collections import deque
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from pubsub.errors import InvalidItem
from pubsub.roundtrip import difference, loss
from triggers._runtime.text import describe

T = TypeVar("T")

MAX_ITEM_BYTES = 128 * 1024 * 1024
MAX_NESTING = 200
"""Set by pydantic's JSON parser."""

_TAGGED = b"~"
_MASK = b'"**********"'
_STAR = ord("*")
_USUAL_CAUSES = (
    "Masked secrets, excluded fields, subclasses, look-alike members of a union, and tuples or "
    "dates in untyped places do not survive JSON, and a validator runs again on arrival"
)


class Codec(Generic[T]):
    """An item's body is one line of JSON, tagged if it has values that JSON lacks."""

    def __init__(self, item_type: Any, *, plain_json: bool = False) -> None:
        adapter: TypeAdapter[T] = TypeAdapter(item_type)
        adapter.rebuild()
        self._adapter = adapter
        self._to_json = adapter.serializer.to_json
        self._from_json = adapter.validator.validate_json
        self._plain_json = plain_json

    def encode(self, item: T) -> bytes:
        try:
            body = self._to_json(item, by_alias=True, round_trip=True, warnings=False)
            # A secret is written as a row of stars, and a type's own `==` may not notice that.
            # Looking for one star first is much quicker than looking for the row.
            masked = _STAR in body and _MASK in body
            if self._from_json(_within_limit(body), by_name=True) == item and not masked:
                return body
        except InvalidItem:
            raise
        except Exception:
            pass  # The slower way below finds a form that works, or says why none does.
        return _within_limit(self._encode_carefully(item))

    def decode(self, body: bytes) -> T:
        """Raises `ValueError`, or whatever the type's own validators raise."""
        try:
            item: T = self._from_json(body, by_name=True)
        except ValidationError:
            if not body.startswith(_TAGGED):
                raise
            value = _untag(from_json(body[1:]))
            return self._adapter.validate_python(value, strict=False, by_name=True)
        return item

    def _encode_carefully(self, given: T) -> bytes:
        try:
            item = self._adapter.validate_python(given, by_name=True)
        except Exception as error:
            raise InvalidItem(f"it is not of the queue's type: {_explain(error)}") from None
        problem = None
        for tagged in (False,) if self._plain_json else (False, True):
            for by_alias in (True, False):
                try:
                    body = self._dump(item, tagged=tagged, by_alias=by_alias)
                    changed = difference(item, self.decode(body))
                    lost = loss(given, item)
                except Exception as error:
                    problem = problem or _explain(error)
                    continue
                if not (changed or lost):
                    return body
                problem = problem or lost or f"{changed}. {_USUAL_CAUSES}"
        raise InvalidItem(f"it would not reach its handler unchanged: {problem}")

    def _dump(self, item: T, *, tagged: bool, by_alias: bool) -> bytes:
        options: dict[str, Any] = {"by_alias": by_alias, "round_trip": True, "warnings": False}
        if tagged:
            return _TAGGED + to_json(_tag(self._adapter.dump_python(item, **options)))
        return self._to_json(item, **options)


class RawJson(bytes):
    """As a queue's item type: one line of valid JSON, stored byte for byte."""


class _RawCodec(Codec[Any]):
    def encode(self, item: bytes) -> bytes:
        if b"\n" in item:
            raise InvalidItem("raw JSON must be on one line")
        return _within_limit(item)

    def decode(self, body: bytes) -> bytes:
        return RawJson(body)


def codec_for(item_type: Any, *, plain_json: bool) -> Codec[Any]:
    return _RawCodec(bytes) if item_type is RawJson else Codec(item_type, plain_json=plain_json)


def _within_limit(body: bytes) -> bytes:
    if len(body) > MAX_ITEM_BYTES:
        raise InvalidItem(f"it is {len(body):,} bytes as JSON; the limit is {MAX_ITEM_BYTES:,}")
    return body


def _explain(error: Exception) -> str:
    text = describe(error)
    if any(sign in text.lower() for sign in ("recursion", "depth exceeded", "circular")):
        return f"it contains itself, or is nested more than {MAX_NESTING} deep"
    return text


def _tag(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, dict):
        return {key: _tag(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [_tag(inner) for inner in value]
    return value


def _untag(value: Any) -> Any:
    match value:
        case {"$bytes": str(text)} if len(value) == 1:
            return base64.b64decode(text)
        case {"$float": str(text)} if len(value) == 1:
            return float(text)
        case dict():
            return {key: _untag(inner) for key, inner in value.items()}
        case list():
            return [_untag(inner) for inner in value]
    return value
