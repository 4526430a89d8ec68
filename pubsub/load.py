"""One `publish_many`: stores parcels several at a time, and knows how far it got.

Parcels start in their items' order. Whoever feeds the packer hands each full parcel to `add` before
it takes another item, so the timer, which never runs during `add`, has nothing to overtake.
"""

import asyncio
from collections import deque
from typing import Generic, TypeVar

from pubsub.cover import Stored
from pubsub.errors import PublishError
from pubsub.packing import EncodedPack, Packer
from pubsub.sender import Sender

T = TypeVar("T")

LINGER = 0.25
"""The longest that an item waits for its pack to fill, unless storage is behind."""
_MOST_PUTS = 64
_MOST_BYTES = 4 * 1024 * 1024


class Load(Generic[T]):
    def __init__(self, outbox: Sender, packer: Packer[T]) -> None:
        self.outbox, self.packer = outbox, packer
        self._puts: deque[tuple[asyncio.Future[tuple[Stored, str]], int, int]] = deque()
        self._bytes = 0
        self.failure: Exception | None = None
        self.latest: Stored | None = None
        self.stored = 0
        """Items known to be stored, counted from the first with no gap."""
        self.abandoned = False
        """Set from any thread, when the caller has gone: its part-filled pack is not stored."""
        self._linger()

    async def add(self, parcels: list[EncodedPack]) -> None:
        """Start to store these, waiting while too much is under way."""
        self._timer.cancel()
        for parcel in parcels:
            if self.failure:
                break
            self._start(parcel)
            await asyncio.sleep(0)
            self._count_finished()
            while self._is_full():
                await self._finish_oldest()
        if self.failure:
            raise self.failure
        self._linger()

    async def finish(self) -> None:
        self._timer.cancel()
        while self._puts:
            await self._finish_oldest()

    def _linger(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(LINGER, self._store_part_filled)

    def _store_part_filled(self) -> None:
        if self.abandoned:
            return
        self._count_finished()
        if not (self.failure or self._is_full()):
            try:
                for parcel in self.packer.flush():
                    self._start(parcel)
            except PublishError as error:
                self.failure = error
        if self.failure:
            self.packer.hold_no_more()  # So that the source's next item meets the failure.
        else:
            self._linger()

    def _start(self, parcel: EncodedPack) -> None:
        size = sum(map(len, parcel.pack.bodies))
        self._puts.append((self.outbox.put(parcel), len(parcel.pack), size))
        self._bytes += size

    def _is_full(self) -> bool:
        return len(self._puts) >= _MOST_PUTS or self._bytes > _MOST_BYTES

    async def _finish_oldest(self) -> None:
        await asyncio.wait([self._puts[0][0]])
        self._count_finished()

    def _count_finished(self) -> None:
        while self._puts and self._puts[0][0].done():
            put, items, size = self._puts.popleft()
            self._bytes -= size
            try:
                stored, _ = put.result()
            except Exception as error:
                self.failure = self.failure or error
            else:
                self.latest = max(self.latest or stored, stored)
                if not self.failure:
                    self.stored += items
