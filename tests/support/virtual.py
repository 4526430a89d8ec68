"""Runs async tests on virtual time, with storage and the bus in memory."""

import asyncio
import contextlib
import functools
import inspect

from listener import Listener, State
from listener.testing.virtual_loop import VirtualLoop
from pubsub import AsyncAdmin, AsyncPublisher
from pubsub.stores.embedded import MemoryStorage
from tests.support.waiting import until
from triggers import MemoryBus
from triggers._runtime.backoff import rng


def virtual(test):
    """Run an `async def` test on virtual time. If it has a `world` parameter, it gets a `World`."""
    signature = inspect.signature(test)

    async def main(kwargs):
        async with World() as world:
            await test(**kwargs, **({"world": world} if "world" in signature.parameters else {}))

    @functools.wraps(test)
    def run(**kwargs):
        rng.seed(0)
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(main(kwargs))

    del run.__wrapped__
    others = [p for p in signature.parameters.values() if p.name != "world"]
    run.__signature__ = signature.replace(parameters=others)
    return run


def now():
    return asyncio.get_running_loop().time()


class _Tapped:
    """Storage whose queue and record requests go through `World.tap`."""

    def __init__(self, world):
        self._world, self.account = world, world.memory.account

    def connect(self, *, create=True):
        store, blobs = self._world.memory.connect(create=create)
        return _TappedStore(self._world, store), blobs

    def connect_records(self, *, create=True):
        store = self._world.memory.connect_records(create=create)
        tapped = _TappedStore(self._world, store, prefix="table-")
        tapped.now = store.now
        return tapped


class _TappedStore:
    def __init__(self, world, store, prefix=""):
        self._world, self._store, self._prefix = world, store, prefix
        self.close = store.close

    def __getattr__(self, operation):
        async def request(*args, **options):
            self._world.requests.append((self._prefix + operation, *args))
            call = functools.partial(getattr(self._store, operation), *args, **options)
            return await self._world.tap(self._prefix + operation, args, call)

        return request


class World(contextlib.AsyncExitStack):
    """One storage account and one bus.

    `requests` lists every queue request as `(operation, queue, *arguments)`, and every record
    request as `("table-scan", partition, *arguments)` and so on. Replace `tap` to delay or fail
    some. `store`, `blobs` and `records` reach the storage directly, unlisted.
    """

    def __init__(self):
        super().__init__()
        self.memory, self.bus = MemoryStorage(), MemoryBus()
        self.store, self.blobs = self.memory.connect()
        self.records = self.memory.connect_records()
        self.requests = []
        self.settings = {"storage": _Tapped(self), "bus": self.bus}
        self.publisher = AsyncPublisher(**self.settings)
        self.admin = AsyncAdmin(storage=self.memory, bus=self.bus)
        self.push_async_callback(self.publisher.close)
        self.push_async_callback(self.admin.close)

    async def tap(self, operation, args, call):
        return await call()

    def made(self, operation):
        return [request for request in self.requests if request[0] == operation]

    def listener(self, **options):
        return Listener(**self.settings | options)

    def serve(self, app):
        """Start `app`, to be stopped when the test ends. Gives its task."""
        task = asyncio.create_task(app.serve())

        async def stop():
            if not task.done():
                app.stop()
                await task

        self.push_async_callback(stop)
        return task

    async def asleep(self, *apps, timeout=300):
        """Wait until every queue of these running apps is asleep."""

        def all_asleep():
            states = [queue.query_state() for app in apps for queue in app.queues]
            return all(state.state is State.ASLEEP and state.link == "up" for state in states)

        await asyncio.sleep(0.01)
        await until(all_asleep, timeout)

    async def start(self, *apps):
        """Serve these apps, wait until they sleep, and forget the requests so far."""
        for app in apps:
            self.serve(app)
        await self.asleep(*apps)
        self.requests.clear()
