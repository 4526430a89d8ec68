"""Topics: their declarations, the rows that list their subscribers, and the sender that fans out.

1. A subscriber is an ordinary queue, and a row in its topic's partition.
2. A publisher reads those rows, and may use what it read for one cover.
3. It packs items once, and puts each message in every subscriber's queue.

So once a row has existed for a cover, no publisher can be using a list without it: the subscriber
is live. See docs/wire-format.md for the rows.
"""

import asyncio
import contextlib
import hashlib
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

import orjson

from pubsub.codec import Codec
from pubsub.cover import Instant, Stored
from pubsub.errors import Conflict, NotAnnounced, PublishError, StorageFull
from pubsub.packing import EncodedPack
from pubsub.queue import Queue
from pubsub.queue_client import QueueClient
from pubsub.records import RecordClient
from pubsub.sender import Due, Outage, QueuedPack, Sender, SendTasks, Unreported, resolve
from pubsub.stores.base import ABSENT, Row, Write
from pubsub.wire import Pack
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.text import describe
from triggers.errors import ConfigurationError, Unavailable
from triggers.events import MAX_COVER

if TYPE_CHECKING:
    from typing_extensions import TypeForm

log = get_logger("wakeq.publisher")

T = TypeVar("T")
Narrower = TypeVar("Narrower")

CACHE_TIME = MAX_COVER
"""For how long a publisher may use a list of subscribers, from before it asked for it."""
LIVE_AFTER = CACHE_TIME + 2
"""The extra time allows for error in two processes' estimates of the store's clock."""

_TOPICS = "topics"
"""The partition that lists every topic that has had a subscriber."""
_SUBSCRIBER_NAME = re.compile(r"(?=.{1,63}\Z)[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*")
_LONGEST_TURN = 0.1
_WHILE_NO_SUBSCRIBER = Backoff(0.25, CACHE_TIME)


class NoSubscribers(PublishError):
    """The topic has no subscriber, so nothing was stored."""


class SubscribersFailed(PublishError):
    """Some subscribers' copies are not known to be stored. The others' are."""

    def __init__(self, message: str, failed: dict[str, Exception] | None = None) -> None:
        super().__init__(message)
        self.failed = failed or {}
        """The error for each of them, by name."""


class Topic(Queue[T]):
    """Publish to it as to a queue, and each of its subscribers gets every item.

    `id` and `codec` are as for a `Queue`. With `allow_no_subscribers`, items are dropped while
    there is no subscriber. Without it, to publish then is an error.
    """

    @overload
    def __init__(
        self,
        name: str,
        item_type: "type[T] | TypeForm[T]",
        *,
        id: Callable[[T], object] | None = None,
        codec: Codec[T] | None = None,
        allow_no_subscribers: bool = False,
    ) -> None: ...

    @overload
    def __init__(
        self: "Topic[Any]",
        name: str,
        *,
        id: Callable[[Any], object] | None = None,
        codec: Codec[Any] | None = None,
        allow_no_subscribers: bool = False,
    ) -> None: ...

    def __init__(
        self,
        name: str,
        item_type: Any = Any,
        *,
        id: Callable[[T], object] | None = None,
        codec: Codec[T] | None = None,
        allow_no_subscribers: bool = False,
    ) -> None:
        super().__init__(name, item_type, id=id, codec=codec)
        self.allow_no_subscribers = allow_no_subscribers

    def __repr__(self) -> str:
        return f"Topic({self.name!r})"

    @overload
    def subscriber(self, name: str, *, shards: int = 1) -> "Subscriber[T]": ...

    @overload
    def subscriber(
        self, name: str, item_type: "type[Narrower] | TypeForm[Narrower]", *, shards: int = 1
    ) -> "Subscriber[Narrower]": ...

    def subscriber(
        self, name: str, item_type: Any = None, *, shards: int = 1, key: object = None
    ) -> "Subscriber[Any]":
        """Declare a subscriber, which does no I/O. It may read items as a narrower `item_type`."""
        if key is not None:
            raise TypeError(
                f"A subscriber of topic {self.name!r} cannot have key=, since a publisher cannot "
                "compute its keys. Give its handler an output= queue that has the key"
            )
        return Subscriber(self, name, self.item_type if item_type is None else item_type, shards)


class _SubscriberQueueName(str):
    """Logs and errors quote a queue's name. This one then shows as `'orders/billing'`."""

    label: str

    def __repr__(self) -> str:
        return repr(self.label)


class Subscriber(Queue[T]):
    """The queue in which one subscriber's copies wait. `Topic.subscriber` makes it."""

    def __init__(self, topic: Topic[Any], name: str, item_type: Any, shards: int) -> None:
        if not (isinstance(name, str) and _SUBSCRIBER_NAME.fullmatch(name)):
            raise ValueError(
                f"{name!r} is no subscriber name: use 1 to 63 letters, digits and single hyphens, "
                "with no hyphen at either end"
            )
        self.topic, self.subscriber_name = topic, name.lower()
        queue_name = _queue_name(topic.name, self.subscriber_name)
        super().__init__(queue_name, item_type, shards=shards, codec=topic.own_codec)
        self.name = stored = _SubscriberQueueName(self.name)
        stored.label = f"{topic.name}/{self.subscriber_name}"

    def shard_name(self, shard: int) -> str:
        return str(super().shard_name(shard))  # What is said about storage gives the stored name.

    def __repr__(self) -> str:
        return f"{self.topic!r}.subscriber({self.subscriber_name!r})"


