"""A pack of items, and its text as a message. See docs/wire-format.md."""

import base64
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Annotated, Any, Literal, Required

import orjson
from isal import isal_zlib
from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from pubsub import bare
from pubsub.bare import BareForm
from pubsub.codec import CODEC_TAG
from pubsub.errors import NewerFormat, Unreadable
from pubsub.headers import (
    MAX_TRACE_LENGTH,
    NO_HEADERS,
    TRACE_HEADERS,
    Headers,
    ReadOnlyHeaders,
    check_headers,
)
from pubsub.queue import Queue
from pubsub.stores.base import MAX_MESSAGE_BYTES, Message
from pubsub.stores.rules import BLOB_NAME
from triggers._runtime.text import describe

VERSION = 2
"""The latest format. Only jobs, turns, headers and a user's codec need it; the rest is format 1."""
MAX_PACK_ITEMS = 1000
MAX_UNPACKED_BYTES = 1024 * 1024
MAX_ID_LENGTH = 256
MAX_JOB_ID_LENGTH = 128
_MAX_REASON_LENGTH = 6000
_MAX_TRACEBACK_BYTES = 6000
_MAX_EARLIER_FAILURES = 4
_MAX_EARLIER_REASON = 200
MAX_UNKNOWN_BYTES = 4096
"""The limit on the fields that a rewrite keeps without knowing them."""
ROOM_FOR_NOTES = 2048
"""What a publisher leaves free in a message, for a listener's notes on retries and failures."""

_MAX_PLAIN_BYTES = 4096
# Every field is bounded, so that any one item that was read fits a message when it is rewritten.
_Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
_Count = Annotated[int, Field(ge=0), AfterValidator(lambda count: min(count, 2**31))]
_Headers = Annotated[dict[str, str], AfterValidator(check_headers)]


def _in_seconds(time: float) -> float:
    if time >= 2**35:
        raise ValueError("it looks like milliseconds, and must be seconds since the epoch")
    return time


_Time = Annotated[float, Field(ge=0), AfterValidator(_in_seconds)]


@dataclass(slots=True)
class Death:
    """Why and when an item became a dead letter."""

    reason: str
    at: _Time
    traceback: str = ""
    host: str = ""
    pid: _Count = 0

    def __post_init__(self) -> None:
        self.reason, self.host = self.reason[:_MAX_REASON_LENGTH], self.host[:255]
        self.traceback = end_of(self.traceback, _MAX_TRACEBACK_BYTES)


def end_of(traceback: str, size: int) -> str:
    """The last lines that fit in `size` bytes, since those say what went wrong."""
    data = traceback.encode(errors="backslashreplace")
    if len(data) <= size:
        return data.decode()
    kept = data[len(data) - size :].decode(errors="ignore")
    return kept.partition("\n")[2] or kept


def _latest(failures: list[tuple[float, str]]) -> list[tuple[float, str]]:
    return [(at, reason[:_MAX_EARLIER_REASON]) for at, reason in failures[-_MAX_EARLIER_FAILURES:]]


_History = Annotated[list[tuple[_Time, str]], AfterValidator(_latest)]


@dataclass(frozen=True, slots=True)
class JobTag:
    """Names the job that a pack's items belong to."""

    queue: Annotated[str, Field(max_length=63)]
    """The job's own queue. In any other, such as its dead letters, they are plain items."""
    id: Annotated[str, Field(min_length=1, max_length=MAX_JOB_ID_LENGTH)]
    submission: Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")]
    """Tells apart the calls that submitted this id."""
    kind: Literal["single", "load", "check"]
    """A `check` holds no real item. It asks whether the publisher of a load is still alive."""
    keep: _Count
    """Seconds for which the job is kept after it ends."""


