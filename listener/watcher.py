"""Wakes for one queue, reads it, and goes back to sleep.

1. A trigger or a change in the bus link arrives at `on_event`, which starts workers.
2. Each worker asks the `Reader` to read for as long as it has room, and backs off on empty reads.
3. When the last worker has left, one timer counts the queue, and reads it again if it is not empty.
4. A count of zero puts the queue to sleep. Nothing is requested until the next event.

`rules/wake.py` makes each of these decisions. This file only carries them out.
"""

import math
from collections.abc import Awaitable
from enum import Enum
from typing import Protocol

from listener.options import HandlerOptions, ReadOptions
from listener.rules.wake import Found, Request, State, Step, Wake
from pubsub.errors import StorageFull
from pubsub.queue_client import QueueClient
from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import OnError, Signal, Tasks, all_of
from triggers._runtime.user_code import UserCode
from triggers.errors import Throttled, Unavailable
from triggers.events import LinkDown, LinkUp
from triggers.router import WakeEvent

log = get_logger("wakeq.listener")

MAX_WORKERS = 1000
_READ_TIMEOUT_AT_STOP = 3.0
_TIMER_SLACK = 0.001  # A timer may fire slightly early.


class Stop(Enum):
    STOP = "stop"


STOP = Stop.STOP
"""What a queue-empty hook returns to stop its worker."""


class Reader(Protocol):
    """Whoever wants the queue's work: a listener's consumer, the scaling agent or `wakeq top`."""

    @property
    def items_per_message(self) -> float: ...

    def has_room(self) -> bool:
        """While this is false, nothing is read. Call `room_changed` when it may have changed."""

    async def read(self, shard: int) -> Found:
        """Make one attempt, which may raise `Unavailable`."""

    def is_busy(self) -> bool:
        """Items can be running at a count of zero, if another listener took over their lease."""
        return False

    async def on_empty(self, idle_count: int) -> float | Stop | None:
        """A worker's read found nothing. May choose the delay before its next, or stop it."""
        return None

    def on_work(self) -> None:
        """A queue that was empty has work."""
        return

    def on_change(self) -> None:
        """The queue has been counted, or its state has changed."""
        return


