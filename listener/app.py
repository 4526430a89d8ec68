"""The listener, as users see it: where handlers, middleware and hooks are declared."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Generic, TypeVar, Unpack, overload

from listener import keys
from listener.delivery import Middleware
from listener.description import Description, QueueDescription, Status
from listener.options import (
    HandlerArguments,
    HandlerOptions,
    ReadOptions,
    WorkerRule,
    checked_middleware,
    default_rule,
    whole_number,
)
from listener.rules.wake import State
from listener.schedules import Cron
from listener.service import Plan, QueuePlan, Service, create_task_that_cannot_exit
from listener.signature import Batching, Handler, Outputs, Registrar
from listener.state import QueueState
from listener.watcher import MAX_WORKERS, Stop
from pubsub.dead_letters import DeadLetter
from pubsub.jobs import AsyncPublisher, Publisher
from pubsub.queue import Queue
from pubsub.settings import Options, Settings, check_names
from pubsub.topics import refuse_topic
from triggers._runtime.clock import Duration, seconds
from triggers._runtime.lifecycle import run_until_signalled
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import running_loop
from triggers._runtime.tasks import OnError
from triggers._runtime.text import describe
from triggers._runtime.user_code import FiberLike
from triggers.errors import WakeqError
from triggers.observers import Observer, ObserverCaller, ObserverSet, Subscription

log = get_logger("wakeq.listener")

T = TypeVar("T")
Out = TypeVar("Out")
Hook = TypeVar("Hook", bound=Callable[[], object])
DeadLetterHook = TypeVar("DeadLetterHook", bound=Callable[[DeadLetter], object])
NextRead = Duration | Stop | None
EmptyHook = TypeVar("EmptyHook", bound=Callable[[int], NextRead | Awaitable[NextRead]])
AnyMiddleware = TypeVar("AnyMiddleware", bound=Middleware)


class Listener:
    """One for each process: one subscription, and any number of queues.

    Settings are read when it starts, so importing a module that declares one needs none.
    """

    def __init__(
        self,
        *,
        max_idle: Duration = 5,
        min_interval: Duration = 0.025,
        max_interval: Duration | None = None,
        batch_size: int = 32,
        workers: WorkerRule = default_rule,
        shutdown_timeout: Duration = 25,
        subscription: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_names(options)
        self._options, self._subscription = options, subscription
        self._plan = Plan(
            ReadOptions.checked(max_idle, min_interval, max_interval, batch_size, workers),
            seconds(shutdown_timeout, "shutdown_timeout"),
        )
        self._queue_listeners: dict[str, QueueListener[Any]] = {}
        self._service: Service | None = None
        """The latest run, which keeps its totals after it has ended."""
        self._stop_on_start = False
        self._error: str | None = None

    @overload
    def on(
        self,
        queue: Queue[T],
        *,
        output: None = None,
        serial_by: Callable[[T], Hashable] | None = None,
        **options: Unpack[HandlerArguments],
    ) -> Registrar[T, object]: ...

    @overload
    def on(
        self,
        queue: Queue[T],
        *,
        output: Queue[Out],
        serial_by: Callable[[T], Hashable] | None = None,
        **options: Unpack[HandlerArguments],
    ) -> Registrar[T, Outputs[Out]]: ...

    def on(
        self,
        queue: Queue[T],
        *,
        output: Queue[Any] | None = None,
        serial_by: Callable[[T], Hashable] | None = None,
        **options: Unpack[HandlerArguments],
    ) -> Registrar[T, Any]:
        """Make a `def` or `async def` the handler of each item of `queue`."""
        return self._on(queue, output, serial_by, options)

    @overload
    def cron(
        self,
        name: str,
        expression: str,
        *,
        tz: str = "UTC",
        output: None = None,
        serial_by: Callable[[datetime], Hashable] | None = None,
        **options: Unpack[HandlerArguments],
    ) -> Registrar[datetime, object]: ...

    @overload
    def cron(
        self,
        name: str,
        expression: str,
        *,
        tz: str = "UTC",
        output: Queue[Out],
        serial_by: Callable[[datetime], Hashable] | None = None,
        **options: Unpack[HandlerArguments],
    ) -> Registrar[datetime, Outputs[Out]]: ...

    def cron(
        self,
        name: str,
        expression: str,
        *,
        tz: str = "UTC",
        output: Queue[Any] | None = None,
        serial_by: Callable[[datetime], Hashable] | None = None,
        **options: Unpack[HandlerArguments],
    ) -> Registrar[datetime, Any]:
        """Call a handler with the time of each tick. Ticks are items of the queue `name`.

        `expression` has cron's five fields, or six with seconds first.
        """
        cron = Cron(expression, tz)
        return self._on(cron.queue(name), output, serial_by, options, cron)

    def _on(
        self,
        queue: Queue[T],
        output: Queue[Any] | None,
        serial_by: Callable[[T], Hashable] | None,
        options: HandlerArguments,
        cron: Cron | None = None,
    ) -> Registrar[T, Any]:
        if not isinstance(output, Queue | None):
            raise TypeError(f"output must be a Queue, not {type(output).__name__}")
        if not (serial_by is None or callable(serial_by)):
            raise TypeError(f"serial_by must be a function from an item to a key: {serial_by!r}")
        plan, checked = self._plan_for(queue), HandlerOptions.checked(queue.format, **options)
        return Registrar(
            lambda fn: self._set_handler(plan, queue, Handler(fn, output, serial_by), checked, cron)
        )

    def on_batch(
        self,
        queue: Queue[T],
        *,
        size: int = 500,
        max_wait: Duration = 0.1,
        **options: Unpack[HandlerArguments],
    ) -> Registrar[list[T], object]:
        """Handle lists of up to `size` items. One that fails is halved to find the items at fault.

        `concurrency` counts lists, and is 4 unless given.
        """
        options.setdefault("concurrency", 4)
        plan, checked = self._plan_for(queue), HandlerOptions.checked(queue.format, **options)
        batching = Batching(whole_number(size, "size", 100_000), seconds(max_wait, "max_wait"))
        return Registrar(
            lambda fn: self._set_handler(plan, queue, Handler(fn, batching=batching), checked)
        )

    def middleware(self, middleware: AnyMiddleware) -> AnyMiddleware:
        """Wrap every handler's calls in `middleware(call)`. The first one added is outermost."""
        if self._running and self._running.consumers:
            raise RuntimeError("this listener is running, so it cannot take more middleware")
        self._plan.middleware.append(checked_middleware(middleware))
        return middleware

    def on_startup(self, hook: Hook) -> Hook:
        """Call `hook()` before the first read. If it raises, the listener does not start."""
        self._plan.startup_hooks.append(hook)
        return hook

    def on_shutdown(self, hook: Hook) -> Hook:
        """Call `hook()` after the last handler. Later hooks run first."""
        self._plan.shutdown_hooks.append(hook)
        return hook

    def on_dead_letter(self, hook: DeadLetterHook) -> DeadLetterHook:
        """Call `hook(letter)` at least once for each dead letter, after it is stored."""
        self._plan.dead_letter_hooks.append(hook)
        return hook

    def __getitem__(self, queue: Queue[T]) -> "QueueListener[T]":
        plan = self._plan_for(queue)
        return self._queue_listeners.setdefault(
            queue.name,
            QueueListener(plan, self._plan.lock, lambda: self._service, lambda: self._error),
        )

    @property
    def queues(self) -> "list[QueueListener[Any]]":
        """Those that have a handler or an observer."""
        return [self[plan.queue] for plan in list(self._plan.queues.values()) if plan.has_consumer]

    @property
    def events(self) -> ObserverSet:
        """`app.events.subscribe(observer, *types)` observes the bus on this subscription."""
        return self._plan.bus_observers

    @property
    def publisher(self) -> Publisher:
        """For `def` handlers. It shares the running listener's connections."""
        return service.publisher if (service := self._running) else self._own_publisher

    @property
    def async_publisher(self) -> AsyncPublisher:
        """For `async def` handlers, while the listener runs."""
        if not (service := self._running):
            raise RuntimeError("the listener is not running; make an AsyncPublisher of your own")
        return service.async_publisher

    def now(self) -> datetime:
        """The time in UTC, on any thread. Under a `Harness` it is the virtual time."""
        service = self._running
        return datetime.fromtimestamp(service.wall_time() if service else time.time(), UTC)

    def run(self, *, until_empty: bool = False) -> None:
        """Serve until `stop`, SIGINT or SIGTERM. A second signal exits at once.

        With `until_empty`, it also returns once nothing is ready or running in any of its queues.
        Delays and retries that are not due yet are left for the next run.
        """
        if running_loop():
            raise RuntimeError("an event loop is already running here: use `await app.serve()`")

        async def serve() -> None:
            asyncio.get_running_loop().set_task_factory(create_task_that_cannot_exit)
            await self._serve(until_empty)

        run_until_signalled(serve, self.stop)

    async def serve(self, *, until_empty: bool = False) -> None:
        """Serve until `stop` or cancellation. Raises `ConfigurationError` if it never can.

        `until_empty` is as for `run`.
        """
        self._check_not_running()
        try:
            await self._serve(until_empty)
        except Exception as error:
            # This is often a task that nobody awaits until the program ends.
            trace = None if isinstance(error, WakeqError) else error
            log.error("The listener is not running: %s", describe(error), exc_info=trace)
            raise

    async def serve_with(self, settings: Settings, on_handler_error: OnError) -> None:
        """`serve` for the test kit, which brings its own storage and hears of each failure."""
        await self._serve(False, settings, on_handler_error)

    async def _serve(
        self,
        until_empty: bool,
        settings: Settings | None = None,
        on_handler_error: OnError = lambda error: None,
    ) -> None:
        self._check_not_running()
        self._error = None
        try:
            settings = settings or self.describe().read_settings()
            self.describe().check()
            self._service = service = Service(self._plan, settings, on_handler_error)
            if self._stop_on_start:
                self._stop_on_start = False
                service.stop()
            await service.run(until_empty=until_empty)
        except Exception as error:
            self._error = describe(error)
            raise

    def stop(self) -> None:
        """Begin to shut down, from any thread. `run` or `serve` returns when that is done."""
        self._stop_on_start = self._service is None
        if service := self._running:
            service.stop()

    def retire(self) -> None:
        """Stop, but let running items take as long as they need, unless `stop` is called too."""
        if service := self._running:
            service.retire()
        else:
            self.stop()

    def status(self, timeout: float = 3) -> Status:
        """For a health check, from another thread. The event loop has `timeout` to answer."""
        return self._service.status(timeout) if self._service else "starting"

    def describe(self) -> Description:
        """What has been declared so far, for tools such as the command line and the agent."""
        plan = self._plan
        return Description(
            tuple(queue.describe() for queue in self.queues),
            bool(plan.queues or self.events.types() or plan.startup_hooks),
            plan.shutdown_timeout,
            self._subscription,
            self._options.copy(),
        )

    @property
    def _running(self) -> Service | None:
        service = self._service
        return None if service is None or service.has_ended else service

    def _check_not_running(self) -> None:
        if self._running:
            raise RuntimeError("this listener is already running")

    @cached_property
    def _own_publisher(self) -> Publisher:
        return Publisher(**self._options)

    def _plan_for(self, queue: Queue[Any]) -> QueuePlan:
        if not isinstance(queue, Queue):
            raise TypeError(f"expected a Queue, not {type(queue).__name__}")
        refuse_topic(queue, "be listened to")
        plans = self._plan.queues
        return plans.get(queue.name) or plans.setdefault(
            queue.name, QueuePlan(queue, HandlerOptions.checked(queue.format))
        )

    def _set_handler(
        self,
        plan: QueuePlan,
        queue: Queue[Any],
        handler: Handler,
        options: HandlerOptions,
        cron: Cron | None = None,
    ) -> None:
        if plan.handler:
            raise ValueError(
                f"Queue {queue.name!r} already has the handler {plan.handler.name}; "
                "for more than one consumer, use app[queue].subscribe"
            )
        keys.check_handler(queue, handler, options)
        service = self._running
        if service and queue.name in service.consumers:
            raise RuntimeError(f"Queue {queue.name!r} is running, so it cannot take a handler")
        plan.queue, plan.options, plan.cron, plan.handler = queue, options, cron, handler
        if service:
            service.plan_changed()


