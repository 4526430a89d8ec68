"""What is known of a job, and how each event changes that. No I/O.

Each item has a position in its job. Items may run twice, so a job keeps sets of positions, and its
counts are their sizes. Every change can be repeated with no further effect.

Invariants:
- A position is *claimed* by one submission, and only once a message of that submission holds it.
  Another submission's copy of it can therefore be dropped.
- A position is never both done and dead. Done wins, in whichever order the two are recorded.
- A job ends when it is cancelled, or when no more items can come and all of them have finished.
"""

import base64
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer

JobState = Literal["waiting", "running", "done", "failed", "cancelled"]

CHUNK = 2**16
"""Positions are stored in chunks of this many, so that a commit's size does not grow with a job."""
Masks = Mapping[int, int]
"""A set of positions: for each chunk's number, one bit for each position in that chunk."""

_ABANDONED = "its publisher stopped before it had stored every item"


@dataclass(frozen=True, slots=True)
class JobStatus:
    """How far a job has got."""

    id: str
    state: JobState
    total: int | None
    """None while its items are still being stored."""
    done: int
    dead: int
    reason: str = ""
    """Why it failed: the reason of its first dead letter."""
    progress: float | None = None
    """From 0 to 1, as the handler of a single job last reported it."""
    note: str = ""
    """What the handler said with that report."""

    @property
    def has_ended(self) -> bool:
        return self.state not in ("waiting", "running")


def masks_of(positions: Sequence[int]) -> Masks:
    """`positions` are some of one pack's, so they rise and lie close together."""
    if not positions:
        return {}
    first, span = positions[0], positions[-1] - positions[0] + 1
    if span == len(positions):
        bits = (1 << span) - 1
    else:
        bits = sum(1 << (position - first) for position in positions)
    number, offset = divmod(first, CHUNK)
    room = CHUNK - offset
    masks = {number: (bits & ((1 << min(room, span)) - 1)) << offset}
    if span > room:
        masks[number + 1] = bits >> room
    return masks


def indexes_in(masks: Masks, positions: Sequence[int]) -> list[int]:
    """Which of these positions are in the set."""
    if not any(masks.values()):
        return []
    places = (divmod(position, CHUNK) for position in positions)
    return [i for i, (number, bit) in enumerate(places) if masks.get(number, 0) & (1 << bit)]


