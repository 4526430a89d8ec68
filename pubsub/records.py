"""Makes the storage requests for records, with retries. Every feature that keeps rows uses it.

Name a partition `<feature>:<queue>`, or `<feature>:<queue>:<more>`. Its requests then count as that
queue's, and are slowed together when storage throttles them.
"""

import asyncio
import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar
from urllib.parse import quote

from pubsub.errors import Conflict, TableNotFound
from pubsub.pacer import Pacer
from pubsub.retrier import TIMEOUT, Retrier
from pubsub.settings import Settings
from pubsub.stores.base import RecordStore, Row, Write
from triggers._runtime.backoff import Backoff

R = TypeVar("R")

AFTER_CONFLICT = Backoff(0.002, 0.25)
"""The wait before a change that lost to a rival is tried again."""
_LONGEST_KEY_PART = 128


def key_part(text: str) -> str:
    """Any text, as at most 128 characters that a key may hold, with no colon among them.

    Different texts give different parts. A long one is hashed, so keep the text in the row's data.
    """
    data = text.encode(errors="surrogatepass")
    if 0 < len(data) <= _LONGEST_KEY_PART:
        # Keys travel in URLs, where a percent sign could be decoded once too often.
        escaped = quote(data, safe="").replace("%", "=")
        if len(escaped) <= _LONGEST_KEY_PART:
            return escaped
    return "==" + hashlib.sha256(data).hexdigest()


class RecordClient:
    """Connects on first use. The first commit creates the table, which until then reads as empty.

    With `create=False`, every call raises `TableNotFound` instead.
    """

    def __init__(self, settings: Settings, requests: Counter[str]) -> None:
        self._settings, self._requests = settings, requests
        self._connected: RecordStore | None = None
        self._asking_time: asyncio.Task[Row | None] | None = None
        self._pacers: defaultdict[tuple[str, str], Pacer] = defaultdict(Pacer)

    async def now(self) -> float:
        """Seconds since the epoch by the store's clock. It is free once any request was made."""
        while (now := self._store.now()) is None:
            if not self._asking_time or self._asking_time.done():  # Callers share one request.
                self._asking_time = asyncio.create_task(self.get("clock", "none"))
            await asyncio.shield(self._asking_time)
        return now

    async def get(self, partition: str, key: str) -> Row | None:
        return await self._read(partition, lambda: self._store.get(partition, key), None)

    async def scan(
        self,
        partition: str,
        *,
        start: str = "",
        end: str | None = None,
        limit: int | None = None,
        with_data: bool = True,
        timeout: float = TIMEOUT,
    ) -> list[Row]:
        """The first `limit` rows with `start <= key < end`. `timeout=0` makes only one try."""
        scan = functools.partial(
            self._store.scan, partition, start=start, end=end, limit=limit, with_data=with_data
        )
        return await self._read(partition, scan, [], timeout)

    async def pages(
        self, partition: str, prefix: str = "", *, size: int = 1000, with_data: bool = True
    ) -> AsyncIterator[list[Row]]:
        """Every row whose key starts with `prefix`, at most `size` at a time."""
        start, end = prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1) if prefix else None
        while rows := await self.scan(
            partition, start=start, end=end, limit=size, with_data=with_data
        ):
            yield rows
            if len(rows) < size:
                return
            start = rows[-1].key + " "  # No key lies between this and the last one.

    async def commit(
        self,
        partition: str,
        writes: Sequence[Write],
        *,
        proof: Write | None = None,
        on_unconfirmed: Callable[[], None] | None = None,
    ) -> list[str]:
        """Make all the writes or none, and give each new version. Raises `Conflict`.

        A try whose answer was lost may have happened, and its retry then conflicts with it. To
        tell that from a rival's commit, pass as `proof` one of the writes whose key or data no
        rival could write, such as one with a random token. If that row is found, the commit counts
        as made. If it was changed again meanwhile you still get `Conflict`, so read and decide.
        A version is then "" for any row that no longer holds what was written.

        `on_unconfirmed` is called after each try that got no answer.
        """
        unanswered = False

        def unconfirmed() -> None:
            nonlocal unanswered
            unanswered = True
            if on_unconfirmed:
                on_unconfirmed()

        retrier = self._retrier(partition)
        commit = functools.partial(self._store.commit, partition, writes)
        try:
            try:
                return await retrier.run(commit, unconfirmed)
            except TableNotFound:
                if not self._settings.create:
                    raise
            await retrier.run(self._store.create)
            return await retrier.run(commit, unconfirmed)
        except Conflict:
            if not (unanswered and proof and await self._version_of(partition, proof)):
                raise
        return [await self._version_of(partition, write) for write in writes]

    async def create(self) -> None:
        """Create the table unless it exists, even with `create=False`."""
        await self._retrier("").run(self._store.create)

    async def close(self) -> None:
        if self._asking_time:
            self._asking_time.cancel()
            await asyncio.gather(self._asking_time, return_exceptions=True)
        if self._connected:
            await self._connected.close()

    @property
    def _store(self) -> RecordStore:
        if self._connected is None:
            self._connected = self._settings.storage.connect_records(create=False)
        return self._connected

    async def _version_of(self, partition: str, write: Write) -> str:
        row = None if write.data is None else await self.get(partition, write.key)
        return row.version if row and row.data == write.data else ""

    async def _read(
        self,
        partition: str,
        request: Callable[[], Awaitable[R]],
        empty: R,
        timeout: float = TIMEOUT,
    ) -> R:
        try:
            return await self._retrier(partition).run(request, timeout=timeout)
        except TableNotFound:
            if not self._settings.create:
                raise
            return empty

    def _retrier(self, partition: str) -> Retrier:
        feature, queue_name, *_ = [*partition.split(":"), ""]
        return Retrier(queue_name, self._requests, self._pacers[feature, queue_name])
