"""A key's items run in order and one at a time, whatever becomes of each."""

import asyncio
import time
from collections import Counter, defaultdict

import pytest

from listener import Defer, Delivery, Listener, Reject, Retry
from pubsub import Queue
from tests.keys.helpers import hooks, recording, rows
from tests.support.virtual import now, virtual
from tests.support.waiting import until


@virtual
async def test_three_listeners_run_each_key_in_order_and_never_twice_at_once(world):
    apps, seen, running = [world.listener() for _ in range(3)], defaultdict(list), set()
    used = set()
    for app in apps:

        @app.on(hooks, concurrency=2)
        async def handle(item, app=app):
            key, n = item
            seen[key].append(None if key in running else n)
            running.add(key)
            used.add(app)
            await asyncio.sleep(0.05 * (n % 7))
            running.discard(key)

    await world.start(*apps)
    for n in range(0, 40, 4):
        await world.publisher.publish_many(hooks, [(k, n + i) for i in range(3) for k in "abcdefg"])
        await asyncio.gather(*[world.publisher.publish(hooks, (k, n + 3)) for k in "abcdefg"])
        await asyncio.sleep(0.3)
    await world.asleep(*apps)
    assert seen == {key: list(range(40)) for key in "abcdefg"}
    assert len(used) == 3
    assert sum(app[hooks].query_state().handled for app in apps) == 280
    assert await rows(world) == []


@virtual
async def test_a_failing_item_holds_only_its_own_key_and_listeners_sleep_meanwhile(world):
    app, runs = world.listener(), []

    @app.on(hooks, retry_delay=1000)
    async def handle(item, delivery: Delivery):
        runs.append((*item, delivery.attempt))
        if item == ("a", 1) and delivery.attempt < 3:
            raise OSError("down")

    await world.start(app)
    await world.publisher.publish_many(hooks, [("a", 0), ("a", 1), ("a", 2)])
    await world.asleep(app)
    await world.publisher.publish_many(hooks, [("a", 3), ("b", 0)])
    await world.asleep(app)
    assert runs == [("a", 0, 1), ("a", 1, 1), ("b", 0, 1)]
    world.requests.clear()
    await asyncio.sleep(600)
    assert world.requests == []
    await asyncio.sleep(3000)
    assert runs[3:] == [("a", 1, 2), ("a", 1, 3), ("a", 2, 1), ("a", 3, 1)]
    assert app[hooks].query_state().failed == 2


@pytest.mark.parametrize(("error", "attempts"), [(OSError("down"), 2), (Reject("bad"), 1)])
@virtual
async def test_a_dead_letter_frees_its_key(world, error, attempts):
    app, runs = world.listener(), []

    @app.on(hooks, max_attempts=2)
    async def handle(item):
        runs.append(item[1])
        if item[1] == 1:
            raise error

    await world.start(app)
    await world.publisher.publish_many(hooks, [("a", n) for n in range(3)], headers={"x": "y"})
    await world.asleep(app)
    assert runs == [0, *[1] * attempts, 2]
    [letter] = await world.admin.dead_letters(hooks)
    assert (hooks.codec.decode(letter.body), letter.attempts) == (("a", 1), attempts)
    assert letter.headers == {"x": "y"}
    assert len(letter.history) == attempts
    assert await rows(world) == []


@virtual
async def test_a_deferral_makes_the_key_wait_at_no_cost_in_attempts(world):
    app, runs = world.listener(), []

    @app.on(hooks)
    async def handle(item, delivery: Delivery):
        runs.append((item[1], delivery.attempt, round(now() - began)))
        if len(runs) == 1:
            raise Defer(20)

    await world.start(app)
    began = now()
    await world.publisher.publish_many(hooks, [("a", 0), ("a", 1)])
    await world.asleep(app)
    assert runs == [(0, 1, 0), (0, 1, 20), (1, 1, 20)]