class QueueListener(Generic[T]):
    """What `app[queue]` gives. Any thread may use it, before or while the listener runs."""

    def __init__(
        self,
        plan: QueuePlan,
        lock: threading.Lock,
        get_service: Callable[[], Service | None],
        get_error: Callable[[], str | None],
    ) -> None:
        self._plan, self._lock, self._get_service = plan, lock, get_service
        self._get_error = get_error

    @property
    def queue(self) -> Queue[T]:
        return self._plan.queue

    def subscribe(
        self, observer: Observer[T] | Callable[[T], object], *, fiber: FiberLike | None = None
    ) -> Subscription:
        """Give each item to `observer` too. An item is settled only when all have returned."""
        subscription = ObserverCaller(observer, fiber, self._unsubscribe)
        with self._lock:
            self._set_observers((*self._plan.observers, subscription))
        return subscription

    def on_queue_empty(self, hook: EmptyHook) -> EmptyHook:
        """Call `hook(idle_count)` after a worker's empty read.

        It may return the delay before that worker's next read, or `STOP`.
        """
        self._plan.empty_hooks.append(hook)
        return hook

    def on_work_detected(self, hook: Hook) -> Hook:
        """Call `hook()` when the queue was empty and now has work."""
        self._plan.work_hooks.append(hook)
        return hook

    def start(self, workers: int = 1) -> None:
        """Wake with this many workers, now or as soon as the listener runs."""
        self._plan.first_workers = whole_number(workers, "workers", MAX_WORKERS)
        if service := self._get_service():
            service.plan_changed()

    def query_state(self) -> QueueState:
        service, name = self._get_service(), self.queue.name
        state = service.queue_state(name) if service else QueueState(name)
        error = self._get_error()
        return replace(state, state=State.FAILED, error=error) if error else state

    def describe(self) -> QueueDescription:
        handler = self._plan.handler
        items_per_call = handler.batching.size if handler and handler.batching else 1
        output = handler.output if handler else None
        return QueueDescription(
            self.queue, self._plan.options, output, items_per_call, self._plan.cron
        )

    def _unsubscribe(self, subscription: ObserverCaller) -> None:
        with self._lock:
            self._set_observers(tuple(o for o in self._plan.observers if o is not subscription))

    def _set_observers(self, observers: tuple[ObserverCaller, ...]) -> None:
        self._plan.observers = observers
        if service := self._get_service():
            if consumer := service.consumers.get(self.queue.name):
                consumer.chain.set_observers(observers)
            service.plan_changed()
