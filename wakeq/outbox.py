"""Publishes items if and only if a database transaction commits, for any database library.

1. `OutboxCore.write` encodes the items, and its caller inserts them as rows of the transaction.
2. Before the commit, a *look* is stored: a delayed item that tells a listener to read the table.
3. After the commit, a `_Relay` sends the rows in the background, and then deletes them.
4. If the process dies in between, the look reaches a listener, whose relay sends what is left.

A row is deleted only once its items are stored and covered, so a crash causes at most a repeat.
"""

import asyncio
import atexit
import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol, TypeVar

import orjson
from pydantic import BaseModel

from listener.app import Listener
from pubsub import tracing
from pubsub.errors import InvalidItem
from pubsub.headers import Headers, check_headers, with_trace
from pubsub.jobs_details import create_job, job_pack
from pubsub.packing import EncodedPack, Packer, fit, new_id
from pubsub.publisher import AsyncPublisher, HeadersFunction
from pubsub.queue import Queue, require_queue
from pubsub.settings import Options, check_names
from pubsub.stores.base import MAX_VISIBILITY
from pubsub.topics import Topic
from pubsub.wire import JobTag, Pack
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import Duration, monotonic, seconds, wall_clock, wall_time
from triggers._runtime.forks import PerProcess
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import _result, block_on, call_on, close_unattended, running_loop
from triggers._runtime.tasks import Signal, Tasks
from triggers._runtime.text import describe
from triggers._runtime.user_code import is_async
from triggers.errors import Unavailable
from triggers.events import LinkUp

log = get_logger("wakeq.outbox")

T = TypeVar("T")

LOOK_DELAY = 15
COMMIT_TIME = 10
"""A commit starts with a look that is at least this far off. So one look serves for 5 seconds."""
LOOK_TIMEOUT = 1.0
"""How long commits wait for a look to be stored, counted from when that began."""
GRACE = 2.0
"""How long a listener leaves rows to their own publisher, which may be alive and sending them."""
MAX_HELD_ROWS, MAX_HELD_BYTES = 10_000, 32 * 1024 * 1024
"""What a transaction, or a relay, keeps in memory. Further rows are left to the look."""
PAGE_ROWS, PAGE_BYTES = 500, 8 * 1024 * 1024
"""The most rows that one statement names, and the most that a listener reads at once."""
ID_LENGTH = 32

_ROW_FORMAT = 1
_DELETE_DELAY = 0.05
_RECOVERY_SEND_TIMEOUT = 25.0
_CLOSE_TIMEOUT = 3.0
_LOOK_RETRY = Backoff(0.5, 5)
_LOOK_LEASE = 10


# What is stored


class Row(NamedTuple):
    """One pack, as the table holds it. Rows outlive a release, so their format must stay open."""

    id: str
    """It starts with the time, so rows sort roughly as they were written."""
    size: int
    destination: str
    pack: bytes
    """A line of JSON, and then a line for each item."""


def _write_destination(queue: Queue[Any]) -> str:
    """All that a sender needs, since the listener that recovers a row may not know its queue."""
    fields: dict[str, object]
    if isinstance(queue, Topic):
        fields = {"topic": queue.name, "allow_no_subscribers": queue.allow_no_subscribers}
    else:
        fields = {"queue": queue.name, "shards": queue.shards, "format": queue.format}
    return orjson.dumps(fields).decode()


def _read_destination(text: str) -> Queue[Any]:
    match orjson.loads(text):
        case {"queue": name, "shards": shards, "format": format}:
            return Queue(name, shards=shards, format=format)
        case {"topic": name, "allow_no_subscribers": allow}:
            return Topic(name, allow_no_subscribers=allow)
    raise ValueError("its destination is of a kind that needs a later wakeq")


def new_row_id() -> str:
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"


def _write_row(queue: Queue[Any], pack: Pack, at: datetime | None = None) -> Row:
    fields: dict[str, object] = {
        "format": _ROW_FORMAT,
        "ids": pack.ids,
        "enqueued": pack.enqueued,
        "delay": pack.delay,
        "typed": pack.typed,
        "headers": pack.headers[0] if pack.headers else {},  # One call's items share theirs.
    }
    if pack.job:
        fields |= {"job": pack.job, "at": at and at.timestamp()}
    content = b"\n".join([orjson.dumps(fields), *pack.bodies])
    row_id = pack.job.submission if pack.job else new_row_id()
    return Row(row_id, len(content), _write_destination(queue), content)


