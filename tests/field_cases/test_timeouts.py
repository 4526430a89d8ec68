"""Handlers that run past their timeout. These need threads, and so real time."""

import asyncio
import functools
import logging
import threading

import pytest

from pubsub import Queue
from tests.support.virtual import World
from tests.support.waiting import until

jobs = Queue("jobs", int)


@pytest.mark.parametrize("wraps", [False, True])
async def test_an_async_def_behind_a_plain_decorator_is_cancelled_at_its_timeout(wraps):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def handle(item):
        started.set()
        try:
            await asyncio.sleep(3600)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    def wrapper(item):
        return handle(item)

    async with World() as world:
        app = world.listener(shutdown_timeout=0)
        register = app.on(jobs, timeout=0.2, retry_delay=0, max_attempts=1000)
        register(functools.wraps(handle)(wrapper) if wraps else wrapper)
        await world.publisher.publish(jobs, 1)
        world.serve(app)
        # On a busy machine an attempt may be over before it starts, so there are many.
        await until(started.is_set)
        await until(cancelled.is_set, timeout=3)
        await until(lambda: app[jobs].query_state().failed)


@pytest.mark.parametrize("batch", [False, True])
async def test_intake_waits_while_too_many_threads_overrun_and_resumes_when_they_end(batch, caplog):
    concurrency, threads, done, dependency = 2, set(), set(), threading.Event()

    def handle(item):
        if dependency.is_set():
            done.update(item if batch else [item])
        else:
            threads.add(threading.get_ident())
            dependency.wait()
            raise ConnectionError

    def has_warned():
        warnings = [r for r in caplog.records if r.levelno == logging.WARNING and not r.exc_info]
        return any("thread" in r.getMessage() and "jobs" in r.getMessage() for r in warnings)

    async with World() as world:
        app = world.listener(shutdown_timeout=0)
        world.callback(dependency.set)
        on = functools.partial(app.on_batch, size=1) if batch else app.on
        on(jobs, concurrency=concurrency, timeout=0.02, retry_delay=0, max_attempts=1000)(handle)
        await world.publisher.publish_many(jobs, range(40))
        world.serve(app)
        await until(lambda: has_warned() or len(threads) > 3 * concurrency)
        await asyncio.sleep(0.2)  # Ten timeouts, in which more threads would have started.
        assert len(threads) <= 3 * concurrency
        assert app[jobs].query_state().dead_letters == 0
        dependency.set()
        await until(lambda: len(done) == 40)
