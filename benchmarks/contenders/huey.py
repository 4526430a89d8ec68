"""Huey on SQLite. It deletes a task before it runs it, so it holds no lease."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

from huey import SqliteHuey

from benchmarks.contenders import FAST_POLL, Sender, from_one_thread
from benchmarks.items import Item


def _task(case):
    file = Path(case.env["WAKEQ_STORAGE"], "huey.db")
    huey, handle = SqliteHuey(filename=str(file), fsync=True, results=False), case.ledger.handler()
    return huey.task(name="handle")(lambda text: handle(Item.model_validate_json(text)))


@contextlib.asynccontextmanager
async def publisher(case):
    task = _task(case)
    publish_all = from_one_thread(lambda item: task(item.model_dump_json()))
    yield Sender(case, publish_all, task.huey.pending_count)


@contextlib.asynccontextmanager
async def worker(case):
    """One thread, as several only contend for its connection."""
    huey = _task(case).huey
    huey.storage.sql("PRAGMA synchronous = NORMAL")  # Only a publish must wait for the disk.
    consumer = huey.create_consumer(
        workers=1, periodic=False, initial_delay=FAST_POLL, max_delay=FAST_POLL
    )
    yield SimpleNamespace(go=consumer.start)
