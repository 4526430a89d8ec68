"""What a database library provides to the outbox, and the parts that such libraries share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar

from triggers._runtime.pool import ThreadPool
from wakeq.outbox.rows import Row

R = TypeVar("R")

PAGE_ROWS = 500
"""The most rows that one statement names."""
_MAX_HELD_ROWS, _MAX_HELD_BYTES = 10_000, 32 * 1024 * 1024
"""What a transaction, or a relay, keeps in memory. Further rows are left to the reminder."""


class Transaction(Protocol):
    """A transaction of the outbox's own, never a user's."""

    async def id_range(self) -> tuple[str, str] | None:
        """The lowest and the highest id, if the table has rows."""

    async def lock(self, after: str, last: str) -> list[tuple[str, int]]:
        """Lock the next `PAGE_ROWS` rows up to `last` that nobody has locked, in order of id.

        Gives each one's id and size. Where a database has no row locks, rows may be sent twice.
        """

    async def read(self, ids: Sequence[str]) -> list[Row]: ...

    async def delete(self, ids: Sequence[str]) -> None: ...


Begin = Callable[[], AbstractAsyncContextManager[Transaction]]
"""Starts a transaction, which commits unless its block raises."""


class HeldRows:
    """Rows that are kept in memory to be sent, up to a limit."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self.overflowed = False
        self._bytes = 0

    def add(self, row: Row) -> bool:
        """Gives False if there is no room."""
        if len(self.rows) >= _MAX_HELD_ROWS or self._bytes >= _MAX_HELD_BYTES:
            self.overflowed = True
            return False
        self.rows[row.id] = row
        self._bytes += row.size
        return True

    def remove(self, row_id: str) -> None:
        self._bytes -= self.rows.pop(row_id).size

    def surviving(self, select: Callable[[Sequence[str]], Iterable[str]]) -> list[Row]:
        """Those whose ids `select` finds. Only the database knows what savepoints have undone."""
        found = {row_id for page in pages(list(self.rows)) for row_id in select(page)}
        return [row for row in self.rows.values() if row.id in found]


def pages(ids: Sequence[str]) -> list[Sequence[str]]:
    return [ids[first : first + PAGE_ROWS] for first in range(0, len(ids), PAGE_ROWS)]


class RunBlocking(Protocol):
    async def __call__(self, work: Callable[[], R], /) -> R: ...


@contextlib.asynccontextmanager
async def one_thread(close: Callable[[], object]) -> AsyncIterator[RunBlocking]:
    """Runs a blocking connection's steps off the event loop, and `close` at the end.

    With one thread, `close` follows any step that a cancellation has left running.
    """
    thread, loop = ThreadPool(1, linger=0.1, name="wakeq-outbox"), asyncio.get_running_loop()

    async def run(work: Callable[[], R]) -> R:
        return await loop.run_in_executor(thread, work)

    try:
        yield run
    finally:
        await asyncio.shield(loop.run_in_executor(thread, close))
