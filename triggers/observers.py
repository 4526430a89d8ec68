"""Observers, their subscriptions, and how a bus's events reach them."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Collection
from contextvars import Context
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

from pydantic import BaseModel

from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import Signal, Tasks
from triggers._runtime.user_code import FiberLike, UserCode, is_async
from triggers.events import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp, type_subject

log = get_logger("wakeq.observers")
_bus_log = get_logger("wakeq.bus")

MAX_UNREAD_EVENTS = 10_000
_THREAD_NAME = "wakeq-observer"

T_contra = TypeVar("T_contra", contravariant=True)


class Observer(Protocol[T_contra]):
    """Gets each item or event. Any method may be `def` or `async def`.

    It may also have `on_error(error)`, called when its `on_next` raised or its source failed,
    and `on_completed()`, called when its source stops. A bare function serves as `on_next`.
    """

    def on_next(self, value: T_contra, /) -> object: ...


class Subscription:
    """One observer's place on a bus or a queue. `dispose()`, or leaving a `with`, ends it."""

    def __init__(
        self, observer: Any, fiber: FiberLike | None, on_dispose: Callable[[Any], None]
    ) -> None:
        self._on_next = getattr(observer, "on_next", observer)
        if isinstance(observer, type):
            raise TypeError(
                f"{observer.__name__} is a class: pass an observer or a function first, "
                "and any event types after it"
            )
        if not callable(self._on_next):
            raise TypeError(f"an observer needs an on_next method, and {observer!r} has none")
        if fiber is not None and not hasattr(fiber, "enqueue"):
            raise TypeError(f"fiber= must be a fiber from listener.fibers, not {fiber!r}")
        self._observer, self._fiber, self._on_dispose = observer, fiber, on_dispose
        self.disposed = False

    def dispose(self) -> None:
        if not self.disposed:
            self.disposed = True
            self._on_dispose(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.dispose()


class ObserverCaller(Subscription):
    """The side of a subscription that its bus or queue uses to call the observer."""

    @cached_property
    def blocking_on_next(self) -> Callable[[Any], object] | None:
        """`on_next` if it is a plain `def` with no fiber, which any thread may call; else None."""
        return None if self._fiber is not None or is_async(self._on_next) else self._on_next

    async def send_next(
        self, user_code: UserCode, value: object, context: Context | None = None
    ) -> None:
        await user_code.call(self._on_next, value, context=context, fiber=self._fiber)

    async def send_error(self, user_code: UserCode, error: BaseException) -> None:
        await self._call_optional(user_code, "on_error", error)

    async def send_end(self, user_code: UserCode, error: BaseException | None) -> None:
        """Say that nothing more is coming, and why if the source failed."""
        if error:
            await self.send_error(user_code, error)
        else:
            await self._call_optional(user_code, "on_completed")

    async def _call_optional(self, user_code: UserCode, method: str, *args: object) -> None:
        if fn := getattr(self._observer, method, None):
            try:
                await user_code.call(fn, *args, fiber=self._fiber)
            except Exception:
                log.exception("An observer's %s failed", method)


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
    """The events that wait for one observer."""

    types: tuple[type[BaseModel], ...]
    user_code: UserCode | None
    """Set for an observer that runs in a context of its own."""
    unread: deque[BaseModel] = field(default_factory=deque)
    overflowing: bool = False


class ObserverSet:
    """The observers of one bus subscription.

    Each gets its events one at a time and in order, and none can hold up the bus or another.
    """

    def __init__(self) -> None:
        self.changed = Signal()
        """Notified, on the loop, when the subscription may have to match more subjects."""
        # Any thread may subscribe while the loop reads this, so it is replaced and never changed.
        self._inboxes: dict[ObserverCaller, _Inbox] = {}
        self._replacing = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._user_code = UserCode(_THREAD_NAME)
        self._calls = Tasks()

    def subscribe(
        self,
        observer: Observer[Any] | Callable[[Any], object],
        *event_types: type[BaseModel],
        fiber: FiberLike | None = None,
    ) -> Subscription:
        """Observe events of these pydantic types; with none given, every queue's triggers."""
        return self.add(observer, event_types, fiber, context=None)

    def add(
        self,
        observer: Observer[Any] | Callable[[Any], object],
        event_types: tuple[type[BaseModel], ...],
        fiber: FiberLike | None,
        context: Context | None,
    ) -> Subscription:
        """Subscribe an observer that runs in copies of `context`, or else of `start`'s context."""
        user_code = None if context is None else UserCode(_THREAD_NAME, context)
        inbox = _Inbox(checked_types(event_types), user_code)
        caller = ObserverCaller(observer, fiber, self._remove)
        with self._replacing:
            self._inboxes = {**self._inboxes, caller: inbox}
        call_on(self._loop, self.changed.notify)
        return caller

    def _remove(self, caller: ObserverCaller) -> None:
        with self._replacing:
            self._inboxes = {kept: box for kept, box in self._inboxes.items() if kept is not caller}

    def types(self) -> list[type[BaseModel]]:
        return list(dict.fromkeys(t for inbox in self._inboxes.values() for t in inbox.types))

    def subjects(self) -> frozenset[str] | None:
        return subjects_of(self.types())

    def start(self) -> None:
        """Deliver on the running loop, and call observers in copies of the current context."""
        self._loop = asyncio.get_running_loop()
        self._user_code = UserCode(_THREAD_NAME)

    def deliver(self, event: BaseModel) -> None:
        for caller, inbox in self._inboxes.items():
            if type(event) not in inbox.types:
                continue
            if len(inbox.unread) < MAX_UNREAD_EVENTS:
                inbox.unread.append(event)
                if len(inbox.unread) == 1:
                    self._calls.spawn(self._send_unread(caller, inbox))
            elif not inbox.overflowing:
                inbox.overflowing = True
                _bus_log.warning(
                    "An observer is %d events behind; it misses some", MAX_UNREAD_EVENTS
                )

    async def _send_unread(self, caller: ObserverCaller, inbox: _Inbox) -> None:
        user_code = inbox.user_code or self._user_code
        while inbox.unread and not caller.disposed:
            # The event stays in the inbox meanwhile, so that `deliver` starts no second task.
            event = inbox.unread[0]
            try:
                await caller.send_next(user_code, event)
            except Exception as error:
                _bus_log.exception("An observer failed on a %s", type(event).__name__)
                await caller.send_error(user_code, error)
            inbox.unread.popleft()
        inbox.overflowing = False

    async def finish(self, error: BaseException | None = None, timeout: float = 5) -> None:
        """Let observers catch up, then tell them that no more is coming."""
        await self._end_calls(timeout)
        for caller, inbox in self._inboxes.items():
            inbox.unread.clear()
            self._calls.spawn(caller.send_end(inbox.user_code or self._user_code, error))
        await self._end_calls(timeout)

    async def _end_calls(self, timeout: float) -> None:
        await self._calls.join(timeout)
        await self._calls.cancel(timeout)
