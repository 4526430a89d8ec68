"""Events, rather than bytes, over one connection to a bus."""

import asyncio
import os
from collections.abc import Callable, Collection, Container

from pydantic import BaseModel

from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import Signal
from triggers._runtime.text import describe, printable
from triggers.audience import ObserverSet
from triggers.bus import TRIGGER_LIFE, Bus
from triggers.errors import Unavailable, WakeqError
from triggers.events import (
    CloudQueueWorkDetectedTriggerEvent,
    LinkDown,
    LinkUp,
    event_in,
    seal,
    subject_of,
    unseal,
)

log = get_logger("wakeq.bus")

RESEND = Backoff(0.1, 2)
_PULSE = TRIGGER_LIFE / 8


class Channel:
    """Sends events in this process's name."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.sender = os.urandom(8).hex()

    async def open(self) -> None:
        try:
            await self.bus.open()
        except WakeqError as error:
            log.debug("The bus is not ready; the first send will try again: %s", error)

    async def send(self, event: BaseModel, attempts: int = 1) -> None:
        body = seal(event, self.sender)
        for attempt in range(1, attempts + 1):
            try:
                return await self.bus.send(subject_of(event), body)
            except Unavailable:
                if attempt == attempts:
                    raise
            await asyncio.sleep(RESEND.delay(attempt))
        return None


class Reception:
    """Holds a process's one subscription, and turns what it hears into events.

    `sink` gets every trigger and link event at once, on the loop; the audience gets its own later.
    """

    def __init__(
        self,
        bus: Bus,
        audience: ObserverSet,
        queue_subjects: Callable[[], Collection[str]] = tuple,
        sink: Callable[[BaseModel], None] = lambda event: None,
    ) -> None:
        self._bus, self._audience = bus, audience
        self._queue_subjects, self._sink = queue_subjects, sink
        self._subjects: frozenset[str] | None = frozenset()
        self._changed = Signal()
        self._live = False
        self._reported_down = False
        self.observed_elsewhere: Container[str] = ()
        """Names of event types that another reception of this process takes care of."""

    def refresh(self) -> None:
        """Take up queues or event types that were added."""
        self._changed.notify()

    def is_current(self) -> bool:
        """Whether the subscription is live and matches all that is wanted."""
        return self._live and not self._lacks_subjects()

    async def run(self) -> None:
        """Listen until cancelled. Raises `ConfigurationError` if that can never work."""
        loop = asyncio.get_running_loop()
        self._audience.on_change = lambda: call_on(loop, self.refresh)
        while True:
            self._subjects = self._wanted()
            holding = loop.create_task(self._bus.subscribe(self._subjects, self))
            holding.add_done_callback(lambda _: self.refresh())
            try:
                while not holding.done() and not self._lacks_subjects():
                    await self._notice_pause()
                if holding.done():
                    return holding.result()
            finally:
                self._live = False
                holding.cancel()
                await asyncio.wait([holding])
            self._announce(LinkDown(reason="the subscription is being widened"))

    def _wanted(self) -> frozenset[str] | None:
        observed = self._audience.subjects()
        return None if observed is None else observed.union(self._queue_subjects())

    def _lacks_subjects(self) -> bool:
        wanted = self._wanted()
        return self._subjects is not None and (wanted is None or not wanted <= self._subjects)

    async def _notice_pause(self) -> None:
        """Triggers expire while a process is stopped or its machine is suspended."""
        began = monotonic(), wall_time()
        await self._changed.wait(_PULSE)
        gap = max(monotonic() - began[0], wall_time() - began[1])
        if self._live and gap > TRIGGER_LIFE / 2:
            log.info("This process was paused for about %.0f s and may have missed triggers", gap)
            self._announce(LinkUp())

    def on_link_up(self) -> None:
        log.info("The bus link is up")
        self._live, self._reported_down = True, False
        self._announce(LinkUp())

    def on_link_down(self, reason: str) -> None:
        if not self._reported_down:
            log.warning("The bus link is down, so any queues are polled: %s", printable(reason))
        self._live, self._reported_down = False, True
        self._announce(LinkDown(reason=reason))

    def on_message(self, body: bytes) -> None:
        try:
            envelope = unseal(body)
        except ValueError as error:
            log.warning("Skipped a malformed event: %s", describe(error))
            return
        known: set[type[BaseModel]] = {CloudQueueWorkDetectedTriggerEvent, *self._audience.types()}
        types = [t for t in known - {LinkUp, LinkDown} if t.__name__ == envelope.type]
        if not types and envelope.type not in self.observed_elsewhere:
            log.warning("Skipped an event of the unknown type %r", envelope.type[:100])
        for event_type in types:
            try:
                event = event_in(envelope, event_type)
            except Exception as error:  # A user's validator may raise anything.
                log.warning("Skipped a malformed %s: %s", envelope.type, describe(error))
            else:
                self._announce(event)

    def _announce(self, event: BaseModel) -> None:
        self._sink(event)
        self._audience.deliver(event)
