"""Makes the storage requests for a queue (its shards, dead letters and blobs), with retries."""

import asyncio
import contextlib
import functools
import os
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, Literal, TypeVar

from pubsub import wire
from pubsub.errors import LeaseLost, QueueNotFound, StillClearing
from pubsub.pacer import Pacer, Priority
from pubsub.packing import EncodedPack, fit
from pubsub.queue import Queue
from pubsub.retrier import TIMEOUT as TIMEOUT
from pubsub.retrier import Retrier
from pubsub.stores.base import BlobStore, LocalQueueStore, Message, QueueStore
from pubsub.wire import Pack
from triggers._runtime.tasks import all_of
from triggers.errors import ConfigurationError
from triggers.events import MAX_SHARDS

R = TypeVar("R")
OnMissing = Literal["create", "raise", "empty"]

POISON = -1
"""In place of a shard's number: the dead letters."""

_NAME_REUSE_TIMEOUT = 60.0  # A deleted queue keeps its name for a while.


class QueueClient:
    """Shards are created in order, so the first missing one ends the search for them."""

    def __init__(
        self,
        queue: Queue[Any],
        store: QueueStore,
        blobs: BlobStore,
        missing: OnMissing,
        requests: Counter[str],
        pacers: defaultdict[tuple[str, int], Pacer],
    ) -> None:
        self.queue, self.blobs = queue, blobs
        self._store, self._missing = store, missing
        self._local = store if isinstance(store, LocalQueueStore) else None
        self.is_local = self._local is not None
        """Only then can `put_blocking` and `delete_many` be used."""
        self._creating = asyncio.Lock()
        self._creations = 0
        self._requests, self._pacers = requests, pacers
        self._retriers: dict[int, Retrier] = {}

    def name(self, shard: int) -> str:
        return self.queue.poison_name if shard == POISON else self.queue.shard_name(shard)

    def is_throttled(self, shard: int) -> bool:
        return self._retrier(shard).pacer.is_on

    async def put(
        self,
        shard: int,
        encoded: EncodedPack,
        delay: int = 0,
        on_unconfirmed: Callable[[], None] | None = None,
    ) -> str:
        """Store a message, and give its id.

        `on_unconfirmed` is called after each try that got no answer, and so may yet take effect.
        """
        name, text = self.name(shard), await self.text_of(encoded)
        return await self._retry(
            lambda: self._store.put(name, text, delay), shard, on_unconfirmed, required=True
        )

    def put_blocking(self, shard: int, text: str) -> bool:
        """Try to store a message on the caller's thread, which may be any."""
        assert self._local
        if is_stored := self._local.put_blocking(self.name(shard), text):
            self._requests[self.queue.name] += 1
        return is_stored

    async def put_leased(self, shard: int, text: str, seconds: int) -> Message:
        """Store a message that the caller holds for `seconds`, as if it had leased it."""
        name = self.name(shard)
        return await self._retry(
            lambda: self._store.put_leased(name, text, seconds), shard, required=True
        )

    async def put_pack(self, shard: int, pack: Pack, delay: int = 0) -> None:
        for encoded in fit(pack):
            await self.put(shard, encoded, delay)

    async def lease(
        self, shard: int, limit: int, seconds: int, timeout: float = 0
    ) -> list[Message]:
        name, self._retrier(shard).pacer.lease = self.name(shard), seconds
        return await self._read(lambda: self._store.lease(name, limit, seconds), shard, [], timeout)

    async def peek(self, shard: int, limit: int) -> list[Message]:
        return await self._read(lambda: self._store.peek(self.name(shard), limit), shard, [])

    async def count(self, shard: int, timeout: float = TIMEOUT) -> int:
        return await self._read(lambda: self._store.count(self.name(shard)), shard, 0, timeout)

    async def count_all(self, shards: int, *, search: bool, timeout: float = TIMEOUT) -> list[int]:
        """Each shard's count. `search` goes on past `shards`, to any that others have created."""
        counts = await all_of([self.count(shard, timeout) for shard in range(shards)])
        return counts + await self.search(shards) if search else counts

    async def search(self, first: int) -> list[int]:
        """The count of each shard that exists, from `first` on."""
        counts: list[int] = []
        # A process may have rights to the declared shards only, so a refusal ends the search too.
        with contextlib.suppress(ConfigurationError):
            for shard in range(first, MAX_SHARDS):
                request = functools.partial(self._store.count, self.name(shard))
                counts.append(await self._retry(request, shard))
        return counts

    async def update(
        self, shard: int, message_id: str, receipt: str, seconds: int, text: str | None = None
    ) -> str:
        name = self.name(shard)
        return await self._request_on_lease(
            lambda: self._store.update(name, message_id, receipt, seconds, text),
            shard,
            Priority.UPDATE,
        )

    async def delete(
        self,
        shard: int,
        message_id: str,
        receipt: str,
        on_unconfirmed: Callable[[], None] | None = None,
    ) -> None:
        name = self.name(shard)
        await self._request_on_lease(
            lambda: self._store.delete(name, message_id, receipt),
            shard,
            Priority.DELETE,
            on_unconfirmed,
        )

    async def delete_many(self, shard: int, receipts: Mapping[str, str]) -> Collection[str]:
        """One attempt, with no retry. Each message counts as a request, as it would on Azure."""
        assert self._local
        self._requests[self.queue.name] += len(receipts)
        return await self._local.delete_many(self.name(shard), receipts)

    async def clear(
        self, shard: int, on_still_clearing: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Delete every message. A large queue takes many requests, and each is reported."""

        async def clear_some() -> bool:
            with contextlib.suppress(StillClearing):
                await self._store.clear(self.name(shard))
                return True
            return False

        with contextlib.suppress(QueueNotFound):
            while not await self._retry(clear_some, shard):
                if on_still_clearing:
                    await on_still_clearing()

    async def create(self, shard: int) -> None:
        """Create a shard and those before it, or the dead letters."""
        for earlier in [POISON] if shard == POISON else range(shard + 1):
            request = functools.partial(self._store.create, self.name(earlier))
            await self._retry(request, earlier, timeout=_NAME_REUSE_TIMEOUT)

    async def text_of(self, encoded: EncodedPack) -> str:
        """The text of a pack's message. An item that is too large for one first moves to a blob."""
        if encoded.text is not None:
            return encoded.text
        pack, name = encoded.pack, f"{self.queue.name}/{os.urandom(16).hex()}"
        await self._retry(lambda: self.blobs.put(name, pack.bodies[0]), 0, priority=None)
        pack.blob, pack.blob_bytes = name, len(pack.bodies[0])
        text = wire.encode(pack)
        assert text is not None
        return text

    async def get_blob(self, name: str) -> bytes:
        return await self._retry(lambda: self.blobs.get(name), 0, priority=None)

    async def delete_blob(self, name: str) -> None:
        await self._retry(lambda: self.blobs.delete(name), 0, priority=None)

    async def _request_on_lease(
        self,
        request: Callable[[], Awaitable[R]],
        shard: int,
        priority: Priority,
        on_unconfirmed: Callable[[], None] | None = None,
    ) -> R:
        try:
            return await self._retry(request, shard, on_unconfirmed, priority=priority)
        except QueueNotFound:
            raise LeaseLost(f"Queue {self.queue.name!r} has been deleted") from None

    async def _read(
        self, request: Callable[[], Awaitable[R]], shard: int, empty: R, timeout: float = TIMEOUT
    ) -> R:
        required = 0 <= shard < self.queue.shards and self._missing != "empty"
        try:
            return await self._retry(request, shard, timeout=timeout, required=required)
        except QueueNotFound:
            if required:
                raise
            return empty

    async def _retry(
        self,
        request: Callable[[], Awaitable[R]],
        shard: int,
        on_unconfirmed: Callable[[], None] | None = None,
        timeout: float = TIMEOUT,
        priority: Priority | None = Priority.OTHER,
        *,
        required: bool = False,
    ) -> R:
        """With `required`, a missing shard is created if that is allowed."""
        while True:
            creations = self._creations
            try:
                return await self._retrier(shard).run(request, on_unconfirmed, timeout, priority)
            except QueueNotFound:
                if not required:
                    raise
                await self._create_missing(shard, creations)

    def _retrier(self, shard: int) -> Retrier:
        # Azure throttles each shard by itself, so each has a pacer of its own.
        if not (retrier := self._retriers.get(shard)):
            pacer = self._pacers[self.queue.name, shard]
            retrier = self._retriers[shard] = Retrier(self.queue.name, self._requests, pacer)
        return retrier

    async def _create_missing(self, shard: int, creations_seen: int) -> None:
        if self._missing != "create":
            raise QueueNotFound(
                f"Queue {self.name(shard)!r} does not exist and create=False; "
                "create it with `wakeq provision`"
            ) from None
        async with self._creating:
            if self._creations == creations_seen:  # If not, another task may have created it.
                await self.create(shard)
                self._creations += 1
