"""A listener's metrics, through OpenTelemetry's API. Without an SDK they cost nothing."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Histogram, Observation

from listener.rules.wake import State
from listener.state import QueueState
from pubsub.tracing import attributes

_COUNTERS = {
    "wakeq.items.handled": ("handled", "Items handled"),
    "wakeq.items.failed": ("failed", "Attempts that failed"),
    "wakeq.dead_letters": ("dead_letters", "Items moved to the dead letters"),
    "wakeq.leases.lost": ("lost_leases", "Messages that may run again"),
    "wakeq.storage.requests": ("requests", "Storage requests made"),
    "wakeq.triggers": ("triggers", "Triggers received"),
}
_GAUGES: dict[str, tuple[Callable[[QueueState], int], str]] = {
    "wakeq.workers": (attrgetter("active_workers"), "Workers that are reading"),
    "wakeq.depth.messages": (attrgetter("depth"), "Messages in the queue at the last count"),
    "wakeq.depth.items": (attrgetter("depth_items"), "Estimated items in those messages"),
    "wakeq.link.up": (lambda queue: int(queue.link == "up"), "1 while triggers can arrive"),
}
LATENCY_MEANING = "From when a message was due to when it was leased"
LATENCY_BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600]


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
latency_observers: list[Callable[[str, float], None]] = []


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
    seconds = max(0, seconds)
    _instruments().record(seconds, attributes(queue))
    for observer in latency_observers:
        observer(queue, seconds)


class Metric(NamedTuple):
    name: str
    meaning: str
    read: Callable[[], list[Observation]]
    is_counter: bool = False


def observed_metrics() -> list[Metric]:
    """All but latency, which is recorded as it happens."""
    counters = [
        Metric(name, meaning, functools.partial(_count, field), is_counter=True)
        for name, (field, meaning) in _COUNTERS.items()
    ]
    gauges = [
        Metric(name, meaning, functools.partial(_gauge, value))
        for name, (value, meaning) in _GAUGES.items()
    ]
    return [*counters, *gauges, Metric("wakeq.state", "1 for the queue's present state", _states)]


def _gauge(value: Callable[[QueueState], int], **labels: str) -> list[Observation]:
    return [
        Observation(value(state), attributes(state.queue) | labels)
        for source in list(_sources.values())
        for state in source.states()
    ]


def _states() -> list[Observation]:
    def one_if_in(state: State) -> list[Observation]:
        return _gauge(lambda queue: int(queue.state is state), state=state.value)

    running = State.ASLEEP, State.WORKING, State.WATCHING
    return [observation for state in running for observation in one_if_in(state)]


def _count(field: str) -> list[Observation]:
    with _lock:
        totals = _final_totals[field].copy()
        for source in list(_sources.values()):
            totals.update(source.totals(field))
    return [Observation(total, attributes(queue)) for queue, total in totals.items()]


def _callback(metric: Metric, options: CallbackOptions) -> list[Observation]:
    return metric.read()


@functools.cache
def _instruments() -> Histogram:
    meter = metrics.get_meter("wakeq")
    for metric in observed_metrics():
        callbacks = [functools.partial(_callback, metric)]
        if metric.is_counter:
            meter.create_observable_counter(metric.name, callbacks, "", metric.meaning)
        else:
            meter.create_observable_gauge(metric.name, callbacks, "", metric.meaning)
    return meter.create_histogram(
        "wakeq.latency", "s", LATENCY_MEANING, explicit_bucket_boundaries_advisory=LATENCY_BUCKETS
    )
