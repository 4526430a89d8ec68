"""Decides what becomes of each item of a message. No I/O.

Invariants:
- Every item that did not succeed is in exactly one piece, with its id and bytes unchanged.
- An item is charged only for its own failure. A crash takes its last attempt only if it was
  running alone.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from listener.options import HandlerOptions
from pubsub.wire import Death, Pack

WIDEST_SPLIT = 32
_SUSPECT_AFTER_CRASHES = 2
_SPARE_READS = 3


class Verdict(Enum):
    RUN = auto()
    NOTE_AND_RUN = auto()
    """Write the new counters to the message first."""
    RUN_ALONE = auto()
    SPLIT = auto()
    DEAD = auto()


class Failure(NamedTuple):
    reason: str
    final: bool = False
    after: float | None = None
    ran: bool = True


class Release(NamedTuple):
    """The item was not tried, and goes back in a pack of at most this size."""

    piece_size: int


Outcome = Failure | Release


class Excused(Exception):
    """The item had no fair run, so it goes back at no cost in attempts."""


class Piece(NamedTuple):
    """A message to store. One whose pack has a `death` goes to the dead letters."""

    pack: Pack
    delay: int = 0
    untried: bool = False


def triage(pack: Pack, reads: int, max_attempts: int) -> Verdict:
    """Bring a pack's counters up to date. A read that left no note behind was a crash."""
    unexplained = max(0, reads - 1 - pack.reads)
    was_suspect, was_alone = pack.crashes >= _SUSPECT_AFTER_CRASHES, pack.alone
    if pack.death:  # Someone is listening to the dead letters themselves.
        pack.death, pack.attempts = None, 0
    pack.crashes += unexplained
    pack.reads, pack.alone = reads - 1, False
    suspect = pack.crashes >= _SUSPECT_AFTER_CRASHES
    if unexplained and was_alone and len(pack) > 1:
        return Verdict.SPLIT
    if not unexplained or len(pack) > 1:
        return Verdict.RUN_ALONE if suspect else Verdict.RUN
    if was_alone or (unexplained == 1 and not was_suspect and pack.attempts + 1 < max_attempts):
        pack.attempts += 1
    if was_alone and pack.attempts >= max_attempts:
        return Verdict.DEAD
    last_attempt = pack.attempts + 1 >= max_attempts
    return Verdict.RUN_ALONE if suspect or last_attempt else Verdict.NOTE_AND_RUN


def triage_unwritable(pack: Pack, reads: int, max_attempts: int) -> Verdict:
    """A message that other consumers must be able to read holds no notes: each read is a try.

    Its last may have ended in a shutdown or in another item's crash, so it gets a few more, alone.
    """
    pack.attempts = reads - 1
    if pack.attempts < max_attempts:
        return Verdict.RUN
    return Verdict.RUN_ALONE if pack.attempts < max_attempts + _SPARE_READS else Verdict.DEAD


def divide(
    pack: Pack, setbacks: Mapping[int, Outcome], rules: HandlerOptions, now: float
) -> list[Piece]:
    """Where the items that did not succeed must go."""
    pieces: list[Piece] = []
    untried: defaultdict[int, list[int]] = defaultdict(list)
    retried: defaultdict[int, list[int]] = defaultdict(list)
    attempts = pack.attempts + 1
    backoff = rules.retry.delay(attempts)
    for index, setback in sorted(setbacks.items()):
        if isinstance(setback, Release):
            untried[setback.piece_size].append(index)
        elif setback.final or attempts >= rules.max_attempts:
            dead = pack.piece([index])
            dead.attempts, dead.death = pack.attempts + setback.ran, Death(setback.reason, now)
            pieces.append(Piece(dead))
        else:
            retried[math.ceil(backoff if setback.after is None else setback.after)].append(index)
    for size, indexes in untried.items():
        pieces += [Piece(part, untried=True) for part in pack.pieces(indexes, size)]
    for delay, indexes in retried.items():
        # It raised rather than crashed, which clears it of suspicion.
        pieces.append(Piece(replace(pack.piece(indexes), attempts=attempts, crashes=0), delay))
    return pieces
