"""Limits how many suspects run at once in a process, so that the one that kills it shows.

A suspect is a message that has come back from crashes. Other work never waits for one to finish.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from triggers._runtime.tasks import Signal


class CrashIsolation:
    def __init__(self, is_anything_running: Callable[[], bool]) -> None:
        self._is_anything_running = is_anything_running
        self._running: list[int] = []
        """For each suspect that is running, how many may run with it, itself included."""
        self._next_in_line, self._slot_freed = asyncio.Lock(), Signal()
        self._note_company: Callable[[], Awaitable[None]] | None = None
        self._noting = asyncio.Lock()

    @property
    def one_runs_alone(self) -> bool:
        """If so, `before_other_work` must be awaited before anything else starts."""
        return self._note_company is not None

    @contextlib.asynccontextmanager
    async def slot(
        self, slots: int, note_company: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[bool]:
        """Wait until fewer than `slots` suspects are running. Gives whether this one is alone.

        If it is, `note_company` is awaited before anything else starts.
        """
        async with self._next_in_line:
            while len(self._running) >= min([slots, *self._running]):
                await self._slot_freed.wait()
            await self.before_other_work()
            alone = not (self._running or self._is_anything_running())
            self._running.append(slots)
        if alone:
            self._note_company = note_company
        try:
            yield alone
        finally:
            if alone:
                self._note_company = None
            self._running.remove(slots)
            self._slot_freed.notify()

    async def before_other_work(self) -> None:
        """Takes one request at most, after which a crash is no longer the lone suspect's own."""
        async with self._noting:
            if note_company := self._note_company:
                await note_company()
                if self._note_company is note_company:
                    self._note_company = None
