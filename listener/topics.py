"""Adds a subscriber to its topic when its listener starts, and says when it is live."""

import asyncio
from typing import Any

from listener.consumer import Consumer
from listener.features import QueueFeature
from pubsub.connection import Connection
from pubsub.errors import StorageFull
from pubsub.topics import Subscriber, Topic
from triggers._runtime.backoff import Backoff
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import OnError, Tasks
from triggers.errors import Unavailable
from triggers.router import WakeEvent

log = get_logger("wakeq.listener")

_AFTER_FAILURE = Backoff(0.25, 5)


def features_for(consumer: Consumer, on_error: OnError) -> list[QueueFeature]:
    handler = consumer.chain.handler
    if handler and isinstance(handler.output, Topic):
        consumer.connection.subscribers(handler.output)  # Refuses it now if records are off.
    if isinstance(consumer.queue, Subscriber):
        return [Registration(consumer.connection, consumer.queue, on_error)]
    return []


class Registration(QueueFeature):
    """It tries until the subscriber's row is stored, and makes no request after that."""

    def __init__(
        self, connection: Connection, subscriber: Subscriber[Any], on_error: OnError
    ) -> None:
        self._subscriber, self._client = subscriber, connection.queue_client(subscriber)
        self._subscribers = connection.subscribers(subscriber.topic)
        self._tasks, self._is_stored = Tasks(on_error), False

    def start(self) -> None:
        self._tasks.spawn(self._run())

    def on_event(self, event: WakeEvent) -> None:
        pass

    def is_busy(self) -> bool:
        return not self._is_stored

    async def catch_up(self) -> None:
        if not self._is_stored:
            raise Unavailable(f"{self._subscriber!r} is still being added")

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _run(self) -> None:
        live_in = await self._add()
        self._is_stored = True
        await asyncio.sleep(live_in)
        name, topic = self._subscriber.subscriber_name, self._subscriber.topic.name
        log.info("Subscriber %r of topic %r is live", name, topic)

    async def _add(self) -> float:
        failures = 0
        while True:
            try:
                return await self._subscribers.add(self._subscriber, self._client)
            except (Unavailable, StorageFull) as error:
                if not failures:
                    log.warning("Adding %r will be tried again: %s", self._subscriber, error)
                failures += 1
                await asyncio.sleep(_AFTER_FAILURE.delay(failures))
