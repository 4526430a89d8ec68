"""The embedded blob stores: files in a folder, and bytes in memory."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pubsub.errors import BlobNotFound
from pubsub.stores import disk, rules
from pubsub.stores.base import Blob
from triggers._runtime.clock import wall_time
from triggers._runtime.pool import ThreadPool
from triggers.errors import ConfigurationError

R = TypeVar("R")


def _not_found(name: str) -> BlobNotFound:
    return BlobNotFound(f"Blob {name!r} does not exist")


def _not_provisioned() -> ConfigurationError:
    return ConfigurationError(
        "The store for large items does not exist, and create=False forbids making it. "
        "Run `wakeq provision`."
    )


class FolderBlobs:
    def __init__(self, folder: Path, create: bool) -> None:
        self._root, self._may_create = folder / "blobs", create
        self._threads = ThreadPool(4, linger=disk.THREAD_LINGER, name="wakeq-blobs")

    async def create(self) -> None:
        await self._on_thread(lambda: disk.make_folder(self._root))

    async def put(self, name: str, data: bytes) -> None:
        path, now = self._path(name), wall_time()
        await self._on_thread(lambda: self._write(path, data, now))

    async def get(self, name: str) -> bytes:
        path = self._path(name)

        def read() -> bytes:
            try:
                return path.read_bytes()
            except FileNotFoundError:
                raise _not_found(name) from None

        return await self._on_thread(read)

    async def delete(self, name: str) -> None:
        path = self._path(name)
        await self._on_thread(lambda: path.unlink(missing_ok=True))

    async def scan(self, queue: str) -> AsyncIterator[Blob]:
        rules.check_queue(queue)
        for blob in await self._on_thread(lambda: self._list(queue)):
            yield blob

    async def close(self) -> None:
        """Nothing is held open."""

    def _path(self, name: str) -> Path:
        rules.check_blob(name)
        return self._root / name

    def _write(self, path: Path, data: bytes, now: float) -> None:
        if not (self._may_create or self._root.is_dir()):
            raise _not_provisioned()
        disk.make_folder(path.parent)
        # The temporary file has a blob's name. If a crash leaves it behind, it is then cleared
        # like any other blob that no message refers to.
        temporary = path.with_name(os.urandom(16).hex())
        try:
            with open(disk.create_file(temporary), "wb") as file:
                file.write(data)
                file.flush()
                os.utime(temporary, (now, now))
                os.fsync(file.fileno())
            temporary.replace(path)
        except OSError:
            temporary.unlink(missing_ok=True)
            raise
        disk.sync_folder(path.parent)

    def _list(self, queue: str) -> list[Blob]:
        blobs = []
        for path in sorted((self._root / queue).glob("*")):
            if rules.is_blob_name(name := f"{queue}/{path.name}"):
                with contextlib.suppress(FileNotFoundError):
                    blobs.append(Blob(name, path.stat().st_mtime))
        return blobs

    async def _on_thread(self, work: Callable[[], R]) -> R:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except OSError as error:
            raise disk.error_for(error, self._root) from error


@dataclass
class MemoryContainer:
    """The blobs that all connections to one `MemoryStorage` share: each one's data and time."""

    exists: bool = False
    blobs: dict[str, tuple[bytes, float]] = field(default_factory=dict)


class MemoryBlobs:
    def __init__(self, container: MemoryContainer, create: bool) -> None:
        self._container, self._may_create = container, create

    async def create(self) -> None:
        self._container.exists = True

    async def put(self, name: str, data: bytes) -> None:
        rules.check_blob(name)
        if not (self._may_create or self._container.exists):
            raise _not_provisioned()
        await self.create()
        self._container.blobs[name] = bytes(data), wall_time()

    async def get(self, name: str) -> bytes:
        rules.check_blob(name)
        try:
            return self._container.blobs[name][0]
        except KeyError:
            raise _not_found(name) from None

    async def delete(self, name: str) -> None:
        rules.check_blob(name)
        self._container.blobs.pop(name, None)

    async def scan(self, queue: str) -> AsyncIterator[Blob]:
        rules.check_queue(queue)
        for name, (_, created) in list(self._container.blobs.items()):
            if name.startswith(f"{queue}/"):
                yield Blob(name, created)

    async def close(self) -> None:
        """Does nothing, because other connections share the blobs."""