def _queue_name(topic: str, subscriber: str) -> str:
    # The digest tells a-b and c from a and b-c. Its "s" keeps it from reading as a shard's number.
    digest = hashlib.sha256(f"{topic}/{subscriber}".encode()).hexdigest()[:12]
    return f"{topic}-{subscriber}"[:40].rstrip("-") + f"-s{digest}"


def refuse_topic(queue: object, action: str) -> None:
    """`action` completes "cannot ...", as in "take a job"."""
    if isinstance(queue, Topic):
        raise TypeError(
            f"Topic {queue.name!r} holds no items of its own, so it cannot {action}. "
            'Use one of its subscribers, as in topic.subscriber("billing")'
        )


# The rows


class SubscriberRow(NamedTuple):
    subscriber: Subscriber[Any]
    live_at: float | None
    """By the store's clock. None until someone has seen that the row exists."""
    version: str

    @classmethod
    def read(cls, topic: Topic[Any], row: Row) -> "SubscriberRow":
        try:
            fields = orjson.loads(row.data)
            subscriber = topic.subscriber(row.key, shards=fields["shards"])
            live_at = fields.get("live_at")
            return cls(subscriber, None if live_at is None else float(live_at), row.version)
        except (ValueError, TypeError, KeyError) as error:
            # To skip the row would lose that subscriber's items.
            raise ConfigurationError(
                f"The row of subscriber {row.key[:70]!r} of topic {topic.name!r} is invalid: "
                f"{describe(error)}. Remove that subscriber, and add it again"
            ) from None


class Subscribers:
    """One topic's rows, and a connection's cache of them."""

    def __init__(self, records: RecordClient, name: str, tasks: SendTasks) -> None:
        self._records, self._tasks, self._topic = records, tasks, Topic(name)
        self._partition = f"{_TOPICS}:{name}"
        self._cached: list[Subscriber[Any]] = []
        self._reading: asyncio.Future[None] | None = None
        self.stop_waiting = asyncio.Event()
        """A listener sets it at shutdown, for outputs that wait for a first subscriber."""
        self.forget()

    async def rows(self) -> list[SubscriberRow]:
        rows = await self._records.scan(self._partition)
        return [SubscriberRow.read(self._topic, row) for row in rows]

    async def current(self) -> list[Subscriber[Any]]:
        """At least every subscriber that was live when this was called."""
        asked = Instant(monotonic(), wall_time())
        # A suspended machine stops the first clock, and the second may be set back.
        while not (asked.monotonic < self._until.monotonic and asked.wall < self._until.wall):
            if not self._reading or self._reading.done():  # Callers share one request.
                self._reading = asyncio.get_running_loop().create_future()
                self._tasks.puts.spawn(resolve([self._reading], self._read))
            await asyncio.shield(self._reading)
            asked = asked._replace(wall=min(asked.wall, wall_time()))
        return self._cached

    def forget(self) -> None:
        self._until = Instant(-math.inf, -math.inf)

    async def add(self, subscriber: Subscriber[Any], client: QueueClient) -> float:
        """Safe to repeat, which costs one read. Gives the seconds until it is live, or 0."""
        name = subscriber.subscriber_name
        while True:
            row = await self._records.get(self._partition, name)
            stored = SubscriberRow.read(self._topic, row) if row else None
            now = await self._records.now()
            live_at = stored.live_at if stored else None
            if not stored or stored.subscriber.shards != subscriber.shards:
                # This creates the queue or raises, so that no row names a queue that is missing.
                await client.count(subscriber.shards - 1)
                await self._records.commit(_TOPICS, [Write(self._topic.name, b"")])
            elif live_at is None:
                # A commit may take any time, so the wait counts from when the row was seen.
                live_at = now + LIVE_AFTER
            else:
                return max(0, live_at - now)
            data = orjson.dumps({"shards": subscriber.shards, "live_at": live_at})
            write = Write(name, data, stored.version if stored else ABSENT)
            with contextlib.suppress(Conflict):
                await self._records.commit(self._partition, [write])
            self.forget()

    async def remove(self, subscriber: Subscriber[Any]) -> bool:
        """Gives whether there was such a subscriber."""
        if row := await self._records.get(self._partition, subscriber.subscriber_name):
            await self._records.commit(self._partition, [Write(row.key, None)])
            self.forget()
        return row is not None

    async def _read(self) -> None:
        until = Instant(monotonic() + CACHE_TIME, wall_time() + CACHE_TIME)
        self._cached = [row.subscriber for row in await self.rows()]
        self._until = until


async def list_topics(records: RecordClient) -> list[Topic[Any]]:
    """Every topic in the account that has had a subscriber."""
    return [Topic(row.key) for row in await records.scan(_TOPICS)]


