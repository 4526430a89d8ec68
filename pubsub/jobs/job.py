"""A job as its caller sees it: status, result, waiting and cancelling."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable, Coroutine
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from pubsub.errors import JobCancelled, JobFailed, JobNotFound
from pubsub.jobs.state import Head, JobStatus
from pubsub.jobs.store import JobStore
from pubsub.jobs.waiting import JobWaiters
from pubsub.queue import Queue
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import Duration, monotonic, seconds

R = TypeVar("R", default=Any)

_WITHOUT_LINK = Backoff(0.05, 2)
_WITH_LINK = 30.0
"""A process may die between ending a job and saying so, so waiters still read this often."""


class AsyncJob(Generic[R]):
    """Names a job, and holds none of its state. Calls raise `JobNotFound` for an unknown id."""

    def __init__(
        self,
        queue: Queue[Any, Any],
        id: str,
        connect: Callable[[Queue[Any]], tuple[JobStore, JobWaiters]],
    ) -> None:
        self.queue, self.id, self._connect = queue, id, connect

    def __repr__(self) -> str:
        return f"AsyncJob({self.queue.name!r}, {self.id!r})"

    async def status(self) -> JobStatus:
        """One request, whatever the job's size."""
        return (await self._read()).status()

    async def wait(self, timeout: Duration | None = None) -> JobStatus:
        """Wait until the job has ended, however it did. Raises `TimeoutError`."""
        return (await self._wait(timeout)).status()

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait, and give what the handler returned; for a load, None.

        Raises `JobFailed`, `JobCancelled` or `TimeoutError`.
        """
        head = await self._wait(timeout)
        status = head.status()
        if status.state == "cancelled":
            raise JobCancelled(f"{self._name} was cancelled")
        if status.state == "failed":
            some_died = status.dead and not (head.single or head.abandoned)
            count = f"{status.dead:,} of {status.total:,} items are dead. The first: "
            error = JobFailed(f"{self._name} failed: {count if some_died else ''}{status.reason}")
            error.reason = status.reason
            raise error
        store, _ = self._connect(self.queue)
        body = await store.result_of(head)
        return cast(R, None if body is None else self.queue.result_codec.decode(body))

    async def cancel(self) -> JobStatus:
        """Drop what has not started, and stop what has. A job that has ended stays as it is."""
        store, _ = self._connect(self.queue)
        return (await self._found(store, await store.cancel(self.id))).status()

    @property
    def _name(self) -> str:
        return f"Job {self.id!r} of queue {self.queue.name!r}"

    async def _read(self) -> Head:
        store, _ = self._connect(self.queue)
        head, _ = await store.read_head(self.id)
        return await self._found(store, head)

    async def _found(self, store: JobStore, head: Head | None) -> Head:
        if not head or await store.has_expired(head):
            raise JobNotFound(
                f"{self._name} is unknown: it was never submitted, or it ended longer ago than "
                "its keep= and was cleared out"
            )
        return head

    async def _wait(self, timeout: Duration | None) -> Head:
        limit = math.inf if timeout is None else seconds(timeout, "timeout")
        deadline = monotonic() + limit
        store, waiters = self._connect(self.queue)
        with waiters.watching(store.ended_event(self.id)) as news:
            reads = itertools.count(1)
            while (head := await self._read()).ended is None:
                if (left := deadline - monotonic()) <= 0:
                    raise TimeoutError(f"{self._name} is still {head.state} after {limit:g} s")
                pause = _WITH_LINK if waiters.link_is_up else _WITHOUT_LINK.delay(next(reads))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(left, pause)):
                        await news.wait()
                news.clear()  # Before the read, so that news that comes during it is kept.
        return head


class Job(Generic[R]):
    """`AsyncJob`, blocking."""

    def __init__(self, job: AsyncJob[R], run: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        self.queue, self.id, self._job, self._run = job.queue, job.id, job, run

    def __repr__(self) -> str:
        return f"Job({self.queue.name!r}, {self.id!r})"

    def status(self) -> JobStatus:
        """One request, whatever the job's size."""
        return cast(JobStatus, self._run(self._job.status()))

    def wait(self, timeout: Duration | None = None) -> JobStatus:
        """Wait until the job has ended, however it did. Raises `TimeoutError`."""
        return cast(JobStatus, self._run(self._job.wait(timeout)))

    def result(self, timeout: Duration | None = None) -> R:
        """Wait, and give what the handler returned; for a load, None.

        Raises `JobFailed`, `JobCancelled` or `TimeoutError`.
        """
        return cast(R, self._run(self._job.result(timeout)))

    def cancel(self) -> JobStatus:
        """Drop what has not started, and stop what has. A job that has ended stays as it is."""
        return cast(JobStatus, self._run(self._job.cancel()))
