"""Notices when the event loop runs late, says so, and wins it more turns from busy threads.

The loop gives up the GIL at every system call, and then waits its turn behind each thread that is
running Python: 5 ms each, by default. Behind 32 such threads, a round of renewals outlasts a lease.
Starting fewer handlers would not help once they run, so the turns are made shorter instead.
"""

import math
import sys
import threading

from triggers._runtime.log import get_logger

log = get_logger("wakeq.listener")

_LAG = 0.1
_WARN_EVERY = 60.0
_SHORT_TURN = 0.0005
_LONG_HELD = 0.1
"""The part of a lease after which a message is likely to need renewing."""


class _SwitchInterval:
    """The setting is the whole process's, so the last queue that needs it short puts it back."""

    def __init__(self) -> None:
        self._lock, self._before = threading.Lock(), 0.0
        self._wanted_by: set[object] = set()

    def shorten(self, owner: object) -> None:
        with self._lock:
            if not self._wanted_by:
                self._before = sys.getswitchinterval()
                sys.setswitchinterval(min(self._before, _SHORT_TURN))
            self._wanted_by.add(owner)

    def restore(self, owner: object) -> None:
        with self._lock:
            if owner in self._wanted_by:
                self._wanted_by.remove(owner)
                if not self._wanted_by:
                    sys.setswitchinterval(self._before)


_switch_interval = _SwitchInterval()


class LoopLag:
    """Has no timer of its own: a consumer reports how late its timer fires."""

    def __init__(self, queue: str, lease: float) -> None:
        self._queue, self._lease = queue, lease
        self._lagged_at = self._warned_at = self._stalled_at = -math.inf
        self._stall = 0.0

    def observe(self, now: float, lag: float, held_since: float) -> None:
        """`held_since` is when the oldest of the queue's messages was leased."""
        if lag >= self._lease * _LONG_HELD:
            self._stalled_at, self._stall = now, lag
        # A fast drain keeps threads busy too, but it renews nothing, and short turns would slow it.
        is_at_risk = lag >= _LAG and now - held_since >= self._lease * _LONG_HELD
        if is_at_risk:
            self._lagged_at = now
            _switch_interval.shorten(self)
        elif now - self._lagged_at >= max(self._lease, _WARN_EVERY):
            self.end()
        if is_at_risk and now - self._warned_at >= _WARN_EVERY:
            self._warned_at = now
            log.warning(
                "The event loop lags by %.1f s, which delays the lease renewals of queue %r. "
                "An `async def` handler is blocking, or the process is short of CPU: make blocking "
                "handlers `def`, and give CPU-bound ones a lower concurrency and more processes",
                *(lag, self._queue),
            )

    def cause_of_loss(self, now: float) -> str | None:
        """Why a lease was lost, if a recent lag explains it."""
        if now - self._stalled_at < self._lease:
            return f"the event loop lagged by {self._stall:.1f} s, so it was not renewed in time"
        return None

    def end(self) -> None:
        """No lease is at risk any more."""
        _switch_interval.restore(self)
