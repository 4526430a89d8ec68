"""The bus for tests: one topic, in memory."""

import asyncio
import functools
from collections.abc import Collection
from contextvars import Context, copy_context
from typing import NamedTuple, Self

from triggers._runtime.loop_thread import call_on
from triggers.bus import Receiver


class _Subscriber(NamedTuple):
    subjects: frozenset[str] | None
    receiver: Receiver
    loop: asyncio.AbstractEventLoop
    context: Context


class MemoryBus:
    """Pass one as `bus=` to everything that should share it, on any threads or event loops."""

    def __init__(self) -> None:
        self._subscribers: dict[object, _Subscriber] = {}

    def connect(self) -> Self:
        return self

    async def open(self) -> None:
        """There is nothing to open."""

    async def send(self, subject: str, body: bytes) -> None:
        for key, (subjects, _, loop, _) in self._subscribers.copy().items():
            if subjects is None or subject in subjects:
                call_on(loop, functools.partial(self._deliver, key, body))
        await asyncio.sleep(0)  # Like any real bus, let receivers keep up with a busy sender.

    async def is_costly(self) -> bool:
        return False

    def _deliver(self, key: object, body: bytes) -> None:
        if subscriber := self._subscribers.get(key):
            # The loop calls this in the sender's context, which must not reach the receiver.
            subscriber.context.run(subscriber.receiver.on_message, body)

    async def subscribe(self, subjects: Collection[str] | None, receiver: Receiver) -> None:
        key, loop = object(), asyncio.get_running_loop()
        wanted = None if subjects is None else frozenset(subjects)
        self._subscribers[key] = _Subscriber(wanted, receiver, loop, copy_context())
        try:
            receiver.on_link_up()
            await loop.create_future()
        finally:
            del self._subscribers[key]

    async def close(self) -> None:
        """The topic outlives any one of its users."""
