"""Which storage a trigger is about: one folder by many names, and many stores on one bus."""

import asyncio
import contextlib

import pytest

from listener import Listener, State
from pubsub import AsyncPublisher, Queue
from pubsub.stores.embedded import MemoryStorage
from tests.support.virtual import virtual
from tests.support.waiting import until


@contextlib.asynccontextmanager
async def listening(queue, **settings):
    app, got = Listener(max_idle=0, **settings), []
    app.on(queue)(got.append)
    serving = asyncio.create_task(app.serve())
    try:
        await until(lambda: app[queue].query_state().link == "up")
        yield app[queue].query_state, got
    finally:
        app.stop()
        await serving


@pytest.mark.parametrize("spelling", ["./data/", "data/../data", "~/data", "./link", "data"])
async def test_every_spelling_of_a_folder_reaches_its_listener(spelling, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to("data")
    jobs = Queue("jobs", int)
    async with listening(jobs, storage=tmp_path / "data") as (state, got):
        async with AsyncPublisher(storage=spelling) as publisher:
            await publisher.publish(jobs, 1)
        await until(lambda: got and state().triggers)
    assert got == [1]


async def test_a_folder_and_azurite_on_one_bus_do_not_hear_each_other(
    azurite, tmp_path, queue_name
):
    jobs, stores = Queue(queue_name, int), [tmp_path, azurite.connection_string]
    async with (
        listening(jobs, storage=stores[0], bus=tmp_path) as (here, got_here),
        listening(jobs, storage=stores[1], bus=tmp_path) as (there, got_there),
    ):
        for n, storage in enumerate(stores):
            async with AsyncPublisher(storage=storage, bus=tmp_path) as publisher:
                await publisher.publish(jobs, n)
        await until(lambda: got_here and got_there and here().triggers and there().triggers)
        assert (got_here, got_there, here().triggers, there().triggers) == ([0], [1], 1, 1)


@virtual
async def test_another_embedded_stores_triggers_strand_nothing_and_end_in_sleep(world):
    jobs, namesake = Queue("jobs", int), Queue("jobs", int, shards=4)
    async with (
        listening(jobs, **world.settings) as (state, got),
        AsyncPublisher(storage=MemoryStorage(), bus=world.bus) as other,
    ):
        await world.publisher.publish(jobs, 1, delay=100)
        for delay in (0, 20, 3600):
            await other.publish_many(namesake, [7] * 4, delay=delay, pack=False)
        await asyncio.sleep(102)
        assert got == [1]
        await until(lambda: state().state is State.ASLEEP, 60)
    assert {name for _, name in world.made("create")} <= {"jobs"}
