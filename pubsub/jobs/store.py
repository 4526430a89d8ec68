"""Reads and changes the rows of jobs, tells others when one ends, and clears out old ones.

All of a queue's jobs share a partition. See docs/wire-format.md for the rows. Every commit is
conditional on the version of the job's head, which so guards its other rows too.

A job that has ended owes its `then` item until that is stored and noted. Whoever changes the job
and finds that debt pays it before returning, and so before any message of the job is deleted.
"""

import asyncio
import functools
import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from pubsub.batching import Batcher
from pubsub.connection import Connection
from pubsub.errors import Conflict
from pubsub.headers import check_headers
from pubsub.jobs.state import Chunk, Head, JobRecord, JobStatus
from pubsub.pacer import Pacer
from pubsub.queue import Queue
from pubsub.records import RecordClient, key_part
from pubsub.retrier import Retrier
from pubsub.stores.base import ABSENT, MAX_WRITES_PER_COMMIT, Write
from pubsub.wire import Pack
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import all_of
from triggers.errors import WakeqError
from triggers.events import CloudQueueWorkDetectedTriggerEvent

log = get_logger("wakeq.jobs")

R = TypeVar("R")

MAX_RESULT_BYTES_IN_ROW = 16 * 1024
_CHANGES_PER_COMMIT = 48  # Each may write two chunks.
_EXPIRIES_PER_SCAN = 32
_AFTER_CONFLICT = Backoff(0.005, 0.5)
_CANCELS_AT_ONCE = 32
_EXPIRES, _HEAD = "expires:", "job:"


class JobEnded(BaseModel, frozen=True):
    """Tells those who wait for a job to read its status."""

    storage_account: str
    queue_name: str
    id: str


class _Expiry(BaseModel, defer_build=True):
    """A row that says when to clear a job out. It names what is left once the head has gone."""

    id: str
    submission: str
    has_chunks: bool
    has_blob: bool
    has_item_blob: bool = False


@dataclass(slots=True)
class _Change:
    apply: Callable[[JobRecord, float], Any]
    chunks: Iterable[int]
    result: Any = None


