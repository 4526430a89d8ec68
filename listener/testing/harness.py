"""The test kit: a user's app, with memory for storage and a clock that moves when told to."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from datetime import datetime
from typing import Any, Self, TypeVar

from listener.app import Listener
from listener.testing.recording import RecordingStorage
from listener.testing.virtual_loop import VirtualLoop
from pubsub.admin import AsyncAdmin, Scheduled
from pubsub.connection import Connection
from pubsub.dead_letters import DeadLetter, load_blob, read_leniently
from pubsub.headers import Headers
from pubsub.jobs import KEEP, AsyncPublisher, Job, JobStatus, JobWaiters
from pubsub.queue import Queue
from pubsub.settings import Settings
from pubsub.stores.base import MAX_VISIBILITY, Message
from pubsub.timers import Timer
from triggers._runtime.clock import Duration, seconds
from triggers._runtime.loop_thread import run_on_demand, wait_until_done
from triggers.memory import MemoryBus

T = TypeVar("T")
R = TypeVar("R")

_STEP = 0.05

_in_app = ContextVar("in_app", default=False)


class Harness:
    """Runs `app` in memory, and ignores the app's and the environment's settings.

    The app runs only during the harness's calls, and those that the test makes to `app.publisher`.

    A handler's exception, other than `Retry`, `Defer` or `Reject`, is raised from the call during
    which it happened, unless `raise_errors` is false. With `deliver_twice`, every item arrives
    again. Virtual time, which `app.now()` gives, begins at `start` or else at the real time.
    """

    def __init__(
        self,
        app: Listener,
        *,
        deliver_twice: bool = False,
        raise_errors: bool = True,
        start: datetime | None = None,
    ) -> None:
        if start is not None and not (isinstance(start, datetime) and start.tzinfo):
            raise ValueError(f"start must be a datetime with a time zone, not {start!r}")
        self._app, self._raise_errors = app, raise_errors
        self.errors: list[BaseException] = []
        """Every exception that a handler has raised."""
        self._raised = 0
        self._storage = RecordingStorage(deliver_twice)
        self._settings = Settings(self._storage, MemoryBus())
        # On a thread of its own, so that async tests can use it too.
        self._thread = ThreadPoolExecutor(1, "wakeq-harness")
        self._loop = VirtualLoop(start.timestamp() if start else time.time())
        run_on_demand[self._loop] = self._run_for_blocking_call
        context = copy_context()
        context.run(_in_app.set, True)
        serve = app.serve_with(self._settings, self.errors.append)
        self._serving = self._loop.create_task(serve, context=context)
        try:
            self._run(self._start())
        except BaseException:
            self._release()
            raise

    @property
    def now(self) -> float:
        """Seconds of virtual time since the harness was made."""
        return self._loop.time()

    def publish(
        self,
        queue: Queue[T],
        item: T,
        *,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
    ) -> str:
        return self._run(self._publisher.publish(queue, item, delay=delay, at=at, headers=headers))

    def publish_many(
        self,
        queue: Queue[T],
        items: Iterable[T],
        *,
        delay: Duration = 0,
        at: datetime | None = None,
        pack: bool = True,
        headers: Headers | None = None,
    ) -> int:
        return self._run(
            self._publisher.publish_many(
                queue, list(items), delay=delay, at=at, pack=pack, headers=headers
            )
        )

    def submit(
        self,
        queue: Queue[T, R],
        item: T,
        *,
        id: str | None = None,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
        keep: Duration = KEEP,
    ) -> Job[R]:
        """The job's `wait` and `result` run the app, on virtual time, until it has ended."""
        submitting = self._publisher.submit(
            queue, item, id=id, delay=delay, at=at, headers=headers, keep=keep
        )
        return Job(self._run(submitting), self._run)

    def submit_many(
        self,
        queue: Queue[T],
        items: Iterable[T],
        *,
        id: str | None = None,
        then: Queue[JobStatus] | None = None,
        delay: Duration = 0,
        at: datetime | None = None,
        headers: Headers | None = None,
        pack: bool = True,
        keep: Duration = KEEP,
    ) -> Job[None]:
        submitting = self._publisher.submit_many(
            queue,
            items,
            id=id,
            then=then,
            delay=delay,
            at=at,
            headers=headers,
            pack=pack,
            keep=keep,
        )
        return Job(self._run(submitting), self._run)

    def job(self, queue: Queue[Any, R], id: str) -> Job[R]:
        return Job(self._publisher.job(queue, id), self._run)

    def drain(self, limit: Duration | None = None) -> None:
        """Run until the app's queues are empty, passing through delays and retries.

        It waits for neither a paused queue nor a schedule's next tick. By default the `limit` is
        14 days more than the longest delay that is pending.
        """
        self._run(self._drain(None if limit is None else seconds(limit, "limit")))

    def advance(self, duration: Duration) -> None:
        """Run for this much virtual time."""
        self._run(self._wait(seconds(duration, "duration")))

    def outputs(self, queue: Queue[T]) -> list[T]:
        """Every item published to `queue`, handled since or not: each id once, oldest first."""
        return self._run(self._outputs(queue))

    def dead_letters(self, queue: Queue[Any]) -> list[DeadLetter]:
        return self._run(self._admin.dead_letters(queue))

    def redrive(self, queue: Queue[Any]) -> int:
        return self._run(self._admin.redrive(queue))

    def scheduled(self, queue: Queue[Any], limit: int = 32) -> Scheduled:
        return self._run(self._admin.scheduled(queue, limit))

    def pause(self, queue: Queue[Any]) -> None:
        self._run(self._set_paused(queue, True))

    def resume(self, queue: Queue[Any]) -> None:
        self._run(self._set_paused(queue, False))

    def close(self) -> None:
        """Stop the app, which runs its shut-down hooks."""
        if not self._loop.is_closed():
            try:
                self._run(self._stop())
            finally:
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        result = self._thread.submit(self._loop.run_until_complete, work).result()
        if self._has_new_error():
            first, self._raised = self.errors[self._raised], len(self.errors)
            raise first
        return result

    def _run_for_blocking_call(self, result: Future[Any]) -> None:
        # A handler's call waits for the test's next one, so that time moves only when told to.
        if not _in_app.get():
            # This does not wait, since a harness call that is under way may serve the call first.
            self._thread.submit(self._loop.run_until_complete, wait_until_done(result))

    def _has_new_error(self) -> bool:
        return self._raise_errors and self._raised < len(self.errors)

    def _release(self) -> None:
        del run_on_demand[self._loop]
        self._thread.shutdown()
        self._loop.close()

    async def _start(self) -> None:
        self._connection = Connection(self._settings, Counter())
        self._job_waiters = JobWaiters(self._connection.bus)
        self._publisher = AsyncPublisher.borrowing(self._connection, self._job_waiters)
        self._admin = AsyncAdmin.borrowing(self._connection)
        await self._wait(0)

    async def _stop(self) -> None:
        await self._job_waiters.close()
        await self._connection.close()
        if not self._serving.done():
            self._app.stop()
            await self._serving

    async def _wait(self, duration: float) -> None:
        """Also waits for what is due at the end, `def` handlers included."""
        await asyncio.wait([self._serving], timeout=duration)
        while not self._serving.done():
            await asyncio.wait([self._serving], timeout=0.001)
            if not (self._loop.busy_threads or self._serving.done()):
                return
        self._serving.result()

    async def _set_paused(self, queue: Queue[Any], paused: bool) -> None:
        await self._connection.timers(queue).set_paused(paused)
        await self._wait(0)

    async def _drain(self, limit: float | None) -> None:
        began = busy_since = self.now
        if limit is None:
            limit = await self._longest_delay() + 2 * MAX_VISIBILITY
        await self._wait(0)
        while not self._has_new_error() and (work := await self._work_in()):
            if (left := began + limit - self.now) < 0:
                raise TimeoutError(f"After {limit:g} s there is still work in {', '.join(work)}")
            wait = min(left, *work.values())
            if wait:
                busy_since = self.now + wait
            await self._wait(max(_STEP, wait or min(60, (self.now - busy_since) / 100)))

    async def _work_in(self) -> dict[str, float]:
        """For each queue that has work, the seconds until its next timer, or 0 for a message."""
        waits = {}
        for listener in self._app.queues:
            queue = listener.queue
            client = self._connection.queue_client(queue)
            status = await self._connection.timers(queue).status()
            if listener.query_state().held:
                waits[queue.name] = 0.0
            elif status.paused:
                continue
            elif any(await client.count_all(queue.shards, search=True)):
                waits[queue.name] = 0.0
            elif status.timer_in < math.inf:
                waits[queue.name] = max(0, status.timer_in)
        return waits

    async def _timers(self, queue: Queue[Any]) -> list[Timer]:
        return [one async for page in self._connection.timers(queue).pages(1000) for one in page]

    async def _longest_delay(self) -> float:
        now = self._loop.wall_time()
        due = [one.due for each in self._app.queues for one in await self._timers(each.queue)]
        return max([now, *due]) - now

    async def _outputs(self, queue: Queue[T]) -> list[T]:
        names = {queue.shard_name(shard) for shard in range(queue.shards)}
        messages = [message for name, message in self._storage.log if name in names]
        for timer in await self._timers(queue):
            if data := await self._connection.timers(queue).message_of(timer):
                messages.append(Message(timer.id, data.decode(), "", 0, timer.due))
        bodies: dict[str, bytes] = {}
        for message in messages:
            pack = read_leniently(message, queue)
            if pack.turns or (pack.job and pack.job.kind == "check"):
                continue
            await load_blob(self._connection.queue_client(queue), pack)
            bodies.update(zip(pack.ids, pack.bodies, strict=True))
        return list(map(queue.codec.decode, bodies.values()))
