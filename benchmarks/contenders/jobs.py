"""The programs that submit jobs and wait for them."""

import asyncio
import contextlib
import time

from benchmarks.items import items
from listener import Listener
from pubsub import AsyncPublisher
from tests.support.waiting import until


class Caller:
    def __init__(self, client, case):
        self._client, self._case = client, case

    async def load(self):
        job = await self._client.submit_many(self._case.queue, items(range(self._case.count)))
        return job.id

    async def status(self, id):
        """The job's status, and the requests that it took."""
        before = self._client.requests
        status = await self._client.job(self._case.queue, id).status()
        return status, self._client.requests - before

    async def ask(self, number):
        """Submit one item, and give the time at which its result came."""
        [item] = items([number])
        job = await self._client.submit(self._case.queue, item, id=str(number))
        assert await job.result(30) == number
        return time.monotonic()

    async def round_trip(self, id):
        began = time.monotonic()
        await self.status(id)
        return time.monotonic() - began


@contextlib.asynccontextmanager
async def caller(case):
    async with AsyncPublisher() as client:
        yield Caller(client, case)


@contextlib.asynccontextmanager
async def worker(case):
    """Its handler takes long enough for the caller to be waiting when it returns."""
    app = Listener()

    @app.on(case.queue)
    async def answer(item):
        await asyncio.sleep(0.1)
        case.ledger.times[item.n] = time.monotonic()
        return item.n

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(app.serve())
        await until(lambda: app[case.queue].query_state().link == "up")
        yield None
