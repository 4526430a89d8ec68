"""Sends the triggers that cover a publisher's stores, and rings on until they get through."""

import asyncio
import math
from typing import Any

from pubsub.cover import Cover, Instant, Stored
from pubsub.errors import NotAnnounced
from pubsub.queue import Queue
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Signal, Tasks
from triggers.channel import RESEND, Channel
from triggers.errors import ConfigurationError, Throttled, WakeqError
from triggers.events import CloudQueueWorkDetectedTriggerEvent

log = get_logger("wakeq.publisher")

TIMEOUT = 5.0


def _now() -> Instant:
    return Instant(monotonic(), wall_time())


class TriggerSender:
    """Covers what one publisher stores in one queue with one delay."""

    def __init__(
        self, channel: Channel | None, tasks: Tasks, account: str, queue: Queue[Any], delay: int
    ) -> None:
        self._channel, self._tasks = channel, tasks
        self._account, self._queue, self._delay = account, queue, delay
        self.cover = Cover()
        self._progress = Signal()
        self._ringing = False
        self._failure: WakeqError | None = None
        self.in_outage = False
        """Someone has given up waiting, and no trigger has got through since."""
        self._forget_news()

    @property
    def refused(self) -> bool:
        """The last trigger met a fault that waiting will not mend."""
        return isinstance(self._failure, ConfigurationError)

    def _forget_news(self) -> None:
        self._items = self._messages = 0
        self._shards: set[int] = set()
        self._first_stored = math.inf

    def stored(self, shard: int, items: int) -> Stored:
        """Note that a message has just been stored."""
        stored = self.cover.stored(_now())
        if not self.cover.covers(stored):
            self._items += items
            self._messages += 1
            self._shards.add(shard)
            self._first_stored = min(self._first_stored, stored.at.monotonic)
            self._start_ringing()
        return stored

    def demand(self, cover: float, items: int = 0) -> Stored:
        """Send a trigger, whatever is covered already."""
        self._items += items
        self._shards.update(range(self._queue.shards))
        stored = self.cover.demand(cover)
        self._start_ringing()
        return stored

    async def covered(self, stored: Stored, timeout: float = TIMEOUT) -> None:
        """Wait until `stored` is covered. Raises `NotAnnounced`, and rings on."""
        deadline = monotonic() + timeout
        while self._channel and not self.cover.covers(stored):
            left = deadline - monotonic()
            if left <= 0 or self.refused:
                self.in_outage = True
                raise NotAnnounced(
                    f"No trigger for queue {self._queue.name!r} got through: "
                    f"{self._failure or 'the bus did not answer'}. Whatever was published is "
                    "stored and needs no resend; this publisher rings on while it is open."
                ) from self._failure
            await self._progress.wait(left if left < math.inf else None)

    def _start_ringing(self) -> None:
        if self._channel and not self._ringing:
            self._ringing = True
            self._tasks.spawn(self._ring(self._channel))

    async def _ring(self, channel: Channel) -> None:
        failures, throttled = 0, False
        try:
            while self.cover.owed:
                ring = self.cover.ring(_now(), throttled=throttled)
                told = self._items, self._messages
                try:
                    await channel.send(self._trigger(ring.cover))
                except WakeqError as error:
                    if not failures:
                        log.warning("A trigger for %r failed: %s", self._queue.name, error)
                    failures += 1
                    throttled = throttled or isinstance(error, Throttled)
                    self._failure = error
                    self._progress.notify()
                    await asyncio.sleep(RESEND.delay(failures))
                else:
                    failures, self._failure, self.in_outage = 0, None, False
                    self._items -= told[0]
                    self._messages -= told[1]
                    self.cover.accepted(ring)
                    self._progress.notify()
            self._forget_news()
        finally:
            self._ringing = False

    def _trigger(self, cover: float) -> CloudQueueWorkDetectedTriggerEvent:
        waited = max(0, monotonic() - self._first_stored)
        return CloudQueueWorkDetectedTriggerEvent(
            storage_account=self._account,
            queue_name=self._queue.name,
            payload_size=self._items,
            messages=self._messages,
            cover=cover,
            shards=self._queue.shards,
            stored_on=tuple(sorted(self._shards)),
            due_in=max(0, self._delay - waited),
            due_until=self._delay and self._delay + cover,
        )
