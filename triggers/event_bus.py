"""Publishes and observes events, for programs that need no queue."""

import asyncio
import functools
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, Self

from pydantic import BaseModel

from triggers._runtime.blocking import BlockingClient, blocking
from triggers._runtime.forks import PerProcess
from triggers._runtime.tasks import Tasks
from triggers._runtime.user_code import FiberLike
from triggers.bus import BusAddress
from triggers.channel import Channel
from triggers.errors import ConfigurationError
from triggers.observers import Observer, ObserverSet, Subscription, checked_types, subjects_of
from triggers.router import TriggerRouter
from triggers.settings import BusSetting, choose_bus

_SUBSCRIBE_TIMEOUT = 30

# This keeps observers running after the program has dropped its last reference to their bus.
_observed_buses: set["EventBus"] = set()


class _Connection:
    """One process's connection to the bus, and its subscriptions."""

    def __init__(self, address: BusAddress) -> None:
        self.channel = Channel(address.connect())
        self._routers: list[TriggerRouter] = []
        self._type_names: set[str] = set()
        self._failure_reports = Tasks()

    async def subscribe(
        self,
        observer: Observer[Any] | Callable[[Any], object],
        event_types: tuple[type[BaseModel], ...],
        fiber: FiberLike | None,
    ) -> Subscription:
        # Widening a subscription would make its observers miss events, so event types that no
        # subscription matches yet get a new one.
        subjects = subjects_of(checked_types(event_types))
        router = next((r for r in self._routers if r.matches(subjects) and not r.failure), None)
        observers = router.observers if router else ObserverSet()
        subscription = observers.add(observer, event_types, fiber, copy_context())
        self._type_names.update(event_type.__name__ for event_type in event_types)
        router = router or self._start_router(observers)
        try:
            await router.until_live(_SUBSCRIBE_TIMEOUT)
        except BaseException:
            subscription.dispose()
            raise
        return subscription

    def _start_router(self, observers: ObserverSet) -> TriggerRouter:
        def report(error: BaseException) -> None:
            self._failure_reports.spawn(observers.finish(error))

        router = TriggerRouter(self.channel.bus, observers, report, other_types=self._type_names)
        self._routers.append(router)
        router.start()
        return router

    async def close(self, *, tell_observers: bool) -> None:
        await asyncio.gather(*(router.close() for router in self._routers))
        if tell_observers:
            await asyncio.gather(*(r.observers.finish() for r in self._routers if not r.failure))
        await self._failure_reports.join()
        await self.channel.bus.close()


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
        # A forked child gets its own connection, and none of its parent's observers.
        self._connections = PerProcess(functools.partial(_Connection, address))
        self._closed = False

    def _connection(self) -> _Connection:
        if self._closed:
            raise RuntimeError("this event bus is closed")
        return self._connections.get()

    async def publish(self, event: BaseModel) -> None:
        await self._connection().channel.send(event, attempts=5)

    async def subscribe(
        self,
        observer: Observer[Any] | Callable[[Any], object],
        *event_types: type[BaseModel],
        fiber: FiberLike | None = None,
    ) -> Subscription:
        """Observe these event types, or every trigger. Returns once the subscription is live."""
        return await self._connection().subscribe(observer, event_types, fiber)

    async def close(self) -> None:
        """Let observers catch up, tell them that no more is coming, and disconnect."""
        await self._close(tell_observers=True)

    async def _close(self, *, tell_observers: bool) -> None:
        if not self._closed:
            connection, self._closed = self._connection(), True
            await connection.close(tell_observers=tell_observers)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class EventBus(BlockingClient[AsyncEventBus]):
    """`AsyncEventBus`, blocking."""

    def __init__(
        self,
        bus: BusSetting | None = None,
        *,
        topic: str | None = None,
        credential: object = None,
        websockets: bool = False,
    ) -> None:
        client = AsyncEventBus(bus, topic=topic, credential=credential, websockets=websockets)
        # Telling observers takes a thread, and Python starts no thread at exit.
        super().__init__(client, finalize=functools.partial(client._close, tell_observers=False))

    publish = blocking(AsyncEventBus.publish)

    def subscribe(
        self,
        observer: Observer[Any] | Callable[[Any], object],
        *event_types: type[BaseModel],
        fiber: FiberLike | None = None,
    ) -> Subscription:
        subscription = self._wait(self._client.subscribe(observer, *event_types, fiber=fiber))
        _observed_buses.add(self)
        return subscription

    def close(self) -> None:
        super().close()
        _observed_buses.discard(self)
