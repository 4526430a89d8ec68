"""Looks into queues and topics, and repairs them: depth, pausing, dead letters, subscribers."""

import asyncio
import contextlib
import heapq
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, TypeVar, Unpack

from pubsub import bare
from pubsub.client import AsyncClient
from pubsub.dead_letters import (
    EVERY_LETTER,
    DeadLetter,
    DeadLetterScan,
    Selection,
    letters_in,
    load_blob,
    original_text,
    read_leniently,
)
from pubsub.errors import InvalidItem, TableNotFound
from pubsub.headers import NO_HEADERS, Headers
from pubsub.jobs.store import JobStore
from pubsub.keys import KeyState
from pubsub.limits import LimitRows
from pubsub.packing import EncodedPack, fit
from pubsub.queue import Queue
from pubsub.queue_client import POISON, QueueClient
from pubsub.retrier import TIMEOUT
from pubsub.settings import Options
from pubsub.stores.base import MAX_MESSAGES_PER_READ, Message
from pubsub.timers import Timer
from pubsub.topics import LIVE_AFTER, Subscriber, Topic, list_topics, refuse_topic
from pubsub.wire import Pack
from triggers._runtime.blocking import BlockingClient, blocking
from triggers._runtime.clock import Duration, seconds, wall_time
from triggers._runtime.tasks import all_of
from triggers.errors import Unavailable, WakeqError

W = TypeVar("W", bound="Waiting")

_UNCHANGED = object()


@dataclass(frozen=True, slots=True)
class Depth:
    """What a queue holds, delayed and leased work included."""

    messages: int
    items: int
    """An estimate, from the packs that are visible. The `scheduled` part of it is exact."""
    dead_letters: int
    shards: int
    scheduled: int = 0
    """The part of `items` that waits in timers."""
    paused: bool = False
    timers: int = 0
    """The part of `messages` that waits in timers, and so keeps no listener awake."""
    keys: int = 0
    """How many keys have work. Their part of `items` is exact."""


@dataclass(frozen=True, slots=True)
class Waiting:
    """An item in a queue."""

    id: str
    attempts: int
    enqueued_at: datetime
    body: bytes = field(repr=False)
    """Empty if it is in a blob."""
    blob: str | None = None
    headers: Headers = field(default=NO_HEADERS, repr=False)


@dataclass(frozen=True, slots=True)
class ScheduledItem(Waiting):
    """An item in a timer."""

    due_at: datetime = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class Scheduled:
    """What waits for its time. Waits of up to a minute stay in the queue, and are not listed."""

    items: list[ScheduledItem]
    """Earliest first."""
    schedule: str | None = None
    """The expression and time zone of the queue's schedule, if it has one."""
    next_tick: datetime | None = None


@dataclass(frozen=True, slots=True)
class SubscriberState:
    """A subscriber as it is stored, which leaves out its item type."""

    name: str
    queue: Subscriber[Any]
    """Pass it to any other call, such as `dead_letters` or `remove_subscriber`."""
    live: bool
    """Whether it is sure to get every item that is published from now on."""
    depth: Depth


