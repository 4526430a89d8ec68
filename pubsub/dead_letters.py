"""Dead letters, and the scan of them that listing, redriving and purging share."""

import contextlib
import math
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from pubsub import bare, wire
from pubsub.errors import BlobNotFound, LeaseLost, NewerFormat, Unreadable
from pubsub.headers import NO_HEADERS, Headers
from pubsub.queue import Queue
from pubsub.queue_client import POISON, QueueClient
from pubsub.retrier import TIMEOUT
from pubsub.stores.base import MAX_MESSAGES_PER_READ, MAX_VISIBILITY, Message
from pubsub.stores.rules import check_text
from pubsub.wire import Death, Pack
from triggers._runtime.clock import Duration, monotonic, seconds, wall_time
from triggers._runtime.tasks import all_of

_UNTYPED = Queue("untyped")
_LONG_LEASE = 120
_MOST_KEPT_ON_LONG_LEASES = 2 * MAX_MESSAGES_PER_READ
_SPARE_TIME = 1.5
"""Short leases last this many times as long as the rest of the scan is expected to."""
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
    def sought_ids(self) -> set[str] | None:
        """Its ids, if they are its only condition. A long scan may end once it has met them."""
        return self.ids if self.reason is None and self.died_by == math.inf else None

    def indexes_in(self, pack: Pack) -> list[int]:
        death = _death_of(pack)
        if death.at > self.died_by or (self.reason or "") not in death.reason:
            return []
        return [n for n, id in enumerate(pack.ids) if self.ids is None or id in self.ids]


EVERY_LETTER = Selection(None, None, math.inf)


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
    text = bare.text_of(pack.bodies[0], form)
    try:
        check_text(text)
    except ValueError:  # A lax producer or emulator let in a text that cannot be put again.
        return None
    return text


class _Lease(NamedTuple):
    receipt: str
    ends_by: float


class DeadLetterScan:
    """Visits each dead letter once, and leaves visible those that it is not told to remove.

    Azure shows only the first 32 messages to a peek, so seeing more means leasing them. To put one
    back takes a request. So a scan that keeps many takes leases that end soon after it does.
    """

    def __init__(self, client: QueueClient) -> None:
        self._client = client
        self._leases: dict[str, _Lease] = {}
        self._seen: set[str] = set()
        self._started, self._has_misjudged = monotonic(), False

    async def pages(
        self, limit: int | None = None, ids: Collection[str] | None = None
    ) -> AsyncIterator[list[Message]]:
        """With `ids`, a scan of many letters ends once it has met each of those."""
        # Stop at the first count: a redriven item that fails again joins the end.
        count = await self._client.count(POISON)
        wanted = count if limit is None else min(count, limit)
        unmet = set(ids) if ids is not None and count > _MESSAGES_AT_ONCE else None
        size = _MESSAGES_AT_ONCE if unmet is None else MAX_MESSAGES_PER_READ
        while (left := wanted - len(self._seen)) > 0 and unmet != set():
            most = size if self._has_misjudged else min(size, left)
            sizes = [min(n, MAX_MESSAGES_PER_READ) for n in range(most, 0, -MAX_MESSAGES_PER_READ)]
            seconds = self._lease_seconds(left)
            reads = await all_of([self._lease(one, seconds) for one in sizes])
            messages = {message.id: message for read in reads for message in read}
            if not messages:
                return
            unseen = [one for one in messages.values() if one.id not in self._seen]
            self._has_misjudged |= len(unseen) < len(messages)
            self._seen.update(one.id for one in unseen[:left])
            if unmet:
                unmet.difference_update(*(read_leniently(one).ids for one in unseen))
            yield unseen[:left]
            size = min(2 * size, _MESSAGES_AT_ONCE)

    async def hold(self, message: Message) -> bool:
        """Make sure of time in which to replace and remove it. False if another scan has it now."""
        receipt, ends_by = self._leases[message.id]
        if ends_by - monotonic() < _LONG_LEASE / 2:
            try:
                receipt = await self._client.update(POISON, message.id, receipt, _LONG_LEASE)
            except LeaseLost:
                return False
            self._note_lease(message.id, receipt, _LONG_LEASE)
        return True

    async def remove(self, message: Message) -> None:
        await self._client.delete(POISON, message.id, self._leases.pop(message.id).receipt)

    async def __aenter__(self) -> "DeadLetterScan":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        """The longest leases are ended first, and the others run out meanwhile."""
        kept = sorted(self._leases.items(), key=lambda item: item[1].ends_by, reverse=True)
        for first in range(0, len(kept), _PUT_BACK_AT_ONCE):
            now, some = monotonic(), kept[first : first + _PUT_BACK_AT_ONCE]
            await all_of([self._put_back(id, one.receipt) for id, one in some if one.ends_by > now])

    def _lease_seconds(self, left: int) -> int:
        age = monotonic() - self._started
        if self._has_misjudged or len(self._leases) <= _MOST_KEPT_ON_LONG_LEASES:
            # These grow with the scan's age. With fixed ones, a long scan would come to read
            # nothing but the letters whose leases had run out.
            return min(_LONG_LEASE + round(4 * age), MAX_VISIBILITY)
        return min(math.ceil(_SPARE_TIME * left * age / len(self._seen)) + 1, MAX_VISIBILITY)

    async def _lease(self, limit: int, seconds: int) -> list[Message]:
        messages = await self._client.lease(POISON, limit, seconds, TIMEOUT)
        for message in messages:
            self._note_lease(message.id, message.receipt, seconds)
        return messages

    def _note_lease(self, message_id: str, receipt: str, seconds: int) -> None:
        # Storage keeps time in whole seconds, so a lease may last one more.
        self._leases[message_id] = _Lease(receipt, monotonic() + seconds + 1)

    async def _put_back(self, message_id: str, receipt: str) -> None:
        with contextlib.suppress(LeaseLost):
            await self._client.update(POISON, message_id, receipt, 0)
