"""The storage requests and Service Bus credits that streams of single items cost."""

import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles
from typing import NamedTuple

from benchmarks.report import Table, number
from benchmarks.rig import Site, local_azure
from tests.simulation.streams import FLEET, Load, estimated_requests, measure


class Step(NamedTuple):
    rate: float
    settle: float
    """Seconds for which the stream runs first, so that listeners use up what they had saved."""
    seconds: float


# These must last long enough to take in a listener's occasional count of every shard.
_RARE = [Step(1 / 60, 60, 600), Step(0.1, 60, 600)]
_SIDE_BY_SIDE = [Step(1, 20, 20), Step(2.5, 4, 20), Step(5, 4, 20)]
_ONE_AT_A_TIME = [Step(20, 5, 8), Step(100, 3, 5)]
_SHAPES = [(listeners, shards) for listeners in (1, 10) for shards in (1, 64)]


class Stream:
    """One queue and its listeners, behind a proxy of their own."""

    def __init__(self, site, listeners, shards):
        self._proxy, self._listeners, self._shards = site.proxy, listeners, shards
        case = site.case(1, shards=shards)
        self.process = site.start("streams.pipeline", case, listeners=listeners)

    def run(self, step):
        """Gives the load, its requests a second, and its items' waits."""
        self.process.call("stream", step.rate, step.settle)
        before, began = self._proxy.requests(), time.monotonic()
        waits = self.process.call("stream", step.rate, step.seconds, patience=step.seconds + 120)
        requests, seconds = self._proxy.requests() - before, time.monotonic() - began
        load = Load(len(waits) / seconds, self._listeners, self._shards)
        return step.rate, load, requests / seconds, waits


def run(quick):
    return [_requests(quick), _credits(quick)]


def _requests(quick):
    shapes = _SHAPES[:1] if quick else _SHAPES
    with local_azure() as azure, contextlib.ExitStack() as sites, ThreadPoolExecutor(12) as pool:

        def start_streams():
            return [Stream(sites.enter_context(Site(azure)), *shape) for shape in shapes]

        busy = start_streams()
        rare = [] if quick else [(stream, step) for step in _RARE for stream in start_streams()]
        for stream in [*busy, *(stream for stream, _ in rare)]:
            stream.process.call("fall_asleep")
        running = [pool.submit(stream.run, step) for stream, step in rare]
        results = []
        for step in [] if quick else _SIDE_BY_SIDE:
            results += pool.map(Stream.run, busy, [step] * len(busy))
        results += [stream.run(step) for stream in busy for step in _ONE_AT_A_TIME]
        results += [future.result() for future in running]

    table = Table(["Items a second", "Listeners", "Shards", "Requests a second"])
    table.columns += ["Over polling", "`wakeq cost` over counted", "Latency, p95"]
    for rate, load, requests, waits in sorted(results, key=lambda one: (one[0], one[1][1:])):
        p95 = quantiles(waits, n=20, method="inclusive")[-1]
        table.add(
            *map(number, (rate, load.listeners, load.shards, requests)),
            f"{requests / load.polling:.2f}x",
            f"{estimated_requests(load) / requests:.2f}x",
            f"{number(1000 * p95)} ms",
        )
    return table


def _credits(quick):
    table = Table(["Each listener serves", "Publishers may count subscriptions"])
    table.columns += ["Credits a second", "`NotAnnounced`", "Latency, p95"]
    logging.disable(logging.WARNING)  # Each throttled trigger is logged.
    for serves_all in [False] if quick else [False, True]:
        for may_manage in (True, False):
            load = FLEET._replace(arrivals="random", serves_all=serves_all, may_manage=may_manage)
            measured = measure(load, 20, settle=25)
            table.add(
                "all 20 queues" if serves_all else "one queue",
                "yes" if may_manage else "no",
                *map(number, (measured.credits, measured.not_announced)),
                f"{number(1000 * measured.p95)} ms",
            )
    logging.disable(logging.NOTSET)
    return table
