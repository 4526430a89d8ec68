"""The event-loop thread that serves blocking calls. It starts on first use."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

from triggers._runtime.forks import PerProcess, never_finalize
from triggers._runtime.pool import ThreadPool

T = TypeVar("T")


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPool())
    # A forked child shares the loop's selector, even if it never uses wakeq.
    never_finalize(loop)
    threading.Thread(target=loop.run_forever, name="wakeq-loop", daemon=True).start()
    return loop


_shared_loop = PerProcess(_start_loop)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def block_on(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Run `work` on `loop`, or else on this process's shared loop, and wait for its result."""
    loop = loop or _shared_loop.get()
    if running_loop() is loop:
        work.close()
        raise RuntimeError(
            "a blocking wakeq call would stop the event loop that has to serve it; in async code "
            "use app.async_publisher, AsyncPublisher or AsyncEventBus"
        )
    return asyncio.run_coroutine_threadsafe(work, loop).result()


def call_on(
    loop: asyncio.AbstractEventLoop | None,
    callback: Callable[[], object],
    context: Context | None = None,
) -> None:
    """Have `loop` make a call, from any thread. The call is dropped if the loop has ended."""
    if loop is not None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback, context=context)


def close_unattended(close: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Close what its owner left open, at exit or from the garbage collector on any thread."""
    if loop := _shared_loop.get_if_made():
        closing = asyncio.run_coroutine_threadsafe(close(), loop)
        # At exit the loop's thread is about to be killed, so wait. A collection must not block.
        if not threading.main_thread().is_alive():
            with contextlib.suppress(Exception):
                closing.result(10)
