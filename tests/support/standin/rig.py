"""Buses and subscribers on a topic of their own, for tests of the Service Bus bus."""

import asyncio
import uuid

from tests.support.waiting import until
from triggers._runtime.backoff import Backoff
from triggers.servicebus import ServiceBusAddress, Timing

TIMEOUT = 20
QUICK = {"reconnect": Backoff(0.01, 0.05)}


class Ear:
    """A subscription, and what it hears: "up", "down" and bodies."""

    def __init__(self, bus, subjects):
        self._heard = asyncio.Queue()
        self.reasons = []
        self.task = asyncio.create_task(bus.subscribe(subjects, self))

    def on_message(self, body):
        self._heard.put_nowait(body)

    def on_link_up(self):
        self._heard.put_nowait("up")

    def on_link_down(self, reason):
        self.reasons.append(reason)
        self._heard.put_nowait("down")

    async def next(self):
        async with asyncio.timeout(TIMEOUT):
            return await self._heard.get()

    async def skip_to(self, wanted):
        """Returns what came first."""
        skipped = []
        async with asyncio.timeout(TIMEOUT):
            while (heard := await self._heard.get()) != wanted:
                skipped.append(heard)
        return skipped

    async def end(self):
        self.task.cancel()
        await asyncio.wait([self.task], timeout=TIMEOUT)


class Rig:
    def __init__(self, standin):
        self.standin = standin
        self.topic = f"t{uuid.uuid4().hex[:16]}"
        self._buses, self._ears = [], []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        await asyncio.gather(*(ear.end() for ear in self._ears))
        await asyncio.gather(*(bus.close() for bus in self._buses))

    def address(self, endpoint=None, *, timing=(), **options):
        endpoint = endpoint or self.standin.connection_string
        timing = Timing(**QUICK | dict(timing))
        return ServiceBusAddress(endpoint, self.topic, timing=timing, **options)

    def bus(self, endpoint=None, **options):
        self._buses.append(self.address(endpoint, **options).connect())
        return self._buses[-1]

    def ear(self, bus, subjects=("a",)):
        self._ears.append(Ear(bus, subjects))
        return self._ears[-1]

    async def listen(self, bus, subjects=("a",)):
        ear = self.ear(bus, subjects)
        await ear.skip_to("up")
        return ear

    def stats(self):
        return self.standin.stats(self.topic)

    async def until(self, holds):
        """Wait for a condition on the stand-in's stats."""
        await until(lambda: holds(self.stats()), TIMEOUT)
