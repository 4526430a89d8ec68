"""What the publisher's tests share: a bus that can be made to fail, and a look into storage."""

import asyncio
from collections import Counter

from pubsub import wire
from pubsub.connection import Connection
from pubsub.settings import read_settings
from pubsub.stores.base import Message
from triggers import CloudQueueWorkDetectedTriggerEvent
from triggers.events import decode_envelope, event_in


def triggers_of(world, fault=lambda: None, latency=0.005):
    """The triggers that the world's bus accepts. It raises what `fault()` gives, if anything."""
    accepted, send = [], world.bus.send

    async def tapped(subject, body):
        await asyncio.sleep(latency)
        if error := fault():
            raise error
        accepted.append(event_in(decode_envelope(body), CloudQueueWorkDetectedTriggerEvent))
        await send(subject, body)

    world.bus.send = tapped
    return accepted


def slow_puts(world, seconds, fault=lambda text: None):
    """Each put takes `seconds`, and then raises what `fault(text)` gives, if anything."""

    async def tap(operation, args, call):
        if operation == "put":
            await asyncio.sleep(seconds)
            if error := fault(args[1]):
                raise error
        return await call()

    world.tap = tap


async def packs_in(store, name):
    """Takes every visible message."""
    messages: list[Message] = []
    while page := await store.lease(name, 32, 600):
        messages += page
    return list(map(wire.decode, messages))


async def items_in(store, queue):
    packs = await packs_in(store, queue.name)
    return [queue.codec.decode(body) for pack in packs for body in pack.bodies]


def connect(world, **options):
    connection = Connection(read_settings(**world.settings | options), Counter())
    world.push_async_callback(connection.close)
    return connection


async def take_packs(world, queue):
    await world.store.create(queue.name)
    packs = []
    while messages := await world.store.lease(queue.name, 32, 30):
        for message in messages:
            packs.append(wire.decode(message))
            await world.store.delete(queue.name, message.id, message.receipt)
    return packs
