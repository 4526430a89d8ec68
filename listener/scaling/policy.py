"""Turns a queue's backlog into a number of instances. No I/O.

Invariants of `DrainPolicy`:
- Any ready item gets an instance within `max_wait`. Leased items count for nothing here: the
  limiter keeps the instances that hold them.
- It asks for more only when work has waited `patience`, and the newest instance has run as long.
  It then at most doubles the number, and never asks for more than the items could keep busy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from listener.options import whole_number
from triggers._runtime.clock import Duration, seconds

_SATURATED = 0.9


@dataclass(frozen=True, slots=True)
class Backlog:
    """What the agent knows of one queue. Numbers of items are estimates."""

    queue: str
    items: int = 0
    """Waiting, or in a worker's hands. Timers that are not due, and paused work, are left out."""
    ready: int = 0
    """Those of `items` that no worker has leased."""
    age: float = 0
    """Seconds for which the oldest ready item has waited."""
    rate: float = 0
    """Items a second by which the backlog has lately shrunk; negative if it grew."""
    slots: int = 1
    """Items that one instance runs at once."""
    instances: int = 0
    since_growth: float = math.inf
    """Seconds since an instance was last added."""
    cpu: float | None = None
    """The share of their machine that the instances use, from 0 to 1, if the target knows."""


Policy = Callable[[Backlog], int]
"""Says how many instances a queue needs. The agent applies its limits and its cooldown to that."""


class DrainPolicy:
    """Asks for enough instances to clear the backlog in `drain_time`.

    The first starts at `threshold` items, or when the oldest has waited `max_wait`. More
    are added once ready work has waited `patience` seconds.
    """

    def __init__(
        self,
        *,
        threshold: int = 1,
        max_wait: Duration = 60,
        drain_time: Duration = 10,
        patience: Duration = 3,
    ) -> None:
        self._threshold = whole_number(threshold, "threshold")
        self._max_wait = seconds(max_wait, "max_wait")
        self._drain_time = seconds(drain_time, "drain_time", least=0.001)
        self._scale_out_after = seconds(patience, "patience")

    def __call__(self, backlog: Backlog) -> int:
        instances = backlog.instances
        if not backlog.ready:
            return 0
        if not instances:
            return int(backlog.items >= self._threshold or backlog.age >= self._max_wait)
        if backlog.age < self._scale_out_after:
            return 1
        needed = math.ceil(backlog.items / backlog.slots)
        if backlog.rate > 0:
            time_left = backlog.items / backlog.rate
            needed = min(needed, math.ceil(instances * time_left / self._drain_time))
        may_grow = backlog.since_growth >= self._scale_out_after and (backlog.cpu or 0) < _SATURATED
        return min(needed, 2 * instances if may_grow else instances)
