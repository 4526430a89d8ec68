"""Waits of over a minute are rows, which any number of claimers can fire."""

import asyncio
import math
import os
import random
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from pubsub import (
    Admin,
    AsyncAdmin,
    AsyncPublisher,
    Depth,
    Publisher,
    PublishError,
    Queue,
    Scheduled,
    wire,
)
from pubsub.connection import Connection
from pubsub.settings import read_settings
from pubsub.stores.base import Write
from pubsub.stores.sqlite.records import SqliteRecords
from pubsub.timers import Schedule
from pubsub.wire import Pack
from tests.pubsub.publishing import connect, take_packs, triggers_of
from tests.support.virtual import virtual
from triggers._runtime.clock import wall_time
from triggers.errors import ConfigurationError, Unavailable

jobs = Queue("jobs", int)
every_minute = Schedule("* * * * * UTC", lambda time: (time // 60 + 1) * 60)


async def take_items(world):
    return sorted(int(body) for pack in await take_packs(world, jobs) for body in pack.bodies)


@virtual
async def test_a_long_wait_stays_out_of_the_queue_until_it_is_due(world):
    timers = connect(world).timers(jobs)
    await world.publisher.publish(jobs, 1, delay=30 * 86400)
    await world.publisher.publish_many(jobs, range(2, 3000), delay=61)
    assert not world.made("put")
    assert round((await timers.fire(30)).timer_in) == 61
    await asyncio.sleep(62)
    status = await timers.fire(30)
    assert await take_items(world) == list(range(2, 3000))
    await asyncio.sleep(status.due_in(None) + 0.01)
    await timers.fire(30)
    assert await take_items(world) == [1]
    assert await world.records.scan("timers:jobs") == []


@virtual
async def test_racing_listeners_set_one_schedule_and_missed_ticks_become_one(world):
    rivals = [connect(world).timers(jobs) for _ in range(3)]
    await asyncio.gather(*[timers.set_schedule(every_minute) for timers in rivals])
    await asyncio.sleep(600.5)
    statuses = await asyncio.gather(*[timers.fire(30, every_minute) for timers in rivals])
    [tick] = await take_packs(world, jobs)
    assert tick.ids == [f"jobs@{tick.bodies[0].decode()[1:-1]}"]
    assert all(0 < status.tick_in <= 60 for status in statuses)


async def publish_singly(world, count, delay=lambda n: 100 + n):
    publish = world.publisher.publish
    await asyncio.gather(*[publish(jobs, n, delay=delay(n)) for n in range(count)])


def slow(world, seconds=0.01):
    async def tap(operation, args, call):
        await asyncio.sleep(seconds)
        result = await call()
        await asyncio.sleep(seconds)
        return result

    world.tap = tap


@virtual
async def test_a_timers_trigger_gives_its_wait_and_announces_no_message(world):
    triggers = triggers_of(world)
    await world.publisher.publish(jobs, 1, delay=3600)
    [trigger] = triggers
    assert trigger.is_about_records
    assert (round(trigger.timer_in), trigger.payload_size, trigger.due_until) == (3600, 0, 0)


@virtual
async def test_a_trigger_with_a_cover_promises_nothing_about_the_timers_that_follow(world):
    triggers = triggers_of(world)
    for n in range(100):
        await world.publisher.publish(jobs, n, delay=9000 - 80 * n)
        await asyncio.sleep(0.1)
    assert 1 < len(triggers) < 8
    assert all(trigger.cover and trigger.timer_in == 0 for trigger in triggers[1:])


@virtual
async def test_distinct_delays_share_commits_and_triggers_and_one_scan_gives_the_status(world):
    triggers = triggers_of(world)
    slow(world)
    await publish_singly(world, 2000)
    assert len(world.made("table-commit")) < 30
    assert len(triggers) < 5
    world.requests.clear()
    assert round((await connect(world).timers(jobs).status()).timer_in) == 100
    assert len(world.requests) == 1
    assert await world.admin.depth(jobs) == Depth(2000, 2000, 0, 1, scheduled=2000, timers=2000)


@pytest.mark.parametrize("skew", [-300, 300])
@pytest.mark.parametrize("wait", [30, 200, 3600])
@virtual
async def test_at_and_delay_go_by_the_stores_clock(world, monkeypatch, skew, wait):
    monkeypatch.setattr(SqliteRecords, "now", lambda self: wall_time() + skew)
    at = datetime.fromtimestamp(wall_time() + skew + wait, UTC)
    await world.publisher.publish(jobs, 1, at=at)
    await world.publisher.publish_many(jobs, [2], at=at)
    await world.publisher.publish(jobs, 3, delay=wait)
    for pause, expected in (wait - 1, []), (1.1, [1, 2, 3]):
        await asyncio.sleep(pause)
        await connect(world).timers(jobs).fire(30)
        assert await take_items(world) == expected


@virtual
async def test_a_slow_source_does_not_make_its_later_items_miss_their_time(world):
    async def source():
        for n in range(3):
            yield n
            await asyncio.sleep(10)

    at = datetime.fromtimestamp(wall_time() + 40, UTC)
    await world.publisher.publish_many(jobs, source(), at=at)
    assert await take_items(world) == []
    await asyncio.sleep(11)
    assert await take_items(world) == [0, 1, 2]


@virtual
async def test_the_past_means_now_and_no_wait_is_too_long(world):
    await world.publisher.publish(jobs, 1, at=datetime.min.replace(tzinfo=UTC))
    await world.publisher.publish(jobs, 2, at=datetime.max.replace(tzinfo=UTC))
    await world.publisher.publish(jobs, 3, delay=1e300)
    assert await take_items(world) == [1]
    assert [item.due_at.year for item in (await world.admin.scheduled(jobs)).items] == [9999] * 2


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ({"at": datetime(2030, 1, 1)}, "naive"),
        ({"at": "2030-01-01"}, "must be a datetime"),
        ({"at": datetime(2030, 1, 1, tzinfo=UTC), "delay": 5}, "either at or delay"),
    ],
)
@virtual
async def test_a_bad_time_is_refused_before_any_request(world, when, cause):
    for publish, item in (world.publisher.publish, 1), (world.publisher.publish_many, [1]):
        with pytest.raises((TypeError, ValueError), match=cause):
            await publish(jobs, item, **when)
    assert not world.requests


