"""Decides when to read a queue, when to count it, and when to sleep. No I/O.

A *reason* is anything that says a shard may have work: a trigger, a link-up, a due time. Reasons
are numbered, so that a request can tell which ones came before it began. A *look* is what a
watching listener does on its timer: a read of the shards that may have work, and then a count.
A *poll* is a read with no reason, as during a cover.

Invariants:
- While workers run, a shard with a reason stays in `to_read` until a read that began after that
  reason empties it.
- A shard with a reason is in every count until one gives zero that began after the reason, and
  after the shard's covers had ended.
- The only way to ASLEEP is a count of zero, begun after the latest reason and after every cover had
  ended, with the link up and no item running.
- WORKING needs a worker. WATCHING has none, and always has a look under way or to come.
- The `Budget` only puts requests off: a read by at most `max_interval`, and a count by at most the
  longest wait between looks.
"""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from listener.options import ReadOptions
from listener.rules.due_times import DueTimes
from triggers._runtime.backoff import Backoff
from triggers.events import MAX_COVER, CloudQueueWorkDetectedTriggerEvent

LONGEST_PAUSE_IN_COVER = 0.1  # For a listener whose budget allows it.
EARNED_EACH_SECOND = 1.25
EARNED_BY_FIND = 2.25
_MOST_SAVED = 24
# What the budget must hold for each kind of request. Each leaves enough for the kinds above it.
_FOR_TRIGGER = 1
_FOR_COUNT = 2
_FOR_POLL = 3
_FOR_EARLY_POLL = 20
FULL_COUNT_INTERVAL = 600.0
SLOW_STREAM_GAP = 60.0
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
    """Work, but fewer messages than were asked for. So the shard is most likely empty now."""
    NOTHING = auto()
    NOT_FOR_US = auto()
    FAILED = auto()

    @property
    def is_work(self) -> bool:
        return self in (Found.WORK, Found.LAST_WORK)

    @property
    def is_empty(self) -> bool:
        return self in (Found.NOTHING, Found.LAST_WORK)


class Step(Enum):
    READ = auto()
    COUNT = auto()


class Request(NamedTuple):
    """A read or a count: when it began, and the number of the latest reason at that time."""

    began: float
    latest_reason: int
    shard: int = 0
    is_poll: bool = False
    shards: Sequence[int] = ()
    """Those to count."""
    search: bool = False
    """The count must also find shards that others have created."""


def end_of_link_up_cover(now: float) -> float:
    """A trigger that was missed just before a link-up may cover stores until then."""
    return now + MAX_COVER


class Budget:
    """The requests that a listener may spend on looking for work that others may get first.

    It earns a few each second, and a few for each read that finds work. So a queue's listeners
    together ask little more often than if they polled each second, however many they are. The one
    that finds the work can afford to stay quick, and the others cannot.
    """

    def __init__(self, longest_wait: float, now: float) -> None:
        self._longest_wait = longest_wait
        self._saved, self._at = float(_MOST_SAVED), now

    def earn(self, requests: float, now: float) -> None:
        self._saved, self._at = min(_MOST_SAVED, self._saved_by(now) + requests), now

    def spend(self, requests: int, now: float, *, leaving: int = 0) -> None:
        """Whatever would take it below `leaving` is free."""
        saved = self._saved_by(now)
        self._saved, self._at = max(saved - requests, min(saved, leaving)), now

    def wait_for(self, requests: int, now: float) -> float:
        """Seconds until it holds so many, or until the longest wait is over."""
        wait = min((requests - self._saved) / EARNED_EACH_SECOND, self._longest_wait)
        return max(0, self._at + wait - now)

    def _saved_by(self, now: float) -> float:
        return min(_MOST_SAVED, self._saved + (now - self._at) * EARNED_EACH_SECOND)


