"""How much a listener leases, and how it shares packs."""

import asyncio
import threading

import pytest

from listener import Delivery, Listener
from listener.rules.prefetch import InFlight, Prefetch, RateMeter
from pubsub import AsyncPublisher, Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until

jobs = Queue("jobs", int)
NOTHING = InFlight(0, 0, 0, 0, 0)


def sleeper(world, seconds, **options):
    app, done = world.listener(), []

    @app.on(jobs, **options)
    async def handle(item, delivery: Delivery):
        await asyncio.sleep(seconds(item))
        done.append((item, now(), delivery.attempt))

    return app, done


@virtual
async def test_three_listeners_share_one_pack_of_slow_items(world):
    listeners = [sleeper(world, lambda item: 1, concurrency=2) for _ in range(3)]
    apps = [app for app, _ in listeners]
    await world.start(*apps)
    began = now()
    await world.publisher.publish_many(jobs, range(60))
    await world.asleep(*apps)
    everything = [entry for _, done in listeners for entry in done]
    assert sorted(item for item, _, _ in everything) == list(range(60))
    assert min(len(done) for _, done in listeners) >= 15
    assert max(at for _, at, _ in everything) - began <= 15
    assert {attempt for _, _, attempt in everything} == {1}


@virtual
async def test_fast_items_do_not_wait_behind_a_slow_one(world):
    app, done = sleeper(world, lambda item: 0 if item % 1000 else 600, concurrency=8)
    await world.start(app)
    await world.publisher.publish_many(jobs, range(5000))
    await asyncio.sleep(1)
    assert len(done) == 4995
    await asyncio.sleep(5)
    assert {len(request[-1].split("\n")) for request in world.made("update")} == {2}
    await world.asleep(app, timeout=700)
    assert len(done) == 5000


@virtual
async def test_a_busy_listener_leases_only_what_it_can_start_soon(world):
    app, done = sleeper(world, lambda item: 10, concurrency=4)
    await world.start(app)
    await world.publisher.publish_many(jobs, range(100), pack=False)
    held = set()
    while len(done) < 100:
        await asyncio.sleep(0.3)
        held.add(app[jobs].query_state().held)
    assert max(held) == 4
    assert len(world.made("put")) == 100


@virtual
async def test_a_listener_whose_handlers_turn_slow_gives_its_backlog_back(world):
    app, _ = sleeper(world, lambda item: 0.001 if item < 3000 else 10, concurrency=4)
    await world.start(app)
    await world.publisher.publish_many(jobs, range(20_000))
    await asyncio.sleep(4)
    assert app[jobs].query_state().held <= 4
    assert len(await world.admin.peek(jobs, 20_000)) > 12_000


@pytest.mark.parametrize(("pack", "items", "most"), [(True, 50_000, 0.01), (False, 1000, 2.15)])
@virtual
async def test_requests_are_few(world, pack, items, most):
    async def tap(operation, args, call):
        await asyncio.sleep(0.01)
        return await call()

    app, done = sleeper(world, lambda item: 0)
    await world.start(app)
    world.tap = tap
    await world.publisher.publish_many(jobs, range(items), pack=pack)
    await world.asleep(app)
    assert len(done) == items
    assert len(world.requests) / items <= most


@virtual
async def test_batch_size_caps_a_read(world):
    app = world.listener(batch_size=5)
    app.on(jobs)(lambda item: None)
    await world.publisher.publish_many(jobs, range(100), pack=False)
    world.serve(app)
    await world.asleep(app)
    assert max(request[2] for request in world.made("lease")) == 5


@virtual
async def test_def_handlers_use_every_slot_and_no_more(world):
    app, barrier, inside, most = world.listener(), threading.Barrier(6), set(), []

    @app.on(jobs, concurrency=6)
    def handle(item):
        inside.add(item)
        barrier.wait(30)
        most.append(len(inside))
        inside.remove(item)

    await world.start(app)
    await world.publisher.publish_many(jobs, range(60))
    await until(lambda: len(most) == 60)
    assert max(most) == 6


async def test_handlers_that_never_wait_still_let_the_loop_run(tmp_path):

    app, turns, seen = Listener(storage=tmp_path), [0], set()
    loop = asyncio.get_running_loop()

    def turn():
        turns[0] += 1
        loop.call_soon(turn)

    @app.on(jobs, concurrency=1)
    async def spin(item):
        ends = loop.time() + 0.005
        while loop.time() < ends:
            pass
        seen.add(turns[0])
        if item == 19:
            app.stop()

    async with AsyncPublisher(storage=tmp_path) as publisher:
        await publisher.publish_many(jobs, range(20))
    turn()
    await app.serve()
    assert len(seen) == 20


def test_the_first_read_takes_one_message_unless_a_trigger_told_their_size():
    prefetch = Prefetch(32, 32, 30)
    assert prefetch.read_limit(NOTHING) == 1
    prefetch.hint(items=80, messages=10)
    assert prefetch.read_limit(NOTHING) == 4


@pytest.mark.parametrize(("items", "size"), [(1, 10), (1000, 10**6), (1, 10**8 * 5)])
def test_with_nothing_in_hand_a_read_is_always_allowed(items, size):
    prefetch = Prefetch(1, 32, 30)
    prefetch.record_read(1, items, size)
    assert prefetch.read_limit(NOTHING) == 1


def test_reading_waits_for_deletes_to_catch_up():
    prefetch = Prefetch(32, 32, 30)
    prefetch.record_read(1, 1, 200)
    assert prefetch.read_limit(InFlight(0, 0, 100, 100, 0)) == 32
    assert prefetch.read_limit(InFlight(0, 0, 500, 500, 0)) == 0


def test_the_rate_ignores_idle_time_and_soon_forgets_a_fast_past():
    speed = RateMeter(4)
    speed.observe(0, 0, busy=True)
    speed.observe(0.1, 1000, busy=False)
    speed.observe(500, 1000, busy=True)
    assert speed.rate == pytest.approx(10_000)
    speed.observe(502, 1000, busy=True)
    assert speed.rate < 2
