"""Each contender's two roles, which `rig.Child` runs in processes of their own.

A `publisher` gives a `Sender`. A `worker` gives an object whose `go()` releases its first read.
A module that has a `new_event_loop` is run on such a loop.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.items import items

FAST_POLL = 0.01
"""Seconds between the polls of an idle local worker that nothing can wake."""


class Sender:
    """`waiting` counts the messages that are not yet deleted."""

    def __init__(self, case, publish_all, waiting=None):
        self._size, self._publish_all, self.waiting = case.size, publish_all, waiting
        next(items(range(1), case.size))  # The first takes long to make.

    async def send(self, numbers):
        began = time.monotonic()
        await self._publish_all(items(numbers, self._size))
        return began, time.monotonic()


def from_tasks(count, publish):
    """Publishes a stream of items through `count` concurrent callers of an async `publish`."""

    async def call_in_turn(stream):
        for item in stream:
            await publish(item)

    async def publish_all(stream):
        await asyncio.gather(*(call_in_turn(stream) for _ in range(count)))

    return publish_all


def from_one_thread(publish):
    """Publishes a stream of items as a blocking program does, with no event loop between calls."""

    def call_in_turn(stream):
        for item in stream:
            publish(item)

    return lambda stream: asyncio.to_thread(call_in_turn, stream)


def from_threads(count, publish):
    """`from_tasks` for a blocking `publish`."""
    pool = ThreadPoolExecutor(count)
    return from_tasks(count, lambda item: asyncio.wrap_future(pool.submit(publish, item)))
