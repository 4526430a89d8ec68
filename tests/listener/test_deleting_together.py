"""On a store that can, messages that succeed together are deleted in one call."""

import asyncio

import pytest

from listener import Listener, Reject
from pubsub import Queue
from pubsub.stores.sqlite.queues import SqliteQueues
from tests.support.virtual import virtual
from tests.support.waiting import until
from triggers.errors import ConfigurationError, Unavailable

jobs = Queue("jobs", int)


@pytest.fixture
def calls(monkeypatch):
    """Lists the size of each `delete_many`. Set `before` to delay or fail the calls."""

    class Calls(list):
        async def before(self):
            pass

    calls, delete_many = Calls(), SqliteQueues.delete_many

    async def tapped(store, queue, receipts):
        calls.append(len(receipts))
        await calls.before()
        return await delete_many(store, queue, receipts)

    monkeypatch.setattr(SqliteQueues, "delete_many", tapped)
    return calls


async def drain(world, items, handler, **options):
    await world.publisher.publish_many(jobs, items, pack=False)
    app = Listener(storage=world.memory, bus=world.bus)
    app.on(jobs, **options)(handler)
    await world.start(app)
    assert await world.store.count("jobs") == 0
    return app[jobs].query_state()


@virtual
async def test_a_backlog_is_deleted_in_few_calls_that_count_as_a_request_a_message(world, calls):
    seen = []

    async def handle(n):
        seen.append(n)

    state = await drain(world, range(500), handle)
    assert sorted(seen) == list(range(500))
    assert sum(calls) == state.handled == 500 < state.requests
    assert len(calls) < 50


@virtual
async def test_a_message_that_failed_is_not_deleted_with_its_neighbours(world, calls):
    async def handle(n):
        if n == 7:
            raise Reject("no")

    state = await drain(world, range(20), handle)
    assert sum(calls) == state.handled == 19
    assert [letter.item for letter in await world.admin.dead_letters(jobs)] == [7]


@virtual
async def test_after_a_failed_call_each_message_is_deleted_by_itself(world, calls):
    seen = []

    async def fail():
        raise Unavailable("locked")

    async def handle(n):
        seen.append(n)

    calls.before = fail
    state = await drain(world, range(20), handle)
    assert sorted(seen) == list(range(20))
    assert (state.handled, state.lost_leases) == (20, 0)


@virtual
async def test_a_message_that_was_leased_again_meanwhile_is_deleted_and_not_run_again(world, calls):
    seen = []

    async def outlast_the_lease():
        await asyncio.sleep(6)

    async def handle(n):
        seen.append(n)

    calls.before = outlast_the_lease
    state = await drain(world, [1], handle, lease=1)
    assert (seen, calls, state.handled) == ([1], [1], 1)


@virtual
async def test_a_store_that_is_broken_for_good_stops_the_listener(world, calls, monkeypatch):
    async def damaged(*arguments):
        raise ConfigurationError("damaged")

    calls.before = damaged
    monkeypatch.setattr(SqliteQueues, "delete", damaged)
    await world.publisher.publish(jobs, 1)
    app = Listener(storage=world.memory, bus=world.bus)
    app.on(jobs)(lambda n: None)
    serving = asyncio.create_task(app.serve())
    await until(serving.done, 5)
    with pytest.raises(ConfigurationError, match="damaged"):
        await serving