class Wake:
    """Starts out working, with the bus link down."""

    def __init__(
        self, options: ReadOptions, shards: int, *, lease: float, poll: float | None, now: float
    ) -> None:
        self._options, self._poll = options, poll or math.inf
        shortest = options.idle.first
        self._in_cover = Backoff(
            shortest, min(options.idle.longest, max(shortest, LONGEST_PAUSE_IN_COVER))
        )
        self._budget = Budget(options.idle.longest, now)
        self._watch = Backoff(1, min(lease, _LONGEST_WATCH, self._poll))
        self.state = State.WORKING
        self.shards = self.known_shards = shards
        """Those past `known_shards` have only a trigger's word for it that they exist."""
        self._claim_reason, self._claimed_until = 0, -math.inf
        self.link_is_up = self._has_had_trigger = False
        self.latest_reason = 0
        self.to_read = dict.fromkeys(range(shards), 0)
        """Shards to read, next first, each with the number of its latest reason."""
        self._to_count = dict(self.to_read)
        self._covered_until: dict[int, float] = {}
        self._poll_until: dict[int, float] = {}
        """The end of each shard's cover, until a poll has begun after it."""
        self._may_wait = False
        """The latest reason is a trigger for one item, and no read has followed it."""
        self._in_slow_stream = False
        """Items come one at a time, each with a trigger, so polls find nothing."""
        self._last_work, self._last_shard = -math.inf, 0
        self._counted_at = self._counted_all_at = -math.inf
        self._count_by = math.inf
        self._not_empty: list[int] = []
        self._due = DueTimes()
        self._look_at, self._looks = math.inf, 0
        self._count_wanted, self._finds_since_count = False, 0
        self._has_backlog = False
        self._search_at = now
        self._search_until: float | None = math.inf

    def trigger(self, event: CloudQueueWorkDetectedTriggerEvent, now: float) -> None:
        if not self._has_had_trigger:  # Its polls since the link-up have not lost to anyone.
            self._has_had_trigger = True
            self._budget.earn(_MOST_SAVED, now)
        self.shards = max(self.shards, event.shards)
        named = event.stored_on or range(self.shards)
        possible = named if event.only_stored_on else range(self.shards)
        self._extend_cover(possible, now, event.cover, polling=not event.due_until)
        if event.due_until:
            shards = possible if event.cover else named
            self.expect(now + event.due_in, now + event.due_until, shards)
        else:
            self._wake(named)
            self._may_wait = event.payload_size == 1
            self._in_slow_stream = self._may_wait and now < self._last_work + SLOW_STREAM_GAP
        self._to_count.update(dict.fromkeys(possible, self.latest_reason))
        if event.shards > self.known_shards:
            self._claim_reason = self.latest_reason
            self._claimed_until = max(self._claimed_until, now + event.cover)

    def link_up(self, now: float) -> None:
        self.link_is_up, self._has_had_trigger, self._search_at = True, False, math.inf
        self._search_until = end_of_link_up_cover(now)
        self._extend_cover(range(self.shards), now, MAX_COVER, polling=True)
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

    def expect(self, first: float, last: float, shards: Sequence[int]) -> None:
        """Hidden messages will appear between these times."""
        self._add_reason(shards)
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
            likely = self._not_empty or self._shards_to_count
            self._look(likely if self._is_told else range(self.shards))
        if self._search_at <= now:
            self._search_at, self._count_wanted = now + _SEARCH_INTERVAL, True
        if self.to_read and self.state is not State.WORKING:
            return Step.READ
        next_at = min(self._look_at, self._due.next_at, self._search_at)
        if self._count_wanted:
            next_at = min(next_at, self._count_by, now + self._wait_for_budget(_FOR_COUNT, now))
            if next_at <= now:
                return Step.COUNT
        return next_at - now

    def wait_before_read(self, now: float) -> float:
        """A listener that keeps losing single items to others is slow to try for the next."""
        return self._wait_for_budget(_FOR_TRIGGER, now) if self._may_wait else 0

    def begin_read(self, now: float) -> Request:
        if self._may_wait:
            self._may_wait = False
            self._budget.spend(1, now)
        if is_poll := not self.to_read:
            shards = self._poll_until or [self._last_shard] if self._is_told else range(self.shards)
            self.to_read = dict.fromkeys(shards, self.latest_reason)
            self._poll_until = {shard: end for shard, end in self._poll_until.items() if end > now}
            self._budget.spend(len(self.to_read), now, leaving=_FOR_COUNT)
        shard = next(iter(self.to_read))
        self.to_read[shard] = self.to_read.pop(shard)
        return Request(now, self.latest_reason, shard, is_poll)

    def end_read(self, request: Request, found: Found, now: float) -> None:
        shard = request.shard
        if found is Found.LAST_WORK and self._has_backlog:
            found = Found.WORK  # Azure may give fewer messages than it has.
        if found.is_work:
            self._in_slow_stream &= not request.is_poll
            self._found_work(shard, now, is_last=found is Found.LAST_WORK)
        # A look does not repeat a failed read, because the count that follows it decides.
        gave_up = found is Found.FAILED and self.state is not State.WORKING
        if (found.is_empty or gave_up) and self._came_after(request, self.to_read.get(shard, 0)):
            self.to_read.pop(shard, None)
        if self.state is State.WORKING and self.link_is_up:
            # Workers that never leave must still find the work of a listener that died.
            self._count_by = min(self._count_by, now + self._watch.longest)
            self._count_wanted |= now >= self._count_by

    def backoff(self, now: float, idle: int, workers: int, chosen: float | None) -> float | None:
        """How long a worker waits after `idle` empty reads in a row; None if it leaves."""
        if workers > 1 and idle >= _SPARE_WORKER_EMPTY_READS:
            return None
        if self.to_read or not self.link_is_up:
            return self._options.idle.delay(idle) if chosen is None else chosen
        cover_ends = max(self._poll_until.values(), default=-math.inf)
        leave_at = max(self._last_work + self._options.max_idle, cover_ends)
        if now >= leave_at and not self._poll_until:
            return None
        delay = self._pause(now, idle) if chosen is None else chosen
        return min(delay, max(0, leave_at - now))

    def workers_left(self) -> None:
        if not self.to_read:
            self.state, self._count_wanted = State.WATCHING, True

    @property
    def count_wanted(self) -> bool:
        return self._count_wanted

    def begin_count(self, now: float) -> Request:
        self._count_wanted, self._finds_since_count = False, 0
        self._counted_at, self._count_by = now, math.inf
        self._budget.spend(1, now)
        search = self._search_until is not None
        # Now and then it also finds what a publisher stored just before it died.
        if search or not self._is_told or now >= self._counted_all_at + FULL_COUNT_INTERVAL:
            self._counted_all_at = now
            return Request(now, self.latest_reason, shards=range(self.shards), search=search)
        return Request(now, self.latest_reason, shards=self._shards_to_count)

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
        self.shards, self._last_shard = self.known_shards, 0
        return counts[: self.shards]

    def end_count(
        self, request: Request, counts: Sequence[int] | None, now: float, *, busy: bool = False
    ) -> None:
        """`counts` has 0 for a shard that was left out, and is None if the count failed.

        A `busy` listener still has items running.
        """
        self._not_empty = [shard for shard, count in enumerate(counts or ()) if count]
        if counts is not None:
            self._has_backlog = sum(counts) > self._options.batch_size
            for shard in request.shards:
                if self._settles(request, shard, self._to_count.get(shard, 0)):
                    self._to_count.pop(shard, None)
            self._to_count = dict.fromkeys(self._not_empty, 0) | self._to_count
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
            elif request.began < self._covers_end:
                self._look_at = min(self._look_at, self._covers_end)

    @property
    def _is_told(self) -> bool:
        """Whether it can rely on triggers to say which shards have work."""
        return self.link_is_up and self._poll == math.inf

    @property
    def _shards_to_count(self) -> list[int]:
        return [shard for shard in range(self.shards) if shard in self._to_count]

    @property
    def _covers_end(self) -> float:
        return max(self._covered_until.values(), default=-math.inf)

    def _wait_for_budget(self, requests: int, now: float) -> float:
        return self._budget.wait_for(requests, now) if self.link_is_up else 0

    def _pause(self, now: float, idle: int) -> float:
        if self._poll_until:
            usual = max(self._in_cover.longest, self._budget.wait_for(_FOR_POLL, now))
            is_early = not self._budget.wait_for(_FOR_EARLY_POLL, now)
            return self._in_cover.delay(idle) if is_early else usual
        if self._in_slow_stream and self._is_told:
            return self._options.idle.longest  # The next item will have a trigger too.
        return self._options.idle.delay(idle)

    def _found_work(self, shard: int, now: float, *, is_last: bool) -> None:
        self._last_work, self._last_shard, self._looks = now, shard, 0
        self._to_count.setdefault(shard, self.latest_reason)
        self._work()
        # A read that may have left more behind also pays for the one that follows it.
        self._budget.earn(EARNED_BY_FIND - (not is_last), now)
        if not is_last:
            self.to_read.setdefault(shard, self.latest_reason)
            # The depth sets the number of workers, so keep it fresh.
            self._finds_since_count += 1
            if self._finds_since_count > 1 and now - self._counted_at >= _RECOUNT_INTERVAL:
                self._count_wanted = True
        elif not self._in_slow_stream:
            self._poll_until.setdefault(shard, now)  # The next poll makes sure.

    def _settles(self, count: Request, shard: int, reason: int) -> bool:
        """Whether a zero from this count means that the shard stays empty until its next reason."""
        covered_until = self._covered_until.get(shard, -math.inf)
        return self._came_after(count, reason) and count.began >= covered_until

    def _may_sleep(self, count: Request) -> bool:
        return (
            self.link_is_up
            and self._search_until is None
            and self._came_after(count, self.latest_reason)
            and count.began >= self._covers_end
        )

    def _came_after(self, request: Request, reason: int) -> bool:
        return request.latest_reason >= reason

    def _extend_cover(
        self, shards: Iterable[int], now: float, cover: float, *, polling: bool
    ) -> None:
        for shard in shards if cover else ():
            self._covered_until[shard] = max(self._covered_until.get(shard, now), now + cover)
            if polling:
                self._poll_until[shard] = max(self._poll_until.get(shard, now), now + cover)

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
        if marked := list(shards):
            self._may_wait = self._in_slow_stream = False
            self._add_reason(marked)
            self.to_read.update(dict.fromkeys(marked, self.latest_reason))

    def _add_reason(self, shards: Iterable[int]) -> None:
        self.latest_reason += 1
        self._to_count.update(dict.fromkeys(shards, self.latest_reason))
