"""Keeps leases alive, and settles messages: whatever replaces an item is stored before it goes."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Protocol

from listener.handling.output import Output
from listener.holding.held import LeasedMessage
from listener.host import Host
from listener.options import HandlerOptions
from listener.rules.outcome import Failure, Outcome, Piece, Release, divide
from listener.state import Tally
from pubsub import wire
from pubsub.dead_letters import DeadLetter, letters_in
from pubsub.errors import LeaseLost, StorageFull
from pubsub.queue_client import POISON, QueueClient
from pubsub.wire import MAX_PACK_ITEMS, Pack
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Tasks, all_of
from triggers.errors import Unavailable

log = get_logger("wakeq.listener")

_RENEW_AFTER = 0.4
_SAVE_PROGRESS_EVERY = 2.0
_PIECES_AT_ONCE = 32
_HOOK_CALLS = 4
_HOOK_RETRY = Backoff(0.5, 2)
_HOOK_TIMEOUT = 60.0


class LeaseEvents(Protocol):
    def requeued(self, shard: int, piece: Piece) -> None: ...

    def closed(self, held: LeasedMessage) -> None: ...


class Leases:
    def __init__(
        self,
        stored: QueueClient,
        handling: HandlerOptions,
        output: Output | None,
        host: Host,
        events: LeaseEvents,
    ) -> None:
        self._stored, self._handling, self._output = stored, handling, output
        self._host, self._events, self._name = host, events, stored.queue.name
        self._tasks = Tasks(host.fail)
        self.held: dict[LeasedMessage, None] = {}
        self.bytes = self.settling = 0
        self.tally = Tally()

    def hold(self, held: LeasedMessage, asked_at: float) -> None:
        self.held[held] = None
        self.bytes += held.bytes
        held.saved_at = asked_at
        held.renew_at = asked_at + _RENEW_AFTER * self._handling.lease

    def tend(self, now: float) -> None:
        """Renew what is due, and save the progress of packs that take a while."""
        for held in self.held:
            if now >= held.renew_at and not held.renewing:
                held.renewing = True
                self._tasks.spawn(self._renew(held))
            overdue = held.setbacks or now - held.saved_at >= _SAVE_PROGRESS_EVERY
            if overdue and len(held.finished) > held.saved:
                self.save(held)

    def save(self, held: LeasedMessage) -> None:
        """Store what has happened so far; if that is all, settle the message."""
        if not (held.saving or held.closed):
            held.saving = True
            self.settling += 1
            self._tasks.spawn(self._save(held))

    async def write_notes(self, held: LeasedMessage) -> None:
        """Put its counters in the message, so that a crash from now on is counted rightly."""
        if held.writable and (text := wire.encode_if_it_fits(held.pack)):
            await self.guard(held, lambda: self._update(held, text))

    async def guard(self, held: LeasedMessage, work: Callable[[], Awaitable[None]]) -> None:
        """Let go of the message if the work fails. It comes back when its lease runs out."""
        try:
            await work()
        except (LeaseLost, Unavailable, StorageFull) as error:
            if not held.closed:
                self.tally.lost_leases += 1
                log.warning(
                    "Lost the lease on message %s of queue %r, so its items may run again: %s",
                    *(held.id, self._name, error),
                )
                self._close(held)
        except Exception:
            self._close(held)
            raise

    async def close(self, timeout: float) -> None:
        """Save what has finished, and release the rest."""
        for held in self.held:
            held.cut_short = True
            self.save(held)
        await self._tasks.join(timeout)
        await self._tasks.cancel()

    async def _renew(self, held: LeasedMessage) -> None:
        async def try_to_renew() -> None:
            try:
                await self._update(held, None)
            except (Unavailable, StorageFull) as error:
                log.warning("A lease in queue %r is not renewed yet: %s", self._name, error)

        await self.guard(held, try_to_renew)
        held.renewing = False

    async def _update(self, held: LeasedMessage, text: str | None) -> None:
        async with held.request:
            if not held.closed:
                began, lease = monotonic(), self._handling.lease
                held.receipt = await self._stored.update(
                    held.shard, held.id, held.receipt, lease, text
                )
                held.renew_at = began + _RENEW_AFTER * lease

    async def _save(self, held: LeasedMessage) -> None:
        try:
            await self.guard(held, lambda: self._checkpoint(held))
        except asyncio.CancelledError:
            # Its setbacks and outputs may be half stored, so it must never be settled.
            self._close(held)
            raise
        finally:
            held.saving = False
            self.settling -= 1
        if held.complete:
            self.save(held)

    async def _checkpoint(self, held: LeasedMessage) -> None:
        finished = held.finished[:]
        last = held.cut_short or len(finished) == held.size
        news, setbacks = finished[held.saved :], _take_setbacks(held, finished)
        self._count(len(news), setbacks)
        unfinished = _missing(held, finished)
        if last:
            setbacks.update(dict.fromkeys(unfinished, Release(MAX_PACK_ITEMS)))
        if self._output and (emitted := [e for i in news for e in held.outputs.pop(i, ())]):
            await self._output.publish(emitted)
        pieces = divide(held.pack, setbacks, self._handling, wall_time()) if setbacks else []
        kept = _keep_in_place(held, pieces) if last else None
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            await all_of([self._store(held, p) for p in pieces[first : first + _PIECES_AT_ONCE]])
        held.saved, held.saved_at = len(finished), monotonic()
        if last:
            await self._settle(held, kept, succeeded=not setbacks)
        elif not held.complete:
            rest = replace(
                held.pack.piece(unfinished), reads=held.pack.reads, alone=held.pack.alone
            )
            await self._update(held, wire.encode_if_it_fits(rest))

    def _count(self, finished: int, setbacks: dict[int, Outcome]) -> None:
        self.tally.handled += finished - len(setbacks)
        self.tally.failed += sum(isinstance(s, Failure) and s.ran for s in setbacks.values())

    async def _store(self, held: LeasedMessage, piece: Piece) -> None:
        if held.closed:
            return
        if piece.pack.death:
            await self._stored.put_pack(POISON, piece.pack)
            await self._mourn(piece.pack)
        else:
            await self._stored.put_pack(held.shard, piece.pack, piece.delay)
            self._events.requeued(held.shard, piece)

    async def _mourn(self, pack: Pack) -> None:
        """Hooks run before the original is deleted, so a crash repeats them and skips none."""
        for letter in letters_in(self._name, pack):
            self.tally.dead_letters += 1
            log.error("Item %r of queue %r is dead: %s", letter.id, self._name, letter.reason)
            for hook in self._host.dead_letter_hooks:
                await self._tell(hook, letter)

    async def _tell(self, hook: Callable[[DeadLetter], object], letter: DeadLetter) -> None:
        for call in range(1, _HOOK_CALLS + 1):
            try:
                async with asyncio.timeout(_HOOK_TIMEOUT):
                    await self._host.user_code.call(hook, letter)
                return
            except Exception as error:
                if call < _HOOK_CALLS:
                    await asyncio.sleep(_HOOK_RETRY.delay(call))
                else:
                    log.exception("An on_dead_letter hook failed %d times on %r", call, letter.id)
                    self._host.on_handler_error(error)

    async def _settle(
        self, held: LeasedMessage, kept: tuple[Piece, str | None] | None, *, succeeded: bool
    ) -> None:
        async with held.request:
            if held.closed:
                return
            if kept:
                piece, text = kept
                await self._stored.update(held.shard, held.id, held.receipt, piece.delay, text)
                self._events.requeued(held.shard, piece)
            elif not await self._delete(held):
                succeeded = False
            self._close(held)
        if succeeded and held.pack.blob:
            try:
                await self._stored.delete_blob(held.pack.blob)
            except Unavailable as error:
                log.warning("Blob %r is left as an orphan: %s", held.pack.blob, error)

    async def _delete(self, held: LeasedMessage) -> bool:
        """False if it is gone, but not surely enough to delete its blob."""
        doubts: list[None] = []
        try:
            await self._stored.delete(
                held.shard, held.id, held.receipt, lambda: doubts.append(None)
            )
        except LeaseLost:
            # While nobody else can have it, only a try whose answer was lost explains this.
            if doubts and monotonic() < held.renew_at:
                return False
            raise
        return True

    def _close(self, held: LeasedMessage) -> None:
        if not held.closed:
            held.closed = True
            del self.held[held]
            self.bytes -= held.bytes
            self._events.closed(held)


def _take_setbacks(held: LeasedMessage, finished: list[int]) -> dict[int, Outcome]:
    if not held.setbacks:
        return {}
    return {i: held.setbacks.pop(i) for i in finished[held.saved :] if i in held.setbacks}


def _missing(held: LeasedMessage, finished: list[int]) -> list[int]:
    if len(finished) == held.size:
        return []
    return sorted(set(range(held.size)).difference(finished))


def _keep_in_place(held: LeasedMessage, pieces: list[Piece]) -> tuple[Piece, str | None] | None:
    """Take out a piece that the original message can become, with its new text."""
    if not pieces or pieces[-1].pack.death:
        return None
    if not held.writable:
        return pieces.pop(), None
    text = wire.encode_if_it_fits(replace(pieces[-1].pack, reads=held.reads))
    return (pieces.pop(), text) if text else None
