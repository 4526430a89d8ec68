"""A load of many items: exact counts, its `then` item, and publishers that stop midway."""

import asyncio
import random

import pytest

from pubsub import wire
from pubsub.jobs.state import CHUNK, Head, JobRecord, masks_of
from pubsub.stores.base import Message
from tests.support.virtual import virtual
from tests.support.waiting import until
from triggers.errors import Unavailable
from wakeq import Delivery, JobFailed, JobStatus, PublishError, Queue, Reject, Retry

rows, lines, ended = Queue("rows", int), Queue("lines", int), Queue("ended", JobStatus)


async def serve(world, handler, **options):
    """Start a listener. Gives it, and a list that gets each `then` item with its delivery."""
    app, statuses = world.listener(), []
    app.on(rows, **options)(handler)

    @app.on(ended)
    async def note(status, delivery: Delivery):
        statuses.append((status, delivery))

    await world.start(app)
    return app, statuses


def recording(ran, seconds=0):
    async def handle(row):
        ran.append(row)
        if seconds:
            await asyncio.sleep(seconds)

    return handle


def stopping_after(count):
    yield from range(count)
    raise OSError("the file is gone")


@virtual
async def test_counts_survive_retries_timers_dead_letters_and_redrives(world):
    broken = True

    async def handle(row, delivery: Delivery):
        if row % 7 == 0 and delivery.attempt == 1:
            raise Retry(after=row % 2 * 600)
        if row % 500 == 3 and broken:
            raise Reject("bad row")

    (_, statuses), (_, others) = await serve(world, handle), await serve(world, handle)
    job = await world.publisher.submit_many(
        rows, range(2500), id="a", then=ended, headers={"tenant": "acme"}
    )
    with pytest.raises(JobFailed, match=r"5 of 2,500 items are dead.*bad row"):
        await job.result()
    broken = False
    await world.admin.redrive(rows)
    await asyncio.sleep(700)
    assert await job.status() == JobStatus("a", "done", 2500, 2500, 0)
    [(status, delivery)] = statuses + others
    assert (status.state, status.done, status.dead) == ("failed", 2495, 5)
    assert (delivery.id, delivery.headers) == ("rows/a", {"tenant": "acme"})


@virtual
async def test_a_large_load_pays_for_packs_and_leaves_no_timer(world):
    count, ran = CHUNK + 4000, []
    app, _ = await serve(world, recording(ran))
    job = await world.publisher.submit_many(rows, range(count))
    assert (await job.wait()).done == len(ran) == count
    await world.asleep(app)
    assert len([one for one in world.requests if "jobs:rows" in one]) < 3 * count / 1000
    assert (await world.admin.depth(rows)).messages == 0


@virtual
async def test_an_empty_load_ends_at_once(world):
    job = await world.publisher.submit_many(rows, [], id="a", then=ended)
    assert await job.status() == JobStatus("a", "done", 0, 0, 0)
    assert [one.id for one in await world.admin.peek(ended)] == ["rows/a"]


@virtual
async def test_racing_loads_of_one_id_run_each_item_once(world):
    ran = []
    _, statuses = await serve(world, recording(ran))
    job, *_ = await asyncio.gather(
        *(world.publisher.submit_many(rows, range(1500), id="a", then=ended) for _ in range(4))
    )
    await asyncio.sleep(600)
    assert sorted(ran) == list(range(1500))
    assert [status for status, _ in statuses] == [await job.status()]


@pytest.mark.parametrize("pause", [0, 600])
@virtual
async def test_a_load_that_stopped_midway_is_completed_by_the_same_call(world, pause):
    ran = []
    await serve(world, recording(ran))
    with pytest.raises(PublishError):
        await world.publisher.submit_many(rows, stopping_after(1500), id="a")
    await asyncio.sleep(pause)
    job = await world.publisher.submit_many(rows, range(3000), id="a")
    assert await job.wait() == JobStatus("a", "done", 3000, 3000, 0)
    assert sorted(ran) == list(range(3000))


