"""Decides how many messages to lease, and how many waiting items to give back. No I/O.

Invariants:
- With nothing held and nothing asked for, a read is always allowed.
- What is leased beyond the free slots can start in about a second, at the recent rate.
"""

import math
from collections import deque
from typing import NamedTuple

from listener.rules.outcome import WIDEST_SPLIT
from pubsub.wire import MAX_PACK_ITEMS

MAX_HELD_BYTES = 256 * 1024 * 1024
_MOST_ITEMS_AHEAD = 40_000
_MOST_BYTES_AHEAD = 16 * 1024 * 1024
_MOST_MESSAGES_AHEAD = 2048
_MOST_UNSETTLED = 160
_SOON = 1.0
_SAMPLE_INTERVAL = 0.05


class InFlight(NamedTuple):
    """What a listener has in hand for one queue."""

    startable: int
    """Items that are running, or wait only for a slot."""
    items: int
    """Those, and the items that wait for their key."""
    messages: int
    settling: int
    bytes: int


class Speedometer:
    """Items finished a second, counting only time in which there was work."""

    def __init__(self, fewest: int) -> None:
        self._fewest = fewest  # Slow handlers need a longer window to show their rate.
        self._samples = deque([(0.0, 0)])
        self._busy_time, self._finished = 0.0, 0
        self._busy_since: float | None = None

    def observe(self, now: float, finished: int, busy: bool) -> None:
        if self._busy_since is not None:
            self._busy_time += now - self._busy_since
        self._busy_since, self._finished = now if busy else None, finished
        samples = self._samples
        if finished > samples[-1][1] and self._busy_time - samples[-1][0] >= _SAMPLE_INTERVAL:
            samples.append((self._busy_time, finished))
        while self._second_is_old() and finished - samples[1][1] >= self._fewest:
            samples.popleft()

    @property
    def rate(self) -> float:
        since, before = self._samples[0]
        finished = self._finished - before
        if self._second_is_old():
            finished = min(finished, self._fewest)
        return finished / max(self._busy_time - since, 1e-4)

    def _second_is_old(self) -> bool:
        return len(self._samples) > 1 and self._samples[1][0] <= self._busy_time - _SOON


class Prefetch:
    def __init__(self, capacity: int, batch_size: int) -> None:
        self._capacity, self._batch_size = capacity, batch_size
        self.speed = Speedometer(2 * capacity)
        self.items_per_message = 1.0
        self._bytes_per_message = 1.0
        self._size_is_known = False
        self.asked = 0
        """Messages that reads under way may bring."""

    def hint(self, items: int, messages: int) -> None:
        """A trigger has said how full its messages are."""
        if messages:
            hinted = min(items / messages, MAX_PACK_ITEMS)
            self.items_per_message = max(self.items_per_message, hinted)
            self._size_is_known = True

    def saw(self, messages: int, items: int, size: int) -> None:
        # Estimates rise at once and fall slowly: too large a read costs more than too small.
        self._size_is_known = True
        weight = 0.5**messages
        now_items, now_bytes = items / messages, size / messages
        self.items_per_message = now_items + weight * max(0, self.items_per_message - now_items)
        self._bytes_per_message = now_bytes + weight * max(0, self._bytes_per_message - now_bytes)

    def read_limit(self, burden: InFlight) -> int:
        """How many messages the next read may ask for; 0 to wait."""
        asked, per_message = self.asked, self.items_per_message
        if not self._size_is_known:
            return 0 if asked else 1
        soon = self._soon()
        startable = burden.startable + asked * per_message
        # Waiting until half is used up makes reads large, and so few.
        if startable >= self._capacity + soon / 2 or burden.settling + asked > _MOST_UNSETTLED:
            return 0
        slots_are_free = burden.startable < self._capacity
        most_bytes = MAX_HELD_BYTES if slots_are_free else _MOST_BYTES_AHEAD
        room = min(
            (self._capacity + soon - burden.startable) / per_message,
            (self._capacity + _MOST_ITEMS_AHEAD - burden.items) / per_message,
            self._capacity + _MOST_MESSAGES_AHEAD - burden.messages,
            (most_bytes - burden.bytes) / self._bytes_per_message,
        )
        return max(0, min(self._batch_size, math.ceil(room - asked)))

    def excess(self, waiting: int) -> int:
        """How many of the items that wait for a slot others could start sooner."""
        soon = int(self.speed.rate * _SOON)
        return waiting - soon if waiting > 3 * soon else 0

    def piece_size(self, items: int) -> int:
        return max(1, math.ceil(items / WIDEST_SPLIT), min(self._soon(), math.ceil(items / 2)))

    def _soon(self) -> int:
        ahead = _MOST_BYTES_AHEAD / self._bytes_per_message * self.items_per_message
        return int(min(self.speed.rate * _SOON, _MOST_ITEMS_AHEAD, ahead))
