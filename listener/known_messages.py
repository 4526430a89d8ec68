"""Recognises a message that a read brings a second time, so that its items need not run again.

That happens when its lease has run out, whether or not this listener has noticed the loss.
"""

import asyncio
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from listener.rules.prefetch import MAX_LEASED_BYTES
from triggers._runtime.tasks import Tasks

_MOST_LOST_MESSAGES = 1000
_MOST_LOST_BYTES = MAX_LEASED_BYTES // 4


class _Message(Protocol):
    shard: int
    id: str
    bytes: int


M = TypeVar("M", bound=_Message)


class KnownMessages(Generic[M]):
    """Those that are leased, and the latest of those whose lease was lost."""

    def __init__(self, lease: float, tasks: Tasks, on_visible: Callable[[int], None]) -> None:
        """`on_visible(shard)` is called when a lost message can be read again."""
        self._lease, self._tasks, self._on_visible = lease, tasks, on_visible
        self.by_id: dict[tuple[int, str], M] = {}
        self.lost: dict[M, None] = {}
        self.reads_wanted = 0
        """Messages to read even with no slot free, before another listener runs the lost ones."""

    def add(self, message: M) -> None:
        self.by_id[message.shard, message.id] = message
        self.lost.pop(message, None)

    def change_id(self, message: M, old_id: str) -> None:
        if self.by_id.get((message.shard, old_id)) is message:
            self.by_id[message.shard, message.id] = self.by_id.pop((message.shard, old_id))

    def remember_lost(self, message: M) -> None:
        self.lost[message] = None
        while len(self.lost) > _MOST_LOST_MESSAGES or (
            len(self.lost) > 1 and sum(lost.bytes for lost in self.lost) > _MOST_LOST_BYTES
        ):
            self.forget(next(iter(self.lost)))
        self._tasks.spawn(self._read_when_visible(message))

    def forget(self, message: M) -> None:
        self.lost.pop(message, None)
        if self.by_id.get((message.shard, message.id)) is message:
            del self.by_id[message.shard, message.id]

    def forget_all_lost(self) -> None:
        for message in list(self.lost):
            self.forget(message)

    async def _read_when_visible(self, message: M) -> None:
        await asyncio.sleep(self._lease)
        if message in self.lost:
            self.reads_wanted += 1
            self._on_visible(message.shard)