class AsyncAdmin(AsyncClient):
    """Takes the same settings as a publisher. With records off, it sees no timers and no pause.

    Only `redrive` and `add_subscriber` create a queue. Only `redrive`, `pause` and `resume` use the
    bus, and `purge` if it cancels a job, which may also create that job's `then` queue.
    """

    async def depth(self, queue: Queue[Any]) -> Depth:
        looks: list[Awaitable[Any]] = [
            self._look_into(queue),
            self._count_timers(queue),
            self.is_paused(queue),
        ]
        (counts, dead, sample), (timers, scheduled), paused = await all_of(looks)
        messages, packs = sum(counts), [pack for pack in sample if not pack.turns]
        has_turns, may_hide_turns = len(packs) < len(sample), timers or (messages and not sample)
        keys: list[KeyState] = []
        if has_turns or ((queue.key or may_hide_turns) and await self._has_keys(queue)):
            keys = await self._key_states(queue)
        # A key that waits for long has its turn in a timer, which stands for the key's first item.
        counted = min(scheduled, sum(1 for key in keys if key.waits_for))
        in_keys = sum(key.items for key in keys) - counted
        per_hidden_message = 0 if keys else 1  # Where keys have work, messages hold their turns.
        per_message = sum(map(len, packs)) / len(sample) if sample else per_hidden_message
        items = round(messages * per_message) + scheduled + in_keys
        return Depth(
            messages + timers, items, dead, len(counts), scheduled, paused, timers, len(keys)
        )

    async def busiest_keys(self, queue: Queue[Any], limit: int = 10) -> list[KeyState]:
        """The keys with the most unfinished items, most first. The queue need not declare `key`."""
        _check_limit(limit)
        self._connection().require_records("Listing keys")
        return heapq.nlargest(limit, await self._key_states(queue), key=lambda key: key.items)

    async def pause(self, queue: Queue[Any]) -> None:
        """Make listeners finish what they are running and start no more, until `resume`.

        The queue still takes items, and stays paused across restarts.
        """
        await self._connection().timers(queue, "Pausing a queue").set_paused(True)

    async def resume(self, queue: Queue[Any]) -> None:
        await self._connection().timers(queue, "Resuming a queue").set_paused(False)

    async def is_paused(self, queue: Queue[Any]) -> bool:
        refuse_topic(queue, "be paused")
        if (connection := self._connection()).records:
            with contextlib.suppress(TableNotFound):
                return (await connection.timers(queue).status()).paused
        return False

    async def scheduled(self, queue: Queue[Any], limit: int = 32) -> Scheduled:
        """The first `limit` items that wait in timers, and the schedule. Changes nothing."""
        _check_limit(limit)
        timers = self._connection().timers(queue, "Listing what is scheduled")
        try:
            schedule = await timers.schedule()
        except TableNotFound:
            return Scheduled([])
        items: list[ScheduledItem] = []
        async for timer in self._timers(queue, min(limit + 1, 100)):
            if len(items) >= limit:
                break
            if (pack := await self._pack_in(queue, timer)) and not pack.turns:
                items += _waiting(pack, ScheduledItem, due_at=_datetime(timer.due))
        if schedule is None:
            return Scheduled(items[:limit])
        return Scheduled(items[:limit], schedule.fingerprint, _datetime(schedule.due))

    async def shards(self, queue: Queue[Any], *, patience: Duration = TIMEOUT) -> int:
        """How many shards exist, or 0. `patience` is the timeout for storage's first answer."""
        client = self._existing(queue)
        # The search reads a refused request as a missing shard, so ask once in a way that raises.
        await client.count(0, seconds(patience, "patience"))
        return len(await client.search(0))

    async def peek(self, queue: Queue[Any], limit: int = 32) -> list[Waiting]:
        """Items that are ready to run, from each shard's first 32 messages. Changes nothing.

        If keys are waiting for their turn, the first items of some keys follow.
        """
        _check_limit(limit)
        client = self._existing(queue)
        counts = await client.count_all(1, search=True)
        packs = await self._sample(client, counts, max(1, limit))
        items = [item for pack in packs if not pack.turns for item in _waiting(pack, Waiting)]
        if any(pack.turns for pack in packs) and (connection := self._connection()).records:
            async for pack in connection.keys(queue).packs(rows_per_key=max(1, limit)):
                items += _waiting(pack, Waiting)
                if len(items) >= limit:
                    break
        return items[:limit]

    async def purge(
        self, queue: Queue[Any], on_progress: Callable[[int], object] | None = None
    ) -> int:
        """Delete every message, timer and key. Returns about how many messages there were.

        Jobs that have not ended are cancelled. The dead letters, the schedule and a pause all stay.
        While a long purge goes on, `on_progress` is called with the number of messages left.
        """
        client = self._existing(queue)
        # Rows go first, so that a timer that fires meanwhile is cleared from the queue.
        steps: list[Awaitable[Any]] = [client.count_all(1, search=True), self._purge_rows(queue)]
        counts, timers = await all_of(steps)

        async def report() -> None:
            if on_progress:
                with contextlib.suppress(Unavailable):  # A missed report must not end the purge.
                    on_progress(sum(await client.count_all(len(counts), search=False, timeout=0)))

        await all_of([client.clear(shard, report) for shard in range(len(counts))])
        # A key that got work meanwhile may just have lost its turn, and a new job its message.
        await all_of([self._purge_keys(queue), self._cancel_jobs(queue)])
        messages: int = sum(counts) + timers
        return messages

    async def dead_letters(
        self,
        queue: Queue[Any],
        ids: Collection[str] | None = None,
        *,
        reason: str | None = None,
        older_than: Duration | None = None,
        limit: int | None = None,
    ) -> list[DeadLetter]:
        """The dead letters that have these ids, this text in their reason, and this age.

        With no condition, that is all of them. Bodies in blobs are loaded only if ids are given.
        """
        if limit is not None:
            _check_limit(limit)
        client, selection = self._existing(queue), Selection.checked(ids, reason, older_than)
        letters: list[DeadLetter] = []
        for message in await self._dead_messages(client, selection, limit):
            pack = read_leniently(message, queue)
            if chosen := selection.indexes_in(pack):
                if ids is not None:
                    await load_blob(client, pack)
                letters += letters_in(queue, pack.piece(chosen))
        return letters[:limit]

    async def redrive(
        self,
        queue: Queue[Any],
        ids: Collection[str] | None = None,
        *,
        reason: str | None = None,
        older_than: Duration | None = None,
        item: object = _UNCHANGED,
    ) -> int:
        """Queue dead letters again, with the same ids and fresh attempts. Returns how many.

        `item` replaces the item of the one dead letter that `ids` names. In a bare queue each is a
        new message, and so takes that message's id.
        """
        client, sender = self._existing(queue), self._connection().sender(queue)
        selection = Selection.checked(ids, reason, older_than)
        new_body = None if item is _UNCHANGED else _encode_replacement(queue, selection, item)

        async def requeue(message: Message, pack: Pack, scan: DeadLetterScan) -> None:
            blob, text = pack.blob, None
            if new_body is not None:
                pack = replace(pack, bodies=[new_body], blob=None, blob_bytes=0, bare=None)
                pack.coded, pack.typed = False, queue.is_typed
            elif pack.death or pack.ids != [message.id]:
                text = await original_text(client, pack)
            else:  # Another consumer put this bare or unreadable message here: move it as it is.
                text = message.text
            if text is None:
                packs = _with_fresh_attempts(pack, queue.format)
            else:
                packs = [EncodedPack(replace(pack, attempts=0, death=None), text)]
            latest, _ = max(await all_of([sender.put(encoded) for encoded in packs]))
            await sender.wait_until_covered(latest)
            await scan.remove(message)
            if blob and (text is not None or new_body is not None):  # Nothing names it now.
                await client.delete_blob(blob)

        return await self._for_each_dead(queue, selection, requeue)

    async def purge_dead(
        self,
        queue: Queue[Any],
        ids: Collection[str] | None = None,
        *,
        reason: str | None = None,
        older_than: Duration | None = None,
    ) -> int:
        """Delete dead letters, and their blobs. Returns how many."""

        async def delete(message: Message, pack: Pack, scan: DeadLetterScan) -> None:
            await scan.remove(message)
            if pack.blob:
                await self._existing(queue).delete_blob(pack.blob)

        return await self._for_each_dead(queue, Selection.checked(ids, reason, older_than), delete)

    async def clear_orphans(self, queue: Queue[Any], older_than: Duration = 3600) -> int:
        """Delete blobs that no message names, as a crash or a purge leaves them. Returns how many.

        Hidden messages cannot be searched, so the queue must be empty. Younger blobs are spared
        because their messages may be on the way. So are those of timers and keys, which an admin
        sees only with records on: give it the same setting as the queue's publishers and listeners.
        """
        client = self._existing(queue)
        cutoff = wall_time() - seconds(older_than, "older_than")
        old = [blob.name async for blob in client.blobs.scan(queue.name) if blob.created <= cutoff]
        if not old:
            return 0
        # Items move between timers and the queue, so each is looked at twice, in turns.
        in_rows = await self._blobs_in_rows(queue)
        before = await client.count_all(1, search=True)
        dead = await self._dead_messages(client)
        in_rows |= await self._blobs_in_rows(queue)
        after = await client.count_all(1, search=True)
        if any(before + after) or await client.count(POISON) != len(dead):
            raise WakeqError(f"Queue {queue.name!r} is in use; clear orphans when it is empty")
        if not all(bare.is_bare(message) or read_leniently(message).death for message in dead):
            raise WakeqError(f"Queue {queue.name!r} has dead letters that this wakeq cannot read")
        # A listener on the dead letters has dead letters of its own, which keep this queue's blobs.
        dead += await self._dead_messages(self._existing(Queue(queue.poison_name)))
        named = {read_leniently(message).blob for message in dead} | in_rows
        orphans = [name for name in old if name not in named]
        for name in orphans:
            await client.delete_blob(name)
        return len(orphans)

    async def topics(self) -> list[Topic[Any]]:
        """Every topic in the account that has a subscriber, by name."""
        connection = self._connection()
        try:
            topics = await list_topics(connection.require_records("Listing topics"))
        except TableNotFound:
            return []
        rows = await all_of([connection.subscribers(topic).rows() for topic in topics])
        return [topic for topic, subscribers in zip(topics, rows, strict=True) if subscribers]

    async def subscribers(self, topic: Topic[Any]) -> list[SubscriberState]:
        """The topic's subscribers, by name, each with its depth."""
        if not isinstance(topic, Topic):
            raise TypeError(f"expected a Topic, not {type(topic).__name__}")
        connection = self._connection()
        try:
            rows = await connection.subscribers(topic).rows()
        except TableNotFound:
            return []
        now = await connection.now()

        async def state(subscriber: Subscriber[Any], live_at: float | None) -> SubscriberState:
            name, live = subscriber.subscriber_name, live_at is not None and live_at <= now
            queue = topic.subscriber(name, shards=subscriber.shards)
            return SubscriberState(name, queue, live, await self.depth(queue))

        return await all_of([state(row.subscriber, row.live_at) for row in rows])

    async def add_subscriber(self, subscriber: Subscriber[Any], *, wait: bool = True) -> float:
        """Make it collect its topic's items, and wait until it is live. It is safe to repeat.

        Returns the seconds that are left until it is live, which is 0 unless `wait` is false.
        """
        _check_subscriber(subscriber)
        connection = self._connection()
        client = connection.queue_client(subscriber)
        live_in = await connection.subscribers(subscriber.topic).add(subscriber, client)
        if not wait:
            return live_in
        await asyncio.sleep(live_in)
        return 0

    async def remove_subscriber(self, subscriber: Subscriber[Any], *, purge: bool = False) -> bool:
        """Stop it from collecting items. Returns whether the topic had it.

        What it has collected stays. With `purge`, this waits until every publisher knows, and then
        deletes its items and dead letters. A listener that starts for it adds it again.
        """
        _check_subscriber(subscriber)
        existed = await self._connection().subscribers(subscriber.topic).remove(subscriber)
        if purge:
            await asyncio.sleep(LIVE_AFTER)
            await self.purge(subscriber)
            await self.purge_dead(subscriber)
        return existed

    def _existing(self, queue: Queue[Any]) -> QueueClient:
        return self._connection().queue_client(queue, only_existing=True)

    async def _look_into(self, queue: Queue[Any]) -> tuple[list[int], int, list[Pack]]:
        """Each shard's count, that of the dead letters, and some visible packs."""
        client = self._existing(queue)
        (first, dead), others = await all_of(
            [all_of([client.count(0), client.count(POISON)]), client.search(1)]
        )
        counts = [first, *others]
        return counts, dead, await self._sample(client, counts, 8)

    async def _count_timers(self, queue: Queue[Any]) -> tuple[int, int]:
        """How many there are, and how many items they hold."""
        items = [timer.items async for timer in self._timers(queue, 1000, with_data=False)]
        return len(items), sum(items)

    async def _purge_rows(self, queue: Queue[Any]) -> int:
        """Gives how many messages were in timers."""
        if not (records := (connection := self._connection()).records):
            return 0
        steps: list[Awaitable[int | None]] = [
            connection.timers(queue).purge(),
            LimitRows(records, queue.name).forget_deferred(),
            self._purge_keys(queue),
        ]
        with contextlib.suppress(TableNotFound):
            return (await all_of(steps))[0] or 0
        return 0

    async def _purge_keys(self, queue: Queue[Any]) -> None:
        if await self._has_keys(queue):
            await self._connection().keys(queue).purge()

    async def _cancel_jobs(self, queue: Queue[Any]) -> None:
        if (connection := self._connection()).records:
            with contextlib.suppress(TableNotFound):
                await JobStore(connection, queue).cancel_all()

    async def _has_keys(self, queue: Queue[Any]) -> bool:
        """Whether it may have some. An admin's `Queue` need not declare `key`."""
        if not (connection := self._connection()).records:
            return False
        return queue.key is not None or await connection.keys(queue).were_used()

    async def _timers(
        self, queue: Queue[Any], page: int, *, with_data: bool = True
    ) -> AsyncIterator[Timer]:
        """Every timer that holds items, earliest first."""
        if (connection := self._connection()).records:
            with contextlib.suppress(TableNotFound):
                async for timers in connection.timers(queue).pages(page, with_data=with_data):
                    for timer in timers:
                        if timer.items:
                            yield timer

    async def _pack_in(self, queue: Queue[Any], timer: Timer) -> Pack | None:
        if (data := await self._connection().timers(queue).message_of(timer)) is None:
            return None
        message = Message(timer.id, data.decode(errors="replace"), "", 0, wall_time())
        return read_leniently(message, queue)

    async def _blobs_in_rows(self, queue: Queue[Any]) -> set[str]:
        blobs = set()
        for owner in queue, Queue(queue.poison_name):  # Their listeners share blobs.
            async for timer in self._timers(owner, 100):
                if timer.items == 1 and (pack := await self._pack_in(owner, timer)) and pack.blob:
                    blobs.add(pack.blob)
            if (connection := self._connection()).records:
                blobs |= {pack.blob async for pack in connection.keys(owner).packs() if pack.blob}
        return blobs

    async def _key_states(self, queue: Queue[Any]) -> list[KeyState]:
        connection = self._connection()
        return await connection.keys(queue).states() if connection.records else []

    async def _sample(self, client: QueueClient, counts: list[int], limit: int) -> list[Pack]:
        limit = min(limit, MAX_MESSAGES_PER_READ)
        pages = await all_of([client.peek(shard, limit) for shard, n in enumerate(counts) if n])
        return [read_leniently(message, client.queue) for page in pages for message in page]

    async def _dead_messages(
        self, client: QueueClient, selection: Selection = EVERY_LETTER, limit: int | None = None
    ) -> list[Message]:
        """Enough of them to hold the first `limit` letters that are selected."""
        messages = await client.peek(POISON, MAX_MESSAGES_PER_READ)
        most = limit if selection == EVERY_LETTER else None
        if len(messages) < MAX_MESSAGES_PER_READ or (most is not None and most <= len(messages)):
            return messages
        async with DeadLetterScan(client) as scan:
            return [one async for page in scan.pages(most, selection.sought_ids) for one in page]

    async def _for_each_dead(
        self,
        queue: Queue[Any],
        selection: Selection,
        act: Callable[[Message, Pack, DeadLetterScan], Awaitable[None]],
    ) -> int:
        client = self._existing(queue)

        async def visit(message: Message, scan: DeadLetterScan) -> int:
            pack = read_leniently(message, queue)
            if not ((chosen := selection.indexes_in(pack)) and await scan.hold(message)):
                return 0
            # Another consumer may have put a whole pack here.
            if others := sorted(set(range(len(pack))).difference(chosen)):
                await client.put_pack(POISON, pack.piece(others))
            await act(message, pack.piece(chosen), scan)
            return len(chosen)

        total = 0
        async with DeadLetterScan(client) as scan:
            async for page in scan.pages(ids=selection.sought_ids):
                total += sum(await all_of([visit(message, scan) for message in page]))
        return total


