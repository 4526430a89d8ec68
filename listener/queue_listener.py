"""One queue of a listener, as users see it: observers, hooks and state."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from threading import Lock
from typing import Any, Generic, TypeVar

from listener.consumer import Consumer
from listener.description import QueueDescription
from listener.handler import Handler
from listener.host import Host
from listener.options import HandlerOptions, whole_number
from listener.state import Link, QueueState
from listener.watcher import MAX_WORKERS, STOP, Stop
from pubsub.queue import Queue
from triggers._runtime.clock import Duration, seconds
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import Tasks
from triggers._runtime.user_code import FiberLike
from triggers.observers import Observer, ObserverCaller, Subscription

log = get_logger("wakeq.listener")

_EMPTY_HOOK_TIMEOUT = 5.0  # Its worker reads nothing meanwhile.

T = TypeVar("T")
Verdict = Duration | Stop | None
EmptyHook = TypeVar("EmptyHook", bound=Callable[[int], Verdict | Awaitable[Verdict]])
WorkHook = TypeVar("WorkHook", bound=Callable[[], object])


class QueueListener(Generic[T]):
    """What `app[queue]` gives. Any thread may use it, before or while the listener runs."""

    def __init__(self, queue: Queue[T], on_consumer: Callable[[], None]) -> None:
        self.queue = queue
        self.handler: Handler | None = None
        self.handling = HandlerOptions.checked()
        self._on_consumer = on_consumer
        self._feeds: tuple[ObserverCaller, ...] = ()
        self._feeds_lock = Lock()
        self._empty_hooks: list[Callable[[int], object]] = []
        self._work_hooks: list[Callable[[], object]] = []
        self._first_workers = 0
        self._running: tuple[Consumer, Host] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._hook_calls = Tasks()

    def subscribe(
        self, observer: Observer[T] | Callable[[T], object], *, fiber: FiberLike | None = None
    ) -> Subscription:
        """Give each item to `observer` too. An item is settled only when all have returned."""
        feed = ObserverCaller(observer, fiber, self._unsubscribe)
        with self._feeds_lock:
            self._feeds += (feed,)
            self._share_feeds()
        self._on_consumer()
        return feed

    def on_queue_empty(self, hook: EmptyHook) -> EmptyHook:
        """Call `hook(idle_count)` after a worker's empty read.

        It may return the delay before that worker's next read, or `STOP`.
        """
        self._empty_hooks.append(hook)
        return hook

    def on_work_detected(self, hook: WorkHook) -> WorkHook:
        """Call `hook()` when the queue was empty and now has work."""
        self._work_hooks.append(hook)
        return hook

    def start(self, workers: int = 1) -> None:
        """Wake with this many workers, now or as soon as the listener runs."""
        whole_number(workers, "workers", MAX_WORKERS)
        if self._loop and self._running:
            watcher = self._running[0].watcher
            call_on(self._loop, lambda: watcher.wake(workers))
        else:
            self._first_workers = workers

    def query_state(self) -> QueueState:
        if not self._running:
            return QueueState(self.queue.name)
        drain, host = self._running
        watcher = drain.watcher
        link: Link = "up" if watcher.link_is_up and self._loop else "down"
        return QueueState(
            self.queue.name,
            watcher.state,
            link if host.connection.channel else "none",
            watcher.depth,
            watcher.depth_items,
            watcher.workers,
            watcher.peak_workers,
            len(drain.leases.held),
            host.connection.requests[self.queue.name],
            watcher.triggers,
            **asdict(drain.leases.tally),
        )

    def describe(self) -> QueueDescription:
        handler = self.handler
        batch_size = handler.batching.size if handler and handler.batching else 1
        return QueueDescription(self.queue, self.handling, handler and handler.output, batch_size)

    def _set_handler(self, queue: Queue[T], handler: Handler, handling: HandlerOptions) -> None:
        if self.handler:
            raise ValueError(
                f"Queue {queue.name!r} already has the handler {self.handler.name}; "
                "for more than one consumer, use app[queue].subscribe"
            )
        if self._loop:
            raise RuntimeError(f"Queue {queue.name!r} is running, so it cannot take a handler")
        self.queue, self.handler, self.handling = queue, handler, handling
        self._on_consumer()

    def _is_wanted(self) -> bool:
        return bool(self.handler or self._feeds)

    def _open(self, host: Host) -> Consumer:
        drain = Consumer(self.queue, self.handler, self.handling, host)
        drain.on_empty = lambda idle: self._queue_was_empty(host, idle)
        drain.on_work = lambda: self._work_detected(host)
        with self._feeds_lock:
            self._running, self._loop = (drain, host), asyncio.get_running_loop()
            drain.consumers.feeds = self._feeds
        drain.watcher.start()
        if self._first_workers:
            drain.watcher.wake(self._first_workers)
            self._first_workers = 0
        return drain

    async def _close(self, timeout: float, failure: Callable[[], BaseException | None]) -> None:
        assert self._running
        drain, host = self._running
        try:
            await drain.stop(timeout)
        finally:
            self._loop = None
        for feed in self._feeds:
            error = failure()
            last_word = feed.send_end(host.user_code, error)
            self._hook_calls.spawn(last_word)
        await self._hook_calls.join(5)
        await self._hook_calls.cancel(1)

    def _unsubscribe(self, feed: ObserverCaller) -> None:
        with self._feeds_lock:
            self._feeds = tuple(other for other in self._feeds if other is not feed)
            self._share_feeds()

    def _share_feeds(self) -> None:
        if self._running:
            drain = self._running[0]
            drain.consumers.feeds = self._feeds
            call_on(self._loop, drain.watcher.room_changed)

    async def _queue_was_empty(self, host: Host, idle: int) -> float | Stop | None:
        chosen: float | Stop | None = None
        for hook in self._empty_hooks:
            try:
                async with asyncio.timeout(_EMPTY_HOOK_TIMEOUT):
                    answer = await host.user_code.call(hook, idle)
                if answer is not None:
                    chosen = STOP if answer is STOP else seconds(answer, "a hook's delay")
            except Exception:
                log.exception("A queue-empty hook of queue %r failed", self.queue.name)
        return chosen

    def _work_detected(self, host: Host) -> None:
        async def call(hook: Callable[[], Any]) -> None:
            try:
                await host.user_code.call(hook)
            except Exception:
                log.exception("A work-detected hook of queue %r failed", self.queue.name)

        for hook in self._work_hooks:
            self._hook_calls.spawn(call(hook))
