"""Long waits leave the queue, and listeners sleep through them."""

import asyncio
from collections import Counter
from datetime import timedelta

import pytest

from listener import Defer, Delivery, Retry, State
from listener.timers import Alarm
from pubsub import Queue
from pubsub.connection import Connection
from pubsub.settings import read_settings
from pubsub.timers import Timer
from tests.support.virtual import now, virtual
from triggers import ConfigurationError, Unavailable

jobs = Queue("jobs")
DAY = 86_400


def timing(world, **options):
    app, times = world.listener(**options), []

    @app.on(jobs)
    async def handle(item):
        times.append(now())

    return app, times


def failing_once(world, error, queue=jobs, **options):
    app, runs = world.listener(**options), []

    @app.on(queue)
    async def handle(item, delivery: Delivery):
        runs.append((now(), item, delivery))
        if len(runs) == 1:
            raise error

    return app, runs


@virtual
async def test_three_listeners_sleep_through_a_delay_and_one_runs_it_on_time(world):
    apps, times = zip(*(timing(world) for _ in range(3)), strict=True)
    await world.start(*apps)
    await world.publisher.publish(jobs, 1, delay=1800)
    due = now() + 1800
    await world.asleep(*apps)
    world.requests.clear()
    await asyncio.sleep(due - now() - 0.1)
    assert world.requests == []
    await asyncio.sleep(2)
    assert sum(map(len, times)) == 1
    await world.asleep(*apps)
    world.requests.clear()
    await asyncio.sleep(600)
    assert world.requests == []


@virtual
async def test_a_timer_that_is_later_than_the_alarm_costs_a_listener_no_request(world):
    app, times = timing(world)
    await world.publisher.publish(jobs, 1, delay=600)
    await world.start(app)
    await world.publisher.publish(jobs, 2, delay=900)
    await asyncio.sleep(30)
    assert [request[0] for request in world.requests] == ["table-commit"]
    await asyncio.sleep(900)
    assert len(times) == 2


@virtual
async def test_a_timer_stored_inside_a_cover_is_found(world):
    app, times = timing(world)
    await world.start(app)
    for delay in range(1000, 100, -10):
        await world.publisher.publish(jobs, 1, delay=delay)
        await asyncio.sleep(0.1)
    await asyncio.sleep(112)
    assert len(times) == 1


@pytest.mark.parametrize("offset", [-300, 300])
@virtual
async def test_a_month_long_wait_ends_on_time_on_a_clock_that_is_off_and_drifts(
    world, monkeypatch, offset
):
    def store_time(store):
        return 1_800_000_000 + offset + now() * 1.0002

    monkeypatch.setattr(type(world.records), "now", store_time)
    monkeypatch.setattr("triggers.router._PAUSE_CHECK_INTERVAL", None)
    monkeypatch.setattr("triggers.router.TRIGGER_LIFE", 100 * DAY)
    app, times = timing(world)
    await world.start(app)
    await world.publisher.publish(jobs, 1, delay=30 * DAY)
    due = now() + 30 * DAY / 1.0002
    await asyncio.sleep(30 * DAY)
    assert len(times) == 1
    assert -0.01 <= times[0] - due <= 2


@virtual
async def test_a_timer_that_fell_due_while_the_machine_was_suspended_fires_at_once(world):
    loop = asyncio.get_running_loop()
    loop.can_be_suspended = True
    app, times = timing(world)
    await world.start(app)
    await world.publisher.publish(jobs, 1, delay=600)
    await asyncio.sleep(570)
    loop.epoch += 40
    await asyncio.sleep(2)
    assert len(times) == 1


@virtual
async def test_a_timer_whose_claimer_died_fires_a_lease_later(world):
    app, times = timing(world)
    await world.publisher.publish(jobs, 1, delay=100)

    async def hang(operation, args, call):
        return await (asyncio.Future() if operation == "put" else call())

    await world.start(app)
    await asyncio.sleep(99.9 - now())
    world.tap, tap = hang, world.tap
    claimer = Connection(read_settings(**world.settings), Counter())
    await asyncio.sleep(100.0005 - now())
    firing = asyncio.create_task(claimer.timers(jobs).fire(30))
    await asyncio.sleep(0.0001)
    firing.cancel()
    world.tap = tap
    await claimer.close()
    await asyncio.sleep(40)
    assert len(times) == 1
    assert 130 <= times[0] <= 132


@virtual
async def test_a_start_costs_the_same_with_100_000_timers_as_with_one(world):
    async def cost_of_start():
        app, _ = timing(world, min_interval=1)
        world.requests.clear()
        task = world.serve(app)
        await world.asleep(app)
        app.stop()
        await task
        return [request[0] for request in world.requests if request[0].startswith("table")]

    await world.publisher.publish(jobs, 1, delay=DAY)
    with_one, due = await cost_of_start(), world.records.now() + DAY
    for first in range(0, 100_000, 100):
        writes = [Timer.new(due + n, f"t{n}", 1, b"1").write() for n in range(first, first + 100)]
        await world.records.commit("timers:jobs", writes)
    assert await cost_of_start() == with_one == ["table-scan"] * len(with_one)


