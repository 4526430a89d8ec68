"""Packed drains as the load, the backlog and the number of keys grow."""

import asyncio
import itertools
import os
from pathlib import Path
from statistics import median

from benchmarks.items import ACCOUNTS
from benchmarks.report import Results
from benchmarks.rig import Site, go, local_azure, send
from pubsub.stores.embedded import FolderStorage

WAYS = {
    "async def": {},
    "no telemetry": {"without_telemetry": True},
    "def": {"kind": "def"},
    "async def, keyed": {"keyed": True},
    "def, keyed": {"kind": "def", "keyed": True},
}


def embedded_rates(count, runs):
    """The median drain rate of each of `WAYS`. They take turns, so that drift falls on all."""
    rates = {way: [] for way in WAYS}
    for _, (way, options) in itertools.product(range(runs), WAYS.items()):
        with Site() as site:
            case = site.case(count)
            site.fill("wakeq.publisher", case)
            rates[way].append(count / site.drain("wakeq.worker", case, **options))
    return {way: median(rates[way]) for way in WAYS}


def rate_at_depth(depth, count, written):
    """The rate of `count` packed items, with `depth` messages waiting behind them.

    Writing a large backlog anywhere slows what the machine does next, so every depth is timed
    after `written` messages in all; the rest go to another store.
    """
    with Site() as site:
        case = site.case(count + 1)
        publisher = site.start("wakeq.publisher", case)
        send(publisher, range(count))
        ballast = site.case(count + 1)
        send(site.start("wakeq.publisher", ballast), range(count, count + 1))
        folder = Path(site.env["WAKEQ_STORAGE"])
        text = asyncio.run(_first_text(folder, ballast.name))
        asyncio.run(_put_copies(folder, case.name, text, depth))
        asyncio.run(_put_copies(folder / "other", case.name, text, written - depth))
        listener = site.start("wakeq.worker", case)
        os.sync()  # Or the drain would share the disk with the backlog's writing.
        began = go([listener])
        seconds = case.ledger.wait(range(count)) - began
        listener.end()
        if site.admin.depth(case.queue).messages < depth / 2:
            raise RuntimeError("the backlog did not stay in place")
    return count / seconds


async def _first_text(folder, queue):
    store, _ = FolderStorage(folder).connect()
    [message] = await store.peek(queue, 1)
    await store.close()
    return message.text


async def _put_copies(folder, queue, text, copies):
    """Straight into the store, which is far quicker than publishing each."""
    store, _ = FolderStorage(folder).connect()
    await store.create(queue)
    for _ in range(copies // 1000):
        await asyncio.gather(*(store.put(queue, text) for _ in range(1000)))
    await store.close()


def whole_load(azure, count):
    """Seconds to publish and drain, and the peak megabytes of the publisher and the listener."""
    with Site(azure) as site:
        case = site.case(count)
        publisher = site.start("wakeq.publisher", case)
        send(publisher, range(1))
        listener = site.start("wakeq.worker", case)
        if azure:  # A deep queue would time Azurite, so there the listener keeps it shallow.
            go([listener])
        began, _ = send(publisher, range(1, count))
        go([listener])
        seconds = site.finish(case, [listener]) - began
        return seconds, publisher.call("peak_mb"), listener.call("peak_mb")


def run(quick):
    small, runs = (5000, 1) if quick else (100_000, 5)
    results, rates = Results(), embedded_rates(small, runs)
    results.note("Embedded, packed drain", rates["async def"], "{} items/s")
    for kind in ("async def", "def"):
        case = f"`serial_by` over {min(small, ACCOUNTS):,} keys, `{kind}`: of the unkeyed rate"
        results.note(case, 100 * rates[f"{kind}, keyed"] / rates[kind], "{}%")
    cost = 100 * (1 - rates["async def"] / rates["no telemetry"])
    results.note("Cost of telemetry that is switched off", cost, "{}%")

    depths = 10_000, 10 * small
    pairs = [[rate_at_depth(n, 4 * small, max(depths)) for n in depths] for _ in range(runs)]
    shallow, deep = map(median, zip(*pairs, strict=True))
    results.note("Embedded, at a depth of 10,000 messages", shallow, "{} items/s")
    case = f"At a depth of {10 * small:,}, over that"
    results.note(case, deep / shallow, "{}x")

    with local_azure() as azure:
        for store, where in (("Embedded", None), ("Azurite", azure)):
            short, *_ = whole_load(where, small)
            long, publisher, listener = whole_load(where, 10 * small)
            results.note(f"{store}, {small:,} items published and drained", short, "{} s")
            case = f"{store}, {10 * small:,} items"
            results.note(f"{case} published and drained", long, "{} s")
            results.note(f"{case}: the publisher's peak memory", publisher, "{} MB")
            results.note(f"{case}: the listener's peak memory", listener, "{} MB")
    return [results]
