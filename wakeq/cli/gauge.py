"""Decides when `wakeq top` counts a queue. No I/O.

Invariants:
- Counting stops only after a count of zero that began after the latest trigger or link-up, and
  after every cover had ended, with the link up.
- Counts begin at least a second apart, and further while nothing changes.
"""

import math
from dataclasses import dataclass

from pubsub.admin import Depth
from triggers.events import MAX_COVER

_SHORTEST, _LONGEST = 1.0, 8.0


@dataclass
class Gauge:
    depth: Depth | None = None
    triggers: int = 0
    count_at: float = -math.inf
    _began: float = -math.inf
    _covered_until: float = -math.inf
    _streaming_until: float = -math.inf
    _wait: float = _SHORTEST

    @property
    def at_rest(self) -> bool:
        return self.count_at == math.inf

    def trigger(self, cover: float, now: float) -> None:
        self.triggers += 1
        self._streaming_until = max(self._streaming_until, now + cover)
        self._recount(cover, now)

    def link_changed(self, now: float) -> None:
        """A publisher may be inside the cover of a trigger that was missed."""
        self._recount(MAX_COVER, now)

    def begin_count(self, now: float) -> None:
        self._began, self.count_at = now, math.inf

    def end_count(self, depth: Depth | None, *, link_is_up: bool, now: float) -> None:
        """`depth` is None if the count failed."""
        moving = depth not in (None, self.depth) or self._began < self._streaming_until
        self._wait = _SHORTEST if moving else min(_LONGEST, self._wait * 2)
        self.depth = depth or self.depth
        if not (depth and link_is_up) or depth.messages or self._began < self._streaming_until:
            self.count_at = min(self.count_at, now + self._wait)
        elif self._began < self._covered_until:
            self.count_at = min(self.count_at, max(self._covered_until, self._began + _SHORTEST))

    def _recount(self, cover: float, now: float) -> None:
        self._covered_until = max(self._covered_until, now + cover)
        self._wait = _SHORTEST
        self.count_at = min(self.count_at, max(now, self._began + _SHORTEST))
