"""Where a case runs: a store and a bus of its own, and a process for each participant."""

import asyncio
import contextlib
import gc
import importlib
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import traceback
import uuid
from dataclasses import dataclass, field, replace

from benchmarks.items import Item, Ledger
from pubsub import Admin, Queue
from tests.support.azurite import Azurite
from tests.support.proxy import Proxy
from tests.support.standin import StandIn
from tests.support.waiting import wait_until

DELAY = 0.010

_PATIENCE = 300
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["benchmarks.contenders.wakeq", "azure.servicebus.aio", "azure.storage.queue.aio"]
)


def unique_name():
    return f"b{uuid.uuid4().hex[:16]}"


@dataclass(frozen=True)
class Case:
    """What a participant's process is told."""

    env: dict[str, str]
    count: int
    ledger: Ledger
    size: int = 200
    shards: int = 1
    name: str = field(default_factory=unique_name)

    @property
    def queue(self):
        return Queue(self.name, Item, shards=self.shards)

    def again(self, **changes):
        """The same queue, with no item handled yet."""
        return replace(self, ledger=Ledger(self.count), **changes)


class Child:
    """Enters `contenders.<role>` in a new process, and calls the methods of what that gives."""

    def __init__(self, role, case, **options):
        self._role = role
        self._line, theirs = _processes.Pipe()
        self.process = _processes.Process(target=_serve, args=(theirs, role, case, options))
        self.process.start()
        theirs.close()

    def call(self, method, *arguments, patience=_PATIENCE):
        self._line.send((method, arguments))
        return self.answer(patience)

    def answer(self, patience=_PATIENCE):
        if not self._line.poll(patience):
            raise RuntimeError(f"{self._role} does not answer")
        failure, value = self._line.recv()
        if failure:
            raise RuntimeError(f"{self._role} failed:\n{failure}")
        return value

    def end(self):
        self.process.kill()
        self.process.join()
        self._line.close()


def _serve(line, role, case, options):
    async def obey():
        async with getattr(module, name)(case, **options) as participant:
            calls = asyncio.Queue()
            asyncio.get_running_loop().add_reader(line, lambda: calls.put_nowait(receive()))
            gc.collect()  # Or the collection that start-up has made due could fall in a short run.
            line.send((None, None))
            while True:
                method, arguments = await calls.get()
                value = (_OF_ANY_PROCESS.get(method) or getattr(participant, method))(*arguments)
                line.send((None, await value if asyncio.iscoroutine(value) else value))

    def receive():
        try:
            return line.recv()
        except EOFError:  # The benchmark has died, and must leave nothing running.
            os._exit(1)

    os.environ.update(case.env)
    try:
        contender, name = role.split(".")
        module = importlib.import_module(f"benchmarks.contenders.{contender}")
        with asyncio.Runner(loop_factory=getattr(module, "new_event_loop", None)) as runner:
            runner.run(obey())
    except Exception:
        line.send((traceback.format_exc(), None))


def _peak_mb():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


_OF_ANY_PROCESS = {"peak_mb": _peak_mb, "cpu_seconds": time.process_time}


class Site(contextlib.ExitStack):
    """The embedded store in a new folder or, given `azure`, a new proxy and topic."""

    def __init__(self, azure=None):
        super().__init__()
        self.proxy = None
        if azure:
            self.proxy = self.enter_context(Proxy(azure.azurite, delay=DELAY))
            storage, bus = self.proxy.connection_string, azure.standin.connection_string
            unwatched, trust = azure.azurite.connection_string, azure.standin.env
        else:
            storage = bus = unwatched = self.enter_context(tempfile.TemporaryDirectory())
            trust = {}
        self.env = {
            "WAKEQ_STORAGE": storage,
            "WAKEQ_BUS": bus,
            "WAKEQ_TOPIC": unique_name(),
        } | trust
        self.admin = self.enter_context(Admin(storage=unwatched, bus="none"))

    def case(self, count, **options):
        return Case(self.env, count, Ledger(count), **options)

    def start_many(self, count, role, case, **options):
        """Processes that are ready. They end with the site, if not before."""
        children = [Child(role, case, **options) for _ in range(count)]
        for child in children:
            self.callback(child.end)
        for child in children:
            child.answer()
        return children

    def start(self, role, case, **options):
        return self.start_many(1, role, case, **options)[0]

    def finish(self, case, workers):
        """Check that each item was handled and the queue is empty. Gives when that came true."""
        handled = case.ledger.wait(range(case.count))
        wait_until(lambda: not self.admin.depth(case.queue).messages, timeout=120)
        if self.proxy:
            return max(handled, self.proxy.latest("delete") + DELAY)
        return max(worker.call("last_delete") for worker in workers)

    def drain(self, role, case, processes=1, **options):
        """Seconds from the first read to the last delete."""
        workers = self.start_many(processes, role, case, **options)
        began = go(workers)
        seconds = self.finish(case, workers) - began
        for worker in workers:
            worker.end()
        return seconds

    def fill(self, role, case, **options):
        """Publish a case's items. Gives the rate, after a warm-up."""
        publisher = self.start(role, case, **options)
        rest = warm_up(publisher, case)
        began, ended = send(publisher, rest)
        publisher.end()
        return len(rest) / (ended - began)


@dataclass(frozen=True)
class Azure:
    azurite: Azurite
    standin: StandIn


@contextlib.contextmanager
def local_azure():
    with Azurite(any_api_version=True) as azurite, StandIn() as standin:
        yield Azure(azurite, standin)


def go(workers):
    """Workers start up, then hold their first read until they are told this. Gives the time."""
    began = time.monotonic()
    for worker in workers:
        worker.call("go")
    return began


def send(publisher, numbers):
    """Publish these items. Gives the times at which that began and ended."""
    return publisher.call("send", numbers)


def warm_up(publisher, case):
    """Publish a case's first items, to open the connections. Gives the numbers of the rest."""
    few = min(64, case.count // 2)
    send(publisher, range(1))  # Creates the queue.
    send(publisher, range(1, few))
    return range(few, case.count)


def sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


def wait_asleep(listeners):
    deadline = time.monotonic() + 60
    while not all(listener.call("is_asleep") for listener in listeners):
        if time.monotonic() > deadline:
            raise RuntimeError("a listener does not fall asleep")
        time.sleep(0.1)
