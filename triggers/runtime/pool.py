"""A thread pool that has no threads while it has no work."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class ThreadPool(ThreadPoolExecutor):
    """Starts daemon threads on demand; each ends after `linger` seconds without work.

    It shares nothing with its base class, which asyncio demands of a default executor.
    """

    def __init__(self, max_threads: int = 10_000, *, linger: float = 1.0, name: str = "wakeq"):
        self._max_threads, self._linger, self._name = max_threads, linger, name
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._work: deque[Callable[[], object]] = deque()
        self._arrived = threading.Condition(threading.Lock())
        self._alive = self._idle = 0

    def execute(self, work: Callable[[], object]) -> None:
        """Run `work`, which must not raise, on some thread."""
        if self._pid != os.getpid():
            self._reset()
        with self._arrived:
            self._work.append(work)
            if len(self._work) <= self._idle:
                self._arrived.notify()
            elif self._alive < self._max_threads:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._alive += 1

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

    def _serve(self) -> None:
        while True:
            with self._arrived:
                if not self._work:
                    self._idle += 1
                    self._arrived.wait_for(lambda: self._work, self._linger)
                    self._idle -= 1
                if not self._work:
                    self._alive -= 1
                    return
                work = self._work.popleft()
            work()
            del work
