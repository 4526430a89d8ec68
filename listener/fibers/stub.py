"""The fiber for tests: it runs when told to, on a clock that moves when told to."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from listener.fibers.clocks import SECOND, Clock, ManualClock, nanoseconds
from listener.fibers.executors import Executor
from listener.fibers.fiber import Fiber
from triggers._runtime.clock import Duration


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
