"""Queues with a key: fairness, throughput, requests, latency and memory."""

import time
from dataclasses import dataclass
from statistics import median

from benchmarks.items import Item
from benchmarks.report import Results
from benchmarks.rig import Case, Site, go, local_azure, send, wait_asleep
from pubsub import Queue

GAP = 0.6
"""Between lone items. It is long enough that each needs a trigger of its own."""


@dataclass(frozen=True)
class KeyedCase(Case):
    keys: int = 1
    """Items take these in turns. Only the last item has a key of its own."""

    @property
    def queue(self):
        keys, last = self.keys, self.count - 1
        return Queue(self.name, Item, key=lambda item: f"k{item.n % keys if item.n < last else -1}")


def keyed(site, count, keys):
    return KeyedCase(**vars(site.case(count)), keys=keys)


def wait_behind_backlog(count):
    """Seconds until another key's item starts, while one key is being worked through."""
    with Site() as site:
        case = keyed(site, count + 1, keys=1)
        publisher = site.start("wakeq.publisher", case)
        send(publisher, range(count))
        go([site.start("wakeq.worker", case, kind="slow", concurrency=1)])
        case.ledger.wait(range(1))
        time.sleep(0.1)  # The next turn has just begun, which is the worst case.
        began, _ = send(publisher, range(count, count + 1))
        # The slow handler records an item a second after it starts.
        return case.ledger.wait(range(count, count + 1)) - 1 - began


def load(site, count, keys):
    """The seconds to publish and to drain, and the larger process's peak memory."""
    case = keyed(site, count, keys)
    publisher = site.start("wakeq.publisher", case)
    began, ended = send(publisher, range(count))
    worker = site.start("wakeq.worker", case)
    started = go([worker])
    drained = site.finish(case, [worker]) - started
    return ended - began, drained, max(one.call("peak_mb") for one in (publisher, worker))


def wake_ups(site, count):
    """The median milliseconds from publish to handler: with no key, and with one."""
    pairs = []
    for case in site.case(count + 1), keyed(site, count + 1, keys=count):
        publisher = site.start("wakeq.publisher", case, callers=1)
        listener = site.start("wakeq.worker", case, max_idle=0.05)
        send(publisher, range(count, count + 1))  # This opens the connections.
        go([listener])
        pairs.append((case, publisher, listener, []))
    for n in range(count):
        for case, publisher, listener, waits in pairs:
            wait_asleep([listener])
            time.sleep(GAP / 2)
            began, _ = send(publisher, range(n, n + 1))
            waits.append(1000 * (case.ledger.wait(range(n, n + 1)) - began))
    return [median(waits) for *_, waits in pairs]


def embedded(results, quick):
    count, keys = (5000, 50) if quick else (100_000, 1000)
    waited = wait_behind_backlog(count // 2)
    results.note(f"Another key's item, behind {count // 2:,} of one key", waited, "{} s")
    with Site() as site:
        publishing, draining, _ = load(site, count, keys)
    name = f"Embedded, {count:,} items over {keys:,} keys"
    results.note(f"{name}: publish", count / publishing, "{} items/s")
    results.note(f"{name}: drain", count / draining, "{} items/s")
    with Site() as site:
        publishing, draining, peak = load(site, count, count)
    name = f"Embedded, {count:,} keys with one item each"
    results.note(f"{name}: publish", count / publishing, "{} items/s")
    results.note(f"{name}: drain", count / draining, "{} items/s")
    results.note(f"{name}: peak memory", peak, "{} MB")
    with Site() as site:
        latency(results, "Embedded", site, quick)


def on_azurite(results, quick):
    count, keys = (2000, 20) if quick else (100_000, 1000)
    with local_azure() as azure:
        with Site(azure) as site:
            publishing, draining, _ = load(site, count, keys)
            name = f"Azurite, {count:,} items over {keys:,} keys"
            results.note(f"{name}: publish", count / publishing, "{} items/s")
            results.note(f"{name}: drain", count / draining, "{} items/s")
            results.note(f"{name}: requests an item", site.proxy.requests() / count)
        with Site(azure) as site:
            latency(results, "Azurite", site, quick)


def latency(results, where, site, quick):
    plain, with_key = wake_ups(site, 2 if quick else 9)
    results.note(f"{where}: a lone item with no key, publish to handler, p50", plain, "{} ms")
    results.note(f"{where}: the same with a key", with_key, "{} ms")
    results.note(f"{where}: the second over the first", with_key / plain, "{}x")


def run(quick):
    results = Results()
    embedded(results, quick)
    on_azurite(results, quick)
    return [results]
