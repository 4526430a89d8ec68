"""Estimates how much of a queue is ready, and how much may be running. No I/O.

A count includes hidden messages and a peek shows none. Long waits are timers, outside the queue, so
a hidden message is running or soon will be, and counts as work for as long as there is an instance.
"""

import math
from collections import deque
from typing import NamedTuple

from triggers.events import CloudQueueWorkDetectedTriggerEvent

_RATE_WINDOW = 3.0


class Sample(NamedTuple):
    """One measurement of a queue: a count, and then a peek."""

    messages: int
    visible: int = 0
    visible_items: int = 0
    more: bool = False
    """The peek was full, so more may be visible."""
    age: float = 0

    def hidden_only(self) -> "Sample":
        """What a paused queue may still be running. Behind a full peek, that cannot be seen."""
        return Sample(0 if self.more else max(0, self.messages - self.visible))


class SampleStart(NamedTuple):
    """When a sample began, and what triggers had reported until then."""

    began: float
    triggers: int
    items: int


class BacklogEstimate:
    def __init__(self) -> None:
        self.messages = 0
        self.rate = 0.0
        self._active = self._ready = self._triggered_items = self._triggers = 0
        self._per_message = 1.0
        self._ready_since = math.inf
        self._nothing_ready_at = self._covered_until = -math.inf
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
        return bool(self.items) or now < self._covered_until

    def trigger(self, event: CloudQueueWorkDetectedTriggerEvent, now: float) -> None:
        self._triggers += 1
        self._sample_until = max(self._sample_until or now, now + event.cover)
        self._covered_until = max(self._covered_until, now + event.cover)
        if event.due_until:
            return
        self._triggered_items += event.payload_size
        if event.payload_size:
            self._ready_since = min(self._ready_since, now)
        if event.messages:
            self._per_message = max(self._per_message, event.payload_size / event.messages)

    def begin_sample(self, now: float) -> SampleStart:
        return SampleStart(now, self._triggers, self._triggered_items)

    def end_sample(
        self, start: SampleStart, sample: Sample, now: float, *, has_instances: bool
    ) -> None:
        """`has_instances` says whether there was an instance at any time during the sample."""
        if start.triggers == self._triggers and start.began >= (self._sample_until or -math.inf):
            self._sample_until = None
        self.messages = sample.messages
        self._triggered_items -= start.items
        self._active = sample.visible
        if has_instances or sample.more:
            self._active = max(sample.visible, sample.messages)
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

    def _measure_rate(self, now: float) -> None:
        depths = self._depths
        depths.append((now, self.items))
        while now - depths[0][0] > _RATE_WINDOW + 1:
            depths.popleft()
        then, before = depths[0]
        self.rate = (before - self.items) / (now - then) if now > then else 0
