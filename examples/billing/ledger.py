"""The database that turns at-least-once delivery into exactly-once billing.

- A transaction's id is charged once, whichever files or deliveries bring it.
- A batch is closed only once every statement is written.
- A charge for a closed batch, as from a redriven dead letter, writes its statements again.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import NamedTuple, Self

from examples.billing.statements import write_statement

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS closed (batch TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS charges (
    id TEXT PRIMARY KEY, batch TEXT, customer TEXT, service TEXT, cents INT) WITHOUT ROWID;
"""


class Charge(NamedTuple):
    id: str
    batch: str
    customer: str
    service: str
    cents: int


class Totals(NamedTuple):
    charges: int
    cents: int


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._db = sqlite3.connect(folder / "ledger.db", timeout=120, isolation_level=None)
        self._db.executescript(_SCHEMA)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._db.close()

    def open_batch(self, batch: str) -> None:
        """A batch that has run before keeps its charges."""
        self._db.execute("DELETE FROM closed WHERE batch = ?", (batch,))

    def add_charges(self, charges: Sequence[Charge]) -> None:
        with self._transaction() as db:
            for batch, rows in groupby(charges, attrgetter("batch")):
                added = db.executemany("INSERT OR IGNORE INTO charges VALUES (?, ?, ?, ?, ?)", rows)
                if added.rowcount and self.is_closed(batch):
                    self._write_statements(batch)

    def close_batch(self, batch: str) -> None:
        with self._transaction() as db:
            if db.execute("INSERT OR IGNORE INTO closed VALUES (?)", (batch,)).rowcount:
                self._write_statements(batch)

    def is_closed(self, batch: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM closed WHERE batch = ?", (batch,)).fetchone())

    def is_charged(self, id: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM charges WHERE id = ?", (id,)).fetchone())

    def statements(self, batch: str) -> Path:
        return self.folder / "statements" / batch

    def totals(self, batch: str) -> Totals:
        query = "SELECT count(*), coalesce(sum(cents), 0) FROM charges WHERE batch = ?"
        return Totals(*self._db.execute(query, (batch,)).fetchone())

    def _write_statements(self, batch: str) -> None:
        totals = self._db.execute(
            "SELECT customer, service, count(*), sum(cents) FROM charges WHERE batch = ? "
            "GROUP BY customer, service ORDER BY customer, service",
            (batch,),
        )
        for customer, rows in groupby(totals, itemgetter(0)):
            write_statement(self.statements(batch), customer, [row[1:] for row in rows])

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield self._db
