"""Watches one queue for the agent. It peeks and counts, and never leases."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from listener.options import ReadOptions
from listener.queue_listener import QueueListener
from listener.rules.wake import Found
from listener.scaling.fleet import Fleet
from listener.scaling.ledger import Ledger, Survey
from listener.watcher import QueueWatcher
from pubsub.connection import Connection
from pubsub.dead_letters import read_leniently
from pubsub.errors import StorageFull
from pubsub.stores.base import MAX_MESSAGES_PER_READ
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Signal, Tasks, all_of
from triggers.errors import Unavailable
from triggers.events import CloudQueueWorkDetectedTriggerEvent
from triggers.router import WakeEvent

log = get_logger("wakeq.scaling")

_INTERVAL = 1.0
_SHORTEST_INTERVAL = 0.1
_PACE = ReadOptions(max_idle=0, workers=lambda depth: 1)


class Scout:
    """Its watcher wakes and sleeps as a listener's does. While there is work, it surveys."""

    def __init__(
        self,
        listener: QueueListener[Any],
        connection: Connection,
        fleet: Fleet,
        on_news: Callable[[], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        self.name = listener.queue.name
        batching = listener.handler and listener.handler.batching
        self.slots = listener.handling.concurrency * (batching.size if batching else 1)
        self.ledger = Ledger()
        self._stored = connection.queue_client(listener.queue)
        self._fleet, self._on_news = fleet, on_news
        handling = replace(listener.handling, workers=None)
        self._watcher = QueueWatcher(self._stored, self, _PACE, handling, fail)
        self._watcher.on_change = self._counted
        self._tasks, self._stirred, self._surveying = Tasks(fail), Signal(), asyncio.Lock()
        self._stale = True
        self._failing = False

    def open(self) -> None:
        self._watcher.open()
        self._tasks.spawn(self._keep_surveying())

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._watcher.close()

    def hear(self, event: WakeEvent) -> None:
        if isinstance(event, CloudQueueWorkDetectedTriggerEvent):
            self.ledger.trigger(event, monotonic())
            self._on_news()
            self._survey_soon()
        self._watcher.hear(event)

    def stir(self) -> None:
        """Consider again whether to survey."""
        self._stirred.notify()

    @property
    def items_per_message(self) -> float:
        return 1

    def has_room(self) -> bool:
        # A peek changes nothing, so once work is known of, more peeks would only spin.
        return not (self._stale or self.ledger.ready)

    async def read(self, shard: int) -> Found:
        if not await self._stored.peek(shard, 1):
            return Found.NOTHING
        self._survey_soon()
        return Found.WORK

    async def survey(self) -> bool:
        """Bring the ledger up to date. Returns False if storage did not answer."""
        async with self._surveying:
            ticket, staffed = self.ledger.begin_survey(monotonic()), self._fleet.staffed
            self._stale = False
            try:
                survey = await self._count_and_peek()
            except (Unavailable, StorageFull) as error:
                if not self._failing:
                    log.warning("Queue %r cannot be measured just now: %s", self.name, error)
                self._failing = self._stale = True
            else:
                self._failing = False
                staffed = staffed or self._fleet.staffed
                self.ledger.end_survey(ticket, survey, monotonic(), staffed=staffed)
                self._watcher.room.notify()
            self.stir()
            return not self._failing

    def _counted(self) -> None:
        if self._watcher.depth != self.ledger.messages:
            self._survey_soon()

    def _survey_soon(self) -> None:
        self._stale = True
        self.stir()

    async def _keep_surveying(self) -> None:
        while True:
            await self.survey()
            self._on_news()
            next_at = monotonic() + _INTERVAL
            await asyncio.sleep(_INTERVAL if self._failing else _SHORTEST_INTERVAL)
            while not self._stale and await self._stirred.wait(max(0, next_at - monotonic())):
                pass
            while not (self._stale or self.ledger.wants_survey or self._follows_workers()):
                await self._stirred.wait()

    def _follows_workers(self) -> bool:
        return self._fleet.above_reserve and bool(self.ledger.messages)

    async def _count_and_peek(self) -> Survey:
        counts = await self._stored.count_all(self._watcher.shards, search=False, timeout=0)
        stocked = [shard for shard, count in enumerate(counts) if count]
        peeks = await all_of([self._stored.peek(shard, MAX_MESSAGES_PER_READ) for shard in stocked])
        packs = [read_leniently(message) for peek in peeks for message in peek]
        now = wall_time()
        return Survey(
            sum(counts),
            len(packs),
            sum(map(len, packs)),
            any(len(peek) == MAX_MESSAGES_PER_READ for peek in peeks),
            max([0, *(now - pack.enqueued - pack.delay for pack in packs)]),
        )
