"""Decides whether a turn may run its key, which items start, and what is left afterwards. No I/O.

A *slice* is what one turn runs before it goes to the back of the queue.

Invariants:
- A key has at most one holder. Another takes over only when the holder's lease has run out: in the
  head, or on the turn's message, which a later read of that message proves.
- Items start in the order of their rows. With `per_key=1`, one starts only after the one before it
  has succeeded, or is stored as a dead letter.
- An item leaves its row only once it has succeeded, or is stored somewhere else.
"""

import math
from collections.abc import Callable, Iterable
from threading import Lock
from typing import NamedTuple

from listener.options import HandlerOptions
from listener.rules import outcome
from listener.rules.outcome import Deferral, Failure, Outcome, Output, Piece, Progress, Release
from pubsub.keys.rows import Head
from pubsub.wire import Pack

SLICE = 1.0
"""Seconds after which a turn starts no more items. Waits for a `Limit` do not count in full."""
MOST_ITEMS_PER_SLICE = 2000
_CLOCK_SLACK = 0.5
"""The store's time is an estimate, so a turn that is on time can seem slightly early."""


class Holder(NamedTuple):
    """One read of the message that carries a turn."""

    message_id: str
    reads: int

    def __str__(self) -> str:
        return f"{self.message_id} {self.reads}"

    def follows(self, other: str) -> bool:
        message_id, _, reads = other.rpartition(" ")
        return message_id == self.message_id and int(reads) <= self.reads


def wait_to_claim(head: Head, holder: Holder, now: float) -> float:
    """Seconds until a turn that serves this key may run it."""
    if head.holder:
        return 0 if holder.follows(head.holder) else max(0, head.until - now)
    return head.until - now if head.until > now + _CLOCK_SLACK else 0


class Part(Progress):
    """Neighbouring items of one row, as the runner sees a message."""

    __slots__ = ("offset", "row", "slice")

    def __init__(self, slice: "Slice", pack: Pack, row: int, offset: int) -> None:
        super().__init__(pack, lambda progress: None)
        self.slice, self.row, self.offset = slice, row, offset

    @property
    def lease_is_lost(self) -> bool:
        return self.slice.is_lost or self.slice.turns.lease_is_lost

    @lease_is_lost.setter
    def lease_is_lost(self, value: bool) -> None:
        """It has no lease of its own."""

    def finish(self, index: int) -> None:
        self.finished.append(index)
        self.slice.on_finished(self.outcomes.get(index))

    def finish_unrun(self, outcome: Outcome, indexes: Iterable[int] | None = None) -> None:
        for index in range(self.size) if indexes is None else indexes:
            self.finish_with(outcome, index)


Item = tuple[Part, int, None]


class Report(NamedTuple):
    """What must be stored before a slice's first `end` items may leave their rows."""

    end: int
    outputs: list[Output]
    pieces: list[Piece]
    wait: float = 0
    """Seconds until the key may go on."""
    failed: Pack | None = None
    """The item that is now first, with its new counters, if it has just failed."""


class Slice:
    """Gives the runner one key's items, each when an earlier one has finished, on any thread."""

    def __init__(
        self,
        turns: Progress,
        options: HandlerOptions,
        clock: Callable[[], float],
        start: Callable[[Item], None],
        on_end: Callable[[], None],
    ) -> None:
        """`turns` is the message that carries its turn."""
        self.turns, self._options = turns, options
        self._clock, self._start, self._on_end = clock, start, on_end
        self.items: list[Item] = []
        self.parts: list[Part] = []
        self.started = self.running = self.saved = self._most = 0
        self.is_lost = False
        self._ends_at = self._given_at = 0.0
        self.limit_wait = 0.0
        """How long its latest item waited for a `Limit`."""
        self._lock = Lock()

    def add(self, pack: Pack, row: int, offset: int, now: float) -> Part:
        part = Part(self, pack, row, offset)
        part.is_overdue = not outcome.retry_time_left(pack, self._options, now)
        self.parts.append(part)
        self.items += [(part, index, None) for index in range(part.size)]
        return part

    def begin(self, most: int) -> None:
        self._most, self._given_at = min(most, len(self.items)), self._clock()
        self._ends_at = self._given_at + SLICE
        self.started = self.running = first = min(self._most, self._options.per_key)
        for item in self.items[:first]:
            self._start(item)

    def fail_first(self, failure: Failure) -> None:
        """In place of `begin`."""
        self.started = self.running = 1
        self.items[0][0].finish_with(failure, 0)

    def stop(self) -> None:
        """Start nothing more."""
        self._most = 0

    def hold(self) -> None:
        """Start nothing more, and do not end until `on_finished` has been called once more."""
        with self._lock:
            self._most = 0
            self.running += 1

    def forget_items(self) -> None:
        """They and the turn refer to this slice, so only the garbage collector would free them."""
        if not self.running:
            self.items, self.parts = [], []
            self._on_end = lambda: None

    def on_finished(self, result: Outcome | None) -> None:
        with self._lock:
            if result is not None and self._holds_key(result):
                self._most = 0
            if self.started < self._most and (now := self._clock()) < self._ends_at:
                self.started, self._given_at = self.started + 1, now
                self._start(self.items[self.started - 1])
                return
            self.running -= 1
            if self.running:
                return
        self._on_end()

    def on_limit_passed(self, interval: float) -> None:
        """An item may start. Of its wait, only its own part of the rate is this key's to pay for.

        Otherwise each turn behind a busy limit would end after one item.
        """
        with self._lock:
            now = self._clock()
            self.limit_wait, self._given_at = now - self._given_at, now
            self._ends_at += max(0, self.limit_wait - interval)

    def items_to_come(self, interval: float) -> int:
        """About how many more items it will start, if they are `interval` apart."""
        in_time = max(0, self._ends_at - self._given_at) / interval
        return max(0, min(self._most - self.started, math.ceil(in_time) - 1))

    def _holds_key(self, result: Outcome) -> bool:
        return self._options.per_key == 1 or not isinstance(result, Failure)

    def report_so_far(self) -> Report:
        """The successes that nothing unfinished or unsuccessful comes before."""
        succeeded = {
            part: set(part.finished).difference(part.outcomes.copy()) for part in self.parts
        }
        end = self.saved
        while end < self.started and self.items[end][1] in succeeded[self.items[end][0]]:
            end += 1
        return Report(end, self._outputs(end), [])

    def final_report(self, now: float) -> Report:
        """Once nothing is running."""
        end, wait, failed = self.started, 0.0, None
        if not any(part.outcomes for part in self.parts):
            return Report(end, self._outputs(end), [])
        while end > self.saved and isinstance(last := self._outcome(end - 1), Deferral | Release):
            end, wait = end - 1, max(wait, last.after)
        pieces: list[Piece] = []
        stay = {(part, index) for part, index, _ in self.items[end : self.started]}
        for part in self.parts:
            if outcomes := {n: one for n, one in part.outcomes.items() if (part, n) not in stay}:
                pieces += outcome.divide(part, outcomes, self._options, now)
        if self._options.per_key == 1 and pieces and not pieces[-1].pack.death:
            retry = pieces.pop()
            end, wait, failed = end - 1, retry.delay, retry.pack
        return Report(end, self._outputs(end), pieces, math.ceil(wait), failed)

    def _outcome(self, position: int) -> Outcome | None:
        part, index, _ = self.items[position]
        return part.outcomes.get(index)

    def _outputs(self, end: int) -> list[Output]:
        if not any(part.outputs for part in self.parts):
            return []
        items = self.items[self.saved : end]
        return [output for part, index, _ in items for output in part.outputs.get(index, ())]