@virtual
async def test_a_load_whose_publisher_is_gone_ends_as_failed(world):
    _, statuses = await serve(world, recording([]))
    with pytest.raises(PublishError):
        await world.publisher.submit_many(rows, stopping_after(1500), id="a", then=ended)
    await asyncio.sleep(200)
    assert await world.publisher.job(rows, "a").status() == JobStatus("a", "running", None, 1500, 0)
    await asyncio.sleep(200)
    [(status, _)] = statuses
    assert (status.state, status.total, status.done) == ("failed", 1500, 1500)
    assert "publisher stopped" in status.reason


@virtual
async def test_each_end_of_a_load_that_was_given_up_and_reopened_has_its_own_id(world):
    _, statuses = await serve(world, recording([]))
    for count in 1500, 1600:
        with pytest.raises(PublishError):
            await world.publisher.submit_many(rows, stopping_after(count), id="a", then=ended)
        await asyncio.sleep(600)
    await world.publisher.submit_many(rows, range(2000), id="a", then=ended)
    await asyncio.sleep(600)
    assert [(delivery.id, status.state, status.done) for status, delivery in statuses] == [
        ("rows/a", "failed", 1500),
        ("rows#2/a", "failed", 1600),
        ("rows#3/a", "done", 2000),
    ]


@virtual
async def test_a_slow_source_is_not_taken_for_a_dead_publisher(world):
    async def slowly():
        for row in range(3):
            yield row
            await asyncio.sleep(400)

    _, statuses = await serve(world, recording([]))
    await world.publisher.submit_many(rows, slowly(), id="a", then=ended)
    await asyncio.sleep(600)
    assert [status for status, _ in statuses] == [JobStatus("a", "done", 3, 3, 0)]


@virtual
async def test_cancelling_drops_what_has_not_started(world):
    ran = []
    app, statuses = await serve(world, recording(ran, 100), concurrency=2)
    job = await world.publisher.submit_many(rows, range(5000), then=ended)
    await until(lambda: len(ran) == 2)
    await job.cancel()
    await world.asleep(app, timeout=60)
    assert (len(ran), (await world.admin.depth(rows)).messages) == (2, 0)
    assert [status.state for status, _ in statuses] == ["cancelled"]


@pytest.mark.parametrize("seed", range(12))
@virtual
async def test_then_follows_all_outputs_with_exact_counts_whatever_answers_are_lost(world, seed):
    chance, stored_outputs, outputs_at_then = random.Random(seed), set(), []

    async def lose_some(operation, args, call):
        luck = chance.random()
        await asyncio.sleep(chance.random() / 50)
        if luck < 0.1:
            raise Unavailable("the request was lost")
        answer = await call()
        if operation == "put" and args[0] == "lines":
            stored_outputs.update(wire.decode(Message("m", args[1], "", 0, 0)).ids)
        if operation == "put" and args[0] == "ended":
            outputs_at_then.append(len(stored_outputs))
        if luck < 0.25:
            raise Unavailable("the answer was lost")
        return answer

    async def handle(row):
        if row % 10 == 0:
            raise Reject("bad row")
        return row

    both = [await serve(world, handle, output=lines) for _ in range(2)]
    world.tap = lose_some
    await world.publisher.submit_many(rows, range(40), id="a", then=ended, pack=bool(seed % 2))
    await asyncio.sleep(900)
    seen = {(s.total, s.done, s.dead, d.id) for _, statuses in both for s, d in statuses}
    assert seen == {(40, 36, 4, "rows/a")}
    assert set(outputs_at_then) == {36}


def test_counts_are_the_sizes_of_sets_in_any_order_of_events():
    chance, done, dead = random.Random(0), set(), set()
    record = JobRecord(Head(id="a", submissions=["1"], keep=60))
    for _ in range(300):
        first = CHUNK + chance.randrange(-1500, 500)
        positions = sorted(chance.sample(range(first, first + 1000), chance.choice([1, 3, 20])))
        reason = chance.choice([None, "dead"])
        record.finish("1", masks_of(positions), dead_because=reason)
        (dead if reason else done).update(positions)
        assert (record.head.done, record.head.dead) == (len(done), len(dead - done))