@virtual
async def test_with_records_off_waits_stay_in_the_queue_and_the_rest_is_refused(world):
    settings = world.settings | {"records": False}
    async with AsyncPublisher(**settings) as publisher, AsyncAdmin(**settings) as admin:
        await publisher.publish(jobs, 1, delay=timedelta(days=7))
        await publisher.publish(jobs, 2, at=datetime.fromtimestamp(wall_time() + 900, UTC))
        with pytest.raises(ValueError, match=r"7 days.*WAKEQ_RECORDS"):
            await publisher.publish(jobs, 3, delay=604_801)
        for act in admin.pause, admin.resume, admin.scheduled:
            with pytest.raises(ConfigurationError, match="needs records"):
                await act(jobs)
        assert await admin.depth(jobs) == Depth(2, 2, 0, 1)
        assert await admin.purge(jobs) == 2
    assert {request[3] for request in world.made("put")} == {604_800, 900}
    assert not [request for request in world.requests if request[0].startswith("table-")]


@pytest.mark.parametrize("create", [True, False])
@virtual
async def test_an_admin_reads_a_store_with_no_table_as_empty(world, create):
    async with AsyncAdmin(**world.settings, create=create) as admin:
        assert await admin.depth(jobs) == Depth(0, 0, 0, 1)
        assert await admin.scheduled(jobs) == Scheduled([])
        assert await admin.purge(jobs) == 0
    assert not world.made("table-create")


@virtual
async def test_rival_claimers_repeat_nothing_and_add_few_requests(world):
    await world.publisher.publish_many(jobs, range(200_000), delay=100)
    packs = (await world.admin.depth(jobs)).timers
    await world.store.create("jobs")
    await asyncio.sleep(101)
    slow(world)
    world.requests.clear()
    await asyncio.gather(*[connect(world).timers(jobs).fire(30) for _ in range(5)])
    assert len(world.made("table-get")) == len(world.made("put")) == packs
    assert len(world.requests) < 2.6 * packs
    assert await take_items(world) == list(range(200_000))
    assert await world.records.scan("timers:jobs") == []


