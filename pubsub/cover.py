"""Decides when a publisher must send a trigger, and with what cover. No I/O.

Invariants:
- A store is covered only if the bus accepted a trigger that was sent after it completed, or it
  completed inside an accepted trigger's cover, on both clocks.
- A cover is counted from before its trigger was sent, so it ends here before it ends for any
  listener.
- `owed` is true for as long as any store is not covered.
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
    """The completion of a store."""

    serial: int
    at: Instant


class Ring(NamedTuple):
    """A trigger about to be sent."""

    after_serial: int
    at: Instant
    cover: float


class Cover:
    def __init__(self) -> None:
        self._latest = Stored(0, Instant(-math.inf, -math.inf))
        self._rung_serial = 0
        self._demanded_serial = 0
        self._demanded_cover = 0.0
        self._until = self._latest.at
        self._last_cover = 0.0
        self._streaming = False

    def stored(self, now: Instant) -> Stored:
        self._streaming = now.monotonic - self._latest.at.monotonic < _STREAM_GAP
        if self.owed:
            # If the wall clock steps back, what covers this store must still cover earlier ones.
            now = now._replace(wall=max(now.wall, self._latest.at.wall))
        self._latest = Stored(self._latest.serial + 1, now)
        return self._latest

    def demand(self, cover: float) -> Stored:
        """Ask for a fresh trigger with at least this cover, whatever cover is running."""
        self._latest = self._latest._replace(serial=self._latest.serial + 1)
        self._demanded_serial = self._latest.serial
        self._demanded_cover = max(self._demanded_cover, cover)
        return Stored(self._latest.serial, Instant(math.inf, math.inf))

    def covers(self, stored: Stored) -> bool:
        return stored.serial <= self._rung_serial or (
            stored.at.monotonic < self._until.monotonic and stored.at.wall < self._until.wall
        )

    @property
    def owed(self) -> bool:
        return self._demanded_serial > self._rung_serial or not self.covers(self._latest)

    def ring(self, now: Instant, *, throttled: bool = False) -> Ring:
        """A lone store gets no cover; a stream gets longer ones each time."""
        grown = max(_FIRST_COVER, self._last_cover * _GROWTH) if self._streaming else 0
        cover = MAX_COVER if throttled else min(MAX_COVER, max(grown, self._demanded_cover))
        return Ring(self._latest.serial, now, cover)

    def accepted(self, ring: Ring) -> None:
        self._rung_serial, self._last_cover = ring.after_serial, ring.cover
        if self._demanded_serial <= ring.after_serial:
            self._demanded_cover = 0
        self._until = Instant(ring.at.monotonic + ring.cover, ring.at.wall + ring.cover)

    def is_spent(self, now: float) -> bool:
        """Whether a new `Cover` would behave the same."""
        return not self.owed and now > max(
            self._until.monotonic, self._latest.at.monotonic + _STREAM_GAP
        )
