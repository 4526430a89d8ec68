"""Publishes and observes events, for programs that need no queue."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Self

from pydantic import BaseModel

from triggers.audience import Audience
from triggers.channel import Channel, Reception
from triggers.errors import ConfigurationError, Unavailable
from triggers.observers import Observer, Subscription
from triggers.runtime.loop_thread import block_on
from triggers.runtime.tasks import Signal, TakesTasks, Tasks
from triggers.settings import BusSetting, choose_bus

_SUBSCRIBE_PATIENCE = 30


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
        self._channel = Channel(address.connect())
        self._audience = Audience()
        self._heard = Signal()
        self._reception = Reception(
            self._channel.bus, self._audience, sink=lambda _: self._heard.notify()
        )
        self._listening = Tasks(self._fail)
        self._failure: BaseException | None = None

    async def publish(self, event: BaseModel) -> None:
        await self._channel.send(event, attempts=5)

    async def subscribe(
        self,
        observer: Observer[Any] | Callable[[Any], object],
        *event_types: type[BaseModel],
        fiber: TakesTasks | None = None,
    ) -> Subscription:
        """Observe these event types, or every trigger. Returns once the subscription is live."""
        subscription = self._audience.subscribe(observer, *event_types, fiber=fiber)
        if not self._listening:
            self._failure = None
            self._listening.spawn(self._reception.run())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SUBSCRIBE_PATIENCE):
                while not self._reception.is_current() and not self._failure:
                    await self._heard.wait()
        if self._reception.is_current():
            return subscription
        subscription.dispose()
        raise self._failure or Unavailable(f"The bus did not answer in {_SUBSCRIBE_PATIENCE} s")

    def _fail(self, error: BaseException) -> None:
        self._failure = error
        self._heard.notify()
        self._listening.spawn(self._audience.finish(error))

    async def close(self) -> None:
        if self._failure:
            await self._listening.join()
        else:
            await self._listening.cancel()
            await self._audience.finish()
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

    def publish(self, event: BaseModel) -> None:
        block_on(self._bus.publish(event))

    def subscribe(
        self,
        observer: Observer[Any] | Callable[[Any], object],
        *event_types: type[BaseModel],
        fiber: TakesTasks | None = None,
    ) -> Subscription:
        return block_on(self._bus.subscribe(observer, *event_types, fiber=fiber))

    def close(self) -> None:
        block_on(self._bus.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
