"""Waking, workers, hooks and state, on virtual time."""

import asyncio
import itertools
import logging

import pytest

from listener import STOP, State, table_rule
from listener.options import default_rule
from pubsub import Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers import Unavailable

jobs = Queue("jobs", int)


def collecting(world, queue=jobs, handling=None, **options):
    app, seen = world.listener(**options), []

    @app.on(queue, **handling or {})
    async def collect(item):
        seen.append(item)

    return app, seen


@virtual
async def test_a_sleeping_listener_has_no_workers_and_makes_no_request(world):
    app, _ = collecting(world)
    await world.start(app)
    await asyncio.sleep(24 * 3600)
    assert world.requests == []
    assert app[jobs].query_state().active_workers == 0


@virtual
async def test_a_trigger_wakes_it_at_once_and_it_sleeps_after_max_idle(world):
    app, seen = collecting(world, max_idle=7)
    await world.start(app)
    began = now()
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(0.001)
    assert seen == [1]
    assert app[jobs].query_state().state is State.WORKING
    await world.asleep(app)
    assert now() - began == pytest.approx(7, abs=0.1)
    state = app[jobs].query_state()
    assert (state.handled, state.triggers, state.depth, state.held) == (1, 1, 0, 0)


@virtual
async def test_triggers_for_another_queue_wake_nothing(world):
    app, _ = collecting(world)
    await world.start(app)
    await world.publisher.publish(Queue("other", int), 1)
    await asyncio.sleep(5)
    assert {request[1] for request in world.requests} == {"other"}


@virtual
async def test_each_queue_of_a_listener_wakes_alone(world):
    app, seen = collecting(world)
    other = Queue("other", int)
    app.on(other)(seen.append)
    await world.start(app)
    await world.publisher.publish(other, 5)
    await until(lambda: seen == [5])
    assert app[jobs].query_state().state is State.ASLEEP


@virtual
async def test_listeners_that_find_nothing_make_at_most_four_requests(world):
    apps = [collecting(world)[0] for _ in range(20)]
    await world.start(*apps)
    before = [app[jobs].query_state().requests for app in apps]
    await world.publisher.publish(jobs, 1)
    await world.asleep(*apps)
    states = [app[jobs].query_state() for app in apps]
    spent = [s.requests - b for s, b in zip(states, before, strict=True) if not s.handled]
    assert len(spent) == 19
    assert max(spent) <= 4


def test_the_table_rule_picks_the_first_step_above_the_depth():
    rule = table_rule({1000: 50, 100: 10}, 100)
    assert [rule(n) for n in (0, 99, 100, 999, 1000, 10**9)] == [10, 10, 50, 50, 100, 100]
    with pytest.raises(ValueError, match="at least 1"):
        table_rule({10: 0}, 1)


def test_the_default_rule_grows_with_depth_up_to_a_cap():
    assert [default_rule(n) for n in (0, 1, 32, 500, 10**9)] == [1, 1, 1, 4, 8]


@virtual
async def test_the_rule_sets_the_workers_on_waking_and_they_leave_one_by_one(world):
    app, seen = collecting(world, workers=table_rule({100: 10, 1000: 50}, 100))
    await world.start(app)
    await world.publisher.publish_many(jobs, range(500))
    counts = []
    while (state := app[jobs].query_state()).state is not State.ASLEEP or not counts:
        counts.append(state.active_workers)
        await asyncio.sleep(0.001)
    assert len(seen) == 500
    assert state.peak_workers == 50
    falling = counts[counts.index(50) :]
    assert falling == sorted(falling, reverse=True)
    assert len(set(falling)) > 10


@virtual
async def test_the_rule_is_asked_again_while_draining_with_the_depth_in_items(world):
    depths = []
    app = world.listener(workers=lambda depth: depths.append(depth) or 1)

    @app.on(jobs, concurrency=100)
    async def slow(item):
        await asyncio.sleep(0.1)

    await world.start(app)
    await world.publisher.publish_many(jobs, range(10_000))
    await world.asleep(app)
    assert any(5000 <= depth <= 10_000 for depth in depths[1:])
    assert any(1000 <= depth <= 4000 for depth in depths[2:])


@virtual
async def test_a_failing_rule_costs_no_work(world):
    app, seen = collecting(world, workers=lambda depth: 1 / 0)
    await world.start(app)
    await world.publisher.publish(jobs, 1)
    await world.asleep(app)
    assert seen == [1]


@virtual
async def test_start_wakes_that_many_workers_for_work_that_sent_no_trigger(world):
    app, seen = collecting(world)
    await world.start(app)
    await world.store.put("jobs", "7")
    app[jobs].start(5)
    await world.asleep(app)
    assert seen == [7]
    assert app[jobs].query_state().peak_workers == 5


@virtual
async def test_an_idle_worker_backs_off_between_the_two_intervals(world):
    app, _ = collecting(world, min_interval=0.1, max_interval=1.6, max_idle=20)
    await world.start(app)
    times = []
    app[jobs].on_queue_empty(_noting(times))
    await world.publisher.publish(jobs, 1)
    await world.asleep(app)
    gaps = [b - a for a, b in itertools.pairwise(times)][:-1]
    for gap, ceiling in zip(gaps, [0.1, 0.2, 0.4, 0.8, *[1.6] * 99], strict=False):
        assert 0.75 * ceiling <= gap <= ceiling + 0.01
    assert len(set(gaps[4:])) > 3


def _noting(times, answer=None):
    async def hook(idle):
        times.append(now())
        return answer

    return hook


