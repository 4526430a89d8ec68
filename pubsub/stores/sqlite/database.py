"""One blocking connection to the database file, which many processes share."""

import contextlib
import functools
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pubsub.stores import disk
from pubsub.stores.sqlite.store import Need
from pubsub.stores.sqlite.tables import APPLICATION_ID, VERSION, Tables
from triggers.errors import ConfigurationError, Throttled, WakeqError

R = TypeVar("R")

FILE_NAME = "queues.sqlite3"
LOCK_TIMEOUT = 5.0

_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
_NO_ACCESS = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM)
_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)

# Closing any descriptor of a file drops all of this process's locks on it, so no thread may open
# the database while another still holds the descriptor that created it.
_creating = threading.Lock()


class Database:
    """Opens on first use, and again after a fork or after its file was replaced."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / FILE_NAME
        self._tables: Tables | None = None
        self._inode = 0
        self._syncing: bool | None = None
        self._jitter = random.Random()
        self.lock = threading.RLock()
        _fork_guard().watch(self)

    def transact(self, need: Need, work: Callable[[Tables], R]) -> R:
        """Do all of `work` or none. It may be started more than once."""
        started = time.monotonic()
        while True:
            try:
                with self.lock:
                    return self._attempt(need, work)
            except OSError as error:
                raise disk.explain(error, self._folder) from error
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
                waited = time.monotonic() - started
                if code & 0xFF not in _LOCKED or waited > LOCK_TIMEOUT:
                    raise self._explain(error, code) from error
            # SQLite's own waits grow to 100 ms, and starve a process beside a busy one.
            time.sleep(self._jitter.uniform(0.5, 1) * min(0.0002 + waited / 8, 0.002))

    def close(self) -> None:
        with self.lock:
            if self._tables:
                self._tables.connection.close()
            self._tables = self._syncing = None

    def _attempt(self, need: Need, work: Callable[[Tables], R]) -> R:
        if self._tables and self._inode != self._current_inode():
            self.close()  # What went into a deleted file would be seen by nobody.
        tables = self._tables = self._tables or self._open()
        connection = tables.connection
        if need is not Need.READ and self._syncing != (need is Need.SYNC):
            connection.execute(f"PRAGMA synchronous = {'FULL' if need is Need.SYNC else 'NORMAL'}")
            self._syncing = need is Need.SYNC
        connection.execute("BEGIN" if need is Need.READ else "BEGIN IMMEDIATE")
        with connection:
            return work(tables)

    def _current_inode(self) -> int | None:
        try:
            return os.stat(self._path).st_ino
        except FileNotFoundError:
            return None

    def _open(self) -> Tables:
        with _creating, contextlib.ExitStack() as on_failure:
            disk.make_folder(self._folder)
            with contextlib.suppress(FileExistsError):
                os.close(disk.create_file(self._path))  # SQLite's side files copy its mode.
                disk.sync_folder(self._folder)
            self._inode = os.stat(self._path).st_ino
            connection = sqlite3.connect(
                self._path, timeout=0, isolation_level=None, check_same_thread=False
            )
            on_failure.callback(connection.close)
            tables = Tables(connection, receipt_prefix=f"{os.urandom(8).hex()}-")
            self._prepare(tables)
            on_failure.pop_all()
            return tables

    def _prepare(self, tables: Tables) -> None:
        connection = tables.connection
        blank = self._is_blank(connection)  # First, so that a stranger's file is left as it was.
        connection.executescript(
            """PRAGMA journal_mode = WAL;
            PRAGMA journal_size_limit = 16777216;
            PRAGMA fullfsync = ON;
            PRAGMA secure_delete = OFF;"""
        )
        if blank:
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                if self._is_blank(connection):
                    tables.create_schema()

    def _is_blank(self, connection: sqlite3.Connection) -> bool:
        """Refuses a file that is neither blank nor ours."""
        application, version, objects = connection.execute(
            """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
            FROM pragma_application_id, pragma_user_version"""
        ).fetchone()
        if not (application or version or objects):
            return True
        if application != APPLICATION_ID:
            raise self._not_ours()
        if version > VERSION:
            raise ConfigurationError(
                f"{self._path} was written by a later release of wakeq (schema {version}; this "
                f"release reads {VERSION}). Upgrade wakeq, or use another folder."
            )
        return False

    def _not_ours(self) -> ConfigurationError:
        return ConfigurationError(
            f"{self._path} is not a wakeq database. Move it away, or use another folder."
        )

    def _explain(self, error: sqlite3.Error, code: int) -> WakeqError:
        kind = code & 0xFF
        if kind in _LOCKED:
            return Throttled(
                f"Another process has kept {self._path} locked for {LOCK_TIMEOUT:g} seconds"
            )
        if code in _NO_ROOM:
            self._recycle_log()
            return disk.full(self._folder, error)
        self.close()
        if kind == sqlite3.SQLITE_NOTADB:
            return self._not_ours()
        if kind == sqlite3.SQLITE_CORRUPT:
            return ConfigurationError(
                f"{self._path} is damaged ({error}). Restore it, salvage it with the sqlite3 "
                "shell's .recover, or use another folder."
            )
        return (disk.unusable if kind in _NO_ACCESS else disk.failed)(self._folder, error)

    def _recycle_log(self) -> None:
        """Let leases and deletes reuse the log's space, so that a full store can be drained."""
        with self.lock, contextlib.suppress(sqlite3.Error):
            if self._tables:
                self._tables.connection.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()


class _ForkGuard:
    """Closes every connection for the moment of a fork.

    SQLite records its locks per process. A child would inherit the record but not the locks, and
    then even a new connection of its own could have the log deleted under it.
    """

    def __init__(self) -> None:
        self._databases: weakref.WeakSet[Database] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._held = contextlib.ExitStack()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._hold, after_in_parent=self._release, after_in_child=self._release
            )

    def watch(self, database: Database) -> None:
        with self._lock:
            self._databases.add(database)

    def _hold(self) -> None:
        self._lock.acquire()
        for database in self._databases:
            self._held.enter_context(database.lock)
            database.close()

    def _release(self) -> None:
        self._held.close()
        self._lock.release()


_fork_guard = functools.cache(_ForkGuard)
