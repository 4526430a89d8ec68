"""Applies the minimum, the maximum and the cooldown to the number that a policy asks for. No I/O.

Invariants:
- Instances are added at once, up to `maximum`. There are never fewer than `minimum`.
- An instance is removed only when the policy has not needed it for a whole cooldown, and the last
  one only when there has been no work for as long.
- None is removed while work may be running, since a target may stop any of them. There are two
  exceptions. One is `max_hold`, if it is set. The other is a target that `retires` instances: up to
  a quarter of them are removed each cooldown, but not the last.
- Whether fewer instances can carry a load shows only once some are gone. So a step down that had
  to be undone is not taken again for twenty cooldowns.
"""

import math
from dataclasses import dataclass
from typing import Self

from listener.options import whole_number
from triggers._runtime.clock import Duration, seconds

_SHORTEST_STEP = 5.0  # A shortage of instances takes this many seconds to show.
_PERIODS_BEFORE_RETRY = 20


@dataclass(frozen=True, slots=True)
class Limits:
    minimum: int
    maximum: int
    cooldown: float
    max_hold: float = math.inf
    retires: bool = False

    @classmethod
    def checked(
        cls, minimum: int, maximum: int, cooldown: Duration, max_hold: Duration | None
    ) -> Self:
        whole_number(maximum, "the maximum", 10_000)
        if type(minimum) is not int or not 0 <= minimum <= maximum:
            raise ValueError(
                f"the minimum must be a whole number from 0 to the maximum ({maximum}), "
                f"not {minimum!r}"
            )
        hold = math.inf if max_hold is None else seconds(max_hold, "max_hold")
        return cls(minimum, maximum, seconds(cooldown, "cooldown"), hold)


class ScaleLimiter:
    def __init__(self, limits: Limits, instances: int, now: float) -> None:
        """`instances` are running already, and count as needed until now."""
        self._limits = limits
        self.instances = instances
        self.grew_at = self._changed_at = self._busy_at = now
        self._needed_at = dict.fromkeys(range(1, instances + 1), now)
        self._needed, self._busy = 0, False
        self._period = max(limits.cooldown, _SHORTEST_STEP)
        self._reduced_from = self._floor = 0
        self._floor_until = now

    def decide(self, needed: int, busy: bool, now: float) -> int:
        """How many instances there should be. `needed` and `busy` hold until the next call."""
        limits = self._limits
        needed = max(limits.minimum, min(limits.maximum, needed))
        self._needed_at.update(dict.fromkeys(range(1, max(needed, self._needed) + 1), now))
        if busy or self._busy:
            self._busy_at = now
        self._needed, self._busy = needed, busy
        if needed >= self.instances:
            return needed
        wait = limits.cooldown + (limits.max_hold if busy else 0)
        kept = self._needed_within(wait, now)
        if busy and limits.retires and now - self._changed_at >= self._period:
            floor = self._floor if now < self._floor_until else 1
            fewer = max(floor, self.instances * 3 // 4)
            kept = min(kept, max(fewer, self._needed_within(limits.cooldown, now)))
        in_cooldown = not busy and now - self._busy_at < limits.cooldown
        return min(self.instances, max(needed, kept, int(in_cooldown)))

    def scaled(self, instances: int, now: float) -> None:
        if instances > self.instances:
            self.grew_at = now
            if self._reduced_from and now - self._changed_at < 2 * self._period:
                self._floor = self._reduced_from
                self._floor_until = now + _PERIODS_BEFORE_RETRY * self._period
        if instances != self.instances:
            self._reduced_from = self.instances if self._busy and instances < self.instances else 0
            self._changed_at = now
        self.instances = instances

    def _needed_within(self, period: float, now: float) -> int:
        return sum(now - at < period for at in self._needed_at.values())
