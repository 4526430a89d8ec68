"""The interface that every bus implements."""

from collections.abc import Collection
from typing import Protocol

MAX_EVENT_BYTES = 64 * 1024
TRIGGER_LIFE = 120.0
"""Seconds for which a bus keeps an event that its subscriber has not taken."""


class Receiver(Protocol):
    """Gets a subscription's messages and link changes, on the loop. Must not block or raise."""

    def on_message(self, body: bytes) -> None: ...

    def on_link_up(self) -> None:
        """From now until the next link event, every accepted message will be delivered.

        Anything sent earlier may have been missed, so this follows every possible gap.
        """

    def on_link_down(self, reason: str) -> None:
        """Messages may be missed until the next link-up."""


class Bus(Protocol):
    """A connection to one topic, for use by any number of tasks on one event loop.

    Failures are `Throttled`, `Unavailable` or `ConfigurationError`, never an SDK's own.
    """

    async def open(self) -> None:
        """Get ready to send, so that the first `send` is quick. Optional."""

    async def send(self, subject: str, body: bytes) -> None:
        """Make one attempt, in bounded time, to broadcast to the subscribers of `subject`.

        On return the message no longer depends on this process staying alive.
        """

    async def is_costly(self) -> bool:
        """Whether a send is known to use so much of a shared allowance that sends should be few."""

    async def subscribe(self, subjects: Collection[str] | None, receiver: Receiver) -> None:
        """Hold a subscription to `subjects` (all, if None) until cancelled, then remove it.

        Reconnects by itself, and raises only `ConfigurationError`.
        """

    async def close(self) -> None: ...


class BusAddress(Protocol):
    """Where a bus is. Holds no connection, so it can cross a fork or an event loop."""

    def connect(self) -> Bus:
        """Make a connection that does no I/O until it is used."""
