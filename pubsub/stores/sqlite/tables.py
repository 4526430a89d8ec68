"""The queue store's tables, and each of its operations as SQL."""

import itertools
import sqlite3

from pubsub.errors import LeaseLost, QueueNotFound
from pubsub.stores.base import Message

APPLICATION_ID = int.from_bytes(b"wakq")
VERSION = 1

# `hidden_until` is 0 for a message known to be visible, so one index gives both the oldest visible
# messages and the hidden ones that are due, at any depth. Texts are apart, so that a lease does not
# rewrite them. Ids are never reused.
SCHEMA = (
    """CREATE TABLE queues (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, depth INTEGER NOT NULL DEFAULT 0)""",
    """CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, queue INTEGER NOT NULL, inserted REAL NOT NULL,
        hidden_until REAL NOT NULL, reads INTEGER NOT NULL DEFAULT 0, receipt TEXT)""",
    "CREATE INDEX messages_in_order ON messages (queue, hidden_until)",
    "CREATE TABLE texts (id INTEGER PRIMARY KEY, text TEXT NOT NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)

_REVEALED_PER_READ = 128


class Tables:
    """Works inside its caller's transaction. An operation that refuses has written nothing."""

    def __init__(self, connection: sqlite3.Connection, receipt_prefix: str) -> None:
        self.connection = connection
        self.now = 0.0
        self._execute = connection.execute
        self._receipts = (f"{receipt_prefix}{number}" for number in itertools.count(1))

    def create_schema(self) -> None:
        for statement in SCHEMA:
            self._execute(statement)

    def create(self, name: str) -> None:
        self._execute("INSERT OR IGNORE INTO queues (name) VALUES (?)", (name,))

    def drop(self, name: str) -> None:
        self.clear(name)
        self._execute("DELETE FROM queues WHERE name = ?", (name,))

    def clear(self, name: str) -> None:
        queue = self._find(name)[:1]
        self._execute(
            "DELETE FROM texts WHERE id IN (SELECT id FROM messages WHERE queue = ?)", queue
        )
        self._execute("DELETE FROM messages WHERE queue = ?", queue)
        self._execute("UPDATE queues SET depth = 0 WHERE id = ?", queue)

    def put(self, name: str, text: str, delay: int) -> str:
        queue, _ = self._find(name)
        row = self._execute(
            "INSERT INTO messages (queue, inserted, hidden_until) VALUES (?, ?, ?)",
            (queue, self.now, self._after(delay)),
        ).lastrowid
        self._execute("INSERT INTO texts VALUES (?, ?)", (row, text))
        self._execute("UPDATE queues SET depth = depth + 1 WHERE id = ?", (queue,))
        return str(row)

    def lease(self, name: str, limit: int, seconds: int) -> list[Message]:
        messages = [
            Message(str(row), text, next(self._receipts), reads + 1, inserted)
            for row, text, reads, inserted in self._visible(name, limit)
        ]
        self.connection.executemany(
            "UPDATE messages SET hidden_until = ?, receipt = ?, reads = reads + 1 WHERE id = ?",
            [(self._after(seconds), message.receipt, message.id) for message in messages],
        )
        return messages

    def peek(self, name: str, limit: int) -> list[Message]:
        return [
            Message(str(row), text, "", reads, inserted)
            for row, text, reads, inserted in self._visible(name, limit)
        ]

    def update(self, name: str, row: str, receipt: str, seconds: int, text: str | None) -> str:
        queue, _ = self._find(name)
        fresh = next(self._receipts)
        self._change_leased(
            "UPDATE messages SET hidden_until = ?, receipt = ?",
            (self._after(seconds), fresh, row, queue, receipt),
            name,
        )
        if text is not None:
            self._execute("UPDATE texts SET text = ? WHERE id = ?", (text, row))
        return fresh

    def delete(self, name: str, row: str, receipt: str) -> None:
        queue, _ = self._find(name)
        self._change_leased("DELETE FROM messages", (row, queue, receipt), name)
        self._execute("DELETE FROM texts WHERE id = ?", (row,))
        self._execute("UPDATE queues SET depth = depth - 1 WHERE id = ?", (queue,))

    def count(self, name: str) -> int:
        return self._find(name)[1]

    def _find(self, name: str) -> tuple[int, int]:
        """A queue's id and depth."""
        found: tuple[int, int] | None = self._execute(
            "SELECT id, depth FROM queues WHERE name = ?", (name,)
        ).fetchone()
        if found is None:
            raise QueueNotFound(f"Queue {name!r} does not exist")
        return found

    def _after(self, seconds: int) -> float:
        return self.now + seconds if seconds else 0

    def _visible(self, name: str, limit: int) -> list[tuple[int, str, int, float]]:
        queue, depth = self._find(name)
        if not depth:
            return []
        self._execute(
            """UPDATE messages SET hidden_until = 0 WHERE id IN (
                SELECT id FROM messages WHERE queue = ? AND hidden_until > 0 AND hidden_until <= ?
                ORDER BY hidden_until LIMIT ?)""",
            (queue, self.now, _REVEALED_PER_READ),
        )
        return self._execute(
            """SELECT id, text, reads, inserted FROM messages CROSS JOIN texts USING (id)
            WHERE queue = ? AND hidden_until = 0 ORDER BY messages.id LIMIT ?""",
            (queue, limit),
        ).fetchall()

    def _change_leased(self, change: str, values: tuple[object, ...], name: str) -> None:
        statement = f"{change} WHERE id = ? AND queue = ? AND receipt = ?"
        if not self._execute(statement, values).rowcount:
            raise LeaseLost(f"A message of queue {name!r} is gone, or leased by someone else")
