"""Faults that the simulation found, each cut down to a case that needs no seed."""

import asyncio

from listener import State
from pubsub import Queue
from tests.support.virtual import virtual
from tests.support.waiting import until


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


@virtual
async def test_an_item_that_runs_alone_keeps_its_key_after_losing_its_lease(world):
    jobs, app = Queue("jobs", int), world.listener()
    events = []

    @app.on(jobs, lease=5, max_attempts=1, serial_by=lambda item: "one key")
    async def handle(item: int):
        events.append(f"start {item}")
        await asyncio.sleep(20)
        events.append(f"end {item}")

    await world.publisher.publish(jobs, 1)
    await world.store.lease("jobs", 1, 1)  # A lease that runs out makes it a suspect.
    world.serve(app)
    await until(lambda: events, 10)
    await world.store.clear("jobs")
    await world.publisher.publish(jobs, 2)
    await world.asleep(app)
    assert events == ["start 1", "end 1", "start 2", "end 2"]
