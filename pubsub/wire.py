"""The text of a message: a pack of items, or bare JSON. See docs/wire-format.md."""

import base64
import codecs
import functools
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import orjson
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from pubsub.errors import InvalidItem, NewerFormat, Unreadable
from pubsub.stores.base import MAX_MESSAGE_BYTES, Message
from pubsub.stores.rules import BLOB_NAME
from triggers._runtime.text import describe

VERSION = 1
MAX_PACK_ITEMS = 1000
MAX_UNPACKED_BYTES = 1024 * 1024
MAX_ID_LENGTH = 256
MAX_TRACE_LENGTH = 600
ROOM_FOR_NOTES = 2048
"""What a publisher leaves free in a message, for a listener's notes on retries and failures."""

_PREFIX = re.compile(r"wakeq:([0-9]{1,9}):")
_LONGEST_PLAIN = 4096
# XML forbids most of these, and a parser may rewrite a CR or trim the text's end.
_UNSAFE_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")

# Whatever a header holds, one item's header must fit a message again, with larger counters.
_Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
_Trace = Annotated[str, AfterValidator(lambda trace: trace[:MAX_TRACE_LENGTH])]
_Count = Annotated[int, Field(ge=0), AfterValidator(lambda count: min(count, 2**31))]
_Time = Annotated[float, Field(ge=0, lt=2**35)]


@dataclass(slots=True)
class Death:
    """Why and when an item became a dead letter."""

    reason: str
    at: _Time


@dataclass(slots=True)
class Pack:
    """One message's items. All but `bodies` is the header, and the counters hold for every item."""

    ids: Annotated[list[_Id], Field(min_length=1, max_length=MAX_PACK_ITEMS)]
    enqueued: _Time
    bodies: list[bytes] = field(default_factory=list)
    traces: list[_Trace | None] | None = None
    delay: _Count = 0
    attempts: _Count = 0
    """Attempts that have failed."""
    crashes: _Count = 0
    """How often the items came back because a lease ran out."""
    reads: _Count = 0
    """How many of this message's reads the other counters account for."""
    alone: bool = False
    """Its item was started with no other running, so a crash is its own."""
    blob: Annotated[str, Field(pattern=f"^{BLOB_NAME.pattern}$")] | None = None
    blob_bytes: _Count = 0
    death: Death | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def piece(self, indexes: Sequence[int]) -> "Pack":
        """Some of the items, as a message that nobody has read yet."""
        return replace(
            self,
            ids=[self.ids[i] for i in indexes],
            bodies=[self.bodies[i] for i in indexes] if self.bodies else [],
            traces=self.traces and [self.traces[i] for i in indexes],
            reads=0,
            alone=False,
        )

    def pieces(self, indexes: Sequence[int], size: int) -> list["Pack"]:
        return [self.piece(indexes[i : i + size]) for i in range(0, len(indexes), size)]


_HEADER = [name for name in Pack.__slots__ if name not in ("bodies", "enqueued")]


def encode(pack: Pack) -> str | None:
    """The message's text, which may be too long to store; None if past a pack's limits."""
    bodies = [] if pack.blob else pack.bodies
    if len(pack) > MAX_PACK_ITEMS or sum(map(len, bodies)) > MAX_UNPACKED_BYTES:
        return None
    header = {name: value for name in _HEADER if (value := getattr(pack, name))}
    header["enqueued"] = round(pack.enqueued, 6)
    content = b"\n".join([orjson.dumps(header), *bodies])
    if len(content) > MAX_UNPACKED_BYTES:
        return None
    if len(content) <= _LONGEST_PLAIN:
        text = content.decode(errors="replace")
        if not (_UNSAFE_IN_XML.search(text) or "\ufffd" in text or text[-1].isspace()):
            return f"wakeq:{VERSION}:text:{text}"
    return f"wakeq:{VERSION}:zlib:{base64.b64encode(zlib.compress(content, 1)).decode()}"


def encode_if_it_fits(pack: Pack) -> str | None:
    text = encode(pack)
    return text if text and len(text) <= MAX_MESSAGE_BYTES else None


def encode_bare(body: bytes, format: str) -> str:
    if format == "base64":
        text = base64.b64encode(body).decode()
    else:
        text = body.decode().replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")
    if (size := len(text.encode())) > MAX_MESSAGE_BYTES:
        raise InvalidItem(
            f"it is {size:,} bytes as {format}, and a message holds {MAX_MESSAGE_BYTES:,}; "
            "only the wakeq format can carry larger items"
        )
    return text


def is_bare(message: Message) -> bool:
    return not _PREFIX.match(message.text)


def decode(message: Message) -> Pack:
    """Raises `NewerFormat` or `Unreadable`, and nothing else."""
    prefix = _PREFIX.match(message.text)
    if not prefix:
        return _single(message, _bare_json(_bytes_of(message.text)))
    if int(prefix[1]) > VERSION:
        raise NewerFormat(f"format {prefix[1]} needs a later wakeq; this one reads {VERSION}")
    encoding, _, payload = message.text[prefix.end() :].partition(":")
    if int(prefix[1]) != VERSION or encoding not in ("text", "zlib"):
        raise Unreadable(f"the format {message.text[: prefix.end()] + encoding[:20]!r} is unknown")
    return _unpack(_bytes_of(payload) if encoding == "text" else _inflate(payload))


def verbatim(message: Message) -> Pack:
    """A message that cannot be read, whole, as one item."""
    return _single(message, _bytes_of(message.text))


def _bytes_of(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _single(message: Message, body: bytes) -> Pack:
    return Pack([message.id], message.inserted, [body])


def _bare_json(data: bytes) -> bytes:
    if body := _if_json(data):
        return body
    try:
        body = _if_json(base64.b64decode(b"".join(data.split()), validate=True))
    except ValueError:
        body = None
    if not body:
        raise Unreadable("the message is neither a wakeq message, JSON, nor base64 of JSON")
    return body


def _if_json(data: bytes) -> bytes | None:
    body = data.removeprefix(codecs.BOM_UTF8)
    try:
        from_json(body)  # The parser that will read the item, so that the two agree.
    except ValueError:
        return None
    return body


def _inflate(payload: str) -> bytes:
    inflater = zlib.decompressobj()
    try:
        content = inflater.decompress(base64.b64decode(payload), MAX_UNPACKED_BYTES + 1)
    except (ValueError, zlib.error) as error:
        raise Unreadable(f"the pack is damaged: {describe(error)}") from None
    if len(content) > MAX_UNPACKED_BYTES:
        raise Unreadable(f"the pack unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")
    if not inflater.eof:
        raise Unreadable("the pack is cut short")
    return content


def prepare_to_decode() -> None:
    """Build the header's validator now, so that a listener's first item does not wait for it."""
    _header_reader()


@functools.cache
def _header_reader() -> TypeAdapter[Pack]:
    return TypeAdapter(Pack)


def _unpack(content: bytes) -> Pack:
    header, _, rest = content.partition(b"\n")
    try:
        pack = _header_reader().validate_json(header)
    except ValidationError as error:
        raise Unreadable(f"the pack's header is invalid: {describe(error)}") from None
    if pack.blob:
        pack.bodies, count = [], 1
    else:
        pack.bodies = [rest] if len(pack) == 1 else rest.split(b"\n")
        count = len(pack.bodies)
    if count != len(pack) or (pack.traces and len(pack.traces) != count):
        raise Unreadable(f"the pack has {count} items, and its header does not match")
    return pack
