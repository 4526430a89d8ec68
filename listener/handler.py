"""The call chain: middleware, then the time limit, then the handler and the queue's observers.

The chain is one coroutine, composed once from the links that the queue uses. It runs on the event
loop or, for a `def` handler, on a thread. On a thread it never suspends: whatever needs the event
loop goes through `on_loop`, which blocks there.
"""

import asyncio
import contextlib
import functools
import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import copy_context
from types import CoroutineType
from typing import Any, TypeVar

from listener.delivery import Defer, Delivery, Middleware, Reject, Retry, running_delivery
from listener.failure_log import FailureLog, traceback_text
from listener.options import HandlerOptions
from listener.outputs import OutputQueue
from listener.rules.outcome import (
    Deferral,
    Drop,
    Failure,
    NotRun,
    Outcome,
    Output,
    Progress,
    Release,
    is_last_attempt,
)
from listener.signature import Handler
from pubsub import tracing
from pubsub.headers import NO_HEADERS, Headers, ReadOnlyHeaders, with_trace
from pubsub.packing import own_id
from pubsub.queue import Queue
from pubsub.stores.base import MAX_VISIBILITY
from triggers._runtime import forks
from triggers._runtime.loop_thread import block_on
from triggers._runtime.tasks import OnError
from triggers._runtime.text import describe
from triggers._runtime.user_code import UserCode
from triggers.errors import ConfigurationError
from triggers.observers import ObserverCaller

R = TypeVar("R")
Entry = tuple[Progress, int, tuple[Any, Hashable] | None]
"""A waiting item: its message, its index there, and the item and its key if already decoded."""
Link = Callable[["Run"], Awaitable[None]]

CANCELLED = Drop("cancelled")


class Undecodable(Exception):
    """The item is not of the queue's type, and no listener is likely to think otherwise."""


class NotDecoded(Exception):
    """The item could not be decoded here and now, but a later attempt may succeed."""


class HandlerTimeout(TimeoutError):
    thread: asyncio.Future[None] | None = None
    """The thread of a `def` handler, which cannot be stopped."""


class Run:
    """One pass down the chain. Middleware gets it as its `Call`."""

    __slots__ = (
        "_chain",
        "_deliveries",
        "deadline",
        "entries",
        "items",
        "on_thread",
        "outputs",
        "taken",
        "trace",
    )

    def __init__(self, chain: "CallChain", taken: Sequence[Entry], on_thread: bool) -> None:
        """Decodes the items. Any that cannot run are given their outcome now, and left out."""
        self._chain, self.on_thread = chain, on_thread
        self.taken = self.entries = taken
        self.deadline = math.inf
        self.trace = NO_HEADERS
        """The trace context that its outputs carry, in place of the input's."""
        self.outputs: list[Output] | None = None
        self._deliveries: list[Delivery] | None = None
        self.items: list[Any] = []
        for entry in taken:
            try:
                self.items.append(chain.decode(entry))
            except (NotRun, Undecodable, NotDecoded) as error:
                self.entries = [other for other in self.entries if other is not entry]
                chain.fail([entry], error)

    @property
    def queue(self) -> Queue[Any]:
        return self._chain.queue

    @property
    def deliveries(self) -> list[Delivery]:
        if self._deliveries is None:
            self._deliveries = list(map(self.delivery, range(len(self.items))))
        return self._deliveries

    @property
    def headers(self) -> Headers:
        first, *others = map(_headers_of, self.entries)
        if all(other is first for other in others):
            return first
        return ReadOnlyHeaders(set(first.items()).intersection(*(h.items() for h in others)))

    def item_id(self, position: int) -> str:
        progress, index, _ = self.entries[position]
        chain = self._chain
        own = chain.queue.id and chain.new_context().run(own_id, chain.queue, self.items[position])
        return own or progress.pack.ids[index]

    def delivery(self, position: int) -> Delivery:
        entry = self.entries[position]
        # It must not refer to this run, or the items would be freed only by the garbage collector.
        is_stopping = functools.partial(CallChain.is_stopping, self._chain, entry[0], self.deadline)
        return running_delivery(
            self.item_id(position),
            entry[0].pack,
            _headers_of(entry),
            is_stopping,
            entry[0].on_report,
        )


def _headers_of(entry: Entry) -> Headers:
    headers = entry[0].pack.headers
    return headers[entry[1]] if headers else NO_HEADERS


