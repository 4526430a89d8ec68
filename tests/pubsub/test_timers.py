"""Waits of over a minute are rows, which any number of claimers can fire."""

import asyncio
from collections import Counter

from pubsub import Queue, wire
from pubsub.connection import Connection
from pubsub.settings import read_settings
from pubsub.timers import Schedule
from tests.support.virtual import virtual

jobs = Queue("jobs", int)
every_minute = Schedule("* * * * * UTC", lambda time: (time // 60 + 1) * 60)


def connect(world, **options):
    connection = Connection(read_settings(**world.settings | options), Counter())
    world.push_async_callback(connection.close)
    return connection


async def take_packs(world, queue=jobs):
    await world.store.create(queue.name)
    packs = []
    while messages := await world.store.lease(queue.name, 32, 30):
        for message in messages:
            packs.append(wire.decode(message))
            await world.store.delete(queue.name, message.id, message.receipt)
    return packs


async def take_items(world):
    return sorted(int(body) for pack in await take_packs(world) for body in pack.bodies)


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
    [tick] = await take_packs(world)
    assert tick.ids == [f"jobs@{tick.bodies[0].decode()[1:-1]}"]
    assert all(0 < status.tick_in <= 60 for status in statuses)
