"""Listeners and publishers on storage that throttles them, on virtual time."""

import asyncio
import random
from collections import Counter

import pytest

from pubsub import PublishError, Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers.errors import Throttled

numbers = Queue("numbers", int)
LATENCY = 0.01


def throttle(world, accepts):
    """Storage refuses each request for which `accepts()` is false. Gives the counts of both."""
    counts = Counter()

    async def tap(operation, args, call):
        await asyncio.sleep(LATENCY)
        counts["all"] += 1
        if not accepts():
            counts["refused"] += 1
            raise Throttled("busy")
        return await call()

    world.tap = tap
    return counts


def fifty_in_each_second():
    used = Counter()

    def accepts():
        used[int(now())] += 1
        return used[int(now())] <= 50

    return accepts


def fifty_a_second_from_a_bucket():
    tokens, filled_at = 10, now()

    def accepts():
        nonlocal tokens, filled_at
        tokens, filled_at = min(10, tokens + 50 * (now() - filled_at)), now()
        if tokens < 1:
            return False
        tokens -= 1
        return True

    return accepts


async def run_items(world, items, seconds_for, listeners=1, concurrency=100):
    """Handle this many messages, and check that each ran once and that no lease was lost."""
    runs, apps = [], [world.listener() for _ in range(listeners)]

    async def handle(n):
        await asyncio.sleep(seconds_for(n))
        runs.append(n)

    for app in apps:
        app.on(numbers, concurrency=concurrency)(handle)
        world.serve(app)
    await until(lambda: len(runs) >= items, 600)
    took = now()
    await world.asleep(*apps)
    assert sorted(runs) == list(range(items))
    assert [app.queues[0].query_state().lost_leases for app in apps] == [0] * listeners
    return took


@pytest.mark.parametrize("limit", [fifty_in_each_second, fifty_a_second_from_a_bucket])
@pytest.mark.parametrize("listeners", [1, 4])
@pytest.mark.parametrize("slow_items", [0, 80])
@virtual
async def test_at_fifty_requests_a_second_few_are_refused_and_no_lease_is_lost(
    world, limit, listeners, slow_items
):
    items = 1000 * min(listeners, 2)
    await world.publisher.publish_many(numbers, range(items), pack=False)
    counts = throttle(world, limit())
    took = await run_items(world, items, lambda n: 40 if n < slow_items else 0.01, listeners)
    assert counts["refused"] < 0.2 * counts["all"]
    assert took < 45 + items / 50


@virtual
async def test_leases_are_kept_when_slowing_down_does_not_stop_the_refusals(world):
    await world.publisher.publish_many(numbers, range(200), pack=False)
    chance = random.Random(0)
    throttle(world, lambda: now() < 5 or chance.random() > 0.3)
    await run_items(world, 200, lambda n: 100, concurrency=200)


@virtual
async def test_renewals_go_before_the_puts_of_a_publisher_on_the_same_connection(world):
    app, loaded = world.listener(), []

    @app.on(numbers, concurrency=20, lease=5)
    async def load(n):
        loaded.append(await app.async_publisher.publish_many(numbers, [n] * 80, **later))

    later = {"pack": False, "delay": 3600}
    await world.publisher.publish_many(numbers, range(8), pack=False)
    counts = throttle(world, fifty_in_each_second())
    world.serve(app)
    await until(lambda: len(loaded) == 8, 600)
    assert app.queues[0].query_state().lost_leases == 0
    assert counts["refused"] < 0.25 * counts["all"]


async def seconds_to_publish(world, queue):
    began = now()
    await world.publisher.publish_many(queue, range(500), pack=False)
    return now() - began


@virtual
async def test_other_queues_keep_full_speed_and_the_throttled_one_returns_to_it(world):
    refusing, other = [], Queue("other", int)
    throttle(world, lambda: not refusing)
    for queue in (numbers, other):
        await world.publisher.publish(queue, 0)
    usual = await seconds_to_publish(world, numbers)

    refusing.append(True)
    began = now()
    with pytest.raises(PublishError, match=r"busy|throttling"):
        await seconds_to_publish(world, numbers)
    assert now() - began < 45
    refusing.clear()
    assert await seconds_to_publish(world, other) == pytest.approx(usual)
    assert usual < await seconds_to_publish(world, numbers) < 12
    await asyncio.sleep(5)
    assert await seconds_to_publish(world, numbers) == pytest.approx(usual)


@virtual
async def test_a_stray_refusal_costs_next_to_nothing(world):
    counts = throttle(world, lambda: counts["all"] % 100)
    assert await seconds_to_publish(world, numbers) < 1


@virtual
async def test_a_throttled_shard_does_not_slow_the_others(world):
    queue, app = Queue("sharded", int, shards=2), world.listener()
    await world.publisher.publish_many(queue, range(2000), pack=False)

    @app.on(queue)
    async def handle(n):
        pass

    async def tap(operation, args, call):
        await asyncio.sleep(LATENCY)
        if args[0] == queue.shard_name(1) and operation == "delete" and now() < 15:
            raise Throttled("busy")
        return await call()

    world.tap = tap
    world.serve(app)
    await asyncio.sleep(5)
    began = now()
    first_shard = Queue("sharded", int)
    assert await app.async_publisher.publish_many(first_shard, range(200), pack=False) == 200
    assert now() - began < 1
