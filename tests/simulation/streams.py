"""Runs steady streams of single items on virtual time, and meters what they cost."""

import asyncio
import math
import random
import statistics
from collections import Counter
from typing import NamedTuple

from listener import Listener
from pubsub import AsyncPublisher, NotAnnounced, Queue
from tests.cli.command import wakeq_json
from tests.support.virtual import World, now, virtual
from triggers import MemoryBus
from triggers.errors import Throttled
from triggers.events import MAX_COVER
from triggers.servicebus import Timing
from triggers.servicebus.settings import FEW_SUBSCRIPTIONS

STANDARD_CREDITS = 1000
_DAY = 86_400
_LATENCY = 0.01
_MANAGEMENT_CALL = 10
_CALLS_TO_SUBSCRIBE = 4  # The subscription, its rule, the default rule, and a look for dead ones.
_PUBLISHERS_START_WITHIN = 10


class Load(NamedTuple):
    rate: float
    """Items a second, from all publishers together."""
    listeners: int = 1
    shards: int = 1
    publishers: int = 1
    arrivals: str = "even"
    """Or "random", for a Poisson process."""
    queues: int = 1
    """Each publisher keeps to one."""
    serves_all: bool = True
    """Otherwise each listener keeps to one too."""
    may_manage: bool = True
    """Whether publishers have the right to count the topic's subscriptions."""

    @property
    def polling(self):
        """The requests a second of listeners that poll one queue each second."""
        return self.listeners * (self.queues if self.serves_all else 1) + 3 * self.rate


def estimated_requests(load):
    """What `wakeq cost` expects in a second, for a load on one queue."""
    options = {"listeners": load.listeners, "shards": load.shards, "publishers": load.publishers}
    options |= {"items": round(load.rate * _DAY), "idle-hours": 0}
    answer = wakeq_json("cost", *(f"--{name}={value}" for name, value in options.items()))
    return answer["estimates"][-1]["busy_requests_per_day"] / _DAY


class Measured(NamedTuple):
    items: float
    requests: float
    triggers: float
    credits: float
    """Like those before it, in a second."""
    p95: float
    """Seconds from the call of `publish` to the handler."""
    not_announced: int
    """From the very start, unlike the others."""


FLEET = Load(rate=100, listeners=20, publishers=100, queues=20)


class MeteredBus(MemoryBus):
    """A Standard namespace: once a second's credits are spent, it throttles until the next."""

    def __init__(self, may_manage):
        super().__init__()
        self._may_manage, self._spent = may_manage, Counter()
        self._last_heard = {}
        self.credits = self.triggers = 0

    def _spend(self, credits):
        if self._spent[math.floor(now())] + credits > STANDARD_CREDITS:
            return False
        self._spent[math.floor(now())] += credits
        self.credits += credits
        return True

    async def send(self, subject, body):
        await asyncio.sleep(_LATENCY)
        subscribers = self._subscribers.values()
        receivers = [one.receiver for one in subscribers if subject in one.subjects]
        if not self._spend(1 + len(subscribers) + len(receivers)):
            raise Throttled("the namespace has no credits left")
        self.triggers += 1
        self._last_heard.update(dict.fromkeys(receivers, now()))
        await super().send(subject, body)

    async def is_costly(self):
        await asyncio.sleep(_LATENCY)
        is_throttled = not self._spend(_MANAGEMENT_CALL)
        return self._may_manage and (is_throttled or len(self._subscribers) > FEW_SUBSCRIPTIONS)

    async def subscribe(self, subjects, receiver):
        while not self._spend(_CALLS_TO_SUBSCRIBE * _MANAGEMENT_CALL):
            await asyncio.sleep(1)
        await asyncio.gather(super().subscribe(subjects, receiver), self._check_link(receiver))

    async def _check_link(self, receiver):
        while True:
            self._last_heard[receiver] = now()
            while (wait := self._last_heard[receiver] + Timing().quiet - now()) > 1e-6:
                await asyncio.sleep(wait)
            self._spend(1)


def measure(load, seconds, settle=40):
    """What `seconds` of the load cost, after it has run for `settle`."""
    results = []

    @virtual
    async def run():
        results.append(await _measure(load, seconds, settle))

    run()
    return results[0]


async def _measure(load, seconds, settle):
    rng, latencies, errors = random.Random(0), [], []
    queues = [Queue(f"stream-{n}", float, shards=load.shards) for n in range(load.queues)]

    async def delayed(operation, args, call):
        # Listeners that race for an item do not arrive in the same order every time.
        await asyncio.sleep(there := rng.uniform(0.4, 0.6) * _LATENCY)
        answer = await call()
        await asyncio.sleep(_LATENCY - there)
        return answer

    async def handle(published_at):
        latencies.append(now() - published_at)

    async def publish(publisher, queue):
        try:
            await publisher.publish(queue, now())
        except NotAnnounced as error:
            errors.append(error)

    async def stream(queue, calls):
        publisher = await world.enter_async_context(AsyncPublisher(**world.settings))
        gap = load.publishers / load.rate
        await asyncio.sleep(rng.uniform(0, max(gap, _PUBLISHERS_START_WITHIN)))
        while now() < ends_at:
            calls.create_task(publish(publisher, queue))
            pause = gap if load.arrivals == "even" else rng.expovariate(1 / gap)
            await asyncio.sleep(min(pause, ends_at + 0.001 - now()))

    async with World() as world:
        world.settings["bus"] = bus = MeteredBus(load.may_manage)
        world.tap = delayed
        apps = [Listener(**world.settings) for _ in range(load.listeners)]
        for n, app in enumerate(apps):
            for queue in queues if load.serves_all else [queues[n % load.queues]]:
                app.on(queue)(handle)
            world.serve(app)
        await asyncio.sleep(2 * MAX_COVER)
        ends_at = now() + settle + seconds
        async with asyncio.TaskGroup() as tasks:
            for n in range(load.publishers):
                tasks.create_task(stream(queues[n % load.queues], tasks))
            await asyncio.sleep(settle)
            latencies.clear()
            world.requests.clear()
            bus.credits = bus.triggers = 0
            await asyncio.sleep(seconds)
            totals = len(latencies), len(world.requests), bus.triggers, bus.credits
        p95 = statistics.quantiles(latencies, n=20, method="inclusive")[-1]
        return Measured(*(total / seconds for total in totals), p95, len(errors))
