"""The database file, which many processes share: its schema, and a blocking connection to it."""

import contextlib
import functools
import itertools
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

from pubsub.stores import disk
from pubsub.stores.sqlite import upkeep
from triggers.errors import ConfigurationError, Throttled, WakeqError

R = TypeVar("R")

LOCK_TIMEOUT = 5.0
_SHRINK_RETRY = 2.0

_APPLICATION_ID = int.from_bytes(b"wakq")
VERSION = 1
"""Earlier releases refuse a higher version, so tables that they can ignore do not raise it."""

# `hidden_until` is 0 for a message that is known to be visible. One index therefore finds both the
# oldest visible messages and the hidden ones that are due, however long the queue is. Texts have
# their own table, so that a lease does not rewrite them. Message ids are never reused.
_SCHEMA = (
    """CREATE TABLE queues (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, depth INTEGER NOT NULL DEFAULT 0)""",
    """CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, queue INTEGER NOT NULL, inserted REAL NOT NULL,
        hidden_until REAL NOT NULL, reads INTEGER NOT NULL DEFAULT 0, receipt TEXT)""",
    "CREATE INDEX messages_in_order ON messages (queue, hidden_until)",
    "CREATE TABLE texts (id INTEGER PRIMARY KEY, text TEXT NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)

_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
_NO_ACCESS = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM)
_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)

# Closing any descriptor of a file drops all of this process's locks on it, so no thread may open
# the database while another still holds the descriptor that created it.
_creating = threading.Lock()


class Access(IntEnum):
    """What an operation needs of its transaction. Each level includes those before it."""

    READ = 0
    WRITE = 1
    """A write that a power cut may undo. At worst, a message is then delivered again."""
    DURABLE_WRITE = 2
    """A write that is on the disk before the call returns."""


class Transaction:
    """What an operation works with. One object serves all the transactions of a connection."""

    def __init__(self, connection: sqlite3.Connection, token_prefix: str) -> None:
        self.connection = connection
        self.execute = connection.execute
        self.clock: Callable[[], float] = time.time
        """For when a message was stored. Delays and leases go by `now`."""
        self._now: float | None = None
        self.tokens = (f"{token_prefix}{number}" for number in itertools.count(1))
        """Strings that never repeat in this database, for use as receipts and versions."""

    def begin(self, clock: Callable[[], float], now: float | None = None) -> None:
        self.clock, self._now = clock, now

    @property
    def now(self) -> float:
        """Its first use in a transaction corrects `hidden_until` for a clock that was set back."""
        if self._now is None:
            self._now = upkeep.follow_clock(self.connection, self.clock)
        return self._now


def create_schema(connection: sqlite3.Connection) -> None:
    for statement in _SCHEMA:
        connection.execute(statement)


