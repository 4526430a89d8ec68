"""What polling and triggers cost in a month. Work is taken to be even over the busy hours.

Each message costs a put, a read and a delete, however it is found; the ways differ in their
empty reads.
"""

import math
from dataclasses import dataclass

from triggers.events import MAX_COVER
from triggers.servicebus.timing import Timing

_DAYS, _DAY = 30, 86_400
_REQUESTS_PER_MESSAGE = 3
# How a listener and a publisher behave with their default settings.
_STREAM_GAP = 0.5
_READ_GAP_IN_COVER = 0.15
_REQUESTS_AFTER_WORK = 12
_REQUESTS_FOR_NOTHING = 2


@dataclass(frozen=True)
class Workload:
    listeners: int
    threads: int
    idle_hours: float
    messages: float

    @property
    def idle(self) -> float:
        return self.idle_hours * 3600

    @property
    def busy(self) -> float:
        return _DAY - self.idle


@dataclass(frozen=True)
class Prices:
    per_10_000_requests: float
    bus_base: float
    bus_millions_included: float
    bus_per_million: float


@dataclass(frozen=True)
class Estimate:
    """Costs are dollars a month, and delays are seconds."""

    name: str
    idle_requests_per_day: int
    idle_cost: float
    busy_cost: float
    bus_cost: float
    total: float
    mean_delay: float
    longest_delay: float


def estimates(
    load: Workload, prices: Prices, interval: float, max_interval: float, trigger_delay: float
) -> list[Estimate]:
    """Polling, backoff polling and triggers, in that order."""
    pollers = load.listeners * load.threads

    def estimate(name: str, idle: float, empty: float, bus: float, *delays: float) -> Estimate:
        rate = _DAYS * prices.per_10_000_requests / 10_000
        busy = empty + load.messages * _REQUESTS_PER_MESSAGE
        costs = round(idle * rate, 2), round(busy * rate, 2), round(bus, 2)
        return Estimate(name, round(idle), *costs, round(sum(costs), 2), *delays)

    def polling(name: str, longest: float) -> Estimate:
        # A poller that finds work starts again from `interval`, and doubles it.
        climbs = load.messages * math.log2(longest / interval)
        empty = min(pollers * load.busy / interval, pollers * load.busy / longest + climbs)
        # Pollers are out of step, and the first of them to look finds the item.
        mean = longest / (pollers + 1)
        return estimate(name, pollers * load.idle / longest, empty, 0, mean, longest)

    triggers, empty = _triggers_and_empty_reads(load)
    link_proofs = load.listeners * _DAY / Timing().quiet
    millions = _DAYS * (triggers * (1 + load.listeners) + link_proofs) / 1e6
    bus = prices.bus_base + prices.bus_per_million * max(0, millions - prices.bus_millions_included)
    return [
        polling("polling", interval),
        polling("backoff polling", max_interval),
        estimate("triggers", 0, empty, bus, trigger_delay, trigger_delay),
    ]


def _triggers_and_empty_reads(load: Workload) -> tuple[float, float]:
    """In a day. A lone message has its own trigger; a stream has one for each cover."""
    if load.messages * _STREAM_GAP > load.busy:
        return load.busy / MAX_COVER, load.listeners * load.busy / _READ_GAP_IN_COVER
    for_each = _REQUESTS_AFTER_WORK + _REQUESTS_FOR_NOTHING * (load.listeners - 1)
    return load.messages, load.messages * for_each


def verdict(ways: list[Estimate]) -> str:
    *polls, triggers = ways
    sentences = []
    for way in polls:
        saving = triggers.total - way.total
        if saving > 0:
            sentences.append(
                f"{way.name.capitalize()} is cheaper than triggers by ${saving:,.2f} a month, "
                f"and wakes up to {way.longest_delay:g} s late."
            )
        elif saving < 0:
            sentences.append(f"Triggers are cheaper than {way.name} by ${-saving:,.2f} a month.")
        else:
            sentences.append(f"Triggers cost the same as {way.name}.")
    return " ".join(sentences)
