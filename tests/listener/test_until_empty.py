"""`until_empty` returns once nothing is ready or running."""

import asyncio

import pytest

from pubsub import Queue
from tests.support.virtual import now, virtual

first, second = Queue("first", int, shards=3), Queue("second", int)


@virtual
async def test_an_empty_queue_needs_no_wait(world):
    app = world.listener()
    app.on(first)(print)
    await app.serve(until_empty=True)
    assert now() < 0.5


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize("bus", [None, "none"])
@virtual
async def test_it_follows_items_between_its_queues_on_slow_storage(world, bus, records):
    async def slowly(operation, args, call):
        result = await call()
        await asyncio.sleep(0.7 if operation == "lease" else 0.01)
        return result

    app, done = world.listener(records=records, bus=bus or world.bus), []

    @app.on(first, output=second)
    async def there(item):
        await asyncio.sleep(40)
        return item

    @app.on(second, output=first)
    async def back(item):
        done.append(item)
        return item - 1 if item else None

    await world.publisher.publish(first, 5)
    world.tap = slowly
    await app.serve(until_empty=True)
    assert done == [5, 4, 3, 2, 1, 0]


@virtual
async def test_it_runs_what_is_due_and_leaves_later_work_retries_and_paused_queues(world):
    app, seen = world.listener(), []

    @app.on(first, retry_delay=30)
    async def handle(item):
        seen.append(item)
        assert item

    app.on(second)(seen.append)
    await world.admin.pause(second)
    await world.publisher.publish(second, 9)
    for item, delay in enumerate([0, 100, 1000]):
        await world.publisher.publish(first, item, delay=delay)
    await asyncio.sleep(200)
    await app.serve(until_empty=True)
    assert sorted(seen) == [0, 1]
    assert now() < 202
    assert (await world.admin.depth(first)).messages >= 1
