"""Stores a publisher's items in one queue, sharing messages among those that arrive together."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from pubsub.announcer import TriggerSender
from pubsub.cover import Stored
from pubsub.errors import NotAnnounced
from pubsub.packing import EncodedPack, fit
from pubsub.puts import Puts, resolve
from pubsub.queue_client import QueueClient
from pubsub.wire import MAX_PACK_ITEMS, Pack
from triggers._runtime.backoff import rng
from triggers._runtime.tasks import all_of
from triggers.events import MAX_COVER

_SHARED_PUTS = 4
_SHARED_BYTES = 256 * 1024


class _Waiting(NamedTuple):
    pack: Pack
    size: int
    outcome: asyncio.Future[Stored]


class Sender:
    """Nothing waits for company: items share a message only while earlier puts are under way."""

    def __init__(
        self, stored: QueueClient, announcer: TriggerSender, puts: Puts, delay: int
    ) -> None:
        self.announcer = announcer
        self._stored, self._puts, self.delay = stored, puts, delay
        self._waiting: deque[_Waiting] = deque()
        self._senders = 0
        self._sender_starting = False
        shards = stored.queue.shards
        self._shards: Iterator[int] = (n % shards for n in itertools.count(rng.randrange(shards)))
        self._doubt: Stored | None = None

    def put(self, parcel: EncodedPack) -> asyncio.Future[tuple[Stored, str]]:
        """Start to store one message, and then to cover it. Also gives the message's id."""
        return self._puts.start(lambda: self._put(parcel))

    async def _put(self, parcel: EncodedPack) -> tuple[Stored, str]:
        shard = next(self._shards)
        try:
            message_id = await self._stored.put(shard, parcel, self.delay, self.ring_in_doubt)
        except asyncio.CancelledError:
            self.ring_in_doubt()
            raise
        return self.announcer.stored(shard, len(parcel.pack)), message_id

    async def store(self, pack: Pack) -> Stored:
        """Store a pack's items, perhaps beside others, and start to cover them."""
        size = sum(map(len, pack.bodies))
        if pack.blob or size > _SHARED_BYTES or b"\n" in pack.bodies[0]:
            return await self._puts.start(lambda: self._put_all(pack))
        outcome: asyncio.Future[Stored] = self._puts.outcome()
        self._waiting.append(_Waiting(pack, size, outcome))
        self._start_sender()
        return await outcome

    def ring_in_doubt(self) -> None:
        """A put that failed may still land, so listeners must keep looking."""
        self._doubt = self.announcer.demand(MAX_COVER)

    async def settle_doubt(self) -> None:
        """Give that trigger time to get through, before an error ends the process."""
        if self._doubt:
            with contextlib.suppress(NotAnnounced):
                await self.announcer.covered(self._doubt)

    def _start_sender(self) -> None:
        if self._waiting and not self._sender_starting and self._senders < _SHARED_PUTS:
            self._senders += 1
            self._sender_starting = True
            self._puts.tasks.spawn(self._send_some())

    async def _send_some(self) -> None:
        self._sender_starting = False
        batch = self._take_batch()
        self._start_sender()
        pack = _merge([waiting.pack for waiting in batch])
        try:
            await resolve([waiting.outcome for waiting in batch], lambda: self._put_all(pack))
        finally:
            self._senders -= 1
        self._start_sender()

    def _take_batch(self) -> list[_Waiting]:
        batch = [self._waiting.popleft()]
        items, size = len(batch[0].pack), batch[0].size
        while self._waiting and self._stored.queue.format == "wakeq":
            items += len(self._waiting[0].pack)
            size += self._waiting[0].size
            if items > MAX_PACK_ITEMS or size > _SHARED_BYTES:
                break
            batch.append(self._waiting.popleft())
        return batch

    async def _put_all(self, pack: Pack) -> Stored:
        pack.delay = self.delay
        parcels = fit(pack, self._stored.queue.format)
        # Whatever covers the latest store covers those before it.
        return max(await all_of([self._put(parcel) for parcel in parcels]))[0]


def _merge(packs: list[Pack]) -> Pack:
    if len(packs) == 1:
        return packs[0]
    merged = Pack(
        ids=[item_id for pack in packs for item_id in pack.ids],
        enqueued=packs[0].enqueued,
        bodies=[body for pack in packs for body in pack.bodies],
    )
    if any(pack.traces for pack in packs):
        merged.traces = [trace for pack in packs for trace in pack.traces or [None] * len(pack)]
    return merged
