"""Decides whether a leased message may run, and what becomes of each of its items. No I/O.

A message that comes back after a read that left no note in it has been through a *crash*: its
process died, or its lease ran out. After two crashes it is a *suspect*.

Invariants:
- Every item that neither succeeded nor was dropped is in exactly one piece, with its id and bytes
  unchanged.
- A crash is blamed on an item only if it was the sole suspect running, and only a blame can kill.
  That takes three if it ran alone, and six if other work ran too, since that may be the cause. It
  takes fewer only if the item ran alone and has no attempt left.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from listener.options import HandlerOptions
from pubsub.headers import Headers
from pubsub.wire import MAX_PACK_ITEMS, Death, Pack

WIDEST_SPLIT = 32
_SUSPECT_AFTER_CRASHES = 2
_MOST_BLAMES = 6
"""A crash with nothing else running counts as two."""
_SPARE_READS = 3
_EXPIRY_MARGIN = 300
"""Seconds in which, after a crash, some listener can be expected to read a message again."""
_SHARE_OF_SLOTS = {2: 2, 3: 8}
"""After this many crashes, suspects share the concurrency divided by this. Later, one slot."""


class Failure(NamedTuple):
    reason: str
    final: bool = False
    """It is a dead letter, whatever attempts it has left."""
    after: float | None = None
    ran: bool = True
    traceback: str = ""
    """Given only if the item becomes a dead letter."""


class Deferral(NamedTuple):
    """The handler put the item off for this many seconds."""

    after: float


class Release(NamedTuple):
    """The item did not get to run, and goes back at no cost in a pack of at most this size."""

    piece_size: int = MAX_PACK_ITEMS
    after: int = 0


class Drop(NamedTuple):
    """The item is a repeat, or was cancelled, so nothing takes its place."""

    why: str


Outcome = Failure | Deferral | Release | Drop
"""What happened to an item that did not succeed."""


class NotRun(Exception):
    """The item had no fair run, so it goes back at no cost in attempts."""


class Output(NamedTuple):
    """An item that a handler produced for its `output` queue."""

    id: str
    body: bytes
    headers: Headers


class Progress:
    """What has happened to one message's items. Any thread may record in it.

    An item's outcome or outputs are recorded before it joins `finished`, which it joins once.
    """

    __slots__ = (
        "_on_news",
        "finished",
        "is_cancelled",
        "is_overdue",
        "lease_is_lost",
        "on_report",
        "on_result",
        "outcomes",
        "outputs",
        "pack",
        "size",
    )

    def __init__(self, pack: Pack, on_news: Callable[["Progress"], None]) -> None:
        """`on_news` is called when the last item has finished, and when some are released."""
        self.pack, self.size, self._on_news = pack, len(pack.ids), on_news
        self.finished: list[int] = []
        self.outcomes: dict[int, Outcome] = {}
        self.outputs: dict[int, list[Output]] = {}
        self.lease_is_lost = False
        self.is_overdue = False
        """It was past its `retry_for` when it was leased, so this is its last attempt."""
        self.is_cancelled = False
        """Its items are no longer wanted: see `CallChain.cancel_items`."""
        self.on_result: Callable[[object], None] | None = None
        """Gets what a handler returned, unless that is None. If it raises, the attempt fails."""
        self.on_report: Callable[[float, str], None] | None = None
        """Gets what a handler passes to `Delivery.report_progress`."""

    @property
    def is_complete(self) -> bool:
        return len(self.finished) == self.size

    def finish(self, index: int) -> None:
        self.finished.append(index)
        if len(self.finished) == self.size:
            self._on_news(self)

    def finish_with(self, outcome: Outcome, index: int) -> None:
        self.outcomes[index] = outcome
        self.finish(index)

    def finish_unrun(self, outcome: Outcome, indexes: Iterable[int] | None = None) -> None:
        """Finish these items, or all of them, without running them."""
        for index in range(self.size) if indexes is None else indexes:
            self.outcomes[index] = outcome
            self.finished.append(index)
        self._on_news(self)


class Action(Enum):
    RUN = auto()
    NOTE_AND_RUN = auto()
    """Write the new counters to the message first."""
    RUN_AS_SUSPECT = auto()
    SPLIT = auto()
    DEAD = auto()


class Piece(NamedTuple):
    """A message to store. One whose pack has a `death` goes to the dead letters."""

    pack: Pack
    delay: int = 0
    cause: type[Outcome] = Failure


def unexplained_reads(pack: Pack, reads: int) -> int:
    """How many of a message's earlier reads its counters do not account for."""
    return max(0, reads - 1 - pack.reads)


