"""One message, from the read that leased it until it is deleted, handed back or lost.

1. While its items run, its lease is renewed, and what has finished is saved from time to time.
2. When all have finished, their outputs, retries and dead letters are stored (`rules/outcome.py`).
3. Only then is the message deleted, or rewritten as one of those retries.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Protocol

from listener.features import MessageFeature
from listener.handler import CallChain
from listener.known_messages import KnownMessages
from listener.lag import LoopLag
from listener.options import HandlerOptions
from listener.rules import outcome
from listener.rules.outcome import Action, Deferral, Failure, Outcome, Piece, Progress, Release
from listener.state import Totals
from listener.uncovered import UncoveredPublishes
from pubsub import bare, wire
from pubsub.connection import Connection
from pubsub.dead_letters import load_blob
from pubsub.errors import LeaseLost, StorageFull
from pubsub.packing import EncodedPack
from pubsub.queue import Queue
from pubsub.queue_client import QueueClient
from pubsub.stores.base import Message
from pubsub.wire import Pack
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Tasks, all_of
from triggers.errors import Unavailable

log = get_logger("wakeq.listener")

_RENEW_AFTER = 0.4
"""The part of a lease after which it is renewed."""
_SAVE_PROGRESS_EVERY = 2.0
_PIECES_AT_ONCE = 32


class Holder(Protocol):
    """What a message needs of the `Consumer` that leased it."""

    queue: Queue[Any]
    options: HandlerOptions
    connection: Connection
    client: QueueClient
    chain: CallChain
    message_features: list[MessageFeature]
    known: "KnownMessages[LeasedMessage]"
    uncovered: UncoveredPublishes
    lag: LoopLag
    totals: Totals
    requests: Tasks
    settling: int

    def on_progress(self, progress: Progress) -> None: ...

    def on_leased(self, message: "LeasedMessage") -> None: ...

    def on_requeued(self, shard: int, piece: Piece) -> None: ...

    def on_lease_ended(self, message: "LeasedMessage", *, may_come_back: bool) -> None: ...

    async def store_dead_letter(self, pack: Pack) -> None: ...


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
        self, consumer: Holder, shard: int, message: Message, pack: Pack, asked_at: float
    ) -> None:
        self._consumer, self._client = consumer, consumer.client
        self.shard, self.id, self._pack = shard, message.id, pack
        self.bytes = pack.blob_bytes or sum(map(len, pack.bodies))
        self.progress = Progress(pack, consumer.on_progress)
        self.is_bare = consumer.queue.format != "wakeq" and bare.is_bare(message)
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
        self._one_request: asyncio.Lock | None = None
        self._saved = self._counted = 0
        """So many of the finished items have had their outcomes stored, and added to the totals."""
        self._saved_at = asked_at
        self._saving = self._renewing = self._settle_now = False
        self._all_succeeded = True
        self.is_blamed = False
        """It holds a turn that keeps killing its process. The key's first item must die for it."""
        self._reads: int
        self._lease: Lease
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
        self.is_blamed = self._pack.turns and action is Action.DEAD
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
        if now >= self._renew_at and self._lease is Lease.HELD and not self._renewing:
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

    def begin_plain_delete(self) -> str | None:
        """If deleting it is all that is left to do, give its receipt for the caller to do that."""
        if self._lease is not Lease.HELD or self._saving or self._pack.blob:
            return None
        if not self._has_nothing_to_store():
            return None
        self._count_all_as_handled()
        self._lease, self._saving = Lease.SETTLING, True
        return self._receipt

    def end_plain_delete(self, *, deleted: bool) -> None:
        """After a failure it tries by itself, since a renewal may have changed its receipt."""
        self._saving = False
        if deleted:
            self._end_lease(Lease.ENDED)
        elif self._lease is Lease.SETTLING:
            self._lease = Lease.HELD
        self.save()

    def settle_now(self) -> None:
        """Save what has finished, and release the items that have not."""
        self._settle_now = True
        self.save()

    async def _save(self) -> None:
        try:
            if self._has_nothing_to_store():
                self._count_all_as_handled()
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

    def _count_all_as_handled(self) -> None:
        self._consumer.totals.handled += self.progress.size - self._counted
        self._saved = self._counted = self.progress.size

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
        self._one_request = self._one_request or asyncio.Lock()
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
