"""A listener's metrics, through OpenTelemetry's API. Without an SDK they cost nothing."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Histogram, Observation

from listener.state import QueueState
from listener.waking.wake import State

_Callback = Callable[[CallbackOptions], Iterable[Observation]]

_COUNTERS = {
    "wakeq.items.handled": ("handled", "Items handled"),
    "wakeq.items.failed": ("failed", "Attempts that failed"),
    "wakeq.dead_letters": ("dead_letters", "Items moved to the dead letters"),
    "wakeq.leases.lost": ("lost_leases", "Messages that may run again"),
    "wakeq.storage.requests": ("requests", "Storage requests made"),
    "wakeq.triggers": ("triggers", "Triggers received"),
}
_GAUGES = {
    "wakeq.workers": ("active_workers", "Workers that are reading"),
    "wakeq.depth.messages": ("depth", "Messages in the queue at the last count"),
    "wakeq.depth.items": ("depth_items", "Estimated items in the queue at the last count"),
}
_LATENCY_BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600]


class _Source(NamedTuple):
    """A running listener."""

    states: Callable[[], list[QueueState]]
    requests: Counter[str]
    """By queue, those that it only publishes to included."""

    def totals(self, field: str) -> dict[str, int]:
        if field == "requests":
            return dict(self.requests)
        return {state.queue: getattr(state, field) for state in self.states()}


# An instrument can be made only once in a process, so all its listeners share them.
_sources: dict[object, _Source] = {}
# A counter never falls, and the last export comes after its listener has stopped.
_final_totals: dict[str, Counter[str]] = {field: Counter() for field, _ in _COUNTERS.values()}
_lock = threading.Lock()


@contextlib.contextmanager
def reporting(states: Callable[[], list[QueueState]], requests: Counter[str]) -> Iterator[None]:
    _instruments()
    key, source = object(), _Source(states, requests)
    _sources[key] = source
    try:
        yield
    finally:
        with _lock:
            del _sources[key]
            for field, totals in _final_totals.items():
                totals.update(source.totals(field))


def record_latency(queue: str, seconds: float) -> None:
    _instruments().record(max(0, seconds), _about(queue))


def _about(queue: str) -> dict[str, str]:
    return {"messaging.system": "wakeq", "messaging.destination.name": queue}


def _observe(value: Callable[[QueueState], int], **labels: str) -> _Callback:
    return lambda options: [
        Observation(value(state), _about(state.queue) | labels)
        for source in list(_sources.values())
        for state in source.states()
    ]


def _count(field: str, options: CallbackOptions) -> list[Observation]:
    with _lock:
        totals = _final_totals[field].copy()
        for source in list(_sources.values()):
            totals.update(source.totals(field))
    return [Observation(total, _about(queue)) for queue, total in totals.items()]


def _in_state(state: State) -> _Callback:
    return _observe(lambda queue: int(queue.state is state), state=state.value)


@functools.cache
def _instruments() -> Histogram:
    meter = metrics.get_meter("wakeq")
    for name, (field, meaning) in _COUNTERS.items():
        meter.create_observable_counter(name, [functools.partial(_count, field)], "", meaning)
    for name, (field, meaning) in _GAUGES.items():
        meter.create_observable_gauge(name, [_observe(attrgetter(field))], description=meaning)
    meter.create_observable_gauge(
        "wakeq.state", list(map(_in_state, State)), description="1 for the queue's present state"
    )
    meter.create_observable_gauge(
        "wakeq.link.up",
        [_observe(lambda queue: int(queue.link == "up"))],
        description="1 while triggers can arrive; 0 while the queue is polled",
    )
    return meter.create_histogram(
        "wakeq.latency",
        "s",
        "From when a message was due to when it was leased",
        explicit_bucket_boundaries_advisory=_LATENCY_BUCKETS,
    )