@pytest.mark.parametrize("item", ["small", "large"])
@pytest.mark.parametrize(("error", "attempt"), [(Retry(after=1000), 2), (Defer(1000), 1)])
@virtual
async def test_a_long_wait_keeps_the_item_whole_and_costs_nothing(world, error, attempt, item):
    item = item * 400_000 if item == "large" else item
    app, runs = failing_once(world, error)
    await world.start(app)
    id = await world.publisher.publish(jobs, item, headers={"tenant": "a"})
    await world.asleep(app)
    world.requests.clear()
    await asyncio.sleep(900)
    assert world.requests == []
    await asyncio.sleep(200)
    (first, _, _), (second, again, delivery) = runs
    assert 1000 <= second - first <= 1002
    assert (again, delivery.id, delivery.attempt) == (item, id, attempt)
    assert delivery.headers == {"tenant": "a"}


@virtual
async def test_a_message_is_kept_until_its_timer_is_stored(world):
    app, runs = failing_once(world, Retry(after=DAY))
    await world.start(app)

    async def no_commits(operation, args, call):
        if operation == "table-commit":
            raise Unavailable("down")
        return await call()

    world.tap, tap = no_commits, world.tap
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(120)
    assert await world.store.count("jobs") == 1
    world.tap = tap
    await world.asleep(app)
    assert await world.store.count("jobs") == 0
    assert len((await world.admin.scheduled(jobs)).items) == len(runs) == 1


@virtual
async def test_a_bare_retry_keeps_its_attempts_and_id(world):
    bare = Queue("bare", int, format="json")
    app, runs = failing_once(world, Retry(after=1000), bare)
    await world.start(app)
    id = await world.publisher.publish(bare, 1)
    await asyncio.sleep(1002)
    assert [(delivery.id, delivery.attempt) for *_, delivery in runs] == [(id, 1), (id, 2)]


@virtual
async def test_a_bare_deferral_is_a_timer_and_comes_back_bare(world):
    bare = Queue("bare", str, format="text")
    app, runs = failing_once(world, Defer(1000), bare)
    await world.start(app)
    await world.publisher.publish(bare, "hello")
    await world.asleep(app)
    await asyncio.sleep(1002)
    assert [(item, delivery.attempt) for _, item, delivery in runs] == [("hello", 1)] * 2
    assert world.made("put")[-1][2] == "hello"


@virtual
async def test_without_records_a_retry_waits_in_the_queue(world):
    app, runs = failing_once(world, Retry(after=1000), records=False)
    await world.start(app)
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(900)
    assert app[jobs].query_state().state is State.WATCHING
    await asyncio.sleep(102)
    assert len(runs) == 2
    assert not [request for request in world.requests if request[0].startswith("table")]


@virtual
async def test_without_records_waits_of_over_a_week_are_refused_by_name(world, caplog):
    app, _ = failing_once(world, Defer(8 * DAY), records=False)
    await world.start(app)
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(5)
    assert "Defer may wait at most 7 days while records are turned off" in caplog.text
    app = world.listener(records=False)
    app.on(jobs, max_retry_delay=timedelta(days=8))(print)
    with pytest.raises(ConfigurationError, match=r"max_retry_delay.*needs records"):
        await app.serve()


@virtual
async def test_with_no_bus_timers_are_found_by_polling(world):
    app, times = timing(world, bus="none")
    world.serve(app)
    await asyncio.sleep(20)
    await world.publisher.publish(jobs, 1, delay=100)
    await asyncio.sleep(102)
    assert len(times) == 1


@virtual
async def test_an_alarm_that_does_not_fire_reports_what_is_due_and_changes_nothing(world):
    await world.publisher.publish(jobs, 1, delay=100)
    connection, due = Connection(read_settings(**world.settings), Counter()), []

    def note_if_due():
        if alarm.is_due:
            due.append(now())

    alarm = Alarm(connection, jobs, pytest.fail, fire=False, on_status=note_if_due)
    world.requests.clear()
    alarm.start()
    await asyncio.sleep(110)
    assert alarm.is_due
    assert 100 <= due[0] <= 102
    assert {request[0] for request in world.requests} == {"table-scan"}
    await alarm.close()
    await connection.close()


@virtual
async def test_a_bare_message_in_a_default_queue_keeps_its_id_through_a_redrive(world):
    app, ids = world.listener(), []

    @app.on(jobs, max_attempts=1)
    async def handle(item, delivery: Delivery):
        ids.append(delivery.id)
        assert len(ids) > 1

    await world.store.create("jobs")
    id = await world.store.put("jobs", "1")
    await world.start(app)
    await world.admin.redrive(jobs)
    await world.asleep(app)
    assert ids == [id, id]
