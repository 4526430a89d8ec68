"""A queue's `Limit`, and the rows in which all processes record their use of it.

There is one row for the queue, or for each value of `by` that is in use. Every write is conditional
on the row's version. See docs/wire-format.md for the rows.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError

from pubsub.errors import Conflict
from pubsub.records import RecordClient, key_part
from pubsub.stores.base import ABSENT, MAX_WRITES_PER_COMMIT, Row, Write
from triggers._runtime.clock import Duration, seconds

_MOST_STARTS_A_SECOND = 1_000_000
_LONGEST_INTERVAL = 366 * 24 * 3600
_MOST_PERMITS = 1_000_000
_BOOKING_KEPT_FOR = 30.0
"""Once a rate has gone unused for this long, the items that were deferred for it are not coming."""
_ROWS_PER_SWEEP = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class Limit:
    """At most `rate` calls in `per` seconds, and `concurrency` at once, across all processes.

    With `by`, a function from an item to a text, each of its values has such a limit of its own.
    """

    rate: float | None = None
    per: Duration = 1
    concurrency: int | None = None
    by: Callable[[Any], str] | None = None

    def __post_init__(self) -> None:
        if self.rate is not None:
            self._check_rate()
        elif self.concurrency is None:
            raise ValueError("a Limit needs a rate, a concurrency or both")
        elif self.per != 1:
            raise ValueError("per is the period of a rate: give rate too, or leave per out")
        permits = self.concurrency
        if not (permits is None or (type(permits) is int and 1 <= permits <= _MOST_PERMITS)):
            raise ValueError(
                f"concurrency must be a whole number, from 1 to {_MOST_PERMITS:,}, not {permits!r}"
            )
        if not (self.by is None or callable(self.by)) or inspect.iscoroutinefunction(self.by):
            raise TypeError(f"by must be a plain function from an item to a str, not {self.by!r}")

    @property
    def period(self) -> float:
        """`per`, in seconds."""
        return seconds(self.per, "per", least=0.001)

    @property
    def interval(self) -> float:
        """Seconds from one start to the next, or 0 without a rate."""
        return self.period / self.rate if self.rate else 0

    def _check_rate(self) -> None:
        if isinstance(self.rate, bool) or not isinstance(self.rate, int | float):
            raise TypeError(f"rate must be a number, as in rate=10, per=60, not {self.rate!r}")
        if not 1 / _LONGEST_INTERVAL <= self.rate / self.period <= _MOST_STARTS_A_SECOND:
            raise ValueError(
                f"rate must be from one a year to {_MOST_STARTS_A_SECOND:,} a second, "
                f"not {self.rate:g} in {self.period:g} s"
            )


class Claim(NamedTuple):
    """One listener's permits, and its place in the line for more. It is void after `until`."""

    owner: str
    held: int
    wanted: int
    until: float


@dataclass(frozen=True, slots=True)
class Usage:
    """What a row holds. Times are the store's. A missing row means the same as `Usage()`."""

    __pydantic_config__ = ConfigDict(allow_inf_nan=False)

    next_start: float = 0
    """The first start time that has not been handed out."""
    interval: float = 0
    """That of the limit which handed out the last ones."""
    booked_until: float = 0
    """Items have been deferred to come back at the limit's rate until then."""
    busy_since: float = 0
    """Every start time since then has been handed out. The agent reads it."""
    claims: tuple[Claim, ...] = ()

    @property
    def rate_expires_at(self) -> float:
        return self.next_start + _BOOKING_KEPT_FOR * (self.booked_until > self.next_start)

    @property
    def expires_at(self) -> float:
        """From then on the row says nothing, and may be deleted."""
        return max([self.rate_expires_at, *(claim.until for claim in self.claims)])


_usage_json = TypeAdapter(Usage)


def row_key(value: str | None) -> str:
    """`value` is what `by` gave, or None for a limit on the whole queue."""
    return "queue" if value is None else f"value:{key_part(value)}"


class LimitRows:
    """One queue's rows. Calls raise what storage raises."""

    def __init__(self, records: RecordClient, queue_name: str) -> None:
        self._records, self._partition = records, f"limits:{queue_name}"
        self._sweep_from = ""

    async def read(self, key: str) -> tuple[Usage, str]:
        """Also gives the row's version, which is `ABSENT` if there is none."""
        row = await self._records.get(self._partition, key)
        return (_usage_in(row), row.version) if row else (Usage(), ABSENT)

    async def write(self, key: str, usage: Usage, version: str) -> str:
        """Replace that version, and give the new one. Raises `Conflict`."""
        data = None if usage == Usage() else _usage_json.dump_json(usage)
        if data is None and version == ABSENT:
            return ABSENT
        [version] = await self._records.commit(self._partition, [Write(key, data, version)])
        return version or ABSENT

    async def versions(self, keys: Collection[str]) -> dict[str, str]:
        """The version of each of these rows, from one scan."""
        rows = await self._records.scan(
            self._partition, start=min(keys), end=max(keys) + " ", with_data=False
        )
        found = {row.key: row.version for row in rows}
        return {key: found.get(key, ABSENT) for key in keys}

    async def sweep(self) -> None:
        """Delete the expired rows of the next page, and go on while most rows are expired."""
        while True:
            rows = await self._records.scan(
                self._partition, start=self._sweep_from, limit=_ROWS_PER_SWEEP
            )
            self._sweep_from = rows[-1].key + " " if len(rows) == _ROWS_PER_SWEEP else ""
            now = await self._records.now()
            expired = [
                Write(row.key, None, row.version)
                for row in rows
                if _usage_in(row).expires_at <= now
            ]
            for first in range(0, len(expired), MAX_WRITES_PER_COMMIT):
                with contextlib.suppress(Conflict):  # One is in use again. A later sweep will do.
                    writes = expired[first : first + MAX_WRITES_PER_COMMIT]
                    await self._records.commit(self._partition, writes)
            if not self._sweep_from or len(expired) < len(rows) / 2:
                return

    async def forget_deferred(self) -> None:
        """After a purge, new items must not be deferred to behind those that are gone."""
        async for rows in self._records.pages(self._partition):
            for row in rows:
                usage, version = _usage_in(row), row.version
                while usage.booked_until:
                    try:
                        await self.write(row.key, replace(usage, booked_until=0), version)
                        break
                    except Conflict:
                        usage, version = await self.read(row.key)


def _usage_in(row: Row) -> Usage:
    try:
        return _usage_json.validate_json(row.data)
    except ValidationError:  # It is overwritten, so that it cannot stop the queue for ever.
        return Usage()
