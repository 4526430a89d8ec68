"""Slows one shard's requests to the rate that storage accepts, while storage is throttling them.

1. The pacer is off, and requests do not touch it, until storage refuses one as too many.
2. Requests then wait for turns, which come at a steady rate. Those that keep a lease go first.
3. Each refusal lowers the rate, and each accepted request raises it by much less. So it settles
   where few are refused, also when several processes share the queue's limit.
4. Once refusals have stopped, the rate doubles every second, and at full speed the pacer is off.
"""

import asyncio
import heapq
import itertools
import math
from collections import Counter
from enum import IntEnum
from typing import NamedTuple

from triggers._runtime.clock import monotonic

_FULL_RATE = 2000.0
"""Requests a second. This is Azure's limit for a queue, so a stray refusal costs little."""
_LEAST_RATE = 4.0
_LEAST_RATE_AFTER_BURST = 40.0
_CUT = 0.92
_GROWTH = 1.003
_STEP = 0.03
"""Added to the rate beside the growth, so that a slow process catches up with the fast ones."""
_RECOVER_AFTER = 3.0
_TIMER_SLACK = 0.01
"""Turns that are this close are given together, since timers are not exact."""


class Priority(IntEnum):
    UPDATE = 0
    DELETE = 1
    OTHER = 2


_PART_OF_LEASE = {Priority.UPDATE: 1 / 3, Priority.DELETE: 2 / 3}
"""However low the rate is, the requests that wait all get a turn within this part of a lease."""


class _Waiter(NamedTuple):
    priority: Priority
    began: float
    number: int
    turn: asyncio.Future[None]


class Pacer:
    def __init__(self) -> None:
        self.is_on = False
        self.lease = math.inf
        """The seconds for which the queue's messages are being leased."""
        self.accepted_at = self._refused_at = self._last_turn = -math.inf
        self._rate = _FULL_RATE
        self._rate_for_leases = 0.0
        self._waiters: list[_Waiter] = []
        self._waiting: Counter[Priority] = Counter()
        self._numbers = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    async def wait_for_turn(self, priority: Priority, began: float) -> None:
        """`began` is the time of the request's first try, so that a retry keeps its place."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiters, _Waiter(priority, began, next(self._numbers), turn))
        self._waiting[priority] += 1
        if priority in _PART_OF_LEASE:
            # Others may be using up the account's limit. Slowing down then only loses leases.
            needed = self._waiting[priority] / (_PART_OF_LEASE[priority] * self.lease)
            self._rate_for_leases = max(self._rate_for_leases, needed)
        if not self._timer:
            self._give_turns()
        await turn

    def accepted(self) -> None:
        self.accepted_at = monotonic()
        self._rate = min(_FULL_RATE, self._rate * _GROWTH + _STEP)

    def refused(self, *, was_paced: bool) -> None:
        rate = self._current_rate()
        # Hundreds of requests may have been sent at once, before the first refusal came back.
        least = _LEAST_RATE if was_paced else min(rate, _LEAST_RATE_AFTER_BURST)
        self._rate, self._refused_at, self.is_on = max(least, rate * _CUT), monotonic(), True

    def _current_rate(self) -> float:
        doublings = max(0, monotonic() - self._refused_at - _RECOVER_AFTER)
        return min(_FULL_RATE, self._rate * 2 ** min(doublings, 32))

    def _give_turns(self) -> None:
        now, rate, self._timer = monotonic(), self._current_rate(), None
        self.is_on = rate < _FULL_RATE
        gap = 1 / max(rate, self._rate_for_leases) if self.is_on else 0
        while self._waiters:
            if (due := self._last_turn + gap) > now + _TIMER_SLACK:
                self._timer = asyncio.get_running_loop().call_at(due, self._give_turns)
                break
            waiter = heapq.heappop(self._waiters)
            self._waiting[waiter.priority] -= 1
            if not waiter.turn.cancelled():
                waiter.turn.set_result(None)
                self._last_turn = max(due, now)
        if not any(self._waiting[priority] for priority in _PART_OF_LEASE):
            self._rate_for_leases = 0
