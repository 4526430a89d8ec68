"""Takes the turns of a queue's keys, and runs their items. pubsub/keys/ stores them.

1. A turn waits until its key's items could start soon, and then claims the key in its head.
2. It reads the key's first rows, and a `Slice` (`rules/turns.py`) gives the runner their items.
3. When the slice ends, its outputs and dead letters are stored. One commit then deletes the
   finished rows and lets go of the key. Behind a busy limit, it may wait to share that commit.
4. If items are left, the turn goes to the back of the queue, after any wait for a retry.

An item that comes in an ordinary message, as after a delay or a redrive, is first stored under its
key. Turns need no key function, so a listener that declares no key runs them just as well.
"""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Mapping
from contextvars import copy_context
from dataclasses import replace
from typing import Any, NamedTuple

from listener import telemetry
from listener.admission import CRASHED, NO_BLOB
from listener.consumer import Consumer
from listener.features import Leased, MessageFeature, QueueFeature
from listener.leased_message import LeasedMessage
from listener.options import HandlerOptions
from listener.policies import take_newest
from listener.rules import turns
from listener.rules.outcome import (
    WIDEST_SPLIT,
    Deferral,
    Drop,
    Failure,
    Outcome,
    Piece,
    Progress,
    Release,
)
from listener.rules.prefetch import MAX_LEASED_BYTES, RateMeter
from listener.rules.turns import MOST_ITEMS_PER_SLICE, Holder, Part, Report, Slice
from listener.signature import Handler
from pubsub import wire
from pubsub.dead_letters import load_blob
from pubsub.errors import LeaseLost, NewerFormat, StorageFull, Unreadable
from pubsub.keys import Keys, KeyWriter
from pubsub.keys.rows import (
    MAX_ROWS_PER_TURN,
    Head,
    Update,
    is_key_name,
    unfinished_parts,
    without_rows_before,
)
from pubsub.keys.store import Change
from pubsub.queue import Queue
from pubsub.wire import Pack
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on, running_loop
from triggers._runtime.tasks import OnError, Signal, Tasks, all_of
from triggers.errors import Unavailable

log = get_logger("wakeq.listener")

_TICK = 0.25
_RENEW_AFTER = 0.4
"""The part of a lease after which it is renewed."""
_SAVE_PROGRESS_EVERY = 2.0
"""All keys save on multiples of this, so that they share commits."""
_LONG_LIMIT_WAIT = 0.5
_CLAIM_AHEAD, _SOON = 0.5, 1.0
"""Beyond the slots, turns are claimed and read for so many seconds ahead, at the recent rate."""
_RELEASE_AFTER = 0.45
_MOST_KEYS_AHEAD = 1000
_MOST_BYTES_AHEAD = 16 * 1024 * 1024
_MOST_BYTES_PER_SLICE = 256 * 1024
_SAVE_TIMEOUT_AT_STOP = 2.0

_NOT_NEEDED = Drop("its key has no work, or has another turn")
_MOVED = Drop("it is stored under its key")


def check_handler(queue: Queue[Any], handler: Handler, options: HandlerOptions) -> None:
    if options.per_key > 1 and not queue.key:
        raise ValueError(f"per_key needs a key: declare Queue({queue.name!r}, ..., key=...)")
    if queue.key and handler.batching:
        raise ValueError(
            f"on_batch cannot be used with the key= of queue {queue.name!r}, since a key's items "
            "run one at a time. Use app.on, or leave out key="
        )
    if queue.key and handler.serial_by:
        raise ValueError(
            f"serial_by cannot be used with the key= of queue {queue.name!r}, which already "
            "keeps each key in order. Leave out serial_by"
        )


def features_for(consumer: Consumer, on_error: OnError) -> list[QueueFeature]:
    connection, queue = consumer.connection, consumer.queue
    if not (connection.records or queue.key):
        return []
    feature = Turns(consumer, connection.keys(queue), on_error)
    consumer.message_features.append(feature)
    return [feature]


