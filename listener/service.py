"""One run of a listener, from its start-up hooks to its shut-down hooks."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from listener import telemetry
from listener.consumer import Consumer
from listener.host import Host
from listener.options import ReadOptions
from listener.queue_listener import QueueListener
from pubsub import wire
from pubsub.connection import Connection
from pubsub.dead_letters import DeadLetter
from pubsub.publisher import AsyncPublisher, Publisher
from pubsub.settings import Settings
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Tasks, all_of
from triggers.audience import ObserverSet
from triggers.events import CloudQueueWorkDetectedTriggerEvent
from triggers.router import TriggerRouter, WakeEvent

log = get_logger("wakeq.listener")


@dataclass
class Plan:
    """All that has been declared on a listener."""

    pace: ReadOptions
    shutdown_timeout: float
    queues: dict[str, QueueListener[Any]] = field(default_factory=dict)
    audience: ObserverSet = field(default_factory=ObserverSet)
    startup_hooks: list[Callable[[], object]] = field(default_factory=list)
    shutdown_hooks: list[Callable[[], object]] = field(default_factory=list)
    dead_letter_hooks: list[Callable[[DeadLetter], object]] = field(default_factory=list)


class Service:
    def __init__(
        self, plan: Plan, settings: Settings, on_handler_error: Callable[[BaseException], None]
    ) -> None:
        self._plan = plan
        self.loop = asyncio.get_running_loop()
        self.stopping = asyncio.Event()
        self._failure: BaseException | None = None
        connection = Connection(settings, Counter())
        self._host = Host(
            connection,
            plan.pace,
            self._fail,
            plan.dead_letter_hooks,
            on_handler_error,
            _watch_for_cancellation(),
        )
        self._router = TriggerRouter(connection.bus, plan.audience, self._fail)
        self._open: dict[str, QueueListener[Any]] = {}
        self.started = False
        self.async_publisher = AsyncPublisher.borrowing(connection)
        self.publisher = Publisher.over(self.async_publisher)

    async def run(self) -> None:
        host = self._host
        wire.prepare_to_decode()
        try:
            if not await self._start_up():
                return
            with telemetry.reporting(
                lambda: [q.query_state() for q in [*self._open.values()]], host.connection.requests
            ):
                try:
                    self.started = True
                    self.open_queues()
                    self._router.start()
                    await self.stopping.wait()
                finally:
                    await self._shut_down()
        finally:
            await host.connection.close()
        if self._failure:
            raise self._failure

    def open_queues(self) -> None:
        """Start each queue that has a consumer by now."""
        if not self.started or self.stopping.is_set():
            return
        for name, queue in list(self._plan.queues.items()):
            if name not in self._open and queue._is_wanted():
                drain = queue._open(self._host)
                self._open[name] = queue
                account = self._host.connection.settings.storage.account
                self._router.route(account, name, functools.partial(_hear, drain))
                if drain.consumers.output:
                    self._host.connection.open_early()

    def stop(self) -> None:
        self._host.retiring.clear()
        self.stopping.set()

    def retire(self) -> None:
        if not self.stopping.is_set():
            self._host.retiring.set()
            self.stopping.set()

    async def _start_up(self) -> bool:
        """Run the hooks on this task, whose context handlers inherit. False if one is cut off."""
        limit, watcher = asyncio.timeout(None), Tasks()

        async def limit_once_stopping() -> None:
            await self.stopping.wait()
            limit.reschedule(self.loop.time() + self._plan.shutdown_timeout)

        try:
            async with limit:
                watcher.spawn(limit_once_stopping())
                for hook in self._plan.startup_hooks:
                    await self._host.user_code.call(hook)
        except TimeoutError:
            if not limit.expired():
                raise
            log.warning("Stopped with a start-up hook still running")
        finally:
            await watcher.cancel()
        return not limit.expired()

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.stopping.set()

    async def _shut_down(self) -> None:
        self.stopping.set()
        log.info("Stopping")
        timeout = self._plan.shutdown_timeout
        closing = [queue._close(timeout, lambda: self._failure) for queue in self._open.values()]
        await all_of([*closing, self._router.close()])
        await self._plan.audience.finish(self._failure)
        for hook in reversed(self._plan.shutdown_hooks):
            try:
                await self._host.user_code.call(hook)
            except Exception:
                log.exception("A shut-down hook failed")


def _watch_for_cancellation() -> Callable[[], bool]:
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    return lambda: task.cancelling() > before


def _hear(drain: Consumer, event: WakeEvent) -> None:
    if isinstance(event, CloudQueueWorkDetectedTriggerEvent):
        drain.flow.hint(event.payload_size, event.messages)
    drain.watcher.on_event(event)
