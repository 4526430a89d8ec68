"""The publishers that users get: those of pubsub/publisher.py, with the calls that submit jobs.

A single job's message is stored before its row, so a row always has a message behind it. If the
publisher dies in between, the listener creates the row.

A load's row comes before its items, so that they can be counted. Before either comes a timer, which
ends the load if its publisher dies. The publisher renews the row while it stores items, and then
seals it with their number and deletes the timer. One that was frozen for so long that its load was
given up stores a new timer before it goes on.
"""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any, Generic, Literal, Self, TypeVar

from pubsub import publisher, tracing
from pubsub.connection import Connection
from pubsub.errors import InvalidItem, PublishError, StorageFull
from pubsub.headers import Headers, with_trace
from pubsub.jobs.job import AsyncJob, Job
from pubsub.jobs.state import Head, JobRecord, JobStatus
from pubsub.jobs.store import JobRows, JobStore
from pubsub.jobs.waiting import JobWaiters
from pubsub.packing import fit, new_id, own_id
from pubsub.queue import Queue, require_queue
from pubsub.sender import Due
from pubsub.topics import refuse_topic
from pubsub.wire import MAX_JOB_ID_LENGTH, JobTag, Pack
from triggers._runtime.clock import Duration, seconds, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Tasks
from triggers.errors import ConfigurationError, Unavailable

log = get_logger("wakeq.jobs")

T = TypeVar("T")
R = TypeVar("R")

KEEP = timedelta(days=7)
ABANDONED_AFTER = 300
"""The seconds for which a load stays open after its publisher was last heard of."""
_RENEW_EVERY = 60
_NO_ITEM = b"-"

_waiters: weakref.WeakKeyDictionary[Connection, JobWaiters] = weakref.WeakKeyDictionary()


class AsyncPublisher(publisher.AsyncPublisher):
    """Publishes items and submits jobs. Safe to share between tasks.

    `headers` is a function that gives headers for every item. It is called once for each publish,
    by the caller's own task or thread, so it can read context variables.

    `on_unannounced="log"` returns normally when no trigger gets through. Items stored then may
    wait for the next trigger, if this process ends before the bus is back.
    """

    @classmethod
    def borrowing(cls, connection: Connection, waiters: JobWaiters | None = None) -> Self:
        """Whoever closes the connection also closes the `waiters`."""
        if waiters:
            _waiters[connection] = waiters
        return super().borrowing(connection)

    async def submit(
        self,
        queue: Queue[T, R],
        item: T,
        *,
        id: str | None = None,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
        keep: Duration = KEEP,
    ) -> AsyncJob[R]:
        """Publish one item as a job. The same `id` gives the same job while that is kept."""
        return await self._submit(
            queue, item, id, delay, at, self._gather_headers(queue, headers), keep
        )

    async def submit_many(
        self,
        queue: Queue[T],
        items: Iterable[T] | AsyncIterable[T],
        *,
        id: str | None = None,
        then: Queue[JobStatus] | None = None,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
        pack: bool = True,
        keep: Duration = KEEP,
    ) -> AsyncJob[None]:
        """Publish items as one job. When it ends, its status is published to `then`.

        If the call stops midway, repeat it with the same `id` and the same items in the same order.
        """
        headers = self._gather_headers(queue, headers)
        load = await self._open_load(queue, items, id, then, delay, at, headers, keep)
        if load.is_open:
            try:
                total = await self._publish_many(queue, items, delay, at, pack, headers, load.tag)
                await load.seal(total)
            finally:
                await load.close()
        return AsyncJob(queue, load.tag.id, self._jobs)

    def job(self, queue: Queue[Any, R], id: str) -> AsyncJob[R]:
        """The job with this id, whichever process submitted it. This makes no request."""
        self._check_job(queue, id)
        return AsyncJob(queue, id, self._jobs)

    def _check_job(self, queue: Queue[Any], id: object) -> None:
        require_queue(queue)
        _check_plain_queue(queue, "A job's queue")
        if not isinstance(id, str):
            raise TypeError(f"a job's id must be text, not {type(id).__name__}")
        if not (0 < len(id) <= MAX_JOB_ID_LENGTH and id.isprintable()):
            raise ValueError(f"a job's id must be 1 to {MAX_JOB_ID_LENGTH} printable characters")

    def _new_tag(
        self, queue: Queue[Any], id: str | None, kind: Literal["single", "load"], keep: Duration
    ) -> JobTag:
        submission = new_id()
        id = submission if id is None else id
        self._check_job(queue, id)
        self._connection().require_records(f"A job of queue {queue.name!r}")
        kept = round(seconds(keep, "keep", least=60, most=2**31))
        return JobTag(queue.name, id, submission, kind, kept)

    def _jobs(self, queue: Queue[Any]) -> tuple[JobStore, JobWaiters]:
        connection = self._connection()
        if connection not in _waiters:
            _waiters[connection] = JobWaiters(connection.bus)
        waiters = _waiters[connection]
        return JobStore(connection, queue, waiters.wake), waiters

    async def _submit(
        self,
        queue: Queue[T, R],
        item: T,
        id: str | None,
        delay: Duration,
        at: datetime | None,
        headers: Headers,
        keep: Duration,
    ) -> AsyncJob[R]:
        tag, due = self._new_tag(queue, id, "single", keep), await self._due(delay, at)
        _ = queue.result_codec  # A type that cannot be stored is refused now, and not at each run.
        with _submitting(tag), tracing.sending(queue.name) as trace:
            pack = job_pack(queue, item, tag, with_trace(headers, trace), wall_time())
            store, _ = self._jobs(queue)
            if id is None or not await _find(store, id):
                await self._put_covered(queue, pack, due)
                await store.create_single(pack)
                if trace:
                    tracing.sent_one(pack.ids[0])
        return AsyncJob(queue, tag.id, self._jobs)

    async def _open_load(
        self,
        queue: Queue[Any],
        items: object,
        id: str | None,
        then: Queue[JobStatus] | None,
        delay: Duration,
        at: datetime | None,
        headers: Headers,
        keep: Duration,
    ) -> "_Load":
        tag, due = self._new_tag(queue, id, "load", keep), await self._due(delay, at)
        publisher.require_items(items, "submit_many")
        if then is not None:
            _check_then(then)
        store, _ = self._jobs(queue)
        load = _Load(store, tag, due, functools.partial(self._put_covered, queue))
        with _submitting(tag):
            head = None if id is None else await _find(store, id)
            if not head or head.is_open:
                await load.open(then, headers)
        return load

    async def _put_covered(self, queue: Queue[Any], pack: Pack, due: Due) -> str:
        sender, pack.delay = self._connection().sender(queue, due.delay), due.delay
        try:
            stored, message_id = await sender.put(fit(pack)[0], due)
        except Unavailable:
            await sender.wait_for_unconfirmed()
            raise
        await self._wait_until_covered(sender, stored, int(pack.bodies != [_NO_ITEM]))
        return message_id

    async def _disconnect(self) -> None:
        connection = self._connections.get().get(asyncio.get_running_loop())
        if connection and (waiters := _waiters.pop(connection, None)):
            await waiters.close()
        await super()._disconnect()


