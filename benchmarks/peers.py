"""wakeq beside Celery, Dramatiq and a hand-written loop: throughput, requests, and idling."""

import contextlib
import math
import time
from statistics import median
from typing import NamedTuple

from benchmarks.report import Results, Table, number
from benchmarks.rig import Site, go, local_azure, send, sleep_until, wait_asleep, warm_up
from tests.support.waiting import wait_until

ASYNC, DEF = "wakeq, packed, `async def`", "wakeq, packed, `def`"
SINGLE, CALLERS = "wakeq, one item a message", "wakeq, 64 callers of `publish`"
LOOP, CELERY, DRAMATIQ = "Hand-written SDK loop", "Celery", "Dramatiq"
PACKING_LOOP = "Hand-written SDK loop that packs"
CELERY_ON_WAKEQ = "Celery on wakeq's transport"

_BILLED = ("put", "lease", "update", "delete", "count", "peek")


class Entry(NamedTuple):
    module: str
    count: int
    """Enough for some hundreds of messages: Azurite slows down with depth."""
    runs: int = 3
    processes: int = 1
    publishing: dict = {}  # noqa: RUF012
    working: dict = {}  # noqa: RUF012
    idles_as: str | None = None
    """Another entry whose idle figures are this one's too."""


_ON_WAKEQ, _PACK = {"on_wakeq": True}, {"pack": True}

ENTRIES = {
    ASYNC: Entry("wakeq", 200_000),
    DEF: Entry("wakeq", 200_000, working={"kind": "def"}, idles_as=ASYNC),
    PACKING_LOOP: Entry("sdk", 200_000, publishing=_PACK, working=_PACK, idles_as=LOOP),
    CALLERS: Entry("wakeq", 10_000, publishing={"callers": 64}, idles_as=ASYNC),
    SINGLE: Entry("wakeq", 500, runs=7, publishing={"pack": False}, idles_as=ASYNC),
    LOOP: Entry("sdk", 500, runs=7),
    CELERY: Entry("celery", 500, runs=1, processes=4),
    CELERY_ON_WAKEQ: Entry("celery", 500, 1, 4, publishing=_ON_WAKEQ, working=_ON_WAKEQ),
    DRAMATIQ: Entry("dramatiq", 500, runs=1, processes=4),
}


class Throughput(NamedTuple):
    publish: float
    drain: float
    requests: float
    publish_cpu: float
    """Microseconds an item, in the contender's own processes."""
    drain_cpu: float


def _cpu_seconds(children):
    return sum(child.call("cpu_seconds") for child in children)


def throughput(azure, entry):
    with Site(azure) as site:
        case = site.case(entry.count)
        publisher = site.start(f"{entry.module}.publisher", case, **entry.publishing)
        rest = warm_up(publisher, case)
        before = _cpu_seconds([publisher])
        began, ended = send(publisher, rest)
        publish_cpu = _cpu_seconds([publisher]) - before
        publisher.end()

        workers = site.start_many(entry.processes, f"{entry.module}.worker", case, **entry.working)
        before = _cpu_seconds(workers)
        released = go(workers)
        drained = site.finish(case, workers)
        drain_cpu = _cpu_seconds(workers) - before
        counts = site.proxy.counts()
    return Throughput(
        len(rest) / (ended - began),
        case.count / (drained - released),
        sum(counts[operation] for operation in _BILLED) / case.count,
        1e6 * publish_cpu / len(rest),
        1e6 * drain_cpu / case.count,
    )


def throughputs(azure, quick):
    throughput(azure, ENTRIES[LOOP]._replace(count=50 if quick else 500))  # Azurite's warm-up.
    runs = {name: [] for name in ENTRIES}
    for turn in range(1 if quick else max(entry.runs for entry in ENTRIES.values())):
        for name, entry in ENTRIES.items():
            if turn < entry.runs:
                count = entry.count // 5 if quick else entry.count
                runs[name].append(throughput(azure, entry._replace(count=count)))
    return {name: Throughput(*map(median, zip(*runs[name], strict=True))) for name in runs}


