"""PgQueuer on PostgreSQL, with asyncpg and uvloop."""

import asyncio
import contextlib
import os
from types import SimpleNamespace

import asyncpg
import psycopg
import uvloop
from pgqueuer.db import SyncPsycopgDriver
from pgqueuer.qm import QueueManager
from pgqueuer.queries import Queries, SyncQueries

from benchmarks.contenders import Sender, from_one_thread, from_tasks
from benchmarks.items import Item

new_event_loop = uvloop.new_event_loop

# The queue stays durable, but its log and statistics are kept out of the write-ahead log.
os.environ["PGQUEUER_DURABILITY"] = "balanced"


def _payload(item):
    return item.model_dump_json().encode()


@contextlib.asynccontextmanager
async def publisher(case, *, calls="async"):
    connection = await asyncpg.connect(case.env["POSTGRES_URL"])
    queries = Queries.from_asyncpg_connection(connection)
    await queries.install()

    async def in_bulk(items):
        payloads = list(map(_payload, items))
        await queries.enqueue(["handle"] * len(payloads), payloads, [0] * len(payloads))
        await connection.execute("ANALYZE")  # As autovacuum would, so that plans suit the backlog.

    async def waiting():
        return await connection.fetchval("SELECT count(*) FROM pgqueuer")

    if calls == "blocking":
        driver = SyncPsycopgDriver(psycopg.connect(case.env["POSTGRES_URL"], autocommit=True))
        enqueue = SyncQueries(driver).enqueue
        publish_all = from_one_thread(lambda item: enqueue("handle", _payload(item)))
    elif calls == "async":
        publish_all = from_tasks(1, lambda item: queries.enqueue("handle", _payload(item)))
    else:
        publish_all = in_bulk
    yield Sender(case, publish_all, waiting)


@contextlib.asynccontextmanager
async def worker(case, *, pooled=False):
    """A pool of connections drains faster, but takes an extra round trip for each query."""
    url = case.env["POSTGRES_URL"]
    settings = {"synchronous_commit": "off"}  # Only a publish must wait for the disk.
    if pooled:
        pool = await asyncpg.create_pool(url, server_settings=settings, min_size=4, max_size=4)
        queries = Queries.from_asyncpg_pool(pool)
    else:
        connection = await asyncpg.connect(url, server_settings=settings)
        queries = Queries.from_asyncpg_connection(connection)
    handle = case.ledger.handler()
    ready, gate, dequeue = asyncio.Event(), asyncio.Event(), queries.dequeue

    async def dequeue_when_open(**options):
        ready.set()
        await gate.wait()
        return await dequeue(**options)

    queries.dequeue = dequeue_when_open
    manager = QueueManager(queries)

    @manager.entrypoint("handle")
    async def run(job):
        handle(Item.model_validate_json(job.payload))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(manager.run(batch_size=100))
        await ready.wait()
        yield SimpleNamespace(go=gate.set)