@dataclass(slots=True)
class Pack:
    """One message's items. The counters hold for every item."""

    ids: list[str]
    enqueued: float
    bodies: list[bytes] = field(default_factory=list)
    headers: list[Headers] | None = None
    """One mapping for each item, or None if no item has any. Items may share one object."""
    delay: int = 0
    attempts: int = 0
    """Attempts that have failed."""
    crashes: int = 0
    """How often the items came back because a lease ran out."""
    reads: int = 0
    """How many of this message's reads the other counters account for."""
    alone: bool = False
    """Its item was started as the only suspect, so a crash is blamed on it."""
    suspects: int = 0
    """How many suspects could run at once when it was started as one; 0 if it was not."""
    blames: int = 0
    """The crashes blamed on it as the only suspect. One with nothing else running counts twice."""
    typed: bool = False
    """A publisher validated the items against a real item type."""
    coded: bool = False
    """Its blob holds what a user's codec wrote. A body that is at hand shows that by its tag."""
    bare: BareForm | None = None
    """The form of the bare message that its item came in, which a redrive restores."""
    blob: str | None = None
    blob_bytes: int = 0
    death: Death | None = None
    history: list[list[tuple[float, str]]] | None = None
    """For each item, the time and reason of its latest failures that were retried."""
    unknown: dict[str, bytes] | None = None
    """Fields that another writer added, each as JSON. Every rewrite keeps them."""
    turns: bool = False
    """It holds no items. Each id is a turn, and each body names the key that has work."""
    job: JobTag | None = None
    positions: Sequence[int] = ()
    """With a `job`: each item's place in it, in rising order."""

    def __len__(self) -> int:
        return len(self.ids)

    def items(self) -> Iterable[tuple[str, bytes, Headers]]:
        """Each item's id, body and headers. The body is empty if it is still in a blob."""
        headers = self.headers or [NO_HEADERS] * len(self)
        return zip(self.ids, self.bodies or [b""], headers, strict=True)

    def piece(self, indexes: Sequence[int]) -> "Pack":
        """Some of the items, as a message that nobody has read yet."""
        return replace(
            self,
            ids=[self.ids[i] for i in indexes],
            bodies=[self.bodies[i] for i in indexes] if self.bodies else [],
            headers=self.headers and [self.headers[i] for i in indexes],
            positions=self.positions and [self.positions[i] for i in indexes],
            history=self.history and [self.history[i] for i in indexes],
            reads=0,
            alone=False,
            suspects=0,
        )

    def note_failures(self, at: float, reasons: Sequence[str]) -> None:
        """Add a failure to each item's history."""
        earlier = self.history or [[]] * len(self)
        self.history = [
            _latest([*failures, (round(at, 3), reason)])
            for failures, reason in zip(earlier, reasons, strict=True)
        ]

    def pieces(self, indexes: Sequence[int], size: int) -> list["Pack"]:
        return [self.piece(indexes[i : i + size]) for i in range(0, len(indexes), size)]


@with_config(ConfigDict(extra="allow", cache_strings="keys"))  # Ids never recur.
class _FirstLine(TypedDict, total=False):
    """The fields of a pack's first line that are stored just as `Pack` holds them."""

    ids: Required[Annotated[list[_Id], Field(min_length=1, max_length=MAX_PACK_ITEMS)]]
    enqueued: Required[_Time]
    delay: _Count
    attempts: _Count
    crashes: _Count
    reads: _Count
    alone: bool
    suspects: _Count
    blames: _Count
    typed: bool
    coded: bool
    turns: bool
    bare: BareForm | None
    blob: Annotated[str, Field(pattern=f"^{BLOB_NAME.pattern}$")] | None
    blob_bytes: _Count
    death: Death | None
    history: list[_History] | None


class _Format1(_FirstLine, total=False):
    traces: list[str | None] | None


class _Format2(_FirstLine, total=False):
    headers: Annotated[list[_Headers], Field(max_length=MAX_PACK_ITEMS)] | None
    header_indexes: list[_Count] | None
    job: JobTag | None
    positions: list[tuple[Annotated[int, Field(ge=0, lt=2**53)], _Count]] | None


_FORMATS = {1: _Format1, 2: _Format2}
_COMMON_FIELDS = frozenset(_FirstLine.__annotations__)
_OPTIONAL_FIELDS = [name for name in _FirstLine.__annotations__ if name not in ("ids", "enqueued")]
_CONVERTED_FIELDS = ("traces", "headers", "header_indexes", "job", "positions")


