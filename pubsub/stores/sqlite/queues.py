"""The `QueueStore` on SQLite."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from pubsub.errors import LeaseLost, QueueNotFound
from pubsub.stores import rules
from pubsub.stores.base import Message
from pubsub.stores.sqlite.database import Database
from pubsub.stores.sqlite.file import Access, Transaction

R = TypeVar("R")

_MAX_UNHIDDEN_PER_READ = 128  # Keeps a read quick when many messages fall due at once.


class SqliteQueues:
    """Each method checks its arguments, and gives the database an operation to run."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def create(self, queue: str) -> None:
        def create(tx: Transaction) -> None:
            tx.execute("INSERT OR IGNORE INTO queues (name) VALUES (?)", (queue,))

        await self._run(Access.DURABLE_WRITE, queue, create)

    async def drop(self, queue: str) -> None:
        def drop(tx: Transaction) -> None:
            _clear(tx, queue)
            tx.execute("DELETE FROM queues WHERE name = ?", (queue,))

        await self._run(Access.DURABLE_WRITE, queue, drop)

    async def clear(self, queue: str) -> None:
        await self._run(Access.DURABLE_WRITE, queue, lambda tx: _clear(tx, queue))

    async def put(self, queue: str, text: str, delay: int = 0) -> str:
        rules.check_put(text, delay)
        return await self._run(Access.DURABLE_WRITE, queue, lambda tx: _put(tx, queue, text, delay))

    async def put_leased(self, queue: str, text: str, seconds: int) -> Message:
        rules.check_put_leased(text, seconds)

        def put_leased(tx: Transaction) -> Message:
            receipt = next(tx.tokens)
            return Message(_put(tx, queue, text, seconds, receipt), text, receipt, 0, tx.now)

        return await self._run(Access.DURABLE_WRITE, queue, put_leased)

    async def lease(self, queue: str, limit: int, seconds: int) -> list[Message]:
        rules.check_lease(limit, seconds)

        def lease(tx: Transaction) -> list[Message]:
            messages = [
                Message(str(message_id), text, next(tx.tokens), reads + 1, inserted)
                for message_id, text, reads, inserted in _oldest_visible(tx, queue, limit)
            ]
            hidden_until = _hidden_until(tx, seconds)
            tx.connection.executemany(
                "UPDATE messages SET hidden_until = ?, receipt = ?, reads = reads + 1 WHERE id = ?",
                [(hidden_until, message.receipt, message.id) for message in messages],
            )
            return messages

        return await self._run(Access.WRITE, queue, lease)

    async def update(
        self, queue: str, message_id: str, receipt: str, seconds: int, text: str | None = None
    ) -> str:
        rules.check_update(seconds, text)

        def update(tx: Transaction) -> str:
            queue_id, _ = _id_and_depth(tx, queue)
            new_receipt = next(tx.tokens)
            updated = tx.execute(
                """UPDATE messages SET hidden_until = ?, receipt = ?
                WHERE id = ? AND queue = ? AND receipt = ?""",
                (_hidden_until(tx, seconds), new_receipt, message_id, queue_id, receipt),
            )
            if not updated.rowcount:
                raise _lease_lost(queue)
            if text is not None:
                tx.execute("UPDATE texts SET text = ? WHERE id = ?", (text, message_id))
            return new_receipt

        access = Access.WRITE if text is None else Access.DURABLE_WRITE
        return await self._run(access, queue, update)

    async def delete(self, queue: str, message_id: str, receipt: str) -> None:
        def delete(tx: Transaction) -> None:
            queue_id, _ = _id_and_depth(tx, queue)
            deleted = tx.execute(
                "DELETE FROM messages WHERE id = ? AND queue = ? AND receipt = ?",
                (message_id, queue_id, receipt),
            )
            if not deleted.rowcount:
                raise _lease_lost(queue)
            tx.execute("DELETE FROM texts WHERE id = ?", (message_id,))
            tx.execute("UPDATE queues SET depth = depth - 1 WHERE id = ?", (queue_id,))

        await self._run(Access.WRITE, queue, delete)

    async def count(self, queue: str) -> int:
        _, depth = await self._run(Access.READ, queue, lambda tx: _id_and_depth(tx, queue))
        return depth

    async def peek(self, queue: str, limit: int) -> list[Message]:
        rules.check_limit(limit)
        rows = await self._run(Access.WRITE, queue, lambda tx: _oldest_visible(tx, queue, limit))
        return [
            Message(str(message_id), text, "", reads, inserted)
            for message_id, text, reads, inserted in rows
        ]

    async def close(self) -> None:
        await self._database.close()

    def _run(
        self, access: Access, queue: str, operation: Callable[[Transaction], R]
    ) -> Awaitable[R]:
        rules.check_queue(queue)
        return self._database.run(access, operation)


def _id_and_depth(tx: Transaction, queue: str) -> tuple[int, int]:
    row: tuple[int, int] | None = tx.execute(
        "SELECT id, depth FROM queues WHERE name = ?", (queue,)
    ).fetchone()
    if row is None:
        raise QueueNotFound(f"Queue {queue!r} does not exist")
    return row


def _put(tx: Transaction, queue: str, text: str, delay: int, receipt: str | None = None) -> str:
    queue_id, _ = _id_and_depth(tx, queue)
    message_id = tx.execute(
        "INSERT INTO messages (queue, inserted, hidden_until, receipt) VALUES (?, ?, ?, ?)",
        (queue_id, tx.now, _hidden_until(tx, delay), receipt),
    ).lastrowid
    tx.execute("INSERT INTO texts VALUES (?, ?)", (message_id, text))
    tx.execute("UPDATE queues SET depth = depth + 1 WHERE id = ?", (queue_id,))
    return str(message_id)


def _clear(tx: Transaction, queue: str) -> None:
    queue_id, _ = _id_and_depth(tx, queue)
    tx.execute(
        "DELETE FROM texts WHERE id IN (SELECT id FROM messages WHERE queue = ?)", (queue_id,)
    )
    tx.execute("DELETE FROM messages WHERE queue = ?", (queue_id,))
    tx.execute("UPDATE queues SET depth = 0 WHERE id = ?", (queue_id,))


def _hidden_until(tx: Transaction, seconds: int) -> float:
    return tx.now + seconds if seconds else 0


def _oldest_visible(tx: Transaction, queue: str, limit: int) -> list[tuple[int, str, int, float]]:
    """It first marks hidden messages that are due as visible, so even a peek is a write."""
    queue_id, depth = _id_and_depth(tx, queue)
    if not depth:
        return []
    tx.execute(
        """UPDATE messages SET hidden_until = 0 WHERE id IN (
            SELECT id FROM messages WHERE queue = ? AND hidden_until > 0 AND hidden_until <= ?
            ORDER BY hidden_until LIMIT ?)""",
        (queue_id, tx.now, _MAX_UNHIDDEN_PER_READ),
    )
    return tx.execute(
        """SELECT id, text, reads, inserted FROM messages CROSS JOIN texts USING (id)
        WHERE queue = ? AND hidden_until = 0 ORDER BY messages.id LIMIT ?""",
        (queue_id, limit),
    ).fetchall()


def _lease_lost(queue: str) -> LeaseLost:
    return LeaseLost(f"A message of queue {queue!r} is gone, or leased by someone else")
