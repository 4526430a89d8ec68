"""What a listener does for topics: it adds its subscribers, and says when each is live."""

import asyncio
from typing import Any

from listener.consumer import Consumer
from listener.features import QueueFeature
from pubsub.connection import Connection
from pubsub.errors import StorageFull
from pubsub.topics import Subscriber, Subscribers, Topic
from triggers._runtime.backoff import Backoff
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import OnError, Tasks
from triggers.errors import Unavailable

log = get_logger("wakeq.listener")

_AFTER_FAILURE = Backoff(0.25, 5)


def features_for(consumer: Consumer, on_error: OnError) -> list[QueueFeature]:
    """Refuses a subscriber, or a topic as `output`, if records are off."""
    connection, handler = consumer.connection, consumer.chain.handler
    features: list[QueueFeature] = []
    if handler and isinstance(handler.output, Topic):
        features.append(_TopicOutput(connection.subscribers(handler.output)))
    if isinstance(consumer.queue, Subscriber):
        features.append(Registration(connection, consumer.queue, on_error))
    return features


class _TopicOutput(QueueFeature):
    """Keeps outputs that wait for a first subscriber from holding up a shutdown."""

    def __init__(self, subscribers: Subscribers) -> None:
        self._subscribers = subscribers

    async def close(self) -> None:
        self._subscribers.stop_waiting.set()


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
