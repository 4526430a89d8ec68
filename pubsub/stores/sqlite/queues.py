"""The `QueueStore` on SQLite."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import orjson

from pubsub.errors import LeaseLost, QueueNotFound
from pubsub.stores import rules
from pubsub.stores.base import LocalQueueStore, Message
from pubsub.stores.sqlite.blocking_puts import BlockingPuts
from pubsub.stores.sqlite.database import Database
from pubsub.stores.sqlite.file import Access, Transaction

R = TypeVar("R")
_MessageRow = tuple[str, str, int, float]
"""A message's id, text, reads and time of insertion."""

_MAX_UNHIDDEN_PER_READ = 128  # Keeps a read quick when many messages fall due at once.


class SqliteQueues(LocalQueueStore):
    """Each method checks its arguments, and gives the database an operation to run."""

    def __init__(self, database: Database, blocking_puts: BlockingPuts | None = None) -> None:
        self._database, self._blocking_puts = database, blocking_puts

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

    def put_blocking(self, queue: str, text: str) -> bool:
        return self._blocking_puts is not None and self._blocking_puts.put(queue, text)

    async def put_leased(self, queue: str, text: str, seconds: int) -> Message:
        rules.check_put_leased(text, seconds)

        def put_leased(tx: Transaction) -> Message:
            receipt = next(tx.tokens)
            return Message(_put(tx, queue, text, seconds, receipt), text, receipt, 0, tx.now)

        return await self._run(Access.DURABLE_WRITE, queue, put_leased)

    async def lease(self, queue: str, limit: int, seconds: int) -> list[Message]:
        rules.check_lease(limit, seconds)

        def lease(tx: Transaction) -> list[Message]:
            queue_id, rows = _oldest_visible(tx, queue, limit)
            if not rows:
                return []
            prefix = f"{next(tx.tokens)}-"
            tx.execute(
                """UPDATE messages SET hidden_until = ?, receipt = ? || id, reads = reads + 1
                WHERE queue = ? AND hidden_until = 0 AND id <= ?""",
                (_hidden_until(tx, seconds), prefix, queue_id, rows[-1][0]),
            )
            return [
                Message(message_id, text, prefix + message_id, reads + 1, inserted)
                for message_id, text, reads, inserted in rows
            ]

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
        if not await self._run(Access.WRITE, queue, _deletion(queue, {message_id: receipt})):
            raise _lease_lost(queue)

    async def delete_many(self, queue: str, receipts: Mapping[str, str]) -> set[str]:
        return await self._run(Access.WRITE, queue, _deletion(queue, receipts))

    async def count(self, queue: str) -> int:
        _, depth = await self._run(Access.READ, queue, lambda tx: _id_and_depth(tx, queue))
        return depth

    async def peek(self, queue: str, limit: int) -> list[Message]:
        rules.check_limit(limit)
        _, rows = await self._run(Access.WRITE, queue, lambda tx: _oldest_visible(tx, queue, limit))
        return [
            Message(message_id, text, "", reads, inserted)
            for message_id, text, reads, inserted in rows
        ]

    async def close(self) -> None:
        if self._blocking_puts:
            self._blocking_puts.close()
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
        (queue_id, tx.clock(), _hidden_until(tx, delay), receipt),
    ).lastrowid
    tx.execute("INSERT INTO texts VALUES (?, ?)", (message_id, text))
    tx.execute("UPDATE queues SET depth = depth + 1 WHERE id = ?", (queue_id,))
    return str(message_id)


def _deletion(queue: str, receipts: Mapping[str, str]) -> Callable[[Transaction], set[str]]:
    # With JSON, the number of statements does not grow with that of the messages.
    given = orjson.dumps(receipts).decode()

    def delete(tx: Transaction) -> set[str]:
        queue_id, _ = _id_and_depth(tx, queue)
        (held,) = tx.execute(
            """SELECT json_group_array(key) FROM json_each(?) CROSS JOIN messages
            WHERE messages.id = key AND queue = ? AND receipt = value""",
            (given, queue_id),
        ).fetchone()
        if ids := set(orjson.loads(held)):
            tx.execute("DELETE FROM messages WHERE id IN (SELECT value FROM json_each(?))", (held,))
            tx.execute("DELETE FROM texts WHERE id IN (SELECT value FROM json_each(?))", (held,))
            tx.execute("UPDATE queues SET depth = depth - ? WHERE id = ?", (len(ids), queue_id))
        return ids

    return delete


def _clear(tx: Transaction, queue: str) -> None:
    queue_id, _ = _id_and_depth(tx, queue)
    tx.execute(
        "DELETE FROM texts WHERE id IN (SELECT id FROM messages WHERE queue = ?)", (queue_id,)
    )
    tx.execute("DELETE FROM messages WHERE queue = ?", (queue_id,))
    tx.execute("UPDATE queues SET depth = 0 WHERE id = ?", (queue_id,))


def _hidden_until(tx: Transaction, seconds: int) -> float:
    return tx.now + seconds if seconds else 0


def _oldest_visible(tx: Transaction, queue: str, limit: int) -> tuple[int, list[_MessageRow]]:
    """Also gives the queue's id. It first marks due messages as visible, so a peek is a write."""
    queue_id, depth = _id_and_depth(tx, queue)
    if not depth:
        return queue_id, []
    tx.execute(
        """UPDATE messages SET hidden_until = 0 WHERE id IN (
            SELECT id FROM messages WHERE queue = ? AND hidden_until > 0 AND hidden_until <= ?
            ORDER BY hidden_until LIMIT ?)""",
        (queue_id, tx.now, _MAX_UNHIDDEN_PER_READ),
    )
    rows = tx.execute(
        """SELECT CAST(id AS TEXT), text, reads, inserted FROM messages CROSS JOIN texts USING (id)
        WHERE queue = ? AND hidden_until = 0 ORDER BY messages.id LIMIT ?""",
        (queue_id, limit),
    )
    return queue_id, rows.fetchall()


def _lease_lost(queue: str) -> LeaseLost:
    return LeaseLost(f"A message of queue {queue!r} is gone, or leased by someone else")
