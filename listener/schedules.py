"""Turns a cron expression and a time zone into the times of a schedule's ticks."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, AwareDatetime

from pubsub.queue import Queue
from pubsub.timers import Schedule


@dataclass(frozen=True, slots=True)
class Cron:
    """Raises `ValueError` for an expression or a zone that gives no ticks."""

    expression: str
    tz: str
    zone: tzinfo = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name, value in (("cron expression", self.expression), ("time zone", self.tz)):
            if not isinstance(value, str):
                raise TypeError(f"a {name} must be a str, not {value!r}")
        object.__setattr__(self, "zone", _zone(self.tz))
        try:
            self.next_after(datetime.now(UTC).timestamp())
        except CronSimError as error:
            raise ValueError(
                f"{self.expression!r} is no cron expression: {str(error).lower()}. Give minute, "
                "hour, day of month, month and day of week, with seconds first if you need them"
            ) from None

    @property
    def schedule(self) -> Schedule:
        """What `Alarm` and `pubsub.timers.Timers` take."""
        return Schedule(" ".join([*self.expression.split(), self.tz]), self.next_after)

    def next_after(self, time: float) -> float:
        """The first tick that is later than `time`. Both are seconds since the epoch."""
        start = datetime.fromtimestamp(time - 60, self.zone)
        seconds = sorted(CronSim(self.expression, start).seconds)
        # cronsim follows Debian's rules for a change of the clocks only if it is given no seconds.
        for minute in CronSim(" ".join(self.expression.split()[-5:]), start):
            for second in seconds:
                if (tick := minute.timestamp() + second) > time:
                    return tick
        raise CronSimError("no date matches it")

    def queue(self, name: str) -> Queue[datetime]:
        """The queue whose items are the ticks, which it gives in the schedule's zone."""
        in_zone = AfterValidator(lambda tick: tick.astimezone(self.zone))
        return Queue(name, Annotated[AwareDatetime, in_zone])


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"{name!r} is no time zone that this machine knows. Give a name such as "
            "'Europe/Berlin'. If it is one, install the tzdata package"
        ) from None
