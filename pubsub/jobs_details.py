"""Single jobs that also keep their item, and a history of their runs, as `django.tasks` needs.

The details are a field of the job's own row, so they are read with it and cleared out with it. Such
a job's pack is made before it is stored, so it can wait in an outbox with its id already known.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field

from pubsub import tracing
from pubsub.connection import Connection
from pubsub.errors import InvalidItem
from pubsub.headers import Headers
from pubsub.jobs_publisher import Publisher, _submitting
from pubsub.jobs_state import Head, JobRecord
from pubsub.jobs_store import MAX_RESULT_BYTES_IN_ROW, JobRows, JobStore, item_blob
from pubsub.packing import own_id
from pubsub.queue import Queue
from pubsub.wire import JobTag, Pack
from triggers._runtime.clock import wall_time

T = TypeVar("T")

MAX_WORKERS, MAX_ERRORS, MAX_ERROR_LENGTH = 1000, 10, 8000
"""Only the latest are kept, so that the row stays within its limit."""


class Details(BaseModel, defer_build=True):
    enqueued: float
    item: str | None = None
    """None if it is in a blob."""
    workers: list[str] = Field(default_factory=list)
    """One for each run."""
    first_started: float | None = None
    last_started: float | None = None
    running: bool = False
    errors: list[tuple[str, str]] = Field(default_factory=list)
    """Each one's type and traceback."""
    gave_up: bool = False
    """Whether the last run ended in an error that it knew to be final."""

    def start_run(self, worker: str, now: float) -> None:
        self.workers = [*self.workers, worker][-MAX_WORKERS:]
        self.first_started, self.last_started = self.first_started or now, now
        self.running, self.gave_up = True, False

    def end_run(self, error: tuple[str, str] | None, *, final: bool) -> None:
        """For a run that did not succeed."""
        self.running, self.gave_up = False, final
        if error:
            kind, trace = (text[-MAX_ERROR_LENGTH:].encode(errors="replace") for text in error)
            self.errors = [*self.errors, (kind.decode(), trace.decode())][-MAX_ERRORS:]


def job_pack(queue: Queue[T], item: T, tag: JobTag, headers: Headers, now: float) -> Pack:
    try:
        body, item_id = queue.codec.encode(item), own_id(queue, item) or tag.id
    except InvalidItem as error:
        raise InvalidItem(f"Queue {queue.name!r} refused the item: {error}") from None
    each = [headers] if headers else None
    return Pack([item_id], now, [body], each, typed=queue.is_typed, job=tag, positions=[0])


async def create_job(connection: Connection, queue: Queue[Any], pack: Pack) -> None:
    """Create the row of a job whose message is stored. This is safe to repeat."""
    tag, store = pack.job, _store(connection, queue)
    assert tag
    details = await _new_details(store, tag.id, tag.submission, pack.bodies[0], pack.enqueued)

    def create(record: JobRecord, now: float) -> None:
        record.create_single(tag.id, tag.submission, tag.keep)
        assert record.head
        if pack.delay:
            record.head.due = max(record.head.due, now + pack.delay)
        if not _details_of(record.head):
            _set_details(record.head, details)

    rows = JobRows(store, tag.id)
    rows.expect_absent()
    await rows.change(create)


class DetailedJobs(Generic[T]):
    """One queue's jobs with details, through a blocking publisher's connection."""

    def __init__(self, publisher: Publisher, queue: Queue[T]) -> None:
        self._wait, self._client, self._queue = publisher._wait, publisher._client, queue

    def submit(self, item: T, tag: JobTag, at: datetime | None) -> None:
        """The tag's id must be new."""

        async def store(trace: Headers) -> None:
            pack = job_pack(self._queue, item, tag, trace, wall_time())
            connection = self._store().connection
            connection.require_records(f"A job of queue {self._queue.name!r}")
            due = await self._client._due(0, at)
            pack.delay = due.delay
            await self._client._put_covered(self._queue, pack, due)
            await create_job(connection, self._queue, pack)

        with _submitting(tag), tracing.sending(self._queue.name) as trace:
            self._wait(store(trace))
            if trace:
                tracing.sent_one(tag.id)

    def read(self, id: str) -> tuple[Head, Details, T, Any] | None:
        """The job's row, its details, its item and any result, if there is such a job."""

        async def read() -> tuple[Head, Details, T, Any] | None:
            store, queue = self._store(), self._queue
            head, _ = await store.read_head(id)
            if not head or await store.has_expired(head) or not (details := _details_of(head)):
                return None
            if details.item is None:
                name = store._blob_name(id, item_blob(head.submissions[0]))
                body = await store.connection.queue_client(queue).get_blob(name)
            else:
                body = details.item.encode()
            result = await store.result_of(head)
            value = None if result is None else queue.result_codec.decode(result)
            return head, details, queue.codec.decode(body), value

        return self._wait(read())

    def change(
        self, id: str, item: T, enqueued: float, apply: Callable[[Details, float], None]
    ) -> Details:
        """Store what `apply(details, now)` does. A publisher may have died before it made them."""

        async def change() -> Details:
            store, new = self._store(), None
            rows = JobRows(store, id)

            def update(record: JobRecord, now: float) -> Details | None:
                if details := _details_of(record.head) or (new and new.model_copy()):
                    apply(details, now)
                    if record.head:  # An item that was published plainly has no row.
                        _set_details(record.head, details)
                return details

            while not (details := await rows.change(update)):
                new = Details(enqueued=enqueued)
                if rows.head:
                    body = self._queue.codec.encode(item)
                    new = await _new_details(store, id, rows.head.submissions[0], body, enqueued)
            return details

        return self._wait(change())

    def _store(self) -> JobStore:
        return _store(self._client._connection(), self._queue)


def _store(connection: Connection, queue: Queue[Any]) -> JobStore:
    return JobStore(connection, queue, on_ended=lambda event: None)  # Nothing here ends a job.


async def _new_details(
    store: JobStore, id: str, submission: str, body: bytes, enqueued: float
) -> Details:
    if len(body) <= MAX_RESULT_BYTES_IN_ROW:
        return Details(enqueued=enqueued, item=body.decode())
    await store.put_result(id, item_blob(submission), body)
    return Details(enqueued=enqueued)


def _details_of(head: Head | None) -> Details | None:
    return Details.model_validate(head.details) if head and head.details else None


def _set_details(head: Head, details: Details) -> None:
    head.details = details.model_dump(mode="json", exclude_defaults=True)
