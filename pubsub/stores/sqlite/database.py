"""Runs a store's operations in transactions, on a database in a file or in memory."""

import asyncio
import sqlite3
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from pubsub.errors import StorageFull
from pubsub.stores import disk
from pubsub.stores.sqlite.file import Access, DatabaseFile, Transaction, create_schema
from triggers._runtime.clock import wall_clock, wall_time
from triggers._runtime.loop_thread import call_on
from triggers._runtime.pool import ThreadPool
from triggers.errors import WakeqError

R = TypeVar("R")

FILE_NAME = "queues.sqlite3"

_MAX_BATCH = 256  # Limits how long other processes wait for the write lock.


class Database(Protocol):
    def run(self, access: Access, operation: Callable[[Transaction], R]) -> Awaitable[R]:
        """Run `operation` atomically, after those that were given before it.

        Operations may share a transaction, so one that raises a `WakeqError`, such as `LeaseLost`,
        must do so before it writes anything. Any other error fails the whole transaction.
        """

    async def close(self) -> None: ...


class MemoryDatabase:
    """Runs each operation on the caller's own thread."""

    def __init__(self) -> None:
        connection = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, connection.close).atexit = False
        create_schema(connection)
        self._transaction = Transaction(connection, token_prefix="r")
        self._lock = threading.Lock()  # The blocking API calls from a loop on another thread.

    async def run(self, access: Access, operation: Callable[[Transaction], R]) -> R:
        await asyncio.sleep(0)  # Let other tasks run, as a real request would.
        with self._lock, self._transaction.connection:
            self._transaction.begin(wall_clock(), wall_time())
            return operation(self._transaction)

    async def close(self) -> None:
        """Does nothing, because other connections share the data."""


class _Request(NamedTuple):
    access: Access
    operation: Callable[[Transaction], object]
    future: asyncio.Future[Any]


class FileDatabase:
    """Runs operations on a thread. Those that are waiting form a batch, and share one commit."""

    def __init__(self, folder: Path) -> None:
        self._file = DatabaseFile(folder / FILE_NAME)
        self._loop, self._clock = asyncio.get_running_loop(), wall_clock()
        self._thread = ThreadPool(1, linger=disk.THREAD_LINGER, name="wakeq-sqlite")
        self._waiting: deque[_Request] = deque()

    def run(self, access: Access, operation: Callable[[Transaction], R]) -> asyncio.Future[R]:
        future: asyncio.Future[R] = self._loop.create_future()
        self._waiting.append(_Request(access, operation, future))
        # The thread goes on until none is waiting. Others join the batch while it awaits the GIL.
        if len(self._waiting) == 1:
            self._start()
        return future

    async def close(self) -> None:
        await self._loop.run_in_executor(self._thread, self._commit_and_close)

    def _start(self) -> None:
        try:
            self._thread.execute(self._commit_waiting)
        except RuntimeError as error:  # No thread could be started.
            batch = self._take(len(self._waiting))
            _set_results(batch, [error] * len(batch))

    def _commit_and_close(self) -> None:
        self._commit_waiting()
        self._file.close()

    def _commit_waiting(self) -> None:
        while self._waiting:
            if batch := self._take(_MAX_BATCH):
                self._commit(batch)

    def _take(self, limit: int) -> list[_Request]:
        batch: list[_Request] = []
        while self._waiting and len(batch) < limit:
            request = self._waiting.popleft()
            if not request.future.cancelled():
                batch.append(request)
        return batch

    def _commit(self, batch: list[_Request]) -> None:
        access = max(request.access for request in batch)

        def run_batch(transaction: Transaction) -> list[object]:
            # The clock is read once the lock is held, so that waiting for it shortens no lease.
            transaction.begin(self._clock)
            return [_result_or_error(request, transaction) for request in batch]

        try:
            results = self._file.transact(access, run_batch)
        except Exception as error:
            if isinstance(error, StorageFull) and len(batch) > 1:
                # Try each alone, so that a put that does not fit cannot fail a delete.
                for request in batch:
                    self._commit([request])
                return
            results = [error] * len(batch)
        call_on(self._loop, lambda: _set_results(batch, results))


def _result_or_error(request: _Request, transaction: Transaction) -> object:
    try:
        return request.operation(transaction)
    except WakeqError as error:
        return error


def _set_results(batch: list[_Request], results: list[object]) -> None:
    for request, result in zip(batch, results, strict=True):
        if request.future.done():
            continue
        if isinstance(result, Exception):
            request.future.set_exception(result)
        else:
            request.future.set_result(result)