class JobStore:
    """One queue's jobs. With `patient`, a `then` item waits through any outage of the bus."""

    def __init__(
        self,
        connection: Connection,
        queue: Queue[Any],
        on_ended: Callable[[JobEnded], None] = lambda event: None,
        *,
        patient: bool = False,
    ) -> None:
        self.connection, self.queue, self.partition = connection, queue, f"jobs:{queue.name}"
        self._on_ended, self._patient = on_ended, patient

    @property
    def records(self) -> RecordClient:
        return self.connection.require_records(f"A job of queue {self.queue.name!r}")

    def ended_event(self, id: str) -> JobEnded:
        account = self.connection.settings.storage.account
        return JobEnded(storage_account=account, queue_name=self.queue.name, id=id)

    async def read_head(self, id: str) -> tuple[Head | None, str]:
        """The job's head and its version, in one request."""
        row = await self.records.get(self.partition, _head_key(id))
        return (Head.model_validate_json(row.data), row.version) if row else (None, ABSENT)

    async def has_expired(self, head: Head) -> bool:
        return not head.owes_then and head.expires <= await self.records.now()

    async def create_single(self, pack: Pack, details: dict[str, Any] | None = None) -> None:
        """Create the row of a job whose message is stored. This is safe to repeat."""
        tag = pack.job
        assert tag

        def create(record: JobRecord, now: float) -> None:
            record.create_single(tag.id, tag.submission, tag.keep)
            assert record.head
            record.head.details = record.head.details or details
            if pack.delay:
                record.head.due = max(record.head.due, now + pack.delay)

        await JobRows(self, tag.id, is_new=True).change(create)

    # Blobs

    async def put_blob(self, id: str, submission: str, body: bytes) -> None:
        name, connection = self._blob_name(id, submission), self.connection
        retrier = Retrier(self.queue.name, connection.requests, Pacer())
        await retrier.run(lambda: connection.blobs.put(name, body), priority=None)

    async def get_blob(self, id: str, submission: str) -> bytes:
        name = self._blob_name(id, submission)
        return await self.connection.queue_client(self.queue).get_blob(name)

    async def result_of(self, head: Head) -> bytes | None:
        if head.result_in_blob:
            return await self.get_blob(head.id, head.submissions[0])
        return None if head.result is None else head.result.encode()

    def _blob_name(self, id: str, submission: str) -> str:
        """No queue's name has two hyphens in a row, so no search for orphans finds this blob."""
        digest = hashlib.sha256(f"{self.queue.name}/{submission}/{id}".encode()).hexdigest()
        return f"{self.queue.name[:54]}--results/{digest[:32]}"

    # Ending

    async def announce_end(self, id: str) -> None:
        """Waiters also read now and then, so this is tried once and never fails."""
        self._on_ended(event := self.ended_event(id))
        if channel := self.connection.channel:
            try:
                await channel.send(event)
            except WakeqError as error:
                log.debug("Those who wait for job %r were not told of its end: %s", id, error)

    async def send_then(self, head: Head) -> None:
        assert head.then
        then = _status_queue(head.then)
        headers = [check_headers(head.headers)] if head.headers else None
        body, sender = then.codec.encode(head.status()), self.connection.sender(then)
        # Each end has an id of its own, or a handler that drops repeats would miss the later one.
        end = f"#{head.reopened + 1}" if head.reopened else ""
        pack = Pack([f"{self.queue.name}{end}/{head.id}"], wall_time(), [body], headers, typed=True)
        if self._patient:
            await sender.send(pack)
        else:
            await sender.wait_until_covered(await sender.store(pack))

    # Cancelling

    async def cancel(self, id: str) -> Head | None:
        """Gives the job as it then is. One that has ended stays as it is."""
        rows = JobRows(self, id)
        try:
            await rows.change(_cancel)
        finally:  # It may be cancelled although its `then` item could not be sent.
            if rows.head and rows.head.cancelled:
                await self._tell_listeners()
        return rows.head

    async def cancel_all(self) -> None:
        """Cancel every job that has not ended. It reads the rows of those that have, too."""
        ids = []
        async for rows in self.records.pages(self.partition, _HEAD):
            heads = (Head.model_validate_json(row.data) for row in rows)
            ids += [head.id for head in heads if head.ended is None or head.owes_then]
        for first in range(0, len(ids), _CANCELS_AT_ONCE):
            some = ids[first : first + _CANCELS_AT_ONCE]
            await all_of([JobRows(self, id).change(_cancel) for id in some])
        if ids:
            await self._tell_listeners()

    async def _tell_listeners(self) -> None:
        if channel := self.connection.channel:
            trigger = CloudQueueWorkDetectedTriggerEvent(
                storage_account=self.connection.settings.storage.account,
                queue_name=self.queue.name,
                shards=self.queue.shards,
                state_changed=True,
            )
            try:
                await channel.send(trigger, attempts=3)
            except WakeqError as error:
                name = self.queue.name
                log.warning("A cancelled job of queue %r may run on for 30 s: %s", name, error)

    # Clearing out

    async def clear_expired(self) -> float:
        """Clear out the jobs whose time is up. Gives the seconds until the next, or `inf`."""
        while True:
            rows = await self.records.scan(
                self.partition, start=_EXPIRES, end="expires;", limit=_EXPIRIES_PER_SCAN
            )
            now = await self.records.now()
            waits = [int(row.key.split(":")[1]) - now for row in rows]
            due = [row for row, wait in zip(rows, waits, strict=True) if wait <= 0]
            await all_of(
                [self._clear(row.key, _Expiry.model_validate_json(row.data)) for row in due]
            )
            if len(due) < _EXPIRIES_PER_SCAN:
                return min(waits[len(due) :], default=math.inf)

    async def clear(self, head: Head) -> None:
        """Clear out a job that has expired, so that its id can be used again."""
        for key, expiry in _expiry_of(head).items():
            await self._clear(key, expiry)

    async def _clear(self, key: str, expiry: _Expiry) -> None:
        """The head goes first and the expiry row last, so that a crash leaves nothing for good."""
        records = self.records
        head, version = await self.read_head(expiry.id)
        if head and head.submissions[0] == expiry.submission:
            if head.owes_then:
                await JobRows(self, expiry.id).change(lambda record, now: None)  # Pays the debt.
                return await self._clear(key, expiry)
            if key not in _expiry_of(head):  # It has changed since, and so has its expiry row.
                return None
            try:
                await records.commit(self.partition, [Write(_head_key(head.id), None, version)])
            except Conflict:
                return await self._clear(key, expiry)
        if expiry.has_blob:
            name = self._blob_name(expiry.id, expiry.submission)
            await self.connection.queue_client(self.queue).delete_blob(name)
        if expiry.has_item_blob:
            name = self._blob_name(expiry.id, item_blob(expiry.submission))
            await self.connection.queue_client(self.queue).delete_blob(name)
        if expiry.has_chunks:
            prefix, size = _chunk_prefix(expiry.submission), MAX_WRITES_PER_COMMIT
            async for rows in records.pages(self.partition, prefix, size=size, with_data=False):
                await records.commit(self.partition, [Write(row.key, None) for row in rows])
        await records.commit(self.partition, [Write(key, None)])
        return None


