"""Long delays, retries and deferrals, and pausing: nothing is lost, early, late or polled for."""

import asyncio
import math
from datetime import UTC, datetime
from typing import ClassVar

from listener.consumer import Consumer
from listener.timers import Alarm
from pubsub import AsyncAdmin, Queue
from pubsub.connection import Connection
from pubsub.errors import NotAnnounced
from pubsub.records import RecordClient
from pubsub.timers import Timer, Timers
from tests.simulation.faults import ALL_FAULTS, PAUSES, Fault, near, random_fault
from tests.simulation.items.programs import ItemFamily
from tests.simulation.items.scenario import Theme, generate
from tests.simulation.items.tracker import INPUT
from triggers._runtime.clock import wall_time
from triggers.errors import Unavailable
from triggers.events import MAX_COVER, LinkUp

_WAITS = (61, 90, 400, 400)
_MONTH = 30 * 86400
_THEME = Theme(
    max_idles=(0, 0.1, 1),
    latencies=(0.002, 0.02, 0.02, 0.2),
    hows=("alone", "alone", "stream", "together", "packed", "unpacked"),
    delays=(0, *_WAITS),
    natures=("flaky", "deferring", "slow", "huge"),
    nature_odds=0.4,
    quick_share=2,
    faults=(*ALL_FAULTS, "cut link", "cut link", "suspend"),
    styles=("plain", "plain", "serial", "pipeline"),
)
_PROMPT = _THEME._replace(latencies=(0.002, 0.02), natures=("flaky", "deferring", "huge"))
_SETTLES_WITHIN = 100
"""After a write or a fault, listeners may look for this long: a lease, and the looks after it."""
_HEARS_WITHIN = 1


def a_claim_never_runs_out(patch):
    claimed_until = Timer.claimed_until
    patch(Timer, "claimed_until", lambda timer, time: claimed_until(timer, time + 100 * _MONTH))


def a_claim_lasts_a_minute_longer(patch):
    claimed_until = Timer.claimed_until
    patch(Timer, "claimed_until", lambda timer, time: claimed_until(timer, time + 60))


def the_row_is_deleted_before_the_put(patch):
    put_message = Timers._put_message

    async def delete_first(timers, timer):
        await timers._records.commit(timers._partition, timer.deletes()[:1])
        return await put_message(timers, timer)

    patch(Timers, "_put_message", delete_first)


def a_long_retry_is_not_stored(patch):
    async def forget(*args):
        """The retry goes nowhere."""

    patch(Connection, "put_back", forget)


def due_times_come_from_the_machine(patch):
    async def now(records):
        return wall_time()

    patch(RecordClient, "now", now)


def no_read_after_a_link_up(patch):
    on_event = Alarm.on_event

    def without_reading(alarm, event):
        if isinstance(event, LinkUp):
            alarm._link_is_up = True
        else:
            on_event(alarm, event)

    patch(Alarm, "on_event", without_reading)


def a_pending_timer_is_polled_for(patch):
    set_alarm = Alarm._set_alarm

    def at_most_two_minutes(alarm, status):
        set_alarm(alarm, status)
        if status.timer_in < math.inf:
            alarm._alarm_wall_time = min(alarm._alarm_wall_time, wall_time() + 120)

    patch(Alarm, "_set_alarm", at_most_two_minutes)


def a_pause_is_ignored(patch):
    set_paused = Consumer.set_paused
    patch(Consumer, "set_paused", lambda consumer, paused: set_paused(consumer, False))


def a_resume_is_not_announced(patch):
    set_paused = Timers.set_paused

    async def no_trigger():
        """The flag is only stored."""

    async def quietly(timers, paused):
        if not paused:
            timers._announce = no_trigger
        await set_paused(timers, paused)

    patch(Timers, "set_paused", quietly)


