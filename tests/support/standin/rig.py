"""Buses and subscribers on a topic of their own, for tests of the Service Bus bus."""

import asyncio
import uuid

from tests.support.waiting import until
from triggers._runtime.backoff import Backoff
from triggers.servicebus import ServiceBusAddress, Timing

TIMEOUT = 20
QUICK = {"reconnect": Backoff(0.01, 0.05)}


class QueuedReceiver:
    """A subscription, and what it gets: "up", "down" and bodies."""

    def __init__(self, bus, subjects):
        self._received = asyncio.Queue()
        self.reasons = []
        self.task = asyncio.create_task(bus.subscribe(subjects, self))

    def on_message(self, body):
        self._received.put_nowait(body)

    def on_link_up(self):
        self._received.put_nowait("up")

    def on_link_down(self, reason):
        self.reasons.append(reason)
        self._received.put_nowait("down")

    async def next(self):
        async with asyncio.timeout(TIMEOUT):
            return await self._received.get()

    async def skip_to(self, wanted):
        """Returns what came first."""
        skipped = []
        async with asyncio.timeout(TIMEOUT):
            while (received := await self._received.get()) != wanted:
                skipped.append(received)
        return skipped

    async def end(self):
        self.task.cancel()
        await asyncio.wait([self.task], timeout=TIMEOUT)


class Rig:
    def __init__(self, standin):
        self.standin = standin
        self.topic = f"t{uuid.uuid4().hex[:16]}"
        self._buses, self._receivers = [], []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        await asyncio.gather(*(receiver.end() for receiver in self._receivers))
        await asyncio.gather(*(bus.close() for bus in self._buses))

    def address(self, endpoint=None, *, timing=(), **options):
        endpoint = endpoint or self.standin.connection_string
        timing = Timing(**QUICK | dict(timing))
        return ServiceBusAddress(endpoint, self.topic, timing=timing, **options)

    def bus(self, endpoint=None, **options):
        self._buses.append(self.address(endpoint, **options).connect())
        return self._buses[-1]

    def subscribe(self, bus, subjects=("a",)):
        self._receivers.append(QueuedReceiver(bus, subjects))
        return self._receivers[-1]

    async def listen(self, bus, subjects=("a",)):
        receiver = self.subscribe(bus, subjects)
        await receiver.skip_to("up")
        return receiver

    def stats(self):
        return self.standin.stats(self.topic)

    async def until(self, holds):
        """Wait for a condition on the stand-in's stats."""
        await until(lambda: holds(self.stats()), TIMEOUT)
