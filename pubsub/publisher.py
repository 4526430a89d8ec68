"""Publishes items: encodes and packs them, and hands the packs to a `Sender`.

1. The item's headers are gathered and checked, on the caller's thread.
2. The queue's codec encodes the item, and refuses one that would not reach its handler unchanged.
3. `publish` makes a pack of the one item. `publish_many` fills packs as its source gives items.
4. The sender stores each pack and sends a trigger: see sender.py.
5. The call returns once a trigger covers its items, so that listeners are sure to find them.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterable, Iterable, Iterator
from datetime import datetime
from typing import Any, Generic, Literal, NamedTuple, TypeVar, Unpack

from pydantic import BaseModel

from pubsub import tracing
from pubsub.client import AsyncClient
from pubsub.connection import Connection
from pubsub.cover import Stored
from pubsub.errors import InvalidItem, NotAnnounced, PublishError
from pubsub.headers import (
    Headers,
    HeadersFunction,
    check_headers_function,
    gather_headers,
    with_trace,
)
from pubsub.packing import EncodedPack, Packer, fit, new_id, own_id
from pubsub.queue import Queue
from pubsub.sender import NOW, Due, Sender
from pubsub.settings import Options
from pubsub.wire import JobTag, Pack
from triggers._runtime.blocking import BlockingClient, blocking
from triggers._runtime.clock import Duration, monotonic, seconds, wall_clock, wall_time
from triggers._runtime.forks import PerProcess
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import running_loop
from triggers._runtime.native_threads import threads_are_greenlets
from triggers._runtime.text import describe
from triggers.errors import ConfigurationError, Unavailable, WakeqError
from triggers.events import MAX_COVER

log = get_logger("wakeq.publisher")

T = TypeVar("T")
OnUnannounced = Literal["raise", "log"]

LINGER = 0.25
"""The longest that an item of `publish_many` waits for its pack to fill, unless storage is slow."""
_MAX_PUTS_UNDER_WAY = 64
_CLOSE_TIMEOUT, _CLOSE_CHECK_INTERVAL = 5.0, 0.001
_MAX_BYTES_UNDER_WAY = 4 * 1024 * 1024


class AsyncPublisher(AsyncClient):
    """Publishes items to queues. Safe to share between tasks.

    `headers` is a function that gives headers for every item. It is called once for each publish,
    by the caller's own task or thread, so it can read context variables.

    `on_unannounced="log"` returns normally when no trigger gets through. Items stored then may
    wait for the next trigger, if this process ends before the bus is back.
    """

    def __init__(
        self,
        *,
        headers: HeadersFunction | None = None,
        on_unannounced: OnUnannounced = "raise",
        **options: Unpack[Options],
    ) -> None:
        if on_unannounced not in ("raise", "log"):
            raise ValueError(f"on_unannounced must be 'raise' or 'log', not {on_unannounced!r}")
        check_headers_function(headers)
        super().__init__(**options)
        self._headers_function, self._on_unannounced = headers, on_unannounced
        self._storing_threads = PerProcess[set[int]](set)
        """Those whose blocking `publish` is writing to the embedded store by itself."""

    async def publish(
        self,
        queue: Queue[T],
        item: T,
        *,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
    ) -> str:
        """Store one item, to run no sooner than `delay` from now, or than `at`. Returns its id."""
        return await self._publish(queue, item, delay, at, self._gather_headers(queue, headers))

    async def publish_many(
        self,
        queue: Queue[T],
        items: Iterable[T] | AsyncIterable[T],
        *,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
        pack: bool = True,
    ) -> int:
        """Stream items into the queue, many to a message. Returns how many.

        Items from a slow source are stored as they come. Such a source should be async, since a
        blocking one holds up the event loop. If the call stops midway, the `PublishError`'s
        `stored` says how far it got.
        """
        headers = self._gather_headers(queue, headers)
        return await self._publish_many(queue, items, delay, at, pack, headers)

    async def _publish_many(
        self,
        queue: Queue[T],
        items: Iterable[T] | AsyncIterable[T],
        delay: Duration,
        at: datetime | None,
        pack: bool,
        headers: Headers,
        job: JobTag | None = None,
    ) -> int:
        with tracing.sending(queue.name) as trace:
            headers = with_trace(headers, trace)
            stream = await self._open_stream(queue, items, delay, at, pack, headers, job)
            add = stream.packer.add
            with stream.reporting_progress(traced=bool(trace)):
                try:
                    if isinstance(items, AsyncIterable):
                        async for item in items:
                            if full := add(item):
                                await stream.store(full)
                    else:
                        for item in items:
                            if full := add(item):
                                await stream.store(full)
                except Exception as error:
                    return await self._close_stream(stream, error)
                return await self._close_stream(stream, None)

    async def notify(
        self, queue: Queue[Any], *, payload_size: int = 0, cover: Duration | None = None
    ) -> None:
        """Send a trigger alone: for work stored by other means, or ahead of a big load.

        Listeners keep looking for `cover`, which is `MAX_COVER` if items are expected.
        """
        if not (isinstance(payload_size, int) and 0 <= payload_size < 10**12):
            raise ValueError(f"payload_size must be a count of items, not {payload_size!r}")
        if cover is None:
            cover = MAX_COVER if payload_size else 0
        sender = self._connection().sender(queue)
        forced = sender.force_trigger(seconds(cover, "cover", most=MAX_COVER), payload_size)
        await self._wait_until_covered(sender, forced, 0)

    async def broadcast(self, event: BaseModel) -> None:
        """Send an event of your own to the observers that are subscribed to its type now."""
        if not (channel := self._connection().channel):
            raise ConfigurationError("Events need a bus, and the bus is set to none")
        await channel.send(event, attempts=5)

    def _gather_headers(self, queue: Queue[Any], given: Headers | None) -> Headers:
        return gather_headers(queue, self._headers_function, given)

    async def _publish(
        self, queue: Queue[T], item: T, delay: Duration, at: datetime | None, headers: Headers
    ) -> str:
        due = _due_after(delay) if at is None else await self._due_at(at, delay)
        with tracing.sending(queue.name) as trace:
            pack = _pack_of_one(queue, item, with_trace(headers, trace), wall_time())
            return await self._store_one(queue, pack, due, traced=bool(trace))

    async def _store_one(
        self, queue: Queue[Any], pack: Pack, due: Due, *, traced: bool = False
    ) -> str:
        sender, item_id = self._connection().sender(queue, due.delay), pack.ids[0]
        try:
            if queue.format == "wakeq":
                stored = await sender.store(pack, due)
            else:  # A bare message has no place for an id, so the item takes the message's.
                stored, message_id = await sender.put(fit(pack, queue.format)[0], due)
                item_id = item_id if queue.id else message_id
        except InvalidItem as error:
            raise _refusal(queue, error) from None
        except Unavailable as error:
            await sender.wait_for_unconfirmed()
            raise PublishError(
                f"The item is not known to be stored in queue {queue.name!r}, though it may "
                f"still run: {error}"
            ) from error
        if traced:
            tracing.sent_one(item_id)
        await self._wait_until_covered(sender, stored, 1)
        return item_id

    async def _cover_one(self, sender: Sender, shard: int) -> None:
        await self._wait_until_covered(sender, sender.cover(shard, 1, monotonic()), 1)

    async def _open_stream(
        self,
        queue: Queue[T],
        items: object,
        delay: Duration,
        at: datetime | None,
        pack: bool,
        headers: Headers,
        job: JobTag | None,
    ) -> "_PackStream[T]":
        due = await self._due(delay, at)
        sender = self._connection().stream_sender(queue, due)
        require_items(items, "publish_many")
        packer = Packer(
            queue, packed=pack, delay=due.delay, clock=wall_clock(), headers=headers, job=job
        )
        return _PackStream(queue.name, sender, packer, due)

    async def _close_stream(self, stream: "_PackStream[T]", source_error: Exception | None) -> int:
        """Store the items that came before any error, and cover all that are stored."""
        error = await stream.finish() or source_error
        if error is None:
            if stream.latest:
                await self._wait_until_covered(stream.sender, stream.latest, stream.items_stored)
            return stream.items_stored
        if stream.latest:
            stream.sender.cover_unconfirmed()
        await stream.sender.wait_for_unconfirmed()
        raise stream.stopped_by(error) from error

    async def _wait_until_covered(self, sender: Sender, stored: Stored, items: int) -> None:
        try:
            await sender.wait_until_covered(stored)
        except NotAnnounced as error:
            error.stored = items
            if self._on_unannounced == "raise":
                raise
            if not sender.outage.logged:
                sender.outage.logged = True
                log.warning("%s", error)

    async def _due(self, delay: Duration, at: datetime | None) -> Due:
        return _due_after(delay) if at is None else await self._due_at(at, delay)

    async def _due_at(self, at: datetime, delay: Duration) -> Due:
        if not isinstance(at, datetime):
            raise TypeError(f"at must be a datetime, not {type(at).__name__}")
        if at.utcoffset() is None:
            raise ValueError(
                f"at must have a time zone, and {at.isoformat()} is naive. "
                "Give it one, as in datetime.now(UTC) or when.astimezone()"
            )
        if seconds(delay, "delay"):
            raise ValueError("pass either at or delay, not both")
        try:
            return await self._connection().due_at(at)
        except Unavailable as error:
            raise PublishError(
                f"Nothing was stored, since at= needs the store's time: {error}"
            ) from error

    def _connect(self) -> Connection:
        connection = super()._connect()
        connection.open_early()
        return connection


def require_items(items: object, call: str) -> None:
    one_item = isinstance(items, str | bytes | dict | BaseModel)
    if one_item or not isinstance(items, Iterable | AsyncIterable):
        raise TypeError(f"{call} takes an iterable of items, not {type(items).__name__}")


def _pack_of_one(queue: Queue[T], item: T, headers: Headers, now: float) -> Pack:
    try:
        body, item_id = queue.codec.encode(item), own_id(queue, item) or new_id()
    except InvalidItem as error:
        raise _refusal(queue, error) from None
    return Pack([item_id], now, [body], [headers] if headers else None, typed=queue.is_typed)


def _refusal(queue: Queue[Any], error: InvalidItem) -> InvalidItem:
    return InvalidItem(f"Queue {queue.name!r} refused the item: {error}")


def _due_after(delay: Duration) -> Due:
    if type(delay) is int and not delay:
        return NOW
    wait = seconds(delay, "delay")
    return Due(math.ceil(min(wait, 2**53))) if wait else NOW


class Publisher(BlockingClient[AsyncPublisher]):
    """`AsyncPublisher`, blocking. Safe to share between threads, and to use after a fork."""

    _client_type = AsyncPublisher

    def __init__(
        self,
        *,
        headers: HeadersFunction | None = None,
        on_unannounced: OnUnannounced = "raise",
        **options: Unpack[Options],
    ) -> None:
        client = self._client_type(headers=headers, on_unannounced=on_unannounced, **options)
        super().__init__(client, finalize=client._disconnect)

    @property
    def requests(self) -> int:
        """The storage requests made so far."""
        return self._client.requests

    def publish(
        self,
        queue: Queue[T],
        item: T,
        *,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
    ) -> str:
        """Store one item, to run no sooner than `delay` from now, or than `at`. Returns its id."""
        client = self._client
        headers = client._gather_headers(queue, headers)
        sender = self._local_sender(queue) if at is None and _due_after(delay) is NOW else None
        if sender is None:
            return self._wait(client._publish(queue, item, delay, at, headers))
        pack = _pack_of_one(queue, item, headers, sender.wall_time())
        threads, thread = client._storing_threads.get(), threading.get_ident()
        threads.add(thread)
        try:
            if (put := sender.put_blocking(pack)) is None:
                return self._wait(client._store_one(queue, pack, NOW))
            if not put.is_covered:
                self._wait(client._cover_one(sender, put.shard))
        finally:
            threads.discard(thread)
        return pack.ids[0]

    def close(self) -> None:
        """Finish what is under way, then disconnect."""
        if not self._borrowed_loop:
            threads = self._client._storing_threads.get()
            deadline = time.monotonic() + _CLOSE_TIMEOUT
            # A signal handler may be closing it from within this thread's own put.
            others = threads - {threading.get_ident()}
            while (others := others & threads) and time.monotonic() < deadline:
                time.sleep(_CLOSE_CHECK_INTERVAL)
        super().close()

    def _local_sender(self, queue: Queue[Any]) -> Sender | None:
        """Handing an item to the event loop takes longer than the embedded store's write."""
        loop = self._loop()
        connection = self._client._connection_on(loop)
        sender = connection and connection.local_sender(queue)
        # Neither an event loop nor gevent's other greenlets may be held up by the disk.
        if not sender or running_loop() is loop or threads_are_greenlets() or tracing.is_on():
            return None
        return sender

    def publish_many(
        self,
        queue: Queue[T],
        items: Iterable[T],
        *,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
        pack: bool = True,
    ) -> int:
        """Stream items into the queue, many to a message. Returns how many.

        Items from a slow source are stored as they come. If the call stops midway, the
        `PublishError`'s `stored` says how far it got.
        """
        headers = self._client._gather_headers(queue, headers)
        return self._publish_many(queue, items, delay, at, pack, headers)

    def _publish_many(
        self,
        queue: Queue[T],
        items: Iterable[T],
        delay: Duration,
        at: datetime | None,
        pack: bool,
        headers: Headers,
        job: JobTag | None = None,
    ) -> int:
        client = self._client
        # The iterable is read on the caller's thread: a database cursor may work on no other.
        with tracing.sending(queue.name) as trace:
            headers = with_trace(headers, trace)
            stream = self._wait(client._open_stream(queue, items, delay, at, pack, headers, job))
            add = stream.packer.add
            with stream.reporting_progress(traced=bool(trace)):
                try:
                    for item in items:
                        if full := add(item):
                            self._wait(stream.store(full))
                except Exception as error:
                    return self._wait(client._close_stream(stream, error))
                return self._wait(client._close_stream(stream, None))

    notify = blocking(AsyncPublisher.notify)
    broadcast = blocking(AsyncPublisher.broadcast)


