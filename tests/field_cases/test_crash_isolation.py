"""Messages that are back from crashes are suspects, which share a few slots and stop nobody."""

import asyncio
import contextlib

import pytest

from pubsub import Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers import Unavailable

jobs, others = Queue("jobs", int), Queue("others", int)
KILLER = -1


async def crash(world, times):
    """Lease the waiting messages and never settle them, as a listener that is killed does."""
    for _ in range(times):
        assert await world.store.lease("jobs", 32, 1)
        await asyncio.sleep(2)


@pytest.mark.parametrize(
    ("crashes", "max_attempts", "slots"), [(1, 5, 32), (2, 5, 16), (3, 5, 4), (4, 5, 1), (2, 1, 1)]
)
@virtual
async def test_suspects_share_slots_that_shrink_with_their_crashes(
    world, crashes, max_attempts, slots
):
    app, running, counts, done = world.listener(), set(), [], {}

    @app.on(jobs, max_attempts=max_attempts)
    async def handle(item):
        running.add(item)
        counts.append(len(running))
        await asyncio.sleep(60)
        running.remove(item)
        done[item] = now()

    await world.publisher.publish_many(jobs, range(32), pack=False)
    await crash(world, crashes)
    world.serve(app)
    await asyncio.sleep(32 / slots * 60 * 1.25 + 30)
    assert max(counts) == slots
    assert len(counts) == len(done) == 32
    assert await world.admin.dead_letters(jobs) == []


@virtual
async def test_the_items_of_a_suspect_pack_run_together(world):
    app, done = world.listener(), []

    @app.on(jobs)
    async def handle(item):
        await asyncio.sleep(60)
        done.append(item)

    await world.publisher.publish_many(jobs, range(32))
    await crash(world, 2)
    world.serve(app)
    await asyncio.sleep(150)
    assert sorted(done) == list(range(32))


@pytest.mark.parametrize("crashes", [2, 3, 4])
@pytest.mark.parametrize("queue", [jobs, others], ids=["same queue", "other queue"])
@virtual
async def test_other_work_never_waits_for_a_suspect(world, queue, crashes):
    app, started = world.listener(), []

    async def handle(item):
        started.append(item)
        await asyncio.sleep(60)

    app.on(jobs)(handle)
    app.on(others)(handle)
    await world.publisher.publish_many(jobs, range(32), pack=False)
    await crash(world, crashes)
    world.serve(app)
    await until(lambda: started)
    await world.publisher.publish_many(queue, range(100, 108), pack=False)
    await asyncio.sleep(5)
    assert set(started) >= set(range(100, 108))


@pytest.mark.parametrize("crashes", [2, 4])
@pytest.mark.parametrize("queue", [jobs, others], ids=["same queue", "other queue"])
@virtual
async def test_a_hung_handler_stops_neither_a_suspect_nor_later_work(world, queue, crashes):
    app, started = world.listener(), []

    async def handle(item):
        started.append(item)
        if item == 0:
            await asyncio.Event().wait()

    app.on(jobs)(handle)
    app.on(others)(handle)
    await world.publisher.publish(jobs, 1)
    await crash(world, crashes - 1)
    assert await world.store.lease("jobs", 1, 20)  # It comes back after the other has hung.
    await world.publisher.publish(queue, 0)
    world.serve(app)
    await asyncio.sleep(60)
    await world.publisher.publish(queue, 2)
    await asyncio.sleep(5)
    assert started == [0, 1, 2]


class Process:
    """Stands between a listener and storage. Once it is killed, no request gets through."""

    def __init__(self, world):
        self._memory, self.account = world.memory, world.memory.account
        self.killed = asyncio.Event()

    def connect(self, *, create=True):
        self._store, blobs = self._memory.connect(create=create)
        return self, blobs

    def connect_records(self, *, create=True):
        return self._memory.connect_records(create=create)

    def __getattr__(self, operation):
        if operation != "close" and self.killed.is_set():
            raise Unavailable("the process is dead")
        return getattr(self._store, operation)


@contextlib.asynccontextmanager
async def restarted_after_each_kill(world, handle, *, kills_after, **options):
    """Run a listener that `KILLER` kills. Gives the list of the times at which it did."""
    kills = []

    async def run_one_process():
        process = Process(world)
        app = world.listener(storage=process, shutdown_timeout=0)

        @app.on(jobs, **options)
        async def handle_or_kill(item):
            if item != KILLER:
                return await handle(item)
            await asyncio.sleep(kills_after)
            kills.append(now())
            process.killed.set()
            return await asyncio.Event().wait()

        serving = asyncio.create_task(app.serve())
        try:
            await process.killed.wait()
        finally:
            app.stop()
            await serving

    async def keep_running():
        while True:
            await run_one_process()

    task = asyncio.create_task(keep_running())
    try:
        yield kills
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def dead_items_once_empty(world):
    deadline = now() + 4 * 3600
    while await world.store.count("jobs") or await world.records.scan("timers:jobs"):
        assert now() < deadline
        await asyncio.sleep(10)
    return [int(letter.body) for letter in await world.admin.dead_letters(jobs)]


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("max_attempts", [1, 5])
@virtual
async def test_the_item_that_kills_is_the_only_dead_letter(world, pack, max_attempts):
    done = set()

    async def handle(item):
        await asyncio.sleep(60)
        done.add(item)

    await world.publisher.publish_many(jobs, [*range(15), KILLER, *range(15, 31)], pack=pack)
    async with restarted_after_each_kill(world, handle, kills_after=1, max_attempts=max_attempts):
        assert await dead_items_once_empty(world) == [KILLER]
    assert done == set(range(31))


@pytest.mark.parametrize(("crashes", "max_attempts"), [(2, 1), (2, 2), (4, 2), (4, 5)])
@virtual
async def test_a_sound_suspect_is_not_blamed_for_a_new_killer(world, crashes, max_attempts):
    started, done = [], []

    async def handle(item):
        started.append(item)
        await asyncio.sleep(600)
        done.append(item)

    await world.publisher.publish(jobs, 1)
    await crash(world, crashes)
    async with restarted_after_each_kill(
        world, handle, kills_after=45, max_attempts=max_attempts
    ) as kills:
        await until(lambda: started)
        published = now()
        await world.publisher.publish(jobs, KILLER)
        assert await dead_items_once_empty(world) == [KILLER]
    assert done == [1]
    assert kills[0] < published + 60, "the killer did not run beside the suspect"


@pytest.mark.parametrize("format", ["wakeq", "json"])
@virtual
async def test_a_hung_suspect_holds_up_neither_its_queue_nor_other_suspects_for_ever(world, format):
    app, queue, started = world.listener(), Queue("jobs", int, format=format), []

    @app.on(queue, max_attempts=1)
    async def handle(item):
        started.append(item)
        if item == 0:
            await asyncio.Event().wait()

    for item in (0, 1):
        await world.publisher.publish(queue, item)
    await crash(world, 1)
    world.serve(app)
    await until(lambda: started)
    await world.publisher.publish(queue, 2)
    await until(lambda: 2 in started, 10)
    await until(lambda: 1 in started, 320)


@virtual
async def test_a_long_line_of_suspects_is_handed_back_at_no_cost(world):
    app, done = world.listener(), []

    @app.on(jobs, max_attempts=1)
    async def handle(item):
        await asyncio.sleep(20)
        done.append(item)

    await world.publisher.publish_many(jobs, range(32), pack=False)
    await crash(world, 1)
    world.serve(app)
    await asyncio.sleep(45)
    assert app[jobs].query_state().held <= 9
    await world.asleep(app, timeout=800)
    assert sorted(done) == list(range(32))
