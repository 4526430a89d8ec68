"""Holds one subscription to a bus, and passes each event to those who want it."""

import asyncio
import contextlib
from collections.abc import Callable, Container

from pydantic import BaseModel

from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.lifecycle import Lifecycle
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Signal, Tasks
from triggers._runtime.text import describe, printable
from triggers.bus import TRIGGER_LIFE, Bus
from triggers.errors import Unavailable
from triggers.events import (
    CloudQueueWorkDetectedTriggerEvent,
    LinkDown,
    LinkUp,
    decode_envelope,
    event_in,
    queue_subject,
)
from triggers.observers import ObserverSet

log = get_logger("wakeq.bus")

WakeEvent = CloudQueueWorkDetectedTriggerEvent | LinkUp | LinkDown

_OWN_TYPES = ("JobEnded", "CeleryMessage")
"""How the names of wakeq's own events begin. A subscription to all triggers gets these too."""
_PAUSE_CHECK_INTERVAL = TRIGGER_LIFE / 8


class TriggerRouter:
    """Subscribes to what its queues and observers want, and subscribes anew when they want more.

    Callbacks are called at once, on the event loop, so they must not block. Observers are users'
    code, and are called later. With no bus, a router does nothing.

    - `on_error` is told of a failure that ends the subscription, such as a revoked key.
    - `on_event` gets every event. Giving it subscribes to the triggers of all queues.
    - `other_types` names event types that another router of this process handles. This one skips
      them without a warning.
    """

    def __init__(
        self,
        bus: Bus | None,
        observers: ObserverSet,
        on_error: Callable[[BaseException], None],
        on_event: Callable[[BaseModel], None] | None = None,
        *,
        other_types: Container[str] = (),
    ) -> None:
        self.observers = observers
        self._bus, self._on_error, self._on_event = bus, on_error, on_event
        self._other_types = other_types
        self._routes: dict[str, Callable[[WakeEvent], None]] = {}
        self._subjects: frozenset[str] | None = frozenset()  # None matches every subject.
        self._link_up = False
        self._down_reason: str | None = None
        self._link_changed = Signal()
        self._lifecycle = Lifecycle()
        self._tasks = Tasks(self._fail)

    @property
    def failure(self) -> BaseException | None:
        return self._lifecycle.failure

    def route(self, account: str, queue: str, on_event: Callable[[WakeEvent], None]) -> None:
        """Pass this queue's triggers, and every link event, to `on_event`."""
        self._routes[queue_subject(account, queue)] = on_event
        self.observers.changed.notify()
        if self._is_live():
            on_event(LinkUp())

    def start(self) -> None:
        """Subscribe in the background. Observers will run in copies of the caller's context."""
        self.observers.start()
        if self._bus:
            self._subjects = self._wanted_subjects()
            self._tasks.spawn(self._stay_subscribed(self._bus))

    async def until_live(self, timeout: float) -> None:
        """Wait until events for all the queues and observers so far will be delivered.

        Raises the subscription's failure, or `Unavailable` when the time runs out.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._bus and not self._is_live() and not self._lifecycle.stopping:
                    await self._link_changed.wait()
        self._lifecycle.raise_failure()
        if self._lifecycle.stopping:
            raise RuntimeError("the subscription was closed before it was live")
        if self._bus and not self._is_live():
            reason = f": {self._down_reason}" if self._down_reason else ""
            raise Unavailable(f"The bus did not answer in {timeout:g} s{reason}")

    def matches(self, subjects: frozenset[str] | None) -> bool:
        """Whether the subscription already takes in these subjects (None for all)."""
        return self._subjects is None or (subjects is not None and subjects <= self._subjects)

    async def close(self) -> None:
        """Unsubscribe. Whoever owns the observers then calls their `finish`."""
        self._lifecycle.stop()
        self._link_changed.notify()
        await self._tasks.cancel()

    def _fail(self, error: BaseException) -> None:
        self._lifecycle.fail(error)
        self._link_changed.notify()
        self._on_error(error)

    def _wanted_subjects(self) -> frozenset[str] | None:
        observed = self.observers.subjects()
        return None if observed is None or self._on_event else observed.union(self._routes)

    def _is_live(self) -> bool:
        return self._link_up and self.matches(self._wanted_subjects())

    async def _stay_subscribed(self, bus: Bus) -> None:
        while True:
            self._subjects = self._wanted_subjects()
            subscription = asyncio.create_task(bus.subscribe(self._subjects, self))
            subscription.add_done_callback(lambda _: self.observers.changed.notify())
            try:
                while not subscription.done() and self.matches(self._wanted_subjects()):
                    await self._wait_for_change()
                if subscription.done():
                    return subscription.result()
            finally:
                self._link_up = False
                subscription.cancel()
                await asyncio.wait([subscription])
            self._dispatch(LinkDown(reason="the subscription is being widened"))

    async def _wait_for_change(self) -> None:
        if not getattr(asyncio.get_running_loop(), "can_be_suspended", True):
            await self.observers.changed.wait()
            return
        began = monotonic(), wall_time()
        await self.observers.changed.wait(_PAUSE_CHECK_INTERVAL)
        # A wait that ends far too late means that the process was stopped or its machine was
        # suspended. Triggers may have expired meanwhile, and a link-up makes every queue look.
        gap = max(monotonic() - began[0], wall_time() - began[1])
        if self._link_up and gap > TRIGGER_LIFE / 2:
            log.info("This process was paused for about %.0f s and may have missed triggers", gap)
            self._dispatch(LinkUp())

    # The bus calls the next three methods: see `triggers.bus.Receiver`.

    def on_link_up(self) -> None:
        log.info("The bus link is up")
        self._link_up, self._down_reason = True, None
        self._link_changed.notify()
        self._dispatch(LinkUp())

    def on_link_down(self, reason: str) -> None:
        if self._down_reason is None:
            log.warning("The bus link is down, so any queues are polled: %s", printable(reason))
        self._link_up, self._down_reason = False, reason
        self._dispatch(LinkDown(reason=reason))

    def on_message(self, body: bytes) -> None:
        try:
            envelope = decode_envelope(body)
        except ValueError as error:
            log.warning("Skipped a malformed event: %s", describe(error))
            return
        known: set[type[BaseModel]] = {CloudQueueWorkDetectedTriggerEvent, *self.observers.types()}
        # Link events describe this process's own link, so nobody else may send one.
        types = [t for t in known - {LinkUp, LinkDown} if t.__name__ == envelope.type]
        is_expected = envelope.type in self._other_types or envelope.type.startswith(_OWN_TYPES)
        if not (types or is_expected):
            log.warning("Skipped an event of the unknown type %r", envelope.type[:100])
        for event_type in types:
            try:
                event = event_in(envelope, event_type)
            except Exception as error:  # A user's validator may raise anything.
                log.warning("Skipped a malformed %s: %s", envelope.type, describe(error))
            else:
                self._dispatch(event)

    def _dispatch(self, event: BaseModel) -> None:
        if isinstance(event, CloudQueueWorkDetectedTriggerEvent):
            if route := self._routes.get(queue_subject(event.storage_account, event.queue_name)):
                route(event)
        elif isinstance(event, LinkUp | LinkDown):
            for route in list(self._routes.values()):
                route(event)
        if self._on_event:
            self._on_event(event)
        self.observers.deliver(event)
