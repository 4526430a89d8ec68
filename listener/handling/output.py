"""Publishes what a handler returns or yields, under ids that a rerun repeats."""

import asyncio
import hashlib
import math
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Any

from listener.holding.held import Emitted
from listener.host import Host
from listener.rules.outcome import Excused
from pubsub import tracing, wire
from pubsub.errors import InvalidItem, NotAnnounced
from pubsub.packing import own_id
from pubsub.queue import Queue
from pubsub.wire import Pack
from triggers._runtime.clock import wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import block_on
from triggers.errors import ConfigurationError, Unavailable

log = get_logger("wakeq.listener")

_LONGEST_DERIVED_ID = 128
_CHUNK_ITEMS = 8000
_CHUNK_BYTES = 2 * 1024 * 1024


class Output:
    def __init__(self, queue: Queue[Any], host: Host) -> None:
        self._queue, self._host = queue, host
        self._encode = queue.codec.encode
        self._loop = asyncio.get_running_loop()
        self.traced = False

    def collect_blocking(self, input_id: str, result: object) -> list[Emitted]:
        """Gives what is still to be stored. A long stream is stored as it comes."""
        if not isinstance(result, Iterator):
            return self._returned(input_id, result)
        chunk = _Chunk()
        try:
            for number, value in enumerate(result):
                if chunk.add(self._emit(input_id, number, value)):
                    block_on(self._publish_midway(chunk.take()), self._loop)
        finally:
            _close(result)
        return chunk.take()

    async def collect(self, input_id: str, result: object) -> list[Emitted]:
        if isinstance(result, Iterator):
            result = _stream(result)
        if not isinstance(result, AsyncIterator):
            return self._returned(input_id, result)
        chunk, number = _Chunk(), 0
        try:
            async for value in result:
                if chunk.add(self._emit(input_id, number, value)):
                    await self._publish_midway(chunk.take())
                number += 1
        finally:
            if isinstance(result, AsyncGenerator):
                await result.aclose()
        return chunk.take()

    async def publish(self, emitted: list[Emitted]) -> None:
        """Store these and wait, through any outage of the bus, until they are covered."""
        ids, bodies, traces = map(list, zip(*emitted, strict=True))
        outbox = self._host.connection.sender(self._queue)
        stored = await outbox.store(Pack(ids, wall_time(), bodies, traces if any(traces) else None))
        await outbox.announcer.covered(stored, math.inf)

    async def _publish_midway(self, emitted: list[Emitted]) -> None:
        try:
            await self.publish(emitted)
        except Unavailable as error:
            log.warning("Queue %r took no outputs; their input reruns: %s", self._queue.name, error)
            raise Excused from error
        except (ConfigurationError, NotAnnounced) as error:
            self._host.fail(error)
            raise Excused from error

    def _returned(self, input_id: str, result: object) -> list[Emitted]:
        try:
            return [self._emit(input_id, 0, result)]
        except InvalidItem:
            if not isinstance(result, list | tuple):
                raise
        return [self._emit(input_id, number, value) for number, value in enumerate(result)]

    def _emit(self, input_id: str, number: int, value: object) -> Emitted:
        queue = self._queue
        try:
            body = self._encode(value)
            if queue.format != "wakeq":
                wire.encode_bare(body, queue.format)
            key = own_id(queue, value)
        except InvalidItem as error:
            raise InvalidItem(f"Queue {queue.name!r} refused an output: {error}") from None
        if key is None:
            key = f"{input_id}/{queue.name}.{number}"
            if len(key) > _LONGEST_DERIVED_ID:
                key = hashlib.sha256(key.encode()).hexdigest()[:32]
        return Emitted(key, body, tracing.current() if self.traced else None)


class _Chunk:
    def __init__(self) -> None:
        self._emitted: list[Emitted] = []
        self._bytes = 0

    def add(self, emitted: Emitted) -> bool:
        """Whether it is now full."""
        self._emitted.append(emitted)
        self._bytes += len(emitted.body)
        return len(self._emitted) >= _CHUNK_ITEMS or self._bytes >= _CHUNK_BYTES

    def take(self) -> list[Emitted]:
        emitted, self._emitted, self._bytes = self._emitted, [], 0
        return emitted


async def _stream(values: Iterator[object]) -> AsyncIterator[object]:
    try:
        for value in values:
            yield value
    finally:
        _close(values)


def _close(values: Iterator[object]) -> None:
    """A generator that is left midway must not keep its transaction open until it is collected."""
    if isinstance(values, Generator):
        values.close()
