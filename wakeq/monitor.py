"""Keeps queues' depths up to date by following the bus, for `wakeq top` and the dashboard."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from listener.options import ReadOptions
from listener.rules.wake import Found, State, Step, Wake
from pubsub import AsyncAdmin, Depth, Queue
from pubsub.connection import Connection
from pubsub.settings import Settings
from triggers import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp, Unavailable, WakeqError
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic
from triggers._runtime.tasks import OnError, Signal, Tasks, all_of
from triggers.observers import ObserverSet
from triggers.router import TriggerRouter, WakeEvent

Link = Literal["up", "connecting", "down", "none"]

_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 8.0  # Seconds between the counts of one queue.
_READ_OPTIONS = ReadOptions(idle=Backoff(_SHORTEST_WAIT, _LONGEST_WAIT))
_TIMER_SLACK = 0.001  # A timer may fire slightly early.
_COUNTS_AT_ONCE = 8  # With more, a page's own requests would wait behind those of every queue.


class DepthMonitor:
    """Keeps one queue's depth up to date. It wakes and sleeps by a listener's rule."""

    def __init__(
        self,
        admin: AsyncAdmin,
        queue: Queue[Any],
        on_change: Callable[[], None],
        slots: asyncio.Semaphore | None = None,
    ) -> None:
        self._admin, self.queue, self._on_change = admin, queue, on_change
        self._slots = slots or asyncio.Semaphore()
        self._wake = Wake(_READ_OPTIONS, 1, lease=_LONGEST_WAIT, poll=None, now=monotonic())
        self._woken = Signal()
        self.depth: Depth | None = None
        self.problem = ""
        self.counts = 0
        """How many counts have ended."""
        self.triggers = 0
        self.latest_trigger = "-"

    @property
    def at_rest(self) -> bool:
        return self._wake.state is State.ASLEEP

    def on_event(self, event: WakeEvent, at: float) -> None:
        if isinstance(event, LinkUp):
            self._wake.link_up(at)
        elif isinstance(event, LinkDown):
            self._wake.link_down(at)
        else:
            self.triggers += 1
            self.latest_trigger = time.strftime("%H:%M:%S")
            # A timer is deleted just after its message's trigger, so count a little later too.
            cover = max(event.cover, _SHORTEST_WAIT if self.depth and self.depth.timers else 0)
            # Changed records wake no listener, but they do change the depth.
            as_work = {"cover": cover, "timer_in": None, "state_changed": False}
            self._wake.trigger(event.model_copy(update=as_work), at)
            self._wake.start(at)  # Delayed work is part of the depth, so count that at once too.
        self._woken.notify()

    def count_again(self) -> None:
        """For a change that sends no trigger, such as a purge."""
        self._wake.start(monotonic())
        self._woken.notify()

    async def count_now(self) -> None:
        """For a caller that cannot wait for the next count. A failure is left to that one."""
        with contextlib.suppress(WakeqError):
            self.depth = await self._admin.depth(self.queue)
        self.count_again()  # One that began earlier may still end, and overwrite this.

    async def run(self) -> None:
        wake = self._wake
        while True:
            # A listener would read here. Reporting every read as empty leaves only the counts.
            while wake.to_read:
                wake.end_read(wake.begin_read(monotonic()), Found.NOTHING, monotonic())
            if wake.state is State.WORKING:
                wake.workers_left()
            step = wake.step(monotonic())
            if step is Step.COUNT:
                await all_of([self._count(), asyncio.sleep(_SHORTEST_WAIT)])
            elif step is not Step.READ:
                await self._woken.wait(step + _TIMER_SLACK if step < math.inf else None)

    async def _count(self) -> None:
        request = self._wake.begin_count(monotonic())
        try:
            async with self._slots:
                depth = await self._admin.depth(self.queue)
        except Unavailable as error:
            self.problem = str(error)
            self._wake.end_count(request, None, monotonic())
        else:
            # Timers, and a paused queue that has stopped changing, wait for their next trigger.
            changed = depth != self.depth
            moving = depth.messages - depth.timers if changed or not depth.paused else 0
            self._wake.end_count(request, [moving], monotonic())
            if moving and changed:
                self._wake.start(monotonic())  # Do not back off while the depth is changing.
            self.depth, self.problem = depth, ""
        self.counts += 1
        self._on_change()


class AccountMonitor:
    """Holds one connection and one subscription, and a `DepthMonitor` for each added queue.

    `on_change` is given a queue's name after its trigger or count, and None when the link changes.
    With `discover`, any queue that gets a trigger is added.
    """

    def __init__(
        self,
        settings: Settings,
        on_change: Callable[[str | None], None],
        on_error: OnError,
        *,
        discover: bool = False,
    ) -> None:
        self._on_change, self._discover = on_change, discover
        self.connection = Connection(settings, Counter())
        self.admin = AsyncAdmin.borrowing(self.connection)
        self.queues: dict[str, DepthMonitor] = {}
        self._by_poison_name: dict[str, DepthMonitor] = {}
        self.link: Link = "connecting" if settings.bus else "none"
        self.link_problem = ""
        self._link_up_at = -math.inf
        self._slots = asyncio.Semaphore(_COUNTS_AT_ONCE)
        self._tasks = Tasks(on_error)
        self._router = TriggerRouter(self.connection.bus, ObserverSet(), on_error, self._on_event)
        self._router.start()

    def add(self, queue: Queue[Any]) -> DepthMonitor:
        monitor = DepthMonitor(self.admin, queue, lambda: self._on_change(queue.name), self._slots)
        self.queues[queue.name] = self._by_poison_name[queue.poison_name] = monitor
        if self.link == "up":
            monitor.on_event(LinkUp(), self._link_up_at)
        self._tasks.spawn(monitor.run())
        return monitor

    async def close(self) -> None:
        await self._router.close()
        await self._tasks.cancel()
        await self.connection.close()

    def _on_event(self, event: BaseModel) -> None:
        if isinstance(event, CloudQueueWorkDetectedTriggerEvent):
            if event.storage_account == self.connection.settings.storage.account:
                self._on_trigger(event)
        elif isinstance(event, LinkUp | LinkDown):
            if isinstance(event, LinkUp):
                self.link, self.link_problem, self._link_up_at = "up", "", monotonic()
            else:
                self.link, self.link_problem = "down", event.reason
            for monitor in self.queues.values():
                monitor.on_event(event, monotonic())
            self._on_change(None)

    def _on_trigger(self, event: CloudQueueWorkDetectedTriggerEvent) -> None:
        name = event.queue_name
        if self._discover and name not in self.queues:
            with contextlib.suppress(ValueError):  # A trigger may hold an invalid queue name.
                if (queue := Queue(name)).name not in self.queues:
                    self.add(queue)
        if monitor := self.queues.get(name):
            monitor.on_event(event, monotonic())
            self._on_change(name)
        if owner := self._by_poison_name.get(name):
            owner.count_again()