@pytest.mark.parametrize("concurrency", [1, 32])
@virtual
async def test_a_backlog_on_one_key_delays_another_by_a_slice_at_most(world, concurrency):
    app, started = world.listener(), {}

    @app.on(hooks, concurrency=concurrency)
    async def handle(item):
        started.setdefault(item[0], now())
        await asyncio.sleep(0.01)

    await world.start(app)
    await world.publisher.publish_many(hooks, [("big", n) for n in range(5000)])
    await asyncio.sleep(3.3)
    began = now()
    await world.publisher.publish(hooks, ("small", 0))
    await until(lambda: "small" in started)
    assert started["small"] - began < 1.1


@virtual
async def test_per_key_runs_that_many_at_once_and_a_failure_holds_nothing(world):
    app, running, peaks, done = world.listener(), Counter(), Counter(), []

    @app.on(hooks, per_key=3, retry_delay=30)
    async def handle(item, delivery: Delivery):
        running[item[0]] += 1
        peaks[item[0]] = max(peaks[item[0]], running[item[0]])
        await asyncio.sleep(0.1 + item[1] % 3 / 10)
        running[item[0]] -= 1
        if item == ("a", 1) and delivery.attempt == 1:
            raise OSError("down")
        done.append((item, delivery.attempt))

    await world.start(app)
    items = [(key, n) for key in "ab" for n in range(30)]
    await world.publisher.publish_many(hooks, items)
    await world.asleep(app)
    assert peaks == {"a": 3, "b": 3}
    assert sorted(item for item, _ in done) == items
    assert done[-1] == (("a", 1), 2)


@virtual
async def test_per_key_retries_that_come_back_together_all_run(world):
    app, done = world.listener(), []

    @app.on(hooks, per_key=4)
    async def handle(item, delivery: Delivery):
        if delivery.attempt == 1:
            raise Retry("busy", after=5)
        done.append(item)

    for n in range(4):
        await world.publisher.publish(hooks, ("a", n))
    await world.start(app)
    assert sorted(done) == [("a", n) for n in range(4)]


@virtual
async def test_any_text_is_a_key(world):
    keys = ["", " ", "a/b#?\\", "a:b", "\0\n", "ключ", "😀" * 5000, "😀" * 5001, "A", "a"]
    app, runs = recording(world)
    await world.publisher.publish_many(hooks, [(key, n) for n in range(2) for key in keys])
    assert (await world.admin.depth(hooks)).keys == len(keys)
    await world.start(app)
    assert {key: [n for k, n in runs if k == key] for key in keys} == dict.fromkeys(keys, [0, 1])  # noqa: RUF024
    assert await rows(world) == []


@virtual
async def test_a_stop_lets_go_of_the_key_and_repeats_nothing(world):
    (first, runs), (second, later) = (recording(world, seconds=0.3) for _ in range(2))
    serving = world.serve(first)
    await world.publisher.publish_many(hooks, [("a", n) for n in range(10)])
    await until(lambda: len(runs) == 2)
    first.stop()
    await serving
    began = now()
    world.serve(second)
    await until(lambda: len(runs + later) == 10)
    assert now() - began < 5
    assert runs + later == [("a", n) for n in range(10)]


@virtual
async def test_a_long_item_keeps_its_key_and_earlier_ones_are_saved_meanwhile(world):
    app, out = world.listener(), Queue("out", int)

    @app.on(hooks, lease=5, output=out)
    async def handle(item):
        await asyncio.sleep(100 * item[1])
        return item[1]

    await world.start(app)
    await world.publisher.publish_many(hooks, [("a", 0), ("a", 1)])
    await asyncio.sleep(50)
    [key] = await world.admin.busiest_keys(hooks)
    assert (key.items, key.running) == (1, True)
    assert [item.body for item in await world.admin.peek(out)] == [b"0"]
    await world.asleep(app)
    assert [item.body for item in await world.admin.peek(out)] == [b"0", b"1"]


def test_a_thread_past_its_timeout_keeps_its_key_until_it_ends(tmp_path):
    app, events = Listener(storage=str(tmp_path)), []

    @app.on(hooks, timeout=0.05, max_attempts=1)
    def handle(item):
        events.append(f"start {item[1]}")
        if item[1] == 0:
            time.sleep(0.5)
            events.append("end 0")
        else:
            app.stop()

    app.publisher.publish_many(hooks, [("a", 0), ("a", 1)])
    app.run()
    assert events == ["start 0", "end 0", "start 1"]
