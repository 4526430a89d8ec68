"""Calls users' functions, so that none can block the event loop or disturb the next call."""

import asyncio
import inspect
import types
import weakref
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import CancelledError, Future
from contextvars import Context, copy_context
from typing import Any, Protocol, TypeVar

from triggers._runtime import forks
from triggers._runtime.pool import ThreadPool

R = TypeVar("R")

# From a user's code, these would end the event loop, or pass for the caller's own cancellation.
_EXITS = (SystemExit, asyncio.CancelledError, CancelledError)
_NOT_STARTED = object()


class FiberLike(Protocol):
    """A fiber, as far as the layers below `listener.fibers` need to know."""

    def enqueue(self, fn: Callable[..., Any], /, *args: Any) -> object: ...


class UserCode:
    """Each call starts in a fresh copy of `context`, so no context variable leaks between calls."""

    def __init__(self, thread_name: str, context: Context | None = None) -> None:
        self.pool = ThreadPool(name=thread_name)
        self.context = copy_context() if context is None else context

    def call_now(self, fn: Callable[..., R], *args: Any) -> R:
        """Call a quick `def` on this thread."""
        return self.context.copy().run(guarded, fn, *args)

    async def call(
        self,
        fn: Callable[..., Any],
        *args: Any,
        context: Context | None = None,
        fiber: FiberLike | None = None,
    ) -> Any:
        """Call an `async def` on this task, a `def` on a pool thread, or either on `fiber`.

        A `context` that is given is used as it is, in place of the fresh copy.
        """
        context = self.context.copy() if context is None else context
        if fiber is not None:
            return await _call_on_fiber(fiber, context, fn, args)
        try:
            if is_async(fn):
                result = context.run(fn, *args)
            else:
                loop = asyncio.get_running_loop()
                result = await loop.run_in_executor(self.pool, context.run, guarded, fn, *args)
            return await in_context(context, result) if inspect.isawaitable(result) else result
        except _EXITS as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            raise _as_ordinary_error(fn, error) from error


def is_async(fn: object) -> bool:
    """Whether calling `fn` gives something for the event loop to run."""
    candidates = (fn, type(fn).__call__)
    return any(inspect.iscoroutinefunction(c) or inspect.isasyncgenfunction(c) for c in candidates)


async def in_context(context: Context, work: Awaitable[R]) -> R:
    """Await `work` in `context`. A task of its own would do the same at ten times the cost."""
    forks_before = forks.depth
    try:
        result = await resume_in_context(context, _awaited(work).__await__(), _NOT_STARTED)
    except BaseException as error:
        if forks.depth != forks_before:
            forks.exit_child(error)
        raise
    if forks.depth != forks_before:
        forks.exit_child(None)
    return result


@types.coroutine
def resume_in_context(
    context: Context, steps: Generator[Any, None, R], awaited: object
) -> Generator[Any, None, R]:
    """Run the rest of a coroutine in `context`. Its last step ended by yielding `awaited`."""
    while True:
        error = None
        try:
            if awaited is not _NOT_STARTED:
                yield awaited
        except BaseException as thrown:
            error = thrown
        try:
            awaited = context.run(next, steps) if error is None else context.run(steps.throw, error)
        except StopIteration as end:
            result: R = end.value
            return result
        finally:
            del error  # Its traceback holds this frame, which would make a cycle.


async def _awaited(work: Awaitable[R]) -> R:
    return await work


def guarded(fn: Callable[..., R], *args: Any) -> R:
    """Call a `def`, so that whatever it raises can be put in a future."""
    forks_before = forks.depth
    try:
        result = fn(*args)
    except BaseException as error:
        if forks.depth != forks_before:
            forks.exit_child(error)
        if isinstance(error, (*_EXITS, StopIteration)):
            raise _as_ordinary_error(fn, error) from error
        raise
    if forks.depth != forks_before:
        forks.exit_child(None)
    return result


def _as_ordinary_error(fn: object, error: BaseException) -> RuntimeError:
    return RuntimeError(f"{fn!r} raised {error!r}")


async def _call_on_fiber(
    fiber: FiberLike, context: Context, fn: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()

    async def finish(rest: Awaitable[object]) -> None:
        try:
            await in_context(context, rest)
        except _EXITS as error:
            outcome.set_exception(_as_ordinary_error(fn, error))
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def fail_if_dropped(rest: Awaitable[object]) -> None:
        if not outcome.done():
            if inspect.iscoroutine(rest):
                rest.close()
            outcome.set_exception(TypeError(f"{fn!r} is async, so its fiber must be a LoopFiber"))

    def task() -> Awaitable[None] | None:
        try:
            result = context.run(guarded, fn, *args)
            if inspect.isawaitable(result):
                finishing = finish(result)
                weakref.finalize(finishing, fail_if_dropped, result).atexit = False
                return finishing
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
        return None

    fiber.enqueue(task)
    await asyncio.wrap_future(outcome)
