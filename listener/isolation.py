"""Limits how many suspects run at once in a process, so that the one that kills it shows.

A suspect is a message that has come back from crashes. Other work never waits for one to finish.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from triggers._runtime.clock import monotonic
from triggers._runtime.tasks import Signal

LEASES_IN_SLOT = 10
"""For so long a suspect keeps its slot while another waits for it."""


class Suspect(Protocol):
    """Each call updates the notes in its message, which decide what a crash is blamed on."""

    async def note_company(self) -> None: ...

    async def note_slot_lost(self) -> None: ...


@dataclass(eq=False)
class _Slot:
    shared_by: int
    """How many suspects may run while this one does, itself included."""
    ends_at: float
    note_slot_lost: Callable[[], Awaitable[None]]


class CrashIsolation:
    def __init__(self, is_anything_running: Callable[[], bool]) -> None:
        self._is_anything_running = is_anything_running
        self.running: list[_Slot] = []
        self._next_in_line, self._slot_freed = asyncio.Lock(), Signal()
        self._note_company: Callable[[], Awaitable[None]] | None = None
        self._noting = asyncio.Lock()

    @property
    def one_runs_alone(self) -> bool:
        """If so, `before_other_work` must be awaited before anything else starts."""
        return self._note_company is not None

    @contextlib.asynccontextmanager
    async def slot(self, slots: int, lease: float, suspect: Suspect) -> AsyncIterator[bool]:
        """Wait until fewer than `slots` suspects are running. Gives whether this one is alone.

        If it is, `note_company` is awaited before anything else starts.
        """
        async with self._next_in_line:
            while len(self.running) >= min([slots, *(one.shared_by for one in self.running)]):
                await self._wait_for_slot()
            await self.before_other_work()
            alone = not (self.running or self._is_anything_running())
            slot = _Slot(slots, monotonic() + LEASES_IN_SLOT * lease, suspect.note_slot_lost)
            self.running.append(slot)
        note_company = suspect.note_company
        if alone:
            self._note_company = note_company
        try:
            yield alone
        finally:
            if self._note_company is note_company:
                self._note_company = None
            self._free(slot)

    async def _wait_for_slot(self) -> None:
        """A suspect that hangs runs on as ordinary work, or no other would ever run."""
        first = min(self.running, key=lambda slot: slot.ends_at)
        if not await self._slot_freed.wait(first.ends_at - monotonic()):
            await first.note_slot_lost()
            self._free(first)

    def _free(self, slot: _Slot) -> None:
        if slot in self.running:
            self.running.remove(slot)
            self._slot_freed.notify()

    async def before_other_work(self) -> None:
        """Takes one request at most, after which a crash is no longer the lone suspect's own."""
        async with self._noting:
            if note_company := self._note_company:
                await note_company()
                if self._note_company is note_company:
                    self._note_company = None
