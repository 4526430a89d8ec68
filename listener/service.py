"""One run of a listener: start-up hooks, a consumer for each queue, and shut-down hooks."""

import asyncio
import copy
import sys
import threading
from collections import Counter
from collections.abc import Callable, Coroutine
from contextvars import ContextVar, copy_context
from dataclasses import asdict, dataclass, field
from typing import Any

from listener import keys, limits, telemetry, topics
from listener.consumer import Consumer
from listener.delivery import Middleware
from listener.description import Status
from listener.features import QueueFeature
from listener.handler import CallChain
from listener.hooks import QueueHooks
from listener.isolation import CrashIsolation
from listener.jobs import Jobs
from listener.options import HandlerOptions, ReadOptions
from listener.outputs import OutputQueue
from listener.rules.wake import State
from listener.schedules import Cron
from listener.signature import Handler
from listener.state import Link, QueueState
from listener.timers import Alarm
from listener.uncovered import UncoveredPublishes
from listener.until_empty import wait_until_empty
from pubsub import wire
from pubsub.connection import Connection
from pubsub.dead_letters import DeadLetter
from pubsub.jobs import AsyncPublisher, JobEnded, JobWaiters, Publisher
from pubsub.queue import Queue
from pubsub.sender import on_uncovered
from pubsub.settings import Settings
from pubsub.stores.base import MAX_VISIBILITY
from triggers._runtime.clock import wall_clock
from triggers._runtime.lifecycle import Lifecycle
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import OnError, Tasks, all_of
from triggers._runtime.user_code import UserCode
from triggers.observers import ObserverCaller, ObserverSet
from triggers.router import TriggerRouter, WakeEvent

log = get_logger("wakeq.listener")

_in_user_code = ContextVar("in_user_code", default=False)


@dataclass
class QueuePlan:
    """All that has been declared for one queue."""

    queue: Queue[Any]
    options: HandlerOptions
    handler: Handler | None = None
    observers: tuple[ObserverCaller, ...] = ()
    empty_hooks: list[Callable[[int], object]] = field(default_factory=list)
    work_hooks: list[Callable[[], object]] = field(default_factory=list)
    first_workers: int = 0
    cron: Cron | None = None

    @property
    def has_consumer(self) -> bool:
        return bool(self.handler or self.observers)


