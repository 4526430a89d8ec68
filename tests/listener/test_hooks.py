"""Hooks that fail or hang."""

import asyncio

from listener import Reject
from pubsub import Queue
from tests.support.virtual import virtual

jobs = Queue("jobs", int)


async def rejects(item):
    raise Reject


@virtual
async def test_a_dead_letter_hook_is_called_again_after_a_passing_fault(world):
    app, faults, mourned, steady = world.listener(), [OSError(), OSError()], [], []

    @app.on_dead_letter
    async def record(letter):
        if faults:
            raise faults.pop()
        mourned.append(letter.body)

    app.on_dead_letter(steady.append)
    app.on(jobs)(rejects)
    await world.publisher.publish(jobs, 1)
    await world.start(app)
    assert mourned == [b"1"]
    assert len(steady) == len(await world.admin.dead_letters(jobs)) == 1


@virtual
async def test_a_dead_letter_hook_that_hangs_is_given_up_on(world, caplog):
    app = world.listener()

    @app.on_dead_letter
    async def hang(letter):
        await asyncio.Event().wait()

    app.on(jobs)(rejects)
    await world.publisher.publish(jobs, 1)
    world.serve(app)
    await asyncio.sleep(600)
    assert await world.store.count("jobs") == 0
    assert "on_dead_letter hook" in caplog.text


@virtual
async def test_a_queue_empty_hook_that_hangs_strands_nothing(world):
    app, seen = world.listener(), []
    app.on(jobs)(seen.append)

    @app[jobs].on_queue_empty
    async def hang(idle):
        await asyncio.Event().wait()

    world.serve(app)
    await asyncio.sleep(1)
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(60)
    assert seen == [1]
    assert app[jobs].query_state().state == "asleep"