def _waiting(pack: Pack, kind: type[W], **more: datetime) -> list[W]:
    enqueued_at = _datetime(pack.enqueued)
    return [
        kind(id, pack.attempts, enqueued_at, body, pack.blob, headers, **more)
        for id, body, headers in pack.items()
    ]


def _datetime(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)


def _with_fresh_attempts(pack: Pack, format: str) -> list[EncodedPack]:
    # It keeps its enqueue time. The delay keeps its time as a dead letter out of the latency
    # metric.
    waited = max(0, round(wall_time() - pack.enqueued))
    fresh = replace(pack, attempts=0, crashes=0, blames=0, death=None, delay=waited)
    if not pack.headers:
        with contextlib.suppress(InvalidItem):  # What no bare message can hold stays in a pack.
            return fit(fresh, format)
    return fit(fresh)


def _check_subscriber(subscriber: object) -> None:
    if not isinstance(subscriber, Subscriber):
        raise TypeError(
            f'expected a subscriber such as topic.subscriber("billing"), not {subscriber!r}'
        )


def _check_limit(limit: int) -> None:
    if not (isinstance(limit, int) and limit >= 0):
        raise ValueError(f"limit must be a count of items, not {limit!r}")


def _encode_replacement(queue: Queue[Any], selection: Selection, item: object) -> bytes:
    if len(selection.ids or ()) != 1:
        raise ValueError("item= replaces one dead letter's item, so give exactly one id")
    try:
        body = queue.codec.encode(item)
        if queue.format != "wakeq":
            bare.encode(body, queue.format)
    except InvalidItem as error:
        raise InvalidItem(f"Queue {queue.name!r} refused the new item: {error}") from None
    return body


