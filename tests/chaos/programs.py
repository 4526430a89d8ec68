"""The publishers and listeners of a chaos run, with a queue for each kind of handler."""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import threading
import time
from collections import Counter

from pydantic import BaseModel

import pubsub.connection
from listener import Delivery, Listener, Retry
from pubsub import Publisher, PublishError, Queue
from pubsub.timers import Timers
from tests.support.processes import attend, record

TIMEOUT = 1


class Job(BaseModel):
    key: str
    account: int
    seconds: float = 0
    fails_once: bool = False
    retry_after: int | None = None
    padding: str = ""


blocking = Queue("blocking", Job, shards=3)
awaiting = Queue("awaiting", Job)
batched = Queue("batched", Job)
serial = Queue("serial", Job)
timed = Queue("timed", Job)
rare = Queue("rare", Job)

BUSY_QUEUES = [blocking, awaiting, batched, serial, timed]
# Triggers for a busy queue would hide a lost one, so the last queue is seldom used.
QUEUES = dict.fromkeys(BUSY_QUEUES, 4) | {rare: 1}


def _use_timers(longest_wait_in_queue):
    """Shorten the 60 s past which a wait becomes a timer, and record each timer that fires."""
    pubsub.connection.LONGEST_WAIT_IN_QUEUE = longest_wait_in_queue
    message_of = Timers.message_of

    async def recorded(timers, timer):
        record("fired", timer.id)
        return await message_of(timers, timer)

    Timers.message_of = recorded


def listen(lease, longest_wait_in_queue):
    _use_timers(longest_wait_in_queue)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    app, accounts = Listener(max_idle=0.2), _RunningAccounts()
    options = {"lease": lease, "concurrency": 8, "retry_delay": 1}

    def handle(job: Job, delivery: Delivery):
        if job.seconds:
            time.sleep(job.seconds)
        _finish([job], [delivery])

    app.on(blocking, **options)(handle)
    app.on(rare, **options)(handle)

    @app.on(awaiting, **options)
    async def handle_async(job: Job, delivery: Delivery):
        await asyncio.sleep(job.seconds)
        _finish([job], [delivery])

    @app.on_batch(batched, size=50, **options)
    def handle_batch(jobs: list[Job], deliveries: list[Delivery]):
        time.sleep(max(job.seconds for job in jobs))
        _finish(jobs, deliveries)

    @app.on(serial, serial_by=lambda job: job.account, **options)
    def handle_in_turn(job: Job, delivery: Delivery):
        with accounts.running(job):
            time.sleep(job.seconds)  # Even a sleep of zero lets another thread in.
            _finish([job], [delivery])

    @app.on(timed, timeout=TIMEOUT, **options)
    def handle_in_time(job: Job, delivery: Delivery):
        if job.seconds and delivery.attempt == 1:
            time.sleep(job.seconds)
            if job.seconds > TIMEOUT:
                # To record it now would hide the loss of its retry.
                raise Retry("too late")
        _finish([job], [delivery])

    attend(app)
    app.run()


def _finish(jobs, deliveries):
    for job, delivery in zip(jobs, deliveries, strict=True):
        if job.fails_once and delivery.attempt == 1:
            raise Retry("as planned", after=job.retry_after)
    for job in jobs:
        record("handled", job.key)


class _RunningAccounts:
    """Records an overlap when this process runs two items of one account at once."""

    def __init__(self):
        self._counts, self._lock = Counter(), threading.Lock()

    @contextlib.contextmanager
    def running(self, job):
        with self._lock:
            if self._counts[job.account]:
                record("overlap", job.key)
            self._counts[job.account] += 1
        try:
            yield
        finally:
            with self._lock:
                self._counts[job.account] -= 1


def publish(seed, delays, largest_call, longest_wait_in_queue):
    """Records an item as acknowledged only after its call has returned."""
    _use_timers(longest_wait_in_queue)
    rng, parent, numbers = random.Random(seed), os.getppid(), itertools.count()

    def call(queue, size, delay=0):
        jobs = [_job(f"{queue.name}/{seed}-{next(numbers)}", rng, delays) for _ in range(size)]
        try:
            if size == 1:
                publisher.publish(queue, jobs[0], delay=delay)
            else:
                publisher.publish_many(queue, jobs, delay=delay, pack=size > 3)
        except PublishError:
            record("refused", size)
        else:
            record("acknowledged", [job.key for job in jobs])

    with Publisher() as publisher:
        record("ready")
        # Chance alone would leave some kinds of handler, or timers, out of a short run.
        for queue in BUSY_QUEUES:
            call(queue, 50, max(delays) if queue is awaiting else 0)
        while os.getppid() == parent:
            (queue,) = rng.choices(list(QUEUES), list(QUEUES.values()))
            call(queue, rng.choice([1, 1, 3, 50, largest_call]), rng.choice([0] * 8 + delays))
            time.sleep(rng.expovariate(8))


def _job(key, rng, delays):
    return Job(
        key=key,
        account=rng.randrange(16),
        seconds=rng.uniform(0, 1.5) if rng.random() < 0.002 else 0,
        fails_once=rng.random() < 0.001,
        retry_after=rng.choice([None, max(delays)]),
        padding=rng.randbytes(100_000).hex() if rng.random() < 0.0002 else "",  # Needs a blob.
    )
