"""Gets a leased message to the runner, or decides that it must not run.

An ordinary message goes straight there. Others first wait for a suspect's slot (`isolation.py`),
have notes written in them, move to a copy that does not expire, pass a feature's step
(`features.py`), or load their blob.
"""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from typing import Protocol

from listener.isolation import LEASES_IN_SLOT, CrashIsolation, Suspect
from listener.options import HandlerOptions
from listener.rules import outcome
from listener.rules.outcome import Action, Failure, Outcome, Progress, Release
from listener.rules.prefetch import MAX_LEASED_BYTES
from listener.runner import Runner
from pubsub.stores.base import MAX_VISIBILITY
from triggers._runtime.backoff import rng
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Signal, Tasks

log = get_logger("wakeq.listener")

_BARE_SUSPECT_HEAD_START = 3.0
_SUSPECTS_KEPT_WAITING = 8
_TIME_TO_COME_BACK = 5.0
_COME_BACK_CHECK_INTERVAL = 0.25

_RELEASE = Release()
CRASHED = "its process died, or its lease ran out, on every attempt"
NO_BLOB = "its blob is gone; a duplicate of this message may already have been handled"


class Candidate(Suspect, Protocol):
    """What admission needs of a `LeasedMessage`, which documents each of these."""

    id: str
    progress: Progress
    bytes: int
    leased_at: float
    is_bare: bool
    needs_copy: bool
    needs_preparing: bool

    @property
    def is_being_copied(self) -> bool: ...

    @property
    def may_come_back(self) -> bool: ...

    def triage(self) -> Action: ...

    async def outlast_expiry(self) -> None: ...

    async def write_notes(self) -> bool: ...

    async def note_start_as_suspect(self, slots: int, alone: bool) -> bool: ...

    async def before_run(self) -> Mapping[int, Outcome] | None: ...

    async def load_blob(self) -> None: ...


