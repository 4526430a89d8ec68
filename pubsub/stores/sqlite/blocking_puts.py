"""Stores a message on the caller's own thread, which saves four hand-overs between threads."""

import sqlite3
import threading
import time
from pathlib import Path

from pubsub.stores.sqlite.file import DatabaseFile
from triggers.errors import WakeqError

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
                connection = self._file.current().connection
                if connection is not self._ready:
                    connection.executescript(_SET_UP)
                    self._ready = connection
                connection.execute("INSERT INTO puts VALUES (?, ?, ?)", (queue, time.time(), text))
        except (sqlite3.Error, OSError, WakeqError):
            return False
        finally:
            self._one_caller.release()
            if self._is_closed:
                self.close()
        return True

    def close(self) -> None:
        """A put that is under way closes the file itself, as it ends."""
        self._is_closed = True
        if self._one_caller.acquire(blocking=False):
            self._file.close()
