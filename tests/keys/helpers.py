"""A queue with a key, and ways to watch it."""

import asyncio

from pubsub import Queue
from pubsub.keys.rows import PARTITIONS

hooks = Queue("hooks", tuple[str, int], key=lambda hook: hook[0])
without_key = Queue("hooks", tuple[str, int])


def recording(world, queue=hooks, seconds=0, **options):
    app, runs = world.listener(), []

    @app.on(queue, **options)
    async def handle(item):
        runs.append(item)
        await asyncio.sleep(seconds)

    return app, runs


async def rows(world, queue=hooks):
    partitions = [f"keys:{queue.name}:{n}" for n in range(PARTITIONS)]
    return [row for partition in partitions for row in await world.records.scan(partition)]
