"""Three listeners share a schedule: each tick runs, and none once the schedule has changed."""

import math
from datetime import UTC, datetime
from typing import ClassVar

import orjson

from listener import Delivery, Listener
from listener.schedules import Cron
from pubsub.timers import Schedule, StoredSchedule, Timers
from tests.simulation.families.timers import a_claim_never_runs_out
from tests.simulation.family import Family
from tests.simulation.faults import ALL_FAULTS, PAUSES, Fault, random_fault

_LISTENERS = ["L1", "L2", "L3"]
_PERIOD = 10
_LEASE = 5
_CLAIMS_WITHIN = 3
_LONG_RUNS = {8: "calm", 9: "kills"}
"""The seeds, in each hundred, that run 1,000 ticks. The broken rules are caught before them."""


def every_other_tick_is_skipped(patch):
    next_after = Cron.next_after
    patch(Cron, "next_after", lambda cron, time: next_after(cron, time + _PERIOD))


def missed_ticks_are_made_up(patch):
    claim = Timers._claim

    def from_the_stored_tick(timers, head, lease, schedule):
        following = schedule.next_after(head.schedule.due)
        return claim(timers, head, lease, Schedule(schedule.fingerprint, lambda now: following))

    patch(Timers, "_claim", from_the_stored_tick)


def a_tick_is_claimed_unconditionally(patch):
    write = StoredSchedule.write
    patch(StoredSchedule, "write", lambda stored: write(stored)._replace(expect=None))


def each_claim_gives_a_new_id(patch):
    async def with_the_claim(timers, timer):
        return timer.row.data.replace(b"@", f"@{timer.due}".encode())

    patch(Timers, "message_of", with_the_claim)


def a_change_goes_unnoticed(patch):
    patch(Cron, "schedule", property(lambda cron: Schedule("the same", cron.next_after)))


