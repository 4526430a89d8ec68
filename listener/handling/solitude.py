"""Lets a message that may have killed a process run with nothing else in this one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Protocol

from triggers._runtime.tasks import Signal


class Pausable(Protocol):
    active: int

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class CrashIsolation:
    def __init__(self) -> None:
        self._members: list[Pausable] = []
        self._turn = asyncio.Lock()
        self.slot_freed = Signal()

    def admit(self, member: Pausable) -> None:
        self._members.append(member)
        if self._turn.locked():
            member.pause()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._turn:
            for member in self._members:
                member.pause()
            try:
                while any(member.active for member in self._members):
                    await self.slot_freed.wait()
                yield
            finally:
                for member in self._members:
                    member.resume()
