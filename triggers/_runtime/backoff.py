"""Exponential backoff with jitter."""

import random
from dataclasses import dataclass

from triggers._runtime.forks import in_each_child

rng = random.Random()
"""The one source of chance, apart from the user's, so that a simulation can seed it."""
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
