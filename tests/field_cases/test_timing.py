"""Cases about when things happen, on virtual time."""

import asyncio

import pytest

from listener import Reject, State
from pubsub import Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until

JOBS = Queue("jobs", int)
HOUR, DAY = 3600, 24 * 3600


def recording(app, takes=0, **options):
    """Give `app` a handler, and return the list of its (item, start time)."""
    runs = []

    @app.on(JOBS, **options)
    async def handle(item):
        runs.append((item, now()))
        await asyncio.sleep(takes)

    return runs


class GatedBus:
    """A bus whose subscriptions wait for `may_subscribe`, and can be cut."""

    def __init__(self, bus):
        self._bus, self.may_subscribe, self._holding = bus, asyncio.Event(), None
        self.open, self.send, self.close = bus.open, bus.send, bus.close
        self.may_subscribe.set()

    def connect(self):
        return self

    def cut(self):
        self.may_subscribe.clear()
        self._holding.cancel()

    async def subscribe(self, subjects, receiver):
        while await self.may_subscribe.wait():
            async with asyncio.TaskGroup() as group:
                self._holding = group.create_task(self._bus.subscribe(subjects, receiver))
            receiver.on_link_down("cut")


@virtual
async def test_work_published_just_before_a_resubscription_needs_no_further_trigger(world):
    bus = GatedBus(world.bus)
    app = world.listener(bus=bus, max_interval=60)
    runs = recording(app)
    await world.start(app)
    bus.cut()
    await asyncio.sleep(600)  # Its polls are far apart by now.
    reads = len(world.made("lease"))
    await until(lambda: len(world.made("lease")) > reads, 120)
    await world.publisher.publish(JOBS, 1)
    bus.may_subscribe.set()
    await until(lambda: runs, 1)
    assert app[JOBS].query_state().triggers == 0


@pytest.mark.parametrize("restarted", [False, True])
@virtual
async def test_a_delay_longer_than_max_idle_runs_on_time(world, restarted):
    first, second = world.listener(max_idle=1), world.listener(max_idle=1)
    runs = recording(first), recording(second)
    await world.start(first)
    published = now()
    await world.publisher.publish(JOBS, 1, delay=5)
    if restarted:
        await asyncio.sleep(2)
        first.stop()
        world.serve(second)
    await asyncio.sleep(60)
    assert runs[restarted] == [(1, pytest.approx(published + 5.5, abs=0.5))]
    assert runs[not restarted] == []


@virtual
async def test_reads_for_one_item_grow_with_listeners_and_not_with_slots(world):
    async def reads_with(concurrency):
        apps = [world.listener(max_idle=0) for _ in range(5)]
        runs = [recording(app, concurrency=concurrency) for app in apps]
        await world.start(*apps)
        await world.publisher.publish(JOBS, 1)
        await world.asleep(*apps)
        assert sum(map(len, runs)) == 1
        for app in apps:
            app.stop()
        return len(world.made("lease"))

    assert await reads_with(32) <= await reads_with(1) <= 3 * 5


@virtual
async def test_10_000_single_publishes_cost_a_handful_of_triggers_and_strand_nothing(world):
    app = world.listener(max_idle=0)
    runs = recording(app)
    await world.start(app)
    for item in range(10_000):
        await world.publisher.publish(JOBS, item)
        await asyncio.sleep(0.002)
    await world.asleep(app)
    assert sorted(item for item, _ in runs) == list(range(10_000))
    assert app[JOBS].query_state().triggers <= 8


@virtual
async def test_one_trigger_drains_1000_messages_without_a_pause(world):
    app = world.listener()
    runs = recording(app)
    await world.start(app)
    for item in range(1000):
        await world.store.put(JOBS.name, str(item))
    notified = now()
    await world.publisher.notify(JOBS)
    await world.asleep(app)
    assert sorted(runs) == [(item, pytest.approx(notified, abs=0.01)) for item in range(1000)]
    assert app[JOBS].query_state().triggers == 1


@virtual
async def test_a_handler_that_takes_three_leases_runs_once(world):
    apps = [world.listener(), world.listener()]
    runs = [recording(app, takes=3 * 30 + 1, lease=30) for app in apps]
    await world.start(*apps)
    await world.publisher.publish(JOBS, 1)
    await world.asleep(*apps)
    assert sum(map(len, runs)) == 1
    assert await world.store.count(JOBS.name) == 0


@virtual
async def test_a_handler_that_finishes_during_a_renewal_deletes_with_the_newest_receipt(world):
    app, renewing, receipts = world.listener(), asyncio.Event(), []

    async def answer_renewals_late(operation, args, call):
        result = await call()
        if operation == "update":
            receipts.append(result)
            renewing.set()
            await asyncio.sleep(1)
        return result

    @app.on(JOBS)
    async def handle(item):
        await renewing.wait()

    world.tap = answer_renewals_late
    await world.start(app)
    await world.publisher.publish(JOBS, 1)
    await world.asleep(app)
    assert [request[-1] for request in world.made("delete")] == receipts
    state = app[JOBS].query_state()
    assert (state.handled, state.lost_leases) == (1, 0)


@virtual
async def test_a_backlog_and_dead_letters_are_still_there_after_eight_days(world):
    before, after = world.listener(), world.listener()
    runs = recording(after)

    @before.on(JOBS)
    async def reject(item):
        raise Reject("no")

    serving = world.serve(before)
    await world.publisher.publish(JOBS, -1)
    await world.asleep(before)
    before.stop()
    await serving
    await world.publisher.publish_many(JOBS, range(10))
    await asyncio.sleep(8 * DAY)
    await world.start(after)
    assert [item for item, _ in runs] == list(range(10))
    assert [letter.body for letter in await world.admin.dead_letters(JOBS)] == [b"-1"]


@virtual
async def test_a_handler_that_outlasts_max_idle_completes(world):
    app = world.listener(max_idle=1)
    runs = recording(app, takes=600)
    await world.start(app)
    await world.publisher.publish(JOBS, 1)
    await world.asleep(app, timeout=700)
    assert (len(runs), app[JOBS].query_state().handled) == (1, 1)
    assert await world.store.count(JOBS.name) == 0


@virtual
async def test_1000_items_delayed_by_an_hour_keep_no_workers(world):
    app = world.listener()
    runs = recording(app)
    await world.start(app)
    published = now()
    await world.publisher.publish_many(JOBS, range(1000), delay=HOUR, pack=False)
    await world.asleep(app)
    while now() < published + HOUR - 5:  # It checks its alarm against the store just before.
        await asyncio.sleep(1)
        state = app[JOBS].query_state()
        assert (state.state, state.active_workers) == (State.ASLEEP, 0)
    await asyncio.sleep(10)
    on_time = pytest.approx(published + HOUR + 1, abs=1)
    assert sorted(runs) == [(item, on_time) for item in range(1000)]
