"""Decides when a publisher must send a trigger, and with what cover. No I/O.

A trigger's cover is the time for which it tells listeners to keep looking. A message that is stored
within that time needs no trigger of its own.

Invariants:
- A store is covered only if the bus accepted a trigger that was sent after it completed, or it
  completed inside an accepted trigger's cover, on both clocks.
- A cover is counted from before its trigger was sent, so it ends here before it ends for any
  listener.
- `needs_trigger` is true for as long as any store is not covered.
"""

import math
from typing import NamedTuple

from triggers.events import MAX_COVER

_STREAM_GAP = 0.5
_FIRST_COVER = 0.5
_GROWTH = 3


class Instant(NamedTuple):
    monotonic: float
    wall: float


class Stored(NamedTuple):
    """When a message was stored, and its place among this sender's messages."""

    serial: int
    at: Instant


class TriggerPlan(NamedTuple):
    """A trigger about to be sent."""

    after_serial: int
    at: Instant
    cover: float


class Cover:
    def __init__(self) -> None:
        self._latest = Stored(0, Instant(-math.inf, -math.inf))
        self._triggered_serial = 0
        self._forced_serial = 0
        self._forced_cover = 0.0
        self._until = self._latest.at
        self._last_cover = 0.0
        self._streaming = False

    def stored(self, now: Instant) -> Stored:
        self._streaming = now.monotonic - self._latest.at.monotonic < _STREAM_GAP
        if self.needs_trigger:
            # If the wall clock steps back, what covers this store must still cover earlier ones.
            now = now._replace(wall=max(now.wall, self._latest.at.wall))
        self._latest = Stored(self._latest.serial + 1, now)
        return self._latest

    def force_trigger(self, cover: float) -> Stored:
        """Ask for a fresh trigger with at least this cover, whatever cover is running."""
        self._latest = self._latest._replace(serial=self._latest.serial + 1)
        self._forced_serial = self._latest.serial
        self._forced_cover = max(self._forced_cover, cover)
        return Stored(self._latest.serial, Instant(math.inf, math.inf))

    def covers(self, stored: Stored) -> bool:
        return stored.serial <= self._triggered_serial or (
            stored.at.monotonic < self._until.monotonic and stored.at.wall < self._until.wall
        )

    @property
    def needs_trigger(self) -> bool:
        return self._forced_serial > self._triggered_serial or not self.covers(self._latest)

    def plan_trigger(self, now: Instant, *, throttled: bool = False) -> TriggerPlan:
        """A single message gets no cover. A stream of them gets a longer one each time."""
        grown = max(_FIRST_COVER, self._last_cover * _GROWTH) if self._streaming else 0
        cover = MAX_COVER if throttled else min(MAX_COVER, max(grown, self._forced_cover))
        return TriggerPlan(self._latest.serial, now, cover)

    def accepted(self, plan: TriggerPlan) -> None:
        self._triggered_serial, self._last_cover = plan.after_serial, plan.cover
        if self._forced_serial <= plan.after_serial:
            self._forced_cover = 0
        self._until = Instant(plan.at.monotonic + plan.cover, plan.at.wall + plan.cover)

    def is_idle(self, now: float) -> bool:
        """Whether a new `Cover` would behave the same."""
        return not self.needs_trigger and now > max(
            self._until.monotonic, self._latest.at.monotonic + _STREAM_GAP
        )
