"""Runs the messages that belong to jobs. Other messages never come here.

1. Before a message's items run, their positions are claimed. Repeats are dropped, and so are the
   items of a cancelled job. In a queue with a key, the rest become dead letters.
2. While they run, a trigger that says the queue's state has changed makes it look for a cancel.
3. Once their outputs and dead letters are stored, they are recorded as done or dead. That may end
   the job, which sends its `then` item. Only after that is the message deleted.
4. A listener that has seen a job clears out the queue's ended jobs, each when its time is up.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

from listener.consumer import Consumer
from listener.features import Leased, MessageFeature, QueueFeature
from listener.handler import CANCELLED
from listener.rules.outcome import Drop, Failure, Outcome, Piece, Release
from pubsub.errors import InvalidItem, StorageFull
from pubsub.jobs.state import Head, JobRecord, indexes_in, masks_of
from pubsub.jobs.store import MAX_RESULT_BYTES_IN_ROW, JobEnded, JobRows, JobStore
from pubsub.timers import LONGEST_WAIT_IN_QUEUE
from pubsub.wire import JobTag, Pack
from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import OnError, Signal, Tasks, all_of
from triggers.errors import Unavailable
from triggers.events import LinkDown, LinkUp
from triggers.router import WakeEvent

log = get_logger("wakeq.jobs")

_REPEAT, _CHECKED = Drop("a repeat"), Drop("a check")
_HAS_KEY = Failure(
    "it was submitted as a job, and its queue has key=, so it takes none. Publish the item instead",
    final=True,
    ran=False,
)
_MAX_NOTE_LENGTH = 200
_REPORT_EVERY = 1.0
_COPY_WAITS = 2
_RENEW_RUN_AFTER = 0.4
"""The part of a lease after which a single job is noted as still running."""
_LOOK_FOR_CANCEL_EVERY = {True: 30.0, False: 5.0}
"""By whether the bus link is up. Even then, a process may die between a cancel and its trigger."""
_CLEAR_AT_MOST_EVERY = 60.0
_WHILE_PAUSED = 3600.0


@dataclass(slots=True)
class _Held:
    """A job of which this listener has leased messages."""

    rows: JobRows
    messages: dict[Leased, None] = field(default_factory=dict)


class _SingleRun:
    """What the handler of a single job gives: its result, and reports on its progress."""

    def __init__(self, encode: Callable[[object], bytes], on_news: Callable[[], None]) -> None:
        self._encode, self._on_news = encode, on_news
        self.result: bytes | None = None
        self.report: tuple[float, str] | None = None
        self.has_news = False

    def on_result(self, result: object) -> None:
        self.result = self._encode(result)

    def on_report(self, fraction: float, note: str) -> None:
        self.report = fraction, note[:_MAX_NOTE_LENGTH].encode(errors="replace").decode()
        if not self.has_news:
            self.has_news = True
            self._on_news()

    def write_report(self, head: Head) -> None:
        if self.report:
            head.progress, head.note = self.report


class Jobs(QueueFeature, MessageFeature):
    def __init__(
        self, consumer: Consumer, on_ended: Callable[[JobEnded], None], on_error: OnError
    ) -> None:
        self._consumer, self._queue, self._chain = consumer, consumer.queue, consumer.chain
        self._store = JobStore(consumer.connection, consumer.queue, on_ended, patient=True)
        self._loop, self._tasks = asyncio.get_running_loop(), Tasks(on_error)
        self._held: dict[str, _Held] = {}
        self._runs: WeakKeyDictionary[Leased, _SingleRun] = WeakKeyDictionary()
        """A message whose lease was lost may come back with its run, so these outlast leases."""
        self._reporting: set[Leased] = set()
        self._renewals: dict[Leased, asyncio.TimerHandle] = {}
        self._wake_watch, self._clear_at_changed = Signal(), Signal()
        self._clear_at = math.inf
        self._link_is_up = self._is_watching = self._must_look = False
        self._has_seen_a_job = self._is_clearing = False

    def start(self) -> None:
        self._consumer.message_features.append(self)

    def on_event(self, event: WakeEvent) -> None:
        if isinstance(event, LinkUp | LinkDown):
            self._link_is_up = isinstance(event, LinkUp)
        elif not event.state_changed:
            return
        self._must_look = bool(self._held)
        self._wake_watch.notify()

    def is_busy(self) -> bool:
        return self._is_clearing

    async def close(self) -> None:
        for renewal in self._renewals.values():
            renewal.cancel()
        await self._tasks.cancel()

    # A message's steps

    def handles(self, pack: Pack) -> bool:
        return pack.job is not None and pack.job.queue == self._queue.name

    async def before_run(self, message: Leased) -> Mapping[int, Outcome]:
        pack, tag = message.progress.pack, _tag_of(message)
        masks, rows = masks_of(pack.positions), self._hold(message)
        if tag.kind == "check":
            return {0: await rows.change(_check_publisher)}

        def claim(record: JobRecord, now: float) -> Mapping[int, Outcome]:
            if not (head := _head_for(tag, record)):
                return {}
            if head.cancelled:
                return dict.fromkeys(range(len(pack)), CANCELLED)
            if repeats := indexes_in(record.claim(tag.submission, masks), pack.positions):
                return dict.fromkeys(repeats, _REPEAT)
            if head.single and not self._queue.key:
                # This may be the retry that replaces the other message, so it is never dropped.
                if head.running_in not in (None, message.id) and now < head.running_until:
                    return {0: Release(after=_COPY_WAITS)}
                head.running_in, head.running_until = message.id, now + self._chain.options.lease
            return {}

        unrun = await rows.change(claim, masks)
        if self._queue.key:  # Only a publisher that does not declare the key can have sent it.
            return unrun or dict.fromkeys(range(len(pack)), _HAS_KEY)
        self._chain.may_cancel_items = True
        self._stop_if_cancelled(tag.id)
        if tag.kind == "single" and not unrun:
            self._follow_run(message)
            self._plan_renewal(message)
        return unrun

    async def before_settle(
        self, message: Leased, succeeded: Sequence[int], pieces: Sequence[Piece]
    ) -> None:
        pack, tag, run = message.progress.pack, _tag_of(message), self._runs.get(message)
        deaths = [(one.pack.positions, one.pack.death) for one in pieces if one.pack.death]
        wait = max((piece.delay for piece in pieces), default=0)
        is_news = succeeded or deaths or run or wait > LONGEST_WAIT_IN_QUEUE
        if tag.kind == "check" and deaths:
            await self._hold(message).change(_give_up)
        if tag.kind == "check" or not (is_news or (tag.kind == "single" and pieces)):
            return
        is_whole = len(succeeded) == len(pack)
        done = masks_of(
            pack.positions if is_whole else sorted(pack.positions[i] for i in succeeded)
        )
        rows, result = self._hold(message), run.result if run and succeeded else None
        in_blob = result is not None and len(result) > MAX_RESULT_BYTES_IN_ROW
        if result and in_blob:
            await self._store.put_blob(tag.id, tag.submission, result)

        def finish(record: JobRecord, now: float) -> None:
            if not (head := _head_for(tag, record)):
                return
            if record.finish(tag.submission, done) and result is not None:
                head.result, head.result_in_blob = None if in_blob else result.decode(), in_blob
            for positions, death in deaths:
                record.finish(tag.submission, masks_of(positions), dead_because=death.reason)
            if wait > LONGEST_WAIT_IN_QUEUE:
                head.due = max(head.due, now + wait)
            if head.running_in == message.id or (head.single and head.done):
                head.running_in, head.running_until = None, 0
                if run:
                    run.write_report(head)

        await rows.change(finish, masks_of(pack.positions))
        self._stop_if_cancelled(tag.id)

    def on_lease_ended(self, message: Leased) -> None:
        tag = _tag_of(message)
        if renewal := self._renewals.pop(message, None):
            renewal.cancel()
        if held := self._held.get(tag.id):
            held.messages.pop(message, None)
            if not held.messages:
                del self._held[tag.id]
            if not self._held:
                self._wake_watch.notify()
            self._plan_clearing(tag.keep)

    def _hold(self, message: Leased) -> JobRows:
        id = _tag_of(message).id
        held = self._held.get(id) or _Held(JobRows(self._store, id))
        if not message.progress.lease_is_lost:  # Otherwise nothing would let go of it again.
            self._held[id], held.messages[message] = held, None
            if not self._is_watching:
                self._is_watching = True
                self._tasks.spawn(self._watch_for_cancels())
        return held.rows

    # Keeping a copy of a single job's message waiting

    def _plan_renewal(self, message: Leased) -> None:
        if not message.progress.lease_is_lost:
            self._renewals[message] = self._loop.call_later(
                _RENEW_RUN_AFTER * self._chain.options.lease,
                lambda: self._tasks.spawn(self._renew_run(message)),
            )

    async def _renew_run(self, message: Leased) -> None:
        def renew(record: JobRecord, now: float) -> None:
            if record.head and record.head.running_in == message.id:
                record.head.running_until = now + self._chain.options.lease

        self._plan_renewal(message)
        with contextlib.suppress(Unavailable, StorageFull):  # At worst, a copy runs too.
            await self._hold(message).change(renew)

    # Results and progress

    def _follow_run(self, message: Leased) -> None:
        progress, weak = message.progress, ref(message)

        def on_news() -> None:
            call_on(self._loop, lambda: self._start_reports(weak()), Context())

        run = self._runs[message] = _SingleRun(self._encode_result, on_news)
        progress.on_report = run.on_report
        # A batch's value belongs to no one item. With `output=`, a value is a result only if asked.
        handler = self._chain.handler
        if handler and not handler.batching and (self._queue.result_type or not handler.output):
            progress.on_result = run.on_result

    def _encode_result(self, result: object) -> bytes:
        try:
            return self._queue.result_codec.encode(result)
        except InvalidItem as error:
            raise InvalidItem(
                f"Queue {self._queue.name!r} refused a job's result: {error}. "
                "Declare the type that the handler returns with Queue(..., result=)"
            ) from None

    def _start_reports(self, message: Leased | None) -> None:
        if message and message not in self._reporting:
            self._reporting.add(message)
            self._tasks.spawn(self._store_reports(message, self._runs[message]))

    async def _store_reports(self, message: Leased, run: _SingleRun) -> None:
        def report(record: JobRecord, now: float) -> None:
            if record.head and record.head.running_in == message.id:
                run.write_report(record.head)

        try:
            while run.has_news and not message.progress.is_complete:
                run.has_news = False
                with contextlib.suppress(Unavailable, StorageFull):  # The next report replaces it.
                    await self._hold(message).change(report)
                await asyncio.sleep(_REPORT_EVERY)
        finally:
            self._reporting.remove(message)

    # Cancelling

    async def _watch_for_cancels(self) -> None:
        while self._held:
            interval = _LOOK_FOR_CANCEL_EVERY[self._link_is_up]
            if self._must_look or not await self._wake_watch.wait(interval):
                self._must_look = False
                await all_of([self._look_for_cancel(id, held) for id, held in self._held.items()])
        self._is_watching = False

    async def _look_for_cancel(self, id: str, held: _Held) -> None:
        with contextlib.suppress(Unavailable):  # It looks again soon.
            head, _ = await self._store.read_head(id)
            self._cancel_messages(held, head)

    def _stop_if_cancelled(self, id: str) -> None:
        if held := self._held.get(id):
            self._cancel_messages(held, held.rows.head)

    def _cancel_messages(self, held: _Held, head: Head | None) -> None:
        if head and head.cancelled:
            for message in held.messages:
                if not message.progress.is_cancelled:
                    self._chain.cancel_items(message.progress)

    # Clearing out

    def _plan_clearing(self, keep: float) -> None:
        """A job that has just been seen may have ended. Earlier runs may have left others."""
        if not self._has_seen_a_job:
            self._has_seen_a_job = True
            self._tasks.spawn(self._keep_clearing())
        if (time := monotonic() + keep) < self._clear_at:
            self._clear_at = time
            self._clear_at_changed.notify()

    async def _keep_clearing(self) -> None:
        while True:
            # The items of a cancelled job are dropped only while its row is there.
            wait = _WHILE_PAUSED if self._consumer.watcher.is_paused else await self._clear()
            self._clear_at = min(self._clear_at, monotonic() + wait)
            await asyncio.sleep(_CLEAR_AT_MOST_EVERY)
            while (wait := self._clear_at - monotonic()) > 0:
                if not await self._clear_at_changed.wait(wait if wait < math.inf else None):
                    break
            self._clear_at = math.inf

    async def _clear(self) -> float:
        self._is_clearing = True
        try:
            return await self._store.clear_expired()
        except (Unavailable, StorageFull) as error:
            log.warning("Old jobs of queue %r are not cleared out yet: %s", self._queue.name, error)
            return 0
        finally:
            self._is_clearing = False


def _tag_of(message: Leased) -> JobTag:
    tag = message.progress.pack.job
    assert tag
    return tag


def _head_for(tag: JobTag, record: JobRecord) -> Head | None:
    """None if the message has outlived its job, as a dead letter may. It then runs uncounted."""
    if tag.kind == "single":
        record.create_single(tag.id, tag.submission, tag.keep)
    head = record.head
    is_its_own = head and (
        head.single if tag.kind == "single" else tag.submission in head.submissions
    )
    return head if is_its_own else None


def _check_publisher(record: JobRecord, now: float) -> Outcome:
    """Give up a load whose publisher has gone quiet. If it is alive, ask again later."""
    if (head := record.head) and head.is_open and now < head.open_until:
        return Release(after=math.ceil(head.open_until - now) + LONGEST_WAIT_IN_QUEUE)
    _give_up(record, now)
    return _CHECKED


def _give_up(record: JobRecord, now: float) -> None:
    """Also for a check that has become a dead letter. A live publisher stores another."""
    if record.head and record.head.is_open:
        record.head.abandoned = True