def read_pack(row: Row) -> tuple[Pack, datetime | None]:
    """Also gives the time at which a job is due, if it has one."""
    first_line, _, rest = row.pack.partition(b"\n")
    fields = orjson.loads(first_line)
    if fields["format"] != _ROW_FORMAT:
        raise ValueError("its format needs a later wakeq")
    ids, headers = fields["ids"], check_headers(fields["headers"])
    bodies = [rest] if len(ids) == 1 else rest.split(b"\n")
    if len(bodies) != len(ids):
        raise ValueError("its items do not match their ids")
    each = [headers] * len(ids) if headers else None
    pack = Pack(ids, fields["enqueued"], bodies, each, fields["delay"], typed=fields["typed"])
    if job := fields.get("job"):
        pack.job, pack.positions = JobTag(**job), [0]
    at = fields.get("at")
    return pack, None if at is None else datetime.fromtimestamp(at, UTC)


# What a database library provides


class Transaction(Protocol):
    """A transaction of the outbox's own, never a user's."""

    async def id_range(self) -> tuple[str, str] | None:
        """The lowest and the highest id, if the table has rows."""

    async def lock(self, after: str, last: str) -> list[tuple[str, int]]:
        """Lock the next `PAGE_ROWS` rows up to `last` that nobody has locked, in order of id.

        Gives each one's id and size. Where a database has no row locks, rows may be sent twice.
        """

    async def read(self, ids: Sequence[str]) -> list[Row]: ...

    async def delete(self, ids: Sequence[str]) -> None: ...


Begin = Callable[[], AbstractAsyncContextManager[Transaction]]
"""Starts a transaction, which commits unless its block raises."""


