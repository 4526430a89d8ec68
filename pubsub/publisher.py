"""Publishes items: each is stored, then covered by a trigger, before the call returns."""

import contextlib
import math
from collections.abc import AsyncIterable, Iterable, Iterator
from typing import Any, Literal, TypeVar, Unpack

from pydantic import BaseModel

from pubsub import tracing
from pubsub.announcer import TIMEOUT
from pubsub.client import AsyncClient, BlockingClient, blocking
from pubsub.connection import Connection
from pubsub.cover import Stored
from pubsub.errors import InvalidItem, NotAnnounced, PublishError
from pubsub.load import Load
from pubsub.packing import Packer, fit, new_id, own_id
from pubsub.queue import Queue, require_queue
from pubsub.sender import Sender
from pubsub.settings import Options
from pubsub.stores.base import MAX_VISIBILITY
from pubsub.wire import Pack
from triggers._runtime.clock import Duration, seconds, wall_clock, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.text import describe
from triggers.errors import ConfigurationError, Unavailable, WakeqError
from triggers.events import MAX_COVER

log = get_logger("wakeq.publisher")

T = TypeVar("T")
OnUnannounced = Literal["raise", "log"]


class AsyncPublisher(AsyncClient):
    """Safe to share between tasks.

    `on_unannounced="log"` returns normally when no trigger gets through. Items stored then may
    wait for the next trigger, if this process ends before the bus is back.
    """

    def __init__(self, *, on_unannounced: OnUnannounced = "raise", **options: Unpack[Options]):
        if on_unannounced not in ("raise", "log"):
            raise ValueError(f"on_unannounced must be 'raise' or 'log', not {on_unannounced!r}")
        super().__init__(**options)
        self._on_unannounced = on_unannounced

    async def publish(self, queue: Queue[T], item: T, *, delay: Duration = 0) -> str:
        """Store one item, to run no sooner than `delay` from now. Returns its id."""
        outbox = self._outbox(queue, delay)
        with tracing.sending(queue.name) as trace:
            try:
                body = queue.codec.encode(item)
                key = own_id(queue, item)
                pack = Pack([key or new_id()], wall_time(), [body], [trace] if trace else None)
                if queue.format == "wakeq":
                    stored, item_id = await outbox.store(pack), pack.ids[0]
                else:
                    stored, item_id = await outbox.put(*fit(pack, queue.format))
            except InvalidItem as error:
                raise InvalidItem(f"Queue {queue.name!r} refused the item: {error}") from None
            except Unavailable as error:
                await outbox.settle_doubt()
                raise PublishError(
                    f"The item is not known to be stored in queue {queue.name!r}, though it may "
                    f"still run: {error}"
                ) from error
            if trace:
                tracing.sent_one(key or item_id)
            await self._cover(outbox, stored, 1)
        return key or item_id

    async def publish_many(
        self,
        queue: Queue[T],
        items: Iterable[T] | AsyncIterable[T],
        *,
        delay: Duration = 0,
        pack: bool = True,
    ) -> int:
        """Stream items into the queue, many to a message. Returns how many.

        A slow source flows too, if it is async: a blocking one holds up the event loop.
        If it stops midway, the `PublishError`'s `stored` says how far it got.
        """
        require_queue(queue)
        with tracing.sending(queue.name) as trace:
            load = await self._begin(queue, items, delay, pack, trace)
            take = load.packer.add
            with _reporting(queue, load, trace):
                try:
                    if isinstance(items, AsyncIterable):
                        async for item in items:
                            if parcels := take(item):
                                await load.add(parcels)
                    else:
                        for item in items:
                            if parcels := take(item):
                                await load.add(parcels)
                except Exception as error:
                    return await self._end(queue, load, error)
                return await self._end(queue, load, None)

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
        outbox = self._outbox(queue, 0)
        demand = outbox.announcer.demand(seconds(cover, "cover", most=MAX_COVER), payload_size)
        await self._cover(outbox, demand, 0)

    async def broadcast(self, event: BaseModel) -> None:
        """Send an event of your own to the observers that are subscribed to its type now."""
        if not (channel := self._connection().channel):
            raise ConfigurationError("Events need a bus, and the bus is set to none")
        await channel.send(event, attempts=5)

    def _connect(self) -> Connection:
        connection = super()._connect()
        connection.open_early()
        return connection

    def _outbox(self, queue: Queue[Any], delay: Duration) -> Sender:
        wait = seconds(delay, "delay")
        if wait > MAX_VISIBILITY:
            raise ValueError(f"delay may be at most 7 days, not {wait:,.0f} seconds")
        return self._connection().sender(queue, math.ceil(wait))

    async def _cover(self, outbox: Sender, stored: Stored, items: int) -> None:
        # With "log", only the first publishes of an outage wait to find out.
        hopeless = self._on_unannounced == "log" and outbox.announcer.in_outage
        try:
            await outbox.announcer.covered(stored, 0 if hopeless else TIMEOUT)
        except NotAnnounced as error:
            error.stored = items
            if self._on_unannounced == "raise":
                raise
            if not hopeless:
                log.warning("%s", error)

    async def _begin(
        self, queue: Queue[T], items: object, delay: Duration, pack: bool, trace: str | None
    ) -> Load[T]:
        outbox = self._outbox(queue, delay)
        one_item = isinstance(items, str | bytes | dict | BaseModel)
        if one_item or not isinstance(items, Iterable | AsyncIterable):
            raise TypeError(f"publish_many takes an iterable of items, not {type(items).__name__}")
        packer = Packer(queue, packed=pack, delay=outbox.delay, clock=wall_clock(), trace=trace)
        return Load(outbox, packer)

    async def _end(self, queue: Queue[T], load: Load[T], error: Exception | None) -> int:
        """Store what came before any error, and cover all that is stored."""
        if not load.failure:
            try:
                await load.add(load.packer.flush())
            except Exception as last_error:
                error = last_error
        await load.finish()
        error = load.failure or error
        if error is None:
            if load.latest:
                await self._cover(load.outbox, load.latest, load.stored)
            return load.stored
        if load.latest:
            load.outbox.ring_in_doubt()
        await load.outbox.settle_doubt()
        raise _stopped_midway(queue, load, error) from error


