"""What tracking a load costs, and the time from a handler's return to its result elsewhere."""

from statistics import median

from benchmarks.report import Results
from benchmarks.rig import Site, go, local_azure

_WARM_UP = 3


def run(quick):
    results = Results()
    measure_load(results, *((20_000, 1) if quick else (1_000_000, 3)))
    count = 3 if quick else 21
    with Site() as folder:
        wait, _ = _result_latency(folder, count)
    results.note("Embedded: a handler's return to result(), p50", 1000 * wait, "{} ms")
    with local_azure() as azure, Site(azure) as remote:
        wait, round_trip = _result_latency(remote, count)
    results.note("Azurite: a handler's return to result(), p50", 1000 * wait, "{} ms")
    results.note("Azurite: the same in storage round trips", wait / round_trip)
    return [results]


def _drain_both(count):
    with Site() as site:
        case = site.case(count)
        site.fill("wakeq.publisher", case)
        untracked = count / site.drain("wakeq.worker", case)
    with Site() as site:
        case = site.case(count)
        caller = site.start("jobs.caller", case)
        id = caller.call("load")
        worker = site.start("wakeq.worker", case)
        began = go([worker])
        tracked = count / (site.finish(case, [worker]) - began)
        status, status_requests = caller.call("status", id)
        if (status.state, status.done) != ("done", count):
            raise RuntimeError(f"the load's count is wrong: {status}")
        requests, peak = worker.call("state").requests, worker.call("peak_mb")
    return untracked, tracked, requests, peak, status_requests


def measure_load(results, count, rounds):
    runs = [_drain_both(count) for _ in range(rounds)]
    untracked, tracked, requests, peak, status_requests = map(median, zip(*runs, strict=True))
    results.note(f"Embedded: draining {count:,} plain items", untracked, "{} items/s")
    results.note("The same as one job", tracked, "{} items/s")
    results.note("The second over the first", 100 * tracked / untracked, "{}%")
    results.note("The listener's requests for each item", requests / count)
    results.note("The listener's peak memory", peak, "{} MB")
    results.note("Requests for status()", status_requests)


def _result_latency(site, count):
    """The median seconds that a result takes, and that one read of a row takes."""
    case = site.case(_WARM_UP + count)
    site.start("jobs.worker", case)
    caller = site.start("jobs.caller", case)
    waits = [caller.call("ask", n) - case.ledger.times[n] for n in range(case.count)]
    round_trips = [caller.call("round_trip", "0") for _ in range(count)]
    return median(waits[_WARM_UP:]), median(round_trips)
