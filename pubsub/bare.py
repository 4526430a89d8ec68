"""Messages that hold one item and no pack, as other producers and consumers write them."""

import base64
import codecs
import math
import re
from decimal import Decimal
from typing import Any, Literal

from pydantic_core import from_json, to_json

from pubsub.errors import InvalidItem, Unreadable
from pubsub.queue import Queue
from pubsub.stores.base import MAX_MESSAGE_BYTES, Message

PACK_PREFIX = re.compile(r"wakeq:([0-9]{1,9}):")
"""Starts every message that is not bare."""
# XML forbids most of these, and a parser may rewrite a CR or trim the text's end.
UNSAFE_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")
_DIGITS_AND_E = re.compile(rb"[0-9]+[eE][0-9]+")
_HUGE_EXPONENT = re.compile(rb"[eE]\+?[0-9]{3}")
_NAME_A_FORMAT = (
    'Declare the queue with format="text" to get the text as it is, or with format="bytes" to get '
    "the bytes behind its base64"
)

BareForm = Literal["text", "base64"]
"""How a bare message holds its item's body: as it is, or in base64."""
FORMS: dict[str, BareForm] = {
    "json": "text",
    "text": "text",
    "base64": "base64",
    "bytes": "base64",
}
"""The form that each of a queue's bare formats writes."""


def encode(body: bytes, format: str) -> str:
    """Raises `InvalidItem` unless a message can carry this body unchanged."""
    text = text_of(body, FORMS[format])
    if format == "json":
        text = text.replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")
    elif format == "text":
        _check_text(text)
    if (size := len(text.encode())) > MAX_MESSAGE_BYTES:
        raise InvalidItem(
            f"it is {size:,} bytes as {format}, and a message holds {MAX_MESSAGE_BYTES:,}; "
            "only the wakeq format can carry larger items"
        )
    return text


def text_of(body: bytes, form: BareForm) -> str:
    return (base64.b64encode(body) if form == "base64" else body).decode(errors="replace")


def _check_text(text: str) -> None:
    if unsafe := UNSAFE_IN_XML.search(text):
        problem = (
            f"it has U+{ord(unsafe[0]):04X} at position {unsafe.start()}, which the XML that "
            "carries a message forbids or rewrites"
        )
    elif prefix := PACK_PREFIX.match(text):
        problem = f"it starts with {prefix[0]!r}, so it would be taken for a wakeq message"
    else:
        return
    raise InvalidItem(f'{problem}; format="text" cannot carry it, and format="bytes" can')


def is_bare(message: Message) -> bool:
    return not PACK_PREFIX.match(message.text)


def read(text: str, queue: Queue[Any] | None) -> tuple[bytes, BareForm]:
    """Its item's body, and the form that it came in. Raises `Unreadable`."""
    data, format = bytes_of(text), queue and queue.format
    if format == "text":
        return data, "text"
    if format != "bytes" and (body := _if_json(data, queue)):
        return body, "text"
    try:
        decoded = base64.b64decode(b"".join(data.split()), validate=True)
    except ValueError:
        if format == "bytes":
            raise Unreadable(
                'the message is not base64, which format="bytes" needs. Declare the queue with '
                'format="text" to get the text as it is'
            ) from None
        decoded = b""
    if format == "bytes":
        return decoded, "base64"
    if body := _if_json(decoded, queue):
        return body, "base64"
    raise Unreadable(
        f"the message is neither a wakeq message, JSON, nor base64 of JSON. {_NAME_A_FORMAT}"
    )


def _if_json(data: bytes, queue: Queue[Any] | None) -> bytes | None:
    """Raises `Unreadable` for what is JSON only by chance, such as the hex id 47e9120553."""
    body = data.removeprefix(codecs.BOM_UTF8)
    try:
        value = from_json(body)  # The codec uses the same parser, so the two agree on what is JSON.
    except ValueError:
        return None
    if isinstance(value, float) and not _is_intact(value, body.strip(), queue):
        raise Unreadable(
            f"the message reads as a number that overflows or changes when parsed. {_NAME_A_FORMAT}"
        )
    if _HUGE_EXPONENT.search(body) and to_json(value).count(b"Infinity") > body.count(b"Infinity"):
        raise Unreadable(
            "the message holds a number that overflows when parsed; if that is an id, its "
            f"producer must put it in quotes. {_NAME_A_FORMAT}"
        )
    if queue and queue.item_type in (str, bytes) and isinstance(value, int | float):
        raise Unreadable(f"the message reads as JSON that is not a string. {_NAME_A_FORMAT}")
    return body


def _is_intact(number: float, written: bytes, queue: Queue[Any] | None) -> bool:
    if not math.isfinite(number):
        return False
    if queue and queue.is_typed:  # Its type says whether a rounded number is wanted.
        return True
    if _DIGITS_AND_E.fullmatch(written):  # This is a hex id, unless it is how JSON is written.
        return written == to_json(number).replace(b"+", b"")
    try:
        return Decimal(written.decode()) == Decimal(repr(number))
    except ArithmeticError:  # Even a decimal cannot hold its exponent.
        return False


def bytes_of(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
