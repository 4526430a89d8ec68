"""Dead letters, and the scan of them that listing, redriving and purging share."""

import contextlib
import math
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from pubsub import wire
from pubsub.errors import BlobNotFound, LeaseLost, NewerFormat, Unreadable
from pubsub.headers import NO_HEADERS, Headers
from pubsub.queue import Queue
from pubsub.queue_client import POISON, TIMEOUT, QueueClient
from pubsub.stores.base import MAX_MESSAGES_PER_READ, MAX_VISIBILITY, Message
from pubsub.stores.rules import check_text
from pubsub.wire import Death, Pack
from triggers._runtime.clock import Duration, monotonic, seconds, wall_time
from triggers._runtime.tasks import all_of

_UNTYPED = Queue("untyped")
_SHORTEST_LEASE = 120
_MESSAGES_AT_ONCE = 8 * MAX_MESSAGES_PER_READ
_PUT_BACK_AT_ONCE = 64  # With more, slow storage answers the last of them too late.
# The first release did not note a bare message's form. These reasons show that it kept the text.
_KEPT_VERBATIM = ("the message is neither a wakeq message", "the format 'wakeq:", "the pack")


class FailedAttempt(NamedTuple):
    at: datetime
    reason: str


@dataclass(frozen=True)
class DeadLetter:
    """An item that could not be handled."""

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
    traceback: str = field(default="", repr=False, compare=False)
    """Of its last attempt, cut to its last lines. Empty if no handler raised."""
    host: str = field(default="", compare=False)
    pid: int = field(default=0, compare=False)
    history: tuple[FailedAttempt, ...] = field(default=(), repr=False, compare=False)
    """Its latest attempts, up to five, ending with the last."""

    @property
    def item(self) -> Any:
        """The body as the queue's type. Raises `ValueError` if it is not of that type."""
        if self.blob and not self.body:
            raise ValueError(
                f"the item is in a blob: load it with dead_letters(queue, [{self.id!r}])"
            )
        return vars(self).get("_queue", _UNTYPED).codec.decode(self.body)

    def __getstate__(self) -> dict[str, Any]:
        # A queue's type and functions may not survive pickling.
        return {name: value for name, value in vars(self).items() if name != "_queue"}


@dataclass(frozen=True, slots=True)
class Selection:
    """The dead letters that meet every condition that is given."""

    ids: set[str] | None
    reason: str | None
    died_by: float

    @classmethod
    def checked(
        cls, ids: Collection[str] | None, reason: str | None, older_than: Duration | None
    ) -> Self:
        if reason is not None and not (isinstance(reason, str) and reason):
            raise ValueError(f"reason must be text to look for in each reason, not {reason!r}")
        age = -math.inf if older_than is None else seconds(older_than, "older_than")
        wanted = {ids} if isinstance(ids, str) else None if ids is None else set(ids)
        return cls(wanted, reason, wall_time() - age)

    @property
    def takes_all(self) -> bool:
        return self.ids is None and self.reason is None and self.died_by == math.inf

    def indexes_in(self, pack: Pack) -> list[int]:
        death = _death_of(pack)
        if death.at > self.died_by or (self.reason or "") not in death.reason:
            return []
        return [n for n, id in enumerate(pack.ids) if self.ids is None or id in self.ids]


def read_leniently(message: Message, queue: Queue[Any] | None = None) -> Pack:
    """The message's pack or, if it cannot be read, its whole text as one item."""
    try:
        return wire.decode(message, queue)
    except (Unreadable, NewerFormat):
        return wire.verbatim(message)


def letters_in(queue: Queue[Any], pack: Pack) -> list[DeadLetter]:
    death, letters = _death_of(pack), []
    enqueued, died = (datetime.fromtimestamp(at, UTC) for at in (pack.enqueued, death.at))
    for index, (id, body, headers) in enumerate(pack.items()):
        failures = [*(pack.history[index] if pack.history else ()), (death.at, death.reason)]
        history = tuple(FailedAttempt(datetime.fromtimestamp(at, UTC), why) for at, why in failures)
        letter = DeadLetter(
            *(queue.name, id, death.reason, pack.attempts, enqueued, died, body, pack.blob),
            *(headers, death.traceback, death.host, death.pid, history),
        )
        vars(letter)["_queue"] = queue  # Not a field, so that a letter stays plain data.
        letters.append(letter)
    return letters


def _death_of(pack: Pack) -> Death:
    return pack.death or Death("put here by another consumer", pack.enqueued)


async def load_blob(client: QueueClient, pack: Pack) -> None:
    if pack.blob:
        with contextlib.suppress(BlobNotFound):
            pack.bodies = [await client.get_blob(pack.blob)]


async def original_text(client: QueueClient, pack: Pack) -> str | None:
    """The text of the bare or unreadable message that a dead letter was, if that is known."""
    form = pack.bare
    if (
        not form
        and pack.death
        and not pack.attempts
        and pack.death.reason.startswith(_KEPT_VERBATIM)
    ):
        form = "text"
    if not form:
        return None
    await load_blob(client, pack)
    if not pack.bodies:
        return None
    text = wire.bare_text(pack.bodies[0], form)
    try:
        check_text(text)
    except ValueError:  # A lax producer or emulator let in a text that cannot be put again.
        return None
    return text


class DeadLetterScan:
    """Visits each dead letter once, and puts back those that it is not told to remove.

    Azure shows only the first 32 messages to a peek, so seeing more means leasing them.
    """

    def __init__(self, client: QueueClient) -> None:
        self._client = client
        self._receipts: dict[str, str] = {}
        self._seen: set[str] = set()
        self._started = monotonic()

    async def pages(self, limit: int | None = None) -> AsyncIterator[list[Message]]:
        # Stop at the first count: a redriven item that fails again joins the end.
        count = await self._client.count(POISON)
        wanted = count if limit is None else min(count, limit)
        while (left := min(wanted - len(self._seen), _MESSAGES_AT_ONCE)) > 0:
            sizes = [min(n, MAX_MESSAGES_PER_READ) for n in range(left, 0, -MAX_MESSAGES_PER_READ)]
            reads = await all_of([self._lease(size) for size in sizes])
            messages = {message.id: message for read in reads for message in read}
            if not messages:
                return
            unseen = [message for message in messages.values() if message.id not in self._seen]
            self._seen.update(messages)
            yield unseen

    async def _lease(self, limit: int) -> list[Message]:
        # Leases grow with the scan's age. With fixed ones, a long scan would come to read nothing
        # but the letters whose leases had run out.
        age = monotonic() - self._started
        lease = min(_SHORTEST_LEASE + round(4 * age), MAX_VISIBILITY)
        messages = await self._client.lease(POISON, limit, lease, TIMEOUT)
        self._receipts.update((message.id, message.receipt) for message in messages)
        return messages

    async def remove(self, message: Message) -> None:
        await self._client.delete(POISON, message.id, self._receipts.pop(message.id))

    async def __aenter__(self) -> "DeadLetterScan":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        kept = list(self._receipts.items())
        for first in range(0, len(kept), _PUT_BACK_AT_ONCE):
            leases = kept[first : first + _PUT_BACK_AT_ONCE]
            await all_of([self._put_back(*lease) for lease in leases])

    async def _put_back(self, message_id: str, receipt: str) -> None:
        with contextlib.suppress(LeaseLost):
            await self._client.update(POISON, message_id, receipt, 0)
