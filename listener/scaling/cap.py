"""Says how many instances a queue's `Limit` can use.

A limit with `by` sets no cap, since any number of values may have work. Its listeners defer what
must wait, so the agent sees ready items only when slots are lacking.
"""

import math

from listener.description import QueueDescription
from pubsub.connection import Connection
from pubsub.limits import LimitRows, row_key

_SLACK = 0.05
"""A rate that is used in full may still be handed out this late."""


class InstanceCap:
    def __init__(self, description: QueueDescription, connection: Connection) -> None:
        name, limit = description.queue.name, description.options.limit
        self._for_permits, self._has_rate, self._rate_has_room = math.inf, False, False
        if not limit:
            return
        self._records = connection.require_records(f"The limit on queue {name!r}")
        self._rows = LimitRows(self._records, name)
        self._has_rate = bool(limit.rate and not limit.by)
        if limit.concurrency and not limit.by:
            self._for_permits = math.ceil(limit.concurrency / description.options.concurrency)

    async def measure(self) -> None:
        """What a rate needs depends on how long handlers take, so see whether it is used up."""
        if self._has_rate:
            asked_at = await self._records.now()
            usage, _ = await self._rows.read(row_key(None))
            self._rate_has_room = usage.next_start + _SLACK < asked_at

    def most(self, instances: int) -> float:
        if self._has_rate and not self._rate_has_room:
            return min(self._for_permits, max(1, instances))
        return self._for_permits
