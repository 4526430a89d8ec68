"""Decides how many messages to lease, and how many waiting items to release. No I/O.

Invariants:
- With nothing leased and no read under way, a read is allowed unless `items_wanted` is 0.
- What is leased beyond the free slots can start in about a second, at the recent rate.
- Messages that wait for a busy key cost only a few renewals for each item that finishes.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from listener.rules.outcome import WIDEST_SPLIT
from pubsub.wire import MAX_PACK_ITEMS

MAX_LEASED_BYTES = 256 * 1024 * 1024
_MOST_ITEMS_AHEAD = 40_000
_MOST_BYTES_AHEAD = 16 * 1024 * 1024
_MOST_MESSAGES_AHEAD = 2048
_FEWEST_MESSAGES_AHEAD = 64
_MOST_UNSETTLED = 160
_SOON = 1.0
_SAMPLE_INTERVAL = 0.05


class InFlight(NamedTuple):
    """What a listener has leased from one queue."""

    startable: int
    """Items that are running, or wait only for a slot."""
    blocked: int
    """Items that wait for their key."""
    messages: int
    settling: int
    """Those of the messages whose outcome is being stored."""
    bytes: int


class RateMeter:
    """Items finished a second, counting only the time in which there was work."""

    def __init__(self, fewest_items: int) -> None:
        self._fewest_items = fewest_items  # Slow handlers need a longer window to show their rate.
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
        while self._second_sample_is_old() and finished - samples[1][1] >= self._fewest_items:
            samples.popleft()

    @property
    def rate(self) -> float:
        since, before = self._samples[0]
        finished = self._finished - before
        if self._second_sample_is_old():
            finished = min(finished, self._fewest_items)
        return finished / max(self._busy_time - since, 1e-4)

    def _second_sample_is_old(self) -> bool:
        return len(self._samples) > 1 and self._samples[1][0] <= self._busy_time - _SOON


class Prefetch:
    def __init__(self, capacity: int, batch_size: int, lease: float) -> None:
        """`capacity` is the number of items that can run at once."""
        self._capacity, self._batch_size, self._lease = capacity, batch_size, lease
        self.meter = RateMeter(2 * capacity)
        self.items_per_message = 1.0
        self._bytes_per_message = 1.0
        self._size_is_known = False
        self.requested = 0
        """Messages that the reads under way may bring."""
        self.items_wanted: Callable[[], float] = lambda: math.inf
        """A bound on reads, for a policy under which items wait although slots are free."""

    def hint(self, items: int, messages: int) -> None:
        """A trigger has said how full its messages are."""
        if messages:
            hinted = min(items / messages, MAX_PACK_ITEMS)
            self.items_per_message = max(self.items_per_message, hinted)
            self._size_is_known = True

    def record_read(self, messages: int, items: int, size: int) -> None:
        # Estimates rise at once and fall slowly: too large a read costs more than too small.
        self._size_is_known = True
        weight = 0.5**messages
        now_items, now_bytes = items / messages, size / messages
        self.items_per_message = now_items + weight * max(0, self.items_per_message - now_items)
        self._bytes_per_message = now_bytes + weight * max(0, self._bytes_per_message - now_bytes)

    def read_limit(self, in_flight: InFlight) -> int:
        """How many messages the next read may ask for; 0 to wait."""
        requested, per_message = self.requested, self.items_per_message
        if not self._size_is_known:
            return 0 if requested else 1
        soon, capacity = self._items_started_soon(), self._capacity
        startable = in_flight.startable + requested * per_message
        # Waiting until half is used up makes reads large, and so few.
        if startable >= capacity + soon / 2 or in_flight.settling + requested > _MOST_UNSETTLED:
            return 0
        most_bytes = MAX_LEASED_BYTES if in_flight.startable < capacity else _MOST_BYTES_AHEAD
        room = min(
            (capacity + soon - in_flight.startable) / per_message,
            (capacity + _MOST_ITEMS_AHEAD - in_flight.startable - in_flight.blocked) / per_message,
            self.items_wanted() / per_message,
            self._most_messages(in_flight) - in_flight.messages,
            (most_bytes - in_flight.bytes) / self._bytes_per_message,
        )
        return max(0, min(self._batch_size, math.ceil(room - requested)))

    def excess(self, waiting: int) -> int:
        """How many of the items that wait for a slot could start sooner in another listener."""
        soon = int(self.meter.rate * _SOON)
        return waiting - soon if waiting > 3 * soon else 0

    def piece_size(self, items: int) -> int:
        """The size of the packs in which to release this many items."""
        for_one_listener = min(self._items_started_soon(), math.ceil(items / 2))
        return max(1, math.ceil(items / WIDEST_SPLIT), for_one_listener)

    def _most_messages(self, in_flight: InFlight) -> float:
        most = self._capacity + _MOST_MESSAGES_AHEAD
        if not in_flight.blocked:
            return most
        waiting = max(_FEWEST_MESSAGES_AHEAD, self.meter.rate * self._lease)
        return min(most, in_flight.startable + in_flight.settling + waiting)

    def _items_started_soon(self) -> int:
        ahead = _MOST_BYTES_AHEAD / self._bytes_per_message * self.items_per_message
        return int(min(self.meter.rate * _SOON, _MOST_ITEMS_AHEAD, ahead))
