"""Gets a leased message ready to run: its verdict, its notes and its blob."""

import asyncio
import contextlib
import math

from listener.holding.held import LeasedMessage
from listener.holding.leases import Leases
from listener.host import Host
from listener.rules.outcome import (
    WIDEST_SPLIT,
    Failure,
    Release,
    Verdict,
    triage,
    triage_unwritable,
)
from listener.rules.prefetch import MAX_HELD_BYTES
from listener.runner import Runner
from pubsub.dead_letters import load_blob
from pubsub.queue_client import QueueClient
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Signal, Tasks

log = get_logger("wakeq.listener")

_CRASHED = "its process died, or its lease ran out, on every attempt"
_NO_BLOB = "its blob is gone; a duplicate of this message may already have been handled"


class Arrivals:
    def __init__(
        self,
        stored: QueueClient,
        leases: Leases,
        slots: Runner,
        solo_slots: Runner,
        max_attempts: int,
        host: Host,
    ) -> None:
        self._stored, self._leases, self._host = stored, leases, host
        self._slots, self._solo_slots, self._max_attempts = slots, solo_slots, max_attempts
        self._tasks = Tasks(host.fail)
        self._in_order = asyncio.Lock() if slots.keeps_order else contextlib.nullcontext()
        self._unready: dict[LeasedMessage, None] = {}
        self._loaded: dict[LeasedMessage, int] = {}
        self._some_closed = Signal()
        self._stopped = False
        self.waiting = 0
        """Items that have arrived and have not yet reached the slots."""
        self.wary = False
        """The latest message was a bare suspect, whose crash would cost all others held a try."""

    def admit(self, held: LeasedMessage) -> None:
        judge = triage if held.writable else triage_unwritable
        verdict = judge(held.pack, held.reads, self._max_attempts)
        self.wary = not held.writable and verdict is not Verdict.RUN
        if verdict is Verdict.DEAD:
            held.set_back(Failure(_CRASHED, final=True, ran=False))
        elif verdict is Verdict.SPLIT:
            held.set_back(Release(math.ceil(held.size / WIDEST_SPLIT)))
        elif self._stopped:
            held.set_back(Release(held.size))
        elif verdict is not Verdict.RUN or held.pack.blob or self._must_queue():
            self._unready[held] = None
            self.waiting += held.size
            solo = verdict is Verdict.RUN_ALONE
            self._tasks.spawn(self._run_alone(held) if solo else self._prepare(held, verdict))
        else:
            self._slots.add(held)

    def closed(self, held: LeasedMessage) -> None:
        self._loaded.pop(held, None)
        self._some_closed.notify()

    async def stop(self) -> None:
        """Give back all that has not reached the slots, and all that arrives from now on."""
        self._stopped = True
        unready, self._unready = self._unready, {}
        for held in unready:
            held.set_back(Release(held.size))
        await self._tasks.cancel()

    def _must_queue(self) -> bool:
        return self._slots.keeps_order and bool(self._unready)

    async def _prepare(self, held: LeasedMessage, verdict: Verdict) -> None:
        async with self._in_order:
            if verdict is Verdict.NOTE_AND_RUN:
                await self._leases.write_notes(held)
            while self._loaded and sum(self._loaded.values()) + held.bytes > MAX_HELD_BYTES:
                await self._some_closed.wait()
            await self._hand_over(held, self._slots)

    async def _run_alone(self, held: LeasedMessage) -> None:
        name = self._stored.queue.name
        log.warning("Message %s of queue %r may have caused a crash; it runs alone", held.id, name)
        async with self._host.solitude.alone():
            held.pack.alone = True
            await self._leases.write_notes(held)
            await self._hand_over(held, self._solo_slots)
            # Until it is gone, the next suspect's crash would be laid at its door.
            while not held.closed:
                await self._some_closed.wait()
            # A lost lease closes it while its handler still runs.
            while self._solo_slots.active:
                await self._host.solitude.slot_freed.wait()

    async def _hand_over(self, held: LeasedMessage, slots: Runner) -> None:
        if held.pack.blob and not held.closed:
            self._loaded[held] = held.bytes
            await self._leases.guard(held, lambda: load_blob(self._stored, held.pack))
        del self._unready[held]
        self.waiting -= held.size
        if held.pack.bodies or held.closed:
            slots.add(held)
            slots.fill()
        else:
            held.set_back(Failure(_NO_BLOB, final=True, ran=False))
