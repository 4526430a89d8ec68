"""Stores a queue's timers, its schedule and its paused flag, and fires what is due.

All three are rows of one partition, ordered so that one short scan gives their `Status`. Get a
queue's `Timers` from `Connection.timers`. Timers are added by `Connection.sender` and
`Connection.put_back`. See docs/wire-format.md for the rows.

To fire a timer:
1. Claim it, by moving its row one lease ahead. If the claimer dies, the timer is simply due again.
2. Put its message in the queue, and wait for a trigger to cover that.
3. Delete the row.

A long message has a row of its own beside the timer's, so that a claim moves few bytes, and only
the claimer that wins reads it.
"""

import asyncio
import contextlib
import math
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson

from pubsub.batching import Batcher
from pubsub.cover import Stored
from pubsub.errors import Conflict, NotAnnounced
from pubsub.packing import EncodedPack, fit, new_id
from pubsub.queue_client import POISON, QueueClient
from pubsub.records import RecordClient
from pubsub.retrier import TIMEOUT
from pubsub.sender import Due, InQueue, Sender, Unreported
from pubsub.stores import rules
from pubsub.stores.base import ABSENT, MAX_COMMIT_BYTES, MAX_WRITES_PER_COMMIT, Row, Write
from pubsub.wire import MAX_PACK_ITEMS, Death, Pack
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic
from triggers._runtime.tasks import all_of

LONGEST_WAIT_IN_QUEUE = 60
"""In seconds. Any longer wait becomes a timer."""

# These are in the order of their keys. The status scan starts at the flag.
_MESSAGE, _PAUSED, _SCHEDULE, _TIMER = "message:", "paused", "schedule", "timer:"

_TIMER_KEY = re.compile(
    r"timer:(?P<due>\d{15}):(?P<id>[\w-]{1,64}):(?P<items>\d{1,4}):(?P<form>short|long)(:\w+)?"
)
_MAX_BYTES_IN_TIMER_ROW = 1024
_TIMERS_PER_CLAIM = 32
_LATEST = datetime(9999, 12, 31, tzinfo=UTC).timestamp()
_AFTER_LOST_CLAIM = Backoff(0.05, 1)


@dataclass(frozen=True, slots=True)
class Schedule:
    """A schedule as the code declares it."""

    fingerprint: str
    """Changes when the times do. People see it, so use "0 2 * * * Europe/Berlin" or the like."""
    next_after: Callable[[float], float]
    """The first tick that is later than a time. Both are seconds since the epoch."""


@dataclass(frozen=True, slots=True)
class Status:
    """What one scan saw. Its waits count from when it was returned, and are negative if overdue."""

    paused: bool = False
    """Nothing fires while the queue is paused, whatever is due."""
    timer_in: float = math.inf
    tick_in: float = math.inf
    schedule: str | None = None
    """The stored schedule's fingerprint."""

    def due_in(self, schedule: Schedule | None) -> float:
        """Seconds until `fire` has work to do for a caller with this schedule. It may be `inf`."""
        if self.paused:
            return math.inf
        is_ours = schedule is not None and schedule.fingerprint == self.schedule
        return max(0, min(self.timer_in, self.tick_in if is_ours else math.inf))


class StoredSchedule(NamedTuple):
    fingerprint: str
    due: float
    version: str = ABSENT

    @classmethod
    def read(cls, row: Row) -> "StoredSchedule":
        fields = orjson.loads(row.data)
        return cls(fields["fingerprint"], fields["due"], row.version)

    def write(self) -> Write:
        data = orjson.dumps({"fingerprint": self.fingerprint, "due": self.due})
        return Write(_SCHEDULE, data, self.version)


