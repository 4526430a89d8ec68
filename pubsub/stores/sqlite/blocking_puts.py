"""Stores a message on the caller's own thread, which saves four hand-overs between threads."""

import sqlite3
import threading
import time
from pathlib import Path

from pubsub.stores.sqlite.file import DatabaseFile
from triggers.errors import ConfigurationError

_SLOW_PUT = 0.002
_PAUSE_AFTER_SLOW_PUT = 0.05
"""The part of its time for which the file is then left free. On a slow disk, a loop of puts would
otherwise hold the write lock so steadily that listeners could not renew their leases."""

# A put is one statement, on a connection of its own. So an interrupt cannot cut it in two, and a
# signal handler that publishes or closes never waits for a lock that the interrupted put holds.
_SET_UP = """
    PRAGMA synchronous = FULL;
    PRAGMA temp_store = MEMORY;
    CREATE TEMP VIEW IF NOT EXISTS puts (queue, inserted, text) AS SELECT NULL, NULL, NULL;
    CREATE TEMP TRIGGER IF NOT EXISTS put INSTEAD OF INSERT ON puts BEGIN
        INSERT INTO messages (queue, inserted, hidden_until)
            VALUES ((SELECT id FROM queues WHERE name = new.queue), new.inserted, 0);
        INSERT INTO texts VALUES (last_insert_rowid(), new.text);
        UPDATE queues SET depth = depth + 1 WHERE name = new.queue;
    END;
"""


class BlockingPuts:
    def __init__(self, path: Path) -> None:
        self._file = DatabaseFile(path)
        self._ready: sqlite3.Connection | None = None
        self._one_caller = threading.Lock()
        self._is_closed = False

    def put(self, queue: str, text: str) -> bool:
        """Gives False at once if the file is in use, the queue is missing, or anything fails."""
        if self._is_closed or not self._one_caller.acquire(blocking=False):
            return False
        try:
            with self._file.lock:
                if not (connection := self._connection()):
                    return False
                began = time.monotonic()
                connection.execute("INSERT INTO puts VALUES (?, ?, ?)", (queue, time.time(), text))
        except sqlite3.Error:  # Any other comes from a signal handler, perhaps after the write.
            return False
        finally:
            self._one_caller.release()
            if self._is_closed:
                self.close()
        if (took := time.monotonic() - began) > _SLOW_PUT:
            time.sleep(took * _PAUSE_AFTER_SLOW_PUT)
        return True

    def close(self) -> None:
        """A put that is under way closes the file itself, as it ends."""
        self._is_closed = True
        if self._one_caller.acquire(blocking=False):
            self._file.close()

    def _connection(self) -> sqlite3.Connection | None:
        try:
            connection = self._file.current().connection
        except ConfigurationError:
            return None
        except OSError as error:
            if error.errno is None:  # It is not the disk's, but an alarm's `TimeoutError`, say.
                raise
            return None
        if connection is not self._ready:
            connection.executescript(_SET_UP)
            self._ready = connection
        return connection
