"""Background tasks, and waiting for a notification."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from triggers._runtime.log import get_logger

log = get_logger("wakeq")

R = TypeVar("R")
OnError = Callable[[BaseException], None]


class Tasks:
    """Owns background tasks, so that none is collected, outlives its owner or fails unseen."""

    def __init__(self, on_error: OnError | None = None) -> None:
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
        await self._wait_for_all(timeout, cancel=False)

    async def cancel(self, timeout: float | None = None) -> None:
        """Like `join`, but each task is cancelled first, also one that is spawned meanwhile."""
        await self._wait_for_all(timeout, cancel=True)

    async def _wait_for_all(self, timeout: float | None, *, cancel: bool) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while tasks := list(self._running):
                    if cancel:
                        for task in tasks:
                            task.cancel()
                    await asyncio.wait(tasks)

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
        self._waiters: dict[asyncio.Future[bool], None] = {}

    def notify(self) -> None:
        if self._waiters:
            for waiter in self._waiters:
                _resolve(waiter, True)
            self._waiters.clear()

    async def wait(self, timeout: float | None = None) -> bool:
        """Return False if the time ran out first."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiters[waiter] = None
        timer = None if timeout is None else loop.call_later(timeout, _resolve, waiter, False)
        try:
            return await waiter
        finally:
            self._waiters.pop(waiter, None)
            if timer:
                timer.cancel()


def _resolve(waiter: asyncio.Future[bool], notified: bool) -> None:
    if not waiter.done():
        waiter.set_result(notified)


async def all_of(work: list[Awaitable[R]]) -> list[R]:
    """Run together, and let all finish before the first failure is raised."""
    if len(work) == 1:
        return [await work[0]]
    results: list[R] = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
