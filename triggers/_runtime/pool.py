"""A thread pool that has no threads while it has no work."""

import functools
import threading
from _thread import LockType
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from triggers._runtime.forks import PerProcess

P = ParamSpec("P")
R = TypeVar("R")

_serving = threading.local()


def report_uncaught(error: BaseException) -> None:
    """Report `error` as if it had ended this thread, which lives on."""
    details = (type(error), error, error.__traceback__, threading.current_thread())
    threading.excepthook(threading.ExceptHookArgs(details))


def is_exiting() -> bool:
    """Whether the main thread has ended. From then on, Python 3.12 starts no more threads."""
    return not threading.main_thread().is_alive()


class ThreadPool(ThreadPoolExecutor):
    """Starts daemon threads on demand; each ends after `linger` seconds without work.

    If the process is exiting and no thread can be started, the caller does the work itself.

    It uses nothing of its base class. asyncio accepts no other type as a default executor.
    """

    def __init__(self, max_threads: int = 10_000, *, linger: float = 1.0, name: str = "wakeq"):
        if max_threads < 1:
            raise ValueError(f"max_threads must be at least 1, not {max_threads}")
        # A forked child has none of its parent's threads, and must not repeat its parent's work.
        self._per_process = PerProcess(functools.partial(_Threads, max_threads, linger, name))

    def execute(self, work: Callable[[], object]) -> None:
        """Run `work` on some thread. What it raises goes to `threading.excepthook`."""
        self._per_process.get().execute(work)

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        future: Future[R] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        self.execute(work)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Nothing to do: idle threads end by themselves."""

    def owns_current_thread(self) -> bool:
        return getattr(_serving, "threads", None) is self._per_process.get()


class _Threads:
    """A pool's threads and waiting work, in one process."""

    # While work waits, either every thread is busy or one is `_waking`. A thread that takes work
    # and leaves more behind wakes the next, so a burst costs its producer one wake-up and no lock.
    # That is safe because each side writes before it reads: a producer adds work and then reads
    # `_waking` and `_busy`; a thread lowers those and then looks for work.

    def __init__(self, max_threads: int, linger: float, name: str) -> None:
        self._max_threads, self._linger, self._name = max_threads, linger, name
        self._work: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        # Each idle thread waits on a lock of its own. The newest is woken, so spare ones expire.
        self._idle: dict[LockType, None] = {}
        self._busy = 0
        self._waking = False

    def execute(self, work: Callable[[], object]) -> None:
        self._work.append(work)
        if not self._waking and self._busy < self._max_threads:
            try:
                self._wake_one()
            except RuntimeError:  # No thread could be started.
                self._work.remove(work)
                if not is_exiting():
                    raise
                work()

    def _wake_one(self) -> None:
        with self._lock:
            if self._waking or self._busy >= self._max_threads or not self._work:
                return
            self._waking = True
            self._busy += 1
            if self._idle:
                self._idle.popitem()[0].release()
                return
        try:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        except RuntimeError:
            with self._lock:
                self._waking = False
                self._busy -= 1
                if not self._busy:  # Otherwise a thread that exists will get to the work.
                    raise

    def _serve(self) -> None:
        _serving.threads = self
        wake_up = threading.Lock()
        wake_up.acquire()
        self._waking = False
        while True:
            self._run_all()
            if not self._wait_for_work(wake_up):
                return

    def _run_all(self) -> None:
        waiting = self._work
        while waiting:
            try:
                work = waiting.popleft()
            except IndexError:
                return
            if waiting and not self._waking and self._busy < self._max_threads:
                self._wake_one()
            try:
                work()
            except BaseException as error:
                report_uncaught(error)

    def _wait_for_work(self, wake_up: LockType) -> bool:
        with self._lock:
            self._busy -= 1
            if self._work:
                self._busy += 1
                return True
            self._idle[wake_up] = None
        if not wake_up.acquire(timeout=self._linger):
            with self._lock:
                if wake_up in self._idle:
                    del self._idle[wake_up]
                    return False
            wake_up.acquire()  # Woken just as the time ran out.
        self._waking = False
        return True