class HeldRows:
    """Rows that are kept in memory to be sent, up to a limit."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self.overflowed = False
        self._bytes = 0

    def add(self, row: Row) -> bool:
        """Gives False if there is no room."""
        if len(self.rows) >= MAX_HELD_ROWS or self._bytes >= MAX_HELD_BYTES:
            self.overflowed = True
            return False
        self.rows[row.id] = row
        self._bytes += row.size
        return True

    def remove(self, row_id: str) -> None:
        self._bytes -= self.rows.pop(row_id).size


def pages(ids: Sequence[str]) -> list[Sequence[str]]:
    return [ids[first : first + PAGE_ROWS] for first in range(0, len(ids), PAGE_ROWS)]


def look_queue_name(database: str) -> str:
    """Each database needs its own queue, since only its own listeners can act on a look."""
    return "-".join(["wakeq-outbox", *re.findall("[a-z0-9]+", database.lower())])[:63].rstrip("-")


class OutboxCore:
    """The part of an outbox that knows no database library. Making one does no I/O.

    With `blocking`, any thread may call it. Without, it is called on an event loop, and uses the
    database only on that loop.
    """

    def __init__(
        self,
        begin: Begin,
        queue: str,
        *,
        blocking: bool,
        headers: HeadersFunction | None,
        options: Options,
    ) -> None:
        check_names(options)
        if headers is not None and (not callable(headers) or is_async(headers)):
            raise TypeError("an outbox's headers must be a plain function that returns them")
        self.queue = Queue(queue, str)
        self._begin, self._blocking = begin, blocking
        self._headers_function, self._options = headers, options
        self._relays = PerProcess[dict[asyncio.AbstractEventLoop, _Relay]](dict)
        self._listener_relays = PerProcess[list[_Relay]](list)
        if blocking:
            atexit.register(close_unattended, self.close)

    def write(
        self,
        insert: Callable[[Row], None],
        queue: Queue[T],
        item: T,
        delay: Duration,
        headers: Headers | None,
    ) -> str:
        """Encode an item and pass its row to `insert`. Gives the item's id."""
        require_queue(queue)
        with tracing.sending(queue.name) as trace:
            packer = self._packer(queue, delay, headers, trace)
            try:
                ((pack, _),) = packer.add(item) or packer.flush()
            except InvalidItem as error:
                raise InvalidItem(f"Queue {queue.name!r} refused the item: {error}") from None
            insert(_write_row(queue, pack))
            if trace:
                tracing.sent_one(pack.ids[0])
        return pack.ids[0]

    def write_many(
        self,
        insert: Callable[[Row], None],
        queue: Queue[T],
        items: Iterable[T],
        delay: Duration,
        headers: Headers | None,
    ) -> int:
        """Encode items as they come, many to a row. Gives how many."""
        require_queue(queue)
        if isinstance(items, str | bytes | dict | BaseModel) or not isinstance(items, Iterable):
            raise TypeError(f"publish_many takes an iterable of items, not {type(items).__name__}")
        count = 0

        def insert_packs(packs: list[EncodedPack]) -> None:
            nonlocal count
            for pack, _ in packs:
                insert(_write_row(queue, pack))
                count += len(pack)

        with tracing.sending(queue.name) as trace:
            packer = self._packer(queue, delay, headers, trace)
            try:
                for item in items:
                    insert_packs(packer.add(item))
            except InvalidItem as error:
                insert_packs(packer.flush())
                refusal = InvalidItem(
                    f"Queue {queue.name!r} refused item {count + 1:,}: {error}. The first "
                    f"{count:,} items are in the transaction; roll it back to publish none."
                )
                refusal.stored = count
                raise refusal from None
            insert_packs(packer.flush())
            if trace:
                tracing.sent_many(count)
        return count

    def write_job(
        self,
        insert: Callable[[Row], None],
        queue: Queue[T],
        item: T,
        tag: JobTag,
        at: datetime | None,
    ) -> None:
        """`write`, for a job with details. The tag's `submission` is the id of its row."""
        relay = self._relay()
        relay.connection.require_records(f"A job of queue {queue.name!r}")
        with tracing.sending(queue.name) as trace:
            insert(_write_row(queue, job_pack(queue, item, tag, trace, relay.clock()), at))
            self._request_look_early()
            if trace:
                tracing.sent_one(tag.id)

    def before_commit(self) -> None:
        """Wait until a look covers this commit, or for `LOOK_TIMEOUT`."""
        relay = self._relay()
        if not relay.covers_commit():
            # A listener's loop may be stuck or ending, so this thread keeps the time too.
            with contextlib.suppress(TimeoutError, RuntimeError):
                waiting = asyncio.run_coroutine_threadsafe(relay.wait_for_look(), relay.loop)
                _result(waiting, relay.loop, LOOK_TIMEOUT)

    async def before_commit_async(self) -> None:
        await self._relay().wait_for_look()

    def after_commit(self, rows: Sequence[Row], *, others: bool) -> None:
        """Start to send committed rows. `others` says that more may have been committed."""
        relay = self._relay()
        call_on(relay.loop, functools.partial(relay.send_committed, rows, others), Context())

    def attach(self, app: Listener) -> None:
        """Have `app` act on looks. While it runs, this process's commits use its connections."""
        if not isinstance(app, Listener):
            raise TypeError(f"attach takes a Listener, not {type(app).__name__}")
        relay: _Relay

        @app.on_batch(
            self.queue,
            size=1000,
            concurrency=1,
            lease=_LOOK_LEASE,
            max_attempts=10**9,
            max_retry_delay=LOOK_DELAY,
        )
        async def look_in_outbox(looks: list[str]) -> None:
            await relay.handle_look()

        @app.on_startup
        async def start() -> None:
            nonlocal relay
            relay = _Relay(self._begin, self.queue, app.async_publisher)
            self._listener_relays.get().append(relay)
            if not relay.connection.bus:  # No link-up will come.
                relay.recover_soon()

        @app.on_shutdown
        async def stop() -> None:
            self._listener_relays.get().remove(relay)
            await relay.close()

        async def on_link_up(event: LinkUp) -> None:
            relay.recover_soon()

        app.events.subscribe(on_link_up, LinkUp)
        self._options = self._options or app.describe().arguments

    async def close(self) -> None:
        """Finish what this loop has under way, and disconnect. A later commit connects again."""
        if relay := self._relays.get().pop(asyncio.get_running_loop(), None):
            await relay.close()

    def _packer(
        self, queue: Queue[T], delay: Duration, given: Headers | None, trace: Headers
    ) -> Packer[T]:
        wait = math.ceil(seconds(delay, "delay", most=MAX_VISIBILITY))
        if queue.key and not wait:  # A delayed item has no place in the order until it is due.
            raise ValueError(
                f"The outbox cannot keep the order of the key= of queue {queue.name!r}. If one "
                "item at a time for each key is enough, declare the key only in the listener"
            )
        relay = self._relay()
        if isinstance(queue, Topic):
            relay.connection.require_records(f"Topic {queue.name!r}")
        if self._headers_function and (own := self._headers_function()) is not None:
            given = own if given is None else {**check_headers(own), **check_headers(given)}
        headers = with_trace(relay.publisher._gather_headers(queue, given), trace)
        self._request_look_early()
        return Packer(queue, packed=True, delay=wait, clock=relay.clock, headers=headers)

    def _request_look_early(self) -> None:
        """The look is then stored while the transaction goes on."""
        relay = self._relay()
        if not relay.covers_commit():
            call_on(relay.loop, relay.request_look, Context())

    def _relay(self) -> "_Relay":
        here = running_loop()
        for relay in self._listener_relays.get():
            # A blocking caller cannot wait for the loop that it is holding up.
            if (relay.loop is not here) if self._blocking else (relay.loop is here):
                return relay
        if not self._blocking:
            return self._own_relay()

        async def on_shared_loop() -> _Relay:
            return self._own_relay()

        made = list(self._relays.get().values())
        return made[0] if made else block_on(on_shared_loop())

    def _own_relay(self) -> "_Relay":
        relays, loop = self._relays.get(), asyncio.get_running_loop()
        if loop not in relays:
            for ended in [other for other in list(relays) if other.is_closed()]:
                relays.pop(ended, None)
            relays[loop] = _Relay(self._begin, self.queue, AsyncPublisher(**self._options))
        return relays[loop]


