"""Retries outlast an outage or a deploy, and crashes keep a small limit of their own."""

import asyncio
import enum
import logging
from typing import Annotated

import pytest
from pydantic import AfterValidator

from listener import Delivery, Reject, Retry
from pubsub import Queue
from tests.field_cases import test_crash_isolation as crashes
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers import Unavailable

jobs, bare = Queue("jobs", int), Queue("jobs", int, format="json")
HOUR = 3600


def logged(caplog, level):
    return [record for record in caplog.records if record.levelno == level]


@virtual
async def test_an_outage_kills_nothing_and_logs_one_traceback_and_then_counts(world, caplog):
    app, done, ends = world.listener(), [], now() + 35

    @app.on(jobs)
    async def handle(item):
        if now() < ends:
            raise ConnectionError(f"no database for {item}")
        done.append(item)

    await world.publisher.publish_many(jobs, range(2000))
    await world.start(app)
    assert sorted(done) == list(range(2000))
    first, *counts = logged(caplog, logging.WARNING)
    assert first.exc_info
    assert 1 <= len(counts) <= 3
    assert 1 + sum(record.args[0] for record in counts) == app[jobs].query_state().failed


@virtual
async def test_a_different_failure_gets_its_own_traceback(world, caplog):
    app = world.listener()
    app.on(jobs, max_attempts=1)(lambda item: 1 / 0 if item % 2 else {}[item])
    await world.publisher.publish_many(jobs, range(300))
    await world.start(app)
    traced = [record.exc_info[0] for record in logged(caplog, logging.WARNING) if record.exc_info]
    assert sorted(traced, key=str) == [KeyError, ZeroDivisionError]
    *lines, count = logged(caplog, logging.ERROR)
    assert (len(lines), count.args[0]) == (10, 290)


@pytest.mark.parametrize(("queue", "attempts", "hours"), [(jobs, 25, 10), (bare, 9, 2)])
@virtual
async def test_default_retries_span_hours(world, queue, attempts, hours):
    app, times = world.listener(), []

    @app.on(queue)
    async def handle(item):
        times.append(now())
        raise Retry

    await world.publisher.publish(queue, 1)
    world.serve(app)
    await asyncio.sleep(hours * HOUR * 1.5)
    assert [letter.attempts for letter in await world.admin.dead_letters(queue)] == [attempts]
    assert times[-1] - times[0] > hours * HOUR


@virtual
async def test_retry_for_counts_from_when_an_item_was_due_or_redriven(world):
    app, times = world.listener(), []

    @app.on(jobs, retry_for=300, max_retry_delay=8)
    async def handle(item):
        times.append(now())
        raise Retry

    await world.start(app)
    for start in (
        lambda: world.publisher.publish(jobs, 1, delay=500),
        lambda: world.admin.redrive(jobs),
    ):
        times.clear()
        await start()
        await asyncio.sleep(1000)
        assert len(times) > 25
        assert times[-1] - times[0] == pytest.approx(300, abs=3)
        assert len(await world.admin.dead_letters(jobs)) == 1


@virtual
async def test_retry_for_narrows_a_batch_on_its_last_attempt_however_long_that_runs(world):
    app, done = world.listener(), []

    @app.on_batch(jobs, retry_for=10)
    async def handle(items):
        await asyncio.sleep(15)
        if 17 in items:
            raise Retry
        done.extend(items)

    await world.publisher.publish_many(jobs, range(64))
    await world.start(app)
    assert len(done) == 63
    assert [letter.body for letter in await world.admin.dead_letters(jobs)] == [b"17"]


@virtual
async def test_retry_for_is_refused_beside_a_count_and_on_a_bare_queue(world):
    with pytest.raises(ValueError, match="not both"):
        world.listener().on(jobs, retry_for=60, max_attempts=3)
    with pytest.raises(ValueError, match="cannot record a crash"):
        world.listener().on(bare, retry_for=60)