class Timer(NamedTuple):
    """A timer's row. One with no items holds no message, and only has a trigger sent."""

    row: Row
    due: float
    id: str
    items: int
    form: str
    """It is `short` if this row holds the message, `long` if another does, or else `invalid`."""

    @classmethod
    def new(
        cls, due: float, id: str, items: int, data: bytes, form: str = "short", claim: str = ""
    ) -> "Timer":
        key = f"{_TIMER}{math.ceil(min(due, _LATEST) * 1000):015}:{id}:{items}:{form}"
        return cls(Row(f"{key}:{claim}" if claim else key, data, ""), due, id, items, form)

    @classmethod
    def read(cls, row: Row) -> "Timer":
        """A row with an invalid key is due now, and becomes a dead letter."""
        if not (key := _TIMER_KEY.fullmatch(row.key)):
            return cls(row, 0, new_id(), 1, "invalid")
        items = min(int(key["items"]) or int(bool(row.data)), MAX_PACK_ITEMS)
        return cls(row, min(int(key["due"]) / 1000, _LATEST), key["id"], items, key["form"])

    def claimed_until(self, time: float) -> "Timer":
        return Timer.new(time, self.id, self.items, self.row.data, self.form, claim=new_id())

    def write(self) -> Write:
        return Write(self.row.key, self.row.data)

    def deletes(self) -> list[Write]:
        keys = [self.row.key, _MESSAGE + self.id] if self.form == "long" else [self.row.key]
        return [Write(key, None) for key in keys]


class _Head(NamedTuple):
    """The first rows of a partition."""

    now: float
    paused: bool
    schedule: StoredSchedule | None
    timers: list[Timer]

    def status(self) -> Status:
        return Status(
            self.paused,
            min((timer.due for timer in self.timers), default=math.inf) - self.now,
            self.schedule.due - self.now if self.schedule else math.inf,
            self.schedule.fingerprint if self.schedule else None,
        )