@pytest.mark.parametrize("killed_after", [n / 100 + 0.005 for n in range(12)])
@virtual
async def test_a_claimer_that_dies_at_any_step_loses_nothing(world, killed_after):
    await world.publisher.publish_many(jobs, range(1500), delay=100)
    await world.publisher.publish(jobs, 1500, delay=100)
    await (timers := connect(world).timers(jobs)).set_schedule(Schedule("once", lambda t: t + 100))
    schedule = Schedule("once", lambda t: t + 9999)
    await world.store.create("jobs")
    await asyncio.sleep(101)
    slow(world)
    claimer = asyncio.create_task(connect(world).timers(jobs).fire(30, schedule))
    await asyncio.sleep(killed_after)
    claimer.cancel()
    await asyncio.sleep(31)
    assert (await timers.fire(30, schedule)).timer_in == math.inf
    ids = {id for pack in await take_packs(world, jobs) for id in pack.ids}
    assert (len(ids), sum("@" in id for id in ids)) == (1502, 1)
    assert [row.key for row in await world.records.scan("timers:jobs")] == ["schedule"]


@virtual
async def test_commits_whose_answers_are_lost_neither_delay_nor_repeat_a_timer(world):
    answers = random.Random(1)

    async def lose_answers(operation, args, call):
        result = await call()
        if operation == "table-commit" and answers.random() < 0.6:
            raise Unavailable("reset")
        return result

    world.tap = lose_answers
    await publish_singly(world, 200)
    await asyncio.sleep(400)
    assert (await connect(world).timers(jobs).fire(600)).timer_in == math.inf
    assert await take_items(world) == list(range(200))


@virtual
async def test_while_the_bus_is_down_a_timer_fires_once_and_its_trigger_is_still_owed(world):
    await world.publisher.publish(jobs, 1, delay=100)
    await asyncio.sleep(101)
    outage = [Unavailable("down")]
    triggers = triggers_of(world, lambda: outage[0])
    first = connect(world)
    for _ in range(3):
        await asyncio.sleep((await first.timers(jobs).fire(30)).due_in(None) + 0.01)
    await first.close()
    outage[0] = None
    assert (await connect(world).timers(jobs).fire(30)).timer_in == math.inf
    assert [trigger.is_about_records for trigger in triggers] == [False]
    assert await take_items(world) == [1]


@pytest.mark.parametrize("wait", [5, 3600])
@virtual
async def test_what_is_put_back_keeps_its_counters_or_its_bare_text(world, wait):
    connection = connect(world)
    pack = Pack(["a"], 5.0, [b"1"], [{"h": "v"}], delay=7, attempts=3, crashes=2, blames=1)
    await connection.put_back(jobs, pack, wait)
    await asyncio.sleep(1)
    await connection.put_back(jobs, Pack(["m"], 0), wait, text="Mg==")
    assert connection.is_timer(wait) == (not world.made("put"))
    await asyncio.sleep(wait + 1)
    await connection.timers(jobs).fire(30)
    assert {m.text for m in await world.store.peek("jobs", 32)} == {wire.encode(pack), "Mg=="}


@pytest.mark.parametrize(
    "row",
    [
        Write("timer:1750000000:a:1:short", b"7"),
        Write("timer:000000000000001:a:1:short", b"\xff\x00"),
        Write("timer:000000000000001:a:1:short", b"7" * 700_000),
    ],
    ids=["key", "not text", "too long"],
)
@virtual
async def test_an_invalid_timer_becomes_a_dead_letter_and_holds_up_no_other(world, row):
    await world.publisher.publish(jobs, 1, delay=100)
    await world.records.commit("timers:jobs", [row])
    await asyncio.sleep(101)
    assert (await connect(world).timers(jobs).fire(30)).timer_in == math.inf
    [listed] = await world.admin.dead_letters(jobs)
    [letter] = await world.admin.dead_letters(jobs, [listed.id])
    assert "the timer is invalid" in letter.reason
    assert letter.body == row.data
    assert await take_items(world) == [1]


