"""The publishers and listeners of a chaos run, with a queue for each kind of handler."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import random
import threading
import time
from collections import Counter

from pydantic import BaseModel

import listener.jobs
import pubsub.connection
import pubsub.jobs.publisher
from listener import Delivery, Listener, Retry
from pubsub import Publisher, PublishError, Queue
from pubsub.jobs.state import JobStatus
from pubsub.limits import Limit
from pubsub.timers import Timers
from tests.chaos.checks import Run
from tests.support.processes import attend, record

TIMEOUT = 1
PERMITS = 3


class Item(BaseModel):
    name: str
    account: int
    seconds: float = 0
    fails_once: bool = False
    retry_after: int | None = None
    padding: str = ""


blocking = Queue("blocking", Item, shards=3)
awaiting = Queue("awaiting", Item)
batched = Queue("batched", Item)
serial = Queue("serial", Item)
timed = Queue("timed", Item)
loads = Queue("loads", Item, shards=2)
singles = Queue("singles", Item, result=str)
limited = Queue("limited", Item)
keyed = Queue("keyed", Item, key=lambda item: str(item.account))
rare = Queue("rare", Item)
ended = Queue("ended", JobStatus)

BUSY_QUEUES = [blocking, awaiting, batched, serial, timed, loads, singles, limited, keyed]
# Triggers for a busy queue would hide a lost one, so the last queue is seldom used.
QUEUES = dict.fromkeys(BUSY_QUEUES, 4) | {singles: 2, limited: 2, keyed: 2, rare: 1}
_LARGEST_CALLS = {singles: 1, limited: 30, keyed: 50}


def _shorten_waits(longest_wait_in_queue):
    """Shorten the 60 s past which a wait becomes a timer, and record each timer that fires.

    The load of a publisher that has gone quiet is given up after about as long.
    """
    pubsub.connection.LONGEST_WAIT_IN_QUEUE = longest_wait_in_queue
    listener.jobs.LONGEST_WAIT_IN_QUEUE = longest_wait_in_queue
    pubsub.jobs.publisher.ABANDONED_AFTER = longest_wait_in_queue + 1
    pubsub.jobs.publisher._RENEW_EVERY = 1
    message_of = Timers.message_of

    async def recorded(timers, timer):
        record("fired", timer.id)
        return await message_of(timers, timer)

    Timers.message_of = recorded


def listen(lease, longest_wait_in_queue):
    _shorten_waits(longest_wait_in_queue)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    app, accounts = Listener(max_idle=0.2), _RunningAccounts()
    options = {"lease": lease, "concurrency": 8, "retry_delay": 1}

    def handle(item: Item, delivery: Delivery):
        if item.seconds:
            time.sleep(item.seconds)
        _finish([item], [delivery])

    app.on(blocking, **options)(handle)
    app.on(rare, **options)(handle)
    app.on(loads, **options)(handle)

    @app.on(singles, **options)
    def give_result(item: Item, delivery: Delivery):
        handle(item, delivery)
        return item.name

    @app.on(ended, **options)
    def note_end(status: JobStatus, delivery: Delivery):
        record("then", [delivery.id, dataclasses.asdict(status)])

    @app.on(limited, limit=Limit(concurrency=PERMITS), **options)
    def handle_with_permit(item: Item, delivery: Delivery):
        _run_on_record(item, delivery, 0.02, lease)

    @app.on(keyed, **options)
    def handle_in_order(item: Item, delivery: Delivery):
        _run_on_record(item, delivery, 0.002, lease)

    @app.on(awaiting, **options)
    async def handle_async(item: Item, delivery: Delivery):
        await asyncio.sleep(item.seconds)
        _finish([item], [delivery])

    @app.on_batch(batched, size=50, **options)
    def handle_batch(items: list[Item], deliveries: list[Delivery]):
        time.sleep(max(item.seconds for item in items))
        _finish(items, deliveries)

    @app.on(serial, serial_by=lambda item: item.account, **options)
    def handle_in_turn(item: Item, delivery: Delivery):
        with accounts.running(item):
            time.sleep(item.seconds)  # Even a sleep of zero lets another thread in.
            _finish([item], [delivery])

    @app.on(timed, timeout=TIMEOUT, **options)
    def handle_in_time(item: Item, delivery: Delivery):
        if item.seconds and delivery.attempt == 1:
            time.sleep(item.seconds)
            if item.seconds > TIMEOUT:
                # To record it now would hide the loss of its retry.
                raise Retry("too late")
        _finish([item], [delivery])

    attend(app)
    app.run()


def _finish(items, deliveries):
    for item, delivery in zip(items, deliveries, strict=True):
        if item.fails_once and delivery.attempt == 1:
            raise Retry("as planned", after=item.retry_after)
    for item in items:
        record("handled", item.name)


def _run_on_record(item, delivery, seconds, lease):
    """All processes of a machine share the monotonic clock, so their runs can be compared."""
    began = time.monotonic()
    time.sleep(seconds)
    fails = item.fails_once and delivery.attempt == 1
    record("ran", Run(item.name, item.account, os.getpid(), lease, began, time.monotonic(), fails))
    _finish([item], [delivery])


class _RunningAccounts:
    """Records an overlap when this process runs two items of one account at once."""

    def __init__(self):
        self._counts, self._lock = Counter(), threading.Lock()

    @contextlib.contextmanager
    def running(self, item):
        with self._lock:
            if self._counts[item.account]:
                record("overlap", item.name)
            self._counts[item.account] += 1
        try:
            yield
        finally:
            with self._lock:
                self._counts[item.account] -= 1


def publish(seed, delays, largest_call, longest_wait_in_queue):
    """Records an item as acknowledged only after its call has returned."""
    _shorten_waits(longest_wait_in_queue)
    rng, parent, numbers = random.Random(seed), os.getppid(), itertools.count()

    def call(queue, size, delay=0):
        size = min(size, _LARGEST_CALLS.get(queue, size))
        items = [_item(f"{queue.name}/{seed}-{next(numbers)}", rng, delays) for _ in range(size)]
        names, began = [item.name for item in items], time.monotonic()
        try:
            if queue is loads:
                record("submitting", names)
                options = {"then": ended, "delay": delay, "pack": size > 3}
                source = _stalling(items) if rng.random() < 0.3 else items
                publisher.submit_many(queue, source, id=names[0], **options)
            elif queue is singles:
                publisher.submit(queue, items[0], id=names[0], delay=delay)
            elif size == 1:
                publisher.publish(queue, items[0], delay=delay)
            else:
                publisher.publish_many(queue, items, delay=delay, pack=size > 3)
        except PublishError:
            record("refused", size)
        else:
            if queue is keyed and not delay:  # A delayed item takes its place when it is due.
                record("ordered", [began, time.monotonic(), [(i.name, i.account) for i in items]])
            record("acknowledged", names)

    with Publisher() as publisher:
        record("ready")
        # Chance alone would leave some kinds of handler, or timers, out of a short run.
        for queue in BUSY_QUEUES:
            call(queue, 50, max(delays) if queue is awaiting else 0)
        while os.getppid() == parent:
            (queue,) = rng.choices(list(QUEUES), list(QUEUES.values()))
            call(queue, rng.choice([1, 1, 3, 50, largest_call]), rng.choice([0] * 8 + delays))
            time.sleep(rng.expovariate(8))


def _stalling(items):
    """Without a stall, a kill would seldom find a load half stored."""
    yield from items[: len(items) // 2]
    time.sleep(0.4)
    yield from items[len(items) // 2 :]


def _item(name, rng, delays):
    return Item(
        name=name,
        account=rng.randrange(16),
        seconds=rng.uniform(0, 1.5) if rng.random() < 0.002 else 0,
        fails_once=rng.random() < 0.001,
        retry_after=rng.choice([None, max(delays)]),
        padding=rng.randbytes(100_000).hex() if rng.random() < 0.0002 else "",  # Needs a blob.
    )
