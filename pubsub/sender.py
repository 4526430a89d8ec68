"""Stores messages in a queue, and then sends the triggers that wake its listeners.

1. `store` queues a pack. Packs that arrive while earlier puts are under way share a message.
2. `put_now` hands each message to the `Destination`: a shard, or a feature such as timers.
3. `_send_triggers` sends a trigger, unless an earlier one still covers the message: that is, it
   told listeners to keep looking until after now. A trigger that fails is sent again.
4. `wait_until_covered` returns once listeners are sure to find the message.
"""

import asyncio
import concurrent.futures
import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from pubsub.cover import Cover, Instant, Spread, Stored
from pubsub.errors import NotAnnounced, PublishError
from pubsub.headers import NO_HEADERS
from pubsub.packing import EncodedPack, fit
from pubsub.queue import Queue
from pubsub.queue_client import QueueClient
from pubsub.wire import MAX_PACK_ITEMS, Pack
from triggers._runtime.clock import monotonic, wall_clock, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import Signal, Tasks, all_of
from triggers.channel import RESEND, Channel
from triggers.errors import ConfigurationError, Throttled, WakeqError
from triggers.events import MAX_COVER, CloudQueueWorkDetectedTriggerEvent

log = get_logger("wakeq.publisher")

R = TypeVar("R")

_TRIGGER_TIMEOUT = 5.0
"""How long a publish, or a close, waits for a trigger to get through."""
_HANDLER_TRIGGER_TIMEOUT = 1.0
_CLOCK_RESOLUTION = 1e-6
_MAX_SHARED_PUTS = 4
_MAX_SHARED_BYTES = 256 * 1024
_ANNOUNCE_DELAY = 0.05
_OPTIONAL_TIMEOUT = 2.0

on_uncovered: ContextVar[Callable[[concurrent.futures.Future[None]], None] | None] = ContextVar(
    "on_uncovered", default=None
)
"""Where this is set, an outage of the bus does not fail a publish.

The function is called on the publisher's event loop, before the publish returns. It gets a future
that completes once the items are covered, or fails with `NotAnnounced` if the publisher closes or
the bus refuses for good. A listener sets it for its handlers, and keeps their input until then.
"""


class Due(NamedTuple):
    """When items are to run: `delay` seconds after they are stored, or else `at` a time."""

    delay: int = 0
    at: float | None = None
    """By the store's clock. `delay` is then how far off that was when the caller asked."""


NOW = Due()


class QueuedPack(NamedTuple):
    pack: Pack
    due: Due
    size: int
    result: asyncio.Future[Stored]


@dataclass(slots=True)
class Unreported:
    """What has been stored since the last trigger, which tells listeners where to read."""

    items: int = 0
    messages: int = 0
    shards: set[int] = field(default_factory=set)
    first_due: float = math.inf
    """On the monotonic clock."""

    def add_message(self, shard: int, items: int, due_at: float) -> None:
        self.items += items
        self.messages += 1
        self.shards.add(shard)
        self.first_due = min(self.first_due, due_at)


class PutBlocking(NamedTuple):
    shard: int
    is_covered: bool
    """If not, the caller must go on to `Sender.cover`, on the event loop."""


class Destination(Protocol):
    """Where a sender stores its messages, and what its triggers say of them."""

    async def put(
        self, shard: int, encoded: EncodedPack, due: Due, on_unconfirmed: Callable[[], None]
    ) -> tuple[str, float]:
        """Store a message. Gives its id, and when it is due on the monotonic clock."""

    def trigger_fields(self, work: Unreported, cover: float) -> dict[str, Any]: ...


