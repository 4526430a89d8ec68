"""Lets callers that wait together share a storage request."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class _Batch(Generic[T]):
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.members: list[T] = []
        self.size = self.callers = 0
        self.ended = asyncio.Event()


class Batcher(Generic[T]):
    """Runs batches in order, `at_once` at a time. Callers that come meanwhile share the next.

    No caller is held back to wait for company. A batch runs in a task of its own, so it is
    cancelled only if all of its callers are.
    """

    def __init__(
        self, run: Callable[[list[T]], Awaitable[None]], *, most: float = math.inf, at_once: int = 1
    ) -> None:
        """`most` bounds the sum of the sizes in a batch."""
        self._run, self._most, self._running = run, most, asyncio.Semaphore(at_once)
        self._open: _Batch[T] | None = None

    @property
    def is_open(self) -> bool:
        """Whether a batch is waiting that the next caller could join."""
        return self._open is not None

    def start_anew(self) -> None:
        """Keep later callers out of the batch that is waiting."""
        self._open = None

    async def join(self, *members: T, size: int = 1) -> None:
        """Wait until these have been run, and raise whatever their batch raised."""
        batch = self._open
        if batch is None or batch.size + size > self._most:
            batch = self._open = _Batch()
            batch.task = asyncio.create_task(self._run_in_turn(batch))
            batch.task.add_done_callback(lambda task: batch.ended.set())
        batch.members += members
        batch.size += size
        batch.callers += 1
        try:
            await batch.ended.wait()
            batch.task.result()
        finally:
            batch.callers -= 1
            if not batch.callers and batch.task.cancel():
                self._close(batch)
                await asyncio.wait([batch.task])

    async def _run_in_turn(self, batch: _Batch[T]) -> None:
        async with self._running:
            self._close(batch)
            await self._run(batch.members)

    def _close(self, batch: _Batch[T]) -> None:
        if self._open is batch:
            self._open = None
