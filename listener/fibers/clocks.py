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

Ring = Callable[[int], object]


def nanoseconds(duration: Duration, name: str, *, least: float = 0) -> int:
    return round(seconds(duration, name, least=least) * SECOND)


class Clock(ABC):
    """Calls `ring(alarm)` when an alarm is due, never under its own lock. Ties ring in order."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._numbers = itertools.count()
        self._rings: dict[int, Ring] = {}
        self._heap: list[tuple[int, int]] = []  # (due, alarm), cancelled ones included.

    @abstractmethod
    def now(self) -> int: ...

    def set_alarm(self, due: int, ring: Ring) -> int:
        with self._changed:
            self._keep_watch()
            alarm = next(self._numbers)
            self._rings[alarm] = ring
            heapq.heappush(self._heap, (due, alarm))
            if self._heap[0][1] == alarm:
                self._changed.notify()
            return alarm

    def cancel(self, alarm: int) -> None:
        with self._changed:
            self._rings.pop(alarm, None)
            if len(self._heap) > 2 * len(self._rings):
                self._heap = [entry for entry in self._heap if entry[1] in self._rings]
                heapq.heapify(self._heap)
            if not self._rings:
                self._changed.notify()

    @abstractmethod
    def _keep_watch(self) -> None:
        """See to it that something will ring the alarm that is about to be set."""

    def _pop_due(self, until: int) -> tuple[int, int, Ring] | None:
        while self._heap and self._heap[0][0] <= until:
            due, alarm = heapq.heappop(self._heap)
            if ring := self._rings.pop(alarm, None):
                return due, alarm, ring
        return None


class RealClock(Clock):
    """Rings on one thread, which exists only while an alarm is set."""

    _watching = False

    def now(self) -> int:
        return time.monotonic_ns()

    def _keep_watch(self) -> None:
        if not self._watching:
            threading.Thread(target=self._watch, name="wakeq-timer", daemon=True).start()
            self._watching = True

    def _watch(self) -> None:
        while self._ring_next():
            pass

    def _ring_next(self) -> bool:
        with self._changed:
            while (entry := self._pop_due(self.now())) is None:
                if not self._rings:
                    self._watching = False
                    return False
                wait = (self._heap[0][0] - self.now()) / SECOND
                self._changed.wait(min(wait, threading.TIMEOUT_MAX))
        _, alarm, ring = entry
        try:
            ring(alarm)
        except BaseException as error:
            report_uncaught(error)
        return True


class ManualClock(Clock):
    """Stands still until it is stepped."""

    _now = 0

    def now(self) -> int:
        return self._now

    def _keep_watch(self) -> None:
        """Whoever calls `step` does."""

    def step(self, until: int) -> bool:
        """Move to the next alarm and ring it; with none left by `until`, move there instead."""
        with self._changed:
            entry = self._pop_due(until)
            self._now = max(self._now, entry[0] if entry else until)
        if entry is None:
            return False
        _, alarm, ring = entry
        ring(alarm)
        return True


shared_clock = PerProcess(RealClock)
"""The clock that fibers share. A forked child gets its own, with none of its parent's alarms."""