def encode(pack: Pack) -> str | None:
    """The message's text, which may be too long to store; None if past a pack's limits."""
    bodies = [] if pack.blob else pack.bodies
    if len(pack.ids) > MAX_PACK_ITEMS or sum(map(len, bodies)) > MAX_UNPACKED_BYTES:
        return None
    fields: dict[str, object] = {"ids": pack.ids}
    if pack.headers:
        fields |= _write_headers(pack.headers)
    for name in _OPTIONAL_FIELDS:
        if value := getattr(pack, name):
            fields[name] = value
    if pack.death:
        fields["death"] = {
            k: v for k, v in asdict(pack.death).items() if v or k in ("reason", "at")
        }
    fields["enqueued"] = round(pack.enqueued * 1e6) / 1e6
    if pack.job:
        fields["job"], fields["positions"] = pack.job, _as_runs(pack.positions)
    if pack.unknown:
        fields |= {name: orjson.Fragment(json) for name, json in pack.unknown.items()}
    coded = pack.coded or (pack.bodies and pack.bodies[0].startswith(CODEC_TAG) and not pack.bare)
    if coded and pack.blob:
        fields["coded"] = True
    # A listener that knows only format 1 would drop headers in a retry, make a dead letter of what
    # a codec wrote, run a job's items uncounted, and take turns for items.
    version = 2 if coded or pack.job or pack.turns or "headers" in fields else 1
    content = b"\n".join([orjson.dumps(fields), *bodies])
    if len(content) > MAX_UNPACKED_BYTES:
        return None
    if len(content) <= _MAX_PLAIN_BYTES:
        text = content.decode(errors="replace")
        if not (bare.UNSAFE_IN_XML.search(text) or "\ufffd" in text or text[-1].isspace()):
            return f"wakeq:{version}:text:{text}"
    return f"wakeq:{version}:zlib:{base64.b64encode(isal_zlib.compress(content)).decode()}"


def _as_runs(positions: Sequence[int]) -> list[list[int]]:
    """Each run of consecutive positions, as its first and its length."""
    if positions[-1] - positions[0] == len(positions) - 1:
        return [[positions[0], len(positions)]]
    runs: list[list[int]] = []
    for position in positions:
        if runs and sum(runs[-1]) == position:
            runs[-1][1] += 1
        else:
            runs.append([position, 1])
    return runs


def _from_runs(runs: list[tuple[int, int]], items: int) -> Sequence[int]:
    ranges = [range(first, first + length) for first, length in runs]
    if (
        sum(map(len, ranges)) != items
        or any(earlier.stop > later.start for earlier, later in pairwise(ranges))
        or ranges[-1].stop - ranges[0].start > MAX_PACK_ITEMS
    ):
        raise Unreadable("the pack's positions do not match its items")
    return ranges[0] if len(ranges) == 1 else [position for run in ranges for position in run]


def _write_headers(of_each_item: list[Headers]) -> dict[str, object]:
    """The fields that hold these headers: format 1's `traces`, if that is enough."""
    # Items of one call share an object, so each object is looked at only once.
    objects = {id(headers): headers for headers in of_each_item}
    if not any(objects.values()):
        return {}
    traces = {key: _as_trace(headers) for key, headers in objects.items()}
    if all(_from_trace(traces[key]) == headers for key, headers in objects.items()):
        return {"traces": [traces[id(headers)] for headers in of_each_item]}
    table: dict[Headers, int] = {}
    indexes = {
        key: table.setdefault(ReadOnlyHeaders(headers), len(table))
        for key, headers in objects.items()
    }
    if len(table) == 1:
        return {"headers": list(table)}
    return {"headers": list(table), "header_indexes": [indexes[id(h)] for h in of_each_item]}


def _as_trace(headers: Headers) -> str | None:
    parent, state = (headers.get(name, "") for name in TRACE_HEADERS)
    return (f"{parent} {state}" if state else parent) or None


def _from_trace(trace: str | None) -> Headers:
    if not trace:
        return NO_HEADERS
    parts = zip(TRACE_HEADERS, trace[:MAX_TRACE_LENGTH].split(" ", 1), strict=False)
    return ReadOnlyHeaders({name: value for name, value in parts if value})


def encode_if_it_fits(pack: Pack) -> str | None:
    text = encode(pack)
    return text if text and len(text) <= MAX_MESSAGE_BYTES else None


def decode(message: Message, queue: Queue[Any] | None = None) -> Pack:
    """Raises `NewerFormat` or `Unreadable`, and nothing else.

    Without the message's queue, a bare message is read as JSON, and any blob may be named.
    """
    prefix = bare.PACK_PREFIX.match(message.text)
    if not prefix:
        body, form = bare.read(message.text, queue)
        return Pack([message.id], message.inserted, [body], bare=form)
    version = int(prefix[1])
    if version > VERSION:
        raise NewerFormat(f"format {version} needs a later wakeq; this one reads up to {VERSION}")
    encoding, _, payload = message.text[prefix.end() :].partition(":")
    if version == 0 or encoding not in ("text", "zlib"):
        raise Unreadable(f"the format {message.text[: prefix.end()] + encoding[:20]!r} is unknown")
    pack = _unpack(bare.bytes_of(payload) if encoding == "text" else _inflate(payload), version)
    if queue:
        _check_belongs(pack, queue)
    return pack


