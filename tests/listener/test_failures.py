"""Retries, dead letters, timeouts and leases, on virtual time."""

import asyncio
import base64
import itertools
import sys
import threading
from collections import Counter

import pytest
from pydantic import BaseModel

from listener import Delivery, Reject, Retry
from pubsub import Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers import Unavailable

jobs = Queue("jobs", int)


@virtual
async def test_only_the_failed_item_of_a_pack_is_retried_with_growing_delays(world):
    app, runs, tries = world.listener(), Counter(), []

    @app.on(jobs, retry_delay=8, max_attempts=4, lease=5)
    async def handle(item, delivery: Delivery):
        runs[item] += 1
        if item == 500:
            tries.append((now(), delivery))
            raise ValueError("no such account")

    await world.start(app)
    await world.publisher.publish_many(jobs, range(1000))
    await world.asleep(app)
    assert runs == Counter(range(1000)) + Counter({500: 3})
    assert [delivery.attempt for _, delivery in tries] == [1, 2, 3, 4]
    assert len({(delivery.id, delivery.enqueued_at) for _, delivery in tries}) == 1
    for ((a, _), (b, _)), wait in zip(itertools.pairwise(tries), (8, 16, 32), strict=True):
        assert 0.75 * wait <= b - a <= wait + 1
    [letter] = await world.admin.dead_letters(jobs)
    assert (letter.id, letter.body, letter.attempts) == (tries[0][1].id, b"500", 4)
    assert letter.reason == "ValueError: no such account"


@virtual
async def test_retry_chooses_its_delay_and_reject_is_final(world):
    app, times, mourned = world.listener(), [], []
    app.on_dead_letter(mourned.append)

    @app.on(jobs)
    async def handle(item):
        times.append(now())
        raise Retry(after=100) if len(times) == 1 else Reject("closed account")

    await world.start(app)
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(200)
    assert len(times) == 2
    assert 100 <= times[1] - times[0] <= 101
    assert [(letter.reason, letter.attempts) for letter in mourned] == [
        ("Reject: closed account", 2)
    ]


@virtual
async def test_a_redriven_item_keeps_its_id_and_starts_afresh(world):
    app, deliveries = world.listener(), []

    @app.on(jobs)
    async def handle(item, delivery: Delivery):
        deliveries.append((delivery.id, delivery.attempt))
        if len(deliveries) == 1:
            raise Reject

    await world.start(app)
    item_id = await world.publisher.publish(jobs, 1)
    await world.asleep(app)
    assert await world.admin.redrive(jobs) == 1
    await world.asleep(app)
    assert deliveries == [(item_id, 1)] * 2


@virtual
async def test_a_failing_dead_letter_hook_stops_nothing(world):
    app, mourned = world.listener(), []
    app.on_dead_letter(lambda letter: 1 / 0)
    app.on_dead_letter(mourned.append)
    app.on(jobs, max_attempts=1)(lambda item: 1 / 0)
    await world.start(app)
    await world.publisher.publish(jobs, 1)
    await world.asleep(app)
    assert len(mourned) == len(await world.admin.dead_letters(jobs)) == 1


@virtual
async def test_invalid_and_unreadable_messages_die_at_once_and_whole(world):
    app, seen = world.listener(), []
    app.on(jobs)(seen.append)
    await world.start(app)
    await world.store.put("jobs", "<not json>")
    await world.publisher.publish_many(Queue("jobs"), [1, "secret text", 3])
    await world.asleep(app)
    assert sorted(seen) == [1, 3]
    letters = await world.admin.dead_letters(jobs)
    assert {(x.body, x.attempts) for x in letters} == {(b"<not json>", 0), (b'"secret text"', 0)}
    assert not any("secret" in letter.reason for letter in letters)


@virtual
async def test_a_newer_format_is_left_intact_and_reported_once(world, caplog):
    app, seen = world.listener(), []
    app.on(jobs, lease=5)(seen.append)
    await world.start(app)
    await world.store.put("jobs", "wakeq:99:something")
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(600)
    assert seen == [1]
    assert app[jobs].query_state().active_workers == 0
    assert not world.made("update")
    assert await world.store.count("jobs") == 1
    assert caplog.text.count("needs a later wakeq") == 1


@virtual
async def test_a_bare_queue_is_retried_without_being_rewritten(world):
    bare = Queue("bare", int, format="base64")
    app, attempts = world.listener(), []

    @app.on(bare, max_attempts=3)
    async def handle(item, delivery: Delivery):
        attempts.append((delivery.id, delivery.attempt))
        raise Retry

    await world.start(app)
    item_id = await world.publisher.publish(bare, 12)
    await world.asleep(app)
    assert world.made("put")[0][2] == base64.b64encode(b"12").decode()
    assert attempts == [(item_id, n) for n in (1, 2, 3)]
    assert {request[-1] for request in world.made("update")} == {None}
    assert [letter.body for letter in await world.admin.dead_letters(bare)] == [b"12"]


