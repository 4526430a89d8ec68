"""The fiber that runs on someone else's loop: asyncio's, or any dispatcher."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Future

from listener.fibers.errors import FiberClosed
from listener.fibers.executors import Executor, log
from listener.fibers.fiber import Dispatcher, Fiber
from triggers._runtime.loop_thread import running_loop

_running_batches: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


class LoopFiber(Fiber):
    """Runs on an asyncio loop, by default the running one, and awaits each task's coroutine.

    Or runs on `dispatch`, which gets a callable and must call it once: now or later, on any thread.
    """

    _loop: asyncio.AbstractEventLoop | None = None

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop | None = None,
        *,
        dispatch: Dispatcher | None = None,
        executor: Executor | None = None,
        max_queued: int | None = None,
    ) -> None:
        if loop is None and callable(dispatch):
            Fiber.__init__(self, dispatch, executor, max_queued)
            return
        loop = loop or running_loop()
        if dispatch is not None or not isinstance(loop, asyncio.AbstractEventLoop):
            raise TypeError(
                "LoopFiber needs either an asyncio loop (by default the running one) "
                "or dispatch=, a function that takes a callable"
            )
        # Batches see the context in which the fiber was made, not that of whoever woke it.
        context = contextvars.copy_context()

        def start_soon(run: Callable[[], None]) -> None:
            loop.call_soon_threadsafe(self._start_batch, context=context.copy())

        Fiber.__init__(self, start_soon, executor, max_queued)
        self._loop, self._may_refuse = loop, True

    def _may_block(self) -> bool:
        loop = self._loop
        return loop is not None and loop.is_running() and loop is not running_loop()

    def _check_open(self) -> None:
        super()._check_open()
        if self._loop is not None and self._loop.is_closed():
            raise FiberClosed("the fiber's event loop is closed, so it takes no more tasks")

    def _begin_closing(self) -> Future[bool]:
        if self._loop is not None and self._loop.is_closed():
            with self._lock:
                self._closed = self._active = True  # There is nothing left to wake.
            drained = super()._begin_closing()
            self._end_batch(stalled=True)
            return drained
        return super()._begin_closing()

    def _start_batch(self) -> None:
        batch = asyncio.create_task(self._await_batch())
        _running_batches.add(batch)
        batch.add_done_callback(self._batch_done)

    async def _await_batch(self) -> None:
        batch = asyncio.current_task()
        assert batch is not None
        try:
            self._executor.before_batch()
            turns = self._turns()
            while (coroutine := self._run_tasks(turns)) is not None:
                try:
                    await coroutine
                except (Exception, asyncio.CancelledError) as error:
                    if isinstance(error, asyncio.CancelledError) and batch.cancelling():
                        raise
                    self._executor.task_failed(error)
                if batch.cancelling():
                    return
        finally:
            self._executor.after_batch()

    def _batch_done(self, batch: asyncio.Task[None]) -> None:
        _running_batches.discard(batch)
        # Cancelled from outside, as when the loop shuts down: a new batch would outlive it.
        stalled = batch.cancelling() > 0
        if stalled and self._tasks:
            log.warning("A fiber's batch was cancelled with %d tasks still queued", self.queued)
        if self._end_batch(stalled):
            self._wake(self._run)
        if not batch.cancelled() and (error := batch.exception()):
            report = {"message": "A fiber's task failed", "exception": error}
            batch.get_loop().call_exception_handler(report)
