"""Slots for `on_batch`: each runs a list of items, and narrows a failure down."""

import asyncio
from collections.abc import Callable
from typing import Any

from listener.handling.consumers import Consumers, Job
from listener.handling.handler import Batching
from listener.handling.slots import Slots, raise_if_ours
from listener.host import Host


class BatchSlots(Slots):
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
        self._overdue = False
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

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._overdue = None, False

    def _time_is_up(self) -> None:
        self._timer, self._overdue = None, True
        self.fill()

    async def _serve(self) -> None:
        jobs, items = [], []
        for job in self._taken.pop(0):
            try:
                items.append(self._consumers.item_of(job))
            except Exception as error:
                self._fail(job, error)
            else:
                jobs.append(job)
        if jobs:
            await self._narrow(jobs, items)

    async def _narrow(self, jobs: list[Job], items: list[Any]) -> None:
        try:
            await self._consumers.run_batch(jobs, items)
        except BaseException as error:
            raise_if_ours(error)
            if len(jobs) == 1:
                return self._fail(jobs[0], error)
        else:
            for job in jobs:
                self._finish(job, None)
            return None
        # Parsed afresh, since the handler may have changed them before it failed.
        for half in (jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]):
            self._taken.insert(0, half)
            await self._serve()
        return None
