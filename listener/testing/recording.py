"""Memory storage that remembers what was put in it, and can store it twice."""

from typing import Any, cast

from pubsub.dead_letters import read_leniently
from pubsub.stores.base import BlobStore, Message, QueueStore, RecordStore
from pubsub.stores.embedded import MemoryStorage
from triggers._runtime.clock import wall_time


class _Overlay:
    """A store with some methods replaced."""

    def __init__(self, store: object, **methods: object) -> None:
        self._store = store
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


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
            message = Message(message_id, text, "", 0, wall_time())
            self.log.append((queue, message))
            pack = read_leniently(message)
            keys = {f"{queue} {item_id}" for item_id in pack.ids}
            # Retries and split pieces are the same items again, and are doubled already.
            if self._twice and not pack.death and not keys <= self._seen:
                self._seen |= keys
                await store.put(queue, text, delay)
            return message_id

        async def keep(name: str) -> None:
            """The log, or a second delivery, may need the blob."""

        return cast(QueueStore, _Overlay(store, put=put)), cast(
            BlobStore, _Overlay(blobs, delete=keep)
        )

    def connect_records(self, *, create: bool = True) -> RecordStore:
        return self._memory.connect_records(create=create)
