"""What a handler can ask about its item, and how it can refuse one."""

from dataclasses import dataclass
from datetime import datetime

from pubsub.stores.base import MAX_VISIBILITY
from triggers._runtime.clock import Duration, seconds


@dataclass(frozen=True, slots=True)
class Delivery:
    """Given to a handler that has a parameter of this type."""

    id: str
    """Survives retries, splits and redrives, so it serves as an idempotency key."""
    attempt: int
    """From 1."""
    enqueued_at: datetime


class Retry(Exception):
    """Try the item again, `after` a time of the handler's choice. This uses up an attempt."""

    after: float | None = None

    def __init__(self, reason: str = "", *, after: Duration | None = None) -> None:
        if not isinstance(reason, str):
            raise TypeError("Retry takes a reason in words; give a delay as Retry(after=...)")
        super().__init__(reason)
        self.after = None if after is None else seconds(after, "after", most=MAX_VISIBILITY)


class Reject(Exception):
    """Make the item a dead letter now."""
