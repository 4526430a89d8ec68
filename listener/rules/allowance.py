"""Decides what one listener takes from a limit's row, and when a call may start. No I/O.

An *exchange* reads the row, changes it and writes it back. It takes start times, takes, renews or
gives back permits, and books times for items that are being deferred. All times are the store's.

Invariants:
- Start times are an interval apart, and each is handed out once. One that is not used on time is
  dropped, so a listener that was paused cannot burst.
- A call starts only under a permit that the row is known to hold, well before its lease ends. So
  permits are given up before a write, and gained only after it.
- A claim holds a permit for every running call. Nobody takes what a live claim holds.
- Permits are shared equally. If there are too few for one each, listeners take turns.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pubsub.limits import Claim, Limit, Usage
from triggers._runtime.backoff import rng

HORIZON = 5.0
"""No start time is taken from further ahead, so a listener that dies wastes few."""
_BLOCK = 0.2
"""The seconds' worth of start times that one exchange takes, at most."""
_SLOW_BLOCK, _SLOW_BLOCK_SIZE = 1.0, 10
"""At a low rate it takes more, up to both of these, so that few calls need a request."""
_LARGEST_BLOCK = 2000
_LATENESS = 0.03
"""The part of a rate's period by which a call may start late."""
_SHORTEST_CALL = 1e-6
_LONGEST_LEAD = 2.0
_RENEW_AFTER, _USABLE_FOR = 0.4, 0.8
"""Parts of a lease."""
_TURN = 1.0
_SPARE_PERMITS_KEPT_FOR = 0.05
_ROW_KEPT_FOR = 0.5


class Demand(NamedTuple):
    """What the listener has for this row."""

    calls: int
    """Calls that are waiting to start."""
    free_slots: int
    deferred_calls: int = 0
    """Calls that wait to be told when to come back."""
    later_calls: int = 0
    """Those that will follow the waiting calls, and so come before the deferred ones."""


class Plan(NamedTuple):
    """One try at an exchange."""

    usage: Usage
    """The row as it is to be."""
    at: float
    permits: int
    start_times: list[float]
    booked_from: float
    """When the first of the deferred calls can start."""
    concerns_others: bool
    """Another listener may now have a permit to take, or to give back."""


def block_size(limit: Limit) -> int:
    at_low_rate = min(_SLOW_BLOCK_SIZE, _SLOW_BLOCK / limit.interval)
    return int(min(_LARGEST_BLOCK, max(1, at_low_rate, _BLOCK / limit.interval)))


