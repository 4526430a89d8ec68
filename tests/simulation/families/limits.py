"""A rate and a concurrency limit hold across listeners that are killed, paused and cut off."""

import asyncio
import contextlib
import functools
import math
from collections import defaultdict
from typing import ClassVar, NamedTuple

from listener import Listener
from listener.limits import _StoreClock
from listener.rules.allowance import Allowance
from pubsub import Queue
from pubsub.limits import Limit, LimitRows
from pubsub.stores.base import ABSENT
from tests.simulation.family import Family
from tests.simulation.faults import ALL_FAULTS, PAUSES, STORAGE_FAULTS, Fault, random_fault
from triggers.errors import WakeqError

_LEASE = 5
_RECOVERY = 10
"""After a storage fault has ended, requests that it slowed or failed may take this much longer."""
_QUEUE = Queue("limited", str)


def late_start_times_are_used(patch):
    init = Allowance.__init__

    def with_no_deadline(allowance, *args):
        init(allowance, *args)
        allowance._lateness = 1000

    patch(Allowance, "__init__", with_no_deadline)


def a_suspension_goes_unnoticed(patch):
    patch(_StoreClock, "latest", _StoreClock.earliest)


def writes_are_unconditional(patch):
    write = LimitRows.write

    def overwrite(rows, key, usage, version):
        return write(rows, key, usage, None if usage.expires_at or version != ABSENT else ABSENT)

    patch(LimitRows, "write", overwrite)


def the_permits_of_others_are_ignored(patch):
    plan = Allowance._plan_claims

    def as_if_none_were_held(allowance, found, demand, now):
        return plan(allowance, [one._replace(held=0) for one in found], demand, now)

    patch(Allowance, "_plan_claims", as_if_none_were_held)


def expired_permits_are_used(patch):
    patch(Allowance, "_permits_usable_until", lambda allowance: math.inf)


def permits_are_not_renewed(patch):
    changes_at = Allowance._claim_changes_at

    def never_for_a_running_call(allowance, demand, now):
        return math.inf if allowance.running else changes_at(allowance, demand, now)

    patch(Allowance, "_claim_changes_at", never_for_a_running_call)


def the_permits_of_the_dead_never_expire(patch):
    plan = Allowance._plan_claims

    def as_if_all_were_renewed(allowance, found, demand, now):
        renewed = [one._replace(until=max(one.until, now + _LEASE)) for one in found]
        return plan(allowance, renewed, demand, now)

    patch(Allowance, "_plan_claims", as_if_all_were_renewed)


class _Call(NamedTuple):
    process: object
    item: str
    began: float


class LimitsFamily(Family):
    seeds = range(25)
    broken_rules: ClassVar = {
        late_start_times_are_used: "rate",
        a_suspension_goes_unnoticed: "concurrency",
        writes_are_unconditional: "rate",
        the_permits_of_others_are_ignored: "concurrency",
        expired_permits_are_used: "concurrency",
        permits_are_not_renewed: "concurrency",
        the_permits_of_the_dead_never_expire: "stranded",
    }

    def __init__(self, world, rng):
        super().__init__(world, rng)
        rate, per, concurrency = rng.choice(
            [(4, 1, None), (20, 1, None), (1, 40, None), (None, 1, 1), (None, 1, 3), (5, 1, 2)]
        )
        values = rng.choice(("a", "a", "abc"))
        by = _value_of if len(values) > 1 else None
        self._limit = Limit(rate=rate, per=per, concurrency=concurrency, by=by)
        self._slots = rng.choice((2, 8))
        world.note(None, f"rate {rate} per {per}, concurrency {concurrency}, values {values}")
        self._takes, self._published, self._finished = {}, set(), set()
        self._starts, self._running = defaultdict(list), defaultdict(list)

        listeners = [f"L{n}" for n in range(1, rng.randint(2, 3) + 1)]
        for name in listeners:
            world.add_listener(name, self._make_listener)
        durations = rng.choice(((0.05, 0.3), (0.05, 0.3, 1), (0.3, 1, 1.5 * _LEASE)))
        for burst in range(3):
            count = 3 if per > 1 else 30 if rate == 20 else 15
            names = [f"{rng.choice(values)} {burst}.{n}" for n in range(count)]
            self._takes |= {name: rng.choice(durations) for name in names}
            self._publish(names, at=rng.uniform(1, 4), pack=rng.random() < 0.4)
        kinds = (*ALL_FAULTS, *PAUSES * 8, *["kill"] * 4)
        self._faults = [
            random_fault(rng, rng.uniform(2, 10), listeners, [], kinds, pauses=(2, 4, 12))
            for _ in range(rng.randint(1, 4))
        ]
        for fault in self._faults:
            world.add_fault(fault)
        # A pause matters most when it hits the listener that has the permits and start times.
        self._pauses = {
            rng.randint(2, 12): Fault(0.01, rng.choice(PAUSES), None, rng.uniform(1, 1.6) * _LEASE)
            for _ in range(rng.randint(0, 2))
        }

    def unfinished(self):
        return sorted(self._published - self._finished)

    def timeout(self):
        return 100 + sum(self._takes.values()) + 3 * len(self._takes) * self._limit.interval

    def _publish(self, names, *, at, pack):
        async def publish(process, publisher):
            with contextlib.suppress(WakeqError):  # Then nothing was promised.
                await publisher.publish_many(_QUEUE, names, pack=pack)
                self._published.update(names)

        self.world.add_client("P1", publish, at=at)

    def _make_listener(self, process, **settings):
        app = Listener(max_idle=1, min_interval=0.25, **settings)
        handle = functools.partial(self._handle, process)
        app.on(_QUEUE, limit=self._limit, concurrency=self._slots, lease=_LEASE)(handle)
        return app

    async def _handle(self, process, item):
        value, call = _value_of(item), _Call(process, item, self.world.loop.now)
        self.world.note(process, f"starts {item}")
        self._starts[value].append(call.began)
        self._running[value].append(call)
        self._check_rate(self._starts[value])
        self._check_concurrency(self._running[value])
        if pause := self._pauses.pop(len(self._starts[value]), None):
            self.world.add_fault(pause := pause._replace(target=process.name))
            self._faults.append(pause._replace(at=call.began + pause.at))
        try:
            await asyncio.sleep(self._takes[item])
        finally:
            self._running[value].remove(call)
        self._finished.add(item)

    def _check_rate(self, starts):
        """A call may start a little late, which can bring one more into a period."""
        rate, per = self._limit.rate, self._limit.per
        if not rate:
            return
        # Starts are spread evenly, so a part of the period is held to its part of the rate.
        for count in {math.ceil(rate / 4), rate}:
            if len(starts) > count + 1 and starts[-1] - starts[-count - 2] < count * per / rate:
                self.world.violate("rate", f"{count + 2} calls began at {starts[-count - 2 :]}")

    def _check_concurrency(self, running):
        counted = [call for call in running if call.process.alive and not self._is_excused(call)]
        if len(counted) > (self._limit.concurrency or math.inf):
            self.world.violate("concurrency", f"{[call.item for call in counted]} run at once")

    def _is_excused(self, call):
        """A call that was running when its listener could not renew may have lost its permit."""
        return any(
            fault.kind in (*PAUSES, *STORAGE_FAULTS)
            and fault.target in (None, call.process.name)
            and fault.at <= self.world.loop.now
            and call.began < fault.at + (0 if fault.kind in PAUSES else fault.lasts + _RECOVERY)
            for fault in self._faults
        )


def _value_of(item):
    return item.split()[0]


FAMILY = LimitsFamily
