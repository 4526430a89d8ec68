"""Keeps one alarm for a queue's timers and schedule, and follows its paused flag.

1. It reads the queue's `Status` at its start, when a trigger says that the state has changed, and
   once the cover of a link-up or of a trigger for timers has ended.
2. It sets the alarm for the earliest due time, and makes no request until then.
3. When something is due it fires that (`pubsub/timers.py`), unless it only watches.

While the bus link is down no trigger can come, so it reads the status every few seconds.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import Any

from listener.features import QueueFeature
from listener.rules.wake import end_of_link_up_cover
from pubsub.connection import Connection
from pubsub.errors import NotAnnounced, StorageFull
from pubsub.queue import Queue
from pubsub.timers import Schedule, Status
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import OnError, Signal, Tasks
from triggers.errors import Unavailable
from triggers.events import LinkDown, LinkUp
from triggers.router import WakeEvent

log = get_logger("wakeq.listener")

_POLL_INTERVAL = 5.0
_AFTER_FAILURE = Backoff(0.25, 5)
_WHILE_OTHERS_FIRE = Backoff(1, 30)
_MOST_DRIFT = 0.0005
"""The seconds that this machine's clock may lose against the store's in each second."""
_SUSPEND_CHECK_INTERVAL = 1.0
_TIMER_SLACK = 0.001  # A timer may fire slightly early.
_FIRE_TIMEOUT_AT_STOP = 3.0


class Alarm(QueueFeature):
    """Call `start`, pass it every event of the queue's route, and `close` it. It needs records.

    - `on_paused(paused)` is called after the first read, and whenever the flag has changed.
    - With `fire=False` it writes no timer. While one is due it reads again, at intervals that grow
      to 30 s, until someone else has fired it.
    - With `fire=True` it claims what is due for `lease`, and calls `on_due()` once that is queued.
    - Only the `schedule` that it is given counts as due. It stores that one at its start.
    - `status` and `is_due` are what the latest read saw. `on_status()` is called after each.
    - `on_error` is told of a failure that ends it, such as a missing role.
    """

    def __init__(
        self,
        connection: Connection,
        queue: Queue[Any],
        on_error: OnError,
        *,
        fire: bool,
        schedule: Schedule | None = None,
        lease: float = 30,
        poll: float | None = None,
        on_due: Callable[[], None] = lambda: None,
        on_paused: Callable[[bool], None] = lambda paused: None,
        on_status: Callable[[], None] = lambda: None,
    ) -> None:
        self._connection, self._queue, self._fires = connection, queue, fire
        self._schedule, self._lease = schedule, lease
        self._poll = max(poll, _POLL_INTERVAL) if poll else math.inf
        self._on_due, self._on_paused, self._on_status = on_due, on_paused, on_status
        self._tasks, self._plan_changed, self._checking = Tasks(on_error), Signal(), asyncio.Lock()
        self.status: Status | None = None
        self._read_at = self._checked_at = -math.inf
        self._covered_until = self._covered_while_paused = -math.inf
        self._alarm_at = self._alarm_wall_time = math.inf
        self._times_due = 0
        self._link_is_up = self._has_set_schedule = self._may_be_claimed = self._closing = False

    @property
    def is_paused(self) -> bool:
        return bool(self.status and self.status.paused)

    @property
    def is_due(self) -> bool:
        return bool(self.status and not self.status.due_in(self._schedule))

    def start(self) -> None:
        self._tasks.spawn(self._run())

    def on_event(self, event: WakeEvent) -> None:
        now = monotonic()
        if isinstance(event, LinkUp):
            self._link_is_up = True
            self._read_after(end_of_link_up_cover(now))
            self._read_after(now)
        elif isinstance(event, LinkDown):
            self._link_is_up = False
            self._plan_changed.notify()
        elif event.state_changed:
            self._read_after(now + event.cover)
            self._read_after(now)
        elif event.timer_in is not None:
            self._on_timers_stored(now + event.cover, now + event.timer_in)

    def is_busy(self) -> bool:
        is_pending = self._read_at < math.inf or self._may_be_claimed or self.is_due
        return is_pending or self._checking.locked() or not self._link_is_up

    async def catch_up(self) -> None:
        async with self._checking:
            self._checked_at = began = monotonic()
            self._read_at = self._covered_until if began < self._covered_until else math.inf
            try:
                await self._check(was_due=self._time_to_alarm() <= 0)
            except BaseException:
                self._read_after(began)
                raise
            finally:
                self._plan_changed.notify()

    async def close(self) -> None:
        """A timer that was cut off between its put and its deletion would fire again."""
        self._closing = True
        self._plan_changed.notify()
        await self._tasks.join(_FIRE_TIMEOUT_AT_STOP if self.is_due else 0)
        await self._tasks.cancel()

    def _on_timers_stored(self, covered_until: float, first_due: float) -> None:
        if self.is_paused:
            self._covered_while_paused = max(self._covered_while_paused, covered_until)
        # A read that is under way may move the alarm, and may not see these timers.
        if self._checking.locked() or not (
            self.is_paused or covered_until <= self._alarm_at <= first_due
        ):
            self._read_after(covered_until)

    def _read_after(self, time: float) -> None:
        """Covers that overlap share two reads: at the first end and at the last."""
        self._read_at = min(self._read_at, time)
        self._covered_until = max(self._covered_until, time)
        self._plan_changed.notify()

    async def _run(self) -> None:
        failures = 0
        while await self._wait_for_reason():
            try:
                await self.catch_up()
            except (Unavailable, StorageFull) as error:
                if not failures:
                    name = self._queue.name
                    log.warning("The timers of queue %r will be tried again: %s", name, error)
                failures += 1
                await asyncio.sleep(_AFTER_FAILURE.delay(failures))
            else:
                failures = 0

    async def _wait_for_reason(self) -> bool:
        """Gives False if it is closed first."""
        loop = asyncio.get_running_loop()
        while not self._closing:
            poll_at = self._checked_at + (self._poll if self._link_is_up else _POLL_INTERVAL)
            wait = min(min(self._read_at, poll_at) - monotonic(), self._time_to_alarm())
            if wait <= 0:
                return True
            # A suspended machine stops the loop's timers, and only the wall clock shows that.
            if self._alarm_at < math.inf and getattr(loop, "can_be_suspended", True):
                wait = min(wait, _SUSPEND_CHECK_INTERVAL)
            await self._plan_changed.wait(wait + _TIMER_SLACK if wait < math.inf else None)
        return False

    def _time_to_alarm(self) -> float:
        """Either clock may set it off. If that was too early, the status sets it again."""
        return min(self._alarm_at - monotonic(), self._alarm_wall_time - wall_time())

    async def _check(self, *, was_due: bool) -> None:
        timers = self._connection.timers(self._queue)
        status = self._note(await timers.status())
        if self._schedule and self._must_set_schedule(status):
            with contextlib.suppress(NotAnnounced):  # Its trigger is still being tried.
                await timers.set_schedule(self._schedule)
            self._has_set_schedule = True
            status = self._note(await timers.status())
        was_due |= self.is_due
        if self.is_due and self._fires:
            status = self._note(await timers.fire(self._lease, self._schedule, self._on_due))
        # Another listener's claim looks like a timer that is due within a lease.
        self._may_be_claimed = was_due and not status.paused and status.timer_in <= self._lease
        self._set_alarm(status)

    def _note(self, status: Status) -> Status:
        before, self.status = self.status, status
        if not before or before.paused != status.paused:
            if self._covered_while_paused > self._checked_at:
                self._read_after(self._covered_while_paused)
            self._on_paused(status.paused)
        self._on_status()
        return status

    def _must_set_schedule(self, status: Status) -> bool:
        return not (self._has_set_schedule and status.schedule) or self._replace_in(status) <= 0

    def _replace_in(self, status: Status) -> float:
        """Another version's schedule is left alone until a tick shows that nobody runs it."""
        if status.paused or not self._schedule or status.schedule == self._schedule.fingerprint:
            return math.inf
        return status.tick_in + self._lease

    def _set_alarm(self, status: Status) -> None:
        self._times_due = self._times_due + 1 if self.is_due else 0
        wait = min(status.due_in(self._schedule), self._replace_in(status))
        if self._times_due:
            wait = _WHILE_OTHERS_FIRE.delay(self._times_due)
        elif wait * _MOST_DRIFT > 1:  # Ask the store again shortly before a long wait ends.
            wait *= 1 - _MOST_DRIFT
        self._alarm_at, self._alarm_wall_time = monotonic() + wait, wall_time() + wait