def _write_bitmap(bits: int) -> str:
    data = bits.to_bytes(math.ceil(bits.bit_length() / 8), "little")
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _read_bitmap(text: str) -> int:
    data = zlib.decompressobj().decompress(base64.b64decode(text), CHUNK // 8)
    return int.from_bytes(data, "little")


_Bitmap = Annotated[int, BeforeValidator(_read_bitmap), PlainSerializer(_write_bitmap)]


class Chunk(BaseModel, extra="allow", defer_build=True):
    """The sets of one chunk of positions."""

    claimed: dict[str, _Bitmap] = Field(default_factory=dict)
    """By submission."""
    done: _Bitmap = 0
    dead: _Bitmap = 0


class Head(BaseModel, extra="allow", defer_build=True):
    """A job's main row, which alone gives its status. Times are by the store's clock."""

    id: str
    submissions: list[str]
    keep: int
    single: Chunk | None = None
    """The positions of a single job. A load's are in rows of their own."""
    total: int | None = None
    claimed: int = 0
    done: int = 0
    dead: int = 0
    reason: str = ""
    due: float = 0
    """The latest time to which any of its items is known to be put off."""
    open_until: float = 0
    """Until then, the publisher of a load that has no `total` counts as alive."""
    abandoned: bool = False
    cancelled: bool = False
    ended: float | None = None
    then: str | None = None
    then_sent: bool = False
    reopened: int = 0
    """How often the load has gone on after it had been given up and had ended."""
    headers: dict[str, str] = Field(default_factory=dict)
    """For the item that `then` gets."""
    running_in: str | None = None
    """The id of the message that a listener has taken, to run a single job."""
    running_until: float = 0
    """Until then, a copy of that message waits."""
    progress: float | None = None
    note: str = ""
    result: str | None = None
    result_in_blob: bool = False
    details: dict[str, Any] | None = None
    """See details.py."""

    @property
    def expires(self) -> float:
        """A cancelled job outlasts its delayed items, which would otherwise run."""
        if self.ended is None:
            return math.inf
        return max(self.ended, self.due if self.cancelled else 0) + self.keep

    @property
    def owes_then(self) -> bool:
        return self.ended is not None and bool(self.then) and not self.then_sent

    @property
    def is_open(self) -> bool:
        """Whether a publisher may still add items."""
        return self.total is None and not self.cancelled

    @property
    def state(self) -> JobState:
        if self.cancelled:
            return "cancelled"
        if self.ended is not None:
            return "failed" if self.dead or self.abandoned else "done"
        has_started = self.running_in if self.single else self.claimed
        return "running" if has_started else "waiting"

    def status(self) -> JobStatus:
        total = None if self.is_open and not self.abandoned else max(self.total or 0, self.claimed)
        reason = _ABANDONED if self.abandoned else self.reason if self.dead else ""
        return JobStatus(
            self.id, self.state, total, self.done, self.dead, reason, self.progress, self.note
        )

    def keep_open(self, until: float) -> None:
        """A publisher is alive. If the load was given up, it goes on after all."""
        if self.is_open:
            self.open_until = max(self.open_until, until)
            if self.abandoned:
                self.reopened += self.ended is not None
                self.abandoned, self.ended, self.then_sent = False, None, False

    def seal(self, total: int) -> None:
        """Every item is stored."""
        if self.is_open:
            self.keep_open(0)
            self.total = total

    def cancel(self) -> None:
        if self.ended is None:
            self.cancelled = True

    def end_if_complete(self, now: float) -> None:
        is_sealed = self.total is not None or self.abandoned
        all_finished = self.done + self.dead >= max(self.total or 0, self.claimed)
        if self.ended is None and (self.cancelled or (is_sealed and all_finished)):
            self.ended = now


class JobRecord:
    """A job's head, if it exists, and those of its chunks that have been read."""

    def __init__(self, head: Head | None) -> None:
        self.head = head
        self.chunks: dict[int, Chunk] = {}
        self.changed_chunks: set[int] = set()

    def create_single(self, id: str, submission: str, keep: int) -> None:
        """Whoever comes first creates it: the publisher, or the listener that reads its message."""
        if not self.head:
            self.head = Head(id=id, submissions=[submission], keep=keep, single=Chunk(), total=1)
            self.claim(submission, masks_of([0]))

    def claim(self, submission: str, masks: Masks) -> Masks:
        """Claim those that nobody has. Gives the repeats: done, or claimed by another."""
        assert self.head
        repeats = {}
        for number, mask in masks.items():
            chunk = self._chunk(number)
            own = chunk.claimed.get(submission, 0)
            others = sum(chunk.claimed.values()) - own  # No two claims overlap.
            repeats[number] = mask & (others | chunk.done)
            if new := mask & ~(own | others):
                chunk.claimed[submission] = own | new
                self.head.claimed += new.bit_count()
                self.changed_chunks.add(number)
        return repeats

    def finish(self, submission: str, masks: Masks, *, dead_because: str | None = None) -> bool:
        """Record these as done, or as dead. Gives whether that was news for any of them."""
        assert self.head
        head, repeats, is_news = self.head, self.claim(submission, masks), False
        for number, mask in masks.items():
            chunk, new = self._chunk(number), mask & ~repeats[number]
            if dead_because is None:
                head.done += new.bit_count()
                head.dead -= (new & chunk.dead).bit_count()
                chunk.done, chunk.dead = chunk.done | new, chunk.dead & ~new
            elif new:
                if head.single or not head.dead:
                    head.reason = dead_because
                head.dead += (new & ~chunk.dead).bit_count()
                chunk.dead |= new
            if new:
                self.changed_chunks.add(number)
                is_news = True
        return is_news

    def _chunk(self, number: int) -> Chunk:
        assert self.head
        return self.head.single or self.chunks.setdefault(number, Chunk())
