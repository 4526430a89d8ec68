"""Receivers and observers that record what they get, and ways to wait for it."""

import asyncio
import contextlib
import time

from pydantic import BaseModel

from triggers import CloudQueueWorkDetectedTriggerEvent


class Deployed(BaseModel):
    version: int


class Scaled(BaseModel):
    replicas: int


def trigger(**fields):
    return CloudQueueWorkDetectedTriggerEvent(storage_account="acct", queue_name="jobs", **fields)


async def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.002)


class RecordingReceiver:
    """A bus's `Receiver`."""

    def __init__(self):
        self.bodies, self.ups, self.downs = [], 0, []

    def on_message(self, body):
        self.bodies.append(body)

    def on_link_up(self):
        self.ups += 1

    def on_link_down(self, reason):
        self.downs.append(reason)

    async def until_received(self, body):
        """Everything received, once `body` has been."""
        await until(lambda: body in self.bodies)
        return self.bodies


class RecordingObserver:
    """An `Observer`."""

    def __init__(self):
        self.events, self.errors, self.completions = [], [], 0

    def on_next(self, event):
        self.events.append(event)

    def on_error(self, error):
        self.errors.append(error)

    def on_completed(self):
        self.completions += 1


@contextlib.asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@contextlib.asynccontextmanager
async def connection(address):
    bus = address.connect()
    try:
        yield bus
    finally:
        await bus.close()


@contextlib.asynccontextmanager
async def listening(address, subjects=None):
    """A `RecordingReceiver` whose link is up, on a connection of its own."""
    receiver = RecordingReceiver()
    async with connection(address) as bus, running(bus.subscribe(subjects, receiver)) as task:
        await until(lambda: receiver.ups or task.done())
        assert not task.done(), task.exception()
        yield receiver
