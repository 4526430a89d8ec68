"""Celery on kombu's Azure Storage Queues transport, or on wakeq's."""

import contextlib
import threading
from types import SimpleNamespace

from celery import Celery
from celery.app.trace import setup_worker_optimizations

from benchmarks.contenders import Sender, from_threads
from benchmarks.items import Item

THREADS = 16


def _app(case, on_wakeq):
    if on_wakeq:
        return Celery(broker_transport="wakeq.celery:Transport")
    account = dict(part.split("=", 1) for part in case.env["WAKEQ_STORAGE"].split(";"))
    return Celery(broker=f"azurestoragequeues://{account['AccountKey']}@{account['QueueEndpoint']}")


def _task(case, on_wakeq):
    app = _app(case, on_wakeq)
    app.conf.update(
        task_default_queue=case.name,
        task_ignore_result=True,
        broker_pool_limit=THREADS,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=16,
    )
    app.set_default()
    handle = case.ledger.handler()

    @app.task(name="handle", lazy=False)
    def task(fields):
        handle(Item.model_validate(fields))

    return task


@contextlib.asynccontextmanager
async def publisher(case, *, on_wakeq=False):
    task = _task(case, on_wakeq)
    yield Sender(case, from_threads(THREADS, lambda item: task.delay(item.model_dump(mode="json"))))


@contextlib.asynccontextmanager
async def worker(case, *, tuned=True, on_wakeq=False):
    """Tuning changes only the number of processes: kombu polls once a second either way."""
    app, gate = _task(case, on_wakeq).app, threading.Barrier(2)
    setup_worker_optimizations(app)

    def hold_first_read(consumer):
        gate.wait()  # Ready.
        gate.wait()

    controller = app.WorkController(
        pool_cls="threads",
        concurrency=8,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
        ready_callback=hold_first_read,
    )
    threading.Thread(target=controller.start, daemon=True).start()
    gate.wait(60)
    yield SimpleNamespace(go=gate.wait)
