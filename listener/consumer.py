"""One running queue: leases what its slots can start soon, and gives back what they cannot."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from listener import telemetry
from listener.handler import Handler
from listener.handling.batches import BatchSlots
from listener.handling.consumers import Consumers, Job
from listener.handling.serial import SerialSlots
from listener.holding.arrivals import Arrivals
from listener.holding.held import LeasedMessage
from listener.holding.leases import Leases
from listener.holding.nudge import Nudge
from listener.host import Host
from listener.options import HandlerOptions
from listener.rules.outcome import Failure, Piece, Release
from listener.rules.prefetch import InFlight, Prefetch
from listener.rules.wake import Found
from listener.runner import Runner
from listener.watcher import QueueWatcher, Reader
from pubsub import wire
from pubsub.errors import NewerFormat, Unreadable
from pubsub.queue import Queue
from pubsub.stores.base import Message
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import Signal, Tasks

log = get_logger("wakeq.listener")

_TICK = 0.25
_GIVE_BACK_AFTER = 0.45
_SETTLE_TIMEOUT_AT_STOP = 4.0


class Consumer(Reader):
    def __init__(
        self, queue: Queue[Any], handler: Handler | None, handling: HandlerOptions, host: Host
    ) -> None:
        self._queue, self._handling = queue, handling
        self._loop = asyncio.get_running_loop()
        self._stored = stored = host.connection.queue_client(queue)
        self.watcher = QueueWatcher(stored, self, host.pace, handling, host.fail)
        self.consumers = Consumers(queue, handler, handling.timeout, host)
        self._slots, self._solo_slots = (
            _slots_for(self.consumers, handling, host, self._room_changed, solo)
            for solo in (False, True)
        )
        host.solitude.admit(self._slots)
        self.leases = Leases(stored, handling, self.consumers.output, host, self)
        self._arrivals = Arrivals(
            stored, self.leases, self._slots, self._solo_slots, handling.max_attempts, host
        )
        self._batch_size = host.pace.batch_size
        self.flow = Prefetch(self._slots.capacity, self._batch_size)
        self._nudge = Nudge(host.connection, queue)
        self._ticker, self._ticking = Tasks(host.fail), False
        self._arrived_at = 0.0
        self._newer_format_reported = self._passing_over = False
        self._emptied, self._retiring = Signal(), host.retiring

    @property
    def items_per_message(self) -> float:
        return self.flow.items_per_message

    def has_room(self) -> bool:
        # Reads that overlap could overtake each other.
        if self._slots.paused or (self._slots.keeps_order and self.flow.asked):
            return False
        return bool(self.consumers) and self._read_limit() > 0

    async def read(self, shard: int) -> Found:
        limit, asked_at = max(1, self._read_limit()), monotonic()
        if self._passing_over:
            limit = self._batch_size
        self.flow.asked += limit
        try:
            messages = await self._stored.lease(shard, limit, self._handling.lease)
        finally:
            self.flow.asked -= limit
            self.watcher.room_changed()
        arrived = [held for message in messages if (held := self._take(shard, message, asked_at))]
        self._passing_over = bool(messages) and not arrived
        if not arrived:
            return Found.NOT_FOR_US if messages else Found.NOTHING
        self.flow.saw(len(arrived), sum(h.size for h in arrived), sum(h.bytes for h in arrived))
        self.consumers.follow_tracing()
        self._slots.fill()
        self._measure()
        self._arrived_at = monotonic()
        if not self._ticking:
            self._ticking = True
            self._ticker.spawn(self._tick())
        await asyncio.sleep(0)  # Handlers start before the next read is prepared.
        return Found.WORK

    def requeued(self, shard: int, piece: Piece) -> None:
        self.watcher.expect(shard, piece.delay)
        if piece.untried:
            self._nudge.note(shard, len(piece.pack))

    def closed(self, held: LeasedMessage) -> None:
        self._arrivals.closed(held)
        self._room_changed()
        if not self.leases.held:
            self._emptied.notify()
            self.watcher.all_settled()

    async def stop(self, timeout: float) -> None:
        """Release what has not started, and give the rest `timeout` to finish."""
        deadline = monotonic() + timeout
        self.watcher.stop()
        for slots in (self._slots, self._solo_slots):
            self._give_back(slots.withdraw_all(), lambda items: items)
        try:
            await self._arrivals.stop()
            await self.watcher.close()
            while self.leases.held and self._retiring.is_set():
                await self._emptied.wait(_TICK)
                deadline = monotonic() + timeout
            while self.leases.held and monotonic() < deadline:
                await self._emptied.wait(deadline - monotonic())
            for slots in (self._slots, self._solo_slots):
                await slots.join(max(0, deadline - monotonic()))
        finally:
            await self._let_go()

    async def _let_go(self) -> None:
        await self.watcher.close(timeout=0)  # In case the wait for it was cancelled.
        for slots in (self._slots, self._solo_slots):
            if slots.active:
                log.warning("Queue %r stopped with handlers still running", self._queue.name)
                await slots.cancel()
        await self.leases.close(_SETTLE_TIMEOUT_AT_STOP)
        await self._ticker.cancel()
        await self._nudge.close()

    def _take(self, shard: int, message: Message, asked_at: float) -> LeasedMessage | None:
        unreadable = None
        try:
            pack = wire.decode(message)
        except Unreadable as error:
            pack, unreadable = wire.verbatim(message), error
        except NewerFormat as error:
            if not self._newer_format_reported:
                self._newer_format_reported = True
                log.warning("Messages in queue %r are left alone: %s", self._queue.name, error)
            return None
        held = LeasedMessage(shard, message, pack, self._completed)
        held.writable = self._queue.format == "wakeq" or not wire.is_bare(message)
        self.leases.hold(held, asked_at)
        if unreadable:
            held.set_back(Failure(str(unreadable), final=True, ran=False))
            return held
        if not pack.attempts:
            telemetry.record_latency(self._queue.name, wall_time() - pack.enqueued - pack.delay)
        self._arrivals.admit(held)
        return held

    def _completed(self, held: LeasedMessage) -> None:
        def settle() -> None:
            self.leases.save(held)
            self._room_changed()

        call_on(self._loop, settle)

    def is_busy(self) -> bool:
        leases = self.leases
        return bool(leases.held or leases.settling or self._slots.active or self._solo_slots.active)

    def _room_changed(self) -> None:
        self._measure()
        self.watcher.room_changed()

    def _measure(self) -> None:
        slots = self._slots
        self.flow.speed.observe(monotonic(), slots.finished, busy=slots.active > 0)

    def _read_limit(self) -> int:
        slots, leases = self._slots, self.leases
        if self._arrivals.wary:
            return 0 if leases.held or self.flow.asked else 1
        startable = len(slots.ready) + slots.running + self._arrivals.waiting
        items = startable + slots.blocked
        burden = InFlight(startable, items, len(leases.held), leases.settling, leases.bytes)
        return self.flow.read_limit(burden)

    async def _tick(self) -> None:
        slots = self._slots
        # Giving back would undo the order, or cost an attempt that cannot be noted.
        may_give_back = not slots.keeps_order and self._queue.format == "wakeq"
        while self.leases.held:
            await asyncio.sleep(_TICK)
            self._room_changed()
            now = monotonic()
            if may_give_back and slots.saturated and now - self._arrived_at >= _GIVE_BACK_AFTER:
                excess = self.flow.excess(len(slots.ready))
                self._give_back(slots.withdraw(excess), self.flow.piece_size)
            self.leases.tend(now)
        self._ticking = False

    def _give_back(self, jobs: list[Job], piece_size: Callable[[int], int]) -> None:
        indexes: defaultdict[LeasedMessage, list[int]] = defaultdict(list)
        for held, index, _ in jobs:
            indexes[held].append(index)
        for held, unstarted in reversed(indexes.items()):
            # An untouched pack goes back whole, in one request.
            whole = len(unstarted) == held.size
            held.set_back(Release(held.size if whole else piece_size(len(unstarted))), unstarted)
            self.leases.save(held)


def _slots_for(
    consumers: Consumers,
    handling: HandlerOptions,
    host: Host,
    on_room: Callable[[], None],
    solo: bool,
) -> Runner:
    handler, common = consumers.handler, (consumers, handling.concurrency, host, on_room)
    if handler and handler.batching:
        # No more items will join a message that runs alone, and all else waits for it.
        batching = handler.batching._replace(max_wait=0) if solo else handler.batching
        return BatchSlots(*common, batching)
    if handler and handler.serial_by:
        return SerialSlots(*common, handler.serial_by)
    return Runner(*common)
