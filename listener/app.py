"""The listener: where handlers are declared, and what runs them."""

import threading
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar, Unpack, overload

from listener.description import Description, Status
from listener.handler import Batching, Handler
from listener.options import HandlerArguments, HandlerOptions, ReadOptions, whole_number
from listener.queue_listener import QueueListener
from listener.registrar import Outputs, Registrar
from listener.rules.workers import WorkerRule, default_rule
from listener.service import Plan, Service
from pubsub.dead_letters import DeadLetter
from pubsub.publisher import AsyncPublisher, Publisher
from pubsub.queue import Queue
from pubsub.settings import Options, Settings, check_names
from triggers._runtime.clock import Duration, seconds
from triggers._runtime.lifecycle import run_until_signalled
from triggers._runtime.loop_thread import call_on, running_loop
from triggers.audience import ObserverSet

T = TypeVar("T")
Out = TypeVar("Out")
Hook = TypeVar("Hook", bound=Callable[[], object])
DeadLetterHook = TypeVar("DeadLetterHook", bound=Callable[[DeadLetter], object])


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
        self._serving: Service | None = None
        self._has_served = self._stop_on_start = False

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
        if not isinstance(output, Queue | None):
            raise TypeError(f"output must be a Queue, not {type(output).__name__}")
        if not (serial_by is None or callable(serial_by)):
            raise TypeError(f"serial_by must be a function from an item to a key: {serial_by!r}")
        listener, handling = self[queue], HandlerOptions.checked(**options)
        return Registrar(
            lambda fn: listener._set_handler(queue, Handler(fn, output, serial_by), handling)
        )

    def on_batch(
        self,
        queue: Queue[T],
        *,
        size: int = 500,
        max_wait: Duration = 0.1,
        **options: Unpack[HandlerArguments],
    ) -> Registrar[list[T], object]:
        """Handle lists of up to `size` items. A list that fails is halved until its culprits show.

        `concurrency` counts lists, and is 4 unless given.
        """
        options.setdefault("concurrency", 4)
        listener, handling = self[queue], HandlerOptions.checked(**options)
        batching = Batching(whole_number(size, "size", 100_000), seconds(max_wait, "max_wait"))
        return Registrar(
            lambda fn: listener._set_handler(queue, Handler(fn, batching=batching), handling)
        )

    def __getitem__(self, queue: Queue[T]) -> QueueListener[T]:
        if not isinstance(queue, Queue):
            raise TypeError(f"expected a Queue, not {type(queue).__name__}")
        queues = self._plan.queues
        return queues.get(queue.name) or queues.setdefault(
            queue.name, QueueListener(queue, self._consumer_added)
        )

    @property
    def queues(self) -> list[QueueListener[Any]]:
        """Those that have a handler or an observer."""
        return [queue for queue in list(self._plan.queues.values()) if queue._is_wanted()]

    @property
    def events(self) -> ObserverSet:
        """`app.events.subscribe(observer, *types)` observes the bus on this subscription."""
        return self._plan.audience

    @property
    def publisher(self) -> Publisher:
        """For `def` handlers. It shares the running listener's connections."""
        return self._serving.publisher if self._serving else self._own_publisher

    @property
    def async_publisher(self) -> AsyncPublisher:
        """For `async def` handlers, while the listener runs."""
        if not self._serving:
            raise RuntimeError("the listener is not running; make an AsyncPublisher of your own")
        return self._serving.async_publisher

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

    def run(self) -> None:
        """Serve until `stop`, SIGINT or SIGTERM. A second signal exits at once."""
        if running_loop():
            raise RuntimeError("an event loop is already running here: use `await app.serve()`")
        run_until_signalled(self.serve, self.stop)

    async def serve(self) -> None:
        """Serve until `stop` or cancellation. Raises `ConfigurationError` if it never can."""
        await self.serve_with(self.describe().read_settings(), lambda error: None)

    def stop(self) -> None:
        """Begin to shut down, from any thread. `run` or `serve` returns when that is done."""
        self._stop_on_start = not self._has_served
        if serving := self._serving:
            call_on(serving.loop, serving.stop)

    def retire(self) -> None:
        """Stop, but let running items take as long as they need, unless `stop` is called too."""
        if serving := self._serving:
            call_on(serving.loop, serving.retire)
        else:
            self.stop()

    def describe(self) -> Description:
        """What has been declared so far, for tools such as the command line and the agent."""
        return Description(
            tuple(queue.describe() for queue in self.queues),
            tuple(self.events.types()),
            bool(self._plan.queues or self.events.types() or self._plan.startup_hooks),
            self._plan.shutdown_timeout,
            self._subscription,
            self._options.copy(),
        )

    def status(self, timeout: float = 3) -> Status:
        """For a health check, from another thread. The event loop has `timeout` to answer."""
        service = self._serving
        if not (service and service.started):
            return "starting"
        if service.stopping.is_set():
            return "stopping"
        answered = threading.Event()
        call_on(service.loop, answered.set)
        return "running" if answered.wait(timeout) else "stuck"

    async def serve_with(
        self, settings: Settings, on_handler_error: Callable[[BaseException], None]
    ) -> None:
        """`serve` for the test kit, which brings its own storage and hears of each failure."""
        if self._serving:
            raise RuntimeError("this listener is already running")
        self.describe().check()
        self._serving = serving = Service(self._plan, settings, on_handler_error)
        self._has_served = True
        if self._stop_on_start:
            self._stop_on_start = False
            serving.stopping.set()
        try:
            await serving.run()
        finally:
            self._serving = None

    @cached_property
    def _own_publisher(self) -> Publisher:
        return Publisher(**self._options)

    def _consumer_added(self) -> None:
        if serving := self._serving:
            call_on(serving.loop, serving.open_queues)