class CallChain:
    def __init__(
        self,
        queue: Queue[Any],
        handler: Handler | None,
        options: HandlerOptions,
        middleware: Sequence[Middleware],
        output: OutputQueue | None,
        user_code: UserCode,
        on_handler_error: OnError,
        *,
        has_records: bool,
    ) -> None:
        self._has_records = has_records
        self.queue, self.handler, self.options, self.output = queue, handler, options, output
        self._middleware, self._user_code = middleware, user_code
        self._on_handler_error, self.failure_log = on_handler_error, FailureLog(queue.name)
        self.pool, self.new_context = user_code.pool, user_code.context.copy
        self._loop, self._decode = asyncio.get_running_loop(), queue.codec.decode
        self._observers: Sequence[ObserverCaller] = ()
        self._tasks_for_threads: set[asyncio.Task[Any]] = set()
        self._traced = self.shutting_down = False
        self.may_cancel_items = False
        """Set this before items that may be cancelled begin to run. Other queues save the cost."""
        self._awaiting: dict[Run, asyncio.Task[Any] | None] = {}
        self._async_middleware = [m for m in middleware if _makes_async_context(m)]
        if handler and not handler.is_async and self._async_middleware:
            raise ConfigurationError(_needs_async_handler(self._async_middleware[0], queue))
        self._compose()

    @property
    def has_consumer(self) -> bool:
        return bool(self.handler or self._observers)

    def set_observers(self, observers: Sequence[ObserverCaller]) -> None:
        self._observers = observers
        self._compose()

    def follow_tracing(self) -> None:
        """A tracer may be set up at any time, and looking for one is too slow for every item."""
        if tracing.is_on() != self._traced:
            self._traced = not self._traced
            self._compose()

    def _compose(self) -> None:
        handler, timeout = self.handler, self.options.timeout
        call: Link = self._call_handler
        if self._observers or not handler:
            call = self._call_handler_and_observers
        if timeout:
            call = functools.partial(self._limit_time, call)
        middleware: list[Any] = [_trace] * self._traced + [*self._middleware]
        for outer in reversed(middleware):
            call = functools.partial(_call_middleware, outer, call)
        if timeout:
            call = functools.partial(self._start_clock, timeout, call)
        self.start = self._start_handler if call == self._call_handler else call
        """Begins a run, and gives what is left of it to await, if anything."""
        if handler:
            # With a timeout, the slot stays on the event loop, to give up on the thread.
            self.wants_thread = not (handler.is_async or timeout)
        else:
            blocking = all(observer.blocking_on_next for observer in self._observers)
            self.wants_thread = blocking and not self._async_middleware

    # The links, from the outermost in

    async def _start_clock(self, timeout: float, inner: Link, run: Run) -> None:
        run.deadline = self._loop.time() + timeout
        if not self.handler or self.handler.is_async:
            return await inner(run)
        run.on_thread = True
        errors: list[BaseException] = []
        work = functools.partial(copy_context().run, _run_to_end, inner, run, errors.append)
        thread = self._loop.run_in_executor(self.pool, work)
        await asyncio.wait([thread], timeout=timeout)
        if not thread.done():
            run.deadline = -math.inf  # A timer may fire slightly early.
            raise self._timeout_error(thread)
        if errors:
            raise errors.pop()
        return None

    async def _limit_time(self, inner: Link, run: Run) -> None:
        if not run.on_thread:
            return await self._before_deadline(run, inner(run))
        await inner(run)
        if self._loop.time() >= run.deadline:  # Its attempt has failed, so middleware must know.
            raise self._timeout_error()
        return None

    async def _call_handler_and_observers(self, run: Run) -> None:
        observers, context = self._observers, copy_context()
        if self.handler:
            await self._call_handler(run)
        elif not observers:
            raise NotRun
        errors = []
        for item in run.items:
            for observer in observers:
                try:
                    if not (run.on_thread and (on_next := observer.blocking_on_next)):
                        calling = observer.send_next(self._user_code, item, context.copy())
                        await self.on_loop(run, calling)
                        continue
                    result = context.copy().run(on_next, item)
                    if result is not None and inspect.isawaitable(result):
                        await self.on_loop(run, result)
                except Exception as error:
                    errors.append(error)
                    await self.on_loop(run, observer.send_error(self._user_code, error))
            if errors:
                del errors[1:]
                raise errors.pop()

    async def _call_handler(self, run: Run) -> None:
        if rest := self._start_handler(run):
            await rest

    def _start_handler(self, run: Run) -> Awaitable[None] | None:
        handler = self.handler
        assert handler
        input_id = run.item_id(0) if self.output else ""  # The handler may change the item.
        given = run.items.copy() if handler.batching else run.items[0]
        if handler.with_delivery is None:
            result = handler.fn(given)
        else:
            deliveries = run.deliveries.copy() if handler.batching else run.delivery(0)
            result = handler.with_delivery(given, deliveries)
        return None if result is None else self._use_result(run, input_id, result)

    async def _use_result(self, run: Run, input_id: str, result: Any) -> None:
        if type(result) is CoroutineType and not run.on_thread:
            if self.may_cancel_items:
                self._awaiting[run] = asyncio.current_task(self._loop)
                try:
                    result = await result
                finally:
                    del self._awaiting[run]
            else:
                result = await result
            if result is None:
                return
        while inspect.isawaitable(result):  # A plain decorator hides an `async def`.
            result = await self.on_loop(run, result)
        if self.output and result is not None:
            headers = with_trace(_headers_of(run.entries[0]), run.trace)
            if isinstance(result, (Iterator, AsyncIterator)):
                on_loop = functools.partial(self.on_loop, run)
                run.outputs = await self.output.from_stream(input_id, headers, result, on_loop)
            else:
                run.outputs = self.output.from_value(input_id, headers, result)
        elif inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError("the handler gave a generator, which runs only if there is an output=")
        if result is not None and (on_result := run.entries[0][0].on_result):
            on_result(result)

    # Between a thread and the event loop

    async def on_loop(self, run: Run, work: Awaitable[Any]) -> Any:
        """Await `work` on the event loop. From a thread, block until it is done there."""
        if not run.on_thread:
            return await self._cancellable(run, work)
        errors: list[BaseException] = []

        async def for_thread() -> Any:
            task = asyncio.current_task()
            assert task
            self._tasks_for_threads.add(task)
            try:
                return await self._before_deadline(run, self._cancellable(run, work))
            except BaseException as error:  # A `SystemExit` here would end the event loop.
                errors.append(error)
            finally:
                self._tasks_for_threads.discard(task)

        result = block_on(for_thread(), self._loop)
        if errors:
            raise errors.pop()
        return result

    def cancel(self) -> None:
        """Cancel what threads are waiting for on the event loop."""
        for task in self._tasks_for_threads:
            task.cancel()

    def cancel_items(self, progress: Progress) -> None:
        """Drop a message's items that have not started, and stop those that have.

        A batch goes on for as long as any of its items is wanted.
        """
        progress.is_cancelled = True
        for run, task in self._awaiting.items():
            if task and all(message.is_cancelled for message, _, _ in run.entries):
                self._awaiting[run] = None  # A second cancellation would cut its clean-up short.
                task.cancel()

    async def _cancellable(self, run: Run, work: Awaitable[R]) -> R:
        self._awaiting[run] = asyncio.current_task()
        try:
            return await work
        finally:
            del self._awaiting[run]

    async def _before_deadline(self, run: Run, work: Awaitable[R]) -> R:
        try:
            async with asyncio.timeout_at(run.deadline if self.options.timeout else None) as limit:
                return await work
        except TimeoutError as error:
            if limit.expired():
                raise self._timeout_error() from error
            raise

    def _timeout_error(self, thread: asyncio.Future[None] | None = None) -> HandlerTimeout:
        error = HandlerTimeout(f"the handler ran past its timeout of {self.options.timeout:g} s")
        error.thread = thread
        return error

    # Before and after a call, on any thread

    def decode(self, entry: Entry) -> Any:
        progress, index, decoded = entry
        if progress.lease_is_lost or progress.is_cancelled:
            raise NotRun
        try:
            if decoded:
                return decoded[0]
            return self.new_context().run(self._decode, progress.pack.bodies[index])
        except (Exception, SystemExit) as error:
            if not isinstance(error, ValueError):
                raise NotDecoded(f"validating the item raised {describe(error)}") from error
            # What a typed publisher accepted may be meant for a newer listener.
            failure = NotDecoded if progress.pack.typed else Undecodable
            reason = f"not of the queue's type: {describe(error)}"
        # Raised out here, so that no traceback shows the validation error, which quotes the item.
        raise failure(reason)

    def is_stopping(self, progress: Progress, deadline: float) -> bool:
        is_unwanted = progress.lease_is_lost or progress.is_cancelled
        return self.shutting_down or is_unwanted or self._loop.time() >= deadline

    def most_halvings(self, run: Run, error: BaseException) -> float:
        """How often a batch that raised `error` may be halved, to find the items at fault.

        `Retry` and a timeout are usually about all its items, so they narrow it only as they
        recur. A last attempt is narrowed to single items, so that no sound one is a dead letter.
        """
        if isinstance(error, Defer | NotRun):
            return 0
        messages = {progress for progress, _, _ in run.entries}
        is_last = any(is_last_attempt(progress, self.options) for progress in messages)
        if isinstance(error, Retry | HandlerTimeout) and not is_last:
            return max(progress.pack.attempts for progress in messages)
        return math.inf

    def fail(self, entries: Sequence[Entry], error: BaseException) -> None:
        wanted = []
        for entry in entries:
            if entry[0].is_cancelled:
                entry[0].finish_with(CANCELLED, entry[1])
            else:
                wanted.append(entry)
        if wanted:
            self._fail_wanted(wanted, error)

    def _fail_wanted(self, entries: Sequence[Entry], error: BaseException) -> None:
        if isinstance(error, Retry | Defer) and (error.after or 0) > MAX_VISIBILITY:
            error = self._refuse_long_wait(error) or error
        outcome = _outcome_of(error)
        if not isinstance(error, NotRun | Undecodable | Defer | Retry | Reject):
            progress, index, _ = entries[0]
            which = f"Item {progress.pack.ids[index]!r}"
            which = which if len(entries) == 1 else f"A batch of {len(entries)} items"
            self.failure_log.failure(which, progress.pack.attempts + 1, error)
            self._on_handler_error(error)
        for progress, index, _ in entries:
            is_fatal = isinstance(error, Reject) or is_last_attempt(progress, self.options)
            # A validation error's own text quotes the item, which may hold a secret.
            if is_fatal and isinstance(outcome, Failure) and not isinstance(error, Undecodable):
                outcome = outcome._replace(traceback=outcome.traceback or traceback_text(error))
                self.failure_log.keep_for_dead_letter(progress.pack.ids[index], error)
            progress.finish_with(outcome, index)

    def _refuse_long_wait(self, wait: Retry | Defer) -> ValueError | None:
        limit = f"{type(wait).__name__} may wait at most 7 days"
        if isinstance(wait, Retry) and self.queue.format != "wakeq":
            return ValueError(f"{limit} with format={self.queue.format!r}. Raise Defer instead")
        if not self._has_records:
            return ValueError(
                f"{limit} while records are turned off. Remove WAKEQ_RECORDS=none or records=False"
            )
        return None


