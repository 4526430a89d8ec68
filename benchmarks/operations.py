"""Every public operation, through each interface and store, on small and large loads."""

import asyncio
import contextlib
import inspect
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median
from unittest.mock import patch

from benchmarks.items import items
from benchmarks.report import Results, Table, number
from benchmarks.rig import Site, local_azure
from pubsub import Admin, AsyncAdmin, AsyncPublisher, Publisher, Queue

LOADS = {
    "1 of 100 B": (1, 100),
    "1,000 of 100 B": (1000, 100),
    "1,000,000 of 100 B": (1_000_000, 100),
    "1,000 of 10 KB": (1000, 10_000),
    "1 of 10 MB": (1, 10_000_000),
}
QUICK_LOADS = {"1 of 100 B": (1, 100), "100 of 100 B": (100, 100), "1 of 1 MB": (1, 1_000_000)}


def command(*arguments, env=None):
    """Run `wakeq`, and give what it printed."""
    line = [sys.executable, "-m", "wakeq", *arguments]
    done = subprocess.run(line, env=os.environ | (env or {}), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"wakeq {arguments[0]} failed: {done.stderr}")
    return done.stdout


def check(what, got, wanted):
    if got != wanted:
        raise RuntimeError(f"{what} gave {got!r}, not {wanted!r}")


class Tour:
    """Takes one load through every operation. What one operation stores, another removes."""

    def __init__(self, site, clients, count, size):
        self._site, self._clients, self._count, self._size = site, clients, count, size
        self.seconds = defaultdict(list)

    async def take(self):
        huge = self._count > 1000
        for interface, kind in [("blocking", "def"), ("async", "async def")]:
            case = await self._publish_many(interface)
            await self._look(interface, case)
            self._drain(kind, case)
        self._drain("on_batch", await self._publish_file())
        if huge and self._site.proxy:
            return  # Azurite would take minutes over the rest.
        self._drain("observer", await self._publish_many("blocking"))
        case = await self._publish_many("async")
        self._drain("output=", case)
        await self._purge("blocking", Queue(f"{case.name}-out"))
        if not huge:
            await self._purge("async", (await self._publish_many("async")).queue)
        if self._count == 1 or not (huge or self._site.proxy):
            await self._revive(["blocking", "async"])
        elif not huge and self._size == 100:
            await self._revive(["blocking"])  # Each dead letter is a message, so this is slow.
        if self._count == 1:
            for interface in self._clients:
                await self._publish_singly(interface)

    async def _time(self, name, call, *arguments, runs=1):
        for _ in range(runs):
            began = time.monotonic()
            result = call(*arguments)
            result = await result if inspect.isawaitable(result) else result
            self.seconds[name].append(time.monotonic() - began)
        return result

    async def _new_case(self):
        """Its queue exists and is empty, as on any day but the first."""
        case, (publisher, admin) = (
            self._site.case(self._count, size=self._size),
            self._clients["async"],
        )
        await publisher.publish_many(case.queue, items(range(1)))
        await admin.purge(case.queue)
        return case

    def _items(self):
        return items(range(self._count), self._size)

    async def _publish_many(self, interface):
        case, publisher = await self._new_case(), self._clients[interface][0]
        name = f"`publish_many`, {interface}"
        stored = await self._time(name, publisher.publish_many, case.queue, self._items())
        check(name, stored, self._count)
        return case

    async def _publish_singly(self, interface):
        case, publisher = await self._new_case(), self._clients[interface][0]
        name = f"`publish`, {interface}"
        await self._time(name, publisher.publish, case.queue, next(self._items()), runs=3)
        check(name, self._site.admin.purge(case.queue), 3)

    async def _publish_file(self):
        case = await self._new_case()
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            file.writelines(f"{item.model_dump_json()}\n" for item in self._items())
            file.flush()
            await self._time("`wakeq publish`", self._command, "publish", case.name, file.name)
        shown = await self._time("`wakeq peek`", self._command, "peek", case.name)
        check("wakeq peek", bool(shown), True)
        return case

    def _command(self, *arguments):
        return command(*arguments, env=self._site.env)

    async def _look(self, interface, case):
        admin = self._clients[interface][1]
        depth = await self._time(f"`depth`, {interface}", admin.depth, case.queue, runs=3)
        check("depth", depth.messages > 0, True)
        seen = await self._time(f"`peek`, {interface}", admin.peek, case.queue, runs=3)
        check("peek", len(seen), min(32, self._count))

    def _drain(self, kind, case):
        seconds = self._site.drain("wakeq.worker", case, kind=kind)
        self.seconds[f"Drain, `{kind}`"].append(seconds)

    async def _purge(self, interface, queue):
        purged = await self._time(f"`purge`, {interface}", self._clients[interface][1].purge, queue)
        check("purge", (purged > 0, self._site.admin.depth(queue).messages), (True, 0))

    async def _revive(self, interfaces):
        case = await self._publish_many("blocking")
        for interface in interfaces:
            admin = self._clients[interface][1]
            self._site.drain("wakeq.worker", case.again(), kind="reject")
            letters = await self._time(
                f"`dead_letters`, {interface}", admin.dead_letters, case.queue
            )
            check("dead_letters", len(letters), self._count)
            revived = await self._time(f"`redrive`, {interface}", admin.redrive, case.queue)
            check("redrive", revived, self._count)
        self._site.drain("wakeq.worker", case)


async def tour(azure, count, size):
    """Each operation's median seconds."""
    async with contextlib.AsyncExitStack() as stack:
        site = stack.enter_context(Site(azure))
        stack.enter_context(patch.dict(os.environ, site.env))
        clients = {
            "blocking": [stack.enter_context(kind()) for kind in (Publisher, Admin)],
            "async": [await stack.enter_async_context(k()) for k in (AsyncPublisher, AsyncAdmin)],
        }
        next(items(range(1), size))
        journey = Tour(site, clients, count, size)
        await journey.take()
        return {name: median(seconds) for name, seconds in journey.seconds.items()}


def help_seconds():
    began = time.monotonic()
    command("--help")
    return time.monotonic() - began


def run(quick):
    loads = QUICK_LOADS if quick else LOADS
    with local_azure() as azure:
        tours = [[asyncio.run(tour(on, *load)) for on in (None, azure)] for load in loads.values()]

    def cell(name, stores):
        figures = [number(1000 * times[name]) if name in times else "-" for times in stores]
        return " / ".join(figures) if name in stores[0] else ""

    table = Table(["Milliseconds, embedded / Azurite", *loads])
    for name in sorted(tours[0][0], key=lambda name: name.strip("`").lower()):
        table.add(name, *(cell(name, stores) for stores in tours))
    results = Results()
    results.note("`wakeq --help`", median(help_seconds() for _ in range(5)), "{} s")
    return [table, results]
