"""Runner for `on_batch`: each runs a list of items, and narrows a failure down."""

import asyncio
from collections.abc import Callable

from listener.handler import Batching
from listener.handling.consumers import Consumers, Job
from listener.host import Host
from listener.rules.outcome import Excused
from listener.runner import Runner


class BatchSlots(Runner):
    def __init__(
        self,
        consumers: Consumers,
        concurrency: int,
        host: Host,
        on_room: Callable[[], None],
        batching: Batching,
    ) -> None:
        super().__init__(consumers, concurrency, host, on_room)
        self._size, self._max_wait = batching
        self._timer: asyncio.TimerHandle | None = None
        self._overdue = self._stopping = False
        self._taken: list[list[Job]] = []

    @property
    def capacity(self) -> int:
        return self._concurrency * self._size

    @property
    def running(self) -> int:
        # A short batch takes a whole slot.
        return self.active * self._size

    def fill(self) -> None:
        ready = self.ready
        while ready and not self.saturated and (self._overdue or len(ready) >= self._size):
            self._taken.append([ready.popleft() for _ in range(min(self._size, len(ready)))])
            self.active += 1
            self._tasks.spawn(self._occupy())
            self._stop_waiting()
        if not ready:
            self._stop_waiting()
        elif not (self._timer or self._overdue):
            self._timer = self._loop.call_later(self._max_wait, self._time_is_up)

    def withdraw_all(self) -> list[Job]:
        self._stopping = True
        self._stop_waiting()
        return super().withdraw_all()

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._overdue = None, False

    def _time_is_up(self) -> None:
        self._timer, self._overdue = None, True
        self.fill()

    async def _serve(self) -> None:
        await self._run(self._taken.pop(0))

    async def _run(self, taken: list[Job]) -> None:
        jobs, items = [], []
        for job in taken:
            try:
                items.append(self._consumers.item_of(job))
            except Exception as error:
                self._fail(job, error)
            else:
                jobs.append(job)
        if not jobs:
            return
        try:
            await self._consumers.run_batch(jobs, items)
        except BaseException as error:
            failure = self._judge(error)
        else:
            for job in jobs:
                self._finish(job, None)
            return
        if len(jobs) == 1:
            self._fail(jobs[0], failure)
            return
        if self._loop.time() > self._turn_ends:
            await self._next_turn()
        # Parsed afresh, since the handler may have changed them before it failed.
        for half in (jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]):
            if self._stopping or isinstance(failure, Excused):
                for job in half:
                    self._fail(job, Excused())
            else:
                await self._run(half)
