"""Leases one queue's messages, keeps their leases alive, and settles them.

1. `Consumer.read` leases as many messages as the runner can start soon (`rules/prefetch.py`).
2. Each becomes a `LeasedMessage`, and `admission.py` passes its items to the runner, which
   records their outcomes.
3. A timer renews the leases, saves the progress of slow packs, and releases what cannot start.
4. When all of a message's items have finished, `LeasedMessage` stores their outputs, retries and
   dead letters (`rules/outcome.py`), and only then deletes the message.
"""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from enum import Enum, auto

from listener import telemetry
from listener.admission import Admission
from listener.features import MessageFeature
from listener.handler import CallChain
from listener.hooks import QueueHooks
from listener.isolation import CrashIsolation
from listener.known_messages import KnownMessages
from listener.lag import LoopLag
from listener.options import ReadOptions
from listener.poison import store_dead_letter
from listener.rules import outcome
from listener.rules.outcome import Action, Deferral, Failure, Outcome, Piece, Progress, Release
from listener.rules.prefetch import InFlight, Prefetch
from listener.rules.wake import Found, State
from listener.runner import Runner
from listener.state import Totals
from listener.uncovered import UncoveredPublishes
from listener.watcher import QueueWatcher, Reader, Stop
from pubsub import wire
from pubsub.connection import Connection
from pubsub.dead_letters import letters_in, load_blob
from pubsub.errors import LeaseLost, NewerFormat, StorageFull, Unreadable
from pubsub.packing import EncodedPack
from pubsub.stores.base import Message
from pubsub.wire import Pack
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import OnError, Signal, Tasks, all_of
from triggers.errors import Unavailable
from triggers.events import CloudQueueWorkDetectedTriggerEvent
from triggers.router import WakeEvent

log = get_logger("wakeq.listener")

_TICK = 0.25
_RELEASE_AFTER = 0.45
"""Seconds since the last read after which items that cannot start are released."""
_RENEW_AFTER = 0.4
"""The part of a lease after which it is renewed."""
_SAVE_PROGRESS_EVERY = 2.0
_PIECES_AT_ONCE = 32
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
        taken = [leased for one in messages if (leased := self._take(shard, one, asked_at))]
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
        return Found.WORK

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

    def _take(self, shard: int, message: Message, asked_at: float) -> "LeasedMessage | None":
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
                telemetry.record_latency(self.queue.name, wall_time() - pack.enqueued - pack.delay)
            if pack.bare and self.queue.format == "wakeq" and wire.is_bare(message):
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
            if message := self.leased.get(self._with_news.popleft()):
                message.save()
        self._message_ended.notify()
        self._room_changed()

    def on_leased(self, message: "LeasedMessage") -> None:
        self.leased[message.progress] = message
        self.known.add(message)
        self._bytes += message.bytes

    def on_requeued(self, shard: int, piece: Piece) -> None:
        self.watcher.expect(shard, piece.delay)
        if piece.cause is Release and not piece.delay:
            self.connection.sender(self.queue).announce(shard, len(piece.pack))

    def on_lease_ended(self, message: "LeasedMessage", *, may_come_back: bool) -> None:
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


class Lease(Enum):
    HELD = auto()
    SETTLING = auto()
    """The request that deletes the message, or hands it back, is under way."""
    LOST = auto()
    """Its receipt is stale, or storage is out of reach. It is HELD again if it comes back."""
    ENDED = auto()


