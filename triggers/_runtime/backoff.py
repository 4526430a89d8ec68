"""Exponential backoff with jitter."""

import random
from dataclasses import dataclass

from triggers._runtime.forks import in_each_child

rng = random.Random()
"""wakeq's own random numbers. A simulation can seed them, and a user's seed does not."""
in_each_child(rng.seed)


@dataclass(frozen=True, slots=True)
class Backoff:
    """Waits that double from `first` to `longest`, each cut by up to a quarter at random."""

    first: float
    longest: float

    def delay(self, failures: int) -> float:
        """The wait after this many failures in a row, counted from 1."""
        ceiling = min(self.longest, self.first * 2.0 ** min(failures - 1, 40))
        return ceiling * rng.uniform(0.75, 1)
