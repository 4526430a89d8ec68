"""The seam through which a feature, such as timers, runs beside a queue's consumer.

`service.py` makes each feature and gives it the `Consumer`, which knows nothing of it.
"""

from typing import Protocol

from triggers.router import WakeEvent


class QueueFeature(Protocol):
    def start(self) -> None:
        """Called on the event loop, before the queue's first read."""

    def on_event(self, event: WakeEvent) -> None:
        """Gets the queue's triggers and every link event. It must not block."""

    def is_busy(self) -> bool:
        """Whether it has a request under way, or one to come soon. If so, its queue is awake."""

    async def catch_up(self) -> None:
        """Put all work that is due by now in the queue. May raise `Unavailable`."""

    async def close(self) -> None:
        """Called at shutdown, while the consumer stops."""
