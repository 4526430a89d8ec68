"""Estimates how much of a queue is ready, how much is delayed, and how much may be running. No I/O.

A count includes hidden messages and a peek shows none, so storage cannot tell a delayed message
from a leased one. The estimate calls a message *delayed* when it has reason to think that no
instance holds it. Every other counted message is *active*: ready, running, or waiting for a retry.

Invariants:
- A message is taken as delayed only if a trigger said so, if it was hidden while there was no
  instance, or if it came within a delayed trigger's cover and no ready work accounts for it.
- It becomes active just before it is due. If its due time is unknown, it becomes active at the
  first sign that such messages are falling due.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from pubsub.sender import TRIGGER_TIMEOUT
from triggers.events import CloudQueueWorkDetectedTriggerEvent

_CLOCK_SLACK = 2.0  # Storage keeps time in whole seconds, on a clock of its own.
_RATE_WINDOW = 3.0


class Sample(NamedTuple):
    """One measurement of a queue: a count, and then a peek."""

    messages: int
    visible: int = 0
    visible_items: int = 0
    more: bool = False
    """The peek was full, so more may be visible."""
    age: float = 0


class SampleStart(NamedTuple):
    """When a sample began, and what triggers had reported until then."""

    began: float
    triggers: int
    items: int
    messages: int


@dataclass(slots=True)
class _Delayed:
    """Messages that fall due between `due` and `last_due`, which are infinite if unknown."""

    messages: int
    due: float = math.inf
    last_due: float = math.inf
    guessed_at: float = -math.inf


class BacklogEstimate:
    def __init__(self) -> None:
        self.messages = 0
        self.rate = 0.0
        self._delayed: list[_Delayed] = []
        self._active = self._ready = self._triggered_items = self._triggers = 0
        self._triggered_messages = 0
        self._per_message = 1.0
        self._ready_since = math.inf
        self._sampled_at = self._nothing_ready_at = -math.inf
        self._delayed_cover: _Delayed | None = None
        self._ready_until = self._falling_due_until = -math.inf
        self._sample_until: float | None = -math.inf
        self._depths: deque[tuple[float, int]] = deque()

    @property
    def ready(self) -> int:
        return max(self._ready, self._triggered_items)

    @property
    def items(self) -> int:
        return max(self.ready, round(self._active * self._per_message))

    @property
    def wants_sample(self) -> bool:
        """Whether work is waiting, or a trigger has reported more than any sample has seen."""
        return bool(self.ready) or self._sample_until is not None

    def age(self, now: float) -> float:
        return max(0, now - self._ready_since)

    def busy(self, now: float) -> bool:
        """Whether an instance may be running work, or be about to."""
        return bool(self.items) or now < self._ready_until

    def trigger(self, event: CloudQueueWorkDetectedTriggerEvent, now: float) -> None:
        self._triggers += 1
        self._sample_until = max(self._sample_until or now, now + event.cover)
        if event.due_until:
            group = _Delayed(event.messages, now + event.due_in, now + event.due_until)
            self._delayed.append(group)
            if event.cover and not (self._delayed_cover and self._delayed_cover.due < group.due):
                self._delayed_cover = group
            return
        self._triggered_items += event.payload_size
        self._triggered_messages += event.messages or event.payload_size
        if event.cover:
            self._ready_until = max(self._ready_until, now + event.cover)
        if event.payload_size:
            self._ready_since = min(self._ready_since, now)
        if event.messages:
            self._per_message = max(self._per_message, event.payload_size / event.messages)
        # Work is stored before its trigger is sent, so a recent sample may have counted this
        # ready work and guessed that it was delayed.
        self._delayed = [
            group for group in self._delayed if group.guessed_at < now - TRIGGER_TIMEOUT
        ]

    def begin_sample(self, now: float) -> SampleStart:
        return SampleStart(now, self._triggers, self._triggered_items, self._triggered_messages)

    def end_sample(
        self, start: SampleStart, sample: Sample, now: float, *, has_instances: bool
    ) -> None:
        """`has_instances` says whether there was an instance at any time during the sample."""
        self._drop_due(now)
        if start.triggers == self._triggers:
            self._reconcile(sample, start.began, has_instances)
            if start.began >= (self._sample_until or -math.inf):
                self._sample_until = self._delayed_cover = None
        self.messages, self._sampled_at = sample.messages, start.began
        self._triggered_items -= start.items
        self._triggered_messages -= start.messages
        self._active = sample.visible
        if has_instances or sample.more:
            self._active = max(sample.visible, sample.messages - self._delayed_messages())
        if sample.visible:
            self._per_message = sample.visible_items / sample.visible
            # A retry carries the time of its first attempt, but has not been ready for so long.
            self._ready_since = max(now - sample.age, self._nothing_ready_at)
        else:
            self._nothing_ready_at = start.began
            self._ready_since = now if self._triggered_items else math.inf
        unseen = self._active - sample.visible if sample.more else 0
        self._ready = sample.visible_items + round(unseen * self._per_message)
        self._measure_rate(now)

    def _drop_due(self, now: float) -> None:
        for group in self._delayed:
            if group.due - _CLOCK_SLACK <= now:
                self._falling_due_until = max(
                    self._falling_due_until, group.last_due + _CLOCK_SLACK
                )
        self._delayed = [
            group for group in self._delayed if group.messages and group.due - _CLOCK_SLACK > now
        ]

    def _reconcile(self, sample: Sample, now: float, has_instances: bool) -> None:
        """Correct the number of delayed messages, now that the number of hidden ones is known."""
        hidden = max(0, sample.messages - sample.visible)
        surplus = hidden - self._delayed_messages()
        if surplus < 0:
            if has_instances or sample.more:
                # Some fell due unnoticed, so any other with an unknown due time may be running.
                self._delayed = [group for group in self._delayed if group.due < math.inf]
            self._limit_delayed_to(hidden)
        elif surplus and not sample.more and now >= self._falling_due_until:
            cover = self._delayed_cover
            due = (cover.due, cover.last_due) if cover else (math.inf, math.inf)
            if not has_instances:
                self._delayed.append(_Delayed(surplus, *due))
            elif cover and self._ready_until <= self._sampled_at:
                # New hidden messages that no ready work explains came with the delayed stream.
                leased = max(0, self._active + self._triggered_messages - sample.visible)
                self._delayed.append(_Delayed(max(0, surplus - leased), *due, guessed_at=now))

    def _limit_delayed_to(self, messages: int) -> None:
        excess = self._delayed_messages() - messages
        for group in sorted(self._delayed, key=lambda group: (group.due < math.inf, group.due)):
            taken = max(0, min(excess, group.messages))
            group.messages -= taken
            excess -= taken

    def _delayed_messages(self) -> int:
        return sum(group.messages for group in self._delayed)

    def _measure_rate(self, now: float) -> None:
        depths = self._depths
        depths.append((now, self.items))
        while now - depths[0][0] > _RATE_WINDOW + 1:
            depths.popleft()
        then, before = depths[0]
        self.rate = (before - self.items) / (now - then) if now > then else 0
