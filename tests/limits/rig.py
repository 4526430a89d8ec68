"""Listeners that share a limited queue, and a record of their calls."""

import asyncio
import bisect
from collections import Counter, defaultdict

from pubsub import Queue
from tests.support.virtual import now
from tests.support.waiting import until

HOOKS = Queue("hooks", str)


def partner(item):
    return item.rpartition(" ")[0]


def items(count, value="a", first=0):
    return [f"{value} {n}" for n in range(first, first + count)]


def most_within(times, period):
    times = sorted(times)
    return max(bisect.bisect_left(times, time + period) - n for n, time in enumerate(times))


class Calls:
    def __init__(self, takes=0):
        self.takes, self.ended = takes, 0
        self.starts, self.items = defaultdict(list), []
        self.running, self.peak, self.by_listener = Counter(), Counter(), Counter()

    def listeners(self, world, count, limit, queue=HOOKS, **options):
        apps = [world.listener() for _ in range(count)]
        for app in apps:
            app.on(queue, limit=limit, **options)(self.handler(app))
        return apps

    def handler(self, app):
        async def handle(item):
            value = partner(item)
            self.items.append(item)
            self.starts[value].append(now())
            self.by_listener[app] += 1
            self.running[value] += 1
            self.peak[value] = max(self.peak[value], self.running[value])
            try:
                await asyncio.sleep(self.takes)
            finally:
                self.running[value] -= 1
            self.ended += 1

        return handle

    async def wait(self, count, timeout=600):
        await until(lambda: self.ended >= count, timeout)


async def rows(world):
    return await world.records.scan("limits:hooks")


def limit_requests(world):
    return [request for request in world.requests if request[1:2] == ("limits:hooks",)]
