"""Hands a bus's events to its observers, so that none can hold up the bus or another."""

import threading
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Tasks
from triggers._runtime.user_code import FiberLike, UserCode
from triggers.events import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp, type_subject
from triggers.observers import Observer, ObserverCaller, Subscription

log = get_logger("wakeq.bus")

MAX_UNREAD_EVENTS = 10_000


def checked_types(types: tuple[type[BaseModel], ...]) -> tuple[type[BaseModel], ...]:
    """The event types that an observer asked for; with none, triggers."""
    for event_type in types:
        if not (isinstance(event_type, type) and issubclass(event_type, BaseModel)):
            raise TypeError(f"an event type must be a pydantic model, not {event_type!r}")
    return types or (CloudQueueWorkDetectedTriggerEvent,)


def subjects_of(types: Collection[type[BaseModel]]) -> frozenset[str] | None:
    """What a subscription must match to get these event types; None for everything."""
    if CloudQueueWorkDetectedTriggerEvent in types:
        return None
    return frozenset(type_subject(t) for t in types if t not in (LinkUp, LinkDown))


@dataclass
class _Inbox:
    types: tuple[type[BaseModel], ...]
    unread: deque[BaseModel] = field(default_factory=deque)
    overflowing: bool = False


class ObserverSet:
    """The observers of one process's subscription. Each gets its events one at a time, in order."""

    def __init__(self) -> None:
        self._inboxes: dict[
            ObserverCaller, _Inbox
        ] = {}  # Replaced, never changed: any thread may subscribe.
        self._changing = threading.Lock()
        self._user_code = UserCode("wakeq-observer")
        self._readers = Tasks()
        self.on_change: Callable[[], None] = lambda: None

    def subscribe(
        self,
        observer: Observer[Any] | Callable[[Any], object],
        *event_types: type[BaseModel],
        fiber: FiberLike | None = None,
    ) -> Subscription:
        """Observe events of these pydantic types; with none given, every queue's triggers."""
        inbox = _Inbox(checked_types(event_types))
        feed = ObserverCaller(observer, fiber, self._remove)
        with self._changing:
            self._inboxes = {**self._inboxes, feed: inbox}
        self.on_change()
        return feed

    def _remove(self, feed: ObserverCaller) -> None:
        with self._changing:
            self._inboxes = {kept: box for kept, box in self._inboxes.items() if kept is not feed}

    def types(self) -> list[type[BaseModel]]:
        return list(dict.fromkeys(t for inbox in self._inboxes.values() for t in inbox.types))

    def subjects(self) -> frozenset[str] | None:
        return subjects_of(self.types())

    def deliver(self, event: BaseModel) -> None:
        for feed, inbox in self._inboxes.items():
            if type(event) not in inbox.types:
                continue
            if len(inbox.unread) < MAX_UNREAD_EVENTS:
                inbox.unread.append(event)
                if len(inbox.unread) == 1:
                    self._readers.spawn(self._read(feed, inbox))
            elif not inbox.overflowing:
                inbox.overflowing = True
                log.warning("An observer is %d events behind; it misses some", MAX_UNREAD_EVENTS)

    async def _read(self, feed: ObserverCaller, inbox: _Inbox) -> None:
        while inbox.unread and not feed.disposed:
            try:
                await feed.send_next(self._user_code, inbox.unread[0])
            except Exception as error:
                log.exception("An observer failed on a %s", type(inbox.unread[0]).__name__)
                await feed.send_error(self._user_code, error)
            inbox.unread.popleft()
        inbox.overflowing = False

    async def finish(self, error: BaseException | None = None, patience: float = 5) -> None:
        """Let observers catch up, then tell them that no more is coming."""
        await self._readers.join(patience)
        await self._readers.cancel(patience)
        for feed, inbox in self._inboxes.items():
            inbox.unread.clear()
            last_word = feed.send_end(self._user_code, error)
            self._readers.spawn(last_word)
        await self._readers.join(patience)
        await self._readers.cancel(patience)