class _Relay:
    """Moves rows from the table to their queues, and stores looks, on one event loop."""

    def __init__(self, begin: Begin, look_queue: Queue[str], publisher: AsyncPublisher) -> None:
        self._begin, self._look_queue, self.publisher = begin, look_queue, publisher
        self.connection = publisher._connection()
        self.loop, self.clock = asyncio.get_running_loop(), wall_clock()
        self._tasks, self._recoveries = Tasks(), Tasks()

        self._look_due = -math.inf
        """No listener gets the latest stored look before this time."""
        self._look_needed = -math.inf
        """Some row needs a look that comes no sooner than this."""
        self._storing_look_since: float | None = None
        self._look_stored = Signal()

        self._held = HeldRows()
        self._sent: list[str] = []
        self._deleting = self._failing = False
        self._recovering = asyncio.Lock()

    async def close(self) -> None:
        await self._recoveries.cancel(_CLOSE_TIMEOUT)
        await self._tasks.join(_CLOSE_TIMEOUT)
        if self._held.rows:
            log.warning("Closing with rows in the outbox; an attached listener will send them")
        await self._tasks.cancel(_CLOSE_TIMEOUT)
        await self.publisher.close()

    # Storing looks

    def covers_commit(self) -> bool:
        """Whether a stored look will find a commit that starts now. Any thread may ask."""
        return self.loop.time() + COMMIT_TIME <= self._look_due

    def request_look(self) -> None:
        """Keep trying until a look is stored that comes `COMMIT_TIME` from now, or later."""
        self._look_needed = monotonic() + COMMIT_TIME
        if self._look_due < self._look_needed and self._storing_look_since is None:
            self._storing_look_since = monotonic()
            self._tasks.spawn(self._store_looks())

    async def wait_for_look(self) -> None:
        """The time counts from the start of an outage, so only its first commits wait."""
        self.request_look()
        if self._storing_look_since is not None:
            left = self._storing_look_since + LOOK_TIMEOUT - monotonic()
            if left > 0:
                await self._look_stored.wait(left)

    async def _store_looks(self) -> None:
        failures = 0
        while self._look_due < self._look_needed:
            began = monotonic()
            look = Pack([new_id()], wall_time(), [self._look_queue.codec.encode("look")])
            try:
                await self.connection.sender(self._look_queue, LOOK_DELAY).send(look)
            except Exception as error:
                if not failures:
                    log.warning("The outbox cannot reach its listeners: %s", describe(error))
                failures += 1
                await asyncio.sleep(_LOOK_RETRY.delay(failures))
            else:
                self._look_due = began + LOOK_DELAY
                self._look_stored.notify()
        self._storing_look_since = None

    # Sending what this process has committed

    def send_committed(self, rows: Sequence[Row], others: bool) -> None:
        for row in rows:
            if self._held.add(row):
                self._tasks.spawn(self._send_and_delete(row))
            else:
                others = True
        if others or self._look_due <= monotonic():
            self.request_look()

    async def _send_and_delete(self, row: Row) -> None:
        try:
            await self._send(row)
        except Exception as error:
            self._held.remove(row.id)
            self._leave_to_listener(error)
            return
        self._sent.append(row.id)
        if not self._deleting:
            self._deleting = True
            self._tasks.spawn(self._delete_sent())

    async def _send(self, row: Row) -> None:
        (pack, at), queue = read_pack(row), _read_destination(row.destination)
        due = await self.publisher._due(pack.delay, at)
        sender, pack.delay = self.connection.sender(queue, due.delay), due.delay
        if pack.job:  # It shares its message with no other item.
            stored, _ = await sender.put(fit(pack)[0], due)
            await create_job(self.connection, queue, pack)
        else:
            stored = await sender.store(pack, due)
        await sender.wait_for_trigger(stored)

    async def _delete_sent(self) -> None:
        while self._sent:
            await asyncio.sleep(_DELETE_DELAY)  # Many commits then share one statement.
            ids, self._sent = self._sent, []
            try:
                async with self._begin() as transaction:
                    for page in pages(ids):
                        await transaction.delete(page)
            except Exception as error:
                self._leave_to_listener(error)
            else:
                self._failing = False
            for row_id in ids:
                self._held.remove(row_id)
        self._deleting = False

    def _leave_to_listener(self, error: Exception) -> None:
        if not self._failing:
            self._failing = True
            log.warning("Rows stay in the outbox, for a listener to send: %s", describe(error))
        self.request_look()

    # Recovering what any process has left

    async def handle_look(self) -> None:
        """If rows remain, the next look is stored before this one is deleted."""
        if not await self._recover():
            self.request_look()
            needed = self._look_needed
            while self._look_due < needed:
                await self._look_stored.wait()

    def recover_soon(self) -> None:
        async def recover() -> None:
            try:
                await self.handle_look()
            except Exception as error:
                self._leave_to_listener(error)

        if len(self._recoveries) < 2:  # If one is waiting to start, it will do.
            self._recoveries.spawn(recover())

    async def _recover(self) -> bool:
        """Send the rows that are in the table now. Gives whether all of them are gone."""
        async with self._recovering:
            if not (before := await self._id_range()):
                return True
            await asyncio.sleep(GRACE)
            after: str | None = ""
            while after is not None:
                after = await self._recover_page(after, before[1])
            # Another listener may have locked some, and it may yet die.
            left = await self._id_range()
            return not left or left[0] > before[1]

    async def _id_range(self) -> tuple[str, str] | None:
        async with self._begin() as transaction:
            return await transaction.id_range()

    async def _recover_page(self, after: str, last: str) -> str | None:
        """Gives the id after which to go on, if there is any point in that."""
        async with self._begin() as transaction:
            ids, size = [], 0
            for row_id, row_size in await transaction.lock(after, last):
                if size < PAGE_BYTES:
                    ids.append(row_id)
                    size += row_size
            if not ids:
                return None
            rows = await transaction.read(ids)
            sends = [asyncio.wait_for(self._send(row), _RECOVERY_SEND_TIMEOUT) for row in rows]
            errors = await asyncio.gather(*sends, return_exceptions=True)
            failed = {row.id: error for row, error in zip(rows, errors, strict=True) if error}
            if sent := [row.id for row in rows if row.id not in failed]:
                await transaction.delete(sent)
                log.info("Sent %d rows that were left in the outbox", len(sent))
        if failed:
            row_id, error = next(iter(failed.items()))
            log.error(
                "%d rows stay in the outbox and will be tried again. The first is %r: %s",
                len(failed),
                row_id,
                describe(error),
            )
            if not sent and isinstance(error, Unavailable | TimeoutError):
                return None
        return ids[-1]
