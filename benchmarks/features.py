"""Every feature, through each interface and store, with one item and with many."""

import asyncio
import contextlib
import inspect
import os
import tempfile
import threading
import time
from datetime import datetime
from unittest.mock import patch

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.items import Item, items
from benchmarks.operations import check, command
from benchmarks.report import Table, number
from benchmarks.rig import Site, local_azure, unique_name
from tests.support.waiting import until
from wakeq import Admin, AsyncAdmin, AsyncPublisher, Limit, Listener, Publisher, Queue, Topic
from wakeq.sqlalchemy import AsyncOutbox, Outbox

MANY, FEW = 20_000, 500
ITEMS_PER_KEY = 40
WIDE_LIMIT = Limit(rate=100_000, concurrency=32)
"""It holds nothing back, so a drain shows what keeping to a limit costs."""
INTERFACES = "Blocking", "Async", "Command"


@contextlib.contextmanager
def middleware(call):
    check("a header", call.headers["tenant"], "acme")
    yield


def key_of(item):
    return f"k{item.n % (MANY // ITEMS_PER_KEY)}"


class Worker:
    """A listener on a thread, with a queue for each feature. It notes when each item is handled."""

    def __init__(self, *, blocking):
        name, self.handled, self.lateness, self.app = unique_name(), [], [], Listener()
        self.plain, self.headers, self.timers, self.jobs, self.limited, self.sent = (
            Queue(f"{name}-{n}", Item) for n in range(6)
        )
        self.keyed, self.both = (Queue(f"{name}-{n}", Item, key=key_of) for n in "ab")
        self.topic, self.ticks = Topic(name, Item), Queue(f"{name}-ticks")
        self.subscribers = [self.topic.subscriber(one) for one in ("billing", "mail", "stock")]

        def handle(item):
            self.handled.append(time.monotonic())

        def tick(due: datetime):
            self.lateness.append(time.time() - due.timestamp())

        async def handle_async(item):
            handle(item)

        async def tick_async(due: datetime):
            tick(due)

        options = {self.headers: {"middleware": [middleware]}}
        options[self.limited] = options[self.both] = {"limit": WIDE_LIMIT}
        self.queues = [self.plain, self.timers, self.jobs, self.sent, self.keyed, *options]
        self.queues += self.subscribers
        for queue in self.queues:
            self.app.on(queue, **options.get(queue, {}))(handle if blocking else handle_async)
        self.app.cron(self.ticks.name, "* * * * * *")(tick if blocking else tick_async)

    @contextlib.contextmanager
    def running(self):
        thread = threading.Thread(target=self.app.run)
        thread.start()
        try:
            yield
        finally:
            self.app.stop()
            thread.join()


class Commands:
    """The calls of a publisher and an admin that have a command."""

    def __init__(self, folder):
        self._file = f"{folder}/items.jsonl"

    def write(self, load):
        with open(self._file, "w") as file:
            file.writelines(f"{item.model_dump_json()}\n" for item in load)

    def publish_many(self, queue, load, delay=0, headers=None):
        options = [f"--header={name}={value}" for name, value in (headers or {}).items()]
        return command("publish", queue.name, self._file, f"--delay={delay}", *options)

    def publish_and_wait(self, queue):
        return command("publish", queue.name, self._file, "--wait")

    def pause(self, queue):
        return command("pause", queue.name)

    def resume(self, queue):
        return command("resume", queue.name)

    def scheduled(self, queue):
        return command("scheduled", queue.name)

    def purge(self, queue):
        return command("purge", queue.name, "--yes")

    def depth(self, queue):
        return command("top", queue.name, "--once")

    def subscribers(self, topic):
        return command("topics")


