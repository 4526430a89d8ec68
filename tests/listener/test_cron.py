"""Schedules."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from listener import Delivery, Listener
from listener.testing import Harness
from tests.support.virtual import virtual
from triggers import ConfigurationError


def ticking(app, expression, **options):
    ticks = []

    @app.cron("ticks", expression, **options)
    async def tick(due: datetime, delivery: Delivery):
        ticks.append((due, delivery.id))

    return app, ticks


@pytest.mark.parametrize("expression", ["30 2 * * *", "0 30 2 * * *"])
@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("2027-03-27", ["03-27T02:30+01:00", "03-28T03:00+02:00", "03-29T02:30+02:00"]),
        ("2027-10-30", ["10-30T02:30+02:00", "10-31T02:30+02:00", "11-01T02:30+01:00"]),
    ],
)
def test_half_past_two_in_berlin_runs_once_when_the_clocks_change(expression, start, expected):
    app, ticks = ticking(Listener(), expression, tz="Europe/Berlin")
    with Harness(app, start=datetime.fromisoformat(start).replace(tzinfo=UTC)) as harness:
        harness.advance(timedelta(days=2, hours=12))
    assert [due.isoformat(timespec="minutes")[5:] for due, _ in ticks] == expected


@virtual
async def test_three_listeners_run_each_tick_once(world):
    apps, ticks = zip(*(ticking(world.listener(), "*/2 * * * * *") for _ in range(3)), strict=True)
    for app in apps:
        world.serve(app)
    await asyncio.sleep(101)
    dues, ids = zip(*sorted(tick for some in ticks for tick in some), strict=True)
    assert [due.timestamp() - 1_800_000_000 for due in dues] == list(range(2, 101, 2))
    assert len(set(ids)) == 50


async def run_for(world, app, seconds):
    task = world.serve(app)
    await asyncio.sleep(seconds)
    app.stop()
    await task


@virtual
async def test_missed_ticks_become_one_run(world):
    app, ticks = ticking(world.listener(), "* * * * *")
    await run_for(world, app, 5)
    await asyncio.sleep(3600)
    await run_for(world, app, 5)
    assert [due.timestamp() for due, _ in ticks] == [1_800_000_060]


@virtual
async def test_a_changed_or_removed_schedule_leaves_nothing_that_fires(world):
    await run_for(world, ticking(world.listener(), "* * * * *")[0], 5)
    changed, ticks = ticking(world.listener(), "*/10 * * * *")
    await run_for(world, changed, 700)
    assert [due.minute % 10 for due, _ in ticks] == [0]
    removed, items = world.listener(), []
    removed.on(changed.queues[0].queue)(items.append)
    await world.start(removed)
    await asyncio.sleep(3600)
    assert items == world.requests == []


@virtual
async def test_a_schedule_that_nobody_runs_any_more_is_replaced(world):
    app, ticks = ticking(world.listener(), "* * * * *")
    await world.start(app)
    await run_for(world, ticking(world.listener(), "*/2 * * * *")[0], 5)
    await asyncio.sleep(600)
    assert [due.minute for due, _ in ticks] == list(range(3, 11))


@pytest.mark.parametrize(
    ("expression", "tz", "cause"),
    [
        ("61 * * * *", "UTC", "bad minute"),
        ("60 * * * * *", "UTC", "bad second"),
        ("@daily", "UTC", "wrong number of fields"),
        ("0 0 30 2 *", "UTC", "bad day-of-month"),
        ("0 0 */31 2 MON#5", "UTC", "no date matches"),
        ("* * * * *", "Europe/Berln", "'Europe/Berln' is no time zone"),
        ("* * * * *", "../etc", "is no time zone"),
    ],
)
def test_a_bad_expression_or_zone_is_refused_where_it_is_declared(expression, tz, cause):
    with pytest.raises(ValueError, match=cause):
        Listener().cron("ticks", expression, tz=tz)


@virtual
async def test_it_is_refused_by_name_without_records(world):
    app, _ = ticking(world.listener(records=False), "* * * * *")
    with pytest.raises(ConfigurationError, match="The schedule 'ticks' needs records"):
        await app.serve()


def test_the_description_gives_the_schedule():
    (queue,) = ticking(Listener(), "0  2 * * *", tz="Europe/Berlin")[0].describe().queues
    assert queue.cron.schedule.fingerprint == "0 2 * * * Europe/Berlin"
    assert queue.cron.next_after(0) == 3600
