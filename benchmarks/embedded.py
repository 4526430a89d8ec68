"""The embedded store beside other local queues, with one item a message and each publish synced."""

import contextlib
import time
from collections import defaultdict
from statistics import median

from benchmarks.contenders import FAST_POLL
from benchmarks.redis_server import running_redis
from benchmarks.report import Results, Table, number
from benchmarks.rig import Site, go, send, sleep_until, wait_asleep, warm_up
from tests.support.postgres import Postgres

WAKEQ, HUEY, PGQUEUER = "wakeq, embedded", "Huey on SQLite", "PgQueuer on PostgreSQL"
DRAMATIQ, BARE = "Dramatiq on Redis", "Bare `sqlite3`"
MODULES = {
    WAKEQ: "wakeq",
    HUEY: "huey",
    PGQUEUER: "pgqueuer",
    DRAMATIQ: "dramatiq_redis",
    BARE: "sqlite",
}

BLOCKING, ASYNC = "Blocking `publish`, calls/s", "Async `publish`, calls/s"
DEF, ASYNC_DEF = "Drain by `def`, items/s", "Drain by `async def`, items/s"
TWO = "Drain by two processes, items/s"
BLOCKING_WAKE_UP, ASYNC_WAKE_UP = "Wake-up, blocking, p50 ms", "Wake-up, async, p50 ms"

GAP = 0.8
"""Between one contender's lone items. It is long enough that each needs a trigger of its own."""


@contextlib.contextmanager
def _servers():
    """Gives a function that makes a site with an empty PostgreSQL database, and with Redis."""
    with Postgres(durable=True) as postgres, running_redis() as redis_url:

        def new_site():
            site = Site()
            url = postgres.new_database().replace("+psycopg", "")
            site.env |= {"POSTGRES_URL": url, "REDIS_URL": redis_url}
            return site

        yield new_site


def _check_stored(case, publisher):
    if publisher.call("waiting") != case.count:
        raise RuntimeError("the queue does not hold one message for each item")


def _wait_until_empty(case, publisher):
    """Check that each item was handled and the queue is empty. Gives when that was seen."""
    case.ledger.wait(range(case.count))
    deadline = time.monotonic() + 60
    while publisher.call("waiting"):
        if time.monotonic() > deadline:
            raise RuntimeError("every item was handled, but the queue does not empty")
        time.sleep(0.002)
    return time.monotonic()


def publish_rate(site, module, count, **options):
    case = site.case(count)
    publisher = site.start(f"{module}.publisher", case, **options)
    rest = warm_up(publisher, case)
    began, ended = send(publisher, rest)
    _check_stored(case, publisher)
    return len(rest) / (ended - began)


def drain_rate(site, module, count, *, filling=None, processes=1, **options):
    case = site.case(count)
    publisher = site.start(f"{module}.publisher", case, **(filling or {}))
    send(publisher, range(count))
    _check_stored(case, publisher)
    began = go(site.start_many(processes, f"{module}.worker", case, **options))
    return count / (_wait_until_empty(case, publisher) - began)


_UNPACKED, _IN_BULK = {"filling": {"pack": False}}, {"filling": {"calls": "bulk"}}

# Each peer has the quickest settings that were found for it.
RATES = {
    (WAKEQ, BLOCKING): (publish_rate, 3000, {"blocking": True}),
    (HUEY, BLOCKING): (publish_rate, 3000, {}),
    (PGQUEUER, BLOCKING): (publish_rate, 2000, {"calls": "blocking"}),
    (DRAMATIQ, BLOCKING): (publish_rate, 2000, {}),
    (BARE, BLOCKING): (publish_rate, 3000, {}),
    (WAKEQ, ASYNC): (publish_rate, 3000, {"callers": 1}),
    (PGQUEUER, ASYNC): (publish_rate, 2000, {}),
    (WAKEQ, ASYNC_DEF): (drain_rate, 20_000, _UNPACKED),
    (PGQUEUER, ASYNC_DEF): (drain_rate, 20_000, _IN_BULK | {"pooled": True}),
    (WAKEQ, DEF): (drain_rate, 20_000, _UNPACKED | {"kind": "def"}),
    (HUEY, DEF): (drain_rate, 5000, {}),
    (DRAMATIQ, DEF): (drain_rate, 4000, {}),
    (BARE, DEF): (drain_rate, 50_000, _IN_BULK),
    (WAKEQ, TWO): (drain_rate, 20_000, _UNPACKED | {"processes": 2}),
    (HUEY, TWO): (drain_rate, 5000, {"processes": 2}),
    (PGQUEUER, TWO): (drain_rate, 20_000, _IN_BULK | {"pooled": True, "processes": 2}),
    (DRAMATIQ, TWO): (drain_rate, 4000, {"processes": 2}),
}