class Timers:
    """It keeps no state, so get one when you need it. Calls raise what storage raises.

    A listener keeps one alarm for each queue. It reads `status` at its start, when a trigger says
    `state_changed`, and once the cover of a link-up or of a trigger with `timer_in` has ended. It
    sets the alarm to `status.due_in(schedule)`, and then calls `fire`, which gives the next status.
    """

    def __init__(
        self, records: RecordClient, client: QueueClient, sender: Sender, changes: Sender
    ) -> None:
        self._records, self._client, self._sender, self._changes = records, client, sender, changes
        self._queue, self._partition = client.queue, _partition(client)

    async def status(self, timeout: float = TIMEOUT) -> Status:
        """One request, whatever the number of timers."""
        return (await self._head(1, timeout)).status()

    # Firing

    async def fire(
        self,
        lease: float,
        schedule: Schedule | None = None,
        on_put: Callable[[], None] | None = None,
    ) -> Status:
        """Put all that is due in the queue, and give the status that follows.

        The stored schedule ticks only if it has the fingerprint of `schedule`. Messages get an
        ordinary trigger, and `on_put` is called after each batch of them, for a caller with no bus.
        It is safe to cancel: what was claimed is due again after `lease`.
        """
        lost_claims = 0
        while True:
            head = await self._head(_TIMERS_PER_CLAIM)
            if (status := head.status()).due_in(schedule) > 0:
                return status
            try:
                claimed = await self._claim(head, lease, schedule)
            except Conflict:
                # A rival is at work. Racing it for every batch would only waste requests.
                lost_claims += 1
                await asyncio.sleep(_AFTER_LOST_CLAIM.delay(lost_claims))
                continue
            puts = await all_of([self._put_message(timer) for timer in claimed])
            if on_put:
                on_put()
            await self._delete_once_covered(claimed, [put for put in puts if put], lease)

    async def _claim(self, head: _Head, lease: float, schedule: Schedule | None) -> list[Timer]:
        due = [timer for timer in head.timers if timer.due <= head.now]
        while sum(len(timer.row.data) for timer in due) > MAX_COMMIT_BYTES // 2:
            due.pop()  # Only another writer's rows can be this large.
        writes = [Write(timer.row.key, None, timer.row.version) for timer in due]
        stored = head.schedule
        is_ours = stored and schedule and stored.fingerprint == schedule.fingerprint
        if stored and schedule and is_ours and stored.due <= head.now:
            # The next tick is counted from now, so ticks that were missed become this one.
            writes.append(stored._replace(due=schedule.next_after(head.now)).write())
            due.append(self._tick(stored.due))
        claimed = [timer.claimed_until(head.now + lease) for timer in due]
        writes += [timer.write() for timer in claimed]
        await self._records.commit(self._partition, writes, proof=writes[-1])
        return claimed

    def _tick(self, due: float) -> Timer:
        time = datetime.fromtimestamp(due, UTC).isoformat().replace("+00:00", "Z")
        pack = Pack([f"{self._queue.name}@{time}"], due, [orjson.dumps(time)])
        [(_, text)] = fit(pack, self._queue.format)
        assert text is not None
        return Timer.new(due, new_id(), 1, text.encode())

    async def _put_message(self, timer: Timer) -> Stored | None:
        if not timer.items:
            return self._sender.force_trigger(0)
        if (data := await self.message_of(timer)) is None:
            return None
        try:
            if timer.form == "invalid":
                raise ValueError("its key is not timer:<due>:<id>:<items>:<form>")
            rules.check_text(text := data.decode())
        except ValueError as error:
            now = await self._records.now()
            death = Death(f"the timer is invalid: {error}", now)
            await self._client.put_pack(POISON, Pack([timer.id], now, [data], death=death))
            return None
        # The sender only counts the pack's items, so the text need not be decoded.
        stored, _ = await self._sender.put(EncodedPack(Pack([timer.id] * timer.items, 0), text))
        return stored

    async def _delete_once_covered(
        self, timers: list[Timer], puts: list[Stored], lease: float
    ) -> None:
        writes = _deletes(timers)
        try:
            if puts:
                await self._sender.wait_until_covered(max(puts))
        except NotAnnounced:
            # Keeping the timers would repeat their items once a lease for as long as the bus is
            # down. Only the trigger is still owed, so a timer with no items takes their place.
            writes.append(Timer.new(await self._records.now() + lease, new_id(), 0, b"").write())
        await self._records.commit(self._partition, writes)

    # Schedules and pausing. Each change is announced, and raises `NotAnnounced` if it is stored but
    # no trigger got through. The trigger is still tried after that.

    async def set_schedule(self, schedule: Schedule) -> None:
        """Store the schedule, unless it is stored already. A different one is replaced.

        Call it at a listener's start, and again whenever the status shows no schedule at all.
        Never call it because the status shows a different one: in a rolling deploy, old and new
        listeners would take turns to replace it.
        """
        while True:
            head = await self._head(0)
            if head.schedule and head.schedule.fingerprint == schedule.fingerprint:
                break
            version = head.schedule.version if head.schedule else ABSENT
            new = StoredSchedule(schedule.fingerprint, schedule.next_after(head.now), version)
            with contextlib.suppress(Conflict):
                await self._records.commit(self._partition, [new.write()])
                break
        await self._announce()  # Always, since an earlier caller may have died before it did.

    async def schedule(self) -> StoredSchedule | None:
        return (await self._head(0)).schedule

    async def set_paused(self, paused: bool) -> None:
        write = Write(_PAUSED, b"" if paused else None)
        await self._records.commit(
            self._partition, [write], on_unconfirmed=self._changes.cover_unconfirmed
        )
        await self._announce()

    async def _announce(self) -> None:
        await self._changes.wait_until_covered(self._changes.force_trigger(0))

    # Looking and clearing

    async def pages(self, size: int, *, with_data: bool = True) -> AsyncIterator[list[Timer]]:
        """Every timer, earliest first."""
        async for rows in self._records.pages(
            self._partition, _TIMER, size=size, with_data=with_data
        ):
            yield [Timer.read(row) for row in rows]

    async def message_of(self, timer: Timer) -> bytes | None:
        """None if the timer has been fired or purged since it was read."""
        if timer.form != "long":
            return timer.row.data
        row = await self._records.get(self._partition, _MESSAGE + timer.id)
        return row.data if row else None

    async def remove(self, due: float, id: str) -> None:
        """Delete the timer of one small item, unless it has been claimed."""
        await self._records.commit(self._partition, Timer.new(due, id, 1, b"").deletes())

    async def purge(self) -> int:
        """Delete every timer. Returns how many messages they held."""
        messages = 0
        async for timers in self.pages(MAX_WRITES_PER_COMMIT // 2, with_data=False):
            await self._records.commit(self._partition, _deletes(timers))
            messages += sum(1 for timer in timers if timer.items)
        return messages

    async def _head(self, timers: int, timeout: float = TIMEOUT) -> _Head:
        rows = await self._records.scan(
            self._partition, start=_PAUSED, end="timer;", limit=2 + timers, timeout=timeout
        )
        by_key = {row.key: row for row in rows}
        return _Head(
            await self._records.now(),
            _PAUSED in by_key,
            StoredSchedule.read(by_key[_SCHEDULE]) if _SCHEDULE in by_key else None,
            [Timer.read(row) for row in rows if row.key.startswith(_TIMER)][:timers],
        )


class _Add(NamedTuple):
    writes: list[Write]
    on_unconfirmed: Callable[[], None]


class TimerWriter:
    """The `Destination` that stores messages as timers. Adds that wait together share a commit."""

    def __init__(self, records: RecordClient, client: QueueClient) -> None:
        self._records, self._client = records, client
        self._adds = Batcher(self._commit, most=MAX_WRITES_PER_COMMIT, at_once=4)

    async def put(
        self, shard: int, encoded: EncodedPack, due: Due, on_unconfirmed: Callable[[], None]
    ) -> tuple[str, float]:
        data = (await self._client.text_of(encoded)).encode()
        now, id = await self._records.now(), new_id()
        time = now + due.delay if due.at is None else due.at
        due_at, items = monotonic() + time - now, len(encoded.pack)
        if len(data) <= _MAX_BYTES_IN_TIMER_ROW:
            writes = [Timer.new(time, id, items, data).write()]
        else:
            writes = [Timer.new(time, id, items, b"", "long").write(), Write(_MESSAGE + id, data)]
        # A commit is limited in its bytes too, so a large row counts as several writes.
        size = max(len(writes), math.ceil(MAX_WRITES_PER_COMMIT * len(data) / MAX_COMMIT_BYTES))
        await self._adds.join(_Add(writes, on_unconfirmed), size=size)
        return id, due_at

    def trigger_fields(self, work: Unreported, cover: float) -> dict[str, Any]:
        # The timers that a cover lets follow could be due at any time.
        is_known = not cover and work.first_due < math.inf
        return {"timer_in": max(0, work.first_due - monotonic()) if is_known else 0}

    async def _commit(self, adds: list[_Add]) -> None:
        writes = [write for add in adds for write in add.writes]
        await self._records.commit(
            _partition(self._client), writes, on_unconfirmed=adds[0].on_unconfirmed
        )


class StateChanges(InQueue):
    """The `Destination` of a sender that only announces a pause, a resume or a new schedule."""

    def __init__(self, client: QueueClient) -> None:
        super().__init__(client, 0)

    def trigger_fields(self, work: Unreported, cover: float) -> dict[str, Any]:
        # A cover means that a commit got no answer and may yet take effect: read again at its end.
        return {"state_changed": True, "timer_in": 0 if cover else None}


def _partition(client: QueueClient) -> str:
    return f"timers:{client.queue.name}"


def _deletes(timers: list[Timer]) -> list[Write]:
    # Another writer's timers may share an id, and a commit may name a row only once.
    return list(dict.fromkeys(write for timer in timers for write in timer.deletes()))
