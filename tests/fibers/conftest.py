"""Every kind of fiber behind one fixture."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from listener.fibers import LoopFiber, PoolFiber, StubFiber, ThreadFiber


class Rig:
    """Makes fibers of one kind, and lets time pass for them."""

    def __init__(self, factory):
        self._factory, self.fibers = factory, []
        self.escaped = []
        """Exceptions that reached whatever runs the fibers."""

    def make(self, **options):
        self.fibers.append(self._factory(**options))
        return self.fibers[-1]

    def catching(self, run, *args):
        try:
            run(*args)
        except Exception as error:
            self.escaped.append(error)

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            for fiber in self.fibers:
                if isinstance(fiber, StubFiber):
                    self.catching(fiber.advance, 0.001)
            time.sleep(0.0005)

    def drain(self, fiber):
        done = threading.Event()
        fiber.enqueue(done.set)
        self.until(done.is_set)

    def elapse(self, seconds):
        """Let alarms that are due within this time fire, on every fiber."""
        for fiber in self.fibers:
            if isinstance(fiber, StubFiber):
                fiber.advance(seconds)
        rung = threading.Event()
        self.make().schedule(seconds, rung.set)
        self.until(rung.is_set)


@pytest.fixture(params=["pool", "thread", "asyncio", "dispatcher", "inline", "stub"])
def rig(request, monkeypatch):
    def on_asyncio():
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda _, report: rig.escaped.append(report["exception"]))
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        cleanup.callback(loop.close)
        cleanup.callback(thread.join)
        cleanup.callback(loop.call_soon_threadsafe, loop.stop)
        return partial(LoopFiber, loop)

    def on_dispatcher():
        threads = cleanup.enter_context(ThreadPoolExecutor(3))
        return partial(LoopFiber, dispatch=lambda run: threads.submit(rig.catching, run))

    factories = {
        "pool": lambda: PoolFiber,
        "thread": lambda: ThreadFiber,
        "asyncio": on_asyncio,
        "dispatcher": on_dispatcher,
        "inline": lambda: partial(LoopFiber, dispatch=lambda run: rig.catching(run)),
        "stub": lambda: StubFiber,
    }
    with ExitStack() as cleanup:
        rig = Rig(factories[request.param]())
        monkeypatch.setattr(threading, "excepthook", lambda a: rig.escaped.append(a.exc_value))
        yield rig
        assert all([fiber.close(30) for fiber in rig.fibers])  # noqa: C419 - closes every one
        assert rig.escaped == []
