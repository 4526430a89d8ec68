"""The format of the outbox's rows."""

import os
import time
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson

from pubsub.headers import check_headers
from pubsub.queue import Queue
from pubsub.topics import Topic
from pubsub.wire import JobTag, Pack

ID_LENGTH = 32

_ROW_FORMAT = 1


class Row(NamedTuple):
    """One pack, as the table holds it. Rows outlive a release, so their format must stay open."""

    id: str
    """It starts with the time, so rows sort roughly as they were written."""
    size: int
    destination: str
    pack: bytes
    """A line of JSON, and then a line for each item."""


def _write_destination(queue: Queue[Any]) -> str:
    """All that a sender needs, since the listener that recovers a row may not know its queue."""
    fields: dict[str, object]
    if isinstance(queue, Topic):
        fields = {"topic": queue.name, "allow_no_subscribers": queue.allow_no_subscribers}
    else:
        fields = {"queue": queue.name, "shards": queue.shards, "format": queue.format}
    return orjson.dumps(fields).decode()


def read_destination(text: str) -> Queue[Any]:
    match orjson.loads(text):
        case {"queue": name, "shards": shards, "format": format}:
            return Queue(name, shards=shards, format=format)
        case {"topic": name, "allow_no_subscribers": allow}:
            return Topic(name, allow_no_subscribers=allow)
    raise ValueError("its destination is of a kind that needs a later wakeq")


def new_row_id() -> str:
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"


def write_row(queue: Queue[Any], pack: Pack, at: datetime | None = None) -> Row:
    fields: dict[str, object] = {
        "format": _ROW_FORMAT,
        "ids": pack.ids,
        "enqueued": pack.enqueued,
        "delay": pack.delay,
        "typed": pack.typed,
        "headers": pack.headers[0] if pack.headers else {},  # One call's items share theirs.
    }
    if pack.job:
        fields |= {"job": pack.job, "at": at and at.timestamp()}
    content = b"\n".join([orjson.dumps(fields), *pack.bodies])
    row_id = pack.job.submission if pack.job else new_row_id()
    return Row(row_id, len(content), _write_destination(queue), content)


def read_pack(row: Row) -> tuple[Pack, datetime | None]:
    """Also gives the time at which a job is due, if it has one."""
    first_line, _, rest = row.pack.partition(b"\n")
    fields = orjson.loads(first_line)
    if fields["format"] != _ROW_FORMAT:
        raise ValueError("its format needs a later wakeq")
    ids, headers = fields["ids"], check_headers(fields["headers"])
    bodies = [rest] if len(ids) == 1 else rest.split(b"\n")
    if len(bodies) != len(ids):
        raise ValueError("its items do not match their ids")
    each = [headers] * len(ids) if headers else None
    pack = Pack(ids, fields["enqueued"], bodies, each, fields["delay"], typed=fields["typed"])
    if job := fields.get("job"):
        pack.job, pack.positions = JobTag(**job), [0]
    at = fields.get("at")
    return pack, None if at is None else datetime.fromtimestamp(at, UTC)
