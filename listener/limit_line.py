"""The items that wait in one listener for one row of a limit, and which to put back. No I/O.

Invariants:
- A message's items are kept or deferred together, so that a backlog is not cut into small pieces.
- They are deferred only if at least as many wait before them, so the limit does not go unused.
- Times here are on the monotonic clock.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import groupby

from listener.handler import Entry
from listener.policies import Batch, take_newest
from listener.rules.allowance import block_size
from listener.rules.prefetch import RateMeter
from listener.rules.turns import Part
from listener.signature import Batching
from pubsub.limits import Limit
from triggers._runtime.backoff import rng

TIME_TO_MEASURE = 0.5
"""After this long, a line's pace means something."""
_KEPT_FOR = 10.0
"""Items that can start within so many seconds stay leased."""
_MOST_MESSAGES_KEPT = 256
_MOST_ITEMS_KEPT = 5000
_READ_AHEAD = 1.5
_LONGEST_GUESS = 300.0


class Line:
    def __init__(self, limit: Limit, batching: Batching | None, slots: int, now: float) -> None:
        self._limit, self._batching, self._slots = limit, batching, slots
        self._size, self._max_wait = batching or (1, 0.0)
        self.items: deque[Entry] = deque()
        self.calls: deque[Sequence[Entry]] = deque()
        """Calls that are made up already: halves of a batch, and those that missed their time."""
        self.surplus: list[list[Entry]] = []
        """Items that are about to be deferred, message by message."""
        self._new_items = self._finished = 0
        self.opened_at = self._batch_began = self._guessed_until = now
        self._meter = RateMeter(2 * min(slots, limit.concurrency or slots))
        self._meter.observe(now, 0, busy=True)

    def __len__(self) -> int:
        return len(self.items) + sum(map(len, self.calls)) + sum(map(len, self.surplus))

    @property
    def new_items(self) -> int:
        """Items of which it is not decided yet whether they stay."""
        return min(self._new_items, len(self.items)) + sum(map(len, self.surplus))

    def add(self, entry: Entry, now: float) -> None:
        if not self.items:
            self._batch_began = now
        self.items.append(entry)
        self._new_items += 1

    def record_finish(self, now: float) -> None:
        self._finished += 1
        self._meter.observe(now, self._finished, busy=True)

    # Calls

    @property
    def short_batch_at(self) -> float:
        """When the items that do not fill a batch may start all the same."""
        return self._batch_began + self._max_wait if len(self.items) % self._size else math.inf

    def calls_waiting(self, now: float) -> int:
        return len(self.calls) + len(self.items) // self._size + (now >= self.short_batch_at)

    def calls_in(self, items: Sequence[Entry]) -> float:
        return len(items) / self._size + self.later_calls(items)

    def later_calls(self, items: Iterable[Entry]) -> int:
        """Under a rate, the calls that these items' keys will make before their turns end."""
        if not (interval := self._limit.interval):
            return 0
        parts = (part for part, _, _ in items if isinstance(part, Part))
        return sum(part.slice.items_to_come(interval) for part in parts)

    def flush(self) -> None:
        self._batch_began = -math.inf

    def take_call(self) -> Sequence[Entry]:
        if self.calls:
            return self.calls.popleft()
        if not self._batching:
            return (self.items.popleft(),)
        return Batch(self.items.popleft() for _ in range(min(self._size, len(self.items))))

    def take_all(self) -> list[Entry]:
        calls, surplus, self.surplus = take_newest(self.calls), self.surplus, []
        return [entry for part in (*calls, take_newest(self.items), *surplus) for entry in part]

    # How many to keep

    def items_wanted(self) -> int:
        """Enough for the next second or so."""
        limit = self._limit
        at_first = min(limit.concurrency or math.inf, 2 * self._slots)
        if limit.rate:
            at_first = min(at_first, 3 * block_size(limit))
        return self._size * math.ceil(max(at_first, _READ_AHEAD * self._meter.rate))

    def set_surplus_aside(self, now: float) -> None:
        """Move the new items that cannot start soon to `surplus`."""
        if self._limit.concurrency and now < self.opened_at + TIME_TO_MEASURE:
            return
        new, self._new_items = take_newest(self.items, self._new_items), 0
        soon = _KEPT_FOR * self._size / max(self._limit.interval, self._permit_pace(now), 1e-6)
        for _, entries in groupby(new, lambda entry: entry[0]):
            group = list(entries)
            most = min(soon, _MOST_MESSAGES_KEPT * len(group), _MOST_ITEMS_KEPT)
            if len(self.items) < max(most, len(group), self._size) or not _may_defer(group[0]):
                self.items.extend(group)
            else:
                self.surplus.append(group)

    def has_room_for(self, seconds: float) -> bool:
        """Whether a full line holds more than so many seconds of the rate, with a call to spare."""
        return (len(self.items) // self._size - 2) * self._limit.interval >= seconds

    def take_deferrable(self) -> list[Entry]:
        entries = take_newest(self.items)
        self.items.extend(entry for entry in entries if not _may_defer(entry))
        return [entry for entry in entries if _may_defer(entry)]

    def guess_permit_wait(self, group: Sequence[Entry], now: float) -> float:
        """Handlers may speed up at any time, so the guess is low, and grows with the line's age."""
        pace = self._permit_pace(now) / 2
        longest = max(_KEPT_FOR, min(_LONGEST_GUESS, now - self.opened_at))
        wait = min(longest, max(self._guessed_until - now, self.calls_in(self.items) * pace))
        self._guessed_until = now + wait + self.calls_in(group) * pace
        return wait * rng.uniform(0.5, 1) if wait == longest else wait

    def _permit_pace(self, now: float) -> float:
        """Seconds from one call to the next, under a concurrency limit."""
        if not self._limit.concurrency:
            return 0
        self._meter.observe(now, self._finished, busy=True)
        rate = self._meter.rate
        return 1 / rate if rate else (now - self.opened_at) / self._limit.concurrency


def _may_defer(entry: Entry) -> bool:
    """A deferral would clear the count of a message's crashes."""
    return not entry[0].pack.crashes
