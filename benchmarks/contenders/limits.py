"""A wakeq listener under a `Limit`, which notes when each call starts."""

import asyncio
import contextlib
import time
from collections import Counter

from listener import Listener
from pubsub.settings import read_settings


class CountedStorage:
    """The real storage, with a count of the requests for records."""

    def __init__(self, storage):
        self._storage, self.requests = storage, Counter()
        self.account, self.connect = storage.account, storage.connect

    def connect_records(self, *, create=True):
        store = self._storage.connect_records(create=create)
        for name in ("get", "scan", "commit"):
            setattr(store, name, self._counted(name, getattr(store, name)))
        return store

    def _counted(self, name, request):
        def counted(*arguments, **options):
            self.requests[name] += 1
            return request(*arguments, **options)

        return counted


class Worker:
    def __init__(self, case, limit, starts, takes):
        self._storage = CountedStorage(read_settings().storage)
        self._app, handle = Listener(storage=self._storage), case.ledger.handler()

        @self._app.on(case.queue, limit=limit)
        async def run(item):
            starts[item.n] = time.monotonic()
            await asyncio.sleep(takes)
            handle(item)

    def go(self):
        self._serving = asyncio.create_task(self._app.serve())

    def record_requests(self):
        return self._storage.requests.total()


@contextlib.asynccontextmanager
async def worker(case, **options):
    yield Worker(case, **options)
