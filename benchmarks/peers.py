"""wakeq beside Celery, Dramatiq and a hand-written loop: throughput, requests, and idling."""

import contextlib
import time
from statistics import median
from typing import NamedTuple

from benchmarks.report import Results, Table, number
from benchmarks.rig import Site, go, local_azure, send, sleep_until, wait_asleep

ASYNC, DEF = "wakeq, packed, `async def`", "wakeq, packed, `def`"
SINGLE, CALLERS = "wakeq, one item a message", "wakeq, 64 callers of `publish`"
LOOP, CELERY, DRAMATIQ = "Hand-written SDK loop", "Celery", "Dramatiq"

_BILLED = ("put", "lease", "update", "delete", "count", "peek")


class Entry(NamedTuple):
    module: str
    count: int
    """Enough for some hundreds of messages: Azurite slows down with depth."""
    runs: int = 3
    processes: int = 1
    publishing: dict = {}  # noqa: RUF012
    working: dict = {}  # noqa: RUF012


ENTRIES = {
    ASYNC: Entry("wakeq", 200_000),
    DEF: Entry("wakeq", 200_000, working={"kind": "def"}),
    CALLERS: Entry("wakeq", 10_000, publishing={"callers": 64}),
    SINGLE: Entry("wakeq", 500, publishing={"pack": False}),
    LOOP: Entry("sdk", 500),
    CELERY: Entry("celery", 500, runs=1, processes=4),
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


def idling(azure, window, samples):
    """Each module's requests a minute while idle, and its median seconds to handle an item then.

    They idle side by side, each behind its own proxy, and take turns to be sent an item.
    """
    with contextlib.ExitStack() as stack:
        sites, cases, workers, publishers = {}, {}, {}, {}
        for module in ("wakeq", "sdk", "celery", "dramatiq"):
            site = sites[module] = stack.enter_context(Site(azure))
            case = cases[module] = site.case(samples + 1)
            options = {"max_idle": 1} if module == "wakeq" else {"tuned": False}
            publishers[module] = site.start(f"{module}.publisher", case)
            send(publishers[module], range(samples, samples + 1))
            workers[module] = site.start(f"{module}.worker", case, **options)
            go([workers[module]])
        wait_asleep([workers["wakeq"]])
        before = {module: site.proxy.requests() for module, site in sites.items()}
        time.sleep(window)
        idle = {m: (site.proxy.requests() - before[m]) * 60 / window for m, site in sites.items()}

        sent = {module: [] for module in sites}
        for n in range(samples):
            wait_asleep([workers["wakeq"]])
            began = time.monotonic()
            for turn, module in enumerate(sites):
                sleep_until(began + turn / 2)
                sent[module].append(send(publishers[module], range(n, n + 1))[0])
            # A gap a little over whole seconds meets a one-second poll at every phase.
            sleep_until(began + 3 + 1 / samples)
        figures = {}
        for module, case in cases.items():
            sites[module].finish(case, [workers[module]])
            waits = [case.ledger.times[n] - at for n, at in enumerate(sent[module])]
            figures[module] = idle[module], median(waits)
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
        requests, latency = idle[ENTRIES[name].module]
        table.add(name, *map(number, [*figures, requests, 1000 * latency]))
        if name != CALLERS:
            table.bars[name.replace("`", "")] = figures.drain

    loop, packed, single = busy[LOOP], busy[ASYNC], busy[SINGLE]
    framework = max(busy[CELERY].drain, busy[DRAMATIQ].drain)
    ratios = Results()
    ratios.at_least("Packed drain, over the loop's", packed.drain / loop.drain, 200, "{}x")
    ratios.at_most("Packed, requests an item", packed.requests, 0.01)
    ratios.at_least(
        "Packed drain, `def` over `async def`", busy[DEF].drain / packed.drain, 0.5, "{}x"
    )
    ratios.at_least(
        "`publish_many`, over the loop's publish", packed.publish / loop.publish, 100, "{}x"
    )
    ratios.at_least("Unpacked drain, over the loop's", single.drain / loop.drain, 1.2, "{}x")
    ratios.at_least(
        "Unpacked drain, over the better framework's", single.drain / framework, 2, "{}x"
    )
    ratios.at_most("Unpacked, requests an item", single.requests, 2.15)
    callers = busy[CALLERS].publish / loop.publish
    ratios.at_least("64 callers of `publish`, over the loop's publish", callers, 4, "{}x")
    return [table, ratios]
