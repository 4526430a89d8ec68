"""Decides when to read a queue, when to count it, and when to sleep. No I/O.

A *reason* is anything that says a shard may have work: a trigger, a link-up, a due time. Reasons
are numbered, so that a request can tell which ones came before it began. A *look* is what a
watching listener does on its timer: a read of the shards that may have work, and then a count.

Invariants:
- While workers run, a shard with a reason stays in `to_read` until a read that began after that
  reason finds it empty.
- The only way to ASLEEP is a count of zero on every shard, begun after the latest reason and after
  every cover had ended, with the link up and no item running.
- WORKING needs a worker. WATCHING has none, and always has a look under way or to come.
"""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from listener.options import ReadOptions
from listener.rules.due_times import DueTimes
from triggers._runtime.backoff import Backoff
from triggers.events import MAX_COVER, CloudQueueWorkDetectedTriggerEvent

_LONGEST_WAIT_IN_COVER = 0.2
_LONGEST_WATCH = 60.0
_RECOUNT_INTERVAL = 1.0
_SEARCH_INTERVAL = 60.0
_SPARE_WORKER_EMPTY_READS = 3


class State(StrEnum):
    ASLEEP = "asleep"
    WORKING = "working"
    WATCHING = "watching"
    STOPPED = "stopped"
    """No listener is serving the queue: it has not started, or it has ended."""
    FAILED = "failed"
    """The listener could not start, or an error ended it."""


class Found(Enum):
    """The outcome of a read."""

    WORK = auto()
    LAST_WORK = auto()
    """Work, but fewer messages than were asked for. So the shard is empty now."""
    NOTHING = auto()
    NOT_FOR_US = auto()
    FAILED = auto()


class Step(Enum):
    READ = auto()
    COUNT = auto()


class Request(NamedTuple):
    """A read or a count: when it began, and the number of the latest reason at that time."""

    began: float
    latest_reason: int
    shard: int = 0
    search: bool = False
    """The count must also find shards that others have created."""


def end_of_link_up_cover(now: float) -> float:
    """A trigger that was missed just before a link-up may cover stores until then."""
    return now + MAX_COVER


