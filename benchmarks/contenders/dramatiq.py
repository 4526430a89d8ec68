"""Dramatiq on dramatiq-azure's broker."""

import contextlib
import logging
import os
from types import SimpleNamespace

from benchmarks.contenders import Sender, from_threads
from benchmarks.items import Item

THREADS = 16


def _actor(case):
    # Read on import. Without it, the broker turns to a real Azure host and its credentials.
    os.environ["AZURE_STORAGE_CONNECTION_STR"] = case.env["WAKEQ_STORAGE"]
    import dramatiq
    from dramatiq_azure import asq

    if case.env["WAKEQ_STORAGE"] != asq.CONN_STR:
        raise RuntimeError("dramatiq-azure was imported before it could be pointed at Azurite")
    asq.logger.setLevel(logging.ERROR)
    handle = case.ledger.handler()
    return dramatiq.actor(
        lambda fields: handle(Item.model_validate(fields)),
        actor_name="handle",
        queue_name=case.name,
        broker=asq.ASQBroker(middleware=[]),
    )


@contextlib.asynccontextmanager
async def publisher(case):
    actor = _actor(case)
    yield Sender(case, from_threads(THREADS, lambda item: actor.send(item.model_dump(mode="json"))))


@contextlib.asynccontextmanager
async def worker(case, *, tuned=True):
    """The long timeout that suits a drain also lets polls back off to half a minute."""
    if tuned:
        os.environ["dramatiq_queue_prefetch"] = "32"  # noqa: SIM112
    broker = _actor(case).broker
    from dramatiq import Worker

    worker = Worker(broker, worker_threads=8, worker_timeout=30_000 if tuned else 1000)
    yield SimpleNamespace(go=worker.start)
