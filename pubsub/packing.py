"""Fills messages with as many items as fit."""

import math
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from pubsub import bare, wire
from pubsub.errors import InvalidItem
from pubsub.headers import NO_HEADERS, Headers
from pubsub.queue import Queue
from pubsub.stores.base import MAX_MESSAGE_BYTES
from pubsub.wire import (
    MAX_ID_LENGTH,
    MAX_PACK_ITEMS,
    MAX_UNPACKED_BYTES,
    ROOM_FOR_NOTES,
    JobTag,
    Pack,
)
from triggers._runtime.text import describe

T = TypeVar("T")

_MAX_TEXT_BYTES = MAX_MESSAGE_BYTES - ROOM_FOR_NOTES
_MAX_BODY_BYTES = MAX_UNPACKED_BYTES * 3 // 4


class EncodedPack(NamedTuple):
    """A pack that is ready to store. With no text, its one item must go to a blob first."""

    pack: Pack
    text: str | None


def new_id() -> str:
    return os.urandom(12).hex()


def own_id(queue: Queue[T], item: T) -> str | None:
    """The id that the queue's `id=` gives this item."""
    if queue.id is None:
        return None
    try:
        key = queue.id(item)
        text = "" if key is None else str(key)
        text.encode()
    except Exception as error:
        raise InvalidItem(f"the queue's id= failed on it: {describe(error)}") from error
    if not 0 < len(text) <= MAX_ID_LENGTH:
        raise InvalidItem(f"the queue's id= must give 1 to {MAX_ID_LENGTH} characters")
    return text


def fit(pack: Pack, format: str = "wakeq") -> list[EncodedPack]:
    """Divide a pack until each part fits a message."""
    if format != "wakeq" and not pack.blob:
        singles = replace(pack, bare=bare.FORMS[format]).pieces(range(len(pack)), 1)
        return [EncodedPack(one, bare.encode(one.bodies[0], format)) for one in singles]
    text = wire.encode(pack)
    if text and len(text) <= _MAX_TEXT_BYTES:
        return [EncodedPack(pack, text)]
    if len(pack) == 1:
        return [EncodedPack(pack, None)]
    parts = math.ceil(len(text) * 1.03 / _MAX_TEXT_BYTES) if text else 2
    pieces = pack.pieces(range(len(pack)), min(MAX_PACK_ITEMS, math.ceil(len(pack) / parts)))
    return [encoded for piece in pieces for encoded in fit(piece)]


class Packer(Generic[T]):
    """Packs a stream of items, learning how well they compress so that messages come out full.

    One thread adds, and any thread may flush. For speed, `add` takes no lock. That is safe because
    it only appends (an id before its body), and a flush removes only what it has copied. A race can
    make `_bytes` wrong, but that only decides when to flush.
    """

    def __init__(
        self,
        queue: Queue[T],
        *,
        packed: bool,
        delay: int,
        clock: Callable[[], float],
        headers: Headers = NO_HEADERS,
        job: JobTag | None = None,
    ) -> None:
        self._job = job
        self._queue, self._encode = queue, queue.codec.encode
        self._max_items = MAX_PACK_ITEMS if packed and queue.format == "wakeq" else 1
        self._delay, self._clock, self._headers = delay, clock, headers
        self._id_prefix = new_id()
        self._budget = _MAX_BODY_BYTES
        self._bodies: list[bytes] = []
        self._own_ids: list[str] = []
        self._bytes = 0
        self._count = 0
        self._lock = threading.Lock()

    def add(self, item: T) -> list[EncodedPack]:
        """Take an item, and give any packs that it fills. A refused item changes nothing."""
        body = self._encode(item)
        if self._queue.id is not None:
            self._own_ids.append(own_id(self._queue, item) or "")
        self._bodies.append(body)
        self._bytes += len(body)
        # Stop when another item of this size would not fit.
        if len(self._bodies) >= self._max_items or self._bytes + len(body) > self._budget:
            return self.flush()
        return []

    def flush(self) -> list[EncodedPack]:
        with self._lock:
            return self._take_packs()

    def stop_packing(self) -> None:
        """From now on, each item is a full pack."""
        self._max_items = 1

    def _take_packs(self) -> list[EncodedPack]:
        if not (bodies := self._bodies.copy()):
            return []
        ids, size = self._own_ids[: len(bodies)], sum(map(len, bodies))
        del self._bodies[: len(bodies)], self._own_ids[: len(bodies)]
        self._bytes = 0
        prefix, first = self._id_prefix, self._count
        ids = ids or [f"{prefix}-{n}" for n in range(first, first + len(bodies))]
        headers = [self._headers] * len(ids) if self._headers else None
        pack = Pack(ids, self._clock(), bodies, headers, self._delay, typed=self._queue.is_typed)
        if self._job:
            pack.job, pack.positions = self._job, range(first, first + len(ids))
        packs = fit(pack, self._queue.format)
        self._count += len(bodies)
        if all(encoded.text for encoded in packs):
            ratio = size / sum(len(encoded.text or "") for encoded in packs)
            self._budget = min(_MAX_BODY_BYTES, int(0.96 * _MAX_TEXT_BYTES * max(ratio, 0.7)))
        return packs
