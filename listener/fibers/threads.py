"""The fibers that run on threads: a pool's, or their own."""

import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from listener.fibers.executors import Executor
from listener.fibers.fiber import Fiber
from triggers._runtime.pool import ThreadPool, report_uncaught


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
        self._thread = threading.Thread(target=_serve, args=(batches,), name=name, daemon=True)
        self._thread.start()
        self._end_thread = weakref.finalize(self, batches.put, None)
        self._end_thread.atexit = False  # A user's own exit hook may still need the fiber.

    def _may_block(self) -> bool:
        return threading.current_thread() is not self._thread

    def _begin_closing(self) -> Future[bool]:
        drained = super()._begin_closing()
        drained.add_done_callback(lambda _: self._end_thread())
        return drained


def _serve(batches: SimpleQueue[Callable[[], None] | None]) -> None:
    while run := batches.get():
        try:
            run()
        except BaseException as error:
            report_uncaught(error)
        del run  # It holds the fiber, which must be collectable while idle.
