"""Background tasks, waits, and calls into users' code."""

import asyncio
import contextlib
import inspect
import logging
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol

from triggers._runtime.pool import ThreadPool

log = logging.getLogger("wakeq")

# From a user's code, these would end the event loop, or pass for the caller's own cancellation.
_UNRULY = (SystemExit, asyncio.CancelledError, CancelledError)


class Tasks:
    """Owns background tasks, so that none is collected, outlives its owner or fails unseen."""

    def __init__(self, on_error: Callable[[BaseException], None] | None = None) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}
        self._on_error = on_error

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.get_running_loop().create_task(work)
        self._running[task] = None
        task.add_done_callback(self._forget)

    async def join(self, timeout: float | None = None) -> None:
        """Wait until no task is left, or for `timeout`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._running:
                    await asyncio.wait(list(self._running))

    async def cancel(self, timeout: float | None = None) -> None:
        for task in self._running:
            task.cancel()
        await self.join(timeout)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if task.cancelled() or (error := task.exception()) is None:
            return
        if self._on_error:
            self._on_error(error)
        else:
            log.error("A background task failed", exc_info=error)


class Signal:
    """Wakes the tasks that are waiting now. A waiter checks its own condition before it waits."""

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[bool]] = []

    def notify(self) -> None:
        for waiter in self._waiters:
            _resolve(waiter, True)

    async def wait(self, timeout: float | None = None) -> bool:
        """Return False if the time ran out first."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiters.append(waiter)
        timer = None if timeout is None else loop.call_later(timeout, _resolve, waiter, False)
        try:
            return await waiter
        finally:
            self._waiters.remove(waiter)
            if timer:
                timer.cancel()


def _resolve(waiter: asyncio.Future[bool], notified: bool) -> None:
    if not waiter.done():
        waiter.set_result(notified)


class TakesTasks(Protocol):
    """A fiber, as far as the layers below `listener.fibers` need to know."""

    def enqueue(self, fn: Callable[..., Any], /, *args: Any) -> object: ...


def is_async(fn: object) -> bool:
    """Whether calling `fn` gives something for the event loop to run."""
    candidates = (fn, type(fn).__call__)
    return any(inspect.iscoroutinefunction(c) or inspect.isasyncgenfunction(c) for c in candidates)


async def invoke(pool: ThreadPool, fn: Callable[..., Any], *args: Any) -> Any:
    """Call a user's `def` or `async def` without blocking the event loop."""
    try:
        if is_async(fn):
            return await fn(*args)
        result = await asyncio.get_running_loop().run_in_executor(pool, guarded, fn, *args)
        return await result if inspect.isawaitable(result) else result
    except _UNRULY as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        raise _tamed(fn, error) from error


def guarded(fn: Callable[..., Any], *args: Any) -> Any:
    try:
        return fn(*args)
    except (*_UNRULY, StopIteration) as error:  # A future refuses to hold a StopIteration.
        raise _tamed(fn, error) from error


def _tamed(fn: object, error: BaseException) -> RuntimeError:
    return RuntimeError(f"{fn!r} raised {error!r}")


async def invoke_on(fiber: TakesTasks, fn: Callable[..., Any], *args: Any) -> None:
    """Run a user's function as a task of their fiber, and wait for its outcome."""
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()

    async def finish(rest: Awaitable[object]) -> None:
        try:
            await rest
        except _UNRULY as error:
            outcome.set_exception(_tamed(fn, error))
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def fail_if_dropped(rest: Awaitable[object]) -> None:
        if not outcome.done():
            if inspect.iscoroutine(rest):
                rest.close()
            outcome.set_exception(TypeError(f"{fn!r} is async, so its fiber must be a LoopFiber"))

    def task() -> Awaitable[None] | None:
        try:
            result = guarded(fn, *args)
            if inspect.isawaitable(result):
                finishing = finish(result)
                weakref.finalize(finishing, fail_if_dropped, result).atexit = False
                return finishing
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
        return None

    fiber.enqueue(task)
    await asyncio.wrap_future(outcome)
