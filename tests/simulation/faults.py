"""What can go wrong in a run, and how to draw it at random."""

from typing import NamedTuple

STORAGE_FAULTS = ("throttled", "refused", "unanswered", "late", "slow", "high count")
"""An "unanswered" request took effect. A "late" one times out, and takes effect afterwards.
A theme may add "short read", which gives one message however many there are."""
BUS_FAULTS = ("bus throttled", "bus refused", "bus unanswered", "late triggers", "double triggers")
PAUSES = ("pause", "suspend")
PROCESS_FAULTS = ("kill", "stop", "drop link", "cut link", *PAUSES)
ALL_FAULTS = (
    *STORAGE_FAULTS,
    *BUS_FAULTS,
    *PAUSES,
    *("kill", "kill", "kill", "stop", "drop link", "cut link"),
)


class Fault(NamedTuple):
    at: float
    kind: str
    target: str | None
    """A process's name; None for all of them."""
    lasts: float
    """For a kill or a stop, the time until the restart."""
    rate: float = 1
    steps: int = 0
    """A kill lets its target pass this many more awaits."""
    only: str = ""
    """A storage fault spares the requests that do not start with this, such as "update"."""


def near(rng, moment):
    """A time soon after `moment`. Races need their events close together."""
    return round(moment + rng.uniform(0, rng.choice((0.05, 1, 3, 8))), 3)


def random_fault(rng, at, listeners, clients, kinds=ALL_FAULTS, pauses=(2, 12, 30, 70, 300)):
    """`listeners` and `clients` are lists of processes' names."""
    kind = rng.choice(kinds)
    if kind in BUS_FAULTS:
        targets = [None]
    elif kind in STORAGE_FAULTS:
        targets = [None, None, *listeners, *clients]
    else:
        targets = listeners * 2 + (clients if kind in ("kill", *PAUSES) else [])
    longest = rng.choice(pauses if kind in PAUSES else (1, 3, 3, 12, 40))
    lasts, rate = round(rng.uniform(longest / 4, longest), 3), rng.choice((0.3, 0.7, 1))
    return Fault(round(at, 3), kind, rng.choice(targets), lasts, rate, rng.randint(0, 40))
