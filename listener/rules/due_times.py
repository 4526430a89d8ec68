"""Remembers when hidden messages will appear. No I/O."""

import heapq
import math
from collections.abc import Iterable

_GRAIN = 0.25
_RECHECK = 1.0  # Storage keeps time in whole seconds, on a clock of its own.


class DueTimes:
    """Asks for a look when each span of due times begins, and every second until it is over."""

    def __init__(self) -> None:
        self._starts: list[float] = []
        self._spans: dict[float, tuple[float, set[int]]] = {}
        self._open_until = -math.inf
        self._open_shards: set[int] = set()
        self._recheck_at = math.inf

    @property
    def next_at(self) -> float:
        return min(self._recheck_at, self._starts[0] if self._starts else math.inf)

    def add(self, first: float, last: float, shards: Iterable[int]) -> None:
        start = math.ceil(first / _GRAIN) * _GRAIN
        if start not in self._spans:
            heapq.heappush(self._starts, start)
        end, known = self._spans.get(start, (start, set()))
        self._spans[start] = max(end, last), known.union(shards)

    def take(self, now: float) -> set[int]:
        """The shards to look at now."""
        if self.next_at > now:
            return set()
        while self._starts and self._starts[0] <= now:
            end, shards = self._spans.pop(heapq.heappop(self._starts))
            self._open_until = max(self._open_until, end + _RECHECK)
            self._open_shards |= shards
        due = set(self._open_shards)
        if now < self._open_until:
            self._recheck_at = now + _RECHECK
        else:
            self._recheck_at, self._open_shards = math.inf, set()
        return due
