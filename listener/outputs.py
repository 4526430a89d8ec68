"""Publishes what a handler returns or yields, under ids that a rerun repeats."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from typing import Any

from listener.rules.outcome import NotRun, Output
from pubsub import bare
from pubsub.connection import Connection
from pubsub.errors import InvalidItem, NotAnnounced
from pubsub.headers import Headers
from pubsub.packing import own_id
from pubsub.queue import Queue
from pubsub.wire import Pack
from triggers._runtime.clock import wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import OnError
from triggers.errors import ConfigurationError, Unavailable

log = get_logger("wakeq.listener")

_LONGEST_DERIVED_ID = 128
_CHUNK_ITEMS = 8000
_CHUNK_BYTES = 2 * 1024 * 1024


class OutputQueue:
    def __init__(self, queue: Queue[Any], connection: Connection, on_error: OnError) -> None:
        self._queue, self._connection, self._on_error = queue, connection, on_error
        self._encode = queue.codec.encode

    def from_value(self, input_id: str, headers: Headers, result: object) -> list[Output]:
        try:
            return [self._output(input_id, 0, headers, result)]
        except InvalidItem:
            if not isinstance(result, list | tuple):
                raise
        return [self._output(input_id, n, headers, value) for n, value in enumerate(result)]

    async def from_stream(
        self,
        input_id: str,
        headers: Headers,
        result: Iterator[object] | AsyncIterator[object],
        on_loop: Callable[[Awaitable[Any]], Awaitable[Any]],
    ) -> list[Output]:
        """Gives the outputs that are still to be stored. A long stream is stored as it comes."""
        chunk = _Chunk(lambda position, value: self._output(input_id, position, headers, value))
        if isinstance(result, AsyncIterator):
            await on_loop(self._collect_async(result, chunk))
            return chunk.take()
        # A generator that is left midway must not keep its transaction open until it is collected.
        try:
            for value in result:
                if chunk.add(value):
                    await on_loop(self._publish_midway(chunk.take()))
        finally:
            if isinstance(result, Generator):
                result.close()
        return chunk.take()

    async def publish(self, outputs: list[Output]) -> None:
        """Store these and wait, through any outage of the bus, until a trigger covers them."""
        ids, bodies, headers = map(list, zip(*outputs, strict=True))
        pack = Pack(ids, wall_time(), bodies, headers if any(headers) else None)
        pack.typed = self._queue.is_typed
        await self._connection.sender(self._queue).send(pack)

    async def _collect_async(self, values: AsyncIterator[object], chunk: "_Chunk") -> None:
        try:
            async for value in values:
                if chunk.add(value):
                    await self._publish_midway(chunk.take())
        finally:
            if isinstance(values, AsyncGenerator):
                await values.aclose()

    async def _publish_midway(self, outputs: list[Output]) -> None:
        try:
            await self.publish(outputs)
        except Unavailable as error:
            name = self._queue.name
            log.warning("Queue %r took no outputs, so their input will run again: %s", name, error)
            raise NotRun from error
        except (ConfigurationError, NotAnnounced) as error:
            self._on_error(error)
            raise NotRun from error

    def _output(self, input_id: str, position: int, headers: Headers, value: object) -> Output:
        queue = self._queue
        try:
            body = self._encode(value)
            if queue.format != "wakeq":
                bare.encode(body, queue.format)
            output_id = own_id(queue, value)
        except InvalidItem as error:
            raise InvalidItem(f"Queue {queue.name!r} refused an output: {error}") from None
        if output_id is None:
            output_id = f"{input_id}/{queue.name}.{position}"
            if len(output_id) > _LONGEST_DERIVED_ID:
                output_id = hashlib.sha256(output_id.encode()).hexdigest()[:32]
        return Output(output_id, body, headers)


class _Chunk:
    """The outputs of a stream that have not been stored yet."""

    def __init__(self, encode: Callable[[int, object], Output]) -> None:
        self._encode = encode
        self._outputs: list[Output] = []
        self._bytes = self._position = 0

    def add(self, value: object) -> bool:
        """Gives whether the chunk is now full."""
        output = self._encode(self._position, value)
        self._outputs.append(output)
        self._position += 1
        self._bytes += len(output.body)
        return len(self._outputs) >= _CHUNK_ITEMS or self._bytes >= _CHUNK_BYTES

    def take(self) -> list[Output]:
        outputs, self._outputs, self._bytes = self._outputs, [], 0
        return outputs