class InQueue:
    """The queue itself, where each message is hidden for `delay` seconds, or `until` a time."""

    def __init__(self, client: QueueClient, delay: int, until: float = math.inf) -> None:
        self._client, self._longest_delay, self._until = client, delay, until

    async def put(
        self, shard: int, encoded: EncodedPack, due: Due, on_unconfirmed: Callable[[], None]
    ) -> tuple[str, float]:
        delay = self._delay()
        return await self._client.put(shard, encoded, delay, on_unconfirmed), monotonic() + delay

    def is_throttled(self, shard: int) -> bool:
        return self._client.is_throttled(shard)

    def put_blocking(self, shard: int, text: str) -> bool:
        return self._client.put_blocking(shard, text)

    def trigger_fields(self, work: Unreported, cover: float) -> dict[str, Any]:
        delay = self._delay()
        return {
            "payload_size": work.items,
            "messages": work.messages,
            "stored_on": tuple(sorted(work.shards)),
            "due_in": max(0, min(delay, work.first_due - monotonic())),
            "due_until": delay and delay + cover,
        }

    def _delay(self) -> int:
        return math.ceil(max(0, min(self._longest_delay, self._until - monotonic())))


@dataclass(slots=True)
class Outage:
    """What all of a connection's senders know about a bus that accepts no triggers."""

    since: float = math.inf
    """When the first trigger was sent after the last that got through, if one has been."""
    logged: bool = False


