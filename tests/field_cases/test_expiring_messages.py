"""Another producer's message may expire, so it is never held or hidden past that."""

import asyncio
import contextlib
import math

import pytest
from azure.storage.queue import QueueClient

from listener import Defer, Delivery, Listener, Retry
from pubsub import AsyncAdmin, Queue
from pubsub.errors import LeaseLost
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers import Unavailable

formats = pytest.mark.parametrize("format", ["wakeq", "json"])


async def put_expiring(world, seconds):
    """Fails the listener if it renews or hides the message past its expiry."""
    await world.store.create("jobs")
    original, expires_at = await world.store.put("jobs", "7"), now() + seconds

    async def tap(operation, args, call):
        if operation == "update" and args[1] == original:
            assert now() + args[3] < expires_at
        answer = await call()
        if operation != "lease":
            return answer
        left = math.floor(expires_at - now())
        return [one._replace(expires_in=left) if one.id == original else one for one in answer]

    world.tap = tap
    return original


@formats
@pytest.mark.parametrize("seconds", [4, 500])
@virtual
async def test_a_long_run_carries_on_with_a_lasting_copy(world, format, seconds):
    app, jobs, runs = world.listener(), Queue("jobs", int, format=format), []

    @app.on(jobs)
    async def handle(item, delivery: Delivery):
        runs.append(delivery.id)
        await asyncio.sleep(1000)

    original = await put_expiring(world, seconds)
    world.serve(app)
    await asyncio.sleep(seconds)
    assert [request[2] for request in world.made("delete")] == [original]
    [(_, _, text, _)] = world.made("put_leased")
    assert text == "7" if format == "json" else original in text
    await world.asleep(app, timeout=1100)
    assert runs == [original]
    assert app[jobs].query_state().lost_leases == 0


@formats
@pytest.mark.parametrize("error", [Retry(after=2000), Defer(2000)], ids=["retry", "deferral"])
@pytest.mark.parametrize("records", [True, False])
@virtual
async def test_what_is_put_back_is_a_lasting_copy(world, format, error, records):
    app, jobs, runs = world.listener(records=records), Queue("jobs", int, format=format), []

    @app.on(jobs)
    async def handle(item):
        runs.append(item)
        if len(runs) == 1:
            raise error

    await put_expiring(world, 1000)
    world.serve(app)
    await asyncio.sleep(2100)
    assert runs == [7, 7]
    [(_, _, text, delay)] = world.made("put")
    assert (text == "7", delay) == (format == "json", 0 if records else 2000)


@virtual
async def test_a_bare_copy_starts_its_attempts_again_only_once(world):
    app, jobs, runs = world.listener(), Queue("jobs", int, format="json"), []
    app.on(jobs, max_attempts=3)(lambda item: runs.append(item) or 1 / 0)
    await put_expiring(world, 1000)
    await world.start(app)
    assert (len(runs), len(await world.admin.dead_letters(jobs))) == (4, 1)


@pytest.mark.parametrize("fault", ["put_leased", "update"])
@virtual
async def test_a_storage_fault_round_the_copy_neither_loses_nor_repeats_the_item(world, fault):
    app, runs, ends = world.listener(), [], now() + 25

    @app.on(Queue("jobs", int))
    async def handle(item):
        runs.append(item)
        await asyncio.sleep(200)

    await put_expiring(world, 100)
    expiring = world.tap

    async def tap(operation, args, call):
        if operation == fault and now() < ends:
            if fault == "update":
                with contextlib.suppress(LeaseLost):
                    await call()
            raise Unavailable("reset")
        return await expiring(operation, args, call)

    world.tap = tap
    await world.start(app)
    assert runs == [7]


@formats
async def test_a_message_on_azurite_is_retried_after_it_would_have_expired(
    azurite, queue_name, format
):
    settings = {"storage": azurite.connection_string, "bus": "none"}
    app, queue, runs = Listener(**settings), Queue(queue_name, int, format=format), []

    @app.on(queue)
    async def handle(item):
        runs.append(item)
        if len(runs) == 1:
            raise Retry(after=5)

    with QueueClient.from_connection_string(
        azurite.connection_string, queue_name, api_version="2021-02-12"
    ) as producer:
        producer.create_queue()
        serving = asyncio.create_task(app.serve())
        await until(lambda: app[queue].query_state().requests > 2)
        producer.send_message("7", time_to_live=4)
    try:
        await until(lambda: app[queue].query_state().handled)
    finally:
        app.stop()
        await serving
    assert runs == [7, 7]
    async with AsyncAdmin(**settings) as admin:
        assert (await admin.depth(queue)).messages == 0


@formats
@virtual
async def test_a_retry_is_stored_even_if_storage_is_down_until_after_the_expiry(world, format):
    app, runs, ends = world.listener(), [], now() + 200

    @app.on(Queue("jobs", int, format=format))
    async def handle(item):
        runs.append(item)
        if len(runs) == 1:
            await world.store.clear("jobs")  # It expires.
            raise Retry

    await put_expiring(world, 30)
    expiring = world.tap

    async def tap(operation, args, call):
        if operation.startswith("put") and now() < ends:
            raise Unavailable("503")
        return await expiring(operation, args, call)

    world.tap = tap
    await world.start(app)
    assert runs == [7, 7]
