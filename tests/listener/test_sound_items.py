"""An item is not blamed for what happens around it."""

import asyncio
import base64
import logging
import random

import pytest

from listener import Delivery, Retry
from pubsub import Queue, QueueNotFound
from tests.support.virtual import now, virtual
from triggers import Unavailable

jobs, results = Queue("jobs", int), Queue("results", int)
bare = Queue("bare", int, format="json")


@virtual
async def test_a_bare_item_whose_reads_were_used_up_unrun_still_runs(world):
    app, seen = world.listener(), []
    app.on(bare, max_attempts=1)(seen.append)
    await world.publisher.publish(bare, 1)
    assert await world.store.lease("bare", 1, 1)
    await asyncio.sleep(2)
    await world.start(app)
    assert seen == [1]
    assert all(request[-1] is None for request in world.made("update"))


@virtual
async def test_bare_items_that_shared_crashes_are_then_read_and_run_one_at_a_time(world):
    app, held = world.listener(), []

    @app.on(bare, max_attempts=2)
    async def handle(item):
        held.append(app[bare].query_state().held)
        await asyncio.sleep(1)

    await world.publisher.publish_many(bare, range(20))
    for _ in range(2):
        assert len(await world.store.lease("bare", 32, 1)) == 20
        await asyncio.sleep(2)
    await world.start(app)
    assert held == [1] * 20


@virtual
async def test_a_bare_item_that_keeps_crashing_is_a_dead_letter_in_the_end(world):
    app, seen = world.listener(), []
    app.on(bare, max_attempts=2)(seen.append)
    await world.publisher.publish(bare, 1)
    for _ in range(5):
        assert await world.store.lease("bare", 1, 1)
        await asyncio.sleep(2)
    await world.start(app)
    assert seen == []
    assert len(await world.admin.dead_letters(bare)) == 1


async def streams(item):
    for number in range(9000):
        yield number


@virtual
async def test_an_outage_under_a_long_stream_of_outputs_costs_no_attempt(world):
    app, ends = world.listener(), now() + 50

    async def tap(operation, args, call):
        if args[0] == "results" and now() < ends:
            raise Unavailable("503")
        return await call()

    app.on(jobs, output=results, max_attempts=1)(streams)
    await world.publisher.publish(jobs, 1)
    world.tap = tap
    await world.start(app)
    assert await world.admin.dead_letters(jobs) == []
    assert await world.store.count("results") == 9


@virtual
async def test_a_missing_output_queue_stops_the_listener_under_a_long_stream_too(world):
    app = world.listener(create=False)
    app.on(jobs, output=results, max_attempts=1)(streams)
    await world.store.create("jobs-poison")
    await world.records.create()
    await world.publisher.publish(jobs, 1)
    with pytest.raises(QueueNotFound, match="results"):
        await asyncio.wait_for(app.serve(), 60)
    assert len(await world.admin.peek(jobs)) == 1


@virtual
async def test_output_ids_come_from_the_input_as_it_arrived(world):
    app, orders = world.listener(), Queue("orders", dict, id=lambda order: order["number"])
    app.on(orders, output=results)(lambda order: order.pop("number"))
    await world.publisher.publish(orders, {"number": 7})
    await world.start(app)
    assert [item.id for item in await world.admin.peek(results)] == ["7/results.0"]


class Busy(Retry):
    def __init__(self):
        pass


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize("error", [Busy(), UnprintableError(), OSError("\udcff\0😀" * 50_000)])
@virtual
async def test_an_odd_exception_makes_a_dead_letter_of_an_item_that_fills_a_message(
    world, error, monkeypatch
):
    # pytest's workers cannot report a captured log that holds a lone surrogate.
    monkeypatch.setattr(logging.getLogger("wakeq"), "propagate", False)
    app, texts = world.listener(), Queue("texts", str)
    text = base64.b64encode(random.Random(1).randbytes(45_500)).decode()

    @app.on(texts, max_attempts=2)
    async def handle(item):
        raise error

    item_id = await world.publisher.publish(texts, text)
    await world.start(app)
    [letter] = await world.admin.dead_letters(texts, [item_id])
    assert letter.body == f'"{text}"'.encode()


@virtual
async def test_messages_in_a_newer_format_are_passed_over_in_full_reads(world):
    app, seen = world.listener(), []
    app.on(jobs, concurrency=1, lease=600)(seen.append)
    await world.store.create("jobs")
    for _ in range(640):
        await world.store.put("jobs", "wakeq:99:something")
    await world.publisher.publish(jobs, 1)
    world.serve(app)
    await asyncio.sleep(5)
    assert seen == [1]
    assert len(world.made("lease")) < 100


@virtual
async def test_a_delete_whose_answer_was_lost_is_not_a_lost_lease(world):
    app = world.listener()

    async def tap(operation, args, call):
        answer = await call()
        if operation == "delete":
            raise Unavailable("reset")
        return answer

    app.on(jobs)(print)
    await world.publisher.publish(jobs, 1)
    world.tap = tap
    await world.start(app)
    assert app[jobs].query_state().lost_leases == 0


@virtual
async def test_an_item_type_named_delivery_is_not_taken_for_ours(world):
    app, seen = world.listener(), []

    def handle(item, note=None):
        seen.append(item)

    handle.__annotations__["item"] = Delivery.__name__  # A class that only type checkers see.
    app.on(jobs)(handle)
    await world.publisher.publish(jobs, 1)
    await world.start(app)
    assert seen == [1]
