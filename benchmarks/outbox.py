"""The time from a commit to the handler: through the outbox, and with a plain publish after it."""

import time
from statistics import median

from benchmarks.report import Results
from benchmarks.rig import Site, go, local_azure, sleep_until, wait_asleep
from tests.support.postgres import Postgres

GAP = 0.8
"""Between one program's commits. It is long enough that each item needs a trigger of its own."""


class Pair:
    """A program and a listener that have carried one item, so their connections are open."""

    def __init__(self, site, postgres, count, *, uses_outbox):
        self._site, self._case, self._times = site, site.case(count + 1), []
        url = postgres.new_database()
        self._shop = site.start("outbox.shop", self._case, url=url, uses_outbox=uses_outbox)
        self._shop.call("order", count)
        self.listener = site.start("wakeq.worker", self._case, max_idle=0.05)
        go([self.listener])

    def order(self):
        self._times.append(self._shop.call("order", len(self._times)))

    def finish(self):
        """The median milliseconds to the handler: from the transaction's start, and its commit."""
        self._site.finish(self._case, [self.listener])
        handled = self._case.ledger.times
        return [
            median(1000 * (handled[n] - at) for n, at in enumerate(times))
            for times in zip(*self._times, strict=True)
        ]


def run(quick):
    count, results = 3 if quick else 31, Results()
    with (
        Postgres(durable=True) as postgres,
        local_azure() as azure,
        Site(azure) as remote,
        Site() as folder,
    ):
        places = {
            name: [Pair(site, postgres, count, uses_outbox=uses) for uses in (False, True)]
            for name, site in [("Azurite", remote), ("Embedded", folder)]
        }
        pairs = [pair for both in places.values() for pair in both]
        wait_asleep([pair.listener for pair in pairs])
        began = time.monotonic()
        for turn, pair in enumerate(pairs * count):
            sleep_until(began + turn * GAP / len(pairs))
            pair.order()
        for name, both in places.items():
            (plain_whole, plain), (whole, outbox) = (pair.finish() for pair in both)
            results.note(f"{name}: plain publish, commit to handler, p50", plain, "{} ms")
            results.note(f"{name}: outbox, commit to handler, p50", outbox, "{} ms")
            results.note(f"{name}: the second over the first", outbox / plain, "{}x")
            extra = whole - outbox - (plain_whole - plain)
            results.note(f"{name}: added to the transaction itself, p50", extra, "{} ms")
    return [results]
