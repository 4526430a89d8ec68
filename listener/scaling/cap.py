"""Says how many instances a queue's `Limit` can use.

A limit with `by` sets no cap, since any number of values may have work. Its listeners defer what
must wait, so the agent sees ready items only when slots are lacking.
"""

import math

from listener.description import QueueDescription
from pubsub.connection import Connection
from pubsub.limits import LimitRows, row_key
from triggers._runtime.clock import monotonic

_RECENT = 2.0
_TIME_TO_START = 60.0
"""For this long, a rate that nobody has used yet means that the first instance is starting."""


class InstanceCap:
    def __init__(self, description: QueueDescription, connection: Connection) -> None:
        name, limit = description.queue.name, description.options.limit
        self._for_permits, self._has_rate, self._rate_has_room = math.inf, False, False
        self._busy_since, self._started_by = 0.0, math.inf
        if not limit:
            return
        self._records = connection.require_records(f"The limit on queue {name!r}")
        self._rows = LimitRows(self._records, name)
        self._has_rate = bool(limit.rate and not limit.by)
        if limit.concurrency and not limit.by:
            self._for_permits = math.ceil(limit.concurrency / description.options.concurrency)

    async def measure(self) -> None:
        """What a rate needs depends on how long handlers take, so see whether it is used up."""
        if not self._has_rate:
            return
        asked_at = await self._records.now()
        usage, _ = await self._rows.read(row_key(None))
        is_in_use, has_started = usage.next_start >= asked_at, monotonic() >= self._started_by
        self._rate_has_room = has_started and not (
            is_in_use and usage.busy_since == self._busy_since
        )
        self._busy_since = usage.busy_since
        wait = 0 if usage.next_start > asked_at - _RECENT else _TIME_TO_START
        self._started_by = min(self._started_by, monotonic() + wait)

    def most(self, instances: int) -> float:
        if not instances:
            self._started_by, self._rate_has_room = math.inf, False
        if self._has_rate and not self._rate_has_room:
            return min(self._for_permits, max(1, instances))
        return self._for_permits
