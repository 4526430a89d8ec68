"""A listener's metrics, through OpenTelemetry's API. Without an SDK they cost nothing."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Histogram, Observation

from listener.state import QueueState
from listener.waking.wake import State

_Snapshot = Callable[[], list[QueueState]]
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

# An instrument can be made only once in a process, so all its listeners share them.
_sources: list[_Snapshot] = []


@contextlib.contextmanager
def reporting(snapshot: _Snapshot) -> Iterator[None]:
    _instruments()
    _sources.append(snapshot)
    try:
        yield
    finally:
        _sources.remove(snapshot)


def record_latency(queue: str, seconds: float) -> None:
    _instruments().record(max(0, seconds), _about(queue))


def _about(queue: str) -> dict[str, str]:
    return {"messaging.system": "wakeq", "messaging.destination.name": queue}


def _observe(value: Callable[[QueueState], int], **labels: str) -> _Callback:
    return lambda options: [
        Observation(value(state), _about(state.queue) | labels)
        for snapshot in list(_sources)
        for state in snapshot()
    ]


def _in_state(state: State) -> _Callback:
    return _observe(lambda queue: int(queue.state is state), state=state.value)


@functools.cache
def _instruments() -> Histogram:
    meter = metrics.get_meter("wakeq")
    for name, (field, meaning) in _COUNTERS.items():
        meter.create_observable_counter(name, [_observe(attrgetter(field))], description=meaning)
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
