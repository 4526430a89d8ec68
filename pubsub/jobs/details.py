"""Single jobs that also keep their item, and a history of their runs, as `django.tasks` needs.

The details are a field of the job's own row, so they are read with it and cleared out with it. Such
a job's pack is made before it is stored, so it can wait in an outbox with its id already known.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field

from pubsub.connection import Connection
from pubsub.jobs.publisher import JobAccess, Publisher
from pubsub.jobs.state import Head, JobRecord
from pubsub.jobs.store import MAX_RESULT_BYTES_IN_ROW, JobRows, JobStore, item_blob
from pubsub.queue import Queue
from pubsub.wire import JobTag, Pack

T = TypeVar("T")

_MAX_WORKERS, _MAX_ERRORS, _MAX_ERROR_LENGTH = 1000, 10, 8000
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

    def as_stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def start_run(self, worker: str, now: float) -> None:
        self.workers = [*self.workers, worker][-_MAX_WORKERS:]
        self.first_started, self.last_started = self.first_started or now, now
        self.running, self.gave_up = True, False

    def end_run(self, error: tuple[str, str] | None, *, final: bool) -> None:
        """For a run that did not succeed."""
        self.running, self.gave_up = False, final
        if error:
            kind, trace = (text[-_MAX_ERROR_LENGTH:].encode(errors="replace") for text in error)
            self.errors = [*self.errors, (kind.decode(), trace.decode())][-_MAX_ERRORS:]


async def create_job(connection: Connection, queue: Queue[Any], pack: Pack) -> None:
    """Create the row of a job whose message is stored. This is safe to repeat."""
    tag, store = pack.job, JobStore(connection, queue)
    assert tag
    details = await _new_details(store, tag.id, tag.submission, pack.bodies[0], pack.enqueued)
    await store.create_single(pack, details.as_stored())


class DetailedJobs(Generic[T]):
    """One queue's jobs with details, through a blocking publisher's connection."""

    def __init__(self, publisher: Publisher, queue: Queue[T]) -> None:
        self._access, self._queue = JobAccess(publisher, queue), queue

    def submit(self, item: T, tag: JobTag, at: datetime | None) -> None:
        """The tag's id must be new."""
        self._access.submit(item, tag, at, create_job)

    def read(self, id: str) -> tuple[Head, Details, T, Any] | None:
        """The job's row, its details, its item and any result, if there is such a job."""

        async def read(store: JobStore) -> tuple[Head, Details, T, Any] | None:
            head, _ = await store.read_head(id)
            if not head or await store.has_expired(head) or not (details := _details_of(head)):
                return None
            if details.item is None:
                body = await store.get_blob(id, item_blob(head.submissions[0]))
            else:
                body = details.item.encode()
            result = await store.result_of(head)
            value = None if result is None else self._queue.result_codec.decode(result)
            return head, details, self._queue.codec.decode(body), value

        return self._access.run(read)

    def change(
        self, id: str, item: T, enqueued: float, apply: Callable[[Details, float], None]
    ) -> Details:
        """Store what `apply(details, now)` does. A publisher may have died before it made them."""

        async def change(store: JobStore) -> Details:
            rows, new = JobRows(store, id), None

            def update(record: JobRecord, now: float) -> Details | None:
                if details := _details_of(record.head) or (new and new.model_copy()):
                    apply(details, now)
                    if record.head:  # An item that was published plainly has no row.
                        record.head.details = details.as_stored()
                return details

            while not (details := await rows.change(update)):
                new = Details(enqueued=enqueued)
                if rows.head:
                    body = self._queue.codec.encode(item)
                    new = await _new_details(store, id, rows.head.submissions[0], body, enqueued)
            return details

        return self._access.run(change)


async def _new_details(
    store: JobStore, id: str, submission: str, body: bytes, enqueued: float
) -> Details:
    if len(body) <= MAX_RESULT_BYTES_IN_ROW:
        return Details(enqueued=enqueued, item=body.decode())
    await store.put_blob(id, item_blob(submission), body)
    return Details(enqueued=enqueued)


def _details_of(head: Head | None) -> Details | None:
    return Details.model_validate(head.details) if head and head.details else None
