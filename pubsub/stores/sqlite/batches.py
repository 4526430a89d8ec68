"""Runs operations on the database file, off the event loop. Those that wait share a commit."""

import asyncio
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pubsub.errors import LeaseLost, QueueNotFound, StorageFull
from pubsub.stores.disk import LINGER
from pubsub.stores.sqlite.database import Database
from pubsub.stores.sqlite.store import Need
from pubsub.stores.sqlite.tables import Tables
from triggers._runtime.clock import wall_clock
from triggers._runtime.loop_thread import call_on
from triggers._runtime.pool import ThreadPool

R = TypeVar("R")

_LARGEST_BATCH = 256  # Bounds how long other processes wait for the write lock.


class _Call(NamedTuple):
    need: Need
    operation: Callable[[Tables], object]
    answer: asyncio.Future[Any]


class BatchRunner:
    def __init__(self, folder: Path) -> None:
        self._database = Database(folder)
        self._loop, self._clock = asyncio.get_running_loop(), wall_clock()
        self._thread = ThreadPool(1, linger=LINGER, name="wakeq-sqlite")
        self._waiting: deque[_Call] = deque()
        self._start_due = False

    def run(self, need: Need, operation: Callable[[Tables], R]) -> asyncio.Future[R]:
        answer: asyncio.Future[R] = self._loop.create_future()
        self._waiting.append(_Call(need, operation, answer))
        if not self._start_due:
            self._start_due = True
            self._loop.call_soon(self._start)  # Lets the other ready tasks join the batch.
        return answer

    async def close(self) -> None:
        await self._loop.run_in_executor(self._thread, self._finish)

    def _start(self) -> None:
        self._start_due = False
        try:
            self._thread.execute(self._drain)
        except RuntimeError as no_thread:
            batch = self._take()
            _answer(batch, [no_thread] * len(batch))

    def _finish(self) -> None:
        self._drain()
        self._database.close()

    def _drain(self) -> None:
        while self._waiting:
            if batch := self._take(_LARGEST_BATCH):
                self._commit(batch)

    def _take(self, most: float = float("inf")) -> list[_Call]:
        batch: list[_Call] = []
        while self._waiting and len(batch) < most:
            call = self._waiting.popleft()
            if not call.answer.cancelled():
                batch.append(call)
        return batch

    def _commit(self, batch: list[_Call]) -> None:
        def work(tables: Tables) -> list[object]:
            tables.now = self._clock()  # Only now: the wait for the lock must not shorten a lease.
            return [_outcome(call, tables) for call in batch]

        try:
            outcomes = self._database.transact(max(call.need for call in batch), work)
        except Exception as error:
            if isinstance(error, StorageFull) and len(batch) > 1:
                for call in batch:  # A put that does not fit must not fail a delete.
                    self._commit([call])
                return
            outcomes = [error] * len(batch)
        call_on(self._loop, lambda: _answer(batch, outcomes))


def _outcome(call: _Call, tables: Tables) -> object:
    try:
        return call.operation(tables)
    except (QueueNotFound, LeaseLost) as refusal:
        return refusal


def _answer(batch: list[_Call], outcomes: list[object]) -> None:
    for call, outcome in zip(batch, outcomes, strict=True):
        if call.answer.done():
            continue
        if isinstance(outcome, Exception):
            call.answer.set_exception(outcome)
        else:
            call.answer.set_result(outcome)
