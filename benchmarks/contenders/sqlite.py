"""The least that a queue on `sqlite3` can do: no wake-up, renewal, retry or concurrency."""

import contextlib
import contextvars
import sqlite3
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from benchmarks.contenders import Sender, from_one_thread
from benchmarks.items import Item

_PUT = "INSERT INTO messages (visible, text) VALUES (0, ?)"
_LEASE = """
    UPDATE messages SET visible = :now + 30
    WHERE id IN (SELECT id FROM messages WHERE visible <= :now ORDER BY id LIMIT 32)
    RETURNING id, text
"""


def _connect(case, synchronous):
    file = Path(case.env["WAKEQ_STORAGE"], "bare.db")
    connection = sqlite3.connect(file, check_same_thread=False)
    connection.executescript(
        f"""PRAGMA journal_mode = WAL;
        PRAGMA synchronous = {synchronous};
        CREATE TABLE IF NOT EXISTS messages (id INTEGER PRIMARY KEY, visible REAL, text TEXT);"""
    )
    return connection


@contextlib.asynccontextmanager
async def publisher(case, *, calls="blocking"):
    connection = _connect(case, "FULL")

    def put(item):
        with connection:
            connection.execute(_PUT, [item.model_dump_json()])

    async def in_bulk(items):
        with connection:
            connection.executemany(_PUT, ([item.model_dump_json()] for item in items))

    def waiting():
        return connection.execute("SELECT count(*) FROM messages").fetchone()[0]

    yield Sender(case, from_one_thread(put) if calls == "blocking" else in_bulk, waiting)


@contextlib.asynccontextmanager
async def worker(case):
    connection, handle = _connect(case, "NORMAL"), case.ledger.handler()

    def lease():
        with connection:
            return connection.execute(_LEASE, {"now": time.time()}).fetchall()

    def drain():
        while rows := lease():
            for _, text in rows:
                contextvars.copy_context().run(handle, Item.model_validate_json(text))
            with connection:
                connection.executemany("DELETE FROM messages WHERE id = ?", ([n] for n, _ in rows))

    yield SimpleNamespace(go=threading.Thread(target=drain).start)