# Fanning out


class _FanOut:
    """The `Destination` that passes each message to the sender of every subscriber."""

    def __init__(
        self,
        topic: Topic[Any],
        subscribers: Subscribers,
        sender_for: Callable[[Queue[Any]], Sender],
    ) -> None:
        self._topic, self._subscribers, self._sender_for = topic, subscribers, sender_for
        self.latest: dict[Sender, Stored] = {}
        """Each sender's latest copy, until it is known to be covered."""

    async def put(
        self, shard: int, encoded: EncodedPack, due: Due, on_unconfirmed: Callable[[], None]
    ) -> tuple[str, float]:
        subscribers = await self._subscribers.current()
        if not (subscribers or self._topic.allow_no_subscribers):
            self._subscribers.forget()  # The next try then finds a first subscriber at once.
            raise NoSubscribers(
                f"Topic {self._topic.name!r} has no subscriber, so its items would be dropped. "
                "Start a subscriber's listener or run `wakeq provision` first, or declare the "
                "topic with allow_no_subscribers=True"
            )
        errors = await asyncio.gather(*[self._put_copy(one, encoded, due) for one in subscribers])
        names = [subscriber.subscriber_name for subscriber in subscribers]
        if failed := {name: error for name, error in zip(names, errors, strict=True) if error}:
            with contextlib.suppress(NotAnnounced):  # The error may end the process.
                for sender, stored in list(self.latest.items()):
                    await sender.wait_until_covered(stored)
            causes = "; ".join(f"{name!r} ({describe(error)})" for name, error in failed.items())
            raise SubscribersFailed(
                f"Topic {self._topic.name!r} could not store a copy for {len(failed)} of its "
                f"{len(names)} subscribers: {causes}. Publish again; the others then get a repeat",
                failed,
            ) from next(iter(failed.values()))
        return encoded.pack.ids[0], monotonic()

    def trigger_fields(self, work: Unreported, cover: float) -> dict[str, Any]:
        return {}  # Only the subscribers' senders send triggers.

    async def _put_copy(
        self, subscriber: Subscriber[Any], encoded: EncodedPack, due: Due
    ) -> Exception | None:
        if encoded.text is None:  # The put notes its blob in the pack, and each has its own blob.
            encoded = EncodedPack(replace(encoded.pack), None)
        sender = self._sender_for(subscriber)
        try:
            self.latest[sender], _ = await sender.put_now(encoded, due)
        except Exception as error:
            await sender.wait_for_unconfirmed()
            return error
        return None


class TopicSender(Sender):
    """Packs items as any sender does. They are covered once every subscriber's copy is."""

    def __init__(
        self,
        topic: Topic[Any],
        subscribers: Subscribers,
        sender_for: Callable[[Queue[Any]], Sender],
        tasks: SendTasks,
        outage: Outage,
    ) -> None:
        fan_out = _FanOut(topic, subscribers, sender_for)
        super().__init__(topic, fan_out, None, tasks, outage, "")
        self._subscribers, self._latest, self._is_waiting = subscribers, fan_out.latest, False

    async def send(self, pack: Pack) -> None:
        """For a handler's outputs. It also waits for a first subscriber, so their input is kept."""
        tries, stop_waiting = 0, self._subscribers.stop_waiting
        while True:
            try:
                await super().send(pack)
            except NoSubscribers as error:
                if stop_waiting.is_set():
                    raise Unavailable(str(error)) from error
                if not self._is_waiting:
                    log.warning("Outputs wait, and so do their inputs: %s", error)
                self._is_waiting, tries = True, tries + 1
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop_waiting.wait(), _WHILE_NO_SUBSCRIBER.delay(tries))
            except SubscribersFailed as error:
                # A listener rides out an outage, and stops for what waiting will not mend.
                causes = error.failed.values()
                if all(isinstance(cause, Unavailable | StorageFull) for cause in causes):
                    raise Unavailable(str(error)) from error
                raise ConfigurationError(str(error)) from error
            else:
                self._is_waiting = False
                return

    def force_trigger(self, cover: float, items: int = 0) -> Stored:
        refuse_topic(self._queue, "be notified")
        return super().force_trigger(cover, items)

    def cover_unconfirmed(self) -> None:
        for sender in self._latest:
            sender.cover_unconfirmed()

    async def wait_for_unconfirmed(self) -> None:
        for sender in list(self._latest):
            await sender.wait_for_unconfirmed()

    @property
    def refused(self) -> bool:
        return any(sender.refused for sender in self._latest)

    async def wait_for_trigger(self, stored: Stored, timeout: float = math.inf) -> None:
        for sender, latest in list(self._latest.items()):
            await sender.wait_for_trigger(latest, timeout)
            if self._latest.get(sender) is latest:
                del self._latest[sender]

    async def _put_merged(self, batch: list[QueuedPack], due: Due) -> None:
        """A put gives up its turn early, or one failing subscriber would hold up all the others."""
        put = super()._put_merged
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks.puts.spawn(resolve([ended], lambda: put(batch, due)))
        await asyncio.wait([ended], timeout=_LONGEST_TURN)
