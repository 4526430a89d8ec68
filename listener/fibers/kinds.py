"""The kinds of fiber, by where their tasks run: a pool, a thread, an event loop, or a test."""

import asyncio
import contextvars
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from listener.fibers.clocks import SECOND, Clock, ManualClock, nanoseconds
from listener.fibers.executors import Executor, log
from listener.fibers.fiber import Dispatcher, Fiber, FiberClosed
from triggers._runtime.clock import Duration
from triggers._runtime.loop_thread import running_loop
from triggers._runtime.pool import ThreadPool, report_uncaught

_running_batches: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


@functools.cache
def _shared_pool() -> ThreadPool:
    return ThreadPool(32, name="wakeq-fiber")


class PoolFiber(Fiber):
    """Borrows a pool's thread for one batch at a time, and holds none while idle or paused."""

    def __init__(
        self,
        pool: ThreadPool | None = None,
        *,
        executor: Executor | None = None,
        max_queued: int | None = None,
    ) -> None:
        if pool is not None and not isinstance(pool, ThreadPool):
            raise TypeError(
                f"pool must be a listener.fibers.ThreadPool, not {type(pool).__name__}; "
                "for any other pool, use LoopFiber(dispatch=pool.submit)"
            )
        self._pool = pool or _shared_pool()
        super().__init__(self._pool.execute, executor, max_queued)

    def _may_block(self) -> bool:
        return not self._pool.owns_current_thread()


class ThreadFiber(Fiber):
    """Runs every task on one thread of its own, which ends when it is closed or collected."""

    def __init__(
        self,
        *,
        name: str = "wakeq-thread-fiber",
        executor: Executor | None = None,
        max_queued: int | None = None,
    ) -> None:
        batches: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        super().__init__(batches.put, executor, max_queued)
        self._thread = threading.Thread(
            target=_run_batches, args=(batches,), name=name, daemon=True
        )
        self._thread.start()
        self._end_thread = weakref.finalize(self, batches.put, None)
        self._end_thread.atexit = False  # A user's own exit hook may still need the fiber.

    def _may_block(self) -> bool:
        return threading.current_thread() is not self._thread

    def _begin_closing(self) -> Future[bool]:
        drained = super()._begin_closing()
        drained.add_done_callback(lambda _: self._end_thread())
        return drained


def _run_batches(batches: SimpleQueue[Callable[[], None] | None]) -> None:
    while run := batches.get():
        try:
            run()
        except BaseException as error:
            report_uncaught(error)
        del run  # It holds the fiber, which must be collectable while idle.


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
        # Batches see the context in which the fiber was made, not that of an enqueuer.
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
                # Marked active, so that no batch is dispatched to the closed loop.
                self._closed = self._active = True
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
            steps = self._batch_steps()
            while (coroutine := self._run_tasks(steps)) is not None:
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
        # A cancelled batch usually means that the loop is shutting down, so start no other.
        stalled = batch.cancelling() > 0
        if stalled and self._tasks:
            log.warning("A fiber's batch was cancelled with %d tasks still queued", self.queued)
        if self._end_batch(stalled):
            self._dispatch_batch(self._run)
        if not batch.cancelled() and (error := batch.exception()):
            report = {"message": "A fiber's task failed", "exception": error}
            batch.get_loop().call_exception_handler(report)


class StubFiber(Fiber):
    """Runs tasks on the thread that calls `run_batch`, `run_pending`, `advance` or `close`."""

    def __init__(self, *, executor: Executor | None = None, max_queued: int | None = None) -> None:
        self._ready: deque[Callable[[], None]] = deque()
        self._manual_clock = ManualClock()
        super().__init__(self._ready.append, executor, max_queued)

    @property
    def now(self) -> float:
        """Seconds on the manual clock, which starts at 0."""
        return self._manual_clock.now() / SECOND

    def run_batch(self) -> bool:
        """Run one batch, leaving the tasks that it enqueues. False if none was due."""
        try:
            run = self._ready.popleft()
        except IndexError:
            return False
        run()
        return True

    def run_pending(self) -> None:
        """Run tasks until none is left or the fiber is paused."""
        while self.run_batch():
            pass

    def advance(self, duration: Duration) -> None:
        """Run what is pending, then move the clock, running each timer at its own time."""
        until = self._manual_clock.now() + nanoseconds(duration, "duration")
        self.run_pending()
        while self._manual_clock.step(until):
            self.run_pending()

    def _clock(self) -> Clock:
        return self._manual_clock

    def _begin_closing(self) -> Future[bool]:
        drained = super()._begin_closing()
        self.run_pending()
        return drained
