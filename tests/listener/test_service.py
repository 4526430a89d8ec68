"""How one run of a listener ends."""

import asyncio

from tests.support.virtual import virtual
from tests.support.waiting import until
from wakeq import Delivery, Queue


@virtual
async def test_a_stop_at_any_step_of_a_job_ends_the_listener_and_all_its_tasks(world):
    async def handle(item):
        pass

    for steps in range(120):
        app, queue = world.listener(), Queue(f"reports-{steps}", int)
        app.on(queue)(handle)
        await world.publisher.submit(queue, 1)
        await asyncio.sleep(60)
        before, serving = asyncio.all_tasks(), asyncio.create_task(app.serve())
        for _ in range(steps):
            await asyncio.sleep(0)
        app.stop()
        await asyncio.wait_for(serving, 60)
        assert asyncio.all_tasks() <= before
    assert app[queue].query_state().handled


@virtual
async def test_a_job_can_be_cancelled_while_its_listener_retires(world):
    app, queue, running = world.listener(), Queue("reports", int), []

    @app.on(queue)
    async def handle(item, delivery: Delivery):
        running.append(item)
        await until(lambda: delivery.stopping, 3600)

    job = await world.publisher.submit(queue, 1)
    serving = asyncio.create_task(app.serve())
    await until(lambda: running)
    app.retire()
    await asyncio.sleep(1)
    await job.cancel()
    await asyncio.wait_for(serving, 120)