class QueueWatcher:
    def __init__(
        self,
        client: QueueClient,
        reader: Reader,
        read_options: ReadOptions,
        handler_options: HandlerOptions,
        on_error: OnError,
    ) -> None:
        self._client, self._reader, self._name = client, reader, client.queue.name
        self._worker_rule = handler_options.workers or read_options.workers
        self._user_code = UserCode("wakeq-handler")
        self._wake = Wake(
            read_options,
            client.queue.shards,
            lease=handler_options.lease,
            poll=handler_options.poll,
            now=monotonic(),
        )
        self._timer, self._workers = Tasks(on_error), Tasks(on_error)
        self._plan_changed, self._new_reason, self._room_changed = Signal(), Signal(), Signal()
        self.workers = self.peak_workers = self.triggers = self.depth = 0
        self._wanted_workers = 1
        self._logged_state: State | None = None
        self._notified_reason = 0
        self._was_empty, self._failing, self._stopping = True, False, False
        self.is_paused = self._is_looking = False

    @property
    def state(self) -> State:
        if self.is_paused:
            is_active = self.workers or self._is_looking or self._reader.is_busy()
            return State.WORKING if is_active else State.ASLEEP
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

    def start(self) -> None:
        self._timer.spawn(self._run_timer())
        self._apply_state()

    def set_paused(self, paused: bool) -> None:
        """While it is paused, it takes note of events and begins no request."""
        self.is_paused = paused
        if not paused:
            self._wake.read_all()
            self._start_workers(self._wanted_workers)
        self._new_reason.notify()
        self._room_changed.notify()
        self._apply_state()

    def stop(self) -> None:
        """Begin no more requests."""
        self._stopping = True
        for signal in (self._plan_changed, self._new_reason, self._room_changed):
            signal.notify()

    async def close(self, timeout: float = _READ_TIMEOUT_AT_STOP) -> None:
        """Let the reads under way finish, so that what they lease can be released."""
        self.stop()
        for tasks in (self._workers, self._timer):
            await tasks.join(timeout)
            await tasks.cancel()

    def on_event(self, event: WakeEvent) -> None:
        if isinstance(event, LinkUp):
            self._wake.link_up(monotonic())
        elif isinstance(event, LinkDown):
            self._wake.link_down(monotonic())
        elif event.is_about_records:
            self.triggers += 1
        else:
            self.triggers += 1
            self._wake.trigger(event, monotonic())
            if not event.due_until:
                self._start_workers(self._workers_for(event.payload_size))
        self._apply_state()

    def wake(self, workers: int) -> None:
        """Start reading with this many workers, as if work had been found."""
        self._wake.start(monotonic())
        self._start_workers(workers)
        self._apply_state()

    def expect(self, shard: int, delay: float) -> None:
        """This listener knows of a message that becomes visible after `delay`."""
        if delay:
            self._wake.expect(monotonic() + delay, monotonic() + delay, [shard])
        else:
            self._wake.released(shard)
        self._apply_state()

    def expect_anywhere(self) -> None:
        """This listener has put messages that are visible now, on any shard."""
        self._wake.read_all()
        self._apply_state()

    def room_changed(self) -> None:
        self._room_changed.notify()

    def all_settled(self) -> None:
        """The reader holds no message any more, so the next count may be zero."""
        if self.state is State.WATCHING or self.is_paused:
            self._wake.all_settled(monotonic())
            self._apply_state()

    @property
    def _may_request(self) -> bool:
        return not (self._stopping or self.is_paused)

    def _apply_state(self) -> None:
        """Bring the workers, the timer and the log into line with what `Wake` now says."""
        self._plan_changed.notify()
        self._interrupt_backoff()
        if self.state is State.WORKING:
            self._start_workers(1)
        if self.state is not self._logged_state:
            self._logged_state = self.state
            if not self.is_paused:  # Whoever paused it says so.
                log.info("Queue %r is %s", self._name, self.state)
            self._reader.on_change()

    def _interrupt_backoff(self) -> None:
        if self._wake.to_read and self._wake.latest_reason != self._notified_reason:
            self._notified_reason = self._wake.latest_reason
            self._new_reason.notify()

    def _workers_for(self, depth: int) -> int:
        try:
            return max(1, min(MAX_WORKERS, int(self._user_code.call_now(self._worker_rule, depth))))
        except Exception:
            log.exception("The worker rule of queue %r failed", self._name)
            return 1

    def _start_workers(self, workers: int) -> None:
        self._wanted_workers = max(self._wanted_workers, workers)
        while self.workers < workers and self._may_request:
            self.workers += 1
            self._workers.spawn(self._run_worker())
        self.peak_workers = max(self.peak_workers, self.workers)

    async def _run_worker(self) -> None:
        try:
            await self._read_until_idle()
        finally:
            self.workers -= 1
        if not self.workers and not self._stopping:
            self._wanted_workers = 1
            self._wake.workers_left()
            self._apply_state()

    async def _read_until_idle(self) -> None:
        wake, idle_count = self._wake, 0
        while await self._wait_for_room() and self.workers <= self._wanted_workers:
            if wait := wake.wait_before_read(monotonic()):
                await self._new_reason.wait(wait + _TIMER_SLACK)
                continue
            found = await self._read()
            if found.is_work:
                idle_count = 0
            if wake.to_read and found is not Found.FAILED:
                continue
            idle_count += 1
            chosen = None
            if found.is_empty:
                self._was_empty = True
                chosen = await self._reader.on_empty(idle_count)
                if wake.to_read:
                    continue
            if chosen is STOP or not self._may_request:
                return
            if (delay := wake.backoff(monotonic(), idle_count, self.workers, chosen)) is None:
                return
            await self._new_reason.wait(delay + _TIMER_SLACK)

    async def _wait_for_room(self) -> bool:
        while self._may_request and not self._reader.has_room():
            await self._room_changed.wait()
        return self._may_request

    async def _read(self) -> Found:
        request = self._wake.begin_read(monotonic())
        try:
            found = await self._reader.read(request.shard)
        except (Unavailable, StorageFull) as error:
            found = Found.FAILED
            self._log_storage_state(error)
        else:
            self._log_storage_state(None)
        self._wake.end_read(request, found, monotonic())
        if found.is_work and self._was_empty:
            self._was_empty = False
            self._reader.on_work()
        has_woken = found.is_work and self._logged_state is not State.WORKING
        if has_woken or self._wake.count_wanted:
            self._apply_state()
        return found

    async def _run_timer(self) -> None:
        while not self._stopping:
            step = self._wake.step(monotonic())
            self._interrupt_backoff()
            if self.is_paused:
                await self._plan_changed.wait()
            elif step is Step.COUNT:
                await self._look(self._count())
            elif step is not Step.READ:
                await self._plan_changed.wait(step + _TIMER_SLACK if step < math.inf else None)
            elif self._reader.has_room():
                await self._look(self._read())
            else:
                await self._room_changed.wait()

    async def _look(self, request: Awaitable[object]) -> None:
        self._is_looking = True
        await request
        self._is_looking = False

    async def _count(self) -> None:
        wake = self._wake
        request = wake.begin_count(monotonic())
        counts = None
        try:
            counts = await self._count_shards(request)
            if wake.may_forget_shards(request, counts):
                existing = wake.known_shards + len(await self._client.search(wake.known_shards))
                counts = wake.forget_shards(request, counts, existing)
        except (Unavailable, StorageFull) as error:
            self._log_storage_state(error)
        else:
            self.depth = sum(counts)
        wake.end_count(request, counts, monotonic(), busy=self._reader.is_busy())
        if counts and self.depth and wake.state is State.WORKING and wake.to_read:
            self._wanted_workers = self._workers_for(self.depth_items)
            self._start_workers(self._wanted_workers)
        self._apply_state()
        self._reader.on_change()

    async def _count_shards(self, request: Request) -> list[int]:
        counts = [0] * self._wake.shards
        counted = await all_of([self._client.count(shard, timeout=0) for shard in request.shards])
        for shard, count in zip(request.shards, counted, strict=True):
            counts[shard] = count
        return counts + await self._client.search(len(counts)) if request.search else counts

    def _log_storage_state(self, error: Exception | None) -> None:
        if isinstance(error, Throttled):
            log.debug("Storage is throttling queue %r", self._name)
            return
        if error and not self._failing:
            log.warning("Queue %r cannot be read, and will be tried again: %s", self._name, error)
        elif self._failing and not error:
            log.info("Queue %r can be read again", self._name)
        self._failing = error is not None