class Tour:
    """Takes one load through every feature. Queues stay paused but for their own drain."""

    def __init__(self, worker, stage, count, publisher, admin):
        """`stage` is a publisher and an admin for the steps that are not timed."""
        self._worker, self._load, self.seconds = worker, list(items(range(count))), {}
        self._publisher, self._admin, (self._stager, self._operator) = publisher, admin, stage
        self._by_command = isinstance(publisher, Commands)

    async def take(self, outbox):
        if self._by_command:
            self._publisher.write(self._load)
        await self._plain_and_paused()
        await self._timers()
        await (self._jobs_by_command() if self._by_command else self._jobs())
        await self._topics()
        await self._keys()
        if not self._by_command:
            await self._limits()
            await self._until_handled("Outbox: commit, to the last handler", outbox, self._load)
        return self.seconds

    async def _plain_and_paused(self):
        plain, with_headers = self._worker.plain, self._worker.headers
        await self._publish("No feature: publish", plain)
        await self._drain("No feature: drain", plain)
        await self._publish("Headers: publish", with_headers, headers={"tenant": "acme"})
        await self._drain("Headers: drain through middleware", with_headers)
        await self._time("Pausing: `resume`", self._admin.resume, plain)
        await self._time("Pausing: `pause`", self._admin.pause, plain)

    async def _timers(self):
        worker, queue = self._worker, self._worker.timers
        await self._publish("Timers: publish", queue, delay=3600)
        await self._time("Timers: `scheduled`", self._admin.scheduled, queue)
        await self._purge("Timers: `purge`", queue)
        if self._by_command:
            return
        with patch("pubsub.connection.LONGEST_WAIT_IN_QUEUE", 0):
            await self._stager.publish_many(queue, self._load, delay=1)
        await asyncio.sleep(1.1)
        await self._drain("Timers: fire and drain", queue)
        if len(self._load) == 1:
            worker.lateness.clear()
            await self._operator.resume(worker.ticks)
            await until(lambda: len(worker.lateness) > 1)  # The first fell due while it was paused.
            await self._operator.pause(worker.ticks)
            self.seconds["Cron: a tick, to its handler"] = worker.lateness[1]

    async def _jobs(self):
        queue, publisher, load = self._worker.jobs, self._publisher, self._load
        submit = (publisher.submit_many, load) if load[1:] else (publisher.submit, load[0])
        job = await self._time("Jobs: submit", submit[0], queue, submit[1])
        await self._time("Jobs: `status`", job.status)
        check("cancel", (await self._time("Jobs: `cancel`", job.cancel)).state, "cancelled")
        await self._operator.purge(queue)

        async def submit_and_wait():
            job = await _finished(submit[0](queue, submit[1]))
            check("wait", (await _finished(job.wait())).done, len(load))

        await self._run_job(submit_and_wait)

    async def _jobs_by_command(self):
        queue = self._worker.jobs
        job = await self._stager.submit_many(queue, self._load)
        await self._time("Jobs: `status`", command, "job", "show", queue.name, job.id)
        await self._time("Jobs: `cancel`", command, "job", "cancel", queue.name, job.id)
        check("cancel", (await job.status()).state, "cancelled")
        await self._operator.purge(queue)
        await self._run_job(lambda: self._publisher.publish_and_wait(queue))

    async def _run_job(self, submit_and_wait):
        await self._operator.resume(self._worker.jobs)
        await self._time("Jobs: submit, run and wait", submit_and_wait)
        await self._operator.pause(self._worker.jobs)

    async def _topics(self):
        topic = self._worker.topic
        await self._publish("Topics: publish to three subscribers", topic)
        await self._time("Topics: `subscribers`", self._admin.subscribers, topic)
        await self._drain("Topics: drain all three", *self._worker.subscribers)

    async def _keys(self):
        queue = self._worker.keyed
        await self._stager.publish_many(queue, self._load)
        await self._time("Keys: `depth`", self._admin.depth, queue)
        await self._purge("Keys: `purge`", queue)
        await self._publish("Keys: publish", queue)
        await self._drain("Keys: drain", queue)

    async def _limits(self):
        for name, queue in ("drain", self._worker.limited), ("drain with keys", self._worker.both):
            await self._stager.publish_many(queue, self._load)
            await self._drain(f"Limits: {name}", queue)

    async def _time(self, name, call, *arguments, **options):
        began = time.monotonic()
        result = await _finished(call(*arguments, **options))
        self.seconds[name] = time.monotonic() - began
        return result

    async def _publish(self, name, queue, **options):
        await self._time(name, self._publisher.publish_many, queue, self._load, **options)

    async def _purge(self, name, queue):
        await self._time(name, self._admin.purge, queue)
        check(name, (await self._operator.depth(queue)).items, 0)

    async def _drain(self, name, *queues):
        async def resume():
            await asyncio.gather(*map(self._operator.resume, queues))

        await self._until_handled(name, resume, copies=len(queues))
        if self._by_command and queues != (self._worker.keyed,):
            del self.seconds[name]  # Only keys are drained differently after a command's publish.
        for queue in queues:
            while (await self._operator.depth(queue)).messages:
                await asyncio.sleep(0.02)
            await self._operator.pause(queue)

    async def _until_handled(self, name, start, *arguments, copies=1):
        handled, count = self._worker.handled, copies * len(self._load)
        handled.clear()
        began = time.monotonic()
        await _finished(start(*arguments))
        await until(lambda: len(handled) >= count, timeout=120)
        self.seconds[name] = handled[count - 1] - began