def _outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, NotRun):
        return Release()
    if isinstance(error, Defer):
        return Deferral(error.after)
    if isinstance(error, Undecodable):
        return Failure(str(error), final=True, ran=False)
    after = error.after if isinstance(error, Retry) else None
    return Failure(describe(error), final=isinstance(error, Reject), after=after)


def _run_to_end(link: Link, run: Run, on_error: OnError) -> None:
    """On a thread. The error is not left in a future, where it would be part of a cycle."""
    forks_before = forks.depth
    try:
        next(link(run).__await__(), None)
    except BaseException as error:
        if forks.depth != forks_before:
            forks.exit_child(error)
        on_error(error)
    if forks.depth != forks_before:
        forks.exit_child(None)


async def _call_middleware(middleware: Middleware, inner: Link, run: Run) -> None:
    manager = middleware(run)
    if isinstance(manager, AbstractAsyncContextManager) and not run.on_thread:
        async with manager:
            await inner(run)
    elif isinstance(manager, AbstractContextManager):
        with manager:
            await inner(run)
    elif isinstance(manager, AbstractAsyncContextManager):
        raise TypeError(_needs_async_handler(middleware, run.queue))
    else:
        raise TypeError(f"Middleware must give a context manager, and {middleware!r} did not")


def _makes_async_context(middleware: Middleware) -> bool:
    return inspect.isasyncgenfunction(inspect.unwrap(middleware))


def _needs_async_handler(middleware: Middleware, queue: Queue[Any]) -> str:
    name = getattr(middleware, "__qualname__", middleware)
    return (
        f"The middleware {name} is async, so it cannot wrap the `def` handler of queue "
        f"{queue.name!r}. Write it with @contextmanager, or give it only to async handlers, "
        "as app.on(queue, middleware=[...])"
    )


@contextlib.contextmanager
def _trace(run: Run) -> Iterator[None]:
    ids = [progress.pack.ids[index] for progress, index, _ in run.entries]
    with tracing.processing(run.queue.name, ids, list(map(_headers_of, run.entries))):
        run.trace = tracing.current_headers()
        yield