@virtual
async def test_the_queue_empty_hook_gets_the_idle_count_and_sets_the_delay(world):
    app, _ = collecting(world, max_idle=3)
    await world.start(app)
    counts, times = [], []
    app[jobs].on_queue_empty(counts.append)
    app[jobs].on_queue_empty(_noting(times, 1))
    await world.publisher.publish(jobs, 1)
    await world.asleep(app)
    assert counts == [1, 2, 3, 4]
    assert times[2] - times[0] == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize("answer", [STOP, 10**6, "soon", -1])
@virtual
async def test_no_hook_can_strand_work_stored_inside_a_cover(world, answer):
    app, seen = collecting(world)
    await world.start(app)
    app[jobs].on_queue_empty(_noting([], answer))
    await world.publisher.notify(jobs, cover=10)
    await asyncio.sleep(9.5)
    await world.store.put("jobs", "1")
    await world.asleep(app)
    assert seen == [1]


@virtual
async def test_a_hook_that_stops_the_worker_brings_sleep_early(world):
    app, _ = collecting(world, max_idle=60)
    await world.start(app)
    app[jobs].on_queue_empty(_noting([], STOP))
    began = now()
    await world.publisher.publish(jobs, 1)
    await world.asleep(app)
    assert now() - began < 2


@virtual
async def test_work_detected_fires_once_each_time_an_idle_queue_gets_work(world):
    app, _ = collecting(world)
    fired = []
    app[jobs].on_work_detected(lambda: fired.append(True))
    await world.start(app)
    for expected in (1, 2):
        await world.publisher.publish_many(jobs, range(5000))
        await world.asleep(app)
        assert len(fired) == expected


@virtual
async def test_with_no_bus_it_shrinks_to_exactly_one_polling_worker(world):
    app, seen = collecting(world, bus="none", workers=lambda depth: 6)
    await world.publisher.publish_many(jobs, range(300), pack=False)
    world.serve(app)
    await asyncio.sleep(600)
    state = app[jobs].query_state()
    assert (state.link, state.state, state.active_workers) == ("none", State.WORKING, 1)
    assert state.peak_workers == 6
    await world.store.put("jobs", "300")
    await asyncio.sleep(2.1)
    assert sorted(seen) == list(range(301))


@virtual
async def test_poll_finds_untriggered_work_with_one_read_each_time(world):
    app, seen = collecting(world, handling={"poll": 60})
    await world.start(app)
    await asyncio.sleep(601)
    assert sorted(request[0] for request in world.requests) == ["lease"] * 10 + ["table-scan"] * 10
    await world.store.put("jobs", "1")
    await asyncio.sleep(60)
    assert seen == [1]


@virtual
async def test_a_delayed_item_costs_no_request_until_it_is_due(world):
    app, seen = collecting(world)
    await world.start(app)
    await world.publisher.publish(jobs, 1, delay=60)
    await asyncio.sleep(59)
    assert [request[0] for request in world.requests] == ["put"]
    assert app[jobs].query_state().state is State.WATCHING
    await asyncio.sleep(2)
    assert seen == [1]


@virtual
async def test_waking_reads_and_counts_only_the_shard_that_got_the_work(world):
    sharded = Queue("sharded", int, shards=8)
    app, seen = collecting(world, sharded)
    await world.start(app)
    await world.publisher.publish(sharded, 1)
    await world.asleep(app)
    assert seen == [1]
    assert {request[1] for request in world.made("lease")} == {world.made("put")[0][1]}
    assert {request[1] for request in world.made("count")} == {world.made("put")[0][1]}


@pytest.mark.parametrize(("published", "declared"), [(8, 2), (2, 8)])
@pytest.mark.parametrize("running", [True, False])
@virtual
async def test_changing_the_shard_count_strands_nothing(world, published, declared, running):
    app, seen = collecting(world, Queue("sharded", int, shards=declared))
    if running:
        await world.start(app)
    await world.publisher.publish_many(
        Queue("sharded", int, shards=published), range(40), pack=False
    )
    if not running:
        world.serve(app)
    await world.asleep(app)
    assert sorted(seen) == list(range(40))


@virtual
async def test_a_storage_outage_is_reported_once_and_outlasted(world, caplog):
    app, seen = collecting(world)
    await world.start(app)
    ends = now() + 120

    async def tap(operation, args, call):
        if operation != "put" and now() < ends:
            raise Unavailable("500")
        return await call()

    world.tap = tap
    await world.publisher.publish(jobs, 1)
    await world.asleep(app)
    assert seen == [1]
    assert len(world.made("lease")) < 120
    assert [r.levelno for r in caplog.records if r.levelno > logging.INFO] == [logging.WARNING]


@pytest.mark.parametrize("how", ["a load", "a backlog at start", "a backlog beside a slow stream"])
@virtual
async def test_work_does_not_wait_when_storage_gives_fewer_messages_than_it_has(world, how):
    sharded = Queue("sharded", int, shards=4)

    async def one_at_a_time(operation, args, call):
        return await (world.store.lease(args[0], 1, args[2]) if operation == "lease" else call())

    world.tap = one_at_a_time
    app, seen = collecting(world, sharded)
    if how == "a load":
        await world.start(app)
        await world.publisher.publish_many(sharded, range(100), pack=False)
    elif how == "a backlog at start":
        await world.publisher.publish_many(sharded, range(100), pack=False)
        world.serve(app)
    else:
        await world.start(app)
        await world.publisher.publish(sharded, 0)
        await asyncio.sleep(1)
        for n in range(2, 100):
            await world.store.put("sharded", str(n))
        await world.publisher.publish(sharded, 1)
    await asyncio.sleep(5)
    assert sorted(seen) == list(range(100))