async def _finished(result):
    return await result if inspect.isawaitable(result) else result


async def outbox_for(interface, stack, folder, queue):
    """A function that publishes items in a transaction of a SQLite database."""
    if interface == "Async":
        async_engine = create_async_engine(f"sqlite+aiosqlite:///{folder}/shop.db")
        stack.push_async_callback(async_engine.dispose)
        async_outbox = await stack.enter_async_context(AsyncOutbox(async_engine))
        await async_outbox.create_table()

        async def commit_async(load):
            async with async_engine.begin() as connection:
                await async_outbox.publish_many(connection, queue, load)

        return commit_async
    engine = sa.create_engine(f"sqlite:///{folder}/shop.db")
    stack.callback(engine.dispose)
    outbox = stack.enter_context(Outbox(engine))
    outbox.create_table()

    def commit(load):
        with engine.begin() as connection:
            outbox.publish_many(connection, queue, load)

    return commit


async def tours(azure, interface, counts):
    """For each count, the seconds that each step took."""
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, stack.enter_context(Site(azure)).env))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stage = [await stack.enter_async_context(kind()) for kind in (AsyncPublisher, AsyncAdmin)]
        clients = stage
        if interface == "Blocking":
            clients = [stack.enter_context(kind()) for kind in (Publisher, Admin)]
        worker = Worker(blocking=interface == "Blocking")
        for queue in {*worker.queues, worker.ticks} - {worker.sent}:
            await stage[1].pause(queue)
        for subscriber in worker.subscribers:
            await stage[1].add_subscriber(subscriber, wait=False)
        outbox = await outbox_for(interface, stack, folder, worker.sent)
        stack.enter_context(worker.running())
        await until(lambda: worker.app[worker.plain].query_state().link == "up")
        await Tour(worker, stage, 2, *clients).take(outbox)  # This opens every connection.
        if interface == "Command":
            clients = [Commands(folder)] * 2
        return [await Tour(worker, stage, count, *clients).take(outbox) for count in counts]


def run(quick):
    counts, columns = (1, FEW if quick else MANY), {}
    with local_azure() as azure:
        for interface in INTERFACES:
            stores = [asyncio.run(tours(on, interface, counts)) for on in (None, azure)]
            for count, *times in zip(counts, *stores, strict=True):
                columns[f"{interface}, {count:,}"] = times

    def cell(name, stores):
        return " / ".join(number(1000 * times[name]) for times in stores if name in times)

    table = Table(["Milliseconds, embedded / Azurite", *columns])
    names = list(columns["Blocking, 1"][0])
    features = [name.partition(":")[0] for name in names]
    for name in sorted(names, key=lambda name: features.index(name.partition(":")[0])):
        table.add(name, *(cell(name, stores) for stores in columns.values()))
    return [table]