class TimersFamily(ItemFamily):
    """A seed is calm, has one claimer killed, or has any faults. Some also pause the queue."""

    seeds = range(50)
    broken_rules: ClassVar = {
        a_claim_never_runs_out: "stranded",
        a_claim_lasts_a_minute_longer: "late",
        the_row_is_deleted_before_the_put: "lost",
        a_long_retry_is_not_stored: "lost",
        due_times_come_from_the_machine: "early",
        no_read_after_a_link_up: "stranded",
        a_pending_timer_is_polled_for: "not idle",
        a_pause_is_ignored: "ran while paused",
        a_resume_is_not_announced: "stranded",
    }

    def __init__(self, world, rng):
        self._rng, self._started_at, self._apps = rng, {}, {}
        self._paused_since, self._last_write_at = math.inf, 0
        self._due_times = {}
        """Of the timers that are stored, by their keys, on the loop's clock."""
        super().__init__(world, rng)
        self._faults = list(self.scenario.faults)
        world.loop.can_be_suspended = any(fault.kind in PAUSES for fault in self._faults)
        world.note(None, f"{self._kind}; pause: {self._pause}")
        if self._pause:
            world.add_client("A1", self._pause_and_resume, at=self._pause[0], make=AsyncAdmin)

    def draw(self, rng):
        self._kind = kind = rng.choice(("calm", "claimer killed", "faults", "faults", "faults"))
        self._gives_times, self._leaves_sleepers_alone = rng.random() < 0.3, rng.random() < 0.3
        waits = _WAITS if kind == "faults" else (*_WAITS, _MONTH)
        theme = _THEME if kind == "faults" else _PROMPT
        if kind == "claimer killed":
            theme = theme._replace(listeners=(2, 3), delays=_WAITS, natures=())
        scenario = generate(rng, theme)
        publishes = [
            plan._replace(items=tuple(_with_long_waits(item, rng, waits) for item in plan.items))
            for plan in scenario.publishes
        ]
        moments = [plan.at + plan.delay for plan in publishes]
        self._pause = None
        if kind != "claimer killed" and rng.random() < 0.4:
            # It outlasts any late commit of the flag, which would undo the resume.
            self._pause = max(0, near(rng, rng.choice(moments)) - 5), rng.choice((20, 100, 400))
            moments += [self._pause[0], sum(self._pause)]
        self._awaits_resume = bool(self._pause)
        scenario = scenario._replace(publishes=publishes, max_attempts=rng.choice((3, 5)))
        if kind == "faults" and rng.random() < 0.15:
            return _with_one_unheard_publish(scenario, rng)
        if kind == "faults":
            return scenario._replace(faults=scenario.faults + self._faults_at(moments, scenario))
        brisk = {
            name: plan._replace(starts_at=0, min_interval=1, concurrency=32, batch_size=32)
            for name, plan in scenario.listeners.items()
        }
        self._leaves_sleepers_alone = False
        return scenario._replace(listeners=brisk, faults=[])

    def _faults_at(self, moments, scenario):
        rng, faults = self._rng, []
        for _ in range(rng.randint(1, 5)):
            at = max(0, near(rng, rng.choice(moments)) - rng.choice((0, 0.5, 3, 8)))
            targets = [*scenario.listeners], [*scenario.publishers]
            faults.append(random_fault(rng, at, *targets, _THEME.faults))
        return faults

    # What the clients do

    def wait_option(self, delay):
        if not (self._gives_times and delay):
            return super().wait_option(delay)
        loop = self.world.loop
        return {"at": datetime.fromtimestamp(loop.epoch + loop.now + delay + 0.001, UTC)}

    async def _pause_and_resume(self, process, admin):
        await _until_it_works(admin.pause)
        await asyncio.sleep(self._pause[1])
        await _until_it_works(admin.resume)
        self._awaits_resume = False

    def _make_listener(self, process, **settings):
        self._started_at[process] = self._last_write_at = self.world.loop.now
        self._apps[process] = super()._make_listener(process, **settings)
        return self._apps[process]

    # What happens in storage

    def on_commit(self, process, partition, writes):
        super().on_commit(process, partition, writes)
        loop = self.world.loop
        self._last_write_at = loop.now
        for write in writes:
            if write.key == "paused":
                is_set = write.data is not None
                self._paused_since = min(self._paused_since, loop.now) if is_set else math.inf
            elif write.data is None:
                self._due_times.pop(write.key, None)
            elif write.key.startswith("timer:"):
                self._due_times[write.key] = int(write.key.split(":")[1]) / 1000 - loop.epoch
        if any(write.expect for write in writes):
            self._on_claim(process)

    def _on_claim(self, process):
        self.world.tally["claims"] += 1
        if self._kind == "claimer killed":
            is_killed = not self._faults
        else:
            is_killed = self._kind == "faults" and len(self._faults) < 12
            is_killed = is_killed and process.name == "L1" and self._rng.random() < 0.3
        if is_killed:
            kill = Fault(0, "kill", process.name, 3, steps=self._rng.randint(0, 15))
            self._faults.append(kill._replace(at=self.world.loop.now))
            self.world.add_fault(kill)

    def _replace(self, message_id, pack):
        self._last_write_at = self.world.loop.now
        super()._replace(message_id, pack)

    def on_lease(self, process, message_id):
        self._last_write_at = self.world.loop.now
        super().on_lease(process, message_id)

    # The promises

    def queues_with_work(self):
        """To leave a sleeper alone with a timer ends the scenario, so only some seeds do it."""
        is_wanted = self._leaves_sleepers_alone and not self._awaits_resume
        return super().queues_with_work() if is_wanted else ()

    def must_run_once(self):
        return self._kind == "calm"

    def allowed_lateness(self, tracked):
        if self._kind == "faults" or self._pause or tracked.crashes or tracked.handled:
            return math.inf
        if not tracked.promised:  # Its publisher may have ended between the put and the trigger.
            return math.inf
        return 2 + (self.scenario.lease if self._faults else 0)

    def on_listener_request(self, process, verb, name):
        """An alarm reports its queue as awake while it reads, so the world cannot judge it."""
        now = self.world.loop.now
        if now - max(self._last_write_at, self._faults_end()) < _SETTLES_WITHIN:
            return
        first_due = min(self._due_times.values(), default=math.inf)
        # A long alarm is set a little early, since clocks drift.
        if self._paused_since < now or first_due - now > 1 + now / 1000:
            self.world.violate("not idle", f"{process.name} asks to {verb} {name} with nothing due")

    async def _work_on(self, process, tracked):
        if tracked.queue == INPUT and self._must_know_of_pause(process):
            self.world.violate("ran while paused", f"{process.name} starts {tracked.item.name}")
        await super()._work_on(process, tracked)

    def _must_know_of_pause(self, process):
        [queue] = [one for one in self._apps[process].queues if one.queue.name == INPUT]
        told_by = max(self._paused_since + _HEARS_WITHIN, self._faults_end() + 2 * MAX_COVER)
        is_new = self._started_at[process] > self._paused_since
        return queue.query_state().paused or is_new or self.world.loop.now > told_by

    def _faults_end(self):
        """When the faults that have begun are over."""
        begun = [fault for fault in self._faults if fault.at <= self.world.loop.now]
        return max((fault.at + fault.lasts for fault in begun), default=-math.inf)


def _with_long_waits(item, rng, waits):
    deferrals = tuple(rng.choice(waits) for _ in item.deferrals[:2])
    return item._replace(deferrals=deferrals, retry_after=rng.choice(waits))


def _with_one_unheard_publish(scenario, rng):
    """Every link is cut while it is made, and no later trigger makes up for that."""
    plan = scenario.publishes[0]._replace(at=30, delay=rng.choice(_WAITS))
    cuts = [Fault(29.9, "cut link", name, rng.uniform(0.5, 5)) for name in scenario.listeners]
    return scenario._replace(publishes=[plan], faults=cuts)


async def _until_it_works(call):
    while True:
        try:
            return await call(Queue(INPUT, str))
        except (Unavailable, NotAnnounced):
            await asyncio.sleep(1)


FAMILY = TimersFamily
