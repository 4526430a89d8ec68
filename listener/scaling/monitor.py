"""Watches one queue for the agent. It peeks, counts and reads records, and changes nothing."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace

from listener.description import QueueDescription
from listener.options import ReadOptions
from listener.rules.wake import Found
from listener.scaling.alarm import ReadOnlyAlarm
from listener.scaling.cap import InstanceCap
from listener.scaling.driver import TargetDriver
from listener.scaling.estimate import BacklogEstimate, Sample
from listener.scaling.policy import Backlog
from listener.watcher import QueueWatcher, Reader
from pubsub.connection import Connection
from pubsub.dead_letters import read_leniently
from pubsub.errors import StorageFull
from pubsub.stores.base import MAX_MESSAGES_PER_READ
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import OnError, Signal, Tasks, all_of
from triggers.errors import Unavailable
from triggers.events import CloudQueueWorkDetectedTriggerEvent
from triggers.router import WakeEvent

log = get_logger("wakeq.scaling")

_INTERVAL = 1.0
_SHORTEST_INTERVAL = 0.1
_READ_OPTIONS = ReadOptions(max_idle=0, workers=lambda depth: 1)


class BacklogMonitor(Reader):
    """Wakes and sleeps as a listener does. While there is work, it samples the queue.

    A timer or a tick that is due counts as one ready item. A paused queue has none.
    """

    def __init__(
        self,
        description: QueueDescription,
        connection: Connection,
        driver: TargetDriver,
        on_update: Callable[[], None],
        on_error: OnError,
    ) -> None:
        self.name = description.queue.name
        self._slots = description.options.concurrency * description.items_per_call
        self._estimate = BacklogEstimate()
        self._client = connection.queue_client(description.queue)
        self._driver, self._on_update = driver, on_update
        options = replace(description.options, workers=None)
        self._watcher = QueueWatcher(self._client, self, _READ_OPTIONS, options, on_error)
        self._tasks, self._changed, self._sampling = Tasks(on_error), Signal(), asyncio.Lock()
        self._stale = True
        self._failing = False
        self._due_since = math.inf
        self._alarm: ReadOnlyAlarm | None = None
        if description.cron:
            connection.require_records(f"The schedule {self.name!r}")
        if connection.records:
            self._alarm = ReadOnlyAlarm(
                connection, description, on_error, self._on_paused, self._on_status
            )
        self._may_be_paused = self._alarm is not None
        self._cap = InstanceCap(description, connection)

    def start(self) -> None:
        if self._alarm:
            self._alarm.start()
        self._watcher.start()
        self._tasks.spawn(self._keep_sampling())

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._watcher.close()
        if self._alarm:
            await self._alarm.close()

    def on_event(self, event: WakeEvent) -> None:
        if self._alarm:
            self._alarm.on_event(event)
        if isinstance(event, CloudQueueWorkDetectedTriggerEvent):
            if event.state_changed and self._alarm:
                self._may_be_paused = True
            elif not (event.is_about_records or self._watcher.is_paused):
                self._estimate.trigger(event, monotonic())
                self._on_update()
                self._sample_soon()
        self._watcher.on_event(event)

    def backlog(self, now: float) -> Backlog:
        driver, estimate = self._driver, self._estimate
        ready = 0 if self._may_be_paused else max(estimate.ready, int(self._is_due))
        return Backlog(
            self.name,
            0 if self._may_be_paused else max(estimate.items, ready),
            ready,
            max(estimate.age(now), now - self._due_since) if ready else 0,
            estimate.rate,
            self._slots,
            driver.instances,
            now - driver.limiter.grew_at,
            driver.cpu(),
        )

    def busy(self, now: float) -> bool:
        """Whether an instance may be running work, or be about to."""
        return self._is_due or self._estimate.busy(now)

    @property
    def has_ready_work(self) -> bool:
        return not self._may_be_paused and bool(self._is_due or self._estimate.ready)

    @property
    def most_instances(self) -> float:
        """How many the queue's `Limit` can use."""
        return self._cap.most(self._driver.instances)

    def notify(self) -> None:
        """Decide again whether a sample is needed, as when the number of instances has changed."""
        self._changed.notify()

    @property
    def items_per_message(self) -> float:
        return 1

    def has_room(self) -> bool:
        # A peek takes nothing away, so the watcher would find the same work over and over.
        return not (self._stale or self._estimate.ready)

    async def read(self, shard: int) -> Found:
        if not await self._client.peek(shard, 1):
            return Found.NOTHING
        self._sample_soon()
        return Found.WORK

    async def sample(self) -> bool:
        """Bring the estimate up to date. Returns False if storage did not answer."""
        async with self._sampling:
            start, has_instances = (
                self._estimate.begin_sample(monotonic()),
                self._driver.has_instances,
            )
            self._stale = False
            try:
                sample = await self._measure(has_instances)
            except (Unavailable, StorageFull) as error:
                if not self._failing:
                    log.warning("Queue %r cannot be measured just now: %s", self.name, error)
                self._failing = self._stale = True
            else:
                self._failing = False
                has_instances = has_instances or self._driver.has_instances
                self._estimate.end_sample(start, sample, monotonic(), has_instances=has_instances)
                self._watcher.room_changed()
            self.notify()
            return not self._failing

    def on_change(self) -> None:
        if self._watcher.depth != self._estimate.messages:
            self._sample_soon()

    @property
    def _is_due(self) -> bool:
        return self._due_since < math.inf

    def _on_paused(self, paused: bool) -> None:
        if paused != self._watcher.is_paused:
            log.info("Queue %r has been %s", self.name, "paused" if paused else "resumed")
            self._watcher.set_paused(paused)
            self._sample_soon()

    def _on_status(self) -> None:
        self._may_be_paused = self._watcher.is_paused
        is_due = self._alarm is not None and self._alarm.is_due
        self._due_since = min(self._due_since, monotonic()) if is_due else math.inf
        self._on_update()
        self.notify()

    def _sample_soon(self) -> None:
        self._stale = True
        self.notify()

    async def _keep_sampling(self) -> None:
        while True:
            await self.sample()
            self._on_update()
            next_at = monotonic() + _INTERVAL
            await asyncio.sleep(_INTERVAL if self._failing else _SHORTEST_INTERVAL)
            while not self._stale and await self._changed.wait(max(0, next_at - monotonic())):
                pass
            while not self._wants_sample():
                await self._changed.wait()

    def _wants_sample(self) -> bool:
        may_scale_in = self._driver.above_minimum and bool(self._estimate.messages)
        return self._stale or self._is_due or self._estimate.wants_sample or may_scale_in

    async def _measure(self, has_instances: bool) -> Sample:
        # No trigger says that a timer has fired, so ask for as long as one is due.
        if self._alarm and (self._is_due or not self._alarm.status):
            await self._alarm.catch_up()
        if not self._watcher.is_paused:
            sample = await self._count_and_peek()
            if has_instances and sample.messages:
                await self._cap.measure()
            return sample
        return (await self._count_and_peek()).hidden_only() if has_instances else Sample(0)

    async def _count_and_peek(self) -> Sample:
        counts = await self._client.count_all(self._watcher.shards, search=False, timeout=0)
        not_empty = [shard for shard, count in enumerate(counts) if count]
        peeks = await all_of(
            [self._client.peek(shard, MAX_MESSAGES_PER_READ) for shard in not_empty]
        )
        packs = [read_leniently(message) for peek in peeks for message in peek]
        now = wall_time()
        return Sample(
            sum(counts),
            len(packs),
            sum(map(len, packs)),
            any(len(peek) == MAX_MESSAGES_PER_READ for peek in peeks),
            max([0, *(now - pack.enqueued - pack.delay for pack in packs)]),
        )