class DatabaseFile:
    """Opens on first use, and again after a fork or after its file was replaced."""

    def __init__(self, path: Path) -> None:
        self._folder, self._path = path.parent, str(path)
        self._transaction: Transaction | None = None
        self._inode = 0
        self._may_shrink_at = 0.0
        self._durable: bool | None = None
        self._jitter = random.Random()
        self.lock = threading.RLock()
        _fork_guard().add(self)

    def transact(self, access: Access, work: Callable[[Transaction], R]) -> R:
        """Run `work` in one transaction. If the file is locked, `work` may be run again."""
        started = time.monotonic()
        while True:
            try:
                with self.lock:
                    return self._attempt(access, work)
            except OSError as error:
                raise disk.error_for(error, self._folder) from error
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
                waited = time.monotonic() - started
                if code & 0xFF not in _LOCKED or waited > LOCK_TIMEOUT:
                    raise self._error_for(error, code) from error
            # SQLite's own waits grow to 100 ms, so a busy process would keep the lock from others.
            time.sleep(self._jitter.uniform(0.5, 1) * min(0.0002 + waited / 8, 0.002))

    def close(self) -> None:
        with self.lock:
            if self._transaction:
                self._transaction.connection.close()
            self._transaction = self._durable = None

    def current(self) -> Transaction:
        """Open the file if need be. The caller must hold `lock` for as long as it uses this."""
        if self._transaction and self._inode != self._current_inode():
            self.close()  # The file was deleted or replaced, so nobody else would see a write.
        self._transaction = self._transaction or self._open()
        return self._transaction

    def _attempt(self, access: Access, work: Callable[[Transaction], R]) -> R:
        transaction = self.current()
        connection = transaction.connection
        durable = access is Access.DURABLE_WRITE
        if access is not Access.READ and self._durable != durable:
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        connection.execute("BEGIN" if access is Access.READ else "BEGIN IMMEDIATE")
        with connection:
            result = work(transaction)
            mostly_free = access is not Access.READ and upkeep.is_mostly_free(connection)
        if mostly_free and time.monotonic() > self._may_shrink_at and not upkeep.shrink(connection):
            self._may_shrink_at = time.monotonic() + _SHRINK_RETRY
        return result

    def _current_inode(self) -> int | None:
        try:
            return os.stat(self._path).st_ino
        except FileNotFoundError:
            return None

    def _open(self) -> Transaction:
        # The lock is not taken without need, as a signal handler that publishes would wait for it.
        if not os.path.exists(self._path) or _creating.locked():
            self._create()
        with contextlib.ExitStack() as on_failure:
            self._inode = os.stat(self._path).st_ino
            connection = sqlite3.connect(
                self._path, timeout=0, isolation_level=None, check_same_thread=False
            )
            on_failure.callback(connection.close)
            self._prepare(connection)
            on_failure.pop_all()
            return Transaction(connection, token_prefix=f"{os.urandom(8).hex()}-")

    def _create(self) -> None:
        with _creating:
            disk.make_folder(self._folder)
            with contextlib.suppress(FileExistsError):
                os.close(disk.create_file(Path(self._path)))  # SQLite gives its log the same mode.
                disk.sync_folder(self._folder)

    def _prepare(self, connection: sqlite3.Connection) -> None:
        # Checked before any write, so that another program's file is left unchanged.
        blank = self._is_blank(connection)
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
                    create_schema(connection)

    def _is_blank(self, connection: sqlite3.Connection) -> bool:
        """Raises for a file that is neither blank nor a database that this release can read."""
        application, version, objects = connection.execute(
            """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
            FROM pragma_application_id, pragma_user_version"""
        ).fetchone()
        if not (application or version or objects):
            return True
        if application != _APPLICATION_ID:
            raise self._foreign_file_error()
        if version > VERSION:
            raise ConfigurationError(
                f"{self._path} was written by a later release of wakeq (schema {version}; this "
                f"release reads {VERSION}). Upgrade wakeq, or use another folder."
            )
        return False

    def _foreign_file_error(self) -> ConfigurationError:
        return ConfigurationError(
            f"{self._path} is not a wakeq database. Move it away, or use another folder."
        )

    def _error_for(self, error: sqlite3.Error, code: int) -> WakeqError:
        kind = code & 0xFF
        if kind in _LOCKED:
            return Throttled(
                f"Another process has kept {self._path} locked for {LOCK_TIMEOUT:g} seconds"
            )
        if code in _NO_ROOM:
            self._restart_log()
            return disk.full_error(self._folder, error)
        self.close()
        if kind == sqlite3.SQLITE_NOTADB:
            return self._foreign_file_error()
        if kind == sqlite3.SQLITE_CORRUPT:
            return ConfigurationError(
                f"{self._path} is damaged ({error}). Restore it, salvage it with the sqlite3 "
                "shell's .recover, or use another folder."
            )
        if kind in _NO_ACCESS:
            return disk.unusable_error(self._folder, error)
        return disk.temporary_error(self._folder, error)

    def _restart_log(self) -> None:
        """Let leases and deletes reuse the write-ahead log, so that a full store can be emptied."""
        with self.lock, contextlib.suppress(sqlite3.Error):
            if self._transaction:
                self._transaction.connection.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()


class _ForkGuard:
    """Closes every connection just before a fork. Each opens again when it is next used.

    SQLite keeps a list of the file locks that its process holds. A child would inherit that list
    but not the locks, so another process could delete the write-ahead log while the child uses it,
    even through a new connection.
    """

    def __init__(self) -> None:
        self._files: weakref.WeakSet[DatabaseFile] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._file_locks = contextlib.ExitStack()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._close_all, after_in_parent=self._release, after_in_child=self._release
            )

    def add(self, file: DatabaseFile) -> None:
        with self._lock:
            self._files.add(file)

    def _close_all(self) -> None:
        self._lock.acquire()
        for file in self._files:
            self._file_locks.enter_context(file.lock)
            file.close()

    def _release(self) -> None:
        self._file_locks.close()
        self._lock.release()


_fork_guard = functools.cache(_ForkGuard)
