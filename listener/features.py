"""The seams through which a feature, such as timers, joins a queue's consumer.

`service.py` makes each `QueueFeature` and gives it the `Consumer`, which knows nothing of it. One
that must see messages also adds a `MessageFeature` to `Consumer.message_features`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from listener.rules.outcome import Outcome, Piece, Progress
from pubsub.wire import Pack
from triggers.router import WakeEvent


class QueueFeature(Protocol):
    def start(self) -> None:
        """Called on the event loop, before the queue's first read."""
        return

    def on_event(self, event: WakeEvent) -> None:
        """Gets the queue's triggers and every link event. It must not block."""
        return

    def is_busy(self) -> bool:
        """Whether it has a request under way, or one to come soon. If so, its queue is awake."""
        return False

    async def catch_up(self) -> None:
        """Put all work that is due by now in the queue. May raise `Unavailable`."""
        return

    async def close(self) -> None:
        """Called at shutdown, while the consumer stops. `Jobs` alone is closed after it."""


class Leased(Protocol):
    """What a feature sees of a leased message."""

    id: str
    progress: Progress


class MessageFeature(Protocol):
    """Steps around a message. One that raises `Unavailable` lets the message go, to come back."""

    def items_wanted(self) -> float:
        """A bound on reads, for one that keeps waiting what it has taken over."""
        return math.inf

    async def stop_now(self) -> None:
        """The time to shut down is up, and its messages are about to be released."""
        return

    def handles(self, pack: Pack) -> bool:
        """Asked once for each message. The first feature that says yes gets the calls below."""

    async def before_run(self, message: Leased) -> Mapping[int, Outcome] | None:
        """Called before its blob is loaded and its items reach the runner.

        Give no outcomes to let the items run. Items that are given one finish unrun, and any others
        then go back to the queue. Give None to take the message over: its lease is kept until the
        feature has finished its items in `message.progress`.

        A message that is released, split or found dead on arrival skips this step.
        """

    async def before_settle(
        self, message: Leased, succeeded: Sequence[int], pieces: Sequence[Piece]
    ) -> None:
        """Called once outputs, retries and dead letters are stored, before the message changes.

        `succeeded` has the indexes of the items that have succeeded since the last call, and
        `pieces` has what becomes of those that have not. The message itself may be about to become
        the last piece. After a failure, the same items are given again.
        """
        return

    def on_lease_ended(self, message: Leased) -> None:
        """The message has been settled or lost. One that was lost may still be settled later."""
        return
