"""`wakeq cost`: what polling and triggers cost in a month.

Work is taken to arrive at random through the busy hours. Each message costs a put, a read and a
delete, however it is found, so the methods differ only in their empty reads and their use of the
bus and the table. A poller needs no timers: its delayed messages wait in the queue.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from listener.options import ReadOptions
from listener.rules import wake
from pubsub import cover
from triggers.events import MAX_COVER, MAX_SHARDS
from triggers.servicebus import Timing
from triggers.servicebus.settings import FEW_SUBSCRIPTIONS
from wakeq.cli import output
from wakeq.cli.shared import AsJson

_DAYS, _DAY = 30, 86_400
_REQUESTS_PER_MESSAGE = 3
_CREDITS_A_SECOND = 1000
# How a listener and a publisher behave with their default settings.
_READING = ReadOptions()
_REQUEST_TIME = 0.01
_MORE_REQUESTS_AFTER_LONE_WORK = 6  # Its worker backs off from the shortest pause.
_REQUESTS_TO_SLEEP = 2  # A last read, and a count.
_REQUESTS_FOR_NOTHING = 2.5  # The same, and at times both again, since the item is still running.
_FINDS_PER_POLLED_MESSAGE = 0.8  # Some polls find several.
_PAUSE_PER_GAP = 0.7  # A listener backs off between its finds, to about this part of their gap.
_WRITES_PER_TIMER = 2  # To store it, and to delete it.
_TABLE_REQUESTS_PER_ALARM = 3  # Each listener reads, tries to claim, and reads again.


def _number(meaning: str, least: float = 0, most: float = 10**12) -> Any:
    return typer.Option(min=least, max=most, metavar="N", help=meaning)


def cost(
    listeners: Annotated[int, _number("Pairs of a process and a queue.", 1)] = 10,
    queues: Annotated[
        int, _number("Queues that those pairs and the items are spread over.", 1)
    ] = 1,
    processes: Annotated[
        int | None, _number("Each has a subscription.  [default: listeners / queues]", 1)
    ] = None,
    publishers: Annotated[int, _number("Processes that publish to each queue.", 1)] = 1,
    shards: Annotated[int, _number("Of each queue.", 1, MAX_SHARDS)] = 1,
    threads: Annotated[int, _number("Polling threads in each, without triggers.", 1)] = 1,
    idle_hours: Annotated[float, _number("Hours a day with no work.", 0, 24)] = 22,
    items: Annotated[int, _number("Items a day.")] = 1000,
    items_per_message: Annotated[int, _number("Above 1 for packs.", 1, 1000)] = 1,
    timers: Annotated[int, _number("Messages a day with a delay or retry of over 60 s.")] = 0,
    interval: Annotated[float, _number("Seconds between polls.", 0.001)] = 1,
    max_interval: Annotated[float, _number("The same, once backed off.", 0.001)] = 60,
    trigger_delay: Annotated[float, _number("Assumed seconds for a trigger to arrive.")] = 0.05,
    storage_price: Annotated[float, _number("Dollars for 10,000 storage requests.")] = 0.004,
    table_price: Annotated[float, _number("Dollars for 10,000 table requests.")] = 0.00036,
    bus_base: Annotated[float, _number("Dollars a month for Service Bus; 0 if paid.")] = 9.81,
    bus_included: Annotated[float, _number("Millions of operations in that.")] = 13,
    bus_price: Annotated[float, _number("Dollars for each million beyond.")] = 0.80,
    as_json: AsJson = False,
) -> None:
    """Compare the cost and delay of polling and of triggers.

    A month is 30 days. The default prices are from July 2024, in US dollars: pass your own.
    """
    if (items or timers) and idle_hours == 24:
        raise typer.BadParameter("--idle-hours 24 leaves no time for items: pass --items 0")
    if queues > listeners:
        raise typer.BadParameter("--listeners counts pairs, so it is at least --queues")
    fewest = math.ceil(listeners / queues)
    if processes and processes < fewest:
        raise typer.BadParameter(f"that many listeners need at least --processes {fewest}")
    backed_off = max(interval, max_interval)
    load = Workload(
        listeners,
        queues,
        processes or fewest,
        publishers,
        shards,
        threads,
        idle_hours,
        items,
        items / items_per_message,
        timers,
    )
    prices = Prices(storage_price, table_price, bus_base, bus_included, bus_price)
    estimates = _estimate_all(load, prices, interval, backed_off, trigger_delay)
    if as_json:
        credits = {"per_trigger": load.credits_per_trigger, "per_second": _credit_rate(load)}
        verdict = _compare(estimates)
        output.print_json({"estimates": estimates, "credits": credits, "verdict": verdict})
        return
    rows: list[list[str | int]] = [
        ["Idle requests a day", *(each.idle_requests_per_day for each in estimates)],
        ["Busy requests a day", *(each.busy_requests_per_day for each in estimates)],
        ["Storage while idle", *(f"${each.idle_cost:,.2f}" for each in estimates)],
        ["Storage while busy", *(f"${each.busy_cost:,.2f}" for each in estimates)],
        ["Table, for timers", *(f"${each.table_cost:,.2f}" for each in estimates)],
        ["Service Bus", *(f"${each.bus_cost:,.2f}" for each in estimates)],
        ["Total a month", *(f"${each.total:,.2f}" for each in estimates)],
        ["Mean wake-up", *(f"{each.mean_delay:.3g} s" for each in estimates)],
        ["Longest wake-up", *(f"{each.longest_delay:.3g} s" for each in estimates)],
    ]
    headings = ["", *(f">{each.name.capitalize()}" for each in estimates)]
    output.console().print(output.table(headings, rows), "", _compare(estimates), sep="\n")
    output.say(
        f"A trigger takes {load.credits_per_trigger:,} Service Bus credits. Busy hours use "
        f"{_credit_rate(load):,g} a second, of the {_CREDITS_A_SECOND:,} that Standard allows."
    )


@dataclass(frozen=True)
class Workload:
    listeners: int
    queues: int
    processes: int
    publishers: int
    shards: int
    threads: int
    idle_hours: float
    items: int
    messages: float
    timers: int

    @property
    def idle(self) -> float:
        return self.idle_hours * 3600

    @property
    def busy(self) -> float:
        return _DAY - self.idle

    def each_second(self, each_day: float) -> float:
        """For one queue, in the busy hours."""
        return each_day / self.queues / self.busy if each_day else 0

    def share_in_covers(self, each_day: float) -> float:
        """Random arrivals turn into a stream gradually, as their rate nears a stream's."""
        gap = cover.COSTLY_STREAM_GAP if self.processes > FEW_SUBSCRIPTIONS else cover.STREAM_GAP
        nearness = gap * self.each_second(each_day) / self.publishers
        return min(1, nearness) ** 4 if nearness > 0.5 else 0

    @property
    def receivers(self) -> float:
        """The processes that get each trigger: those that listen to its queue."""
        return self.listeners / self.queues

    @property
    def credits_per_trigger(self) -> int:
        """One to send, one for each subscription's rule, and one for each receiver."""
        return 1 + self.processes + math.ceil(self.receivers)


