"""Decides on which shard a publisher stores, when it sends a trigger, and with what cover. No I/O.

A trigger's cover is the time for which it tells listeners to keep looking at some shards. A message
that is stored on one of them within that time needs no trigger of its own. Looking costs requests,
so only a stream gets covers, and it uses no more shards than its rate needs.

Invariants:
- A store is covered only if the bus accepted a trigger that was sent after it completed, or it
  completed inside an accepted trigger's cover, on both clocks and on one of that cover's shards.
- A cover is counted from before its trigger was sent, so it ends here before it ends for any
  listener.
- Whatever covers a store also covers those before it.
- `needs_trigger` is true for as long as any store is not covered.
"""

import math
from collections import deque
from typing import NamedTuple

from triggers._runtime.backoff import rng
from triggers.events import MAX_COVER

STREAM_GAP = 0.15
"""Stores that are closer than this on average are a stream, which pays for quick polling."""
COSTLY_STREAM_GAP = 3.0
"""The same where triggers are costly. A cover then still saves three of every four."""
ITEMS_PER_SHARD = 40
"""A sender takes more shards when it stores more than this on each in a second."""
_GAPS_IN_AVERAGE = 3
_FIRST_COVER = 0.5
_GROWTH = 3
_ALL_SHARDS_AFTER_THROTTLING = 60.0


class Instant(NamedTuple):
    monotonic: float
    wall: float

    def is_before(self, other: "Instant") -> bool:
        return self.monotonic < other.monotonic and self.wall < other.wall


_NEVER = Instant(-math.inf, -math.inf)


class Stored(NamedTuple):
    """When a message was stored, and its place among this sender's messages."""

    serial: int
    at: Instant


class TriggerPlan(NamedTuple):
    """A trigger about to be sent."""

    after_serial: int
    at: Instant
    cover: float
    shards: int
    """The cover is for this many shards, from shard 0 on."""
    is_forced: bool
    """It is also for work that this sender did not store, or may yet store, on any shard."""


def shards_for(items_a_second: float) -> int:
    """A power of two: taking more shards ends a cover, so that should be rare."""
    return 1 << int(items_a_second / ITEMS_PER_SHARD).bit_length()


class Spread:
    """Takes shards in turn from shard 0 on, so that all slow publishers share that one."""

    def __init__(self, shards: int) -> None:
        self._shards, self._turn = shards, rng.randrange(shards)
        self._rate, self._rate_at = 0.0, -math.inf
        self._throttled_at = -math.inf
        self.in_use = 1

    def next_shard(self, items: int, now: float) -> int:
        if self._shards == 1:
            return 0
        # Each item fades over a second, so their sum is about the items a second.
        self._rate, self._rate_at = self._rate * math.exp(self._rate_at - now) + items, now
        was_throttled = now < self._throttled_at + _ALL_SHARDS_AFTER_THROTTLING
        self.in_use = self._shards if was_throttled else min(shards_for(self._rate), self._shards)
        self._turn += 1
        return self._turn % self.in_use

    def throttled(self, now: float) -> None:
        """Many publishers can overload a shard together, though each is slow."""
        self._throttled_at = now


class Cover:
    def __init__(self) -> None:
        self._latest = Stored(0, _NEVER)
        self._triggered_serial = 0
        self._forced_serial = 0
        self._forced_cover = 0.0
        self._until = _NEVER
        self._running = _NEVER, 0
        """The end and the shards of the last accepted cover, as one value for other threads."""
        self._shards_since_plan = 0
        self._last_cover = 0.0
        self._store_times: deque[float] = deque(maxlen=_GAPS_IN_AVERAGE + 1)

    def stored(self, now: Instant, shard: int) -> Stored:
        self._store_times.append(now.monotonic)
        self._shards_since_plan = max(self._shards_since_plan, shard + 1)
        if shard >= self._running[1]:
            self._until = _NEVER  # Or it would cover later stores, and not this one.
        if self.needs_trigger:
            # If the wall clock steps back, what covers this store must still cover earlier ones.
            now = now._replace(wall=max(now.wall, self._latest.at.wall))
        self._latest = Stored(self._latest.serial + 1, now)
        return self._latest

    def stored_in_cover(self, now: Instant, shard: int) -> bool:
        """Any thread may call this in place of `stored`, which is still needed after False."""
        until, shards = self._running
        if shard >= shards or not now.is_before(until):
            return False
        self._store_times.append(now.monotonic)
        return True

    def force_trigger(self, cover: float) -> Stored:
        """Ask for a fresh trigger with at least this cover, whatever cover is running."""
        self._latest = self._latest._replace(serial=self._latest.serial + 1)
        self._forced_serial = self._latest.serial
        self._forced_cover = max(self._forced_cover, cover)
        return Stored(self._latest.serial, Instant(math.inf, math.inf))

    def covers(self, stored: Stored) -> bool:
        return stored.serial <= self._triggered_serial or stored.at.is_before(self._until)

    @property
    def needs_trigger(self) -> bool:
        return self._is_forced or not self.covers(self._latest)

    def is_stream(self, *, costly: bool) -> bool:
        times, gap = self._store_times, COSTLY_STREAM_GAP if costly else STREAM_GAP
        return len(times) > 1 and times[-1] - times[0] < gap * (len(times) - 1)

    def plan_trigger(
        self, now: Instant, shards: int, *, costly: bool = False, throttled: bool = False
    ) -> TriggerPlan:
        """A single message gets no cover. A stream of them gets a longer one each time."""
        grown = MAX_COVER if costly else max(_FIRST_COVER, self._last_cover * _GROWTH)
        wanted = max(grown if self.is_stream(costly=costly) else 0, self._forced_cover)
        cover = MAX_COVER if throttled else min(MAX_COVER, wanted)
        self._shards_since_plan = 0
        return TriggerPlan(self._latest.serial, now, cover, shards, self._is_forced)

    def accepted(self, plan: TriggerPlan) -> None:
        self._triggered_serial, self._last_cover = plan.after_serial, plan.cover
        if self._forced_serial <= plan.after_serial:
            self._forced_cover = 0
        until = Instant(plan.at.monotonic + plan.cover, plan.at.wall + plan.cover)
        self._until = until if self._shards_since_plan <= plan.shards else _NEVER
        self._running = until, plan.shards

    def is_idle(self, now: float) -> bool:
        """Whether it owes no trigger, and no cover or stream is running."""
        return not self.needs_trigger and now > max(
            self._until.monotonic, self._latest.at.monotonic + COSTLY_STREAM_GAP
        )

    @property
    def _is_forced(self) -> bool:
        return self._forced_serial > self._triggered_serial