class Admission:
    def __init__(
        self,
        queue_name: str,
        options: HandlerOptions,
        runner: Runner,
        isolation: CrashIsolation,
        leased: Mapping[Progress, Candidate],
        message_ended: Signal,
        tasks: Tasks,
    ) -> None:
        self._queue_name, self._options = queue_name, options
        self._runner, self._isolation = runner, isolation
        self._leased, self._message_ended, self._tasks = leased, message_ended, tasks
        self.preparing: dict[Candidate, None] = {}
        self.waiting_suspects: dict[Candidate, None] = {}
        self._last_bare_suspect: Candidate | None = None
        self._blob_bytes: dict[Candidate, int] = {}
        self._keeps_order = runner.policy.keeps_order
        self._in_order = asyncio.Lock() if self._keeps_order else contextlib.nullcontext()
        self._is_open = True

    def admit(self, message: Candidate) -> None:
        action, progress = message.triage(), message.progress
        is_ordinary = action is Action.RUN
        is_bare_suspect = message.is_bare and not is_ordinary
        if self._options.retry_for is not None:
            time_left = outcome.retry_time_left(progress.pack, self._options, wall_time())
            progress.is_overdue = not time_left
        self._last_bare_suspect = message if is_bare_suspect else None
        if is_ordinary and self._is_open and not (message.needs_preparing or self._must_wait()):
            self._runner.add(progress)
        elif action is Action.DEAD:
            progress.finish_unrun(Failure(CRASHED, final=True, ran=False))
        elif action is Action.SPLIT:
            progress.finish_unrun(Release(math.ceil(progress.size / outcome.WIDEST_SPLIT)))
        elif not self._is_open:
            progress.finish_unrun(Release())
        elif is_bare_suspect and self._could_die_unrun(message):
            # It may be the killer, so its copy must not run beside the suspects that are left.
            message.needs_copy = True
            wait = self._options.lease * LEASES_IN_SLOT * rng.uniform(1, 3)
            progress.finish_unrun(Release(after=min(MAX_VISIBILITY, round(wait))))
        elif action is Action.RUN_AS_SUSPECT:
            self.waiting_suspects[message] = None
            self._tasks.spawn(self._run_suspect(message))
        else:
            self.preparing[message] = None
            self._tasks.spawn(self._prepare_and_run(message, action))

    def most_to_read(self, batch_size: int, *, is_reading: bool) -> int:
        """If a bare suspect crashes, every bare message leased beside it loses an attempt."""
        if not (suspect := self._last_bare_suspect):
            return batch_size
        # Those in a line share one head start, or healthy items would wait for the sum.
        first = next(iter(self.waiting_suspects), suspect)
        is_new = monotonic() - first.leased_at < _BARE_SUSPECT_HEAD_START
        return 0 if is_reading or (is_new and suspect.progress in self._leased) else 1

    def release_surplus_suspects(self, now: float) -> None:
        """Those far back in the line cost renewals here, and could run in another listener."""
        lease = self._options.lease
        for message in list(self.waiting_suspects)[_SUSPECTS_KEPT_WAITING:]:
            if now - message.leased_at >= lease and not message.is_bare:
                del self.waiting_suspects[message]
                message.progress.finish_unrun(Release(after=lease))

    def on_lease_ended(self, message: Candidate) -> None:
        self._blob_bytes.pop(message, None)
        if self.preparing or self.waiting_suspects:
            self._release_unstarted(message)

    def close(self) -> None:
        """Release what has not reached the runner, and all that comes until `open` is called."""
        self._is_open = False
        for message in [*self.preparing, *self.waiting_suspects]:
            self._release_unstarted(message)

    def open(self) -> None:
        self._is_open = True

    def _could_die_unrun(self, bare: Candidate) -> bool:
        """If a suspect that is ahead of it kills the process, its last read will have been used."""
        is_last = outcome.is_last_bare_read(bare.progress.pack, self._options.max_attempts)
        return is_last and bool(self.waiting_suspects or self._isolation.running)

    def _must_wait(self) -> bool:
        return self._isolation.one_runs_alone or (self._keeps_order and bool(self.preparing))

    async def _prepare_and_run(self, message: Candidate, action: Action) -> None:
        async with self._in_order:
            await message.outlast_expiry()
            await self._isolation.before_other_work()
            if action is Action.NOTE_AND_RUN:
                await message.write_notes()
            await self._run(message)

    async def _run_suspect(self, message: Candidate) -> None:
        slots = outcome.suspect_slots(message.progress.pack, self._options)
        async with self._isolation.slot(slots, self._options.lease, message) as alone:
            if message not in self.waiting_suspects:  # Its lease was lost while it waited.
                return
            log.warning(
                "Message %s of queue %r may have caused a crash, so it runs with at most %d other "
                "such messages",
                *(message.id, self._queue_name, slots - 1),
            )
            del self.waiting_suspects[message]
            self.preparing[message] = None
            for other in [other for other in self._leased.values() if other.is_being_copied]:
                while other.progress in self._leased:  # It must be safe before this one can crash.
                    await self._message_ended.wait()
            await message.outlast_expiry()
            has_notes = await message.note_start_as_suspect(slots, alone)
            await self._run(message, may_run=has_notes)
            self._runner.policy.flush()
            await self._wait_until_gone(message)

    async def _wait_until_gone(self, suspect: Candidate) -> None:
        """While its notes say that it is running, the next suspect's crash would be blamed on it.

        A lost lease neither clears the notes nor ends its handlers.
        """
        timeout = self._options.lease + _TIME_TO_COME_BACK
        deadline = monotonic() + timeout
        while True:
            if suspect.progress in self._leased or not suspect.progress.is_complete:
                await self._message_ended.wait()
                deadline = monotonic() + timeout
            elif suspect.may_come_back and monotonic() < deadline:
                await self._message_ended.wait(_COME_BACK_CHECK_INTERVAL)
            else:
                return

    async def _run(self, message: Candidate, *, may_run: bool = True) -> None:
        progress = message.progress
        unrun = await message.before_run() if may_run and message in self.preparing else {}
        if progress.pack.blob and unrun == {}:
            await self._load_blob(message)
        if self.preparing.pop(message, True):  # It has been released in the meantime.
            return
        if unrun is None:  # A feature has taken it over.
            return
        if unrun or not may_run:
            for index in range(progress.size):
                progress.finish_with(unrun.get(index, _RELEASE), index)
        elif not progress.pack.bodies:
            progress.finish_unrun(Failure(NO_BLOB, final=True, ran=False))
        else:
            self._runner.add(progress)
            self._runner.start_slots()

    async def _load_blob(self, message: Candidate) -> None:
        loaded = self._blob_bytes
        while loaded and sum(loaded.values()) + message.bytes > MAX_LEASED_BYTES:
            await self._message_ended.wait()
        if message in self.preparing:
            loaded[message] = message.bytes
            await message.load_blob()

    def _release_unstarted(self, message: Candidate) -> None:
        for unstarted in (self.preparing, self.waiting_suspects):
            if message in unstarted:
                del unstarted[message]
                message.progress.finish_unrun(Release())