class Admin(BlockingClient[AsyncAdmin]):
    """`AsyncAdmin`, blocking."""

    def __init__(self, **options: Unpack[Options]) -> None:
        client = AsyncAdmin(**options)
        super().__init__(client, finalize=client._disconnect)

    @property
    def requests(self) -> int:
        """The storage requests made so far."""
        return self._client.requests

    depth = blocking(AsyncAdmin.depth)
    busiest_keys = blocking(AsyncAdmin.busiest_keys)
    pause = blocking(AsyncAdmin.pause)
    resume = blocking(AsyncAdmin.resume)
    is_paused = blocking(AsyncAdmin.is_paused)
    scheduled = blocking(AsyncAdmin.scheduled)
    shards = blocking(AsyncAdmin.shards)
    peek = blocking(AsyncAdmin.peek)
    purge = blocking(AsyncAdmin.purge)
    dead_letters = blocking(AsyncAdmin.dead_letters)
    redrive = blocking(AsyncAdmin.redrive)
    purge_dead = blocking(AsyncAdmin.purge_dead)
    clear_orphans = blocking(AsyncAdmin.clear_orphans)
    topics = blocking(AsyncAdmin.topics)
    subscribers = blocking(AsyncAdmin.subscribers)
    add_subscriber = blocking(AsyncAdmin.add_subscriber)
    remove_subscriber = blocking(AsyncAdmin.remove_subscriber)