def _check_belongs(pack: Pack, queue: Queue[Any]) -> None:
    if pack.blob and not queue.may_use_blob(pack.blob):
        raise Unreadable(
            f"the message names the blob {pack.blob!r}, which belongs to another queue. "
            f"Upload the item under {queue.name + '/'!r}"
        )
    # The handler would get an item's JSON in place of the item.
    if queue.format in ("text", "bytes") and not (pack.bare or pack.death):
        raise Unreadable(
            f'the message is a wakeq pack, and the queue has format="{queue.format}". '
            "Declare the same format for its publishers and its listeners"
        )


def verbatim(message: Message) -> Pack:
    """A message that cannot be read, whole, as one item."""
    return Pack([message.id], message.inserted, [bare.bytes_of(message.text)], bare="text")


def _inflate(payload: str) -> bytes:
    inflater = isal_zlib.decompressobj()
    try:
        content = inflater.decompress(base64.b64decode(payload), MAX_UNPACKED_BYTES + 1)
    except (ValueError, isal_zlib.error) as error:  # type: ignore[misc]  # Its stub is wrong.
        raise Unreadable(f"the pack is damaged: {describe(error)}") from None
    if len(content) > MAX_UNPACKED_BYTES:
        raise Unreadable(f"the pack unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")
    if not inflater.eof:
        raise Unreadable("the pack is cut short")
    return content


def prepare_to_decode() -> None:
    """Build the validators now, so that a listener's first item does not wait for them."""
    for version in _FORMATS:
        _first_line_reader(version)


@functools.cache
def _first_line_reader(version: int) -> Callable[[bytes], dict[str, Any]]:
    adapter: TypeAdapter[Any] = TypeAdapter(_FORMATS[version])
    return adapter.validator.validate_json


def _unpack(content: bytes, version: int) -> Pack:
    first_line, _, rest = content.partition(b"\n")
    try:
        fields = _first_line_reader(version)(first_line)
    except ValidationError as error:
        reason = f"the pack's first line is invalid: {describe(error)}"
        if not rest and "trailing characters" in reason:
            reason += ". Some SDKs delete line breaks: write the message as wakeq:1:zlib:"
        raise Unreadable(reason) from None
    if fields.keys() <= _COMMON_FIELDS:
        pack = Pack(**fields)
    else:
        others = {name: fields.pop(name) for name in list(fields) if name not in _COMMON_FIELDS}
        headers = _read_traces(others) if version == 1 else _read_headers(others, fields["ids"])
        pack = Pack(**fields, headers=headers, unknown=_unknown_fields(others))
        if version > 1 and (job := others.get("job")):
            pack.job, pack.positions = job, _from_runs(others.get("positions") or [], len(pack))
    items = len(pack.ids)
    if pack.history and len(pack.history) != items:
        pack.history = None  # It only explains the items, so it must not cost them their run.
    if pack.blob:
        count = 1
    else:
        pack.bodies = [rest] if items == 1 else rest.split(b"\n")
        count = len(pack.bodies)
    if count != items or (pack.bare and count > 1) or (pack.headers and len(pack.headers) != count):
        raise Unreadable(f"the pack has {count} items, and its first line does not match")
    return pack


def _read_traces(fields: dict[str, Any]) -> list[Headers] | None:
    traces = fields.get("traces") or []
    headers = {trace: _from_trace(trace) for trace in set(traces)}
    return [headers[trace] for trace in traces] or None


def _read_headers(fields: dict[str, Any], ids: list[str]) -> list[Headers] | None:
    table, indexes = fields.get("headers") or [], fields.get("header_indexes")
    if not indexes and len(table) <= 1:
        return table * len(ids) or None
    if not indexes or max(indexes) >= len(table):
        raise Unreadable("the pack's header_indexes do not match its headers")
    return [table[index] for index in indexes]


def _unknown_fields(fields: dict[str, Any]) -> dict[str, bytes] | None:
    """Keep each field that this release does not know, unless it would pass their limit."""
    kept, room = {}, MAX_UNKNOWN_BYTES
    for name, value in fields.items():
        if name not in _CONVERTED_FIELDS:
            json = to_json(value)
            size = len(to_json(name)) + len(json) + len(":,")
            if size <= room:
                kept[name], room = json, room - size
    return kept or None
