"""Works out how much of a queue is ready, how much is delayed, and how much may be running. No I/O.

A count includes hidden messages and a peek shows none, so storage cannot tell a delayed message
from a leased one. The ledger *parks* those that it has reason to think no instance holds.

Invariants:
- A message is parked only if a trigger called it delayed, if it was hidden while there was no
  instance, or if it came within a delayed trigger's cover and no ready work accounts for it.
- It stops being parked just before it is due. If its due time is unknown, it stops at the first
  sign that such messages are falling due.
- Every counted message that is not parked may be running, or waiting for a retry.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from pubsub.sender import TRIGGER_TIMEOUT
from triggers.events import CloudQueueWorkDetectedTriggerEvent

_SLACK = 2.0  # Storage keeps time in whole seconds, on a clock of its own.
_RATE_WINDOW = 3.0


class Survey(NamedTuple):
    """A count, and then a peek."""

    messages: int
    visible: int = 0
    visible_items: int = 0
    more: bool = False
    """The peek was full, so more may be visible."""
    age: float = 0


class Ticket(NamedTuple):
    """What the ledger had heard when a survey began."""

    began: float
    triggers: int
    items: int
    messages: int


@dataclass(slots=True)
class _Parked:
    messages: int
    due: float = math.inf
    last_due: float = math.inf
    guessed_at: float = -math.inf


class Ledger:
    def __init__(self) -> None:
        self.messages = 0
        self.rate = 0.0
        self._parked: list[_Parked] = []
        self._unparked = self._ready = self._announced = self._triggers = 0
        self._announced_messages = 0
        self._per_message = 1.0
        self._ready_since = math.inf
        self._surveyed_at = self._nothing_ready_at = -math.inf
        self._covering: _Parked | None = None
        self._ready_until = self._falling_due_until = -math.inf
        self._survey_until: float | None = -math.inf
        self._depths: deque[tuple[float, int]] = deque()

    @property
    def ready(self) -> int:
        return max(self._ready, self._announced)

    @property
    def items(self) -> int:
        return max(self.ready, round(self._unparked * self._per_message))

    @property
    def wants_survey(self) -> bool:
        """Whether work is waiting, or a trigger has told of more than any survey has seen."""
        return bool(self.ready) or self._survey_until is not None

    def age(self, now: float) -> float:
        return max(0, now - self._ready_since)

    def busy(self, now: float) -> bool:
        """Whether an instance may be running work, or be about to."""
        return bool(self.items) or now < self._ready_until

    def trigger(self, event: CloudQueueWorkDetectedTriggerEvent, now: float) -> None:
        self._triggers += 1
        self._survey_until = max(self._survey_until or now, now + event.cover)
        if event.due_until:
            batch = _Parked(event.messages, now + event.due_in, now + event.due_until)
            self._parked.append(batch)
            if event.cover and not (self._covering and self._covering.due < batch.due):
                self._covering = batch
            return
        self._announced += event.payload_size
        self._announced_messages += event.messages or event.payload_size
        if event.cover:
            self._ready_until = max(self._ready_until, now + event.cover)
        if event.payload_size:
            self._ready_since = min(self._ready_since, now)
        if event.messages:
            self._per_message = max(self._per_message, event.payload_size / event.messages)
        # Work is stored before it is announced, so a recent guess may have taken this in.
        self._parked = [p for p in self._parked if p.guessed_at < now - TRIGGER_TIMEOUT]

    def begin_survey(self, now: float) -> Ticket:
        return Ticket(now, self._triggers, self._announced, self._announced_messages)

    def end_survey(self, ticket: Ticket, survey: Survey, now: float, *, staffed: bool) -> None:
        """`staffed` says whether there was an instance at any time during the survey."""
        self._unpark_due(now)
        if ticket.triggers == self._triggers:
            self._reconcile(survey, ticket.began, staffed)
            if ticket.began >= (self._survey_until or -math.inf):
                self._survey_until = self._covering = None
        self.messages, self._surveyed_at = survey.messages, ticket.began
        self._announced -= ticket.items
        self._announced_messages -= ticket.messages
        self._unparked = survey.visible
        if staffed or survey.more:
            self._unparked = max(survey.visible, survey.messages - self._parked_messages())
        if survey.visible:
            self._per_message = survey.visible_items / survey.visible
            # A retry carries the time of its first attempt, but has not been ready for so long.
            self._ready_since = max(now - survey.age, self._nothing_ready_at)
        else:
            self._nothing_ready_at = ticket.began
            self._ready_since = now if self._announced else math.inf
        unseen = self._unparked - survey.visible if survey.more else 0
        self._ready = survey.visible_items + round(unseen * self._per_message)
        self._measure_rate(now)

    def _unpark_due(self, now: float) -> None:
        for batch in self._parked:
            if batch.due - _SLACK <= now:
                self._falling_due_until = max(self._falling_due_until, batch.last_due + _SLACK)
        self._parked = [p for p in self._parked if p.messages and p.due - _SLACK > now]

    def _reconcile(self, survey: Survey, now: float, staffed: bool) -> None:
        hidden = max(0, survey.messages - survey.visible)
        surplus = hidden - self._parked_messages()
        if surplus < 0:
            if staffed or survey.more:
                # Nobody can say how many more of them have gone the same way.
                self._parked = [p for p in self._parked if p.due < math.inf]
            self._unpark_down_to(hidden)
        elif surplus and not survey.more and now >= self._falling_due_until:
            cover = self._covering
            due = (cover.due, cover.last_due) if cover else (math.inf, math.inf)
            if not staffed:
                self._parked.append(_Parked(surplus, *due))
            elif cover and self._ready_until <= self._surveyed_at:
                leased = max(0, self._unparked + self._announced_messages - survey.visible)
                self._parked.append(_Parked(max(0, surplus - leased), *due, guessed_at=now))

    def _unpark_down_to(self, messages: int) -> None:
        excess = self._parked_messages() - messages
        for batch in sorted(self._parked, key=lambda p: (p.due < math.inf, p.due)):
            taken = max(0, min(excess, batch.messages))
            batch.messages -= taken
            excess -= taken

    def _parked_messages(self) -> int:
        return sum(batch.messages for batch in self._parked)

    def _measure_rate(self, now: float) -> None:
        depths = self._depths
        depths.append((now, self.items))
        while now - depths[0][0] > _RATE_WINDOW + 1:
            depths.popleft()
        then, before = depths[0]
        self.rate = (before - self.items) / (now - then) if now > then else 0