def shares(claims: Sequence[Claim], permits: int) -> dict[str, int]:
    """Equal shares, but no more than each wants. The first in line get what does not divide."""
    result = {claim.owner: 0 for claim in claims}
    while permits and (short := [c for c in claims if result[c.owner] < c.wanted]):
        each = max(1, permits // len(short))
        for claim in short:
            given = min(each, permits, claim.wanted - result[claim.owner])
            result[claim.owner] += given
            permits -= given
    return result


class Allowance:
    """The start times and permits that one listener has from one row."""

    def __init__(self, limit: Limit, owner: str, lease: float) -> None:
        self._owner, self._lease = owner, lease
        self._interval, self._concurrency = limit.interval, limit.concurrency or 0
        self._largest_block = block_size(limit) if limit.rate else 0
        self._lateness = max(_LATENESS, min(1, _LATENESS * limit.period), self._interval / 2)
        self.usage = Usage()
        """The row after the last exchange."""
        self.running = 0
        self._wrote_last = False

        self._start_times: deque[float] = deque()
        self._last_block = self._spare_times = self._started = 0
        self._call_time = math.inf
        """How long calls have lately taken."""
        self._lead, self._ask_at = 0.0, -math.inf

        self.claim: Claim | None = None
        self._permits = 0
        self._renew_at = self._turn_ends = self._spare_since = self._others_change_at = math.inf

    # Calls

    def start(self, earliest: float, latest: float) -> float | None:
        """If a call may start, count it as running and give the time by which it must.

        The time now is between `earliest` and `latest`, which differ after a suspension.
        """
        times, deadline = self._start_times, math.inf
        if self._concurrency:
            deadline = self._permits_usable_until()
            if self.running >= self._permits or latest > deadline:
                return None
        if self._interval:
            self._drop_stale_times(latest)
            if not times or times[0] > earliest:
                return None
            deadline = min(deadline, times.popleft() + self._lateness)
        self.running += 1
        self._started += 1
        return deadline

    def finish(self, took: float | None) -> None:
        """`took` is in seconds, or None if the call did not get to run."""
        self.running -= 1
        if took is None:
            self._started -= 1
        elif self._call_time == math.inf:
            self._call_time = took
        else:
            self._call_time += (took - self._call_time) / 4

    def next_start_time(self, now: float) -> float:
        """The first of its start times that is still to come."""
        return next((time for time in self._start_times if time > now), math.inf)

    def rate_wait(self, now: float) -> float:
        """The least time for which the rate keeps the next call waiting."""
        return 0 if self._start_times or not self._interval else self.usage.next_start - now

    @property
    def lacks_permits(self) -> bool:
        return self.claim is not None and self._permits < self.claim.wanted

    def limit_has_room(self, now: float) -> bool:
        """Whether another listener could start a call, as far as the last exchange showed."""
        held = sum(claim.held for claim in self.usage.claims)
        return self.usage.next_start < now and held < (self._concurrency or math.inf)

    # Exchanges

    def exchange_at(self, demand: Demand, now: float) -> float:
        """When the next exchange is due, unless the demand changes first. It may be `inf`."""
        self._drop_stale_times(now)
        if demand.deferred_calls:
            return now
        due = self._claim_changes_at(demand, now)
        if self._times_wanted(demand, self._permits):
            return min(due, self._ask_at)
        is_ours_to_delete = self._wrote_last and not (demand.calls or self.usage.claims)
        if is_ours_to_delete and 0 < self.usage.expires_at <= now + HORIZON:
            return min(due, self.usage.expires_at + _ROW_KEPT_FOR)
        return due

    def plan(self, found: Usage, demand: Demand, now: float) -> Plan:
        """Write the plan's `usage` in place of `found` if they differ, and then `accept` it."""
        self._drop_stale_times(now)
        claims, permits = self._plan_claims(found.claims, demand, now)
        usage = replace(self._current_rate(found, now), claims=claims)
        times: list[float] = []
        wanted = self._times_wanted(demand, permits)
        if wanted and usage.next_start <= now + HORIZON:
            # The first must still be on time when the answer arrives.
            first, count = max(usage.next_start, now + self._lead), wanted + self._spares_wanted()
            times = [first + n * self._interval for n in range(count)]
            if usage.next_start < now:
                usage = replace(usage, busy_since=first)
            usage = replace(usage, next_start=times[-1] + self._interval, interval=self._interval)
        next_start = max(usage.next_start, now)
        calls_before = demand.calls + demand.later_calls
        booked_from = max(usage.booked_until, next_start + calls_before * self._interval)
        if demand.deferred_calls:
            booked_until = booked_from + demand.deferred_calls * self._interval
            usage = replace(usage, next_start=next_start, booked_until=booked_until)
        self._permits = min(self._permits, permits)
        if usage != found:
            self._renew_at = -math.inf  # This write may take effect even if it seems to fail.
        is_changed = _without_times(claims) != _without_times(found.claims)
        is_contested = any(claim.held < claim.wanted for claim in claims)
        has_others = any(claim.owner != self._owner for claim in claims)
        concerns_others = is_changed and is_contested and has_others
        return Plan(usage, now, permits, times, booked_from, concerns_others)

    def accept(self, plan: Plan, now: float, *, wrote: bool) -> None:
        self.usage, self._wrote_last = plan.usage, wrote
        if wrote:
            self._lead = max(0, min(_LONGEST_LEAD, now - plan.at))
        if plan.start_times:
            self._spare_times = self._spares_wanted()
            self._start_times.extend(plan.start_times)
            self._last_block, self._started = len(plan.start_times), 0
        # Listeners that wait for the same start time ask at random, so that each has a chance.
        is_far = plan.usage.next_start > now + HORIZON
        self._ask_at = plan.usage.next_start - HORIZON * rng.uniform(0.5, 1) if is_far else now
        self._accept_claims(plan, now)

    # The rate

    def _current_rate(self, usage: Usage, now: float) -> Usage:
        if usage.rate_expires_at <= now:
            return Usage()
        if self._interval and usage.interval > self._interval:  # The rate has been raised.
            latest = now + HORIZON + self._interval
            return Usage(min(usage.next_start, latest), self._interval)
        return usage

    def _drop_stale_times(self, now: float) -> None:
        while self._start_times and self._start_times[0] + self._lateness < now:
            self._start_times.popleft()

    def _times_wanted(self, demand: Demand, permits: int) -> int:
        """A time that this listener cannot use is lost to all, so it takes what it has room for."""
        room, in_hand = demand.free_slots, len(self._start_times)
        if self._concurrency:
            room = min(room, permits - self.running)
        if not self._interval or room <= 0 or in_hand > self._last_block // 2:
            return 0
        # Slots come free again while the times go by, and a call may start a little late.
        pace = (room + self.running) / max(self._call_time, _SHORTEST_CALL)
        shortfall = 1 - pace * self._interval
        usable = (room + pace * self._lateness / 2) / shortfall if shortfall > 0 else math.inf
        return max(0, int(min(demand.calls - in_hand, usable, self._largest_block)))

    def _spares_wanted(self) -> int:
        """A listener that is late for every time asks for longer blocks, until it meets one."""
        if not self._last_block or self._started > 0 or self._start_times:
            return 0
        return min(2 * self._spare_times + 1, int(_LONGEST_LEAD / self._interval), _LARGEST_BLOCK)

    # The permits

    def _permits_usable_until(self) -> float:
        return self.claim.until - (1 - _USABLE_FOR) * self._lease if self.claim else -math.inf

    def _permits_wanted(self, demand: Demand) -> int:
        return min(self._concurrency, self.running + min(demand.calls, demand.free_slots))

    def _claim_changes_at(self, demand: Demand, now: float) -> float:
        wanted, claim = self._permits_wanted(demand), self.claim
        if not claim:
            return now if wanted else math.inf
        if wanted > claim.wanted or claim.held > max(self._permits, self.running):
            return now
        # The next item often comes at once, and then needs no exchange.
        self._spare_since = min(self._spare_since, now) if wanted < claim.wanted else math.inf
        give_back_at = self._spare_since + _SPARE_PERMITS_KEPT_FOR
        return min(give_back_at, self._renew_at, self._others_change_at)

    def _plan_claims(
        self, found: Sequence[Claim], demand: Demand, now: float
    ) -> tuple[tuple[Claim, ...], int]:
        live = [claim for claim in found if claim.until > now]
        others = [claim for claim in live if claim.owner != self._owner]
        if not (wanted := self._permits_wanted(demand)):
            return tuple(others), 0
        old = next((claim for claim in live if claim.owner == self._owner), None)
        is_turn_over = now >= self._turn_ends and len(others) >= self._concurrency
        place = live.index(old) if old and not is_turn_over else len(others)
        claim = Claim(self._owner, 0, wanted, now + self._lease)
        share = shares([*others[:place], claim, *others[place:]], self._concurrency)[self._owner]
        permits = max(0, min(share, self._concurrency - sum(other.held for other in others)))
        claim = claim._replace(held=max(permits, self.running))
        if old and now < self._renew_at and _without_times([old]) == _without_times([claim]):
            claim = old
        return (*others[:place], claim, *others[place:]), permits

    def _accept_claims(self, plan: Plan, now: float) -> None:
        others = [claim for claim in plan.usage.claims if claim.owner != self._owner]
        self.claim = next((c for c in plan.usage.claims if c.owner == self._owner), None)
        self._permits, self._spare_since = plan.permits, math.inf
        self._turn_ends = min(self._turn_ends, now + _TURN) if plan.permits else math.inf
        if self.claim:
            self._renew_at = self.claim.until - (1 - _RENEW_AFTER) * self._lease
        # No trigger says that a listener has died, so one that waits looks when a lease ends.
        changes = [claim.until for claim in others if self.lacks_permits]
        if len(others) >= self._concurrency:
            changes.append(self._turn_ends)
        self._others_change_at = min(changes, default=math.inf)


def _without_times(claims: Sequence[Claim]) -> list[tuple[str, int, int]]:
    return [(claim.owner, claim.held, claim.wanted) for claim in claims]
