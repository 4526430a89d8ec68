"""An agent whose instances are real listeners, in memory and on virtual time."""

import asyncio
import functools
from collections import Counter

from listener import Delivery, Listener
from listener.scaling import Agent, Callback
from listener.testing.virtual_loop import VirtualLoop
from pubsub import AsyncAdmin, AsyncPublisher, Queue
from pubsub.stores.embedded import MemoryStorage
from triggers._runtime.backoff import rng
from triggers._runtime.clock import monotonic
from triggers.memory import MemoryBus


def on_virtual_time(test):
    """Runs an async test, whose first parameter is the `rig` fixture."""

    @functools.wraps(test)
    def run(rig, **fixtures):
        async def main():
            try:
                await test(rig, **fixtures)
            finally:
                await rig.close()

        rng.seed(1)
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(main())

    return run


class Watched:
    """Storage, or one of its stores, that counts calls and can be made to fail."""

    def __init__(self, real, calls, faults):
        self._real, self._calls, self._faults = real, calls, faults

    def connect(self, **options):
        store, blobs = self._real.connect(**options)
        return Watched(store, self._calls, self._faults), blobs

    def connect_records(self, **options):
        return Watched(self._real.connect_records(**options), self._calls, self._faults)

    def __getattr__(self, name):
        if name not in ("account", "now"):
            self._calls[name] += 1
        if name in self._faults:
            raise self._faults[name]
        return getattr(self._real, name)


class Rig:
    """An item is the seconds that its handler takes."""

    def __init__(self):
        self.storage, self.bus = MemoryStorage(), MemoryBus()
        self.queue = Queue("jobs", float)
        self.handling, self.records = {}, True
        self.schedule, self.ticks = None, []
        self.start_up, self.retires = 0.5, False
        self.before_each = lambda delivery: None
        self.requests, self.faults = Counter(), {}
        """The agent's own."""
        self.asked, self.done, self.workers = [], [], []
        self.running = self.stopped_under_work = 0
        self._tasks, self._agent = [], None

    @functools.cached_property
    def publisher(self):
        return AsyncPublisher(storage=self.storage, bus=self.bus, records=self.records)

    @functools.cached_property
    def admin(self):
        return AsyncAdmin(storage=self.storage, bus=self.bus)

    @property
    def history(self):
        return [instances for _, instances in self.asked]

    async def start_agent(self, scale=None, current=None, **options):
        app = self.app(Watched(self.storage, self.requests, self.faults))
        target = Callback(scale or self.scale, current or self._current)
        target.retires = self.retires
        self._agent = Agent(app, target, **{"cooldown": 10} | options)
        self._serving = asyncio.create_task(self._agent.serve())
        await asyncio.sleep(15)

    async def stop_agent(self):
        self._agent.stop()
        await self._serving

    async def publish(self, item=0.0, **options):
        await self.publisher.publish(self.queue, item, **options)

    async def publish_many(self, items, **options):
        await self.publisher.publish_many(self.queue, items, **options)

    async def scale(self, instances):
        self.asked.append((monotonic(), instances))
        while len(self.workers) < instances:
            self.workers.append(self.app(self.storage))
            self._tasks.append(asyncio.create_task(self._serve(self.workers[-1])))
        while self.retires and len(self.workers) > instances:
            self.workers.pop().retire()
        while len(self.workers) > instances:
            self.stopped_under_work += self.running
            self.workers.pop().stop()

    def app(self, storage):
        app = Listener(storage=storage, bus=self.bus, shutdown_timeout=1, records=self.records)
        if self.schedule:

            @app.cron("ticks", self.schedule)
            async def tick(due):
                self.ticks.append((due, app.now()))

        @app.on(self.queue, **self.handling)
        async def handle(duration: float, delivery: Delivery):
            self.before_each(delivery)
            self.running += 1
            try:
                await asyncio.sleep(duration)
            finally:
                self.running -= 1
            self.done.append(monotonic())

        return app

    async def close(self):
        if self._agent:
            await self.stop_agent()
        for worker in self.workers:
            worker.stop()
        await asyncio.gather(*self._tasks)
        await self.publisher.close()
        await self.admin.close()

    async def _current(self):
        return len(self.workers)

    async def _serve(self, app):
        await asyncio.sleep(self.start_up)
        await app.serve()