class Sender:
    """Sends to one destination of one queue. No item is held back to wait for others."""

    def __init__(
        self,
        queue: Queue[Any],
        destination: Destination,
        channel: Channel | None,
        tasks: "SendTasks",
        outage: Outage,
        account: str,
    ) -> None:
        self._channel, self._tasks, self.outage = channel, tasks, outage
        self._queue, self._account, self._destination = queue, account, destination

        self._loop, self.wall_time = asyncio.get_running_loop(), wall_clock()

        self._queued: deque[QueuedPack] = deque()
        self._shared_puts = 0
        self._shared_put_starting = False
        self._spread = Spread(queue.shards)
        self._unconfirmed: Stored | None = None

        self._cover = Cover()
        self._unreported, self._put_back = Unreported(), Unreported()
        self._sending_triggers = False
        self._trigger_ended = Signal()
        self._trigger_error: WakeqError | None = None

    async def send(self, pack: Pack) -> None:
        """Store a pack's items and wait, through any outage of the bus, until they are covered.

        A queue with a bare format gets the items without their headers.
        """
        await self.wait_for_trigger(await self.store(pack))

    async def resend(self, packs: list[EncodedPack], due: Due) -> None:
        """Like `send`, for messages that are stored just as they are, with all their counters."""
        latest, _ = max(await all_of([self.put(encoded, due) for encoded in packs]))
        await self.wait_for_trigger(latest)

    # Storing

    def store(self, pack: Pack, due: Due = NOW) -> asyncio.Future[Stored]:
        """Start to store a new pack's items, perhaps beside others, and then to cover them."""
        size = sum(map(len, pack.bodies))
        if pack.blob or size > _MAX_SHARED_BYTES or b"\n" in pack.bodies[0]:
            return self._tasks.start_put(lambda: self._put_pack(pack, due))
        result: asyncio.Future[Stored] = self._tasks.new_result()
        self._queued.append(QueuedPack(pack, due, size, result))
        self._start_shared_put()
        return result

    def put(self, encoded: EncodedPack, due: Due = NOW) -> asyncio.Future[tuple[Stored, str]]:
        """Start to store one message as it is, and then to cover it. Also gives its id."""
        return self._tasks.start_put(lambda: self.put_now(encoded, due))

    def _start_shared_put(self) -> None:
        if self._queued and not self._shared_put_starting and self._shared_puts < _MAX_SHARED_PUTS:
            self._shared_puts += 1
            self._shared_put_starting = True
            self._tasks.puts.spawn(self._put_queued())

    async def _put_queued(self) -> None:
        self._shared_put_starting = False
        by_due: defaultdict[Due, list[QueuedPack]] = defaultdict(list)
        for queued in self._take_batch():
            by_due[queued.due].append(queued)
        self._start_shared_put()
        try:
            await all_of([self._put_merged(batch, due) for due, batch in by_due.items()])
        finally:
            self._shared_puts -= 1
        self._start_shared_put()

    async def _put_merged(self, batch: list[QueuedPack], due: Due) -> None:
        pack = _merge([queued.pack for queued in batch])
        await resolve([queued.result for queued in batch], lambda: self._put_pack(pack, due))

    def _take_batch(self) -> list[QueuedPack]:
        batch = [self._queued.popleft()]
        items, size = len(batch[0].pack.ids), batch[0].size
        while self._queued and self._queue.format == "wakeq":
            items += len(self._queued[0].pack.ids)
            size += self._queued[0].size
            if items > MAX_PACK_ITEMS or size > _MAX_SHARED_BYTES:
                break
            if self._queued[0].pack.typed != batch[0].pack.typed:  # It holds for a whole pack.
                break
            batch.append(self._queued.popleft())
        return batch

    async def _put_pack(self, pack: Pack, due: Due) -> Stored:
        pack.delay = due.delay
        messages = fit(pack, self._queue.format)
        puts = await all_of([self.put_now(encoded, due) for encoded in messages])
        # Whatever covers the latest message covers those before it.
        latest, _ = max(puts)
        return latest

    async def put_now(self, encoded: EncodedPack, due: Due) -> tuple[Stored, str]:
        """`put`, for a caller that is one of the `SendTasks` already."""
        shard = self._spread.next_shard(len(encoded.pack), monotonic())
        try:
            message_id, due_at = await self._destination.put(
                shard, encoded, due, self.cover_unconfirmed
            )
        except asyncio.CancelledError:
            self.cover_unconfirmed()
            raise
        if isinstance(self._destination, InQueue) and self._destination.is_throttled(shard):
            self._spread.throttled(monotonic())
        return self.cover(shard, len(encoded.pack), due_at), message_id

    def put_blocking(self, pack: Pack) -> PutBlocking | None:
        """Try to store one item on the caller's thread. See `Connection.local_sender`."""
        assert isinstance(self._destination, InQueue)
        # Callers that overlap do better to share a message.
        if self._shared_puts or self._tasks.closed or len(pack.bodies[0]) > _MAX_SHARED_BYTES:
            return None
        if (text := fit(pack)[0].text) is None:
            return None
        shard = self._spread.next_shard(1, self._loop.time())
        try:
            if not self._destination.put_blocking(shard, text):
                return None
            now = Instant(self._loop.time(), self.wall_time())
            return PutBlocking(shard, not self._channel or self._cover.stored_in_cover(now, shard))
        except BaseException:
            call_on(self._loop, self.cover_unconfirmed)
            raise

    def cover(self, shard: int, items: int, due_at: float) -> Stored:
        """A message has been stored. Start a trigger for it, unless it is covered already."""
        stored = self._cover.stored(_now(), shard)
        if not self._cover.covers(stored):
            self._unreported.add_message(shard, items, due_at)
            self._start_triggers()
        return stored

    # Triggering

    async def wait_until_covered(self, stored: Stored) -> None:
        """Raises `NotAnnounced` if the time runs out. The trigger is still tried after that."""
        report = on_uncovered.get()
        try:
            await self.wait_for_trigger(
                stored, _HANDLER_TRIGGER_TIMEOUT if report else _TRIGGER_TIMEOUT
            )
        except NotAnnounced:
            if not report or self.refused or self._tasks.closed:
                raise
            report(self._when_covered(stored))

    async def wait_for_trigger(self, stored: Stored, timeout: float = math.inf) -> None:
        """`timeout` counts from the start of an outage, so only its first publishes wait."""
        began = monotonic()
        while self._channel and not self._cover.covers(stored):
            left = min(began, self.outage.since) + timeout - monotonic()
            if left < _CLOCK_RESOLUTION or self.refused:
                raise NotAnnounced(
                    f"No trigger for queue {self._queue.name!r} got through, so its listeners "
                    f"could not be told: {self._trigger_error or 'the bus did not answer'}. "
                    "Whatever was published is stored and needs no resend. The publisher keeps "
                    "trying until you close it."
                ) from self._trigger_error
            await self._trigger_ended.wait(left if left < math.inf else None)

    def _when_covered(self, stored: Stored) -> concurrent.futures.Future[None]:
        covered: concurrent.futures.Future[None] = concurrent.futures.Future()
        covered.set_running_or_notify_cancel()  # Its receiver cannot cancel it from now on.
        self._tasks.waiting_for_cover.add(covered)

        async def wait() -> None:
            try:
                await self.wait_for_trigger(stored)
            except NotAnnounced as error:
                covered.set_exception(error)
            else:
                covered.set_result(None)
            self._tasks.waiting_for_cover.remove(covered)

        self._tasks.triggers.spawn(wait())
        return covered

    def force_trigger(self, cover: float, items: int = 0) -> Stored:
        """Send a trigger for every shard, even if an earlier one's cover still lasts."""
        self._unreported.items += items
        self._unreported.shards.update(range(self._queue.shards))
        forced = self._cover.force_trigger(cover)
        self._start_triggers()
        return forced

    def cover_unconfirmed(self) -> None:
        """A put that got no answer may still take effect, so make listeners keep looking."""
        self._unconfirmed = self.force_trigger(MAX_COVER)

    async def wait_for_unconfirmed(self) -> None:
        """Give that trigger time to get through, before an error ends the process."""
        if self._unconfirmed:
            with contextlib.suppress(NotAnnounced):
                await self.wait_until_covered(self._unconfirmed)

    def announce(self, shard: int, items: int) -> None:
        """Tell other listeners that this one has put items back on a shard.

        They would find the items in time anyway, so this is tried once and never fails.
        """
        if self._channel and not self._tasks.closed:
            if not self._put_back.messages:
                self._tasks.optional.spawn(self._send_announcement(self._channel))
            self._put_back.add_message(shard, items, monotonic())

    @property
    def refused(self) -> bool:
        """The bus refused the last trigger for a reason that waiting will not mend."""
        return isinstance(self._trigger_error, ConfigurationError)

    @property
    def is_idle(self) -> bool:
        """Whether a new sender would send the same triggers as this one."""
        return not self._channel or self._cover.is_idle(monotonic())

    def _start_triggers(self) -> None:
        if self._channel and not self._sending_triggers:
            self._sending_triggers = True
            self._tasks.triggers.spawn(self._send_triggers(self._channel))

    async def _send_triggers(self, channel: Channel) -> None:
        failures, throttled = 0, False
        try:
            while self._cover.needs_trigger:
                if channel.cost_is_stale and self._cover.is_stream(costly=True):
                    self._tasks.optional.spawn(channel.check_cost())
                plan = self._cover.plan_trigger(
                    _now(), self._spread.in_use, costly=channel.is_costly, throttled=throttled
                )
                if plan.cover:
                    self._unreported.shards.update(range(plan.shards))
                trigger = self._trigger(self._unreported, plan.cover, is_forced=plan.is_forced)
                self.outage.since = min(self.outage.since, plan.at.monotonic)
                try:
                    await channel.send(trigger)
                except WakeqError as error:
                    if not failures:
                        log.warning("A trigger for %r failed: %s", self._queue.name, error)
                    failures += 1
                    throttled = throttled or isinstance(error, Throttled)
                    self._trigger_error = error
                    self._trigger_ended.notify()
                    await asyncio.sleep(RESEND.delay(failures))
                else:
                    failures, self._trigger_error = 0, None
                    self.outage.since, self.outage.logged = math.inf, False
                    self._unreported.items -= trigger.payload_size
                    self._unreported.messages -= trigger.messages
                    self._cover.accepted(plan)
                    self._trigger_ended.notify()
            self._unreported = Unreported()
        finally:
            self._sending_triggers = False

    async def _send_announcement(self, channel: Channel) -> None:
        await asyncio.sleep(_ANNOUNCE_DELAY)  # A burst of calls then shares one trigger.
        put_back, self._put_back = self._put_back, Unreported()
        try:
            await channel.send(self._trigger(put_back, cover=0))
        except WakeqError as error:
            log.debug("Other listeners were not told of items that were put back: %s", error)

    def _trigger(
        self, work: Unreported, cover: float, *, is_forced: bool = False
    ) -> CloudQueueWorkDetectedTriggerEvent:
        return CloudQueueWorkDetectedTriggerEvent(
            storage_account=self._account,
            queue_name=self._queue.name,
            cover=cover,
            shards=self._queue.shards,
            only_stored_on=not is_forced,
            **self._destination.trigger_fields(work, cover),
        )


