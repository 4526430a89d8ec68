"""wakeq beside Celery, Dramatiq and a hand-written loop: throughput, requests, and idling."""

import contextlib
import math
import time
from statistics import median
from typing import NamedTuple

from benchmarks.report import Results, Table, number
from benchmarks.rig import Site, go, local_azure, send, sleep_until, wait_asleep
from tests.support.waiting import wait_until

ASYNC, DEF = "wakeq, packed, `async def`", "wakeq, packed, `def`"
SINGLE, CALLERS = "wakeq, one item a message", "wakeq, 64 callers of `publish`"
LOOP, CELERY, DRAMATIQ = "Hand-written SDK loop", "Celery", "Dramatiq"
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


_ON_WAKEQ = {"on_wakeq": True}

ENTRIES = {
    ASYNC: Entry("wakeq", 200_000),
    DEF: Entry("wakeq", 200_000, working={"kind": "def"}, idles_as=ASYNC),
    CALLERS: Entry("wakeq", 10_000, publishing={"callers": 64}, idles_as=ASYNC),
    SINGLE: Entry("wakeq", 500, publishing={"pack": False}, idles_as=ASYNC),
    LOOP: Entry("sdk", 500),
    CELERY: Entry("celery", 500, runs=1, processes=4),
    CELERY_ON_WAKEQ: Entry("celery", 500, 1, 4, publishing=_ON_WAKEQ, working=_ON_WAKEQ),
    DRAMATIQ: Entry("dramatiq", 500, runs=1, processes=4),
}


class Throughput(NamedTuple):
    publish: float
    drain: float
    requests: float


def throughput(azure, entry):
    with Site(azure) as site:
        case = site.case(entry.count)
        publish = site.fill(f"{entry.module}.publisher", case, **entry.publishing)
        seconds = site.drain(f"{entry.module}.worker", case, entry.processes, **entry.working)
        counts = site.proxy.counts()
    requests = sum(counts[operation] for operation in _BILLED)
    return Throughput(publish, entry.count / seconds, requests / entry.count)


def throughputs(azure, quick):
    throughput(azure, ENTRIES[LOOP]._replace(count=50 if quick else 500))  # Azurite's warm-up.
    runs = {name: [] for name in ENTRIES}
    for turn in range(1 if quick else 3):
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
            "Idle requests a minute",
            "Latency after idle, p50 ms",
        ]
    )
    for name, figures in busy.items():
        requests, latency = idle[ENTRIES[name].idles_as or name]
        table.add(name, *map(number, [*figures, requests, 1000 * latency]))
        if name != CALLERS:
            table.bars[name.replace("`", "")] = figures.drain

    loop, packed, single = busy[LOOP], busy[ASYNC], busy[SINGLE]
    framework = max(busy[CELERY].drain, busy[DRAMATIQ].drain)
    ratios = Results()
    ratios.note("Packed drain, over the loop's", packed.drain / loop.drain, "{}x")
    ratios.note("Packed, requests an item", packed.requests)
    ratios.note("Packed drain, `def` over `async def`", busy[DEF].drain / packed.drain, "{}x")
    ratios.note("`publish_many`, over the loop's publish", packed.publish / loop.publish, "{}x")
    ratios.note("Unpacked drain, over the loop's", single.drain / loop.drain, "{}x")
    ratios.note("Unpacked drain, over the better framework's", single.drain / framework, "{}x")
    ratios.note("Unpacked, requests an item", single.requests)
    callers = busy[CALLERS].publish / loop.publish
    ratios.note("64 callers of `publish`, over the loop's publish", callers, "{}x")
    on_wakeq = busy[CELERY_ON_WAKEQ].drain / busy[CELERY].drain
    ratios.note("Celery's drain on wakeq's transport, over kombu's", on_wakeq, "{}x")
    return [table, ratios]
