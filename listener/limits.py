"""Holds a queue to its `Limit`, across all processes, as a policy around the queue's own.

1. Each waiting item joins the `Line` of its value of `by` (`limit_line.py`).
2. A line with calls to make exchanges with its row, for start times and permits
   (`rules/allowance.py`). A trigger tells other listeners when permits have changed hands.
3. A call that has both, and a free slot, goes to the runner.
4. What cannot start soon is deferred, or is not read at all.

Slots only take calls and report their end. Everything else happens on the event loop.
"""

import asyncio
import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextvars import copy_context

from listener.consumer import Consumer
from listener.features import QueueFeature
from listener.handler import Entry
from listener.limit_line import TIME_TO_MEASURE, Line
from listener.policies import OneByOne, Policy, take_newest
from listener.rules.allowance import HORIZON, Allowance, Demand, Plan
from listener.rules.outcome import WIDEST_SPLIT, Deferral, Progress, Release
from listener.rules.prefetch import RateMeter
from listener.rules.turns import Part
from pubsub.errors import Conflict, StorageFull
from pubsub.limits import Limit, LimitRows, Usage, row_key
from pubsub.packing import new_id
from pubsub.records import AFTER_CONFLICT
from pubsub.stores.base import ABSENT
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic, wall_clock
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import OnError, Tasks
from triggers.errors import Unavailable, WakeqError
from triggers.events import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp
from triggers.router import WakeEvent

log = get_logger("wakeq.listener")

_LONGEST_RATE_WAIT = 30.0
"""If even the first item of a line must wait longer, they are all deferred."""
_COME_BACK_EARLY = HORIZON / 2
_COME_BACK_EVERY = 5.0
"""Deferred items come back on multiples of this, so that they share messages and reads."""
_POLL_INTERVAL = 1.0
_SWEEP_INTERVAL, _SWEEP_AFTER_VALUES = 60.0, 500
_AFTER_FAILURE = Backoff(0.25, 2)
_TRIGGER_ATTEMPTS = 3
_TIMER_SLACK = 0.001  # A timer may fire slightly early.
_STOP_CHECK_INTERVAL = 0.25
_GIVE_BACK_TIMEOUT_AT_STOP = 3.0


def features_for(consumer: Consumer, on_error: OnError) -> list[QueueFeature]:
    limit = consumer.options.limit
    return [_LimitPolicy(consumer, limit, on_error)] if limit else []


class _StoreClock:
    """The store's time, on any thread, counted on from its latest answer."""

    def __init__(self) -> None:
        self._monotonic, self._wall = asyncio.get_running_loop().time, wall_clock()
        self.set(self._wall())

    def set(self, now: float) -> None:
        self._offsets = now - self._monotonic(), now - self._wall()

    def earliest(self) -> float:
        return self._monotonic() + self._offsets[0]

    def latest(self) -> float:
        """A suspended machine stops the monotonic clock, and only the wall clock shows that."""
        return max(self.earliest(), self._wall() + self._offsets[1])


class _Value:
    """All that is kept for one row, and only while it is in use."""

    def __init__(self, key: str, line: Line, allowance: Allowance) -> None:
        self.key, self.line, self.allowance = key, line, allowance
        self.version, self.exchanged_at = ABSENT, -math.inf
        self.is_outdated = False
        """The row may have changed in a way that concerns this listener."""
        self.is_shared = False
        """Others write the row too, so a write without a read would probably conflict."""
        self.timer: asyncio.TimerHandle | None = None