class CronFamily(Family):
    """Times are the loop's. A run ends with a deploy of a schedule that ticks once a year."""

    seeds = range(10)
    broken_rules: ClassVar = {
        every_other_tick_is_skipped: "stranded",
        a_claim_never_runs_out: "stranded",
        missed_ticks_are_made_up: "unwanted",
        a_change_goes_unnoticed: "unwanted",
        a_tick_is_claimed_unconditionally: "repeated",
        each_claim_gives_a_new_id: "wrong id",
    }

    def __init__(self, world, rng):
        super().__init__(world, rng)
        self._rng = rng
        long_run = _LONG_RUNS.get(world.seed % 100)
        self._kind = long_run or rng.choice(("calm", "kills", "kills", "faults", "faults"))
        ticks = 1000 if long_run else 20
        self._kill_odds = 0.02 if long_run else 0.1  # Restarts are most of a run's cost.
        world.note(None, f"{ticks} ticks; {self._kind}")
        world.network.latency = rng.choice((0.002, 0.02))
        world.loop.most_steps += 2000 * ticks
        self._owed, self._ids, self._stored_due = set(), {}, None
        self._possible = set()
        """The ticks that a live listener could have stored as the next."""
        self._deploy_at = (ticks + 0.5) * _PERIOD
        self._last_tick = (ticks + 20) * _PERIOD + 1
        self._owed.add(self._last_tick)
        self._faults = [] if self._kind == "calm" else self._draw_faults(rng, ticks)
        world.loop.can_be_suspended = any(fault.kind in PAUSES for fault in self._faults)
        for fault in self._faults:
            world.add_fault(fault)
        for n, name in enumerate(_LISTENERS):
            world.add_listener(name, self._make_listener)
            world.add_fault(Fault(self._deploy_at + n * rng.choice((0, 20)), "stop", name, 1))
        world.schedule(self._last_tick, world.note, None, "the new schedule is due")
        world.loop.outside(0, self._expect_tick, _PERIOD)

    def _draw_faults(self, rng, ticks):
        """They crowd around the ticks, and are over before the deploy."""
        faults = []
        for tick in range(_PERIOD, (ticks - 7) * _PERIOD, _PERIOD):
            if rng.random() > (0.02 if ticks > 100 else 0.6):
                continue
            if self._kind == "faults":
                at = tick + rng.choice((-2, -0.1, 0, 0.01))
                faults.append(random_fault(rng, at, _LISTENERS, [], ALL_FAULTS, (2, 12, 50)))
            else:
                lasts = rng.choice((0.5, 0.5, 3, 25))
                for name in rng.sample(_LISTENERS, rng.choice((1, 2, 3, 3))):
                    faults.append(Fault(tick - 0.01, "kill", name, lasts, steps=rng.randint(0, 50)))
        return faults

    def unfinished(self):
        return sorted(self._owed)

    def timeout(self):
        return 120

    def _expect_tick(self, tick):
        """Called a period before it. Whoever claims the tick before it, then, stores this one."""
        if tick < self._deploy_at:
            listeners = list(self.world.running.values())
            if listeners:
                self._possible.add(tick)
            self.world.loop.outside(_CLAIMS_WITHIN, self._owe_if_any_lives, tick, listeners)
            self.world.loop.outside(_PERIOD, self._expect_tick, tick + _PERIOD)

    def _owe_if_any_lives(self, tick, listeners):
        is_hindered = any(
            fault.kind != "kill" and fault.at < tick < fault.at + fault.lasts + 4 * _PERIOD
            for fault in self._faults
        )
        if any(process.alive for process in listeners) and not is_hindered:
            self._owed.add(tick)

    def on_commit(self, process, partition, writes):
        """A tick that has been claimed is owed, whatever else was going on."""
        for write in writes:
            if write.key == "schedule":
                before, self._stored_due = self._stored_due, orjson.loads(write.data)["due"]
                tick = before and round(before - self.world.loop.epoch)
                if len(writes) > 1 and tick not in self._ids:
                    self._owed.add(tick)
                    self._may_kill_claimer(process)

    def _may_kill_claimer(self, process):
        is_before_deploy = self.world.loop.now < self._deploy_at - 2 * _PERIOD
        if self._kind == "kills" and is_before_deploy and self._rng.random() < self._kill_odds:
            kill = Fault(0, "kill", process.name, 0.5, steps=self._rng.randint(0, 10))
            self.world.add_fault(kill)

    def _make_listener(self, process, **settings):
        loop, expression = self.world.loop, f"*/{_PERIOD} * * * * *"
        if loop.now > self._deploy_at:
            last = datetime.fromtimestamp(loop.epoch + self._last_tick, UTC)
            expression = f"{last.second} {last.minute} {last.hour} {last.day} {last.month} *"
        else:
            self._possible.add(_PERIOD * (math.floor(loop.now / _PERIOD) + 1))
        app = Listener(max_idle=0, **settings)

        @app.cron("ticks", expression, lease=_LEASE, max_attempts=50)
        async def handle(due: datetime, delivery: Delivery):
            self._on_run(process, round(due.timestamp() - loop.epoch), delivery.id)

        return app

    def _on_run(self, process, tick, id):
        world = self.world
        world.note(process, f"runs the tick of {tick} as {id}")
        lateness = world.loop.now - tick
        if lateness < 0:
            world.violate("early", f"the tick of {tick} ran before its time")
        if tick not in self._possible and tick != self._last_tick:
            world.violate("unwanted", f"the tick of {tick} was missed, or is the old schedule's")
        if self._kind == "calm" and tick in self._ids:
            world.violate("repeated", f"the tick of {tick} ran twice with no need")
        if self._kind == "calm" and lateness > 2:
            world.violate("late", f"the tick of {tick} ran {lateness:.1f} s after it was due")
        world.tally["repeats" if tick in self._ids else "ticks"] += 1
        if self._ids.setdefault(tick, id) != id:
            world.violate("wrong id", f"the tick of {tick} ran as {self._ids[tick]} and as {id}")
        self._owed.discard(tick)

    def check_at_end(self):
        if len(set(self._ids.values())) < len(self._ids):
            self.world.violate("wrong id", "two ticks share an id")


FAMILY = CronFamily
