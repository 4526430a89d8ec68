"""Dramatiq on Redis, with hiredis and no middleware."""

import contextlib
from types import SimpleNamespace

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.contenders import FAST_POLL, Sender, from_one_thread
from benchmarks.items import Item


def _actor(case):
    handle = case.ledger.handler()
    return dramatiq.actor(
        lambda text: handle(Item.model_validate_json(text)),
        actor_name="handle",
        queue_name=case.name,
        broker=RedisBroker(url=case.env["REDIS_URL"], middleware=[]),
    )


@contextlib.asynccontextmanager
async def publisher(case):
    actor = _actor(case)
    publish_all = from_one_thread(lambda item: actor.send(item.model_dump_json()))
    yield Sender(case, publish_all, lambda: actor.broker.do_qsize(case.name))


@contextlib.asynccontextmanager
async def worker(case):
    worker = dramatiq.Worker(
        _actor(case).broker, worker_threads=8, worker_timeout=round(1000 * FAST_POLL)
    )
    worker.queue_prefetch = 64
    yield SimpleNamespace(go=worker.start)
