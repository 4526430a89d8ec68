"""The `QueueStore` over SQLite: checks each call, and says how far it must be carried."""

from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import Protocol, TypeVar

from pubsub.stores import rules
from pubsub.stores.base import Message
from pubsub.stores.sqlite.tables import Tables

R = TypeVar("R")


class Need(IntEnum):
    READ = 0
    WRITE = 1
    """A power cut may undo it, which at worst delivers a message again."""
    SYNC = 2


class Runner(Protocol):
    """Runs operations atomically, in the order given."""

    def run(self, need: Need, operation: Callable[[Tables], R]) -> Awaitable[R]: ...

    async def close(self) -> None: ...


class SqliteQueues:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    async def create(self, queue: str) -> None:
        await self._run(Need.SYNC, queue, lambda tables: tables.create(queue))

    async def drop(self, queue: str) -> None:
        await self._run(Need.SYNC, queue, lambda tables: tables.drop(queue))

    async def clear(self, queue: str) -> None:
        await self._run(Need.SYNC, queue, lambda tables: tables.clear(queue))

    async def put(self, queue: str, text: str, delay: int = 0) -> str:
        rules.check_put(text, delay)
        return await self._run(Need.SYNC, queue, lambda tables: tables.put(queue, text, delay))

    async def lease(self, queue: str, limit: int, seconds: int) -> list[Message]:
        rules.check_lease(limit, seconds)
        return await self._run(
            Need.WRITE, queue, lambda tables: tables.lease(queue, limit, seconds)
        )

    async def update(
        self, queue: str, message_id: str, receipt: str, seconds: int, text: str | None = None
    ) -> str:
        rules.check_update(seconds, text)
        return await self._run(
            Need.WRITE if text is None else Need.SYNC,
            queue,
            lambda tables: tables.update(queue, message_id, receipt, seconds, text),
        )

    async def delete(self, queue: str, message_id: str, receipt: str) -> None:
        await self._run(Need.WRITE, queue, lambda tables: tables.delete(queue, message_id, receipt))

    async def count(self, queue: str) -> int:
        return await self._run(Need.READ, queue, lambda tables: tables.count(queue))

    async def peek(self, queue: str, limit: int) -> list[Message]:
        rules.check_limit(limit)
        return await self._run(Need.WRITE, queue, lambda tables: tables.peek(queue, limit))

    async def close(self) -> None:
        await self._runner.close()

    def _run(self, need: Need, queue: str, operation: Callable[[Tables], R]) -> Awaitable[R]:
        rules.check_queue(queue)
        return self._runner.run(need, operation)
