"""Runs operations on a database in memory, on the caller's own thread."""

import asyncio
import sqlite3
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from pubsub.stores.sqlite.store import Need
from pubsub.stores.sqlite.tables import Tables
from triggers._runtime.clock import wall_time

R = TypeVar("R")


class MemoryRunner:
    def __init__(self) -> None:
        connection = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, connection.close).atexit = False
        self._tables = Tables(connection, receipt_prefix="r")
        self._tables.create_schema()
        self._lock = threading.Lock()  # The blocking API calls from a loop on another thread.

    async def run(self, need: Need, operation: Callable[[Tables], R]) -> R:
        await asyncio.sleep(0)  # Like any request, it lets other tasks run.
        with self._lock, self._tables.connection:
            self._tables.now = wall_time()
            return operation(self._tables)

    async def close(self) -> None:
        """The messages outlive any one connection."""
