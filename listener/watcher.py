"""Carries out what `Wake` decides for one queue: runs its workers and its one timer."""

import math
from collections.abc import Awaitable, Callable
from enum import Enum
from typing import Protocol

from listener.options import HandlerOptions, ReadOptions
from listener.rules.wake import Found, State, Step, Wake
from pubsub.errors import StorageFull
from pubsub.queue_client import QueueClient
from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Signal, Tasks
from triggers.errors import Throttled, Unavailable
from triggers.events import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp

log = get_logger("wakeq.listener")

MAX_WORKERS = 1000
_READ_TIMEOUT_AT_STOP = 3.0
_JUST_AFTER = 0.001  # A timer may fire a hair early.


class Stop(Enum):
    STOP = "stop"


STOP = Stop.STOP
"""What a queue-empty hook returns to stop its worker."""


class Reader(Protocol):
    """Whoever wants the queue's work: a listener's handlers, or the scaling agent."""

    @property
    def items_per_message(self) -> float: ...

    def has_room(self) -> bool:
        """While this is false nothing is read. Call `room.notify()` when it changes."""

    async def read(self, shard: int) -> Found:
        """Make one attempt, which may raise `Unavailable`."""


async def _no_opinion(idle: int) -> None:
    return None


class QueueWatcher:
    def __init__(
        self,
        stored: QueueClient,
        reader: Reader,
        pace: ReadOptions,
        handling: HandlerOptions,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._stored, self._reader, self._name = stored, reader, stored.queue.name
        self._rule = handling.workers or pace.workers
        self._wake = Wake(
            pace, stored.queue.shards, lease=handling.lease, poll=handling.poll, now=monotonic()
        )
        self._timer, self._workers = Tasks(fail), Tasks(fail)
        self._replan, self._stirred, self.room = Signal(), Signal(), Signal()
        self.on_empty: Callable[[int], Awaitable[float | Stop | None]] = _no_opinion
        self.on_work: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None
        """Called after each count and each change of state."""
        self.is_busy: Callable[[], bool] = lambda: False
        """Work can be in hand at a count of zero, if another listener took over its lease."""
        self.workers = self.peak_workers = self.triggers = self.depth = 0
        self._wanted = 1
        self._reported: State | None = None
        self._stirred_at_serial = 0
        self._idle, self._failing, self._stopping = True, False, False

    @property
    def state(self) -> State:
        return self._wake.state

    @property
    def link_is_up(self) -> bool:
        return self._wake.link_is_up

    @property
    def shards(self) -> int:
        return self._wake.shards

    @property
    def depth_items(self) -> int:
        return round(self.depth * self._reader.items_per_message)

    def open(self) -> None:
        self._timer.spawn(self._keep_time())
        self._follow()

    def stop(self) -> None:
        """Begin no more requests."""
        self._stopping = True
        for signal in (self._replan, self._stirred, self.room):
            signal.notify()

    async def close(self, timeout: float = _READ_TIMEOUT_AT_STOP) -> None:
        """Let the reads under way finish, so that what they lease can be released."""
        self.stop()
        for tasks in (self._workers, self._timer):
            await tasks.join(timeout)
            await tasks.cancel()

    def hear(self, event: CloudQueueWorkDetectedTriggerEvent | LinkUp | LinkDown) -> None:
        if isinstance(event, LinkUp):
            self._wake.link_up(monotonic())
        elif isinstance(event, LinkDown):
            self._wake.link_down(monotonic())
        else:
            self.triggers += 1
            self._wake.trigger(event, monotonic())
            if not (event.due_in or event.due_until):
                self._hire(self._workers_for(event.payload_size))
        self._follow()

    def start(self, workers: int) -> None:
        self._wake.start(monotonic())
        self._hire(workers)
        self._follow()

    def expect(self, shard: int, delay: float) -> None:
        """This listener has itself stored a message that appears after `delay`."""
        if delay:
            self._wake.expect(monotonic() + delay, monotonic() + delay, [shard])
        else:
            self._wake.given_back(shard)
        self._follow()

    def hands_empty(self) -> None:
        if self.state is State.WATCHING:
            self._wake.hands_empty(monotonic())
            self._follow()

    def _follow(self) -> None:
        """Bring the workers, the timer and the log into line with the wake's state."""
        self._replan.notify()
        self._stir()
        if self.state is State.WORKING:
            self._hire(1)
        if self.state is not self._reported:
            self._reported = self.state
            log.info("Queue %r is %s", self._name, self.state)
            self.on_change()

    def _stir(self) -> None:
        if self._wake.hot and self._wake.serial != self._stirred_at_serial:
            self._stirred_at_serial = self._wake.serial
            self._stirred.notify()

    def _workers_for(self, depth: int) -> int:
        try:
            return max(1, min(MAX_WORKERS, int(self._rule(depth))))
        except Exception:
            log.exception("The worker rule of queue %r failed", self._name)
            return 1

    def _hire(self, workers: int) -> None:
        self._wanted = max(self._wanted, workers)
        while self.workers < workers and not self._stopping:
            self.workers += 1
            self._workers.spawn(self._work())
        self.peak_workers = max(self.peak_workers, self.workers)

    async def _work(self) -> None:
        try:
            await self._read_until_idle()
        finally:
            self.workers -= 1
        if not self.workers and not self._stopping:
            self._wanted = 1
            self._wake.workers_left()
            self._follow()

    async def _read_until_idle(self) -> None:
        wake, idle = self._wake, 0
        while await self._wait_for_room() and self.workers <= self._wanted:
            found = await self._read()
            if found is Found.WORK:
                idle = 0
            if wake.hot and found is not Found.FAILED:
                continue
            idle += 1
            chosen = None
            if found is Found.NOTHING:
                self._idle = True
                chosen = await self.on_empty(idle)
                if wake.hot:
                    continue
            if chosen is STOP or self._stopping:
                return
            if (delay := wake.rest(monotonic(), idle, self.workers, chosen)) is None:
                return
            await self._stirred.wait(delay + _JUST_AFTER)

    async def _wait_for_room(self) -> bool:
        while not self._stopping and not self._reader.has_room():
            await self.room.wait()
        return not self._stopping

    async def _read(self) -> Found:
        ticket = self._wake.begin_read(monotonic())
        try:
            found = await self._reader.read(ticket.shard)
        except (Unavailable, StorageFull) as error:
            found = Found.FAILED
            self._report(error)
        else:
            self._report(None)
        self._wake.end_read(ticket, found, monotonic())
        if found is Found.WORK:
            if self._idle:
                self._idle = False
                self.on_work()
            if self._wake.count_wanted or self._reported is not State.WORKING:
                self._follow()
        return found

    async def _keep_time(self) -> None:
        while not self._stopping:
            step = self._wake.step(monotonic())
            self._stir()
            if step is Step.COUNT:
                await self._count()
            elif step is not Step.READ:
                await self._replan.wait(step + _JUST_AFTER if step < math.inf else None)
            elif self._reader.has_room():
                await self._read()
            else:
                await self.room.wait()

    async def _count(self) -> None:
        wake = self._wake
        ticket = wake.begin_count(monotonic())
        counts = None
        try:
            counts = await self._stored.count_all(wake.shards, search=ticket.search, timeout=0)
        except (Unavailable, StorageFull) as error:
            self._report(error)
        else:
            self.depth = sum(counts)
        wake.end_count(ticket, counts, monotonic(), busy=self.is_busy())
        if counts and self.depth and wake.state is State.WORKING and wake.hot:
            self._wanted = self._workers_for(self.depth_items)
            self._hire(self._wanted)
        self._follow()
        self.on_change()

    def _report(self, error: Exception | None) -> None:
        if isinstance(error, Throttled):
            log.debug("Storage is throttling queue %r", self._name)
            return
        if error and not self._failing:
            log.warning("Queue %r cannot be read, and will be tried again: %s", self._name, error)
        elif self._failing and not error:
            log.info("Queue %r can be read again", self._name)
        self._failing = error is not None