@virtual
async def test_a_foreign_message_gets_the_queues_own_id(world):
    class Order(BaseModel):
        number: str

    orders = Queue("orders", Order, id=lambda order: order.number)
    app, ids = world.listener(), []

    @app.on(orders)
    async def handle(order, delivery: Delivery):
        ids.append(delivery.id)

    await world.start(app)
    await world.store.put("orders", '{"number": "A-1"}')
    await world.publisher.notify(orders)
    await world.asleep(app)
    assert ids == ["A-1"]


async def exits(item):
    sys.exit(1)


async def cancels(item):
    raise asyncio.CancelledError


def exits_on_a_thread(item):
    sys.exit(1)


def stops_iterating(item):
    raise StopIteration


@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.parametrize("handler", [exits, cancels, exits_on_a_thread, stops_iterating])
@virtual
async def test_unruly_exceptions_fail_only_their_item(world, handler, timeout):
    app = world.listener()
    app.on(jobs, max_attempts=2, timeout=timeout)(handler)
    await world.start(app)
    await world.publisher.publish(jobs, 1)
    await world.asleep(app)
    assert [letter.attempts for letter in await world.admin.dead_letters(jobs)] == [2]


@virtual
async def test_an_async_handler_is_cancelled_at_its_timeout(world):
    app, lasted = world.listener(), []

    @app.on(jobs, timeout=45, max_attempts=1)
    async def hang(item):
        began = now()
        try:
            await asyncio.sleep(3600)
        finally:
            lasted.append(now() - began)

    await world.start(app)
    await world.publisher.publish(jobs, 1)
    await world.asleep(app)
    assert lasted == [pytest.approx(45)]
    assert "timeout of 45 s" in (await world.admin.dead_letters(jobs))[0].reason


@virtual
async def test_a_def_handler_past_its_timeout_frees_its_slot(world):
    app, release, seen = world.listener(), threading.Event(), []

    @app.on(jobs, timeout=0.3, max_attempts=1, concurrency=1)
    def hang(item):
        if item == 0:
            release.wait(60)
        seen.append(item)

    await world.start(app)
    await world.publisher.publish_many(jobs, [0, 1])
    await until(lambda: seen == [1])
    release.set()
    await world.asleep(app)
    assert [letter.body for letter in await world.admin.dead_letters(jobs)] == [b"0"]


@virtual
async def test_a_lost_lease_is_reported_and_its_unstarted_items_are_dropped(world, caplog):
    app, runs = world.listener(), Counter()

    @app.on(jobs, lease=5, concurrency=1, serial_by=lambda item: 0)
    async def handle(item):
        runs[item] += 1
        await asyncio.sleep(20)

    await world.start(app)
    await world.publisher.publish_many(jobs, range(3))
    await asyncio.sleep(1)
    await world.store.clear("jobs")
    await asyncio.sleep(100)
    await world.asleep(app)
    assert runs == {0: 1}
    assert app[jobs].query_state().lost_leases == 1
    assert "Lost the lease" in caplog.text


@virtual
async def test_failed_renewals_are_retried_inside_the_lease(world):
    apps, runs, failures = [world.listener(), world.listener()], [], itertools.cycle([1, 1, 1, 0])

    async def handle(item):
        runs.append(item)
        await asyncio.sleep(60)

    async def tap(operation, args, call):
        if operation in ("update", "delete") and next(failures):
            raise Unavailable("503")
        return await call()

    for app in apps:
        app.on(jobs, lease=3)(handle)
    await world.start(*apps)
    world.tap = tap
    await world.publisher.publish(jobs, 1)
    await world.asleep(*apps)
    assert runs == [1]


@virtual
async def test_an_item_stays_put_while_its_dead_letter_cannot_be_stored(world):
    app, ends = world.listener(), now() + 200

    async def tap(operation, args, call):
        if args[0] == "jobs-poison" and now() < ends:
            raise Unavailable("500")
        return await call()

    @app.on(jobs)
    async def handle(item):
        raise Reject

    await world.start(app)
    world.tap = tap
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(150)
    assert await world.store.count("jobs") == 1
    await world.asleep(app)
    assert [letter.body for letter in await world.admin.dead_letters(jobs)] == [b"1"]


@virtual
async def test_a_message_whose_blob_is_gone_is_a_dead_letter(world):
    big = Queue("big", str)
    await world.publisher.publish(big, "x" * 2_000_000)
    async for blob in world.blobs.scan("big"):
        await world.blobs.delete(blob.name)
    app, seen = world.listener(), []
    app.on(big)(seen.append)
    await world.start(app)
    assert seen == []
    assert "blob is gone" in (await world.admin.dead_letters(big))[0].reason
