"""Holds a channel's tasks for Celery, as the handler of an ordinary `Listener`.

1. The handler puts its item in `waiting`, and wakes Celery's thread.
2. It then waits, so the listener keeps the item leased for as long as Celery has it.
3. When Celery settles the message, the handler returns or raises.

A listener's concurrency is fixed, and it cannot give up a queue. So when the queues or the prefetch
count change, a new listener starts, and the old one retires once its items are settled.
"""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Callable, Collection
from contextvars import Context
from typing import Any

from listener import Defer, Delivery, Listener
from listener.rules.outcome import NotRun
from pubsub.stores.base import MAX_VISIBILITY
from triggers._runtime.loop_thread import call_on
from wakeq.celery.messages import Received, seconds_until_due
from wakeq.celery.names import queue_for
from wakeq.celery.settings import Broker

_MOST_PREFETCHED = 10_000
_PREFETCH_SETTLES_IN = 1.0
"""Celery raises the count for a moment for each task with an ETA. That needs no new listener."""
_LONGEST_WAIT_IN_WORKER = 1.0


class Leasing:
    """Its coroutines run on the process's shared event loop. Any thread may take from `waiting`."""

    def __init__(self, broker: Broker, wake: Callable[[], None]) -> None:
        self._broker, self._wake = broker, wake
        self.waiting: deque[Received] = deque()
        self.failure: BaseException | None = None
        self._queues: frozenset[str] = frozenset()
        self._prefetch = self._concurrency = 0
        self._current: Listener | None = None
        self._serving: dict[Listener, asyncio.Task[None]] = {}
        self._unsettled: dict[asyncio.Future[Exception | None], Listener] = {}
        self._resize: asyncio.TimerHandle | None = None

    async def follow(self, queues: Collection[str], prefetch: int) -> None:
        """Lease from these queues from now on. A `prefetch` of 0 means no limit."""
        self._prefetch = min(prefetch or _MOST_PREFETCHED, _MOST_PREFETCHED)
        if not self._current or self._queues != frozenset(queues):
            self._queues = frozenset(queues)
            self._replace_listener()
        elif self._prefetch == self._concurrency:
            self._cancel_resize()
        elif not self._resize:
            loop = asyncio.get_running_loop()
            self._resize = loop.call_later(_PREFETCH_SETTLES_IN, self._replace_listener)

    async def cancel(self, queue: str) -> None:
        """Release what Celery has not taken from `queue`, and read nothing until `follow`."""
        self._queues -= {queue}
        self._retire_listener()
        for received in self.waiting.copy():
            if received.queue == queue:
                with contextlib.suppress(ValueError):  # Celery's thread has just taken it.
                    self.waiting.remove(received)
                    received.settle(NotRun())

    async def get(self, queue: str) -> Received | None:
        """Lease one message, if there is one, by a listener that reads no other."""
        # What was acknowledged or put back before this call must be stored before it reads.
        busy = {app for outcome, app in self._unsettled.items() if not outcome.done()}
        if ending := [t for app, t in self._serving.items() if app not in {*busy, self._current}]:
            await asyncio.wait(ending)
        app = Listener(**self._broker.connecting)
        found: asyncio.Future[Received | None] = asyncio.get_running_loop().create_future()

        def take_first(received: Received | None) -> None:
            app.retire()
            if not found.done():
                found.set_result(received)
            elif received:
                received.settle(NotRun())

        async def on_empty(idle_count: int) -> None:
            take_first(None)

        self._add_handler(app, queue, 1, take_first)
        app[queue_for(queue)].on_queue_empty(on_empty)
        either: list[asyncio.Future[Any]] = [found, self._serve(app)]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return found.result() if found.done() else None

    async def close(self) -> None:
        """Release all that is not settled, and wait until storage knows."""
        self._queues = frozenset()
        self._retire_listener()
        self.waiting.clear()
        for outcome in self._unsettled:
            _set_once(outcome, NotRun())
        for app in self._serving:
            app.stop()
        if self._serving:
            await asyncio.wait(self._serving.values())

    def _replace_listener(self) -> None:
        self._retire_listener()
        if self._queues:
            self._current, self._concurrency = Listener(**self._broker.connecting), self._prefetch
            for queue in self._queues:
                self._add_handler(self._current, queue, self._concurrency, self._pass_to_celery)
            self._serve(self._current)

    def _retire_listener(self) -> None:
        self._cancel_resize()
        if self._current:
            self._current.retire()
            self._current = None

    def _cancel_resize(self) -> None:
        if self._resize:
            self._resize.cancel()
            self._resize = None

    def _serve(self, app: Listener) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            del self._serving[app]
            if not task.cancelled() and task.exception():
                self.failure = task.exception()
                self._wake()

        task = self._serving[app] = asyncio.create_task(app.serve(), context=Context())
        task.add_done_callback(ended)
        return task

    def _add_handler(
        self, app: Listener, queue: str, concurrency: int, pass_on: Callable[[Received], None]
    ) -> None:
        loop = asyncio.get_running_loop()

        @app.on(queue_for(queue), concurrency=concurrency, **self._broker.leasing)
        async def hold_until_settled(item: Any, delivery: Delivery) -> None:
            # It is early if this machine's clock is behind the publisher's.
            if (wait := seconds_until_due(item)) > _LONGEST_WAIT_IN_WORKER:
                raise Defer(min(wait, MAX_VISIBILITY))
            outcome: asyncio.Future[Exception | None] = loop.create_future()

            def settle(error: Exception | None) -> None:
                call_on(loop, functools.partial(_set_once, outcome, error))

            self._unsettled[outcome] = app
            try:
                pass_on(Received(queue, item, settle, redelivered=delivery.attempt > 1))
                if error := await outcome:
                    raise error
            finally:
                del self._unsettled[outcome]

    def _pass_to_celery(self, received: Received) -> None:
        if received.queue not in self._queues:
            raise NotRun
        self.waiting.append(received)
        self._wake()


def _set_once(outcome: asyncio.Future[Exception | None], error: Exception | None) -> None:
    if not outcome.done():
        outcome.set_result(error)