@dataclass(frozen=True)
class Prices:
    per_10_000_requests: float
    per_10_000_table_requests: float
    bus_base: float
    bus_millions_included: float
    bus_per_million: float


@dataclass(frozen=True)
class Estimate:
    """Costs are dollars a month, and delays are seconds."""

    name: str
    idle_requests_per_day: int
    busy_requests_per_day: int
    idle_cost: float
    busy_cost: float
    table_cost: float
    bus_cost: float
    total: float
    mean_delay: float
    longest_delay: float


def _estimate_all(
    load: Workload, prices: Prices, interval: float, max_interval: float, trigger_delay: float
) -> list[Estimate]:
    """Polling, backoff polling and triggers, in that order."""
    pollers = load.listeners * load.threads

    def estimate(
        name: str, idle: float, empty: float, table: float, bus: float, *delays: float
    ) -> Estimate:
        rate = _DAYS * prices.per_10_000_requests / 10_000
        busy = empty + load.messages * _REQUESTS_PER_MESSAGE
        costs = round(idle * rate, 2), round(busy * rate, 2), round(table, 2), round(bus, 2)
        return Estimate(name, round(idle), round(busy), *costs, round(sum(costs), 2), *delays)

    def polling(name: str, longest: float) -> Estimate:
        # A poller that finds work starts again from `interval`, and doubles it.
        backoff_reads = load.messages * math.log2(longest / interval)
        empty = min(pollers * load.busy / interval, pollers * load.busy / longest + backoff_reads)
        # Pollers are out of step, and the first of them to look finds the item.
        mean = longest / (pollers / load.queues + 1)
        return estimate(name, pollers * load.idle / longest, empty, 0, 0, mean, longest)

    triggers, empty = _triggers(load), _empty_requests(load)
    # Sends and receives are billed. A rule takes a credit, but is not a billed operation.
    millions = _DAYS * (triggers * (1 + load.receivers) + _link_checks(load) * _DAY) / 1e6
    bus = prices.bus_base + prices.bus_per_million * max(0, millions - prices.bus_millions_included)
    table_requests = load.timers * (_WRITES_PER_TIMER + _TABLE_REQUESTS_PER_ALARM * load.receivers)
    table = _DAYS * table_requests * prices.per_10_000_table_requests / 10_000
    return [
        polling("polling", interval),
        polling("backoff polling", max_interval),
        estimate("triggers", 0, empty, table, bus, trigger_delay, trigger_delay),
    ]


