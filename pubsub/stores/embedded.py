"""Storage that needs no service: in a folder that processes share, or in memory."""

import os
from pathlib import Path

from pubsub.stores.base import BlobStore, QueueStore
from pubsub.stores.local_blobs import FolderBlobs, MemoryBlobs, Shelf
from pubsub.stores.sqlite.batches import BatchRunner
from pubsub.stores.sqlite.memory import MemoryRunner
from pubsub.stores.sqlite.store import SqliteQueues


class FolderStorage:
    """One SQLite file and a folder of blobs, on a local disk. Both are made on first use."""

    account = "embedded"

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()

    def __repr__(self) -> str:
        return f"FolderStorage({str(self.folder)!r})"

    def connect(self, *, create: bool = True) -> tuple[QueueStore, BlobStore]:
        return SqliteQueues(BatchRunner(self.folder)), FolderBlobs(self.folder, create)


class MemoryStorage:
    """For tests: deterministic, with no threads. All its connections see the same messages."""

    account = "embedded"

    def __init__(self) -> None:
        self._runner, self._shelf = MemoryRunner(), Shelf()

    def connect(self, *, create: bool = True) -> tuple[QueueStore, BlobStore]:
        return SqliteQueues(self._runner), MemoryBlobs(self._shelf, create)
