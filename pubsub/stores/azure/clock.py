"""Learns a service's time from its answers."""

import math
import time

_DRIFT = 1e-4  # How many seconds two clocks may move apart in a second.


class ServiceClock:
    """Each answer bounds the offset between the service's clock and `time.monotonic`.

    An answer's date is in whole seconds, but the bounds of several overlap in far less.
    """

    def __init__(self) -> None:
        self._least, self._most, self._learned_at = -math.inf, math.inf, 0.0

    def learn(self, stamp: float, precision: float, sent: float, answered: float) -> None:
        """Between `sent` and `answered` the service read `stamp`, rounded down to `precision`."""
        least, most = stamp - answered, stamp + precision - sent
        drift = abs(answered - self._learned_at) * _DRIFT
        overlap = max(least, self._least - drift), min(most, self._most + drift)
        # With no overlap, a clock was set or this machine was suspended, so start again.
        self._least, self._most = overlap if overlap[0] <= overlap[1] else (least, most)
        self._learned_at = answered

    def now(self) -> float | None:
        if self._least == -math.inf:
            return None
        # A slow answer leaves the upper bound far too high, so stay near the lower one.
        return time.monotonic() + min((self._least + self._most) / 2, self._least + 0.5)