class _Put(NamedTuple):
    result: asyncio.Future[tuple[Stored, str]]
    items: int
    size: int


class _PackStream(Generic[T]):
    """The packs of one `publish_many`: stores several at a time, and knows how far it got.

    A timer stores a pack that is slow to fill. Puts still start in their items' order: the caller
    passes each full pack to `store` before it adds another item, and `store` stops the timer.
    """

    def __init__(self, queue_name: str, sender: Sender, packer: Packer[T], due: Due) -> None:
        self._due = due
        self._queue_name, self.sender, self.packer = queue_name, sender, packer
        self._puts: deque[_Put] = deque()
        self._bytes_under_way = 0
        self._put_error: Exception | None = None
        self._caller_left = False
        self.latest: Stored | None = None
        self.items_stored = 0
        """Items known to be stored, counted from the first with no gap."""
        self._start_timer()

    async def store(self, packs: list[EncodedPack]) -> None:
        """Start to store these, waiting while too much is under way."""
        self._timer.cancel()
        for encoded in packs:
            if self._put_error:
                break
            self._start_put(encoded)
            await asyncio.sleep(0)
            self._count_finished()
            while self._is_full():
                await self._finish_oldest()
        if self._put_error:
            raise self._put_error
        self._start_timer()

    async def finish(self) -> Exception | None:
        """Store the last pack and wait for every put. Gives the error that stopped any."""
        last_error = None
        if not self._put_error:
            try:
                await self.store(self.packer.flush())
            except Exception as error:
                last_error = error
        self._timer.cancel()
        while self._puts:
            await self._finish_oldest()
        return self._put_error or last_error

    @contextlib.contextmanager
    def reporting_progress(self, *, traced: bool) -> Iterator[None]:
        """Record how many items were stored: on the span, and on a cancellation or an interrupt."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception):
                error.add_note(f"{self._progress()}; later ones may be too.")
            raise
        finally:
            self._caller_left = True
            if traced:
                tracing.sent_many(self.items_stored)

    def stopped_by(self, error: Exception) -> PublishError:
        """The error for the caller, which says where to resume."""
        rest = "later ones may be too" if self._put_error else "no later one is"
        progress = f"{self._progress()}; {rest}."
        failure: PublishError
        if isinstance(error, InvalidItem):
            number = self.items_stored + 1
            failure = InvalidItem(f"Item {number:,} was refused: {error}. {progress}")
        else:
            cause = error if isinstance(error, WakeqError) else describe(error)
            failure = PublishError(f"publish_many stopped: {cause}. {progress}")
        failure.stored = self.items_stored
        return failure

    def _progress(self) -> str:
        return f"The first {self.items_stored:,} items are stored in queue {self._queue_name!r}"

    def _start_timer(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(LINGER, self._store_part_filled)

    def _store_part_filled(self) -> None:
        if self._caller_left:
            return
        self._count_finished()
        if not (self._put_error or self._is_full()):
            try:
                for encoded in self.packer.flush():
                    self._start_put(encoded)
            except PublishError as error:
                self._put_error = error
        if self._put_error:
            # The source's next item then reaches `store`, which raises the error.
            self.packer.stop_packing()
        else:
            self._start_timer()

    def _start_put(self, encoded: EncodedPack) -> None:
        size = sum(map(len, encoded.pack.bodies))
        self._puts.append(_Put(self.sender.put(encoded, self._due), len(encoded.pack), size))
        self._bytes_under_way += size

    def _is_full(self) -> bool:
        too_many = len(self._puts) >= _MAX_PUTS_UNDER_WAY
        return too_many or self._bytes_under_way > _MAX_BYTES_UNDER_WAY

    async def _finish_oldest(self) -> None:
        await asyncio.wait([self._puts[0].result])
        self._count_finished()

    def _count_finished(self) -> None:
        while self._puts and self._puts[0].result.done():
            put = self._puts.popleft()
            self._bytes_under_way -= put.size
            try:
                stored, _ = put.result.result()
            except Exception as error:
                self._put_error = self._put_error or error
            else:
                self.latest = max(self.latest or stored, stored)
                if not self._put_error:
                    self.items_stored += put.items
