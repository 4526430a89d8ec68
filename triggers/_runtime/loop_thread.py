"""The one lazy event-loop thread under the blocking API."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from triggers._runtime.forks import never_finalize
from triggers._runtime.pool import ThreadPool

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}


def shared_loop() -> asyncio.AbstractEventLoop:
    """This process's loop. A forked child gets its own."""
    pid = os.getpid()
    if pid not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            loop.set_default_executor(ThreadPool())
            never_finalize(loop)
            threading.Thread(target=loop.run_forever, name="wakeq-loop", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def block_on(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    loop = loop or shared_loop()
    if running_loop() is loop:
        work.close()
        raise RuntimeError(
            "a blocking wakeq call would stop the event loop that has to serve it; in async code "
            "use app.async_publisher, AsyncPublisher or AsyncEventBus"
        )
    return asyncio.run_coroutine_threadsafe(work, loop).result()


def call_on(loop: asyncio.AbstractEventLoop | None, callback: Callable[[], object]) -> None:
    """Have `loop` make a call, from any thread. A loop that has ended has no use for it."""
    if loop is not None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)


def close_unattended(close: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Close what its owner left open, at exit or from the garbage collector on any thread."""
    if loop := _loops.get(os.getpid()):
        closing = asyncio.run_coroutine_threadsafe(close(), loop)
        if not threading.main_thread().is_alive():
            with contextlib.suppress(Exception):
                closing.result(10)
