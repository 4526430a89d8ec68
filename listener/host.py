"""What all the queues of one running listener share."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from listener.handling.solitude import CrashIsolation
from listener.options import ReadOptions
from pubsub.connection import Connection
from pubsub.dead_letters import DeadLetter
from triggers._runtime.user_code import UserCode


@dataclass(frozen=True)
class Host:
    connection: Connection
    pace: ReadOptions
    fail: Callable[[BaseException], None]
    """Stops the listener with an error that trying again will not mend."""
    dead_letter_hooks: Sequence[Callable[[DeadLetter], object]]
    on_handler_error: Callable[[BaseException], None]
    is_cancelled: Callable[[], bool]
    """Whether the task that serves has been cancelled, as all are when their event loop ends."""
    user_code: UserCode = field(default_factory=lambda: UserCode("wakeq-handler"))
    solitude: CrashIsolation = field(default_factory=CrashIsolation)
    retiring: asyncio.Event = field(default_factory=asyncio.Event)
    """While it is set, a shutdown waits for running items, and its timeout has not begun."""
