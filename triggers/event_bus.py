"""Publishes and observes events, for programs that need no queue."""

import asyncio
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Container
from typing import Any, Self

from pydantic import BaseModel

from triggers._runtime.forks import never_finalize
from triggers._runtime.loop_thread import block_on, close_unattended
from triggers._runtime.tasks import Signal, Tasks
from triggers._runtime.user_code import FiberLike
from triggers.audience import ObserverSet, checked_types, subjects_of
from triggers.bus import Bus
from triggers.channel import Channel, Reception
from triggers.errors import ConfigurationError, Unavailable
from triggers.observers import Observer, Subscription
from triggers.settings import BusSetting, choose_bus

_SUBSCRIBE_TIMEOUT = 30
_CLOSED = "this event bus is closed"

_observed_buses: set["EventBus"] = set()  # Observers go on when their bus's variable has gone.


class _Hearing:
    """One subscription to the bus, and the observers that it serves."""

    def __init__(self, bus: Bus, observed: Container[str]) -> None:
        self.audience = ObserverSet()
        self.subjects: frozenset[str] | None = frozenset()
        self.failure: BaseException | None = None
        self._heard = Signal()
        self._reception = Reception(bus, self.audience, sink=lambda _: self._heard.notify())
        self._reception.observed_elsewhere = observed
        self._listening = Tasks(self._fail)

    def serves(self, subjects: frozenset[str] | None) -> bool:
        matches = self.subjects is None or (subjects is not None and subjects <= self.subjects)
        return matches and not self.failure

    def start(self) -> None:
        self.subjects = self.audience.subjects()
        self._listening.spawn(self._reception.run())

    async def until_live(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SUBSCRIBE_TIMEOUT):
                while not self._reception.is_current() and not self.failure:
                    await self._heard.wait()
        if not self._reception.is_current():
            raise self.failure or Unavailable(f"The bus did not answer in {_SUBSCRIBE_TIMEOUT} s")

    def _fail(self, error: BaseException) -> None:
        self.failure = error
        self._heard.notify()
        self._listening.spawn(self.audience.finish(error))

    async def close(self, *, tell_observers: bool) -> None:
        if self.failure:
            await self._listening.join()
            return
        self.failure = RuntimeError(_CLOSED)
        self._heard.notify()
        await self._listening.cancel()
        if tell_observers:
            await self.audience.finish()


class AsyncEventBus:
    """Events reach the observers that are subscribed when they are sent. They are not stored."""

    def __init__(
        self,
        bus: BusSetting | None = None,
        *,
        topic: str | None = None,
        credential: object = None,
        websockets: bool = False,
    ) -> None:
        address = choose_bus(bus, topic=topic, credential=credential, websockets=websockets)
        if address is None:
            raise ConfigurationError("Events need a bus, and the bus is set to none")
        self._address = address
        self._closed = False
        self._connect()

    def _connect(self) -> None:
        self._pid = os.getpid()
        self._channel = Channel(self._address.connect())
        self._hearings: list[_Hearing] = []
        self._observed: set[str] = set()

    def _leave_parent(self) -> None:
        """A forked child gets its own connection, and none of its parent's observers."""
        if self._pid != os.getpid():
            never_finalize((self._channel, self._hearings))
            self._connect()

    def _prepare(self) -> None:
        if self._closed:
            raise RuntimeError(_CLOSED)
        self._leave_parent()

    async def publish(self, event: BaseModel) -> None:
        self._prepare()
        await self._channel.send(event, attempts=5)

    async def subscribe(
        self,
        observer: Observer[Any] | Callable[[Any], object],
        *event_types: type[BaseModel],
        fiber: FiberLike | None = None,
    ) -> Subscription:
        """Observe these event types, or every trigger. Returns once the subscription is live."""
        self._prepare()
        # Widening a subscription leaves a gap, so new event types get one of their own.
        subjects = subjects_of(checked_types(event_types))
        hearing = next((known for known in self._hearings if known.serves(subjects)), None)
        hearing = hearing or _Hearing(self._channel.bus, self._observed)
        subscription = hearing.audience.subscribe(observer, *event_types, fiber=fiber)
        self._observed.update(event_type.__name__ for event_type in event_types)
        if hearing not in self._hearings:
            self._hearings.append(hearing)
            hearing.start()
        try:
            await hearing.until_live()
        except BaseException:
            subscription.dispose()
            raise
        return subscription

    async def close(self) -> None:
        """Let observers catch up, tell them that no more is coming, and disconnect."""
        await self._close(tell_observers=True)

    async def _close(self, *, tell_observers: bool) -> None:
        if not self._closed:
            self._closed = True
            self._leave_parent()
            await asyncio.gather(*(h.close(tell_observers=tell_observers) for h in self._hearings))
            await self._channel.bus.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class EventBus:
    """`AsyncEventBus`, blocking."""

    def __init__(
        self,
        bus: BusSetting | None = None,
        *,
        topic: str | None = None,
        credential: object = None,
        websockets: bool = False,
    ) -> None:
        self._bus = AsyncEventBus(bus, topic=topic, credential=credential, websockets=websockets)
        # No thread may start at exit, so observers are not told then.
        close = functools.partial(self._bus._close, tell_observers=False)
        weakref.finalize(self, close_unattended, close)

    def publish(self, event: BaseModel) -> None:
        block_on(self._bus.publish(event))

    def subscribe(
        self,
        observer: Observer[Any] | Callable[[Any], object],
        *event_types: type[BaseModel],
        fiber: FiberLike | None = None,
    ) -> Subscription:
        subscription = block_on(self._bus.subscribe(observer, *event_types, fiber=fiber))
        _observed_buses.add(self)
        return subscription

    def close(self) -> None:
        block_on(self._bus.close())
        _observed_buses.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
