"""Tracks what a queue's handlers have published while the bus was down.

Such a publish returns once its item is stored. Until a trigger covers it, the handler's input must
stay in its queue: if this process dies, running the input again is what announces the item.
"""

import asyncio
from concurrent.futures import Future
from contextvars import Context
from typing import Any

from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import Signal


class UncoveredPublishes:
    def __init__(self) -> None:
        self._loop, self._one_ended = asyncio.get_running_loop(), Signal()
        self.pending: set[Future[Any]] = set()
        self.failures = 0
        """Nobody knows whose publish failed, so each message that is leased then runs again."""

    def add(self, covered: Future[Any]) -> None:
        """Any thread may call this."""
        self.pending.add(covered)
        covered.add_done_callback(self._on_done)

    async def wait(self) -> None:
        """Wait for those that are pending now. Later ones cannot hold this up."""
        for covered in self.pending.copy():
            while covered in self.pending:
                await self._one_ended.wait()

    def give_up(self) -> None:
        """At shutdown, count those that are left as failed."""
        self.failures += len(self.pending)
        self.pending.clear()
        self._one_ended.notify()

    def _on_done(self, covered: Future[Any]) -> None:
        def remove() -> None:
            self.failures += covered.cancelled() or covered.exception() is not None
            self.pending.discard(covered)
            self._one_ended.notify()

        call_on(self._loop, remove, Context())
