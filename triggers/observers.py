"""Observers, and the subscriptions that tie them to a bus or a queue."""

from collections.abc import Callable
from contextvars import Context
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

from triggers._runtime.log import get_logger
from triggers._runtime.user_code import FiberLike, UserCode, is_async

log = get_logger("wakeq.observers")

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
    """A subscription as its bus or queue sees it: the means to call the observer."""

    @cached_property
    def blocking_on_next(self) -> Callable[[Any], object] | None:
        """`on_next`, if any thread may simply call it."""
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
