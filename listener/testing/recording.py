"""Memory storage that remembers what was put in it, and can store it twice."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from pubsub.dead_letters import read_leniently
from pubsub.keys import messages_written
from pubsub.stores.base import BlobStore, Message, QueueStore, RecordStore, Write
from pubsub.stores.embedded import MemoryStorage
from triggers._runtime.clock import wall_time

S = TypeVar("S")


class _Overlay:
    """A store with some methods replaced."""

    def __init__(self, store: object, **methods: object) -> None:
        self._store = store
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


def _replacing(store: S, **methods: object) -> S:
    return cast(S, _Overlay(store, **methods))


class RecordingStorage:
    def __init__(self, twice: bool) -> None:
        self._memory, self._twice = MemoryStorage(), twice
        self._seen: set[str] = set()
        self.account = self._memory.account
        self.log: list[tuple[str, Message]] = []

    def connect(self, *, create: bool = True) -> tuple[QueueStore, BlobStore]:
        store, blobs = self._memory.connect(create=create)

        async def put(queue: str, text: str, delay: int = 0) -> str:
            message_id = await store.put(queue, text, delay)
            if self._record(queue, message_id, text):
                await store.put(queue, text, delay)
            return message_id

        async def keep(name: str) -> None:
            """The log, or a second delivery, may need the blob."""

        return _replacing(store, put=put), _replacing(blobs, delete=keep)

    def connect_records(self, *, create: bool = True) -> RecordStore:
        records, (store, _) = self._memory.connect_records(create=create), self._memory.connect()

        async def commit(partition: str, writes: Sequence[Write]) -> list[str]:
            versions = await records.commit(partition, writes)
            for queue, text in messages_written(partition, writes):
                if self._record(queue, "", text):  # A listener stores the copy under its key.
                    await store.create(queue)
                    await store.put(queue, text)
            return versions

        return _replacing(records, commit=commit)

    def _record(self, queue: str, message_id: str, text: str) -> bool:
        """Gives whether its items must be stored a second time."""
        message = Message(message_id, text, "", 0, wall_time())
        if (pack := read_leniently(message)).turns:
            return False
        self.log.append((queue, message))
        keys = {f"{queue} {item_id}" for item_id in pack.ids}
        # Retries and split pieces are the same items again, and are doubled already.
        if not self._twice or pack.death or keys <= self._seen:
            return False
        self._seen |= keys
        return True
