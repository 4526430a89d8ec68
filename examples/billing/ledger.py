"""The database that turns at-least-once delivery into exactly-once billing.

- A transaction's id is charged once, whichever files or deliveries bring it.
- A line is settled once, by a charge or a loss. A batch is complete when all its lines are.
- A charge outranks a loss, in either order, so a duplicate or a redrive mends a dead letter.
- `stale` is cleared only after every statement is written.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import NamedTuple, Self

from examples.billing.queues import Charge, Loss
from examples.billing.statements import write_statement

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS batches (
    batch TEXT PRIMARY KEY, size INT, settled INT, billed INT, stale INT, failure TEXT);
CREATE TABLE IF NOT EXISTS lines (batch TEXT, line INT, PRIMARY KEY (batch, line)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS losses (
    batch TEXT, reason TEXT, line INT, id TEXT, PRIMARY KEY (batch, line));
CREATE TABLE IF NOT EXISTS charges (
    id TEXT PRIMARY KEY, batch TEXT, customer TEXT, service TEXT, cents INT) WITHOUT ROWID;
"""


class Progress(NamedTuple):
    size: int
    settled: int
    billed: int
    """Transactions that no earlier run had billed."""
    stale: bool
    """Whether statements are still to be written."""
    failure: str | None


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._db = sqlite3.connect(folder / "ledger.db", timeout=120, isolation_level=None)
        self._db.executescript(_SCHEMA)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._db.close()

    def open_batch(self, batch: str, size: int) -> None:
        """A batch that has run before starts afresh, and keeps its charges."""
        with self._transaction() as db:
            db.execute("REPLACE INTO batches VALUES (?, ?, 0, 0, TRUE, NULL)", (batch, size))
            db.execute("DELETE FROM lines WHERE batch = ?", (batch,))
            db.execute("DELETE FROM losses WHERE batch = ?", (batch,))

    def add_charges(self, charges: Sequence[Charge]) -> None:
        with self._transaction() as db:
            for batch, group in groupby(charges, attrgetter("batch")):
                news = list(group)
                self._settle(batch, [charge.line for charge in news])
                rows = map(attrgetter("id", "batch", "customer", "service", "cents"), news)
                added = db.executemany("INSERT OR IGNORE INTO charges VALUES (?, ?, ?, ?, ?)", rows)
                if added.rowcount:
                    db.execute(
                        "UPDATE batches SET billed = billed + ?, stale = TRUE WHERE batch = ?",
                        (added.rowcount, batch),
                    )

    def add_losses(self, losses: Sequence[Loss]) -> None:
        with self._transaction() as db:
            for loss in losses:
                if loss.line is None:
                    db.execute(
                        "UPDATE batches SET failure = ? WHERE batch = ? AND settled < size",
                        (loss.reason, loss.batch),
                    )
                else:
                    self._settle(loss.batch, [loss.line])
                    db.execute("INSERT OR IGNORE INTO losses VALUES (?, ?, ?, ?)", loss)

    def write_due_statements(self) -> None:
        with self._transaction() as db:
            due = db.execute("SELECT batch FROM batches WHERE settled = size AND stale").fetchall()
            for (batch,) in due:
                totals = db.execute(
                    "SELECT customer, service, count(*), sum(cents) FROM charges WHERE batch = ? "
                    "GROUP BY customer, service ORDER BY customer, service",
                    (batch,),
                )
                for customer, rows in groupby(totals, itemgetter(0)):
                    write_statement(self.statements(batch), customer, [row[1:] for row in rows])
                db.execute(
                    "UPDATE batches SET stale = FALSE, failure = NULL WHERE batch = ?", (batch,)
                )

    def statements(self, batch: str) -> Path:
        return self.folder / "statements" / batch

    def progress(self, batch: str) -> Progress:
        query = "SELECT size, settled, billed, stale, failure FROM batches WHERE batch = ?"
        return Progress(*self._db.execute(query, (batch,)).fetchone())

    def total_cents(self, batch: str) -> int:
        query = "SELECT coalesce(sum(cents), 0) FROM charges WHERE batch = ?"
        return int(self._db.execute(query, (batch,)).fetchone()[0])

    def losses(self, batch: str) -> list[Loss]:
        query = (
            "SELECT * FROM losses WHERE batch = ? AND id NOT IN (SELECT id FROM charges) "
            "ORDER BY line"
        )
        return [Loss(*row) for row in self._db.execute(query, (batch,))]

    def _settle(self, batch: str, lines: list[int]) -> None:
        rows = [(batch, line) for line in lines]
        added = self._db.executemany("INSERT OR IGNORE INTO lines VALUES (?, ?)", rows).rowcount
        update = "UPDATE batches SET settled = settled + ? WHERE batch = ?"
        if not self._db.execute(update, (added, batch)).rowcount:
            raise LookupError(f"batch {batch!r} was not opened in {self.folder}")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield self._db