class JobRows:
    """One job's rows, as this process last saw them. Changes that wait together share a commit."""

    def __init__(self, store: JobStore, id: str, *, is_new: bool = False) -> None:
        """`is_new` saves the first read. If the job exists after all, a commit finds that out."""
        self._store, self._id = store, id
        self._record = JobRecord(None) if is_new else None
        """None unless it is as `_version` stored it."""
        self._version = ABSENT
        self.head: Head | None = None
        """As the latest change left it."""
        self._changes = Batcher(self._make, most=_CHANGES_PER_COMMIT)

    async def change(self, apply: Callable[[JobRecord, float], R], chunks: Iterable[int] = ()) -> R:
        """Store what `apply(record, now)` does to the record, and give what it returns.

        It may use only these `chunks`, and is called again if another process got in between.
        """
        await self._changes.join(change := _Change(apply, chunks))
        result: R = change.result
        return result

    async def _make(self, changes: list[_Change]) -> None:
        if await self._commit(changes):
            await self._store.announce_end(self._id)
        if (head := self.head) and head.owes_then:
            await self._store.send_then(head)
            await self._commit([_Change(functools.partial(_note_then_sent, head), ())])

    async def _commit(self, changes: list[_Change]) -> bool:
        """Gives whether they may have brought the job to an end."""
        store, conflicts, has_ended = self._store, 0, False
        while True:
            record, self._record = self._record, None
            is_fresh = record is None
            if record is None:
                head, self._version = await store.read_head(self._id)
                record = JobRecord(head)
            await self._read_chunks(record, {n for change in changes for n in change.chunks})
            before = record.head and record.head.model_copy(deep=True)
            now = await store.records.now()
            for change in changes:
                change.result = change.apply(record, now)
            if head := record.head:
                head.end_if_complete(now)
                has_ended |= head.ended is not None and not (before and before.state == head.state)
            if head and head != before:
                try:
                    versions = await store.records.commit(
                        store.partition, self._writes(before, head, record)
                    )
                except Conflict:
                    if conflicts:
                        await asyncio.sleep(_AFTER_CONFLICT.delay(conflicts))
                    conflicts += 1
                    continue
                self._version = versions[0]
            elif not is_fresh:  # With no commit, only a read shows whether the record still holds.
                continue
            record.changed_chunks.clear()
            self._record, self.head = record, head and head.model_copy()
            return has_ended

    async def _read_chunks(self, record: JobRecord, numbers: set[int]) -> None:
        if not record.head or record.head.single:
            return
        prefix, store = _chunk_prefix(record.head.submissions[0]), self._store
        missing = sorted(numbers - record.chunks.keys())
        rows = await all_of([store.records.get(store.partition, f"{prefix}{n}") for n in missing])
        for number, row in zip(missing, rows, strict=True):
            record.chunks[number] = Chunk.model_validate_json(row.data) if row else Chunk()

    def _writes(self, before: Head | None, head: Head, record: JobRecord) -> list[Write]:
        writes = [Write(_head_key(self._id), _as_json(head), self._version)]
        if not head.single:
            prefix = _chunk_prefix(head.submissions[0])
            for number in record.changed_chunks:
                writes.append(Write(f"{prefix}{number}", _as_json(record.chunks[number])))
        old, new = _expiry_of(before), _expiry_of(head)
        if old != new:
            writes += [Write(key, None) for key in old.keys() - new.keys()]
            writes += [Write(key, _as_json(expiry)) for key, expiry in new.items()]
        return writes


def _cancel(record: JobRecord, now: float) -> None:
    if record.head:
        record.head.cancel()


def _note_then_sent(sent: Head, record: JobRecord, now: float) -> None:
    """A load that was given up may have gone on and ended again, and that end owes its own."""
    if record.head and record.head.ended == sent.ended:
        record.head.then_sent = True


@functools.lru_cache
def _status_queue(name: str) -> Queue[JobStatus]:
    return Queue(name, JobStatus)


def _as_json(row: BaseModel) -> bytes:
    return row.model_dump_json(exclude_defaults=True).encode()


def item_blob(submission: str) -> str:
    """Tells the blob of a job's item, which details.py keeps, from that of its result."""
    return f"{submission}/item"


def _head_key(id: str) -> str:
    return _HEAD + key_part(id)


def _chunk_prefix(first_submission: str) -> str:
    return f"positions:{first_submission}:"


def _expiry_of(head: Head | None) -> dict[str, _Expiry]:
    """The job's expiry row by its key, if it has ended."""
    if not head or head.ended is None:
        return {}
    first = head.submissions[0]
    expiry = _Expiry(
        id=head.id,
        submission=first,
        has_chunks=not head.single,
        has_blob=head.result_in_blob,
        has_item_blob=head.details is not None and "item" not in head.details,
    )
    return {f"{_EXPIRES}{math.floor(head.expires):015}:{first}": expiry}