class LeasedMessage:
    """The only object that changes a message in storage while this listener has it."""

    def __init__(
        self, consumer: Consumer, shard: int, message: Message, pack: Pack, asked_at: float
    ) -> None:
        self._consumer, self._client = consumer, consumer.client
        self.shard, self.id, self._pack = shard, message.id, pack
        self.bytes = pack.blob_bytes or sum(map(len, pack.bodies))
        self.progress = Progress(pack, consumer.on_progress)
        self.is_bare = consumer.queue.format != "wakeq" and wire.is_bare(message)
        """Consumers that are not wakeq must be able to read it, so it takes no notes."""
        self._expires_at = asked_at + message.expires_in
        self.needs_copy = message.expires_in < math.inf
        """What is put back must be a new message, because an update keeps expiry and read count."""
        self.feature: MessageFeature | None = None
        for feature in consumer.message_features:
            if feature.handles(pack):
                self.feature = feature
                break
        self.needs_preparing = bool(pack.blob or self.feature) or self.needs_copy
        self._text = message.text if self.is_bare or self.needs_copy else None
        self._publish_failures = consumer.uncovered.failures
        self._one_request = asyncio.Lock()
        self._saved = self._counted = 0
        """So many of the finished items have had their outcomes stored, and added to the totals."""
        self._saved_at = asked_at
        self._saving = self._renewing = self._settle_now = False
        self._all_succeeded = True
        self.is_blamed = False
        """It holds a turn that keeps killing its process. The key's first item must die for it."""
        self._reads: int
        self._begin_lease(message, asked_at)

    @property
    def is_being_copied(self) -> bool:
        return self.is_bare and self.needs_copy and self.progress.is_complete

    @property
    def may_come_back(self) -> bool:
        return self in self._consumer.known.lost

    def triage(self) -> Action:
        triage = outcome.triage_bare if self.is_bare else outcome.triage
        action = triage(self._pack, self._reads, self._consumer.options.max_attempts)
        self.is_blamed = action is Action.DEAD and self._pack.turns
        return Action.RUN if self.is_blamed else action

    def rejoin(self, message: Message, pack: Pack, asked_at: float) -> bool:
        """A read has brought this message again. Take the new lease, if its run is still ours."""
        if message.reads <= self._reads:  # This answer is older than the lease that is held.
            return self._lease is not Lease.LOST
        handed_back = self._lease is Lease.SETTLING and self.is_bare
        # A copy that was stored under a lease has had no read.
        is_our_copy = not self._reads and message.reads == 1 and self._lease is not Lease.SETTLING
        if handed_back or not (is_our_copy or outcome.unexplained_reads(pack, message.reads)):
            return False
        self._pack.reads = message.reads - 1
        if self._lease is Lease.LOST:
            self._begin_lease(message, asked_at)
        else:
            self._receipt, self._reads = message.receipt, message.reads
        if self.progress.is_complete:
            self.save()
        else:
            self._consumer.requests.spawn(self.write_notes())
        return True

    # Before its items run

    async def outlast_expiry(self) -> None:
        """If it expires soon, renew it now, which moves it to a lasting copy."""
        if self._may_expire():
            await self._renew()

    async def write_notes(self) -> bool:
        """Put its counters in the message, so that a crash from now on is counted rightly.

        Gives False if they do not fit.
        """
        if self.is_bare:
            return True
        if text := self._text_with_notes():
            with self._losing_lease_on_failure(), self._holding_on_if_it_expires():
                await self._extend_lease(text)
        return text is not None

    async def note_start_as_suspect(self, slots: int, alone: bool) -> bool:
        self._pack.suspects, self._pack.alone = slots, alone
        return await self.write_notes()

    async def note_company(self) -> None:
        self._pack.alone = False
        await self.write_notes()

    async def note_slot_lost(self) -> None:
        self._pack.suspects = 0
        await self.note_company()

    async def before_run(self) -> Mapping[int, Outcome] | None:
        """Take the feature's step, if it has one: see `MessageFeature.before_run`."""
        if self.feature and self._lease is Lease.HELD:
            with self._losing_lease_on_failure():
                return await self.feature.before_run(self)
        return {}

    async def load_blob(self) -> None:
        if self._lease is Lease.HELD:
            with self._losing_lease_on_failure():
                await load_blob(self._client, self._pack)

    # While they run

    def renew_or_save_if_due(self, now: float) -> None:
        if now >= self._renew_at and not self._renewing:
            self._renewing = True
            self._consumer.requests.spawn(self._renew())
        is_due = self.progress.outcomes or now - self._saved_at >= _SAVE_PROGRESS_EVERY
        if is_due and len(self.progress.finished) > self._saved:
            self.save()

    async def _renew(self) -> None:
        with self._losing_lease_on_failure():
            try:
                await self._extend_lease(None)
            except (Unavailable, StorageFull) as error:
                name = self._consumer.queue.name
                log.warning("A lease in queue %r is not renewed yet: %s", name, error)
        self._renewing = False

    async def _extend_lease(self, text: str | None) -> None:
        began, lease = monotonic(), self._consumer.options.lease

        async def update(receipt: str) -> None:
            if self._may_expire():
                return await self._move_to_lasting_copy()
            fresh = await self._client.update(self.shard, self.id, receipt, lease, text)
            if self._receipt == receipt:
                self._receipt, self._renew_at = fresh, began + _RENEW_AFTER * lease
            return None

        await self._with_receipt(update)

    def _may_expire(self) -> bool:
        return outcome.may_expire(self._expires_at, monotonic(), self._consumer.options.lease)

    async def _move_to_lasting_copy(self) -> None:
        """Carry on with a leased copy that never expires, and delete the original."""
        began, lease = monotonic(), self._consumer.options.lease
        self._pack.reads = 0
        text = (None if self.is_bare else self._text_with_notes()) or self._text
        assert text is not None
        copy = await self._client.put_leased(self.shard, text, lease)
        original_id, original_receipt = self.id, self._receipt
        self.id, self._receipt, self._reads = copy.id, copy.receipt, copy.reads
        self._renew_at = began + _RENEW_AFTER * lease
        self._expires_at, self.needs_copy = math.inf, False
        self._consumer.known.change_id(self, original_id)
        # At worst the original runs again, and that must not hold up the copy's renewals.
        with contextlib.suppress(LeaseLost, Unavailable, TimeoutError):
            async with asyncio.timeout_at(self._renew_at):
                await self._client.delete(self.shard, original_id, original_receipt)

    # As they finish

    def save(self) -> None:
        """Store what has happened so far. If every item has finished, settle the message."""
        if self._lease is Lease.HELD and not self._saving:
            self._saving = True
            self._consumer.settling += 1
            self._consumer.requests.spawn(self._save())

    def settle_now(self) -> None:
        """Save what has finished, and release the items that have not."""
        self._settle_now = True
        self.save()

    async def _save(self) -> None:
        try:
            if self._has_nothing_to_store():
                self._consumer.totals.handled += self.progress.size - self._counted
                self._saved = self._counted = self.progress.size
                await self._delete()
            else:
                await self._store_outcomes()
        except BaseException:
            # Entered only on a failure, because entering them costs as much as a small handler.
            with self._losing_lease_on_failure(), self._holding_on_if_it_expires():
                raise
        finally:
            self._saving = False
            self._consumer.settling -= 1
        if self._lease is Lease.HELD and (self._settle_now or self.progress.is_complete):
            self.save()

    def _has_nothing_to_store(self) -> bool:
        """The usual case: every item has succeeded, and left nothing behind."""
        progress, uncovered = self.progress, self._consumer.uncovered
        return (
            progress.is_complete
            and not (progress.outcomes or progress.outputs or self.feature or uncovered.pending)
            and uncovered.failures == self._publish_failures
        )

    async def _store_outcomes(self) -> None:
        progress, finished = self.progress, self.progress.finished.copy()
        is_last = self._settle_now or len(finished) == progress.size
        newly_finished = finished[self._saved :]
        self._add_to_totals(finished)
        outcomes = _outcomes_of(progress, newly_finished)
        uncovered = self._consumer.uncovered
        if uncovered.pending:
            await uncovered.wait()
        if uncovered.failures != self._publish_failures:
            outcomes = dict.fromkeys(newly_finished, Release()) | outcomes
        if is_last:
            outcomes.update(dict.fromkeys(_not_among(finished, progress.size), Release()))
        if progress.outputs:
            try:
                await self._publish_outputs(newly_finished)
            except Unavailable:
                if not self._consumer.chain.shutting_down:
                    raise
                # A lease that was left to run out would count as a crash.
                outcomes = dict.fromkeys(newly_finished, Release()) | outcomes
        pieces, kept = [], None
        if outcomes:
            self._all_succeeded = False
            pieces = outcome.divide(progress, outcomes, self._consumer.options, wall_time())
            kept = self._keep_in_place(pieces) if is_last and pieces else None
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            await all_of([self._store(piece) for piece in pieces[first : first + _PIECES_AT_ONCE]])
        if self.feature:
            succeeded = newly_finished
            if outcomes:
                succeeded = [index for index in newly_finished if index not in outcomes]
            await self.feature.before_settle(
                self, succeeded, [*pieces, kept[0]] if kept else pieces
            )
        if kept:
            return await self._hand_back(*kept)
        self._saved, self._saved_at = len(finished), monotonic()
        for index in outcomes:
            progress.outcomes.pop(index, None)
        if is_last:
            await self._delete()
        elif not progress.is_complete:
            await self._extend_lease(self._text_with_notes())
        return None

    def _add_to_totals(self, finished: list[int]) -> None:
        uncounted, self._counted = finished[self._counted :], len(finished)
        outcomes, totals = _outcomes_of(self.progress, uncounted), self._consumer.totals
        totals.handled += len(uncounted) - len(outcomes)
        totals.failed += sum(isinstance(one, Failure) and one.ran for one in outcomes.values())

    async def _publish_outputs(self, indexes: list[int]) -> None:
        by_item, queue = self.progress.outputs, self._consumer.chain.output
        if queue and (outputs := [one for index in indexes for one in by_item.get(index, ())]):
            await queue.publish(outputs)
            for index in indexes:
                by_item.pop(index, None)

    def _keep_in_place(self, pieces: list[Piece]) -> tuple[Piece, str | None] | None:
        """Take out a piece that this message can become, which saves a request, with its text."""
        piece = pieces[-1]
        if piece.pack.death or self.needs_copy:
            return None
        if self.is_bare:
            # Its reads are its attempts. So a deferral needs a fresh copy, and a retry must stay
            # in this message, however long it waits.
            return None if piece.cause is Deferral else (pieces.pop(), None)
        if self._consumer.connection.is_timer(piece.delay):
            return None
        text = wire.encode_if_it_fits(replace(piece.pack, reads=self._reads))
        return (pieces.pop(), text) if text else None

    async def _store(self, piece: Piece) -> None:
        consumer = self._consumer
        if self._lease is not Lease.HELD:
            raise LeaseLost("the lease was lost while the outcomes were being stored")
        if piece.pack.death:
            await consumer.store_dead_letter(piece.pack)
            return
        if consumer.connection.is_timer(piece.delay):
            text = self._text if self.is_bare else None
            await consumer.connection.put_back(consumer.queue, piece.pack, piece.delay, text)
            return
        if not self.is_bare:
            await self._client.put_pack(self.shard, piece.pack, piece.delay)
        else:
            copy = EncodedPack(piece.pack, self._text)
            await self._client.put(self.shard, copy, piece.delay)
        consumer.on_requeued(self.shard, piece)

    async def _hand_back(self, piece: Piece, text: str | None) -> None:
        async def update(receipt: str) -> None:
            self._lease = Lease.SETTLING
            await self._client.update(self.shard, self.id, receipt, piece.delay, text)
            self._consumer.on_requeued(self.shard, piece)
            self._end_lease(Lease.ENDED)

        await self._with_receipt(update)

    async def _delete(self) -> None:
        async def delete(receipt: str) -> None:
            self._lease, unconfirmed_tries = Lease.SETTLING, []
            try:
                await self._client.delete(
                    self.shard, self.id, receipt, lambda: unconfirmed_tries.append(receipt)
                )
            except LeaseLost:
                # Nobody else can have it yet, so a try whose answer was lost has deleted it.
                if not (unconfirmed_tries and monotonic() < self._renew_at):
                    raise
                self._all_succeeded = False  # That is not sure enough to delete its blob.
            self._end_lease(Lease.ENDED)

        await self._with_receipt(delete)
        if self._pack.blob and self._all_succeeded and self._lease is Lease.ENDED:
            try:
                await self._client.delete_blob(self._pack.blob)
            except Unavailable as error:
                log.warning("Blob %r is left as an orphan: %s", self._pack.blob, error)

    # The lease

    def _begin_lease(self, message: Message, asked_at: float) -> None:
        self._receipt, self._reads = message.receipt, message.reads
        self.leased_at = asked_at
        self._renew_at = asked_at + _RENEW_AFTER * self._consumer.options.lease
        if self.needs_copy and self._may_expire():
            self._renew_at = asked_at
        self._lease, self.progress.lease_is_lost = Lease.HELD, False
        self._consumer.on_leased(self)

    def _end_lease(self, state: Lease) -> None:
        if self._lease in (Lease.HELD, Lease.SETTLING):
            self._lease, self.progress.lease_is_lost = state, True
            self._consumer.on_lease_ended(self, may_come_back=state is Lease.LOST)

    async def _with_receipt(self, request: Callable[[str], Awaitable[None]]) -> None:
        """Each request makes the last receipt stale, so they go one at a time."""
        async with self._one_request:
            while self._lease in (Lease.HELD, Lease.SETTLING):
                receipt = self._receipt
                try:
                    return await request(receipt)
                except LeaseLost:
                    if receipt == self._receipt:  # Otherwise it has been leased again since.
                        raise
        return None

    @contextlib.contextmanager
    def _losing_lease_on_failure(self) -> Iterator[None]:
        """A message that is let go comes back when its lease runs out."""
        try:
            yield
        except (LeaseLost, Unavailable, StorageFull) as error:
            if self._lease in (Lease.HELD, Lease.SETTLING):
                self._consumer.totals.lost_leases += 1
                cause = self._consumer.lag.cause_of_loss(monotonic()) or error
                log.warning(
                    "Lost the lease on message %s of queue %r, so its items may run again: %s",
                    *(self.id, self._consumer.queue.name, cause),
                )
                self._end_lease(Lease.LOST)
        except BaseException:
            self._all_succeeded = False
            self._end_lease(Lease.ENDED)
            raise

    @contextlib.contextmanager
    def _holding_on_if_it_expires(self) -> Iterator[None]:
        """One that expires may never come back, so it is kept through an outage of storage."""
        try:
            yield
        except Unavailable as error:
            if self._expires_at == math.inf or self._lease is not Lease.HELD:
                raise
            name = self._consumer.queue.name
            log.warning("An expiring message of queue %r is not saved yet: %s", name, error)

    def _text_with_notes(self) -> str | None:
        """The message without the items whose outcomes are stored. None if that does not fit."""
        pack, progress = self._pack, self.progress
        if not (unsaved := _not_among(progress.finished[: self._saved], progress.size)):
            return None
        rest = pack.piece(unsaved)
        rest.reads, rest.alone, rest.suspects = pack.reads, pack.alone, pack.suspects
        return wire.encode_if_it_fits(rest)


def _outcomes_of(progress: Progress, indexes: Sequence[int]) -> dict[int, Outcome]:
    outcomes = progress.outcomes
    return {index: outcomes[index] for index in indexes if index in outcomes} if outcomes else {}


def _not_among(indexes: Sequence[int], size: int) -> list[int]:
    return [] if len(indexes) == size else sorted(set(range(size)).difference(indexes))
