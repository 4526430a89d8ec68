"""Faults that the simulation found, each cut down to a case that needs no seed."""

import asyncio

from listener import State
from pubsub import Queue
from tests.support.virtual import virtual


@virtual
async def test_a_listener_is_not_asleep_while_it_runs_an_item_whose_lease_it_lost(world):
    jobs, app = Queue("jobs", int), world.listener(max_idle=1)
    may_finish = asyncio.Event()

    @app.on(jobs, lease=5)
    async def handle(item: int):
        await may_finish.wait()

    await world.start(app)
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(1)
    await world.store.clear("jobs")
    await asyncio.sleep(20)
    state = app[jobs].query_state().state
    may_finish.set()
    assert state is State.WATCHING
    await world.asleep(app, timeout=10)