class Publisher(publisher.Publisher):
    """`AsyncPublisher`, blocking. Safe to share between threads, and to use after a fork."""

    _client_type = AsyncPublisher
    _client: AsyncPublisher

    def submit(
        self,
        queue: Queue[T, R],
        item: T,
        *,
        id: str | None = None,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
        keep: Duration = KEEP,
    ) -> Job[R]:
        """Publish one item as a job. The same `id` gives the same job while that is kept."""
        headers = self._client._gather_headers(queue, headers)
        job = self._wait(self._client._submit(queue, item, id, delay, at, headers, keep))
        return Job(job, self._wait)

    def submit_many(
        self,
        queue: Queue[T],
        items: Iterable[T],
        *,
        id: str | None = None,
        then: Queue[JobStatus] | None = None,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
        pack: bool = True,
        keep: Duration = KEEP,
    ) -> Job[None]:
        """Publish items as one job. When it ends, its status is published to `then`.

        If the call stops midway, repeat it with the same `id` and the same items in the same order.
        """
        client = self._client
        headers = client._gather_headers(queue, headers)
        load = self._wait(client._open_load(queue, items, id, then, delay, at, headers, keep))
        if load.is_open:
            try:
                total = self._publish_many(queue, items, delay, at, pack, headers, load.tag)
                self._wait(load.seal(total))
            finally:
                self._wait(load.close())
        return self.job(queue, load.tag.id)

    def job(self, queue: Queue[Any, R], id: str) -> Job[R]:
        """The job with this id, whichever process submitted it. This makes no request."""
        return Job(self._client.job(queue, id), self._wait)


def job_pack(queue: Queue[T], item: T, tag: JobTag, headers: Headers, now: float) -> Pack:
    """The message of a single job."""
    try:
        body, item_id = queue.codec.encode(item), own_id(queue, item) or tag.id
    except InvalidItem as error:
        raise InvalidItem(f"Queue {queue.name!r} refused the item: {error}") from None
    each = [headers] if headers else None
    return Pack([item_id], now, [body], each, typed=queue.is_typed, job=tag, positions=[0])


class JobAccess(Generic[T]):
    """Lends a blocking publisher's connection to code that stores more about a queue's jobs."""

    def __init__(self, publisher: Publisher, queue: Queue[T]) -> None:
        self._publisher, self._client, self._queue = publisher, publisher._client, queue

    def run(self, work: Callable[[JobStore], Awaitable[R]]) -> R:
        async def with_store() -> R:
            store, _ = self._client._jobs(self._queue)
            return await work(store)

        return self._publisher._wait(with_store())

    def submit(
        self,
        item: T,
        tag: JobTag,
        at: datetime | None,
        create: Callable[[Connection, Queue[T], Pack], Awaitable[None]],
    ) -> None:
        """Store the message of a job whose id is new, and then have `create` make its row."""
        client, queue = self._client, self._queue

        async def submit(store: JobStore) -> None:
            store.connection.require_records(f"A job of queue {queue.name!r}")
            pack = job_pack(queue, item, tag, trace, wall_time())
            await client._put_covered(queue, pack, await client._due(0, at))
            await create(store.connection, queue, pack)

        with _submitting(tag), tracing.sending(queue.name) as trace:
            self.run(submit)
            if trace:
                tracing.sent_one(tag.id)