@pytest.mark.parametrize("options", [{}, {"retry_for": 24 * HOUR}])
@virtual
async def test_a_lone_killer_runs_five_times(world, options):
    await world.publisher.publish(jobs, crashes.KILLER)
    async with crashes.restarted_after_each_kill(world, None, kills_after=1, **options) as kills:
        assert await crashes.dead_items_once_empty(world) == [crashes.KILLER]
    assert len(kills) == 5


@pytest.mark.parametrize("position", range(21))
@virtual
async def test_a_killer_in_a_bare_queue_takes_no_neighbour(world, monkeypatch, position):
    monkeypatch.setattr(crashes, "jobs", bare)
    items, done = list(range(20)), set()
    items.insert(position, crashes.KILLER)

    async def handle(item):
        await asyncio.sleep(20)
        done.add(item)

    for item in items:
        await world.publisher.publish(bare, item)
    async with crashes.restarted_after_each_kill(world, handle, kills_after=1) as kills:
        assert await crashes.dead_items_once_empty(world) == [crashes.KILLER]
    assert done == set(range(20))
    assert len(kills) <= 24  # Its count starts again if it is copied while it waits.


@pytest.mark.parametrize("max_attempts", [1, 2])
@pytest.mark.parametrize("takes_effect", [False, True])
@virtual
async def test_repeated_storage_faults_never_kill_a_sound_item(world, max_attempts, takes_effect):
    app, done, ends = world.listener(), [], now() + 900

    async def tap(operation, args, call):
        if operation in ("update", "delete") and now() < ends and done:
            if takes_effect and operation == "update":
                await call()
            raise Unavailable("503")
        return await call()

    @app.on(jobs, max_attempts=max_attempts)
    async def handle(item):
        done.append(item)
        await asyncio.sleep(100)

    await world.publisher.publish(jobs, 1)
    await crashes.crash(world, 2)
    world.tap = tap
    world.serve(app)
    await asyncio.sleep(1200)
    assert (done, await world.store.count("jobs")) == ([1], 0)
    assert await world.admin.dead_letters(jobs) == []


Old, New = enum.StrEnum("Old", ["red"]), enum.StrEnum("New", ["red", "secret_green"])


@pytest.mark.parametrize("as_output", [False, True])
@virtual
async def test_what_a_typed_publisher_validated_waits_for_a_newer_listener(
    world, caplog, as_output
):
    old, new, seen = world.listener(), world.listener(), []
    old.on(Queue("colours", Old))(seen.append)
    new.on(Queue("colours", New))(seen.append)
    old.on(jobs, output=Queue("colours", New))(lambda item: New.secret_green)
    if as_output:
        await world.publisher.publish(jobs, 1)
    else:
        await world.publisher.publish(Queue("colours", New), New.secret_green)
    serving = world.serve(old)
    await asyncio.sleep(600)
    old.stop()
    await serving
    assert "not of the queue's type" in caplog.text
    assert "secret" not in caplog.text
    world.serve(new)
    await until(lambda: seen, HOUR)
    assert seen == [New.secret_green]


@pytest.mark.parametrize("error", [ConnectionError, MemoryError])
@virtual
async def test_an_item_whose_validator_broke_is_retried(world, error):
    app, faults, attempts = world.listener(), [error, error], []

    def look_up(item):
        if faults:
            raise faults.pop()
        return item

    @app.on(Queue("jobs", Annotated[int, AfterValidator(look_up)]))
    async def handle(item, delivery: Delivery):
        attempts.append(delivery.attempt)

    await world.publisher.publish(Queue("jobs"), 1)
    await world.start(app)
    assert attempts == [3]


@virtual
async def test_retry_for_gives_a_dead_letter_its_full_time_in_the_poison_queue(world):
    app, times = world.listener(), []

    @app.on(jobs)
    async def handle(item):
        await asyncio.sleep(200)
        raise Reject

    @app.on(Queue("jobs-poison", int), retry_for=100)
    async def inspect(item):
        times.append(now())
        raise Retry

    await world.publisher.publish(jobs, 1)
    world.serve(app)
    await asyncio.sleep(400)
    assert times[-1] - times[0] == pytest.approx(100, abs=3)
