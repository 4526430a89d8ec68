"""Storage that needs no service: in a folder that processes share, or in memory."""

import asyncio
import os
import weakref
from pathlib import Path

from pubsub.stores.base import BlobStore, QueueStore, RecordStore
from pubsub.stores.local_blobs import FolderBlobs, MemoryBlobs, MemoryContainer
from pubsub.stores.sqlite.blocking_puts import BlockingPuts
from pubsub.stores.sqlite.database import FILE_NAME, FileDatabase, MemoryDatabase
from pubsub.stores.sqlite.queues import SqliteQueues
from pubsub.stores.sqlite.records import SqliteRecords

# The stores of one storage and one event loop share a thread and its commits.
_databases: weakref.WeakValueDictionary[object, FileDatabase] = weakref.WeakValueDictionary()


class FolderStorage:
    """One SQLite file and a folder of blobs, on a local disk. Both are made on first use."""

    account = "embedded"

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()

    def __repr__(self) -> str:
        return f"FolderStorage({str(self.folder)!r})"

    def connect(self, *, create: bool = True) -> tuple[QueueStore, BlobStore]:
        queues = SqliteQueues(self._database(), BlockingPuts(self.folder / FILE_NAME))
        return queues, FolderBlobs(self.folder, create)

    def connect_records(self, *, create: bool = True) -> RecordStore:
        return SqliteRecords(self._database(), create)

    def _database(self) -> FileDatabase:
        key = self, asyncio.get_running_loop()
        return _databases.get(key) or _databases.setdefault(key, FileDatabase(self.folder))


class MemoryStorage:
    """For tests: deterministic, with no threads. All its connections see the same messages."""

    account = "embedded"

    def __init__(self) -> None:
        self._database, self._container = MemoryDatabase(), MemoryContainer()

    def connect(self, *, create: bool = True) -> tuple[QueueStore, BlobStore]:
        return SqliteQueues(self._database), MemoryBlobs(self._container, create)

    def connect_records(self, *, create: bool = True) -> RecordStore:
        return SqliteRecords(self._database, create)
