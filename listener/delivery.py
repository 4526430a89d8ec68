"""What handlers and middleware are told about an item, and how they can put one back."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Protocol

from pubsub.headers import NO_HEADERS, Headers
from pubsub.queue import Queue
from pubsub.wire import Pack
from triggers._runtime.clock import Duration, seconds


@dataclass(frozen=True)
class Delivery:
    """Given to a handler that has a parameter of this type."""

    id: str
    """Survives retries, splits and redrives, so it serves as an idempotency key."""
    attempt: int
    """From 1."""
    enqueued_at: datetime
    headers: Headers = field(default=NO_HEADERS, compare=False)

    @property
    def stopping(self) -> bool:
        """True once the run should wind up: at shutdown, timeout, cancellation or a lost lease."""
        is_stopping = vars(self).get("_is_stopping")
        return bool(is_stopping and is_stopping())

    def report_progress(self, fraction: float, note: str = "") -> None:
        """Say how far a single job has got, from 0 to 1, for its `status()`. This never waits.

        For any other item it does nothing.
        """
        if not (isinstance(fraction, int | float) and 0 <= fraction <= 1):
            raise ValueError(f"progress must be a fraction from 0 to 1, not {fraction!r}")
        if not isinstance(note, str):
            raise TypeError(f"a note on progress must be text, not {type(note).__name__}")
        if on_report := vars(self).get("_on_report"):
            on_report(fraction, note)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy, such as one sent to another process, is not tied to the run.
        return Delivery, (self.id, self.attempt, self.enqueued_at, self.headers)


def running_delivery(
    id: str,
    pack: Pack,
    headers: Headers,
    is_stopping: Callable[[], bool],
    on_report: Callable[[float, str], None] | None,
) -> Delivery:
    # A frozen dataclass's own constructor takes as long as the rest of an item's handling.
    delivery = object.__new__(Delivery)
    fields = delivery.__dict__
    fields["id"], fields["attempt"], fields["headers"] = id, pack.attempts + 1, headers
    fields["enqueued_at"] = datetime.fromtimestamp(pack.enqueued, UTC)
    # These are not fields, so that a `Delivery` stays plain data.
    fields["_is_stopping"], fields["_on_report"] = is_stopping, on_report
    return delivery


class Call(Protocol):
    """One call of a handler, as middleware sees it."""

    @property
    def queue(self) -> Queue[Any]: ...

    @property
    def items(self) -> Sequence[Any]:
        """One item, or those of a batch."""

    @property
    def deliveries(self) -> Sequence[Delivery]:
        """One for each item."""

    @property
    def headers(self) -> Headers:
        """The headers that all the items share."""


Middleware = Callable[[Call], AbstractContextManager[object] | AbstractAsyncContextManager[object]]


class Retry(Exception):
    """Try the item again, `after` a time of the handler's choice. This uses up an attempt."""

    after: float | None = None

    def __init__(self, reason: str = "", *, after: Duration | None = None) -> None:
        if not isinstance(reason, str):
            raise TypeError("Retry takes a reason in words; give a delay as Retry(after=...)")
        super().__init__(reason)
        self.after = None if after is None else seconds(after, "after")


class Defer(Exception):
    """Put the item back, to run `after` this long. This costs no attempt."""

    after = 0.0

    def __init__(self, after: Duration) -> None:
        self.after = seconds(after, "after")
        super().__init__(self.after)


class Reject(Exception):
    """Make the item a dead letter now."""
