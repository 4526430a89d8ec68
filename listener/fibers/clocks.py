"""The alarms behind timers and pauses, on real or manual time, in whole nanoseconds."""

import heapq
import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from triggers._runtime.clock import Duration, seconds
from triggers._runtime.forks import PerProcess
from triggers._runtime.pool import report_uncaught

SECOND = 1_000_000_000

AlarmCallback = Callable[[int], object]


def nanoseconds(duration: Duration, name: str, *, least: float = 0) -> int:
    return round(seconds(duration, name, least=least) * SECOND)


class Clock(ABC):
    """Calls `callback(alarm)` when an alarm is due, and never while it holds its own lock.

    An alarm is known by its number. Alarms with the same time fire in the order they were set.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._numbers = itertools.count()
        self._callbacks: dict[int, AlarmCallback] = {}
        self._heap: list[tuple[int, int]] = []  # (due, alarm), cancelled ones included.

    @abstractmethod
    def now(self) -> int: ...

    def set_alarm(self, due: int, callback: AlarmCallback) -> int:
        with self._changed:
            self._ensure_thread()
            alarm = next(self._numbers)
            self._callbacks[alarm] = callback
            heapq.heappush(self._heap, (due, alarm))
            if self._heap[0][1] == alarm:
                self._changed.notify()
            return alarm

    def cancel(self, alarm: int) -> None:
        with self._changed:
            self._callbacks.pop(alarm, None)
            if len(self._heap) > 2 * len(self._callbacks):
                self._heap = [entry for entry in self._heap if entry[1] in self._callbacks]
                heapq.heapify(self._heap)
            if not self._callbacks:
                self._changed.notify()

    @abstractmethod
    def _ensure_thread(self) -> None:
        """Make sure that some thread will fire the alarm that is about to be set."""

    def _pop_due(self, until: int) -> tuple[int, int, AlarmCallback] | None:
        while self._heap and self._heap[0][0] <= until:
            due, alarm = heapq.heappop(self._heap)
            if callback := self._callbacks.pop(alarm, None):
                return due, alarm, callback
        return None


class RealClock(Clock):
    """Fires alarms on one thread, which exists only while an alarm is set."""

    _has_thread = False

    def now(self) -> int:
        return time.monotonic_ns()

    def _ensure_thread(self) -> None:
        if not self._has_thread:
            threading.Thread(target=self._fire_alarms, name="wakeq-timer", daemon=True).start()
            self._has_thread = True

    def _fire_alarms(self) -> None:
        while self._fire_next():
            pass

    def _fire_next(self) -> bool:
        with self._changed:
            while (entry := self._pop_due(self.now())) is None:
                if not self._callbacks:
                    self._has_thread = False
                    return False
                wait = (self._heap[0][0] - self.now()) / SECOND
                self._changed.wait(min(wait, threading.TIMEOUT_MAX))
        _, alarm, callback = entry
        try:
            callback(alarm)
        except BaseException as error:
            report_uncaught(error)
        return True


class ManualClock(Clock):
    """Moves only when `step` is called."""

    _now = 0

    def now(self) -> int:
        return self._now

    def _ensure_thread(self) -> None:
        """No thread is needed, since the caller of `step` fires the alarms."""

    def step(self, until: int) -> bool:
        """Move to the next alarm or to `until`, whichever is first. True if an alarm fired."""
        with self._changed:
            entry = self._pop_due(until)
            self._now = max(self._now, entry[0] if entry else until)
        if entry is None:
            return False
        _, alarm, callback = entry
        callback(alarm)
        return True


shared_clock = PerProcess(RealClock)
"""The clock that fibers share. A forked child gets its own, with none of its parent's alarms."""