class SendTasks:
    """The work under way for all of a connection's senders.

    It runs in tasks of its own, so that a caller that is cancelled or interrupted cannot leave a
    message stored with no trigger.
    """

    def __init__(self) -> None:
        self.puts, self.triggers, self.optional = Tasks(), Tasks(), Tasks()
        self._results: dict[asyncio.Future[Any], None] = {}
        self.waiting_for_cover: set[concurrent.futures.Future[None]] = set()
        self.closed = False

    def new_result(self) -> asyncio.Future[Any]:
        """A future for a put's result. If storage never answers, `close` fails it."""
        if self.closed:
            raise PublishError("The publisher has been closed")
        result = asyncio.get_running_loop().create_future()
        self._results[result] = None
        result.add_done_callback(self._forget)
        return result

    def start_put(self, put: Callable[[], Awaitable[R]]) -> asyncio.Future[R]:
        result: asyncio.Future[R] = self.new_result()
        self.puts.spawn(resolve([result], put))
        return result

    async def close(self, bus_refuses: Callable[[], bool]) -> None:
        """Give the puts, and then their triggers, a little time to finish."""
        self.closed = True
        optional_end = monotonic() + _OPTIONAL_TIMEOUT
        await self.puts.join(_TRIGGER_TIMEOUT)
        await self.puts.cancel()
        unanswered = PublishError(
            "The publisher was closed before storage answered; what was published may still run"
        )
        _fail(list(self._results), unanswered)
        if not bus_refuses():
            await self.triggers.join(_TRIGGER_TIMEOUT)
        if self.triggers:
            log.error("Closing with stored items that no trigger announced; run `wakeq notify`")
        await self.triggers.cancel()
        while self.waiting_for_cover:
            self.waiting_for_cover.pop().set_exception(
                NotAnnounced("The publisher was closed before a trigger for its items got through")
            )
        await self.optional.join(max(0, optional_end - monotonic()))
        await self.optional.cancel()

    def _forget(self, result: asyncio.Future[Any]) -> None:
        del self._results[result]
        if not result.cancelled():
            result.exception()  # Its caller may be gone, and asyncio logs an error nobody has read.


async def resolve(results: list[asyncio.Future[R]], put: Callable[[], Awaitable[R]]) -> None:
    """Give each of `results` what `put` returns or raises."""
    try:
        value = await put()
    except Exception as error:
        _fail(results, error)
    else:
        for result in results:
            if not result.done():
                result.set_result(value)


def _fail(results: list[asyncio.Future[R]], error: Exception) -> None:
    for result in results:
        if not result.done():
            result.set_exception(error)


def _merge(packs: list[Pack]) -> Pack:
    if len(packs) == 1:
        return packs[0]
    merged = Pack(
        ids=[item_id for pack in packs for item_id in pack.ids],
        enqueued=packs[0].enqueued,
        bodies=[body for pack in packs for body in pack.bodies],
        typed=packs[0].typed,
    )
    if any(pack.headers for pack in packs):
        merged.headers = [
            headers for pack in packs for headers in pack.headers or [NO_HEADERS] * len(pack)
        ]
    return merged


def _now() -> Instant:
    return Instant(monotonic(), wall_time())
