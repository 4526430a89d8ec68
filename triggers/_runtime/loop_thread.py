"""The event-loop thread that serves blocking calls. It starts on first use."""

import asyncio
import contextlib
import functools
import threading
from _thread import LockType
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar

from triggers._runtime.forks import PerProcess, never_finalize
from triggers._runtime.native_threads import among_native_threads, start_native_thread
from triggers._runtime.pool import ThreadPool, is_exiting

T = TypeVar("T")

run_on_demand: dict[asyncio.AbstractEventLoop, Callable[[Future[Any]], None]] = {}
"""Loops that no thread keeps running, each with a function that runs it until a future is done."""


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPool())
    # A forked child shares the loop's selector, even if it never uses wakeq.
    never_finalize(loop)
    return loop


def _start_loop() -> asyncio.AbstractEventLoop:
    made: Future[asyncio.AbstractEventLoop] = Future()

    def make_and_run() -> None:
        try:
            loop = _new_loop()  # gevent's selector works only on the thread that made it.
        except Exception as error:
            made.set_exception(error)
        else:
            made.set_result(loop)
            loop.run_forever()

    try:
        start_native_thread(make_and_run, "wakeq-loop")
    except RuntimeError:
        if not is_exiting():
            raise
        loop = _new_loop()
        run_on_demand[loop] = functools.partial(_run_on_this_thread, loop, threading.Lock())
        return loop
    with among_native_threads():
        return made.result()


def _run_on_this_thread(
    loop: asyncio.AbstractEventLoop, one_caller: LockType, until: Future[Any]
) -> None:
    with one_caller:
        loop.run_until_complete(wait_until_done(until))


async def wait_until_done(future: Future[Any]) -> None:
    """Its result or error is left for the thread that is waiting for it."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: call_on(loop, done.set))
    await done.wait()


_shared_loop = PerProcess(_start_loop)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def shared_loop() -> asyncio.AbstractEventLoop:
    return _shared_loop.get()


def block_on(
    work: Coroutine[Any, Any, T],
    loop: asyncio.AbstractEventLoop | None = None,
    timeout: float | None = None,
) -> T:
    """Run `work` on `loop`, or else on this process's shared loop, and wait for its result."""
    loop = loop or shared_loop()
    if running_loop() is loop:
        work.close()
        raise RuntimeError(
            "a blocking wakeq call would stop the event loop that has to serve it; in async code "
            "use app.async_publisher, AsyncPublisher or AsyncEventBus"
        )
    return _result(asyncio.run_coroutine_threadsafe(work, loop), loop, timeout)


def _result(future: Future[T], loop: asyncio.AbstractEventLoop, timeout: float | None = None) -> T:
    if run_until_done := run_on_demand.get(loop):
        run_until_done(future)
    with among_native_threads():
        return future.result(timeout)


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
        if is_exiting() and running_loop() is not loop:
            with contextlib.suppress(Exception):
                _result(closing, loop, timeout=10)
