"""The agent's alarm: says when a queue's timers or schedule need a worker, and writes nothing."""

from collections.abc import Callable
from dataclasses import replace

from listener.description import QueueDescription
from listener.timers import Alarm
from pubsub.connection import Connection
from pubsub.timers import Status
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import OnError

log = get_logger("wakeq.scaling")


class ReadOnlyAlarm(Alarm):
    """Only workers store a schedule, so one that they have yet to store is due at once."""

    def __init__(
        self,
        connection: Connection,
        description: QueueDescription,
        on_error: OnError,
        on_paused: Callable[[bool], None],
        on_status: Callable[[], None],
    ) -> None:
        super().__init__(
            connection,
            description.queue,
            on_error,
            fire=False,
            schedule=description.cron.schedule if description.cron else None,
            lease=description.options.lease,
            poll=description.options.poll,
            on_paused=on_paused,
            on_status=on_status,
        )
        self._has_seen_schedule = False

    def _must_set_schedule(self, status: Status) -> bool:
        return False

    def _note(self, status: Status) -> Status:
        if self._schedule:
            declared = self._schedule.fingerprint
            self._has_seen_schedule |= status.schedule == declared
            # One that replaces the declared schedule is from newer workers, so wake for its ticks.
            is_stored = status.schedule is not None and self._has_seen_schedule
            if not (is_stored or status.paused or self.is_due):
                log.info("The schedule %r needs a worker to store it", self._queue.name)
            status = replace(status, schedule=declared, tick_in=status.tick_in if is_stored else 0)
        return super()._note(status)