class _LimitPolicy(Policy, QueueFeature):
    needs_done = True

    def __init__(self, consumer: Consumer, limit: Limit, on_error: OnError) -> None:
        self._consumer, self._limit, self._name = consumer, limit, consumer.queue.name
        self._records = consumer.connection.require_records(f"The limit on queue {self._name!r}")
        self._rows = LimitRows(self._records, self._name)
        self._runner, self._chain = consumer.runner, consumer.chain
        self._own = self._runner.policy
        self.items_per_call, self.keeps_order = self._own.items_per_call, self._own.keeps_order
        self._batching = self._chain.handler.batching if self._chain.handler else None
        # A batch holds one value, so it is made up in that value's line.
        self._source = OneByOne(self._runner.waiting) if self._batching else self._own
        self._slots, self._owner = consumer.options.concurrency, new_id()
        self._loop, self._context = asyncio.get_running_loop(), copy_context()
        self._clock, self._tasks = _StoreClock(), Tasks(on_error)
        self._meter = RateMeter(2 * self._runner.capacity)

        self._values: dict[str, _Value] = {}
        self._exchanging: dict[_Value, None] = {}
        self._need_slots: dict[_Value, None] = {}
        self._with_new_items: dict[_Value, None] = {}
        self._ready: deque[tuple[Sequence[Entry], float]] = deque()
        """Calls that may start, each with the store's time by which it must."""
        self._started: dict[int, tuple[_Value, float]] = {}
        """By the id of each call that is ready or running: its value, and since when."""

        self._deferred_until = self._no_reads_until = self._sweep_at = -math.inf
        self._values_since_sweep = 0
        self._link_is_up = self._closing = self._failing = False
        self._trigger_is_due = self._sending_triggers = False
        self._check_is_due = self._checking = False

    # As a feature

    def start(self) -> None:
        self._runner.set_policy(self)
        self._consumer.prefetch.items_wanted = self._items_wanted

    def on_event(self, event: WakeEvent) -> None:
        if isinstance(event, LinkUp | LinkDown):
            self._link_is_up = isinstance(event, LinkUp)
        elif not event.state_changed:
            return
        self._check_is_due = True
        if self._limit.concurrency and self._values and not (self._checking or self._closing):
            self._checking = True
            self._tasks.spawn(self._check_rows())

    def is_busy(self) -> bool:
        return bool(self._values or self._tasks)

    async def close(self) -> None:
        """Permits are renewed while handlers run. Those of threads left running expire."""
        runner, self._closing = self._runner, True
        try:
            while runner.busy_slots and not runner.is_cancelled:
                await runner.join(_STOP_CHECK_INTERVAL)
            await runner.join(_STOP_CHECK_INTERVAL)
            await asyncio.sleep(0)  # The last calls report their end.
            for value in list(self._values.values()):
                self._advance(value)
            await self._tasks.join(_GIVE_BACK_TIMEOUT_AT_STOP)
        finally:
            for value in list(self._values.values()):
                self._forget(value)
            await self._tasks.cancel()

    # As a policy

    def calls_ready(self, free_slots: int) -> int:
        while self._need_slots and self._may_ask:
            self._advance(next(iter(self._need_slots)))
        while values := self._fill_lines():
            for value in values:
                self._advance(value)
        if self.keeps_order:
            self.blocked = self._own.blocked + sum(len(v.line) for v in self._values.values())
        return min(free_slots, len(self._ready))

    def take(self) -> Sequence[Entry]:
        while True:
            call, deadline = self._ready.popleft()
            if self._clock.latest() <= deadline:
                return call
            self._report_end(call, ran=False)

    def done(self, entries: Sequence[Entry]) -> None:
        self._source.done(entries)
        # Being cancelled does not stop a `def` handler, so its permit is left to expire.
        if not self._runner.is_cancelled or (self._chain.handler and self._chain.handler.is_async):
            self._report_end(entries, ran=True)

    def split(self, taken: Sequence[Entry], failed: Sequence[Entry], most_halvings: float) -> bool:
        return self._own.split(taken, failed, most_halvings)

    def flush(self) -> None:
        self._runner.start_slots()
        for value in list(self._values.values()):
            value.line.flush()
            self._resume(value)

    def unblock_all(self) -> None:
        for call, _ in reversed(take_newest(self._ready)):
            value, _ = self._started.pop(id(call))
            value.allowance.finish(None)
            value.line.calls.appendleft(call)
        for value in [value for value in self._values.values() if len(value.line)]:
            self._runner.waiting.extendleft(reversed(value.line.take_all()))
            self._advance(value)
        self._own.unblock_all()
        self.blocked = 0

    # From the runner's waiting items to the lines

    @property
    def _free_slots(self) -> int:
        runner = self._runner
        return 0 if runner.paused else max(0, self._slots + runner.overruns - len(self._started))

    @property
    def _may_ask(self) -> bool:
        """What a line is given would go unused, unless a slot is free when the answer comes."""
        return self._free_slots > len(self._exchanging)

    def _fill_lines(self) -> Iterable[_Value]:
        """Gives the values that got items. It stops at a new one, which may need a slot."""
        now, filled, known = monotonic(), dict[_Value, None](), len(self._values)
        with contextlib.suppress(IndexError):
            while self._batching:  # The halves of a failed batch come through the queue's policy.
                half = self._own.take()
                if value := self._value_of(half):
                    value.line.calls.append(half)
                    filled[value] = None
        if self._may_ask or not self._limit.by:
            with contextlib.suppress(IndexError):
                while len(self._values) == known or not self._limit.by:
                    if value := self._value_of(call := self._source.take()):
                        value.line.add(call[0], now)
                        filled[value] = None
        return filled

    def _value_of(self, call: Sequence[Entry]) -> _Value | None:
        """None if `by` fails, which fails the call's items."""
        text = None
        if by := self._limit.by:
            try:
                text = self._chain.new_context().run(by, self._chain.decode(call[0]))
                if not isinstance(text, str):
                    raise TypeError(f"a Limit's by must give a str, not {type(text).__name__}")
            except (Exception, SystemExit) as error:
                self._source.done(call)
                self._chain.fail(call, error)
                return None
        key = row_key(text)
        return self._values.get(key) or self._open(key)

    def _open(self, key: str) -> _Value:
        line = Line(self._limit, self._batching, self._slots, monotonic())
        allowance = Allowance(self._limit, self._owner, self._consumer.options.lease)
        value = self._values[key] = _Value(key, line, allowance)
        self._values_since_sweep += bool(self._limit.by)
        if monotonic() >= self._sweep_at or self._values_since_sweep >= _SWEEP_AFTER_VALUES:
            self._sweep_at, self._values_since_sweep = monotonic() + _SWEEP_INTERVAL, 0
            self._tasks.spawn(self._sweep())
        return value

    def _forget(self, value: _Value) -> None:
        del self._values[value.key]
        if value.timer:
            value.timer.cancel()

    def _items_wanted(self) -> int:
        """How many more items are worth leasing."""
        waiting = len(self._runner.waiting)
        if self._limit.by:
            # Other values may be behind those that wait here, so reads go on while a slot is free.
            self._meter.observe(monotonic(), self._runner.finished, busy=bool(self._values))
            waiting += sum(value.line.new_items for value in self._with_new_items)
            wanted = self._runner.capacity + int(self._meter.rate)
            return 0 if self._need_slots else wanted - waiting
        if monotonic() < self._no_reads_until:
            return 0
        if not (value := self._values.get(row_key(None))):
            return self.items_per_call
        wanted, waiting = value.line.items_wanted(), waiting + len(value.line)
        # Waiting until a good part is used up makes reads large, and so few.
        return wanted - waiting if waiting <= wanted // 2 or self._batching else 0

    # From the lines to the slots

    def _resume(self, value: _Value) -> None:
        self._advance(value)
        self._runner.start_slots()
        self._consumer.watcher.room_changed()

    def _report_end(self, call: Sequence[Entry], *, ran: bool) -> None:
        """From any thread."""
        call_on(self._loop, lambda: self._end_call(call, ran=ran), self._context)

    def _end_call(self, call: Sequence[Entry], *, ran: bool) -> None:
        (value, began), now = self._started.pop(id(call)), monotonic()
        value.allowance.finish(now - began if ran else None)
        if ran:
            value.line.record_finish(now)
        else:
            value.line.calls.append(call)
        if self._need_slots:  # Values take turns at the slots.
            self._need_slots.pop(value, None)
            self._runner.start_slots()
        self._resume(value)

    def _advance(self, value: _Value) -> None:
        """Do all that is due for this value, and set its timer for whatever is due next."""
        if self._values.get(value.key) is not value:
            return
        line, now = value.line, monotonic()
        self._start_calls(value, now)
        self._put_back_what_must_wait(value, now)
        demand = self._demand(value)
        _include_if(self._need_slots, value, bool(demand.calls and not demand.free_slots))
        _include_if(self._with_new_items, value, not self.keeps_order and line.new_items > 0)
        wait = math.inf if value in self._exchanging else self._time_to_exchange(value, demand)
        if wait <= 0:
            wait, self._exchanging[value] = math.inf, None
            self._tasks.spawn(self._exchange(value))
        if wait < math.inf or len(line) or value.allowance.running or value in self._exchanging:
            self._set_timer(value, min(wait, self._time_to_next_step(value, now)))
        else:
            self._forget(value)

    def _start_calls(self, value: _Value, now: float) -> None:
        line, clock = value.line, self._clock
        while line.items and line.items[0][0].lease_is_lost:  # It must not use up a start.
            self._put_back([line.items.popleft()], Release())
        while self._free_slots and line.calls_waiting(now):
            if (deadline := value.allowance.start(clock.earliest(), clock.latest())) is None:
                return
            call = line.take_call()
            if isinstance(part := call[0][0], Part):
                part.slice.on_limit_passed(self._limit.interval)
            self._started[id(call)] = value, now
            self._ready.append((call, deadline))

    def _demand(self, value: _Value) -> Demand:
        line = value.line
        deferred = math.ceil(sum(map(line.calls_in, line.surplus))) if self._limit.rate else 0
        later = line.later_calls(line.items) if deferred else 0
        return Demand(line.calls_waiting(monotonic()), self._free_slots, deferred, later)

    def _time_to_exchange(self, value: _Value, demand: Demand) -> float:
        allowance, now = value.allowance, self._clock.latest()
        if self._closing and not allowance.running:
            return 0 if allowance.claim else math.inf
        wait = allowance.exchange_at(demand, now) - now
        if allowance.lacks_permits and not self._link_is_up:  # No trigger can come.
            wait = min(wait, value.exchanged_at + _POLL_INTERVAL - monotonic())
        return 0 if value.is_outdated and allowance.claim else wait

    def _time_to_next_step(self, value: _Value, now: float) -> float:
        line, store_now = value.line, self._clock.earliest()
        if not len(line):
            return math.inf
        times = [line.short_batch_at, line.opened_at + TIME_TO_MEASURE]
        if value in self._need_slots and len(line) > line.items_wanted():
            times.append(now + TIME_TO_MEASURE)
        wait = min((time - now for time in times if time > now), default=math.inf)
        return min(wait, value.allowance.next_start_time(store_now) - store_now)

    def _set_timer(self, value: _Value, wait: float) -> None:
        if value.timer:
            value.timer.cancel()
        value.timer = None
        if wait < math.inf:
            value.timer = self._loop.call_later(wait + _TIMER_SLACK, self._resume, value)

    # From the lines back to the queue

    def _put_back_what_must_wait(self, value: _Value, now: float) -> None:
        line, store_now = value.line, self._clock.latest()
        if self.keeps_order or not line.items:  # Putting items back would undo their order.
            return
        if self._limit.by and line.new_items:
            line.set_surplus_aside(now)
            if not self._limit.rate:
                self._defer_surplus(line, len(line.surplus), 0)
        if (wait := value.allowance.rate_wait(store_now)) > _LONGEST_RATE_WAIT:
            self._defer_line(line, wait - _COME_BACK_EARLY, now)
        elif not self._free_slots and value.allowance.limit_has_room(store_now):
            self._release_excess(line, now)

    def _defer_surplus(self, line: Line, messages: int, first_start_in: float) -> None:
        """Each message comes back shortly before its turn."""
        groups, line.surplus = line.surplus[:messages], line.surplus[messages:]
        for group in groups:
            guess = line.guess_permit_wait(group, monotonic())
            wait, calls = first_start_in - _COME_BACK_EARLY, line.calls_in(group)
            if line.has_room_for(_COME_BACK_EARLY + _COME_BACK_EVERY):
                wait -= (self._clock.earliest() + wait) % _COME_BACK_EVERY
            self._put_back(group, Deferral(max(1, guess, wait)))
            first_start_in += calls * self._limit.interval

    def _defer_line(self, line: Line, wait: float, now: float) -> None:
        if not (entries := line.take_deferrable()):
            return
        self._put_back(entries, Deferral(wait))
        if self._limit.by:
            return
        # If these were all, the queue can sleep. If more follow, the backlog is left unread.
        if self._no_reads_until <= now < self._deferred_until:
            self._no_reads_until = now + wait
            self._loop.call_later(wait + _TIMER_SLACK, self._consumer.watcher.room_changed)
        self._deferred_until = now + wait

    def _release_excess(self, line: Line, now: float) -> None:
        """Only slots are lacking, and another listener may have some."""
        wanted, is_measured = line.items_wanted(), now >= line.opened_at + TIME_TO_MEASURE
        # A release would cost a bare message an attempt.
        if is_measured and len(line.items) > 3 * wanted and self._chain.queue.format == "wakeq":
            excess = take_newest(line.items, len(line.items) - wanted)
            self._put_back(excess, Release(max(wanted, math.ceil(len(excess) / WIDEST_SPLIT))))

    def _put_back(self, entries: Sequence[Entry], outcome: Deferral | Release) -> None:
        indexes: defaultdict[Progress, list[int]] = defaultdict(list)
        for entry in entries:
            self._source.done((entry,))
            indexes[entry[0]].append(entry[1])
        for progress, unrun in indexes.items():
            progress.finish_unrun(outcome, unrun)

    # The rows

    async def _exchange(self, value: _Value) -> None:
        conflicts = failures = 0
        while True:
            try:
                plan = await self._try_exchange(value, must_read=bool(conflicts or failures))
                break
            except Conflict:
                conflicts += 1
                await asyncio.sleep(AFTER_CONFLICT.delay(conflicts))
            except (Unavailable, StorageFull) as error:
                if not self._failing:
                    log.warning("Queue %r waits, unable to record its limit: %s", self._name, error)
                failures, self._failing = failures + 1, True
                await asyncio.sleep(_AFTER_FAILURE.delay(failures))
        self._failing, value.exchanged_at = False, monotonic()
        if plan.concerns_others or (conflicts and _has_waiters(plan.usage)):
            self._send_trigger()  # After a conflict, the change may be an unanswered try's.
        del self._exchanging[value]
        self._resume(value)

    async def _try_exchange(self, value: _Value, *, must_read: bool) -> Plan:
        allowance, line, found = value.allowance, value.line, value.allowance.usage
        if must_read or value.is_outdated or value.is_shared or allowance.lacks_permits:
            value.is_outdated, known = False, value.version
            found, value.version = await self._rows.read(value.key)
            value.is_shared = value.version != known
        now, surplus = await self._sync_clock(), line.surplus.copy()
        plan = allowance.plan(found, self._demand(value), now)
        if wrote := plan.usage != found:
            value.version = await self._rows.write(value.key, plan.usage, value.version)
            now = await self._sync_clock()
        allowance.accept(plan, now, wrote=wrote)
        if surplus and line.surplus and line.surplus[0] is surplus[0]:  # A pause releases them.
            self._defer_surplus(line, len(surplus), plan.booked_from - now)
        return plan

    async def _sync_clock(self) -> float:
        self._clock.set(now := await self._records.now())
        return now

    async def _check_rows(self) -> None:
        """A trigger does not say whose permits have changed, so one scan finds that out."""
        while self._check_is_due:
            self._check_is_due = False
            values = {
                key: value
                for key, value in self._values.items()
                if value.allowance.claim or value in self._exchanging
            }
            versions = {}
            if len(values) > 1:
                with contextlib.suppress(Unavailable):
                    versions = await self._rows.versions(values)
            for key, value in values.items():
                value.is_outdated |= versions.get(key) != value.version
                if value.is_outdated or not self._link_is_up:
                    self._resume(value)
        self._checking = False

    def _send_trigger(self) -> None:
        self._trigger_is_due = True
        if not self._sending_triggers:
            self._sending_triggers = True
            self._tasks.spawn(self._send_triggers())

    async def _send_triggers(self) -> None:
        """A listener that misses one sees the change when it renews its claim."""
        connection = self._consumer.connection
        trigger = CloudQueueWorkDetectedTriggerEvent(
            storage_account=connection.settings.storage.account,
            queue_name=self._name,
            state_changed=True,
        )
        while self._trigger_is_due and connection.channel:
            self._trigger_is_due = False
            try:
                await connection.channel.send(trigger, _TRIGGER_ATTEMPTS)
            except WakeqError as error:
                log.debug("Other listeners were not told of a change in permits: %s", error)
        self._sending_triggers = False

    async def _sweep(self) -> None:
        with contextlib.suppress(Unavailable, StorageFull):
            await self._rows.sweep()


def _include_if(values: dict[_Value, None], value: _Value, condition: bool) -> None:
    if condition:
        values[value] = None
    else:
        values.pop(value, None)


def _has_waiters(usage: Usage) -> bool:
    return any(claim.held < claim.wanted for claim in usage.claims)
