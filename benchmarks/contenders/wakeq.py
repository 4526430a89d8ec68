"""wakeq, at its default settings unless a case says otherwise."""

import asyncio
import contextlib
import functools
import importlib
import logging
import time
from operator import attrgetter

from benchmarks.contenders import Sender, from_one_thread, from_tasks
from benchmarks.items import Item
from listener import Listener, Reject, State, telemetry
from listener.handler import CallChain
from pubsub import AsyncAdmin, AsyncPublisher, Publisher, Queue
from pubsub.settings import read_settings
from pubsub.stores.base import MAX_MESSAGE_BYTES, LocalQueueStore
from tests.support.waiting import until


@contextlib.asynccontextmanager
async def publisher(case, *, pack=True, callers=None, blocking=False):
    """Uses `publish_many` or, given `callers` or `blocking`, `publish`."""
    queue = case.queue

    async def waiting():
        async with AsyncAdmin(bus="none") as admin:
            return (await admin.depth(queue)).messages

    if blocking:
        with Publisher() as client:
            yield Sender(case, from_one_thread(functools.partial(client.publish, queue)), waiting)
        return
    async with AsyncPublisher() as client:
        if callers:
            publish_all = from_tasks(callers, functools.partial(client.publish, queue))
        else:
            publish_all = functools.partial(client.publish_many, queue, pack=pack)
        yield Sender(case, publish_all, waiting)


@contextlib.asynccontextmanager
async def worker(case, *, kind="async def", max_idle=5, without_telemetry=False, **options):
    if without_telemetry:
        telemetry.reporting = lambda *arguments: contextlib.nullcontext()
        telemetry.record_latency = CallChain.follow_tracing = lambda *arguments: None
    if kind == "reject":
        logging.getLogger("wakeq").setLevel(logging.CRITICAL)
    if case.size > MAX_MESSAGE_BYTES:  # Otherwise the first large item waits for this.
        importlib.import_module("azure.storage.blob.aio")
    storage = GatedStorage(read_settings().storage)
    app = Listener(storage=storage, max_idle=max_idle)
    _consume(app, case, kind, **options)
    listening = Listening(app[case.queue], storage)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(app.serve())
        await until(lambda: listening.state().link == "up")
        await storage.queues.create(case.name)  # Opens the connection, as every contender does.
        yield listening


def _consume(app, case, kind, *, keyed=False, **options):
    queue, handle = case.queue, case.ledger.handler()
    times, now = case.ledger.times, time.monotonic
    if keyed:
        options["serial_by"] = attrgetter("account")

    async def handle_async(item):
        times[item.n] = now()

    async def take_a_second(item):
        await asyncio.sleep(1)
        handle(item)

    async def pass_on(item):
        handle(item)
        return item

    async def reject(item):
        handle(item)
        raise Reject("for the benchmark")

    def handle_batch(batch):
        for item in batch:
            handle(item)

    match kind:
        case "observer":
            app[queue].subscribe(handle)
        case "on_batch":
            app.on_batch(queue)(handle_batch)
        case "output=":
            app.on(queue, output=Queue(f"{queue.name}-out", Item))(pass_on)
        case _:
            handlers = {"def": handle, "async def": handle_async}
            handlers |= {"slow": take_a_second, "reject": reject}
            app.on(queue, **options)(handlers[kind])


class Listening:
    def __init__(self, queue_listener, storage):
        self.state, self.go, self._storage = queue_listener.query_state, storage.gate.set, storage

    def is_asleep(self):
        return self.state().state is State.ASLEEP

    def last_delete(self):
        return self._storage.last_delete


class GatedStorage:
    """The real storage, but reads wait for the gate, so that start-up stays off the clock."""

    def __init__(self, storage):
        self._storage, self.account = storage, storage.account
        self.gate, self.last_delete = asyncio.Event(), 0.0

    def connect_records(self, *, create=True):
        return self._storage.connect_records(create=create)

    def connect(self, *, create=True):
        queues, blobs = self._storage.connect(create=create)
        lease = queues.lease

        async def lease_when_open(*arguments):
            await self.gate.wait()
            return await lease(*arguments)

        async def delete_and_note(delete, *arguments):
            deleted = await delete(*arguments)
            self.last_delete = time.monotonic()
            return deleted

        queues.lease = lease_when_open
        queues.delete = functools.partial(delete_and_note, queues.delete)
        if isinstance(queues, LocalQueueStore):
            queues.delete_many = functools.partial(delete_and_note, queues.delete_many)
        self.queues = queues
        return queues, blobs
