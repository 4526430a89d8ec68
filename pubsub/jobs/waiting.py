"""Wakes the tasks that wait for jobs, when the bus says that one has ended."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from contextvars import Context

from pydantic import BaseModel

from pubsub.jobs.store import JobEnded
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Signal, Tasks
from triggers.bus import Bus
from triggers.events import LinkDown, LinkUp
from triggers.observers import ObserverSet, Subscription
from triggers.router import TriggerRouter

log = get_logger("wakeq.jobs")

_LINGER = 60.0
"""How long a subscription outlasts its last waiter. Making one on Service Bus is slow."""


class JobWaiters:
    """Those of one connection. It subscribes only while it has some.

    A listener passes its own `observers`: a second reader of its subscription would take triggers
    away from it.
    """

    def __init__(self, bus: Bus | None, observers: ObserverSet | None = None) -> None:
        self._bus, self._listeners_observers = bus, observers
        self._waiting: defaultdict[JobEnded, set[asyncio.Event]] = defaultdict(set)
        self._tasks, self._one_left = Tasks(), Signal()
        self._is_subscribed = False
        self._subscription: Subscription | None = None
        self.link_is_up = False

    @contextlib.contextmanager
    def watching(self, job: JobEnded) -> Iterator[asyncio.Event]:
        """Gives an event that is set whenever the job may have ended."""
        self._subscribe()
        self._waiting[job].add(news := asyncio.Event())
        try:
            yield news
        finally:
            self._waiting[job].remove(news)
            if not self._waiting[job]:
                del self._waiting[job]
            self._one_left.notify()

    def wake(self, job: JobEnded) -> None:
        for news in self._waiting.get(job, ()):
            news.set()

    async def close(self) -> None:
        self._set_link(up=False)
        if self._subscription:
            self._subscription.dispose()
        await self._tasks.cancel()

    def _subscribe(self) -> None:
        if self._bus and not self._is_subscribed:
            self._is_subscribed = True
            if observers := self._listeners_observers:
                self._subscription = self._observe(observers)
            else:  # It outlives this waiter, so it must not keep the waiter's context.
                Context().run(self._tasks.spawn, self._stay_subscribed())

    def _observe(self, observers: ObserverSet) -> Subscription:
        return observers.subscribe(self._on_event, JobEnded, LinkUp, LinkDown)

    async def _stay_subscribed(self) -> None:
        router = TriggerRouter(self._bus, ObserverSet(), self._on_refused)
        self._observe(router.observers)
        router.start()
        try:
            while await self._one_left.wait(_LINGER) or self._waiting:
                pass
        finally:
            self._is_subscribed = self.link_is_up = False
            await router.close()

    def _on_refused(self, error: BaseException) -> None:
        log.info("Waiting for a job polls, since this process cannot subscribe: %s", error)
        self._set_link(up=False)

    async def _on_event(self, event: BaseModel) -> None:
        if isinstance(event, JobEnded):
            self.wake(event)
        else:
            self._set_link(up=isinstance(event, LinkUp))

    def _set_link(self, *, up: bool) -> None:
        self.link_is_up = up
        for job in self._waiting:
            self.wake(job)
