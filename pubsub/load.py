"""One `publish_many`: stores parcels several at a time, and knows how far it got."""

import asyncio
from collections import deque

from pubsub.cover import Stored
from pubsub.outbox import Outbox
from pubsub.packing import Parcel

_MOST_PUTS = 64
_MOST_BYTES = 4 * 1024 * 1024


class Load:
    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        self._puts: deque[tuple[asyncio.Future[tuple[Stored, str]], int, int]] = deque()
        self._bytes = 0
        self.failure: Exception | None = None
        self.latest: Stored | None = None
        self.stored = 0
        """Items known to be stored, counted from the first with no gap."""

    async def add(self, parcels: list[Parcel]) -> None:
        """Start to store these, waiting while too much is under way."""
        for parcel in parcels:
            size = sum(map(len, parcel.pack.bodies))
            self._puts.append((self.outbox.put(parcel), len(parcel.pack), size))
            self._bytes += size
            await asyncio.sleep(0)
            while self._puts and (
                self._puts[0][0].done()
                or len(self._puts) >= _MOST_PUTS
                or self._bytes > _MOST_BYTES
            ):
                await self._finish_oldest()
            if self.failure:
                raise self.failure

    async def finish(self) -> None:
        while self._puts:
            await self._finish_oldest()

    async def _finish_oldest(self) -> None:
        put, items, size = self._puts[0]
        try:
            stored, _ = await put
        except Exception as error:
            self.failure = self.failure or error
        else:
            self.latest = max(self.latest or stored, stored)
            if not self.failure:
                self.stored += items
        self._puts.popleft()
        self._bytes -= size