def _credit_rate(load: Workload) -> float:
    """The credits that are used each second, on average, in the busy hours."""
    each_second = _triggers(load) / load.busy if load.busy else 0
    return round(each_second * load.credits_per_trigger + _link_checks(load), 2)


def _link_checks(load: Workload) -> float:
    """In a second."""
    return load.processes / Timing().quiet


def _triggers(load: Workload) -> float:
    """In a day. A lone message or timer has its own trigger; a stream has one for each cover."""
    in_streams = load.queues * load.publishers * load.busy / MAX_COVER
    shares = [(stores, load.share_in_covers(stores)) for stores in (load.messages, load.timers)]
    return sum(share * in_streams + (1 - share) * stores for stores, share in shares)


def _empty_requests(load: Workload) -> float:
    """Reads and counts in a day, beyond one read for each message. A stream needs fewer."""
    if not (rate := load.each_second(load.messages)):
        return 0
    share = load.share_in_covers(load.messages)
    finds = rate * (share * _FINDS_PER_POLLED_MESSAGE + 1 - share)
    budget = load.receivers * wake.EARNED_EACH_SECOND + finds * wake.EARNED_BY_FIND
    polls, looks = min(budget, _polls(load, rate)), min(budget, _looks(load, rate))
    looking = share * polls + (1 - share) * looks
    full_counts = load.receivers * (load.shards - 1) / (wake.FULL_COUNT_INTERVAL + 1 / rate)
    return (looking + full_counts) * load.queues * load.busy - load.messages


def _polls(load: Workload, rate: float) -> float:
    """The most that one queue's listeners read in a second of a cover."""
    shards = min(load.shards, cover.shards_for(load.each_second(load.items) / load.publishers))
    backed_off = min(_PAUSE_PER_GAP * load.receivers / rate, wake.LONGEST_PAUSE_IN_COVER)
    pause = max(_READING.idle.first, backed_off)
    return load.receivers * shards / (pause + shards * _REQUEST_TIME)


def _looks(load: Workload, rate: float) -> float:
    """What one queue's listeners ask in a second, when each message has its own trigger."""

    def gaps_over(seconds: float) -> float:
        return rate * math.exp(-rate * seconds)

    idle, pause = _READING.max_idle, _READING.idle.longest
    polls = sum(gaps_over(n * pause) for n in range(1, math.ceil(idle / pause)))
    lone = gaps_over(wake.SLOW_STREAM_GAP) * _MORE_REQUESTS_AFTER_LONE_WORK
    winner = rate + polls + gaps_over(idle) * _REQUESTS_TO_SLEEP + lone
    loser = min(rate * _REQUESTS_FOR_NOTHING, rate + wake.EARNED_EACH_SECOND)
    return winner + (load.receivers - 1) * loser


def _compare(estimates: list[Estimate]) -> str:
    *polls, triggers = estimates
    sentences = []
    for each in polls:
        saving = triggers.total - each.total
        if saving > 0:
            sentences.append(
                f"{each.name.capitalize()} is cheaper than triggers by ${saving:,.2f} a month, "
                f"and wakes up to {each.longest_delay:g} s late."
            )
        elif saving < 0:
            sentences.append(f"Triggers are cheaper than {each.name} by ${-saving:,.2f} a month.")
        else:
            sentences.append(f"Triggers cost the same as {each.name}.")
    return " ".join(sentences)
