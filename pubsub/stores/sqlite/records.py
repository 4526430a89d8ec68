"""The `RecordStore` on SQLite."""

import sqlite3
from collections.abc import Callable, Sequence
from typing import TypeVar

from pubsub.errors import Conflict, TableNotFound
from pubsub.stores import rules
from pubsub.stores.base import ABSENT, WITHOUT_RECORDS, Row, Write
from pubsub.stores.sqlite.database import Database
from pubsub.stores.sqlite.file import Access, Transaction
from triggers._runtime.clock import wall_clock

R = TypeVar("R")

# The table is an addition to schema 1, so releases that do not know it can still share the file.
_SCHEMA = """CREATE TABLE IF NOT EXISTS records (
    partition TEXT NOT NULL, key TEXT NOT NULL, version TEXT NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (partition, key))"""
_AFTER_EVERY_KEY = "\x7f"
_NO_LIMIT = -1


class SqliteRecords:
    def __init__(self, database: Database, create: bool) -> None:
        self._database, self._may_create, self._clock = database, create, wall_clock()

    async def create(self) -> None:
        def create(tx: Transaction) -> None:
            tx.execute(_SCHEMA)

        await self._database.run(Access.DURABLE_WRITE, create)

    async def get(self, partition: str, key: str) -> Row | None:
        rules.check_keys(partition, key)

        def get(tx: Transaction) -> Row | None:
            found = tx.execute(
                "SELECT key, data, version FROM records WHERE partition = ? AND key = ?",
                (partition, key),
            ).fetchone()
            return Row(*found) if found else None

        return await self._run(Access.READ, get)

    async def scan(
        self,
        partition: str,
        *,
        start: str = "",
        end: str | None = None,
        limit: int | None = None,
        with_data: bool = True,
    ) -> list[Row]:
        rules.check_scan(partition, start, end, limit)
        before = _AFTER_EVERY_KEY if end is None else end

        def scan(tx: Transaction) -> list[Row]:
            found = tx.execute(
                """SELECT key, CASE WHEN ? THEN data ELSE x'' END, version FROM records
                WHERE partition = ? AND key >= ? AND key < ? ORDER BY key LIMIT ?""",
                (with_data, partition, start, before, limit or _NO_LIMIT),
            )
            return [Row(*row) for row in found]

        return await self._run(Access.READ, scan)

    async def commit(self, partition: str, writes: Sequence[Write]) -> list[str]:
        rules.check_commit(partition, writes := tuple(writes))

        def commit(tx: Transaction) -> list[str]:
            # Commits share a transaction, so every condition is checked before the first write.
            for write in writes:
                if write.expect is not None and write.expect != _version(tx, partition, write.key):
                    raise Conflict(write.key)
            return [_apply(tx, partition, write) for write in writes]

        return await self._run(Access.DURABLE_WRITE, commit) if writes else []

    def now(self) -> float:
        return self._clock()

    async def close(self) -> None:
        await self._database.close()

    async def _run(self, access: Access, operation: Callable[[Transaction], R]) -> R:
        def in_table(tx: Transaction) -> R:
            try:
                return operation(tx)
            except sqlite3.OperationalError as error:
                if "no such table" not in str(error):
                    raise
                raise TableNotFound(
                    "The embedded store has no table of records, and create=False forbids making "
                    f"one. Run `wakeq provision`. {WITHOUT_RECORDS}"
                ) from None

        try:
            return await self._database.run(access, in_table)
        except TableNotFound:
            if not self._may_create:
                raise
        await self.create()
        return await self._database.run(access, in_table)


def _version(tx: Transaction, partition: str, key: str) -> str:
    found = tx.execute(
        "SELECT version FROM records WHERE partition = ? AND key = ?", (partition, key)
    ).fetchone()
    return str(found[0]) if found else ABSENT


def _apply(tx: Transaction, partition: str, write: Write) -> str:
    if write.data is None:
        tx.execute("DELETE FROM records WHERE partition = ? AND key = ?", (partition, write.key))
        return ""
    version = next(tx.tokens)
    tx.execute(
        "REPLACE INTO records VALUES (?, ?, ?, ?)", (partition, write.key, version, write.data)
    )
    return version
