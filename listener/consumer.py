"""Leases one queue's messages, keeps their leases alive, and settles them.

1. `Consumer.read` leases as many messages as the runner can start soon (`rules/prefetch.py`).
2. Each becomes a `LeasedMessage`, and `admission.py` passes its items to the runner, which
   records their outcomes.
3. A timer renews the leases, saves the progress of slow packs, and releases what cannot start.
4. Messages whose items all succeeded are deleted. Any other first stores its outputs, retries and
   dead letters: see `leased_message.py`.
"""

import asyncio
import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from contextvars import copy_context

from listener import telemetry
from listener.admission import Admission
from listener.features import MessageFeature
from listener.handler import CallChain
from listener.hooks import QueueHooks
from listener.isolation import CrashIsolation
from listener.known_messages import KnownMessages
from listener.lag import LoopLag
from listener.leased_message import LeasedMessage
from listener.options import ReadOptions
from listener.poison import store_dead_letter
from listener.rules.outcome import Failure, Piece, Progress, Release
from listener.rules.prefetch import InFlight, Prefetch
from listener.rules.wake import Found, State
from listener.runner import Runner
from listener.state import Totals
from listener.uncovered import UncoveredPublishes
from listener.watcher import QueueWatcher, Reader, Stop
from pubsub import bare, wire
from pubsub.connection import Connection
from pubsub.dead_letters import letters_in
from pubsub.errors import NewerFormat, Unreadable
from pubsub.stores.base import Message
from pubsub.wire import Pack
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import OnError, Signal, Tasks
from triggers.errors import Unavailable
from triggers.events import CloudQueueWorkDetectedTriggerEvent
from triggers.router import WakeEvent

log = get_logger("wakeq.listener")

_TICK = 0.25
_RELEASE_AFTER = 0.45
"""Seconds since the last read after which items that cannot start are released."""
_SETTLE_TIMEOUT_AT_STOP = 4.0


