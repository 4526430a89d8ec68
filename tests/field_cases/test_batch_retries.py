"""`Retry`, `Defer` and a timeout apply to a whole batch, which is narrowed only if they recur."""

import asyncio
import threading
from collections import defaultdict

import pytest

from listener import Defer, Delivery, Retry
from pubsub import Queue
from tests.support.virtual import World, virtual
from tests.support.waiting import until

jobs = Queue("jobs", int)


async def retry():
    raise Retry("the database is busy")


async def hang():
    await asyncio.Event().wait()


async def run_batches(world, fail, should_fail, size=500):
    """Gives the sizes of the calls on each attempt, and the items of those that succeeded."""
    app, calls, done = world.listener(), defaultdict(list), []

    @app.on_batch(jobs, size=size, timeout=1, max_attempts=5)
    async def handle(items, deliveries: list[Delivery]):
        attempt = max(delivery.attempt for delivery in deliveries)
        calls[attempt].append(len(items))
        if should_fail(items, attempt):
            await fail()
        done.extend(items)

    await world.publisher.publish_many(jobs, range(size))
    world.serve(app)
    await asyncio.sleep(1200)
    assert await world.store.count("jobs") == 0
    return calls, sorted(done)


@pytest.mark.parametrize("fail", [retry, hang])
@virtual
async def test_a_passing_fault_costs_a_batch_one_call(world, fail):
    calls, done = await run_batches(world, fail, lambda items, attempt: attempt == 1)
    assert calls == {1: [500], 2: [500]}
    assert done == list(range(500))


@pytest.mark.parametrize("fail", [retry, hang])
@virtual
async def test_a_fault_that_recurs_is_narrowed_one_level_for_each_earlier_attempt(world, fail):
    calls, done = await run_batches(world, fail, lambda items, attempt: attempt < 4, size=64)
    assert {attempt: min(calls[attempt]) for attempt in (1, 2, 3)} == {1: 64, 2: 32, 3: 16}
    assert done == list(range(64))


@pytest.mark.parametrize("fail", [retry, hang])
@virtual
async def test_an_item_that_always_fails_its_batch_ends_as_the_only_dead_letter(world, fail):
    calls, done = await run_batches(world, fail, lambda items, attempt: 123 in items)
    assert calls[1] == [500]
    assert done == [item for item in range(500) if item != 123]
    assert [letter.body for letter in await world.admin.dead_letters(jobs)] == [b"123"]


@virtual
async def test_a_deferred_batch_is_never_narrowed_and_spends_no_attempt(world):
    app, calls = world.listener(), []

    @app.on_batch(jobs, max_attempts=2)
    async def handle(items, deliveries: list[Delivery]):
        calls.append((len(items), {delivery.attempt for delivery in deliveries}))
        if len(calls) < 8:
            raise Defer(5)

    await world.publisher.publish_many(jobs, range(500))
    world.serve(app)
    await asyncio.sleep(120)
    assert calls == [(500, {1})] * 8
    assert app[jobs].query_state().handled == 500


async def test_a_def_batch_that_overruns_is_not_run_again_beside_itself():
    calls, dependency = [], threading.Event()
    async with World() as world:
        app = world.listener(shutdown_timeout=0)
        world.callback(dependency.set)

        @app.on_batch(jobs, timeout=0.05, retry_delay=600)
        def handle(items):
            calls.append(len(items))
            dependency.wait()

        await world.publisher.publish_many(jobs, range(500))
        world.serve(app)
        await until(lambda: len(calls) > 1 or (calls and app[jobs].query_state().failed == 500))
        assert calls == [500]