def triage(pack: Pack, reads: int, max_attempts: int) -> Action:
    """Bring a pack's counters up to date, and say what to do with it."""
    if reads == 1 and not (pack.crashes or pack.reads or pack.death or pack.suspects or pack.alone):
        return Action.RUN  # The usual case, for which the rest would change nothing.
    crashes = unexplained_reads(pack, reads)
    was_suspect = pack.crashes >= _SUSPECT_AFTER_CRASHES
    was_alone, slots = pack.alone, 1 if pack.alone else pack.suspects
    if pack.death:  # Someone is listening to the dead letters themselves.
        pack.delay = max(0, round(pack.death.at - pack.enqueued))  # It was due when it died.
        pack.death, pack.attempts = None, 0
    pack.reads, pack.alone, pack.suspects = reads - 1, False, 0
    if slots or not was_suspect:  # A suspect that was still waiting for a slot caused no crash.
        pack.crashes += crashes
    if crashes and slots and len(pack) > 1:
        return Action.SPLIT
    if crashes and slots == 1:
        was_blamed = pack.blames > 0
        pack.attempts += 1
        pack.blames += 2 if was_alone else 1
        # To another listener a storage fault looks like a crash, so two of them must never kill.
        is_sure = was_alone and (max_attempts > _SUSPECT_AFTER_CRASHES or was_blamed)
        if pack.blames >= _MOST_BLAMES or (is_sure and pack.attempts >= max_attempts):
            return Action.DEAD
    elif crashes == len(pack) == 1 and not was_suspect and pack.attempts + 1 < max_attempts:
        pack.attempts += 1
    if pack.crashes >= _SUSPECT_AFTER_CRASHES or _is_last_chance(pack, max_attempts):
        return Action.RUN_AS_SUSPECT
    return Action.NOTE_AND_RUN if crashes and len(pack) == 1 else Action.RUN


def triage_bare(pack: Pack, reads: int, max_attempts: int) -> Action:
    """A message that other consumers must be able to read holds no notes, so each read counts.

    Its last attempt may have ended in a shutdown or in another item's crash, so it gets a few
    more as the sole suspect.
    """
    pack.attempts = reads - 1
    if pack.attempts < max_attempts:
        return Action.RUN
    return Action.RUN_AS_SUSPECT if pack.attempts < max_attempts + _SPARE_READS else Action.DEAD


def is_last_bare_read(pack: Pack, max_attempts: int) -> bool:
    """If it comes back once more it is dead, even if it never got to run."""
    return pack.attempts + 1 >= max_attempts + _SPARE_READS


def retry_time_left(pack: Pack, options: HandlerOptions, now: float) -> float:
    """Seconds until its `retry_for` is over, which counts from when it was due."""
    if options.retry_for is None:
        return math.inf
    return max(0, pack.enqueued + pack.delay + options.retry_for - now)


def is_last_attempt(progress: Progress, options: HandlerOptions) -> bool:
    return progress.is_overdue or progress.pack.attempts + 1 >= options.max_attempts


def may_expire(expires_at: float, now: float, lease: float) -> bool:
    """Whether a message could expire under a lease that begins now, or before it is found again."""
    return expires_at < now + lease + _EXPIRY_MARGIN


def suspect_slots(pack: Pack, options: HandlerOptions) -> int:
    """How many suspects may run at once while this one does."""
    if pack.crashes not in _SHARE_OF_SLOTS or _is_last_chance(pack, options.max_attempts):
        return 1
    return max(1, options.concurrency // _SHARE_OF_SLOTS[pack.crashes])


def _is_last_chance(pack: Pack, max_attempts: int) -> bool:
    return bool(pack.crashes) and len(pack) == 1 and pack.attempts + 1 >= max_attempts


def divide(
    progress: Progress, outcomes: Mapping[int, Outcome], options: HandlerOptions, now: float
) -> list[Piece]:
    """Where the items that did not succeed must go."""
    pieces: list[Piece] = []
    released: defaultdict[Release, list[int]] = defaultdict(list)
    deferred: defaultdict[int, list[int]] = defaultdict(list)
    retried: defaultdict[int, dict[int, str]] = defaultdict(dict)
    pack, is_last = progress.pack, is_last_attempt(progress, options)
    cleared = replace(pack, crashes=0, blames=0)  # An item that raised did not crash.
    backoff = options.retry.delay(1 + pack.attempts * options.doublings)
    backoff = min(backoff, retry_time_left(pack, options, now))
    for index, outcome in sorted(outcomes.items()):
        if isinstance(outcome, Drop):
            continue
        if isinstance(outcome, Release):
            released[outcome].append(index)
        elif isinstance(outcome, Deferral):
            deferred[math.ceil(outcome.after)].append(index)
        elif outcome.final or is_last:
            dead = cleared.piece([index])
            dead.attempts = pack.attempts + outcome.ran
            dead.death = Death(outcome.reason, now, outcome.traceback)
            pieces.append(Piece(dead))
        else:
            delay = math.ceil(backoff if outcome.after is None else outcome.after)
            retried[delay][index] = outcome.reason
    for (size, delay), indexes in released.items():
        pieces += [Piece(part, delay, Release) for part in pack.pieces(indexes, size)]
    for delay, indexes in deferred.items():
        pieces.append(Piece(cleared.piece(indexes), delay, Deferral))
    for delay, reasons in retried.items():
        retry = replace(cleared.piece(list(reasons)), attempts=pack.attempts + 1)
        retry.note_failures(now, list(reasons.values()))
        pieces.append(Piece(retry, delay))
    return pieces
