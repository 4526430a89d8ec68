"""A publisher and a queue's listeners in one process, each with connections of its own."""

import asyncio
import contextlib
import random
import time

from pubsub import AsyncPublisher, Queue
from tests.support.waiting import until
from wakeq import Listener, State


@contextlib.asynccontextmanager
async def pipeline(case, *, listeners):
    queue, waits = Queue(case.name, float, shards=case.shards), []
    apps = [Listener() for _ in range(listeners)]

    async def handle(published_at):
        waits.append(time.monotonic() - published_at)

    async with AsyncPublisher() as publisher, asyncio.TaskGroup() as tasks:
        for app in apps:
            app.on(queue)(handle)
            tasks.create_task(app.serve())
        yield Pipeline(queue, publisher, apps, waits)


class Pipeline:
    def __init__(self, queue, publisher, apps, waits):
        self._queue, self._publisher, self._apps, self._waits = queue, publisher, apps, waits

    async def fall_asleep(self):
        states = [app[self._queue].query_state for app in self._apps]
        while not all(state().state is State.ASLEEP for state in states):
            await asyncio.sleep(0.2)

    async def stream(self, rate, seconds):
        """Publish `rate` items a second, at random. Gives the seconds that each waited."""
        count, began = round(rate * seconds), time.monotonic()
        rng = random.Random(f"{count} {len(self._apps)} {self._queue.shards}")
        times = [rng.uniform(0, seconds) for _ in range(count)]
        self._waits.clear()
        async with asyncio.TaskGroup() as calls:
            for at in sorted(times):
                await asyncio.sleep(began + at - time.monotonic())
                calls.create_task(self._publisher.publish(self._queue, time.monotonic()))
        await until(lambda: len(self._waits) >= count)
        await asyncio.sleep(began + seconds - time.monotonic())
        return self._waits