class Wake:
    """Starts out working, with the bus link down."""

    def __init__(
        self, options: ReadOptions, shards: int, *, lease: float, poll: float | None, now: float
    ) -> None:
        self._options, self._poll = options, poll or math.inf
        shortest = options.idle.first
        self._in_cover = Backoff(
            shortest, min(options.idle.longest, max(shortest, _LONGEST_WAIT_IN_COVER))
        )
        self._watch = Backoff(1, min(lease, _LONGEST_WATCH, self._poll))
        self.state = State.WORKING
        self.shards = self.known_shards = shards
        """Those past `known_shards` have only a trigger's word for it that they exist."""
        self._claim_reason, self._claimed_until = 0, -math.inf
        self.link_is_up = False
        self.latest_reason = 0
        self.to_read = dict.fromkeys(range(shards), 0)
        """Shards to read, next first, each with the number of its latest reason."""
        self._covered_until = self._read_until = self._read_all_at = -math.inf
        self._last_work = self._counted_at = -math.inf
        self._had_work: set[int] = set()
        self._not_empty: list[int] = []
        self._due = DueTimes()
        self._look_at, self._looks = math.inf, 0
        self._count_wanted, self._finds_since_count = False, 0
        self._search_at = now
        self._search_until: float | None = math.inf

    def trigger(self, event: CloudQueueWorkDetectedTriggerEvent, now: float) -> None:
        self.shards = max(self.shards, event.shards)
        named = event.stored_on or range(self.shards)
        if event.due_until:
            self._extend_cover(now, event.cover, reading=False)
            shards = range(self.shards) if event.cover else named
            self.expect(now + event.due_in, now + event.due_until, shards)
        else:
            self._extend_cover(now, event.cover, reading=True)
            self._wake(named)
        if event.shards > self.known_shards:
            self._claim_reason = self.latest_reason
            self._claimed_until = max(self._claimed_until, now + event.cover)

    def link_up(self, now: float) -> None:
        self.link_is_up, self._search_at = True, math.inf
        self._search_until = end_of_link_up_cover(now)
        self._extend_cover(now, MAX_COVER, reading=True)
        self._wake(range(self.shards))

    def link_down(self, now: float) -> None:
        if self.link_is_up:
            self.link_is_up = False
            self._search_at, self._search_until = now + _SEARCH_INTERVAL, math.inf
            self._wake(range(self.shards))

    def start(self, now: float) -> None:
        """Work for at least `max_idle`, as if work had been found."""
        self._last_work = now
        self._wake(range(self.shards))

    def read_all(self) -> None:
        self._wake(range(self.shards))

    def expect(self, first: float, last: float, shards: Iterable[int]) -> None:
        """Hidden messages will appear between these times."""
        self.latest_reason += 1
        self._due.add(first, last, shards)
        if self.state is State.ASLEEP:
            self.state = State.WATCHING

    def released(self, shard: int) -> None:
        self._wake([shard])

    def all_settled(self, now: float) -> None:
        """This listener has settled all it held, which may be all that the count saw."""
        if self.state is State.WATCHING:
            self._look_at, self._looks = now, 0

    def step(self, now: float) -> Step | float:
        """What the timer must do now, or for how long it may wait."""
        if due := self._due.take(now):
            self._look(due)
        if self._look_at <= now:
            self._look_at = now + self._poll if self.state is State.ASLEEP else math.inf
            complete = self.link_is_up and self._poll == math.inf
            self._look((complete and self._not_empty) or range(self.shards))
        if self._search_at <= now:
            self._search_at, self._count_wanted = now + _SEARCH_INTERVAL, True
        if self.to_read and self.state is not State.WORKING:
            return Step.READ
        if self._count_wanted:
            return Step.COUNT
        return min(self._look_at, self._due.next_at, self._search_at) - now

    def begin_read(self, now: float) -> Request:
        if not self.to_read:
            anywhere = self._read_all_at < self._read_until or not self.link_is_up
            shards = (
                range(self.shards) if anywhere or not self._had_work else sorted(self._had_work)
            )
            self.to_read, self._read_all_at = dict.fromkeys(shards, self.latest_reason), now
        shard = next(iter(self.to_read))
        self.to_read[shard] = self.to_read.pop(shard)
        return Request(now, self.latest_reason, shard)

    def end_read(self, request: Request, found: Found, now: float) -> None:
        if found in (Found.WORK, Found.LAST_WORK):
            self._last_work, self._looks = now, 0
            self._had_work.add(request.shard)
            self.to_read.setdefault(request.shard, self.latest_reason)
            self._work()
            self._finds_since_count += 1
            if self._finds_since_count > 1 and now - self._counted_at >= _RECOUNT_INTERVAL:
                self._count_wanted = True
            return
        # A look does not repeat a failed read, because the count that follows it decides.
        gave_up = found is Found.FAILED and self.state is not State.WORKING
        reason = self.to_read.get(request.shard, 0)
        if (found is Found.NOTHING or gave_up) and self._came_after(request, reason):
            self.to_read.pop(request.shard, None)

    def backoff(self, now: float, idle: int, workers: int, chosen: float | None) -> float | None:
        """How long a worker waits after `idle` empty reads in a row; None if it leaves."""
        if workers > 1 and idle >= _SPARE_WORKER_EMPTY_READS:
            return None
        backoff = (
            self._in_cover if now < self._read_until and not self.to_read else self._options.idle
        )
        delay = backoff.delay(idle) if chosen is None else chosen
        if self.to_read or not self.link_is_up:
            return delay
        leave_at = max(self._last_work + self._options.max_idle, self._read_until)
        if now >= leave_at and self._read_all_at >= self._read_until:
            return None
        return min(delay, max(0, leave_at - now))

    def workers_left(self) -> None:
        if not self.to_read:
            self.state, self._count_wanted = State.WATCHING, True
            self._had_work.clear()

    @property
    def count_wanted(self) -> bool:
        return self._count_wanted

    def begin_count(self, now: float) -> Request:
        self._count_wanted, self._finds_since_count, self._counted_at = False, 0, now
        return Request(now, self.latest_reason, search=self._search_until is not None)

    def may_forget_shards(self, count: Request, counts: Sequence[int]) -> bool:
        """Whether the shards that only triggers have named are empty, and past those covers.

        Whatever is stored on one of them later comes with a trigger that names it again.
        """
        return (
            len(counts) == self.shards > self.known_shards
            and not any(counts[self.known_shards :])
            and self._came_after(count, self._claim_reason)
            and count.began >= self._claimed_until
        )

    def forget_shards(self, count: Request, counts: list[int], existing: int) -> list[int]:
        """A search after this count found so many shards. Gives the counts of those it keeps."""
        self.known_shards = max(self.known_shards, min(existing, self.shards))
        if not self.may_forget_shards(count, counts):  # A trigger came during the search.
            return counts
        self.shards = self.known_shards
        return counts[: self.shards]

    def end_count(
        self, request: Request, counts: Sequence[int] | None, now: float, *, busy: bool = False
    ) -> None:
        """`counts` is None if the count failed. A `busy` listener still has items running."""
        self._not_empty = [shard for shard, count in enumerate(counts or ()) if count]
        if counts is not None:
            if len(counts) > self.shards:
                self.shards = self.known_shards = len(counts)
            if request.search and request.began >= (self._search_until or -math.inf):
                self._search_until = None
        empty = counts is not None and not self._not_empty
        if self.state is State.WORKING:
            self._look([shard for shard in self._not_empty if shard not in self.to_read])
        elif empty and not busy and self._may_sleep(request):
            self.state, self._count_wanted, self._looks = State.ASLEEP, False, 0
            self._due, self._look_at = DueTimes(), now + self._poll
        else:
            self._looks += 1
            self._look_at = now + (self._watch.delay(self._looks) if self._looks > 1 else 1)
            if not self.link_is_up:
                self._look_at = min(self._look_at, now + self._options.idle.longest)
            elif request.began < self._covered_until:
                self._look_at = min(self._look_at, self._covered_until)

    def _may_sleep(self, count: Request) -> bool:
        return (
            self.link_is_up
            and self._search_until is None
            and self._came_after(count, self.latest_reason)
            and count.began >= self._covered_until
        )

    def _came_after(self, request: Request, reason: int) -> bool:
        return request.latest_reason >= reason

    def _extend_cover(self, now: float, cover: float, *, reading: bool) -> None:
        if cover:
            self._covered_until = max(self._covered_until, now + cover)
            if reading:
                self._read_until = max(self._read_until, now + cover)

    def _wake(self, shards: Iterable[int]) -> None:
        self._mark_to_read(shards)
        self._looks = 0
        self._work()

    def _work(self) -> None:
        if self.state is not State.WORKING:
            self.state, self._look_at, self._count_wanted = State.WORKING, math.inf, False

    def _look(self, shards: Iterable[int]) -> None:
        self._mark_to_read(shards)
        if self.state is State.WATCHING:
            self._count_wanted = True

    def _mark_to_read(self, shards: Iterable[int]) -> None:
        if marked := dict.fromkeys(shards, self.latest_reason + 1):
            self.latest_reason += 1
            self.to_read.update(marked)