WAKE_UPS = {
    (WAKEQ, BLOCKING_WAKE_UP): {"blocking": True},
    (HUEY, BLOCKING_WAKE_UP): {},
    (PGQUEUER, BLOCKING_WAKE_UP): {"calls": "blocking"},
    (WAKEQ, ASYNC_WAKE_UP): {"callers": 1},
    (DRAMATIQ, BLOCKING_WAKE_UP): {},
    (PGQUEUER, ASYNC_WAKE_UP): {},
}


def rates(new_site, quick):
    runs = defaultdict(list)
    for _ in range(1 if quick else 3):
        for (name, column), (measure, count, options) in RATES.items():
            with new_site() as site:
                rate = measure(site, MODULES[name], count // 10 if quick else count, **options)
            runs[name, column].append(rate)
    return {cell: median(figures) for cell, figures in runs.items()}


def wake_ups(new_site, samples):
    """Median milliseconds from `publish` to an idle worker's handler. They take turns."""
    with contextlib.ExitStack() as stack:
        pairs, sent, listeners = {}, defaultdict(list), []
        for cell, publishing in WAKE_UPS.items():
            name = cell[0]
            site = stack.enter_context(new_site())
            case, module = site.case(samples + 1), MODULES[name]
            working = {"max_idle": 0.05} if name == WAKEQ else {}
            publisher = site.start(f"{module}.publisher", case, **publishing)
            send(publisher, range(samples, samples + 1))  # This opens the connections.
            worker = site.start(f"{module}.worker", case, **working)
            go([worker])
            pairs[cell] = case, publisher
            if name == WAKEQ:
                listeners.append(worker)
        for n in range(samples):
            wait_asleep(listeners)
            # The samples meet a poll at every phase.
            began = time.monotonic() + FAST_POLL * n / samples
            for turn, (cell, (_, publisher)) in enumerate(pairs.items(), start=1):
                sleep_until(began + turn * GAP / len(pairs))
                sent[cell].append(send(publisher, range(n, n + 1))[0])
            time.sleep(GAP / len(pairs))
        figures = {}
        for cell, (case, publisher) in pairs.items():
            _wait_until_empty(case, publisher)
            waits = [case.ledger.times[n] - at for n, at in enumerate(sent[cell])]
            figures[cell] = 1000 * median(waits)
        return figures


def run(quick):
    with _servers() as new_site:
        figures = rates(new_site, quick) | wake_ups(new_site, 3 if quick else 31)

    columns = [BLOCKING, ASYNC, DEF, ASYNC_DEF, TWO, BLOCKING_WAKE_UP, ASYNC_WAKE_UP]
    table = Table(["Contender", *columns])
    for name in MODULES:
        cells = [(name, column) for column in columns]
        table.add(name, *(number(figures[cell]) if cell in figures else "" for cell in cells))
    ratios = Results()
    for title, column, other in [
        ("Blocking `publish`, over Huey's", BLOCKING, (HUEY, BLOCKING)),
        ("Blocking `publish`, over bare `sqlite3`'s", BLOCKING, (BARE, BLOCKING)),
        ("Async `publish`, over PgQueuer's", ASYNC, (PGQUEUER, ASYNC)),
        ("Drain by `async def`, over PgQueuer's", ASYNC_DEF, (PGQUEUER, ASYNC_DEF)),
        ("Drain by `async def`, over bare `sqlite3`'s", ASYNC_DEF, (BARE, DEF)),
        ("Drain by `def`, over that by `async def`", DEF, (WAKEQ, ASYNC_DEF)),
        ("Drain by two processes, over PgQueuer's", TWO, (PGQUEUER, TWO)),
        ("Time to wake, blocking, over PgQueuer's", BLOCKING_WAKE_UP, (PGQUEUER, BLOCKING_WAKE_UP)),
        ("Time to wake, async, over PgQueuer's", ASYNC_WAKE_UP, (PGQUEUER, ASYNC_WAKE_UP)),
    ]:
        ratios.note(title, figures[WAKEQ, column] / figures[other], "{}x")
    return [table, ratios]