@virtual
async def test_a_changed_schedule_leaves_nothing_of_the_old_one_that_fires(world):
    connection, hourly = connect(world), Schedule("0 * * * * UTC", lambda time: time + 3600)
    timers, triggers = connection.timers(jobs), triggers_of(world)
    await timers.set_schedule(every_minute)
    await timers.set_schedule(hourly)
    listed = await world.admin.scheduled(jobs)
    assert listed.schedule == hourly.fingerprint
    assert round(listed.next_tick.timestamp() - wall_time()) == 3600
    await asyncio.sleep(4000)
    assert (await timers.fire(30, every_minute)).due_in(every_minute) == math.inf
    assert await take_packs(world, jobs) == []
    assert [trigger.state_changed for trigger in triggers] == [True] * 2


@virtual
async def test_a_paused_queue_takes_timers_and_fires_them_once_resumed(world):
    timers, triggers = connect(world).timers(jobs), triggers_of(world)
    await world.admin.pause(jobs)
    await world.publisher.publish(jobs, 1, delay=100)
    await asyncio.sleep(101)
    assert (await timers.fire(30)).due_in(None) == math.inf
    assert (await world.admin.depth(jobs)).paused
    assert await take_items(world) == []
    await world.admin.resume(jobs)
    assert [trigger.state_changed for trigger in triggers] == [True, False, True]
    await timers.fire(30)
    assert await take_items(world) == [1]


@virtual
async def test_a_purge_deletes_timers_and_leaves_the_schedule_and_the_pause(world):
    await publish_singly(world, 120)
    await world.publisher.publish_many(jobs, range(3000), delay=500)
    await connect(world).timers(jobs).set_schedule(every_minute)
    await world.admin.pause(jobs)
    assert [int(item.body) for item in (await world.admin.scheduled(jobs, 110)).items] == list(
        range(110)
    )
    assert await world.admin.purge(jobs) == 123
    assert [row.key for row in await world.records.scan("timers:jobs")] == ["paused", "schedule"]


@virtual
async def test_a_timers_blob_is_no_orphan(world):
    texts = Queue("texts", str)
    await world.publisher.publish(texts, os.urandom(100_000).hex(), delay=86400)
    await world.blobs.put("texts/" + "0" * 32, b"1")
    await asyncio.sleep(3601)
    assert await world.admin.clear_orphans(texts) == 1
    [item] = (await world.admin.scheduled(texts)).items
    assert [blob.name async for blob in world.blobs.scan("texts")] == [item.blob]


async def test_a_timer_is_set_listed_and_fired_on_each_store(any_storage, queue_name):
    queue, settings = Queue(queue_name, int), {"storage": any_storage, "bus": "none"}
    at = datetime.now(UTC).replace(microsecond=0) + timedelta(days=30)
    with Publisher(**settings) as publisher, Admin(**settings) as admin:
        publisher.publish(queue, -1, at=at)
        publisher.publish_many(queue, range(2000), delay=61)
        assert admin.depth(queue) == Depth(3, 2001, 0, 1, scheduled=2001, timers=3)
        last = admin.scheduled(queue, limit=9999).items[-1]
        assert (last.body, last.due_at) == (b"-1", at)

        async def in_two_minutes():
            return time.time() + 120

        connection = Connection(read_settings(**settings), Counter())
        connection.records.now = in_two_minutes
        await connection.timers(queue).fire(30)
        await connection.close()
        assert sorted(int(item.body) for item in admin.peek(queue, 9999)) == list(range(2000))
        assert admin.purge(queue) == 3


def test_a_timer_that_the_table_refuses_fails_at_once_and_names_both_fixes(proxy, queue_name):
    queue = Queue(queue_name)
    proxy.refuse(403, "AuthorizationPermissionMismatch", 2)
    with Publisher(storage=proxy.connection_string, bus="none") as publisher:
        with pytest.raises(ConfigurationError, match=r"Table.*Check.*WAKEQ_RECORDS=none"):
            publisher.publish(queue, 1, delay=61)
        with pytest.raises(PublishError, match=r"Table.*Check.*WAKEQ_RECORDS=none"):
            publisher.publish_many(queue, [1], delay=61)
        assert proxy.requests() == 2
        publisher.publish(queue, 1, delay=60)