class Consumer(Reader):
    def __init__(
        self,
        connection: Connection,
        chain: CallChain,
        hooks: QueueHooks,
        uncovered: UncoveredPublishes,
        read_options: ReadOptions,
        isolation: CrashIsolation,
        on_error: OnError,
        is_loop_ending: Callable[[], bool],
    ) -> None:
        self.chain, self.hooks, self.options = chain, hooks, chain.options
        self.queue, self.client = chain.queue, connection.queue_client(chain.queue)
        self.connection, self._isolation = connection, isolation
        self.uncovered, self.lag = uncovered, LoopLag(self.queue.name, self.options.lease)
        self._batch_size = read_options.batch_size
        self._loop, self._context = asyncio.get_running_loop(), copy_context()
        self.watcher = QueueWatcher(self.client, self, read_options, self.options, on_error)
        self.runner = Runner(chain, self._room_changed, on_error, is_loop_ending)
        self.prefetch = Prefetch(self.runner.capacity, self._batch_size, self.options.lease)
        self.requests, self._background = Tasks(on_error), Tasks(on_error)
        self.totals = Totals()
        self.message_features: list[MessageFeature] = []
        self.leased: dict[Progress, LeasedMessage] = {}
        self.known = KnownMessages[LeasedMessage](
            self.options.lease, self._background, self._read_for_lost
        )
        self._message_ended, self._read_ended = Signal(), Signal()
        self._admission = Admission(
            self.queue.name,
            self.options,
            self.runner,
            self._isolation,
            self.leased,
            self._message_ended,
            self._background,
        )
        self._bytes = self.settling = self.reads_with_work = 0
        self._with_news: deque[Progress] = deque()
        self._to_delete: defaultdict[int, dict[LeasedMessage, str]] = defaultdict(dict)
        """For each shard, messages that have succeeded, with their receipts."""
        self._is_deleting = False
        self._last_read_at, self._save_is_due = 0.0, False
        self._ticking = self._stopping = self._saw_newer_format = self._skipping = False

    # Reading

    def on_event(self, event: WakeEvent) -> None:
        if isinstance(event, CloudQueueWorkDetectedTriggerEvent) and not event.is_about_records:
            self.prefetch.hint(event.payload_size, event.messages)
        self.watcher.on_event(event)

    @property
    def items_per_message(self) -> float:
        return self.prefetch.items_per_message

    def items_wanted_by_policy(self) -> float:
        """Finite under a policy, such as a limit, that keeps items waiting by free slots."""
        return self.prefetch.items_wanted()

    def has_room(self) -> bool:
        # Reads that overlap could overtake each other.
        if self.runner.paused or (self._keeps_order and self.prefetch.requested):
            return False
        return self.chain.has_consumer and bool(self.known.reads_wanted or self._read_limit())

    async def read(self, shard: int) -> Found:
        limit = self._batch_size if self._skipping else max(1, self._read_limit())
        self.known.reads_wanted, asked_at = max(0, self.known.reads_wanted - limit), monotonic()
        self.prefetch.requested += limit
        try:
            messages = await self.client.lease(shard, limit, self.options.lease)
        finally:
            self.prefetch.requested -= limit
            self.watcher.room_changed()
            self._read_ended.notify()
        now = wall_time()
        taken = [leased for one in messages if (leased := self._take(shard, one, asked_at, now))]
        self._skipping = bool(messages) and not taken
        if not taken:
            return Found.NOT_FOR_US if messages else Found.NOTHING
        self.reads_with_work += 1
        items, size = sum(m.progress.size for m in taken), sum(m.bytes for m in taken)
        self.prefetch.record_read(len(taken), items, size)
        self.chain.follow_tracing()
        self.runner.start_slots()
        self._measure_rate()
        self._last_read_at = monotonic()
        if not self._ticking:
            self._ticking = True
            self._background.spawn(self._tick(self._last_read_at))
        await asyncio.sleep(0)  # Handlers start before the next read is prepared.
        return Found.WORK if len(messages) == limit else Found.LAST_WORK

    async def wait_for_reads(self) -> None:
        while self.prefetch.requested:
            await self._read_ended.wait()

    def is_busy(self) -> bool:
        return bool(self.leased or self.settling or self.runner.busy_slots)

    def is_running_items(self) -> bool:
        runner = self.runner
        started = len(self.leased) > len(self._admission.waiting_suspects)
        return started or bool(runner.busy_slots or runner.overruns)

    async def on_empty(self, idle_count: int) -> float | Stop | None:
        return await self.hooks.queue_empty(idle_count)

    def on_work(self) -> None:
        self.hooks.work_detected()

    def on_change(self) -> None:
        if self.watcher.state is State.ASLEEP:
            self.known.forget_all_lost()  # They will not come back.
            self.chain.failure_log.log_counts()
        else:
            self.chain.failure_log.log_counts_if_due()

    @property
    def _keeps_order(self) -> bool:
        return self.runner.policy.keeps_order

    def _read_limit(self) -> int:
        admission = self._admission
        most = admission.most_to_read(self._batch_size, is_reading=self.prefetch.requested > 0)
        for feature in self.message_features:
            if (wanted := feature.items_wanted()) < math.inf:
                room = math.ceil(wanted / self.items_per_message) - self.prefetch.requested
                most = max(0, min(most, room))
        startable = self.runner.startable + sum(m.progress.size for m in admission.preparing)
        messages = len(self.leased) - len(admission.waiting_suspects)
        blocked = self.runner.policy.blocked
        in_flight = InFlight(startable, blocked, messages, self.settling, self._bytes)
        return min(most, self.prefetch.read_limit(in_flight))

    def _take(
        self, shard: int, message: Message, asked_at: float, now: float
    ) -> LeasedMessage | None:
        """`asked_at` is on the monotonic clock, and `now` on the wall clock."""
        unreadable = None
        try:
            pack = wire.decode(message, self.queue)
            if pack.turns and not self.connection.records:
                raise NewerFormat("their items are in records, which are turned off")
        except Unreadable as error:
            pack, unreadable = wire.verbatim(message), error
        except NewerFormat as error:
            if not self._saw_newer_format:
                self._saw_newer_format = True
                log.warning("Messages in queue %r are left alone: %s", self.queue.name, error)
            return None
        known = self.known.by_id.get((shard, message.id))
        if known and known.rejoin(message, pack, asked_at):
            return known
        leased = LeasedMessage(self, shard, message, pack, asked_at)
        if unreadable:
            leased.progress.finish_unrun(Failure(str(unreadable), final=True, ran=False))
        else:
            if not (pack.attempts or pack.turns):
                telemetry.record_latency(self.queue.name, now - pack.enqueued - pack.delay)
            if pack.bare and self.queue.format == "wakeq" and bare.is_bare(message):
                pack.bare = None  # Its dead letter is redriven in a pack, which keeps its id.
            self._admission.admit(leased)
        return leased

    def _read_for_lost(self, shard: int) -> None:
        self.watcher.expect(shard, _TICK)
        self.watcher.room_changed()

    # While messages are leased

    async def _tick(self, last_tick: float) -> None:
        runner = self.runner
        # Releasing would undo the order, or cost a bare message an attempt.
        may_release = not self._keeps_order and self.queue.format == "wakeq"
        while self.leased:
            await asyncio.sleep(last_tick + _TICK - monotonic())
            now = monotonic()
            held_since = next((message.leased_at for message in self.leased.values()), last_tick)
            self.lag.observe(now, now - last_tick - _TICK, held_since)
            last_tick = now
            self.chain.failure_log.log_counts_if_due()
            self._room_changed()
            if may_release and runner.is_full and now - self._last_read_at >= _RELEASE_AFTER:
                excess = self.prefetch.excess(len(runner.waiting))
                runner.release(excess, self.prefetch.piece_size)
            self._admission.release_surplus_suspects(now)
            for message in self.leased.values():
                message.renew_or_save_if_due(now)
        self._ticking = False
        self.lag.end()

    def _room_changed(self) -> None:
        self._measure_rate()
        self.watcher.room_changed()

    def _measure_rate(self) -> None:
        runner = self.runner
        self.prefetch.meter.observe(monotonic(), runner.finished, busy=runner.busy_slots > 0)

    # What a leased message reports

    def on_progress(self, progress: Progress) -> None:
        """Called on any thread. Messages that finish together share one wake-up of the loop."""
        self._with_news.append(progress)
        if not self._save_is_due:
            self._save_is_due = True
            call_on(self._loop, self._save_news, self._context)  # Not in the handler's context.

    def _save_news(self) -> None:
        self._save_is_due = False
        for _ in range(len(self._with_news)):
            if not (message := self.leased.get(self._with_news.popleft())):
                continue
            if self.client.is_local and (receipt := message.begin_plain_delete()):
                self._to_delete[message.shard][message] = receipt
                self.settling += 1
            else:
                message.save()
        if self._to_delete and not self._is_deleting:
            self._is_deleting = True
            self.requests.spawn(self._delete_together())
        self._message_ended.notify()
        self._room_changed()

    async def _delete_together(self) -> None:
        """Messages that finish during one call share the next, and need no task of their own."""
        while self._to_delete:
            shard = next(iter(self._to_delete))
            batch = self._to_delete.pop(shard)
            deleted: Collection[str] = ()
            # Those that are not deleted try again one by one, which also reports the error.
            with contextlib.suppress(Exception):
                receipts = {message.id: receipt for message, receipt in batch.items()}
                deleted = await self.client.delete_many(shard, receipts)
            self.settling -= len(batch)
            for message in batch:
                message.end_plain_delete(deleted=message.id in deleted)
        self._is_deleting = False

    def on_leased(self, message: LeasedMessage) -> None:
        self.leased[message.progress] = message
        self.known.add(message)
        self._bytes += message.bytes

    def on_requeued(self, shard: int, piece: Piece) -> None:
        self.watcher.expect(shard, piece.delay)
        if piece.cause is Release and not piece.delay:
            self.connection.sender(self.queue).announce(shard, len(piece.pack))

    def on_lease_ended(self, message: LeasedMessage, *, may_come_back: bool) -> None:
        del self.leased[message.progress]
        self._bytes -= message.bytes
        self._admission.on_lease_ended(message)
        if message.feature:
            message.feature.on_lease_ended(message)
        if may_come_back:
            self.known.remember_lost(message)
        else:
            self.known.forget(message)
        self._message_ended.notify()
        self.watcher.room_changed()
        if not self.leased:
            self.watcher.all_settled()

    async def store_dead_letter(self, pack: Pack) -> None:
        """Its trigger and hooks precede the deletion, so a crash repeats them and skips none."""
        failures = self.uncovered.failures
        await store_dead_letter(self.connection, self.client, pack, self.uncovered)
        for letter in letters_in(self.queue, pack):
            self.totals.dead_letters += 1
            self.chain.failure_log.dead_letter(letter)
            await self.hooks.dead_letter(letter)
        await self.uncovered.wait()
        if self.uncovered.failures != failures:
            raise Unavailable("no trigger for its dead letter got through")

    # Pausing and stopping

    def set_paused(self, paused: bool) -> None:
        """A paused consumer finishes what is running, releases the rest, and reads nothing."""
        if self._stopping or paused == self.watcher.is_paused:
            return
        if paused:
            self._release_unstarted()
        else:
            self.runner.resume()
            self._admission.open()
        self.watcher.set_paused(paused)

    def _release_unstarted(self) -> None:
        self.runner.stop()
        self._admission.close()

    async def stop(self, timeout: float, is_retiring: Callable[[], bool]) -> None:
        """Release what has not started, and give the rest `timeout` to finish.

        For as long as `is_retiring()` is true, that time has not begun.
        """
        deadline, self._stopping = monotonic() + timeout, True
        self.chain.shutting_down = not is_retiring()
        self.watcher.stop()
        self._release_unstarted()
        try:
            await self.watcher.close()
            while self.leased and is_retiring():
                await self._message_ended.wait(_TICK)
                deadline = monotonic() + timeout
            self.chain.shutting_down = True
            while self.leased and monotonic() < deadline:
                await self._message_ended.wait(deadline - monotonic())
            await self.runner.join(max(0, deadline - monotonic()))
        finally:
            await self._stop_now()

    async def _stop_now(self) -> None:
        self.chain.shutting_down = True
        await self.watcher.close(timeout=0)  # In case the wait for it was cancelled.
        if self.runner.busy_slots:
            log.warning("Queue %r stopped with handlers still running", self.queue.name)
            await self.runner.cancel()
        self.uncovered.give_up()
        for feature in self.message_features:
            await feature.stop_now()
        for message in self.leased.values():
            message.settle_now()
        await self.requests.join(_SETTLE_TIMEOUT_AT_STOP)
        await self.requests.cancel()
        await self._background.cancel()
        self.lag.end()
        self.chain.failure_log.log_counts()
