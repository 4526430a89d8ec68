"""Tells other listeners that items were given back. They would find them in time without it."""

import asyncio

from pubsub.connection import Connection
from pubsub.queue import Queue
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Tasks
from triggers.errors import WakeqError
from triggers.events import CloudQueueWorkDetectedTriggerEvent

log = get_logger("wakeq.listener")

_GATHER = 0.05


class Nudge:
    def __init__(self, connection: Connection, queue: Queue[object]) -> None:
        self._connection, self._queue = connection, queue
        self._tasks = Tasks()
        self._sizes: list[int] = []
        self._shards: set[int] = set()

    def note(self, shard: int, items: int) -> None:
        if self._connection.channel:
            if not self._sizes:
                self._tasks.spawn(self._send())
            self._sizes.append(items)
            self._shards.add(shard)

    async def close(self) -> None:
        await self._tasks.join(2)
        await self._tasks.cancel()

    async def _send(self) -> None:
        await asyncio.sleep(_GATHER)
        trigger = CloudQueueWorkDetectedTriggerEvent(
            storage_account=self._connection.settings.storage.account,
            queue_name=self._queue.name,
            payload_size=sum(self._sizes),
            messages=len(self._sizes),
            shards=self._queue.shards,
            stored_on=tuple(sorted(self._shards)),
        )
        self._sizes, self._shards = [], set()
        assert self._connection.channel
        try:
            await self._connection.channel.send(trigger)
        except WakeqError as error:
            log.debug("Other listeners were not told of items given back: %s", error)
