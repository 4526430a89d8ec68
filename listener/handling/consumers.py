"""Gives an item to its queue's handler and observers, and says what their error means."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Hashable, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any

from listener.delivery import Delivery, Reject, Retry
from listener.handler import Handler
from listener.handling.output import Output
from listener.holding.held import Emitted, LeasedMessage
from listener.host import Host
from listener.rules.outcome import Excused, Failure, Outcome, Release
from pubsub import tracing
from pubsub.packing import own_id
from pubsub.queue import Queue
from pubsub.wire import MAX_PACK_ITEMS
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import block_on
from triggers._runtime.text import describe
from triggers._runtime.user_code import guarded
from triggers.observers import ObserverCaller

log = get_logger("wakeq.listener")

Job = tuple[LeasedMessage, int, tuple[Any, Hashable] | None]
"""A message, an index into its pack, and the item with its key if that has been needed already."""

_UNTRACED = contextlib.nullcontext()


class Invalid(Exception):
    """The item is not of the queue's type."""


class Overran(TimeoutError):
    """A `def` handler is past its timeout. Its thread cannot be stopped."""

    thread: asyncio.Future[Any]


class Consumers:
    """Blocking consumers run on a slot's own thread; a mix of kinds runs from the event loop."""

    def __init__(
        self, queue: Queue[Any], handler: Handler | None, timeout: float | None, host: Host
    ) -> None:
        self._queue, self.handler, self._timeout, self._host = queue, handler, timeout, host
        self._decode = queue.codec.decode
        self._loop = asyncio.get_running_loop()
        output = handler.output if handler else None
        self.output = Output(output, host) if output else None
        self.feeds: Sequence[ObserverCaller] = ()
        self._traced = False

    def __bool__(self) -> bool:
        return bool(self.handler or self.feeds)

    @property
    def blocking(self) -> bool:
        if self.handler:
            return not self.handler.is_async and self._timeout is None
        return all(feed.blocking_on_next for feed in self.feeds)

    def follow_tracing(self) -> None:
        """A tracer may be set up at any time, and looking for one is too slow for every item."""
        self._traced = tracing.is_on()
        if self.output:
            self.output.traced = self._traced

    def item_of(self, job: Job) -> Any:
        held, index, parsed = job
        if held.closed:
            raise Excused
        if parsed:
            return parsed[0]
        try:
            return self._decode(held.pack.bodies[index])
        except Exception as error:
            raise Invalid(f"not of the queue's type: {describe(error)}") from error

    def run_blocking(self, job: Job) -> list[Emitted] | None:
        item, handler = self.item_of(job), self.handler
        if handler and not (self._traced or self.feeds):
            return self._handle_blocking(handler, job, item)
        with self._span([job]):
            outputs = self._handle_blocking(handler, job, item) if handler else None
            self._observe_blocking(item)
        return outputs

    async def run(self, job: Job) -> list[Emitted] | None:
        item, handler = self.item_of(job), self.handler
        if handler and not (self._traced or self.feeds or self._timeout):
            return await self._handle(handler, job, item)
        with self._span([job]):
            outputs = await self._in_time(handler, job, item) if handler else None
            await self._observe(item)
        return outputs

    async def run_batch(self, jobs: list[Job], items: list[Any]) -> None:
        assert self.handler
        with self._span(jobs):
            await self._in_time(self.handler, jobs, list(items))
            for item in items if self.feeds else ():
                await self._observe(item)

    def setback_for(self, job: Job, error: BaseException) -> Outcome:
        """Any thread may ask."""
        if isinstance(error, Excused):
            return Release(MAX_PACK_ITEMS)
        if isinstance(error, Invalid):
            return Failure(str(error), final=True, ran=False)
        if isinstance(error, Retry):
            return Failure(describe(error), after=error.after)
        if isinstance(error, Reject):
            return Failure(describe(error), final=True)
        pack = job[0].pack
        about = pack.ids[job[1]], self._queue.name, pack.attempts + 1
        log.warning("Item %r of queue %r failed on attempt %d", *about, exc_info=error)
        self._host.on_handler_error(error)
        return Failure(describe(error))

    def _call(self, handler: Handler, job: Job | list[Job], item: Any) -> Any:
        if handler.with_delivery is None:
            return handler.fn(item)
        if isinstance(job, list):
            return handler.with_delivery(item, list(map(self._delivery, job, item)))
        return handler.with_delivery(item, self._delivery(job, item))

    def _handle_blocking(self, handler: Handler, job: Any, item: Any) -> list[Emitted] | None:
        input_id = self._id(job, item) if self.output else ""  # The handler may change the item.
        result = self._call(handler, job, item)
        if result is None:
            return None
        if inspect.isawaitable(result) or inspect.isasyncgen(result):
            # A plain decorator around an `async def` hides what it is.
            return block_on(self._conclude(input_id, result), self._loop)
        if self.output:
            return self.output.collect_blocking(input_id, result)
        return _unused(result)

    async def _handle(self, handler: Handler, job: Any, item: Any) -> list[Emitted] | None:
        """For an `async def`. A `def` gets to `run` only with a timeout, so by `_in_time`."""
        input_id = self._id(job, item) if self.output else ""
        result = self._call(handler, job, item)
        if not inspect.isasyncgen(result) and (result := await result) is None:
            return None
        return await self._conclude(input_id, result)

    async def _conclude(self, input_id: str, result: Any) -> list[Emitted] | None:
        while inspect.isawaitable(result):
            result = await result
        if self.output and result is not None:
            return await self.output.collect(input_id, result)
        return _unused(result)

    async def _in_time(self, handler: Handler, job: Any, item: Any) -> list[Emitted] | None:
        if not handler.is_async:
            return await self._on_thread(handler, job, item)
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await self._handle(handler, job, item)
        except TimeoutError as error:
            if limit.expired():
                raise TimeoutError(self._too_slow()) from error
            raise

    async def _on_thread(self, handler: Handler, job: Any, item: Any) -> list[Emitted] | None:
        call = functools.partial(guarded, self._handle_blocking, handler, job, item)
        thread = self._loop.run_in_executor(
            self._host.user_code.pool, contextvars.copy_context().run, call
        )
        thread.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([thread], timeout=self._timeout)
        if thread.done():
            outputs: list[Emitted] | None = thread.result()
            return outputs
        overran = Overran(self._too_slow())
        overran.thread = thread
        raise overran

    def _too_slow(self) -> str:
        return f"the handler ran past its timeout of {self._timeout:g} s"

    def _observe_blocking(self, item: Any) -> None:
        errors = []
        for feed in self._audience():
            try:
                if on_next := feed.blocking_on_next:
                    if inspect.isawaitable(result := on_next(item)):
                        block_on(_awaited(result), self._loop)
                else:
                    block_on(feed.send_next(self._host.user_code, item), self._loop)
            except Exception as error:
                errors.append(error)
                block_on(feed.send_error(self._host.user_code, error), self._loop)
        if errors:
            raise errors[0]

    async def _observe(self, item: Any) -> None:
        errors = []
        for feed in self._audience():
            try:
                await feed.send_next(self._host.user_code, item)
            except Exception as error:
                errors.append(error)
                await feed.send_error(self._host.user_code, error)
        if errors:
            raise errors[0]

    def _audience(self) -> Sequence[ObserverCaller]:
        if not (feeds := self.feeds) and not self.handler:
            raise Excused
        return feeds

    def _id(self, job: Job, item: Any) -> str:
        return own_id(self._queue, item) or job[0].pack.ids[job[1]]

    def _delivery(self, job: Job, item: Any) -> Delivery:
        pack = job[0].pack
        enqueued = datetime.fromtimestamp(pack.enqueued, UTC)
        return Delivery(self._id(job, item), pack.attempts + 1, enqueued)

    def _span(self, jobs: list[Job]) -> AbstractContextManager[object]:
        if not self._traced:
            return _UNTRACED
        ids = [held.pack.ids[index] for held, index, _ in jobs]
        traces = [held.pack.traces[index] for held, index, _ in jobs if held.pack.traces]
        return tracing.processing(self._queue.name, ids, traces)


def _unused(result: object) -> list[Emitted] | None:
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the handler gave a generator, which runs only if there is an output=")
    return None


async def _awaited(result: Awaitable[object]) -> None:
    await result
