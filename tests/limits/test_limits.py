"""Rates and concurrency limits hold across listeners, and waiting costs little."""

import asyncio
import itertools
import math
import threading
from collections import Counter
from datetime import timedelta

import pytest

from listener import Delivery, Listener
from listener.rules.outcome import Progress
from listener.runner import Runner
from listener.testing import Harness
from pubsub import Queue
from pubsub.limits import Limit, LimitRows, Usage
from pubsub.records import RecordClient
from pubsub.settings import Settings
from pubsub.stores.base import Write
from pubsub.wire import Pack
from tests.limits.rig import HOOKS, Calls, items, limit_requests, most_within, partner, rows
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers.errors import ConfigurationError, Unavailable


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "needs a rate, a concurrency or both"),
        ({"rate": 0}, "from one a year"),
        ({"rate": math.nan}, "from one a year"),
        ({"rate": "10/s"}, "rate must be a number"),
        ({"rate": 1, "per": 0}, "per must be finite"),
        ({"concurrency": 1, "per": 60}, "give rate too"),
        ({"concurrency": 1.5}, "whole number"),
        ({"rate": 1, "by": "partner"}, "by must be a plain function"),
        ({"rate": 1, "by": asyncio.sleep}, "by must be a plain function"),
    ],
)
def test_a_bad_limit_is_refused(arguments, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Limit(**arguments)


def test_only_a_limit_is_a_limit():
    with pytest.raises(TypeError, match="limit must be a Limit"):
        Listener().on(HOOKS, limit=10)


@virtual
async def test_it_is_refused_by_name_with_records_off(world):
    app = world.listener(records=False)
    app.on(HOOKS, limit=Limit(rate=1))(print)
    with pytest.raises(ConfigurationError, match="The limit on queue 'hooks' needs records"):
        await app.serve()


@pytest.mark.parametrize("pack", [True, False])
@virtual
async def test_listeners_share_a_rate_and_use_it_in_full(world, pack):
    calls = Calls(takes=0.05)
    apps = calls.listeners(world, 4, Limit(rate=100))
    await world.start(*apps)
    for first in range(0, 1000, 250):
        await world.publisher.publish_many(HOOKS, items(250, first=first), pack=pack)
    await calls.wait(1000)
    starts = calls.starts["a"]
    assert most_within(starts, 1) <= 104
    assert starts[-1] - starts[0] < 1000 / 97
    assert len(limit_requests(world)) < 500
    assert len(calls.by_listener) > 1


@pytest.mark.parametrize(("slots", "takes"), [(32, 0.1), (32, 3), (2, 1)])
@virtual
async def test_a_concurrency_limit_is_used_in_full_and_never_exceeded(world, slots, takes):
    calls = Calls(takes)
    await world.start(*calls.listeners(world, 4, Limit(concurrency=5), concurrency=slots))
    began = now()
    await world.publisher.publish_many(HOOKS, items(200), pack=slots == 2)
    await calls.wait(200)
    assert calls.peak["a"] == 5
    assert now() - began < 200 * takes / 5 * 1.15


@virtual
async def test_listeners_take_turns_at_a_single_permit(world):
    calls = Calls(takes=0.1)
    apps = calls.listeners(world, 3, Limit(concurrency=1))
    await world.start(*apps)
    await world.publisher.publish_many(HOOKS, items(300), pack=False)
    await calls.wait(100)
    assert calls.peak["a"] == 1
    assert min(calls.by_listener[app] for app in apps) > 10


@virtual
async def test_a_waiter_does_not_poll_and_is_woken_by_a_freed_permit(world):
    calls = Calls(takes=100)
    first, second = calls.listeners(world, 2, Limit(concurrency=1), lease=600, concurrency=1)
    await world.start(first)
    await world.publisher.publish(HOOKS, "a 1")
    await world.publisher.publish(HOOKS, "a 2")
    world.serve(second)
    await asyncio.sleep(20)
    assert second[HOOKS].query_state().held == 1
    world.requests.clear()
    await asyncio.sleep(70)
    assert not limit_requests(world)
    await calls.wait(2)
    assert calls.starts["a"][1] - calls.starts["a"][0] == pytest.approx(100, abs=0.1)
    assert calls.by_listener[second] == 1


@virtual
async def test_without_a_bus_a_freed_permit_is_found_all_the_same(world):
    calls = Calls(takes=3)
    world.settings["bus"] = "none"
    for app in calls.listeners(world, 2, Limit(concurrency=1), lease=600, concurrency=1):
        world.serve(app)
    await world.publisher.publish_many(HOOKS, items(4), pack=False)
    await calls.wait(4, timeout=20)
    assert calls.peak["a"] == 1
    assert len(calls.by_listener) == 2


@pytest.mark.parametrize("limit", [{"rate": 1}, {"rate": 1, "per": 3600}, {"concurrency": 1}])
@virtual
async def test_a_busy_value_does_not_block_another(world, limit):
    calls = Calls(takes=1)
    await world.start(*calls.listeners(world, 1, Limit(**limit, by=partner)))
    await world.publisher.publish_many(HOOKS, items(10_000))
    began = now()
    await world.publisher.publish(HOOKS, "b 1")
    await until(lambda: calls.starts["b"])
    assert now() - began < 2


@pytest.mark.parametrize("limit", [{"rate": 10}, {"rate": 1, "per": 100}, {"concurrency": 2}])
@virtual
async def test_a_backlog_behind_a_limit_is_left_unread(world, limit):
    calls = Calls(takes=1)
    await world.publisher.publish_many(HOOKS, items(50_000))
    for app in calls.listeners(world, 2, Limit(**limit)):
        world.serve(app)
    await asyncio.sleep(250)
    assert calls.ended >= 3
    assert len(world.made("lease")) < 30


@pytest.mark.parametrize(("per", "pack"), [(1, 50), (1, 1), (600, 20)])
@virtual
async def test_a_values_backlog_is_deferred_about_once_and_keeps_the_rate_busy(world, per, pack):
    calls, count = Calls(), 600 if per == 1 else 100
    for first in range(0, count, pack):
        await world.publisher.publish_many(HOOKS, items(pack, first=first))
    began = now()
    for app in calls.listeners(world, 2, Limit(rate=2, per=per, by=partner), max_attempts=1):
        world.serve(app)
    await asyncio.sleep(count * per / 2 * 1.1)
    assert sorted(calls.items) == sorted(items(count)), now() - began
    assert most_within(calls.starts["a"], per * 0.99) == 2
    if per == 1:
        deferrals = [one for one in world.made("update") if one[5] and one[4] != 30]
        assert len(deferrals) + len(world.made("delete")) < 2.5 * count / pack


@virtual
async def test_a_long_wait_for_a_rate_is_spent_asleep(world):
    calls = Calls()
    [app] = calls.listeners(world, 1, Limit(rate=1, per=timedelta(days=1)), max_attempts=1)
    await world.start(app)
    await world.publisher.publish_many(HOOKS, items(2))
    await calls.wait(1)
    await world.asleep(app)
    world.requests.clear()
    await asyncio.sleep(80_000)
    assert not world.requests
    await asyncio.sleep(6500)
    assert calls.starts["a"][1] - calls.starts["a"][0] == pytest.approx(86_400, abs=0.1)


@virtual
async def test_any_text_is_a_value_and_an_idle_one_leaves_nothing(world):
    calls, values = Calls(takes=0.1), ["", "a/b#?", "客户\0", "x" * 5000, *map(str, range(300))]
    apps = calls.listeners(world, 2, Limit(rate=5, concurrency=1, by=partner))
    await world.start(*apps)
    for n in range(2):
        await world.publisher.publish_many(HOOKS, [f"{value} {n}" for value in values])
    await calls.wait(2 * len(values))
    assert all(second - first > 0.099 for first, second in calls.starts.values())
    await world.asleep(*apps)  # A value that is still in memory keeps its queue awake.
    assert not await rows(world)
    world.requests.clear()
    await asyncio.sleep(3600)
    assert not world.requests


@virtual
async def test_rows_left_by_the_dead_or_damaged_are_cleared_while_awake(world):
    dead = b'{"claims": [["dead", 1, 1, 5]]}'
    await world.records.commit(
        "limits:hooks", [Write("value:gone", dead), Write("value:a", b'{"next_start": "x"')]
    )
    calls = Calls()
    [app] = calls.listeners(world, 1, Limit(concurrency=1, by=partner))
    await world.start(app)
    await world.publisher.publish(HOOKS, "a 1")
    await calls.wait(1)
    await world.asleep(app)
    assert not await rows(world)


@virtual
async def test_forgetting_deferred_items_keeps_the_rate(world):
    records = RecordClient(Settings(world.memory, None), Counter())
    limit_rows = LimitRows(records, "hooks")
    await limit_rows.write("value:a", Usage(5, 1, 900), "absent")
    await limit_rows.forget_deferred()
    assert (await limit_rows.read("value:a"))[0] == Usage(5, 1)


@virtual
async def test_a_raised_rate_does_not_wait_for_the_old_one(world):
    calls = Calls()
    [old] = calls.listeners(world, 1, Limit(rate=1, per=86_400))
    serving = world.serve(old)
    await world.publisher.publish(HOOKS, "a 1")
    await calls.wait(1)
    old.stop()
    await serving
    await world.start(*calls.listeners(world, 1, Limit(rate=10)))
    await world.publisher.publish(HOOKS, "a 2")
    await calls.wait(2, timeout=10)
    assert calls.items == ["a 1", "a 2"]


@virtual
async def test_a_listener_with_slow_storage_still_meets_its_start_times(world):
    delays = itertools.cycle([0.01, 0.3])

    async def slow(operation, args, call):
        result = await call()
        await asyncio.sleep(next(delays) if operation == "table-commit" else 0)
        return result

    calls, world.tap = Calls(), slow
    await world.start(*calls.listeners(world, 1, Limit(rate=100)))
    await world.publisher.publish_many(HOOKS, items(50))
    await calls.wait(50, timeout=20)
    assert most_within(calls.starts["a"], 0.1) <= 14


@virtual
async def test_nothing_starts_while_the_row_cannot_be_written(world):
    async def failing(operation, args, call):
        if operation == "table-commit" and now() < until_time:
            raise Unavailable("down")
        return await call()

    calls = Calls()
    await world.start(*calls.listeners(world, 1, Limit(concurrency=2), max_attempts=1))
    world.tap, until_time = failing, now() + 100
    await world.publisher.publish_many(HOOKS, items(5))
    await calls.wait(5)
    assert calls.starts["a"][0] >= until_time


@pytest.mark.parametrize("by", [lambda item: 1 / 0, len])
def test_an_item_for_which_by_fails_is_a_failure(by):
    app = Listener()
    app.on(HOOKS, limit=Limit(rate=1, by=by), max_attempts=2)(pytest.fail)
    with Harness(app, raise_errors=False) as harness:
        harness.publish(HOOKS, "a 1")
        harness.drain()
        [letter] = harness.dead_letters(HOOKS)
    assert ("must give a str, not int" if by is len else "ZeroDivisionError") in letter.reason


def test_a_def_handler_is_paced_and_waiting_costs_no_attempt():
    app, calls = Listener(), []

    @app.on(HOOKS, limit=Limit(rate=1, per=45, concurrency=1, by=partner))
    def handle(item: str, delivery: Delivery):
        calls.append((app.now().timestamp(), delivery.attempt))

    with Harness(app) as harness:
        harness.publish_many(HOOKS, items(5), pack=False)
        harness.drain()
    assert [attempt for _, attempt in calls] == [1] * 5
    assert most_within([time for time, _ in calls], 44) == 1


def test_a_batch_counts_as_one_call_and_holds_one_value_even_when_halved():
    app, batches = Listener(), []

    @app.on_batch(HOOKS, size=4, limit=Limit(rate=1, by=partner), max_attempts=1)
    async def handle(batch: list[str]):
        batches.append((now(), batch))
        assert "a 5" not in batch

    with Harness(app, raise_errors=False) as harness:
        harness.publish_many(HOOKS, itertools.chain(*zip(items(9), items(9, "b"), strict=True)))
        harness.drain()
        assert [letter.body for letter in harness.dead_letters(HOOKS)] == [b'"a 5"']
    assert all(len(set(map(partner, batch))) == 1 for _, batch in batches)
    assert [len(batch) for _, batch in batches if partner(batch[0]) == "b"] == [4, 4, 1]
    assert most_within([time for time, batch in batches if partner(batch[0]) == "a"], 0.9) == 1


@pytest.mark.parametrize("by", [None, lambda item: "all"])
@virtual
async def test_serial_by_keeps_its_order(world, by):
    calls = Calls(takes=0.5)
    limit = Limit(rate=1, concurrency=2, by=by)
    await world.start(*calls.listeners(world, 1, limit, serial_by=partner))
    await world.publisher.publish_many(HOOKS, items(40) + items(40, "b"), pack=False)
    await calls.wait(80)
    assert [item for item in calls.items if partner(item) == "a"] == items(40)
    assert most_within(calls.starts["a"] + calls.starts["b"], 0.9) == 1


@virtual
async def test_a_bare_queue_is_limited_too(world):
    calls, queue = Calls(), Queue("hooks", str, format="json")
    await world.start(*calls.listeners(world, 1, Limit(rate=1, by=partner), queue, max_attempts=1))
    await world.publisher.publish_many(queue, items(100), pack=False)
    await calls.wait(100)
    assert most_within(calls.starts["a"], 0.9) == 1
    assert not await world.admin.dead_letters(queue)


@pytest.mark.parametrize("options", [{}, {"serial_by": str}])
@virtual
async def test_a_pause_gives_back_items_and_permits(world, options):
    calls = Calls(takes=1)
    [app] = calls.listeners(world, 1, Limit(rate=5, concurrency=2), **options)
    await world.start(app)
    await world.publisher.publish_many(HOOKS, items(20))
    await calls.wait(4)
    await world.admin.pause(HOOKS)
    await world.asleep(app)
    assert calls.ended < 8
    assert not await rows(world)
    await world.admin.resume(HOOKS)
    await calls.wait(20)
    assert sorted(calls.items) == sorted(items(20))


@virtual
async def test_a_retiring_listener_keeps_its_permit_until_its_handler_ends(world):
    calls = Calls(takes=100)
    leaving, staying = calls.listeners(world, 2, Limit(concurrency=1), lease=5)
    await world.start(leaving)
    await world.publisher.publish_many(HOOKS, items(2))
    await until(lambda: calls.items)
    leaving.retire()
    world.serve(staying)
    await calls.wait(2)
    assert calls.starts["a"][1] - calls.starts["a"][0] == pytest.approx(100, abs=0.5)


def test_a_timed_out_thread_keeps_its_permit(tmp_path):
    settings = {"storage": str(tmp_path)}
    app, events, timed_out = Listener(**settings), [], threading.Event()

    @app.on(HOOKS, limit=Limit(concurrency=1), timeout=0.2, max_attempts=1, lease=1)
    def handle(item: str):
        events.append(f"start {item}")
        if len(events) == 1:
            timed_out.wait(20)
            threading.Event().wait(1.2)  # It outlasts the permit's first lease.
        else:
            app.stop()
        events.append(f"end {item}")

    app.on_dead_letter(lambda letter: timed_out.set())
    with app.publisher as publisher:
        publisher.publish_many(HOOKS, items(2))
    app.run()
    assert events == ["start a 0", "end a 0", "start a 1", "end a 1"]


@virtual
async def test_items_that_are_added_one_at_a_time_share_one_permit(world, monkeypatch):
    runners, init = [], Runner.__init__
    monkeypatch.setattr(Runner, "__init__", lambda *args: runners.append(args[0]) or init(*args))
    calls = Calls(takes=0.1)
    await world.start(*calls.listeners(world, 1, Limit(concurrency=1, by=partner)))
    for item in items(20):
        ended = asyncio.Event()
        pack = Pack([item], 0, [HOOKS.codec.encode(item)])
        runners[0].add(Progress(pack, lambda progress, ended=ended: ended.set()))
        runners[0].start_slots()
        await ended.wait()
    assert calls.items == items(20)
    assert len(limit_requests(world)) <= 3


@pytest.mark.parametrize(
    ("rate", "listeners", "slots", "takes", "share"),
    [(1000, 1, 4, 0.001, 0.95), (100, 6, 2, 0.1, 0.8)],
)
@virtual
async def test_few_slots_still_use_a_rate_that_they_can_keep_up_with(
    world, rate, listeners, slots, takes, share
):
    async def slowly(operation, args, call):
        await asyncio.sleep(0.012)
        return await call()

    calls, count = Calls(takes), 1500
    await world.start(*calls.listeners(world, listeners, Limit(rate=rate), concurrency=slots))
    world.tap = slowly
    for first in range(0, count, 100):
        await world.publisher.publish_many(HOOKS, items(100, first=first))
    await calls.wait(count)
    middle = calls.starts["a"][500:-200]
    assert len(middle) / (middle[-1] - middle[0]) > share * rate
