"""Dead letters, and the scan of them that listing, redriving and purging share."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from pubsub import wire
from pubsub.errors import BlobNotFound, LeaseLost, NewerFormat, Unreadable
from pubsub.headers import NO_HEADERS, Headers
from pubsub.queue_client import POISON, TIMEOUT, QueueClient
from pubsub.stores.base import MAX_MESSAGES_PER_READ, Message
from pubsub.wire import Death, Pack
from triggers._runtime.tasks import all_of

_SCAN_LEASE = 120


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """An item that could not be handled. `queue.codec.decode(body)` gives the item."""

    queue: str
    id: str
    reason: str
    attempts: int
    enqueued_at: datetime
    died_at: datetime
    body: bytes = field(repr=False)
    """The original bytes. Empty if they are in a blob that has not been loaded."""
    blob: str | None = None
    headers: Headers = field(default=NO_HEADERS, repr=False)


def read_leniently(message: Message) -> Pack:
    """The message's pack or, if it cannot be read, its whole text as one item."""
    try:
        return wire.decode(message)
    except (Unreadable, NewerFormat):
        return wire.verbatim(message)


def letters_in(queue: str, pack: Pack) -> list[DeadLetter]:
    death = pack.death or Death("put here by another consumer", pack.enqueued)
    enqueued, died = (datetime.fromtimestamp(at, UTC) for at in (pack.enqueued, death.at))
    return [
        DeadLetter(queue, id, death.reason, pack.attempts, enqueued, died, body, pack.blob, headers)
        for id, body, headers in pack.items()
    ]


async def load_blob(client: QueueClient, pack: Pack) -> None:
    if pack.blob:
        with contextlib.suppress(BlobNotFound):
            pack.bodies = [await client.get_blob(pack.blob)]


class DeadLetterScan:
    """Visits each dead letter once, and puts back those that it is not told to remove.

    Azure shows only the first 32 messages to a peek, so seeing more means leasing them.
    """

    def __init__(self, client: QueueClient) -> None:
        self._stored = client
        self._receipts: dict[str, str] = {}

    async def pages(self) -> AsyncIterator[list[Message]]:
        # Stop at the first count: a redriven item that fails again joins the end.
        left = await self._stored.count(POISON)
        while left > 0:
            limit = min(left, MAX_MESSAGES_PER_READ)
            page = await self._stored.lease(POISON, limit, _SCAN_LEASE, TIMEOUT)
            if not page:
                return
            unseen = [message for message in page if message.id not in self._receipts]
            self._receipts.update((message.id, message.receipt) for message in page)
            left -= len(unseen)
            yield unseen

    async def remove(self, message: Message) -> None:
        await self._stored.delete(POISON, message.id, self._receipts.pop(message.id))

    async def __aenter__(self) -> "DeadLetterScan":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        kept = list(self._receipts.items())
        for first in range(0, len(kept), 64):
            await all_of([self._put_back(*lease) for lease in kept[first : first + 64]])

    async def _put_back(self, message_id: str, receipt: str) -> None:
        with contextlib.suppress(LeaseLost):
            await self._stored.update(POISON, message_id, receipt, 0)
