"""Batches whose messages have been through crashes."""

import asyncio

from pubsub import Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until

jobs = Queue("jobs", int)


@virtual
async def test_a_batch_that_runs_alone_does_not_wait_for_more_items(world):
    await world.publisher.publish_many(jobs, range(320))
    for _ in range(2):  # Two listeners die holding the pack.
        assert await world.store.lease("jobs", 1, 1)
        await asyncio.sleep(2)
    app, handled, began = world.listener(), [], now()

    @app.on_batch(jobs, max_wait=5)
    async def handle(items):
        handled.extend(items)

    world.serve(app)
    await until(lambda: len(handled) == 320, timeout=300)
    assert now() - began < 5