def _wait_until_silent(proxy):
    """Celery cannot be asked whether its listener sleeps. One that is awake reads every 2 s."""
    wait_until(lambda: time.monotonic() - proxy.latest("lease") > 2.5, timeout=60)


def idling(azure, window, samples):
    """Each contender's requests a minute while idle, and its median seconds to handle an item then.

    They idle side by side, each behind its own proxy, and take turns to be sent an item.
    """
    with contextlib.ExitStack() as stack:
        sites, cases, workers, publishers = {}, {}, {}, {}
        for name, entry in ENTRIES.items():
            if entry.idles_as:
                continue
            site = sites[name] = stack.enter_context(Site(azure))
            case = cases[name] = site.case(samples + 1)
            options = entry.working | ({"max_idle": 1} if name == ASYNC else {"tuned": False})
            publishers[name] = site.start(f"{entry.module}.publisher", case, **entry.publishing)
            send(publishers[name], range(samples, samples + 1))
            workers[name] = site.start(f"{entry.module}.worker", case, **options)
            go([workers[name]])
        wait_asleep([workers[ASYNC]])
        _wait_until_silent(sites[CELERY_ON_WAKEQ].proxy)
        before = {name: site.proxy.requests() for name, site in sites.items()}
        time.sleep(window)
        idle = {m: (site.proxy.requests() - before[m]) * 60 / window for m, site in sites.items()}

        sent = {name: [] for name in sites}
        for n in range(samples):
            wait_asleep([workers[ASYNC]])
            _wait_until_silent(sites[CELERY_ON_WAKEQ].proxy)
            # The samples meet a one-second poll at every phase.
            sleep_until(math.ceil(time.monotonic()) + n / samples)
            began = time.monotonic()
            for turn, name in enumerate(sites):
                sleep_until(began + turn / 2)
                sent[name].append(send(publishers[name], range(n, n + 1))[0])
            sleep_until(began + 3)
        figures = {}
        for name, case in cases.items():
            sites[name].finish(case, [workers[name]])
            waits = [case.ledger.times[n] - at for n, at in enumerate(sent[name])]
            figures[name] = idle[name], median(waits)
        return figures


def run(quick):
    with local_azure() as azure:
        busy = throughputs(azure, quick)
        idle = idling(azure, *((3, 2) if quick else (20, 9)))

    table = Table(
        [
            "Contender",
            "Publish, items/s",
            "Drain, items/s",
            "Requests an item",
            "CPU to publish, µs an item",
            "CPU to drain, µs an item",
            "Idle requests a minute",
            "Latency after idle, p50 ms",
        ]
    )
    for name, figures in busy.items():
        requests, latency = idle[ENTRIES[name].idles_as or name]
        table.add(name, *map(number, [*figures, requests, 1000 * latency]))
        if name != CALLERS:
            table.bars[name.replace("`", "")] = figures.drain

    ratios = Results()
    better_framework = max(CELERY, DRAMATIQ, key=lambda name: busy[name].drain)
    for title, figure, ours, theirs in [
        ("Packed publish, over the packing loop's", "publish", ASYNC, PACKING_LOOP),
        ("Packed drain, over the packing loop's", "drain", ASYNC, PACKING_LOOP),
        ("Packed drain, `def` over `async def`", "drain", DEF, ASYNC),
        ("Packed drain, over the plain loop's", "drain", ASYNC, LOOP),
        ("64 callers of `publish`, over the plain loop's publish", "publish", CALLERS, LOOP),
        ("Unpacked publish, over the plain loop's", "publish", SINGLE, LOOP),
        ("Unpacked publish, CPU over the plain loop's", "publish_cpu", SINGLE, LOOP),
        ("Unpacked drain, over the plain loop's", "drain", SINGLE, LOOP),
        ("Unpacked drain, CPU over the plain loop's", "drain_cpu", SINGLE, LOOP),
        ("Unpacked drain, over the better framework's", "drain", SINGLE, better_framework),
        ("Celery's drain on wakeq's transport, over kombu's", "drain", CELERY_ON_WAKEQ, CELERY),
    ]:
        ratios.note(title, getattr(busy[ours], figure) / getattr(busy[theirs], figure), "{}x")
    return [table, ratios]