class _Waiting(NamedTuple):
    message: LeasedMessage
    position: int
    since: float


class Turns(QueueFeature, MessageFeature):
    """Keeps as many keys claimed as the runner can serve."""

    def __init__(self, consumer: Consumer, keys: Keys, on_error: OnError) -> None:
        self.consumer, self._runner = consumer, consumer.runner
        self.keys, self._writer = keys, KeyWriter(keys)
        self.loop, self.context = asyncio.get_running_loop(), copy_context()
        self._tasks = Tasks(on_error)
        self._waiting: deque[_Waiting] = deque()
        self._taken: dict[Turn, None] = {}
        self._meter, self._ended = RateMeter(2 * self._runner.capacity), 0
        self._ticking = self._closed = self._room_is_new = False
        self.claiming = self.bytes = 0
        """The turns that have given the runner no item yet, and the bytes that all have loaded."""

    def start(self) -> None:
        self._runner.on_overrun = _hold_key

    def is_busy(self) -> bool:
        return bool(self._taken)

    async def close(self) -> None:
        self._closed = True
        for turn in self._taken:
            turn.wake()
        self._release(math.inf)

    async def stop_now(self) -> None:
        for turn in self._taken:
            turn.stop_now()
        await self._tasks.join(_SAVE_TIMEOUT_AT_STOP if self._taken else 0)
        await self._tasks.cancel()

    def items_wanted(self) -> float:
        if not (self._waiting or self._taken):
            return math.inf
        wanted, unstarted = self._runner.capacity + self._turns_in(_SOON), len(self._waiting)
        if unstarted > wanted // 2:  # Waiting until half is used up makes reads large, and so few.
            return 0
        return wanted - unstarted - self.claiming - self._runner.busy_slots

    def handles(self, pack: Pack) -> bool:
        queue = self.consumer.queue
        is_job = pack.job and pack.job.queue == queue.name  # listener/jobs.py refuses it.
        return pack.turns or (queue.key is not None and not is_job)

    async def before_run(self, message: Leased) -> Mapping[int, Outcome] | None:
        leased, pack = self.consumer.leased[message.progress], message.progress.pack
        if not pack.turns:
            return await self._store_under_keys(leased)
        now = monotonic()
        self._waiting.extend(_Waiting(leased, position, now) for position in range(len(pack)))
        self._take_turns()
        if not self._ticking:
            self._ticking = True
            self._tasks.spawn(self._tick())
        return None

    async def _store_under_keys(self, message: LeasedMessage) -> Mapping[int, Outcome] | None:
        consumer, progress, pack = self.consumer, message.progress, message.progress.pack
        await load_blob(consumer.client, pack)
        if not pack.bodies:
            return {0: Failure(NO_BLOB, final=True, ran=False)}
        chain, keys, errors = consumer.chain, {}, {}
        for index in range(len(pack)):
            try:
                item = chain.decode((progress, index, None))
                keys[index] = chain.new_context().run(consumer.queue.key_of, item)
            except (Exception, SystemExit) as error:
                errors[index] = error
        if keys:
            moved = replace(pack.piece(list(keys)), crashes=0, blames=0)
            await self._writer.append(moved, list(keys.values()), message.shard)
            consumer.watcher.expect(message.shard, 0)
        if not progress.finished:  # A stop or a lost lease may have released it meanwhile.
            for index, cause in errors.items():
                chain.fail([(progress, index, None)], cause)
            progress.finish_unrun(_MOVED, keys)
        return None

    def room_changed(self) -> None:
        """Turns that start or end together share one look at the room."""
        if not self._room_is_new:
            self._room_is_new = True
            self.loop.call_soon(self._use_room)

    @property
    def may_share_commits(self) -> bool:
        """Whether a finished turn has others to wait for, and takes no room that is needed."""
        return 1 < len(self._taken) < _MOST_KEYS_AHEAD // 2 and not self._closed

    def _use_room(self) -> None:
        self._room_is_new = False
        self._take_turns()
        self.consumer.watcher.room_changed()

    def _take_turns(self) -> None:
        if self._closed or self._runner.paused:
            return self._release(math.inf)
        budget = _MOST_BYTES_AHEAD // (self._runner.capacity + self._turns_in(_CLAIM_AHEAD))
        for _ in range(min(len(self._waiting), self._room()) if self._waiting else 0):
            message, position, _ = self._waiting.popleft()
            turn = Turn(self, message, position, budget)
            self._taken[turn] = None
            self._tasks.spawn(self._run(turn))
        return self._meter.observe(monotonic(), self._ended, busy=bool(self._taken))

    def _room(self) -> int:
        """How many more keys to claim now."""
        capacity, taken = self._runner.capacity, len(self._taken)
        most_ahead = _MOST_KEYS_AHEAD if self.bytes < 4 * _MOST_BYTES_AHEAD else 0
        if (wanted := self.consumer.items_wanted_by_policy()) < math.inf:
            # Keys that wait for a limit take no slot, and must not keep the others out.
            return min(int(wanted) - self.claiming, capacity + most_ahead - taken)
        ahead = min(self._turns_in(_CLAIM_AHEAD), most_ahead)
        # Waiting until half have ended lets many claims share a commit.
        return capacity + ahead - taken if taken < capacity + ahead / 2 else 0

    def _turns_in(self, seconds: float) -> int:
        """Only short turns count. A key held beyond the slots for a whole slice is better left."""
        return int(max(0, self._meter.rate - self._runner.capacity / turns.SLICE) * seconds)

    async def _run(self, turn: "Turn") -> None:
        try:
            await turn.run()
        finally:
            del self._taken[turn]
        self._ended += 1
        self.room_changed()

    async def _tick(self) -> None:
        while self._waiting or self._taken:
            await asyncio.sleep(_TICK)
            now = monotonic()
            for turn in self._taken:
                if turn.wake_at <= now:
                    turn.wake()
            self._take_turns()
            soon = self._runner.capacity + self._turns_in(_SOON)
            waited = now - self._waiting[0].since if self._waiting else 0
            if waited > _RELEASE_AFTER and (excess := self._excess(soon)):
                self._release(excess)
            self.consumer.watcher.room_changed()
        self._ticking = False

    def _excess(self, soon: int) -> int:
        """How many of the waiting turns could start sooner in another listener."""
        if not self._turns_in(_SOON) and self._runner.is_full:
            return len(self._waiting)
        return len(self._waiting) - soon if len(self._waiting) > 3 * soon else 0

    def _release(self, most: float) -> None:
        """Give up the newest waiting turns, so that they go back to the queue."""
        positions: dict[LeasedMessage, list[int]] = {}
        for message, position, _ in take_newest(self._waiting, most):
            positions.setdefault(message, []).append(position)
        for_one_listener = self._runner.capacity + self._turns_in(_SOON)
        for message, released in positions.items():
            size = max(math.ceil(len(released) / WIDEST_SPLIT), for_one_listener)
            message.progress.finish_unrun(Release(size), released)


