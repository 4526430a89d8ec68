"""Turns items into bytes and back, and refuses those that would come back changed."""

import base64
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from pubsub.errors import InvalidItem
from pubsub.roundtrip import difference, loss, unknown_part
from triggers._runtime.text import describe

T = TypeVar("T")

MAX_ITEM_BYTES = 128 * 1024 * 1024
MAX_NESTING = 200
"""Set by pydantic's JSON parser."""

CODEC_TAG = b"codec:"
"""Starts a body that is the base64 of what a user's codec wrote."""

_TAGGED = b"~"
_MASK = b'"**********"'
_STAR = ord("*")


@dataclass(frozen=True, slots=True)
class Codec(Generic[T]):
    """Two functions: from an item to bytes, and back."""

    encode: Callable[[T], bytes]
    decode: Callable[[bytes], T]

    def __post_init__(self) -> None:
        if not (callable(self.encode) and callable(self.decode)):
            raise TypeError("a Codec takes two functions: from an item to bytes, and back")


class _PydanticCodec(Generic[T]):
    """An item's body is one line of JSON, tagged if it has values that JSON lacks."""

    def __init__(self, item_type: Any, *, plain_json: bool) -> None:
        try:
            adapter: TypeAdapter[T] = TypeAdapter(item_type)
            adapter.rebuild()
        except PydanticSchemaGenerationError as error:
            raise TypeError(
                f"{error.message.partition('. Set ')[0]}. Declare the queue with "
                "codec=Codec(encode, decode): two functions, from an item to bytes and back"
            ) from None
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
            if body.startswith(CODEC_TAG):
                raise ValueError(
                    "the item was written by a codec: declare the queue with its publisher's codec="
                ) from None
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
                    problem = problem or unknown_part(item, str(error)) or _explain(error)
                    continue
                if not (changed or lost):
                    return body
                problem = problem or lost or changed
        raise InvalidItem(f"it would not reach its handler unchanged: {problem}")

    def _dump(self, item: T, *, tagged: bool, by_alias: bool) -> bytes:
        options: dict[str, Any] = {"by_alias": by_alias, "round_trip": True, "warnings": False}
        if tagged:
            return _TAGGED + to_json(_tag(self._adapter.dump_python(item, **options)))
        return self._to_json(item, **options)


class RawJson(bytes):
    """As a queue's item type: one line of valid JSON, stored byte for byte."""


class _CheckedCodec(Generic[T]):
    """A user's codec, fitted to the queue's format. It tries each item before that is stored."""

    def __init__(self, codec: Codec[T], format: str) -> None:
        self._codec, self._format = codec, format

    def encode(self, item: T) -> bytes:
        try:
            data = self._codec.encode(item)
            if not isinstance(data, bytes):
                raise TypeError(f"encode must return bytes, not {type(data).__name__}")
            copy = self._codec.decode(data)
        except Exception as error:
            raise InvalidItem(f"the queue's codec= failed on it: {describe(error)}") from None
        # Values are not compared, since `==` may be missing or, as for arrays, give no yes or no.
        if type(copy) is not type(item):
            raise InvalidItem(
                f"it is a {type(item).__name__}, and the queue's codec= would deliver a "
                f"{type(copy).__name__}. Convert it first, or make decode give its type"
            )
        if self._format == "wakeq":  # A pack has one line for each item.
            return _within_limit(CODEC_TAG + base64.b64encode(data), "base64")
        try:
            if self._format == "text":
                data.decode()
            elif self._format != "bytes":
                from_json(data)
        except ValueError:
            raise InvalidItem(
                f'format="{self._format}" cannot carry what the queue\'s codec= wrote, '
                'and format="bytes" can'
            ) from None
        return data

    def decode(self, body: bytes) -> T:
        if self._format != "wakeq":
            return self._codec.decode(body)
        if not body.startswith(CODEC_TAG):
            raise ValueError(
                "the item was not written by a codec: give its publisher the queue's codec=, or "
                "declare the format= that another producer writes"
            )
        return self._codec.decode(base64.b64decode(body[len(CODEC_TAG) :], validate=True))


def codec_for(item_type: Any, format: str, own: Codec[Any] | None) -> Codec[Any]:
    """Its `encode` raises `InvalidItem` for an item that cannot be carried."""
    if own:
        checked = _CheckedCodec(own, format)
        return Codec(checked.encode, checked.decode)
    if format == "text":
        return Codec(_encode_text, bytes.decode)
    if format == "bytes":
        return Codec(_encode_bytes, bytes)
    if item_type is RawJson:
        return Codec(_encode_raw_json, RawJson)
    json: _PydanticCodec[Any] = _PydanticCodec(item_type, plain_json=format != "wakeq")
    return Codec(json.encode, json.decode)


def _encode_text(item: object) -> bytes:
    if not isinstance(item, str):
        raise InvalidItem(f'format="text" carries a str, not a {type(item).__name__}')
    try:
        return item.encode()
    except UnicodeEncodeError as error:
        raise InvalidItem(
            f'it has a lone surrogate at position {error.start}, which format="text" cannot carry'
        ) from None


def _encode_bytes(item: object) -> bytes:
    if not isinstance(item, bytes | bytearray | memoryview):
        raise InvalidItem(f'format="bytes" carries bytes, not a {type(item).__name__}')
    return bytes(item)


def _encode_raw_json(item: bytes) -> bytes:
    if b"\n" in item:
        raise InvalidItem("raw JSON must be on one line")
    return _within_limit(item)


def _within_limit(body: bytes, form: str = "JSON") -> bytes:
    if len(body) > MAX_ITEM_BYTES:
        raise InvalidItem(f"it is {len(body):,} bytes as {form}; the limit is {MAX_ITEM_BYTES:,}")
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