@contextlib.contextmanager
def _reporting(queue: Queue[Any], load: Load[Any], trace: str | None) -> Iterator[None]:
    """Tell the span, and a cancellation or an interrupt, how far a load got."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception):
            error.add_note(f"{_progress(queue, load)}; later ones may be too.")
        raise
    finally:
        load.abandoned = True
        if trace:
            tracing.sent_many(load.stored)


def _progress(queue: Queue[Any], load: Load[Any]) -> str:
    return f"The first {load.stored:,} items are stored in queue {queue.name!r}"


def _stopped_midway(queue: Queue[Any], load: Load[Any], error: Exception) -> PublishError:
    known = _progress(queue, load)
    rest = "later ones may be too" if load.failure else "no later one is"
    failure: PublishError
    if isinstance(error, InvalidItem):
        failure = InvalidItem(f"Item {load.stored + 1:,} was refused: {error}. {known}; {rest}.")
    else:
        cause = error if isinstance(error, WakeqError) else describe(error)
        failure = PublishError(f"publish_many stopped: {cause}. {known}; {rest}.")
    failure.stored = load.stored
    return failure


class Publisher(BlockingClient[AsyncPublisher]):
    """`AsyncPublisher`, blocking. Safe to share between threads, and to use after a fork."""

    def __init__(self, *, on_unannounced: OnUnannounced = "raise", **options: Unpack[Options]):
        super().__init__(AsyncPublisher(on_unannounced=on_unannounced, **options))

    def publish(self, queue: Queue[T], item: T, *, delay: Duration = 0) -> str:
        """Store one item, to run no sooner than `delay` from now. Returns its id."""
        return self._wait(self._client.publish(queue, item, delay=delay))

    def publish_many(
        self, queue: Queue[T], items: Iterable[T], *, delay: Duration = 0, pack: bool = True
    ) -> int:
        """Stream items into the queue, many to a message. Returns how many.

        A slow source flows too: no item waits long for its message to fill.
        If it stops midway, the `PublishError`'s `stored` says how far it got.
        """
        require_queue(queue)
        # The iterable is read on the caller's thread: a database cursor may work on no other.
        with tracing.sending(queue.name) as trace:
            load = self._wait(self._client._begin(queue, items, delay, pack, trace))
            take = load.packer.add
            with _reporting(queue, load, trace):
                try:
                    for item in items:
                        if parcels := take(item):
                            self._wait(load.add(parcels))
                except Exception as error:
                    return self._wait(self._client._end(queue, load, error))
                return self._wait(self._client._end(queue, load, None))

    notify = blocking(AsyncPublisher.notify)
    broadcast = blocking(AsyncPublisher.broadcast)