def _next_save(after: float) -> float:
    return math.ceil(after / _SAVE_PROGRESS_EVERY) * _SAVE_PROGRESS_EVERY


def _hold_key(progress: Progress, thread: asyncio.Future[None]) -> None:
    """A thread that is past its timeout still runs, so its key's next item must wait for it."""
    if isinstance(progress, Part):
        progress.slice.hold()
        thread.add_done_callback(lambda _: progress.slice.on_finished(None))


class Turn:
    """One turn, from its claim until it is dropped or goes back to the queue."""

    def __init__(self, feature: Turns, message: LeasedMessage, position: int, budget: int) -> None:
        """`budget` is about how many bytes of items it may load."""
        self._feature, self._consumer, self._keys = feature, feature.consumer, feature.keys
        self._message, self._position, pack = message, position, message.progress.pack
        self._id, self._name = pack.ids[position], pack.bodies[position].decode(errors="replace")
        self._holder = Holder(message.id, pack.reads)
        self._lease = self._consumer.options.lease
        self._budget = min(budget, _MOST_BYTES_PER_SLICE)
        self._news, self._is_stopping, self._is_claiming = Signal(), False, True
        self._is_suspect = bool(pack.suspects or message.is_blamed)
        self._is_blamed = False
        self._publish_failures = self._consumer.uncovered.failures
        self._bytes = self._rows_end = 0
        self._renew_at, self.wake_at = 0.0, math.inf
        self._unreadable: str | None = None
        """Why its first row cannot be read."""
        self._head: Head
        self._claimed: Head
        self.slice = Slice(
            message.progress,
            self._consumer.options,
            feature.loop.time,
            self._consumer.runner.waiting.append,
            self.wake,
        )
        feature.claiming += 1

    def wake(self) -> None:
        """From any thread."""
        if running_loop() is self._feature.loop:
            self._news.notify()
        else:
            call_on(self._feature.loop, self._news.notify, self._feature.context)

    def stop_now(self) -> None:
        self._is_stopping = True
        self.slice.stop()
        self._news.notify()

    async def run(self) -> None:
        result: Outcome = Release()
        try:
            result = await self._claim() or await self._run_slice()
        except (LeaseLost, Unavailable, StorageFull) as error:
            self._consumer.totals.lost_leases += 1
            log.warning(
                "Lost the lease on a key of queue %r, so its items may run again: %s",
                *(self._consumer.queue.name, error),
            )
        finally:
            self.slice.is_lost = True
            self._end_claiming()
            self._feature.bytes -= self._bytes
            if isinstance(result, Deferral):
                self._message.progress.pack.attempts = 0  # Any crashes were an item's.
                # An update would keep the message's place, which only an idle turn may have.
                self._message.needs_copy |= bool(self.slice.saved)
            self._message.progress.finish_with(result, self._position)
            self.slice.forget_items()

    async def _claim(self) -> Outcome | None:
        """Gives what becomes of the turn if it may not run the key now."""
        if self._message.progress.lease_is_lost:
            return Release()
        if not is_key_name(self._name):
            return _NOT_NEEDED
        refusal: Outcome | None = None

        def decide(head: Head | None, now: float) -> Update | None:
            nonlocal refusal
            refusal = None
            if head is None or not head.is_served_by(self._id):
                refusal = _NOT_NEEDED
            elif wait := math.ceil(turns.wait_to_claim(head, self._holder, now)):
                refusal = Release(after=wait)
            else:
                # With no holder, whatever crashed did so between two of the key's items.
                self._is_blamed = self._message.is_blamed and bool(head.holder)
                singly = head.singly or min(head.items, MOST_ITEMS_PER_SLICE) * self._is_suspect
                holder, until = str(self._holder), now + self._lease
                claimed = head._replace(turn=self._id, holder=holder, until=until, singly=singly)
                return Update(claimed._replace(resent=False) if head.resent else claimed)
            return None

        self._renew_at = monotonic() + _RENEW_AFTER * self._lease
        await self._keys.change(change := Change(self._name, decide))
        if refusal is None:
            assert change.head
            self._head = self._claimed = change.head
        return refusal

    async def _run_slice(self) -> Outcome:
        slice = self.slice
        if wait := await self._load():
            return await self._let_go(Report(0, [], [], wait))
        if monotonic() >= self._renew_at:
            await self._record(slice.saved)
        self._end_claiming()
        if slice.items and not self._is_stopping:
            self._start()
        self._feature.room_changed()
        while slice.running and not self._is_stopping:
            # A slice that ends on time needs no save before that.
            await self._wait_until(_next_save(monotonic() + 1.25 * turns.SLICE))
            if slice.running and not self._is_stopping:
                await self._save_so_far()
        if slice.running or self._may_have_thread_left():
            await self._save_so_far()
            return Release()  # A thread cannot be stopped, so the key stays held for its lease.
        if slice.is_lost:
            raise LeaseLost("it ran out, or the queue was purged")
        return await self._let_go(await self._wait_for_company(slice.final_report(wall_time())))

    async def _wait_until(self, time: float) -> None:
        """Or until a renewal is due, or there is news."""
        self.wake_at = time if self.slice.is_lost else min(time, self._renew_at)
        await self._news.wait()

    async def _wait_for_company(self, report: Report) -> Report:
        """A busy limit ends turns one by one. Those that are in no hurry share a later commit."""
        if report.outputs or report.pieces or report.failed or not self._feature.may_share_commits:
            return report
        is_spent = report.end == len(self.slice.items) and self._rows_end == self._head.next
        is_put_off = not report.end and report.wait > 2 * _SAVE_PROGRESS_EVERY
        if not (is_put_off or (is_spent and self.slice.limit_wait >= _LONG_LIMIT_WAIT)):
            return report
        began = monotonic()
        await self._wait_until(_next_save(began))
        waited = int(monotonic() - began)
        return report._replace(wait=max(1, report.wait - waited)) if is_put_off else report

    def _may_have_thread_left(self) -> bool:
        handler = self._consumer.chain.handler
        if not self._consumer.runner.is_cancelled or (handler and handler.is_async):
            return False
        return any(part.outcomes for part in self.slice.parts)

    def _start(self) -> None:
        slice, runner = self.slice, self._consumer.runner
        if self._is_blamed:
            slice.fail_first(Failure(CRASHED, final=True, ran=False))
        elif not slice.parts[0].pack.bodies:
            slice.fail_first(Failure(NO_BLOB, final=True, ran=False))
        elif self._unreadable:
            slice.fail_first(Failure(self._unreadable, final=True, ran=False))
        else:
            slice.begin(1 if self._head.singly else MOST_ITEMS_PER_SLICE)
            runner.start_slots()

    async def _load(self) -> int:
        """Give the slice its items. Gives the seconds to wait if it cannot have any now."""
        head, slice, feature, queue = self._head, self.slice, self._feature, self._consumer.queue
        rows = max(1, min(MAX_ROWS_PER_TURN, self._budget * head.next // max(1, head.size)))
        rows = 1 if head.singly else rows
        self._rows_end = min(head.next, head.first + rows)
        for number, message in (await self._keys.messages(self._name, head, rows)).items():
            unreadable: Unreadable | NewerFormat | None = None
            try:
                pack = wire.decode(message, queue)
            except (Unreadable, NewerFormat) as error:
                pack, unreadable = wire.verbatim(message), error
            size = pack.blob_bytes or sum(map(len, pack.bodies))
            is_full = self._bytes + size > self._budget or len(slice.items) >= MOST_ITEMS_PER_SLICE
            if slice.items and (is_full or unreadable or pack.blob or self._unreadable):
                self._rows_end = number
                break
            if isinstance(unreadable, NewerFormat):
                log.warning("A key of queue %r is left alone: %s", queue.name, unreadable)
                return self._lease
            if pack.blob and feature.bytes and feature.bytes + size > MAX_LEASED_BYTES:
                return 1
            self._unreadable = str(unreadable) if unreadable else None
            self._bytes += size
            feature.bytes += size
            await load_blob(self._consumer.client, pack)
            self._add_row(number, pack)
        return 0

    def _add_row(self, number: int, pack: Pack) -> None:
        head, now = self._head, wall_time()
        is_first = number == head.first
        offset = head.done if is_first else 0
        if not (offset or pack.attempts or (is_first and head.attempts)):
            telemetry.record_latency(self._consumer.queue.name, now - pack.enqueued - pack.delay)
        for part in unfinished_parts(pack, head) if is_first else [pack]:
            self.slice.add(part, number, offset, now)
            offset += len(part)

    def _end_claiming(self) -> None:
        self._feature.claiming -= self._is_claiming
        self._is_claiming = False

    async def _save_so_far(self) -> None:
        slice = self.slice
        try:
            if monotonic() >= self._renew_at and not slice.is_lost:
                await self._record(slice.saved)
            if not slice.is_lost and (report := slice.report_so_far()).end > slice.saved:
                await self._record((await self._store(report)).end)
        except LeaseLost:
            slice.is_lost = True
        except (Unavailable, StorageFull) as error:
            name = self._consumer.queue.name
            log.warning("The lease on a key of queue %r is not renewed yet: %s", name, error)

    async def _let_go(self, report: Report) -> Outcome:
        report = await self._store(report)
        if not await self._record(report.end, report):
            return _NOT_NEEDED
        # A turn that got nowhere keeps its count of crashes.
        has_run = report.end or report.wait
        return Deferral(report.wait) if has_run else Release()

    async def _store(self, report: Report) -> Report:
        """Store what takes the place of the items. Gives the report that may then be recorded."""
        consumer = self._consumer
        if consumer.uncovered.pending:
            await consumer.uncovered.wait()
        if consumer.uncovered.failures != self._publish_failures:
            return Report(self.slice.saved, [], [])
        if (report.outputs or report.pieces) and monotonic() >= self._renew_at:
            await self._record(self.slice.saved)  # A holder that was replaced must store nothing.
        if report.outputs and consumer.chain.output:
            await consumer.chain.output.publish(report.outputs)
        if report.pieces:
            await all_of([self._store_piece(piece) for piece in report.pieces])
        return report

    async def _store_piece(self, piece: Piece) -> None:
        consumer = self._consumer
        if piece.pack.death:
            await consumer.store_dead_letter(piece.pack)
        else:
            await consumer.connection.put_back(consumer.queue, piece.pack, piece.delay)

    async def _record(self, end: int, last: Report | None = None) -> bool:
        """Take the first `end` items out of their rows, and renew the lease or else let go.

        Gives whether the key has work left. Raises `LeaseLost` if it has another holder.
        """
        slice, claimed = self.slice, self._claimed
        first, done = self._rows_end, 0
        if end < len(slice.items):
            part, index, _ = slice.items[end]
            first, done = part.row, part.offset + index
        elif not end and last and last.wait:  # Nothing was loaded.
            first, done = claimed.first, claimed.done
        attempts, history = (0, ()) if end else (claimed.attempts, claimed.history)
        if last and (failed := last.failed):
            attempts, history = failed.attempts, failed.history[0] if failed.history else ()
        singly = 0 if self._is_blamed else max(0, claimed.singly - end)

        def decide(head: Head | None, now: float) -> Update | None:
            if head is None or not self._is_holder(head):
                return None
            head = head._replace(
                holder="" if last else head.holder,
                until=now + (last.wait if last else self._lease),
                done=done,
                attempts=attempts,
                history=history,
                singly=singly,
                finished=claimed.finished + end,
            )
            return without_rows_before(self._name, head, first)

        began = monotonic()
        change = Change(self._name, decide, self._head, is_guessed=bool(self._head.version))
        await self._keys.change(change)
        if not change.is_made:
            raise LeaseLost("it ran out, or the queue was purged")
        self._head, self._renew_at = change.head or claimed, began + _RENEW_AFTER * self._lease
        await self._count_as_saved(end, is_last=last is not None)
        return change.head is not None

    def _is_holder(self, head: Head) -> bool:
        return (head.id, head.holder) == (self._claimed.id, self._claimed.holder)

    async def _count_as_saved(self, end: int, *, is_last: bool) -> None:
        slice, totals = self.slice, self._consumer.totals
        saved, slice.saved = slice.items[slice.saved : end], end
        totals.handled += sum(index not in part.outcomes for part, index, _ in saved)
        if is_last:
            outcomes = [one for part in slice.parts for one in part.outcomes.values()]
            totals.failed += sum(isinstance(one, Failure) and one.ran for one in outcomes)
        # A row with a blob is always the first of its slice.
        if saved and (blob := saved[0][0].pack.blob) and not saved[0][0].outcomes:
            with contextlib.suppress(Unavailable):  # It is left as an orphan.
                await self._consumer.client.delete_blob(blob)
