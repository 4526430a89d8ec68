"""A paused queue takes items and starts none."""

import asyncio

import pytest

from listener import State
from pubsub import Queue
from tests.support.virtual import virtual

jobs = Queue("jobs", int)


def slow(world, **options):
    app, done = world.listener(), []

    @app.on(jobs, **options)
    async def handle(item):
        await asyncio.sleep(5)
        done.append(item)

    return app, done


@pytest.mark.parametrize("serial_by", [None, lambda item: item % 4])
@virtual
async def test_it_finishes_what_runs_releases_the_rest_and_goes_on_at_resume(world, serial_by):
    app, done = slow(world, concurrency=2, serial_by=serial_by)
    await world.start(app)
    await world.publisher.publish_many(jobs, range(20))
    await asyncio.sleep(26)
    await world.admin.pause(jobs)
    await world.asleep(app)
    state = app[jobs].query_state()
    assert (len(done), state.paused, state.held) == (12, True, 0)
    assert len(await world.admin.peek(jobs)) == 8
    await world.admin.resume(jobs)
    await world.asleep(app)
    assert sorted(done) == list(range(20))
    assert not app[jobs].query_state().paused


@virtual
async def test_it_stays_paused_across_a_restart_and_no_trigger_costs_a_request(world):
    await world.admin.pause(jobs)
    await world.publisher.publish(jobs, 0)
    app, done = slow(world)
    world.serve(app)
    await world.asleep(app)
    for item in range(1, 30):
        await world.publisher.publish(jobs, item, delay=(0, 10, 100)[item % 3])
        await asyncio.sleep(0.1)
    await asyncio.sleep(600)
    assert app[jobs].query_state().requests == 3  # At its start, and at each end of the link-up.
    assert (done, app[jobs].query_state().state) == ([], State.ASLEEP)
    await world.admin.resume(jobs)
    await asyncio.sleep(6)
    assert sorted(done) == list(range(30))


@virtual
async def test_a_timer_stored_under_a_cover_that_began_in_the_pause_is_found(world):
    app, done = slow(world)
    await world.start(app)
    await world.admin.pause(jobs)
    for _ in range(80):
        await world.publisher.publish(jobs, 0, delay=5000)
        await asyncio.sleep(0.1)
    await world.admin.resume(jobs)
    await asyncio.sleep(0.1)
    await world.publisher.publish(jobs, 1, delay=100)
    await asyncio.sleep(107)
    assert done == [1]
