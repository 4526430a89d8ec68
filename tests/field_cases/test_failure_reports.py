"""Reporting a failure neither ends the listener nor keeps the failed run in memory."""

import asyncio
import functools
import gc
import logging
import weakref

import pytest

from listener import Delivery
from pubsub import Queue
from tests.support.virtual import virtual
from tests.support.waiting import wait_until

jobs = Queue("jobs", int)


def raise_on_warnings(record):
    if record.levelno >= logging.WARNING:
        raise LookupError("no request id")
    return True


@pytest.fixture(params=["logger's filter", "handler's filter", "handler"])
def broken_logging(request, monkeypatch):
    handler = logging.Handler()
    handler.emit = raise_on_warnings if request.param == "handler" else lambda record: None
    monkeypatch.setattr(logging.getLogger("wakeq"), "handlers", [handler])
    if request.param == "handler's filter":
        handler.addFilter(raise_on_warnings)
    elif request.param == "logger's filter":
        monkeypatch.setattr(logging.getLogger("wakeq.listener"), "filters", [raise_on_warnings])


@pytest.mark.usefixtures("broken_logging")
@pytest.mark.parametrize("is_async", [False, True])
@virtual
async def test_an_attempt_counts_and_the_listener_lives_when_logging_raises(world, is_async):
    app, runs, letters = world.listener(), [], []

    def handle(item, delivery: Delivery):
        runs.append((item, delivery.attempt))
        if item == 1:
            raise ValueError

    async def handle_async(item, delivery: Delivery):
        handle(item, delivery)

    app.on(jobs, max_attempts=2)(handle_async if is_async else handle)
    app.on_dead_letter(letters.append)
    serving = world.serve(app)
    for item in (1, 2):
        await world.publisher.publish(jobs, item)
        await asyncio.sleep(60)
    assert not serving.done()
    assert runs == [(1, 1), (1, 2), (2, 1)]
    assert [letter.attempts for letter in letters] == [2]


class LargeLocal:
    pass


@pytest.fixture
def only_reference_counts():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("only_reference_counts")
@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
@virtual
async def test_the_locals_of_a_failed_run_are_freed_with_no_collection(
    world, is_async, batch, timeout, monkeypatch
):
    # pytest keeps each record that it captures, and so its traceback. It attaches its handlers
    # after the fixtures have run, so they can be taken off only here.
    monkeypatch.setattr(logging.getLogger("wakeq"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("wakeq"), "handlers", [logging.NullHandler()])
    app, alive = world.listener(), weakref.WeakSet()

    def handle(item):
        local = LargeLocal()
        alive.add(local)
        raise ValueError

    async def handle_async(item):
        handle(item)

    on = functools.partial(app.on_batch, size=10) if batch else app.on
    on(jobs, max_attempts=1, timeout=timeout)(handle_async if is_async else handle)
    await world.publisher.publish_many(jobs, range(30))
    await world.start(app)
    assert app[jobs].query_state().failed == 30
    wait_until(lambda: not alive, timeout=2)  # A thread may still be returning from its last run.