@dataclass
class Plan:
    """All that has been declared on a listener."""

    read_options: ReadOptions
    shutdown_timeout: float
    queues: dict[str, QueuePlan] = field(default_factory=dict)
    bus_observers: ObserverSet = field(default_factory=ObserverSet)
    middleware: list[Middleware] = field(default_factory=list)
    startup_hooks: list[Callable[[], object]] = field(default_factory=list)
    shutdown_hooks: list[Callable[[], object]] = field(default_factory=list)
    dead_letter_hooks: list[Callable[[DeadLetter], object]] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Any thread may add or remove an observer, while a queue is being started."""


class Service:
    def __init__(self, plan: Plan, settings: Settings, on_handler_error: OnError) -> None:
        self._plan, self._on_handler_error = plan, on_handler_error
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._earlier_cancellations = self._task.cancelling() if self._task else 0
        self.lifecycle, self.wall_time = Lifecycle(), wall_clock()
        self._connection = connection = Connection(settings, Counter())
        self._router = TriggerRouter(
            connection.bus, plan.bus_observers, self.lifecycle.fail, other_types=[JobEnded.__name__]
        )
        self._isolation = CrashIsolation(self._is_running_items)
        self._startup_context = copy_context()
        """Start-up and shut-down hooks share it. All other user code gets copies of it."""
        self._user_code = UserCode("wakeq-handler")
        self.consumers: dict[str, Consumer] = {}
        self._tasks = Tasks(self.lifecycle.fail)
        self._features: dict[str, list[QueueFeature]] = {}
        self._paused: set[str] = set()
        self._started = self._retiring = self.has_ended = False
        self._job_waiters = JobWaiters(connection.bus, plan.bus_observers)
        self.async_publisher = AsyncPublisher.borrowing(connection, self._job_waiters)
        self.publisher = Publisher.over(self.async_publisher)

    async def run(self, *, until_empty: bool) -> None:
        wire.prepare_to_decode()
        try:
            if await self._run_startup_hooks():
                with telemetry.reporting(self._queue_states, self._connection.requests):
                    await self._serve(until_empty)
        finally:
            self.has_ended = True
            await self._job_waiters.close()
            await self._connection.close()
        self.lifecycle.raise_failure()

    # From any thread

    def stop(self) -> None:
        self._retiring = False
        self.lifecycle.stop()

    def retire(self) -> None:
        if not self.lifecycle.stopping:
            self._retiring = True
            self.lifecycle.stop()

    def status(self, timeout: float) -> Status:
        if not self._started:
            return "starting"
        if self.lifecycle.stopping:
            return "stopping"
        answered = threading.Event()
        call_on(self._loop, answered.set)
        return "running" if answered.wait(timeout) else "stuck"

    def plan_changed(self) -> None:
        """A queue has gained or lost an observer, or has been asked to wake."""
        call_on(self._loop, self._follow_plan, self._startup_context.copy())

    def queue_state(self, name: str) -> QueueState:
        if not (consumer := self.consumers.get(name)):
            return QueueState(name)
        watcher = consumer.watcher
        link: Link = "up" if watcher.link_is_up and not self.has_ended else "down"
        state = watcher.state
        if state is State.ASLEEP and any(feature.is_busy() for feature in self._features[name]):
            state = State.WATCHING
        return QueueState(
            name,
            State.STOPPED if self.has_ended else state,
            link if self._connection.bus else "none",
            watcher.depth,
            watcher.depth_items,
            watcher.workers,
            watcher.peak_workers,
            len(consumer.leased),
            self._connection.requests[name],
            watcher.triggers,
            **asdict(consumer.totals),
            paused=name in self._paused,
        )

    def _queue_states(self) -> list[QueueState]:
        return [self.queue_state(name) for name in list(self.consumers)]

    # Starting

    async def _run_startup_hooks(self) -> bool:
        """Gives False if a stop cut one of them off."""
        limit, timer = asyncio.timeout(None), Tasks()

        async def start_limit_at_stop() -> None:
            await self.lifecycle.wait()
            limit.reschedule(self._loop.time() + self._plan.shutdown_timeout)

        try:
            async with limit:
                timer.spawn(start_limit_at_stop())
                for hook in self._plan.startup_hooks:
                    await self._user_code.call(hook, context=self._startup_context)
        except TimeoutError:
            if not limit.expired():
                raise
            log.warning("Stopped with a start-up hook still running")
        finally:
            await timer.cancel()
        return not limit.expired()

    async def _serve(self, until_empty: bool) -> None:
        self._user_code.context = self._startup_context.copy()
        self._user_code.context.run(_in_user_code.set, True)
        self._started = True
        try:
            self._startup_context.copy().run(self._follow_plan)
            self._startup_context.copy().run(self._router.start)
            if until_empty:
                self._tasks.spawn(self._stop_when_empty())
            await self.lifecycle.wait()
        finally:
            await self._shut_down()

    async def _stop_when_empty(self) -> None:
        await wait_until_empty(self.consumers, self._features)
        self.retire()  # An item that has arrived since then may take as long as it needs.

    def _follow_plan(self) -> None:
        if not self._started or self.lifecycle.stopping:
            return
        for name, plan in list(self._plan.queues.items()):
            try:
                if name not in self.consumers and plan.has_consumer:
                    self._start_consumer(plan)
            except Exception as error:
                self.lifecycle.fail(error)
                return
            if consumer := self.consumers.get(name):
                consumer.watcher.room_changed()
                if plan.first_workers:
                    consumer.watcher.wake(plan.first_workers)
                    plan.first_workers = 0

    def _start_consumer(self, plan: QueuePlan) -> None:
        connection, name, on_error = self._connection, plan.queue.name, self.lifecycle.fail
        output = None
        if plan.handler and plan.handler.output:
            output = OutputQueue(plan.handler.output, connection, on_error)
            connection.open_early()
        middleware = [*self._plan.middleware, *plan.options.middleware]
        uncovered, user_code = UncoveredPublishes(), copy.copy(self._user_code)
        user_code.context = user_code.context.copy()
        user_code.context.run(on_uncovered.set, uncovered.add)
        calling = user_code, self._on_handler_error
        has_records = connection.records is not None
        chain = CallChain(
            plan.queue,
            plan.handler,
            plan.options,
            middleware,
            output,
            *calling,
            has_records=has_records,
        )
        dead_letter_hooks = self._plan.dead_letter_hooks
        hooks = QueueHooks(name, plan.empty_hooks, plan.work_hooks, dead_letter_hooks, *calling)
        consumer = Consumer(
            connection,
            chain,
            hooks,
            uncovered,
            self._plan.read_options,
            self._isolation,
            on_error,
            self._is_cancelled,
        )
        features = self._features[name] = [
            *self._alarm_for(plan, consumer),
            Jobs(consumer, self._job_waiters.wake, on_error),
            *topics.features_for(consumer, on_error),
            *limits.features_for(consumer, on_error),
            *keys.features_for(consumer, on_error),
        ]
        with self._plan.lock:
            self.consumers[name] = consumer
            chain.set_observers(plan.observers)

        def on_event(event: WakeEvent) -> None:
            for feature in features:
                feature.on_event(event)
            consumer.on_event(event)

        for feature in features:
            feature.start()
        consumer.watcher.start()
        self._router.route(connection.settings.storage.account, name, on_event)

    def _alarm_for(self, plan: QueuePlan, consumer: Consumer) -> list[QueueFeature]:
        connection, name = self._connection, plan.queue.name
        if plan.cron:
            connection.require_records(f"The schedule {name!r}")
        if plan.options.retry.longest > MAX_VISIBILITY:
            connection.require_records(f"A max_retry_delay of over 7 days, on queue {name!r},")
        if not connection.records:
            return []

        def on_paused(paused: bool) -> None:
            if paused != (name in self._paused):
                log.info("Queue %r has been %s", name, "paused" if paused else "resumed")
                self._paused ^= {name}
            consumer.set_paused(paused)

        consumer.set_paused(True)  # It may have been paused before this listener started.
        alarm = Alarm(
            connection,
            plan.queue,
            self.lifecycle.fail,
            fire=True,
            schedule=plan.cron.schedule if plan.cron else None,
            lease=plan.options.lease,
            poll=plan.options.poll,
            on_due=consumer.watcher.expect_anywhere,
            on_paused=on_paused,
        )
        return [alarm]

    def _is_running_items(self) -> bool:
        return any(consumer.is_running_items() for consumer in self.consumers.values())

    def _is_cancelled(self) -> bool:
        """Every task is cancelled when its event loop ends, the one that serves among them."""
        return bool(self._task and self._task.cancelling() > self._earlier_cancellations)

    # Stopping

    async def _shut_down(self) -> None:
        self.lifecycle.stop()
        stopping = [self._stop_consumer(name) for name in self.consumers]
        await all_of([_log_stop(), *stopping, self._router.close(), self._tasks.cancel()])
        await self._plan.bus_observers.finish(self.lifecycle.failure)
        for hook in reversed(self._plan.shutdown_hooks):
            try:
                await self._user_code.call(hook, context=self._startup_context)
            except Exception:
                log.exception("A shut-down hook failed")

    async def _stop_consumer(self, name: str) -> None:
        consumer, features = self.consumers[name], self._features[name]
        # Jobs serve every message to its end, and may start a task for the very last one.
        jobs = next(one for one in features if isinstance(one, Jobs))
        stopping = consumer.stop(self._plan.shutdown_timeout, lambda: self._retiring)
        try:
            await all_of([stopping, *(one.close() for one in features if one is not jobs)])
        finally:
            await jobs.close()
        await consumer.hooks.close(self._plan.queues[name].observers, self.lifecycle.failure)


async def _log_stop() -> None:
    """As a task of its own, this sees the exception with which `asyncio.run` is ending."""
    if isinstance(cause := sys.exception(), SystemExit):
        log.error("Stopping, because a task on this event loop raised SystemExit", exc_info=cause)
    else:
        log.info("Stopping")


def create_task_that_cannot_exit(
    loop: asyncio.AbstractEventLoop, work: Any, **options: Any
) -> asyncio.Task[Any]:
    """A task factory under which `sys.exit` in a handler's subtask fails only that task."""
    if not _in_user_code.get():
        return asyncio.Task(work, loop=loop, **options)
    task = asyncio.Task(_without_exit(work), loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.
    return task


async def _without_exit(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except SystemExit as error:
        raise RuntimeError(f"a task that the handler started raised {error!r}") from error
