"""A rate and a concurrency limit, shared by four processes."""

import bisect
import itertools
from multiprocessing.sharedctypes import RawArray

from benchmarks.report import Results
from benchmarks.rig import Site, go, local_azure
from pubsub.limits import Limit

PROCESSES, RATE, PERMITS = 4, 100, 5
HANDLER_SECONDS = 0.1
"""Under the concurrency limit. Under the rate, a handler returns at once."""


def drain(azure, limit, count, takes):
    """Gives each item's start and end, and the requests for records for each item."""
    with Site(azure) as site:
        case, starts = site.case(count), RawArray("d", count)
        publisher = site.start("wakeq.publisher", case)
        for first in range(0, count, 25):  # Many packs, so that every process has a backlog.
            publisher.call("send", range(first, first + 25))
        options = {"limit": limit, "starts": starts, "takes": takes}
        workers = site.start_many(PROCESSES, "limits.worker", case, **options)
        go(workers)
        case.ledger.wait(range(count))
        requests = sum(worker.call("record_requests") for worker in workers)
        return list(starts), list(case.ledger.times), requests / count


def steady(starts):
    """Starts a second, without the first and last tenth, when processes join and run dry."""
    middle = sorted(starts)[len(starts) // 10 : -len(starts) // 10]
    return (len(middle) - 1) / (middle[-1] - middle[0])


def measure_rate(results, place, azure, seconds):
    starts, _, requests = drain(azure, Limit(rate=RATE), RATE * seconds, 0)
    starts.sort()
    most = max(bisect.bisect_left(starts, at + 1) - n for n, at in enumerate(starts))
    case = f"{place}, `rate={RATE}`"
    results.note(f"{case}: most starts in any second", most)
    results.note(f"{case}: starts a second", steady(starts))
    results.note(f"{case}: record requests an item", requests)


def measure_concurrency(results, place, azure, seconds):
    ideal = PERMITS / HANDLER_SECONDS
    limit, count = Limit(concurrency=PERMITS), round(ideal * seconds)
    starts, ends, requests = drain(azure, limit, count, HANDLER_SECONDS)
    changes = sorted([(at, 1) for at in starts] + [(at, -1) for at in ends])
    most = max(itertools.accumulate(change for _, change in changes))
    case = f"{place}, `concurrency={PERMITS}`"
    results.note(f"{case}: most calls at once", most)
    results.note(f"{case}: permits in use", 100 * steady(starts) / ideal, "{}%")
    results.note(f"{case}: record requests an item", requests)


def run(quick):
    seconds, results = 6 if quick else 30, Results()
    with local_azure() as azure:
        for place, where in [("Embedded", None), ("Azurite", azure)]:
            measure_rate(results, place, where, seconds)
            measure_concurrency(results, place, where, seconds)
    return [results]