class _Load:
    """One call's part in a load: it opens the job, keeps it open, and seals it."""

    def __init__(
        self, store: JobStore, tag: JobTag, due: Due, put: Callable[[Pack, Due], Awaitable[str]]
    ) -> None:
        self._store, self.tag, self._due, self._put = store, tag, due, put
        self._rows, self._renewals = JobRows(store, tag.id, is_new=True), Tasks()
        self._check_at, self._timer_id = 0.0, ""
        self.is_open = False
        """Whether this call is to store the items. If not, an earlier one has."""

    async def open(self, then: Queue[JobStatus] | None, headers: Headers) -> None:
        tag = self.tag

        def join(record: JobRecord, now: float) -> None:
            if not record.head:
                record.head = Head(id=tag.id, submissions=[], keep=tag.keep)
                if then:
                    record.head.then, record.head.headers = then.name, dict(headers)
            if record.head.is_open and tag.submission not in record.head.submissions:
                record.head.submissions.append(tag.submission)
            self._renew(record, now)
            self.is_open = record.head.is_open

        await self._store_check()
        await self._change(join)
        if self.is_open:
            self._renewals.spawn(self._keep_renewing())

    async def seal(self, total: int) -> None:
        def seal(record: JobRecord, now: float) -> None:
            self._renew(record, now)
            if record.head:
                record.head.seal(total)

        await self.close()
        with _submitting(self.tag):
            await self._change(seal)
        timers = self._store.connection.timers(self._store.queue)
        with contextlib.suppress(Unavailable):  # If it fires, it finds nothing to do.
            await timers.remove(self._check_at, self._timer_id)

    async def close(self) -> None:
        await self._renewals.cancel()

    async def _store_check(self) -> None:
        """The message that ends the load if this process dies. It comes after the items are due."""
        tag, wait = self.tag, self._due.delay + ABANDONED_AFTER
        at = await self._store.records.now() + wait
        check = JobTag(tag.queue, tag.id, tag.submission, "check", tag.keep)
        pack = Pack([tag.submission], wall_time(), [_NO_ITEM], job=check, positions=[0])
        self._check_at, self._timer_id = at, await self._put(pack, Due(wait, at))

    async def _change(self, apply: Callable[[JobRecord, float], None]) -> None:
        """A check is dropped when it finds no load, or gives one up. To open that takes another."""

        def apply_if_checked(record: JobRecord, now: float) -> bool:
            opens = not record.head or record.head.abandoned
            if opens and self._check_at - now < ABANDONED_AFTER / 2:
                return False
            apply(record, now)
            return True

        while not await self._rows.change(apply_if_checked):
            await self._store_check()

    def _renew(self, record: JobRecord, now: float) -> None:
        if head := record.head:
            due = now + self._due.delay if self._due.at is None else max(now, self._due.at)
            head.due = max(head.due, due)
            head.keep_open(due + ABANDONED_AFTER)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_EVERY)
            try:
                await self._change(self._renew)
            except (Unavailable, StorageFull, PublishError) as error:
                log.warning("Job %r is not renewed yet: %s", self.tag.id, error)


async def _find(store: JobStore, id: str) -> Head | None:
    head, _ = await store.read_head(id)
    if head and await store.has_expired(head):
        await store.clear(head)
        return None
    return head


@contextlib.contextmanager
def _submitting(tag: JobTag) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise PublishError(
            f"Job {tag.id!r} is not known to be stored in queue {tag.queue!r}, though it may "
            f"still run. It is safe to submit it again with that id: {error}"
        ) from error


def _check_then(then: object) -> None:
    if not (isinstance(then, Queue) and then.item_type in (JobStatus, Any)) or (
        then.is_typed and then.item_type is Any
    ):
        raise TypeError('then must be a queue of statuses, such as Queue("ended", JobStatus)')
    _check_plain_queue(then, "A then= queue")


def _check_plain_queue(queue: Queue[Any], role: str) -> None:
    refuse_topic(queue, "take a job or its status")
    if queue.format != "wakeq":
        raise ConfigurationError(
            f"{role} needs wakeq's own format, and {queue.name!r} has format={queue.format!r}, "
            "whose messages have no place for a job's id. Declare it without format="
        )
    if queue.key:
        raise ConfigurationError(
            f"{role} cannot keep an order by key, and {queue.name!r} has key=. "
            "Declare it without key=, or use publish"
        )
