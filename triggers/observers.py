"""Observers, and the subscriptions that tie them to a bus or a queue."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

from triggers._runtime.pool import ThreadPool
from triggers._runtime.tasks import TakesTasks, invoke, invoke_on, is_async

log = logging.getLogger("wakeq.observers")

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
        self, observer: Any, fiber: TakesTasks | None, on_dispose: Callable[[Any], None]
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


class Feed(Subscription):
    """A subscription as its source sees it."""

    @cached_property
    def blocking_on_next(self) -> Callable[[Any], object] | None:
        """`on_next`, if any thread may simply call it."""
        return None if self._fiber is not None or is_async(self._on_next) else self._on_next

    async def next(self, pool: ThreadPool, value: object) -> None:
        await self._call(pool, self._on_next, value)

    async def error(self, pool: ThreadPool, error: BaseException) -> None:
        await self._tell(pool, "on_error", error)

    async def completed(self, pool: ThreadPool) -> None:
        await self._tell(pool, "on_completed")

    async def _tell(self, pool: ThreadPool, method: str, *args: object) -> None:
        if fn := getattr(self._observer, method, None):
            try:
                await self._call(pool, fn, *args)
            except Exception:
                log.exception("An observer's %s failed", method)

    async def _call(self, pool: ThreadPool, fn: Callable[..., Any], *args: object) -> None:
        if self._fiber is None:
            await invoke(pool, fn, *args)
        else:
            await invoke_on(self._fiber, fn, *args)
